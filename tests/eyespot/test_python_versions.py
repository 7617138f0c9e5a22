"""The Makefile's choice of interpreter, and the modules that must also run on Python 3.12."""

import shutil
import subprocess
import sys
from pathlib import Path

import grimp
import pytest

from catalog.version import PACKAGES

ROOT = Path(__file__).parents[2]
VERSION = (ROOT / ".python-version").read_text().strip()


def list_gpu_source_files():
    """Return the GPU tests and benchmark, and every project file that they import."""
    graph = grimp.build_graph(*PACKAGES, "benchmarks", cache_dir=None)
    test_paths = sorted((ROOT / "tests" / "gpu").glob("*.py"))
    words = {word for path in test_paths for word in path.read_text("utf-8").split()}
    modules = {"benchmarks.speed.gpu"} | words & graph.modules
    modules = modules.union(*map(graph.find_upstream_modules, modules))
    stems = [ROOT.joinpath(*module.split(".")) for module in modules]
    return test_paths + [
        stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py") for stem in stems
    ]


def test_gpu_modules_are_valid_on_python_312():
    paths = list_gpu_source_files()
    assert ROOT / "trainers" / "loop.py" in paths
    # Besides syntax, F821 and TC004 find the annotations that need 3.14's deferred evaluation.
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--target-version=py312"]
    result = subprocess.run(
        [*command, "--select=F821,TC004", *paths], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout


@pytest.fixture
def checkout(tmp_path):
    """A copy of the build files, with a PATH whose only Python reports another version."""
    for name in ("Makefile", ".python-version", "pyproject.toml", "constraints.txt"):
        shutil.copyfile(ROOT / name, tmp_path / name)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "cat").symlink_to(shutil.which("cat"))
    (tmp_path / "bin" / "python3").symlink_to(shutil.which("false"))
    return tmp_path


def run_make(checkout, *arguments):
    command, environment = [shutil.which("make"), *arguments], {"PATH": str(checkout / "bin")}
    return subprocess.run(
        command, cwd=checkout, env=environment, capture_output=True, text=True, timeout=30
    )


def test_make_stops_without_the_required_python(checkout):
    result = run_make(checkout, "demo")
    assert result.returncode and f"uv python install {VERSION}" in result.stderr
    assert not (checkout / ".venv").exists()


@pytest.mark.parametrize("is_current", [True, False])
def test_make_rebuilds_only_a_venv_of_another_version(checkout, is_current):
    (checkout / "bin" / f"python{VERSION}").symlink_to(sys.executable)
    (checkout / ".venv" / "bin").mkdir(parents=True)
    interpreter = sys.executable if is_current else shutil.which("false")
    (checkout / ".venv" / "bin" / "python").symlink_to(interpreter)
    (checkout / ".venv" / ".installed-cpu").touch()
    commands = run_make(checkout, "--dry-run", "install").stdout
    assert (f'"python{VERSION}" -m venv --clear .venv' in commands) != is_current
    assert ("pip install" in commands) != is_current
