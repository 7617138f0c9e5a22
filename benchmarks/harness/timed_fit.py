"""Run `eyespot fit` in a subprocess and measure its wall-clock time and peak memory."""

import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil


def run_timed_fit(image_directory: Path, run_directory: Path, *flags: str) -> dict[str, float]:
    """Return "fit_seconds", including the report, and "fit_gb", the process tree's peak PSS.

    A repeated call reuses the fit and its metrics. Exit if `run_directory` exists without metrics.
    """
    metrics_path = run_directory / "timed.json"
    if metrics_path.exists():
        return json.loads(metrics_path.read_text())
    if run_directory.exists():
        sys.exit(f"{run_directory} already exists. Timing a fit requires a new run directory.")
    command = [sys.executable, "-m", "eyespot", "fit", image_directory]
    command += ["--out", run_directory, *flags]
    start_time, peak_bytes = time.perf_counter(), 0
    with psutil.Popen(command) as fit_process:
        while fit_process.poll() is None:
            with suppress(psutil.Error):
                processes = [fit_process, *fit_process.children(recursive=True)]
                peak_bytes = max(
                    peak_bytes, sum(process.memory_full_info().pss for process in processes)
                )
            time.sleep(2)
    if fit_process.returncode:
        raise subprocess.CalledProcessError(fit_process.returncode, command)
    metrics = {"fit_seconds": round(time.perf_counter() - start_time), "fit_gb": peak_bytes / 1e9}
    metrics_path.write_text(json.dumps(metrics))
    return metrics
