"""Run each install command of docs/installing.md in a new environment, then measure and test it.

    python -m benchmarks.reliability.install_sizes [--python PATH]

Requires micromamba. Sizes cover the whole environment directory, so conda's includes Python. PATH
is the interpreter for the other two environments. Those that can train run a short fit on 40 moths.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import eyespot
from benchmarks.harness.results import write_results
from catalog.synthetic.demo import write_specimens

ROOT = Path(__file__).resolve().parents[2]
CONDA_PACKAGES = ["python=3.14", "pip", "pytorch=*=cpu_generic*", "torchvision=*=cpu*"]
PIP_ARGUMENTS = {
    "use": ["--no-compile", "-c", "constraints.txt", ".[use]"],
    "conda-forge's torch": ["--no-compile", ".[train,use]"],
    "cpu": ["-c", "constraints.txt", ".[cpu]"],
}
SHORT_FIT_SETTINGS = ["backbone.name=ladder", "on_atlas.ladder.size=48", "on_atlas.ladder.steps=5"]
SHORT_FIT_SETTINGS += ["gan.enabled=false", "atlas.sample=16"]


def run_command(*command: object, directory: Path = ROOT) -> str:
    return subprocess.check_output([*map(str, command)], cwd=directory, text=True)


def get_size_gb(directory: Path) -> float:
    return int(run_command("du", "-sk", directory).split()[0]) * 1024 / 1e9


def check_commands(executable: Path, model: Path, images: Path, work_directory: Path) -> None:
    image = min(images.iterdir())
    for arguments in (["doctor"], ["search", model, image], ["audit", model, "--out", "audit.csv"]):
        run_command(executable, *arguments, directory=work_directory)
    for subcommand in ("encode", "classify", "measure"):
        run_command(
            executable,
            subcommand,
            model,
            images,
            "--out",
            f"{subcommand}.csv",
            directory=work_directory,
        )
    serve = [executable, "serve", model, "--port", "0"]
    with subprocess.Popen(serve, cwd=work_directory, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert eyespot.connect(server.stdout.readline().split()[2].rstrip(",")).search(image)
        finally:
            server.terminate()


def measure_install(route: str, python: str, work_directory: Path) -> dict:
    """Install and test `route`. The `use` route cannot train, so it reuses the previous model."""
    environment = work_directory / "environment"
    shutil.rmtree(environment, ignore_errors=True)
    if route.startswith("conda"):
        run_command(
            "micromamba",
            "create",
            "-qy",
            "--no-pyc",
            "-p",
            environment,
            "-c",
            "conda-forge",
            *CONDA_PACKAGES,
        )
    else:
        run_command(python, "-m", "venv", environment)
    run_command(
        environment / "bin/python", "-m", "pip", "install", "--quiet", *PIP_ARGUMENTS[route]
    )
    row = {"route": route, "python": run_command(environment / "bin/python", "-V").split()[1]}
    row |= {"GB": get_size_gb(environment)}
    if route != "use":
        shutil.rmtree(work_directory / "run", ignore_errors=True)
        fit = ["fit", "moths/images", "--labels", "moths/labels.csv", "--out", "run"]
        run_command(
            environment / "bin/eyespot",
            *fit,
            *(f"--set={setting}" for setting in SHORT_FIT_SETTINGS),
            directory=work_directory,
        )
    check_commands(
        environment / "bin/eyespot",
        work_directory / "run",
        work_directory / "moths" / "images",
        work_directory,
    )
    return row | {"GB_after_use": get_size_gb(environment)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable, metavar="PATH")
    python = parser.parse_args().python
    with tempfile.TemporaryDirectory() as work_directory:
        write_specimens(Path(work_directory, "moths"), 40, eyespots=True)
        write_results(
            "sizes",
            [
                measure_install(route, python, Path(work_directory))
                for route in reversed(PIP_ARGUMENTS)
            ],
        )


if __name__ == "__main__":
    main()
