"""Device selection and its error messages."""

import os
import subprocess

import pytest

from catalog.runtime.devices import find_package_conflicts, should_use_gpu
from catalog.runtime.errors import UserError


def test_auto_falls_back_to_cpu_and_cuda_raises():
    choices = [should_use_gpu(device, lambda: "") for device in ("auto", "cpu", "cuda")]
    assert choices == [True, False, True]
    assert not should_use_gpu("auto", lambda: "it is unplugged")
    with pytest.raises(UserError, match="but it is unplugged, or use --device cpu"):
        should_use_gpu("cuda", lambda: "it is unplugged")
    with pytest.raises(UserError, match="Did you mean 'cuda'"):
        should_use_gpu("cuda:0", lambda: "")


def test_command_fails_if_requested_gpu_is_unavailable(command, run, specimens, tmp_path):
    arguments = [command, "encode", run, specimens[0], "--out", tmp_path / "a", "--device", "cuda"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(arguments, env=environment, capture_output=True, text=True)
    assert result.returncode == 2 and "no NVIDIA GPU" in result.stderr
    assert not (tmp_path / "a").exists()


def test_conflicting_cpu_and_gpu_packages_are_reported(tmp_path, monkeypatch):
    assert find_package_conflicts() == []
    for name in ("faiss_cpu", "faiss_gpu"):
        (directory := tmp_path / f"{name}-1.dist-info").mkdir()
        (directory / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    (conflict,) = find_package_conflicts()
    assert "pip uninstall faiss-cpu faiss-gpu" in conflict
