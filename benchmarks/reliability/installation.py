"""Install a built wheel and a git URL in new environments, and smoke-test each.

    python -m benchmarks.reliability.installation [IMAGES [--labels FILE]] [--set KEY=VALUE]...
        [--borrow]

The git URL installs the committed files. Without IMAGES, the fit uses the demo's moths.
"""

import argparse
import shlex
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx

from benchmarks.harness.results import write_results
from catalog.version import PACKAGES

ROOT = Path(__file__).resolve().parents[2]
FIXTURE_DIRECTORY = ROOT / "tests" / "format" / "1"
SCRIPT = """\
import sys, eyespot
assert eyespot.__file__.startswith(sys.prefix), eyespot.__file__
assert eyespot.load(sys.argv[1]).encode(sys.argv[2]).shape == (1, 4, 10)
"""


class FreshEnvironment:
    """An empty virtual environment, and a working directory with decoy cluster.py and index/."""

    def __init__(self, directory: Path) -> None:
        self.bin_directory, self.work_directory = (
            directory / "environment" / "bin",
            directory / "work",
        )
        (self.work_directory / "index").mkdir(parents=True)
        for name in ("cluster.py", "index/__init__.py"):
            (self.work_directory / name).write_text("raise SystemExit('the wrong module')\n")
        (self.work_directory / "script.py").write_text(SCRIPT)
        subprocess.run([sys.executable, "-m", "venv", self.bin_directory.parent], check=True)
        [self.site_packages] = self.bin_directory.parent.glob("lib/*/site-packages")

    def run(
        self, program: str, *arguments: object, expected_status: int = 0
    ) -> subprocess.CompletedProcess:
        command = [str(self.bin_directory / program), *map(str, arguments)]
        result = subprocess.run(command, cwd=self.work_directory, capture_output=True, text=True)
        if result.returncode != expected_status:
            output = result.stdout + result.stderr
            sys.exit(f"{shlex.join(command)} exited with {result.returncode}:\n{output}")
        return result

    def install_package(self, source: str, reuse_libraries: bool) -> None:
        """Install `source` with no extra, then run the command that Eyespot's error suggests."""
        flags = ["--no-deps"] if reuse_libraries else []
        self.run("pip", "install", *flags, source)
        if reuse_libraries:
            # Python ignores that directory's .pth files, which hides the checkout.
            (self.site_packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        else:
            install_hint = self.run("eyespot", "demo", expected_status=2).stderr
            self.run(*shlex.split(install_hint.splitlines()[1]))

    def check_installation(self, files: list[str]) -> None:
        if missing := [file for file in files if not (self.site_packages / file).exists()]:
            sys.exit(f"Not installed: {missing}")
        self.run("eyespot", "doctor")
        self.run(
            "python",
            "-m",
            "eyespot",
            "search",
            FIXTURE_DIRECTORY / "model",
            FIXTURE_DIRECTORY / "moth0000.png",
        )
        self.run(
            "python", "script.py", FIXTURE_DIRECTORY / "model", FIXTURE_DIRECTORY / "moth0000.png"
        )

    def check_server(self, run: Path) -> None:
        command = [self.bin_directory / "eyespot", "serve", run, "--port", "0"]
        with subprocess.Popen(
            command, cwd=self.work_directory, stdout=subprocess.PIPE, text=True
        ) as server:
            try:
                address = next(word for word in server.stdout.readline().split() if "://" in word)
                with httpx.Client(base_url=address.rstrip(",/."), trust_env=False) as client:
                    assert "<html" in client.get("/").raise_for_status().text
                    image = {"image": (FIXTURE_DIRECTORY / "moth0000.png").read_bytes()}
                    response = client.post("/v1/search", files=image, timeout=60)
                    assert response.raise_for_status().json()["hits"]
            finally:
                server.terminate()


@contextmanager
def time_step(row: dict, step: str) -> Iterator[None]:
    print(f"{row['source']}: {step}", file=sys.stderr, flush=True)
    start = time.monotonic()
    yield
    row[f"{step} seconds"] = round(time.monotonic() - start)


def build_wheel(directory: Path) -> str:
    build = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", directory, ROOT]
    subprocess.run(build, check=True)
    return str(*directory.glob("*.whl"))


def check_source(source: str, arguments: argparse.Namespace, directory: Path) -> dict:
    row, environment, model = (
        {"source": source},
        FreshEnvironment(directory),
        FIXTURE_DIRECTORY / "model",
    )
    overrides = [f"--set={setting}" for setting in arguments.set]
    command = ["git", "ls-tree", "-r", "--name-only", "HEAD", *PACKAGES]
    committed = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    files = [file for file in committed if (ROOT / file).exists()]
    with time_step(row, "install"):
        location = build_wheel(directory) if source == "wheel" else f"git+{ROOT.as_uri()}"
        environment.install_package(location, arguments.borrow)
    with time_step(row, "check"):
        environment.check_installation(files)
    if not arguments.no_fits:
        with time_step(row, "demo"):
            environment.run("eyespot", "demo", *overrides)
        with time_step(row, "fit"):
            images = (
                arguments.images.resolve() if arguments.images else "runs/demo/specimens/images"
            )
            labels = ["--labels", arguments.labels.resolve()] if arguments.labels else []
            environment.run("eyespot", "fit", images, *labels, "--out", "runs/a", *overrides)
        model = Path("runs/a")
    with time_step(row, "serve"):
        environment.check_server(model)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="?", type=Path)
    parser.add_argument("--labels", type=Path)
    parser.add_argument("--set", action="append", default=[], help="for the demo and the fit")
    parser.add_argument("--borrow", action="store_true", help="use this environment's libraries")
    parser.add_argument("--no-fits", action="store_true", help="serve the stored model instead")
    parser.add_argument("--only", choices=["wheel", "git"])
    arguments, rows = parser.parse_args(), []
    for source in [arguments.only] if arguments.only else ["wheel", "git"]:
        with tempfile.TemporaryDirectory() as directory:
            rows.append(check_source(source, arguments, Path(directory)))
    if arguments.set or arguments.borrow or arguments.no_fits or arguments.only:
        print(*rows, sep="\n")
    else:
        write_results("installation", rows)


if __name__ == "__main__":
    main()
