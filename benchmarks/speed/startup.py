"""Measure the CPU time of a command on one image, against importing its libraries alone.

python -m benchmarks.speed.startup RUN IMAGE
"""

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness.results import write_results

ROUND_COUNT = 7
IMPORT_SCRIPT = (
    "import faiss, onnxruntime, pyarrow.parquet, pydantic.main, pyvips, scipy.linalg, typer"
)
FIXTURE_DIRECTORY = Path(__file__).parents[2] / "tests" / "format" / "1"


def measure_cpu_seconds(*arguments: object) -> float:
    seconds = []
    for _ in range(ROUND_COUNT):
        cpu_before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
        seconds.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu_before)
    return statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a model with an atlas and no pretrained network")
    parser.add_argument("image", type=Path)
    arguments = parser.parse_args()
    models = {
        "atlas": (arguments.run, arguments.image),
        "none": (FIXTURE_DIRECTORY / "model", FIXTURE_DIRECTORY / "moth0000.png"),
    }
    rows: list[dict] = [
        {"command": "the libraries alone", "cpu_s": measure_cpu_seconds("-c", IMPORT_SCRIPT)}
    ]
    with tempfile.TemporaryDirectory() as directory:
        for name, inputs in models.items():
            for command, flags in {
                "search": [],
                "encode": ["--out", Path(directory, "a.csv")],
            }.items():
                seconds = measure_cpu_seconds("-m", "eyespot", command, *inputs, *flags)
                rows.append({"command": command, "cpu_s": seconds, "atlas": name})
    write_results("startup", rows)


if __name__ == "__main__":
    main()
