"""Time a full fit on an idle machine and with one busy process per core.

    python -m benchmarks.speed.cpu_contention

The fit is the demo's, with fewer images and steps. The baseline's idle threads spin-wait, which is
the default in OpenMP and OpenBLAS. With fair scheduling, a fit that uses all cores should take
twice as long under contention.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.harness.results import write_results
from catalog.runtime.resources import get_cpu_count
from catalog.synthetic.demo import write_specimens

IMAGE_COUNT = 60
SETTINGS = ["gan.enabled=false", "atlas.sample=48", "ladder.steps=120"]
SPIN_WAIT_VARIABLES = {"GOMP_SPINCOUNT": "300000", "OPENBLAS_THREAD_TIMEOUT": "28"}
CASES = [("eyespot", {}, False), ("eyespot", {}, True), ("spinning", SPIN_WAIT_VARIABLES, True)]


def time_fit(images: Path, table: Path, variables: dict[str, str], is_busy: bool) -> float:
    environment = {
        name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"
    } | variables
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        for _ in range(is_busy * get_cpu_count()):
            busy_process = stack.enter_context(
                subprocess.Popen([sys.executable, "-c", "while 1: pass"])
            )
            stack.callback(busy_process.kill)
        command = [
            sys.executable,
            "-m",
            "eyespot",
            "fit",
            images,
            "--labels",
            table,
            "--preset=demo",
        ]
        command += [f"--out={directory}/run", *(f"--set={setting}" for setting in SETTINGS)]
        started = time.perf_counter()
        subprocess.run(command, env=environment, check=True)
        return time.perf_counter() - started


def main() -> None:
    rows: list[dict] = []
    with tempfile.TemporaryDirectory() as directory:
        dataset = write_specimens(Path(directory), IMAGE_COUNT, eyespots=True)
        for name, variables, is_busy in CASES:
            seconds = time_fit(*dataset, variables, is_busy)
            rows.append(
                {"threads": name, "busy_processes": is_busy * get_cpu_count(), "seconds": seconds}
            )
            rows[-1]["times_idle"] = seconds / rows[0]["seconds"]
    write_results("busy", rows)


if __name__ == "__main__":
    main()
