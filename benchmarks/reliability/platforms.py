"""Check on which platforms and Python versions the pinned dependencies resolve, without installing.

    pip install uv
    python -m benchmarks.reliability.platforms

Every package must have a wheel, except pyvips, which is pure Python, and openTSNE on Arm Linux.
"""

import os
import subprocess
from pathlib import Path

from benchmarks.harness.results import write_results

ROOT = Path(__file__).parents[2]
PLATFORMS = {
    "Linux, x86-64": "x86_64-manylinux_2_28",
    "Linux, Arm": "aarch64-manylinux_2_28",
    "Windows, x86-64": "x86_64-pc-windows-msvc",
    "macOS 14, Apple silicon": "aarch64-apple-darwin",
    "macOS 14, Intel": "x86_64-apple-darwin",
}
PYTHON_VERSIONS = ("3.14", "3.15")


def get_resolution_error(platform: str, python: str, extra: str) -> str:
    source_packages = [
        "pyvips",
        *(["opentsne"] if platform.startswith("aarch64-manylinux") else []),
    ]
    command = ["uv", "pip", "compile", "--quiet", "pyproject.toml", f"--extra={extra}"]
    command += ["--constraint=constraints.txt", "--only-binary=:all:"]
    command += [f"--no-binary={name}" for name in source_packages]
    command += [f"--python-platform={platform}", f"--python-version={python}"]
    environment = os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    return (
        " ".join(result.stderr.split()).rpartition("Because ")[2][:90] if result.returncode else ""
    )


def main() -> None:
    rows = [
        {
            "platform": name,
            "python": python,
            "extra": extra,
            "resolves": not error,
            "because": error,
        }
        for name, platform in PLATFORMS.items()
        for python in PYTHON_VERSIONS
        for extra in ("use", "cpu")
        for error in [get_resolution_error(platform, python, extra)]
    ]
    write_results("platforms", rows)


if __name__ == "__main__":
    main()
