"""The wheel, `doctor`, shell completion, missing extras and shadowed package names."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder
from typer.testing import CliRunner

import eyespot
from catalog.version import PACKAGES, VERSION
from eyespot.command import app
from eyespot.extras import OTHER_REQUIREMENTS, TRAIN_REQUIREMENTS, USE_REQUIREMENTS

ROOT = Path(__file__).parents[2]
MODEL = ROOT / "tests" / "format" / "1" / "model"


def run_process(arguments, directory, **variables):
    environment = os.environ | variables
    return subprocess.run(arguments, cwd=directory, env=environment, capture_output=True, text=True)


def run_doctor():
    result = CliRunner().invoke(app, ["doctor", "--json"], catch_exceptions=False)
    return result.exit_code, json.loads(result.stdout)


def test_wheel_contains_every_package_file(tmp_path):
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    wheel_files = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    paths = [path for name in PACKAGES for path in (ROOT / name).rglob("*")]
    source_files = [path for path in paths if path.is_file() and "__pycache__" not in path.parts]
    assert wheel_files == {path.relative_to(ROOT).as_posix() for path in source_files}
    assert {".toml", ".html", ".js", ".css"} <= {Path(name).suffix for name in wheel_files}
    assert Path(wheel).name == f"eyespot-{VERSION}-py3-none-any.whl"


@pytest.fixture
def shadowing_directory(tmp_path):
    """A directory with a user module that shadows each of Eyespot's top-level packages."""
    for name in set(PACKAGES) - {"eyespot"}:
        path = tmp_path / ("index/__init__.py" if name == "index" else f"{name}.py")
        path.parent.mkdir(exist_ok=True)
        path.write_text("IS_USER_MODULE = True\n")
    return tmp_path


def test_python_m_ignores_shadowing_modules(shadowing_directory):
    arguments = [sys.executable, "-m", "eyespot", "search", MODEL, MODEL.with_name("moth0000.png")]
    result = run_process(arguments, shadowing_directory)
    assert (result.returncode, result.stderr) == (0, "")
    assert "moth0002.png" in result.stdout


def test_script_keeps_earlier_import_and_gets_shadowing_warning(shadowing_directory):
    (shadowing_directory / "script.py").write_text(
        "import cluster, eyespot\n"
        f"print(cluster.IS_USER_MODULE, eyespot.load({str(MODEL)!r}).labels[0])\n"
        "from cluster.presets.loader import load_run_config\n"
    )
    result = run_process([sys.executable, "script.py"], shadowing_directory)
    assert (result.returncode, result.stdout) == (0, "True blue\n")
    assert "script.py:1" in result.stderr
    assert str(shadowing_directory / "cluster.py") in result.stderr


def test_version_flag_prints_version():
    assert CliRunner().invoke(app, ["--version"]).stdout == f"eyespot {VERSION}\n"


def test_bash_completes_commands_and_flags(command, tmp_path):
    script = """
        eyespot --install-completion >/dev/null && source ~/.bashrc
        hook=$(complete -p eyespot | awk '{print $(NF - 1)}')
        tab() { COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)); $hook eyespot; echo "${COMPREPLY[*]}"; }
        tab eyespot doc; tab eyespot fit photos --gro
    """
    path = f"{Path(command).parent}{os.pathsep}{os.environ['PATH']}"
    result = run_process(
        [shutil.which("bash"), "-c", script], tmp_path, HOME=str(tmp_path), PATH=path
    )
    assert result.stdout.splitlines() == ["doctor", "--group-column"], result.stderr


def test_missing_extra_fails_early_with_install_command(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "faiss", None)
    install_command = "-m pip install faiss-cpu\n"
    result = CliRunner().invoke(app, ["demo", "--out", str(tmp_path / "run")])
    assert (result.exit_code, install_command in result.stderr) == (2, True)
    for call in (lambda: eyespot.load(MODEL), lambda: eyespot.fit(MODEL.parent, tmp_path / "run")):
        with pytest.raises(eyespot.UserError, match=install_command):
            call()
    assert not list(tmp_path.iterdir())
    exit_code, findings = run_doctor()
    [problem] = [finding for finding in findings if finding["state"] == "problem"]
    assert (exit_code, problem["subject"], install_command in problem["cure"]) == (
        1,
        "search",
        True,
    )


def test_doctor_reports_valid_installation_and_uncached_weights(monkeypatch, tmp_path):
    import torch

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    exit_code, findings = run_doctor()
    findings_by_subject = {finding["subject"]: finding for finding in findings}
    assert exit_code == 0
    assert torch.__version__ in findings_by_subject["training"]["found"]
    assert "hf download timm/resnet18.a1_in1k" in findings_by_subject["weights"]["cure"]


def test_doctor_reports_conflicting_builds_and_wrong_ray_version(monkeypatch, tmp_path):
    for name in ("onnxruntime", "onnxruntime_gpu", "ray"):
        (tmp_path / f"{name}-1.0.dist-info").mkdir()
        (tmp_path / f"{name}-1.0.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    result = CliRunner().invoke(app, ["doctor"])
    assert result.exit_code == 1
    assert "onnxruntime-gpu" in result.stdout
    assert "pip install 'ray[" in result.stdout


def test_offline_fit_without_weights_prints_download_command(command, paths, tmp_path):
    arguments = [command, "fit", paths[0].parent, "--out", "run"]
    result = run_process(
        arguments, tmp_path, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path / "none")
    )
    assert (result.returncode, "hf download" in result.stderr) == (2, True)
    assert not (tmp_path / "run" / "pack").exists()


def test_requirement_tables_match_pyproject_extras():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    assert [*USE_REQUIREMENTS.values()] == extras["use"]
    assert [*TRAIN_REQUIREMENTS.values()] == extras["train"]
    assert [*OTHER_REQUIREMENTS.values()] == extras["films"] + extras["s3"]


def test_without_train_extra_inference_works_and_training_fails_with_hint(tmp_path):
    blocked = [*TRAIN_REQUIREMENTS, *OTHER_REQUIREMENTS]
    import_blocker = (
        "from importlib.machinery import PathFinder as P; find = P.find_spec;"
        f"P.find_spec = lambda n, *a: None if n in {blocked} else find(n, *a);"
    )
    arguments = [sys.executable, "-c", f"{import_blocker} from eyespot.command import main; main()"]
    image = MODEL.with_name("moth0000.png")
    for subcommand in (["doctor"], ["encode", MODEL, image, "--out", "codes.csv"]):
        assert (result := run_process([*arguments, *subcommand], tmp_path)).returncode == 0, (
            result.stderr
        )
    for subcommand in (["demo"], ["report", MODEL, "--out", "report"]):
        result = run_process([*arguments, *subcommand], tmp_path)
        assert result.returncode == 2 and "'torch>=" in result.stderr
    serve_command = [*arguments, "serve", MODEL, "--port", "0"]
    with subprocess.Popen(serve_command, stdout=subprocess.PIPE, text=True) as server:
        try:
            client = eyespot.connect(server.stdout.readline().split()[2].rstrip(","))
            assert "moth0002.png" in [hit.file for hit in client.search(image)]
        finally:
            server.terminate()
    assert server.returncode == 0
