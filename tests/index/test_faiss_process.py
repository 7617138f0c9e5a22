"""Running FAISS in a subprocess."""

import subprocess
import sys

import psutil
import pytest

PROGRAM = """
import sys, types, numpy as np, psutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from index import faiss_process
from index.ann import AnnIndex, build_tuned_index
from index.audit.neighbours import find_cross_group_neighbours
from index.spaces import VectorSpace
from index.templates import l2_normalise

{}
vectors = l2_normalise(np.random.default_rng(0).standard_normal((2000, 16), np.float32))
build_tuned_index(vectors, True, 0.99).save(Path("index"))
is_odd, cosines = np.arange(2000) % 2 == 1, vectors @ vectors.T - 2 * np.eye(2000)
ann_index = AnnIndex.load(Path("index"))
for space in (VectorSpace(vectors, False), VectorSpace(vectors, True, 2, ann_index)):
    pool = ThreadPoolExecutor(3)
    rows = pool.map(lambda query: space.find_nearest(query, 1, is_odd)[0], vectors[:40:2])
    assert [*rows] == (2 * cosines[:40:2, 1::2].argmax(1) + 1).tolist()
neighbour_rows = find_cross_group_neighbours(vectors, np.arange(2000), 1)[1]
assert (neighbour_rows[:, 0] == cosines.argmax(1)).mean() > 0.9
assert "faiss" not in sys.modules
print(*(child.pid for child in psutil.Process().children()), flush=True)
input()
"""


@pytest.mark.parametrize(
    "setup_statement",
    [
        "sys.modules['torch'] = types.ModuleType('torch')",
        "faiss_process.ALWAYS_USE_SUBPROCESS = True",
    ],
)
def test_subprocess_finds_exact_neighbours_and_exits_with_killed_parent(setup_statement, tmp_path):
    (tmp_path / "secrets.py").write_text(
        "raise SystemExit('imported secrets from the working directory')"
    )
    arguments, pipe = [sys.executable, "-P", "-c", PROGRAM.format(setup_statement)], subprocess.PIPE
    with subprocess.Popen(arguments, cwd=tmp_path, stdin=pipe, stdout=pipe) as parent:
        [faiss_child] = map(psutil.Process, map(int, parent.stdout.readline().split()))
        parent.kill()
    psutil.wait_procs([faiss_child], timeout=20)
    assert not faiss_child.is_running() or faiss_child.status() == psutil.STATUS_ZOMBIE
