"""Registering models in a SQLite registry, and loading `models:/` URIs."""

import subprocess
import sys
from importlib.metadata import packages_distributions, requires
from pathlib import PureWindowsPath

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import eyespot
from catalog.runtime.progress import NullProgress
from cluster.tracking.model_upload import PIP_REQUIREMENTS, parse_registry_name, register_model
from cluster.tracking.registry import resolve_model_path
from cluster.tracking.runs import track_run


def test_model_is_registered_once_and_loads_by_alias_or_version(model, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(eyespot.UserError, match="requires a registry"):
        eyespot.load("models:/moths@best")
    (tmp_path / "run").mkdir()
    with track_run(tmp_path / "run", NullProgress()) as tracker:
        for target in ("moths", "moths@best"):
            register_model(model.directory, target, tracker, NullProgress())
    for reference in ("moths@best", "moths@latest", "moths/1"):
        assert eyespot.load(f"models:/{reference}").version == model.version
    for reference, message in [
        ("moths/2", "not found"),
        ("moths@old", "old"),
        ("moths", "NAME@ALIAS"),
    ]:
        with pytest.raises(eyespot.UserError, match=message):
            eyespot.load(f"models:/{reference}")


@pytest.mark.parametrize("target", ["", "a/b", "a' or '1", "a@latest", "a@v2", "a@b@c"])
def test_invalid_registry_name_is_rejected(target):
    with pytest.raises(eyespot.UserError, match="--register"):
        parse_registry_name(target)


def test_pyfunc_requirements_cover_all_imports():
    # numpy.testing imports pytest only if it is installed.
    program = (
        "import sys; sys.modules['pytest'] = None; before = set(sys.modules);"
        "import serving.pyfunc;"
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before})"
    )
    imported_modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    installed, pending = {"eyespot"}, [*PIP_REQUIREMENTS, "onnxruntime", "faiss-cpu", "mlflow"]
    while pending:
        if (name := canonicalize_name(pending.pop())) not in installed:
            installed.add(name)
            requirements = map(Requirement, requires(name) or ())
            pending += [
                requirement.name
                for requirement in requirements
                if not requirement.marker or requirement.marker.evaluate()
            ]
    distributions = packages_distributions()
    assert not [
        module
        for module in imported_modules
        if module in distributions
        and not installed & {*map(canonicalize_name, distributions[module])}
    ]


def test_model_uri_is_recognised_as_windows_path(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(eyespot.UserError, match="requires a registry"):
        resolve_model_path(PureWindowsPath("models:/moths/2"))
