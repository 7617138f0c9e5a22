"""A full disk ends every command with one message and exit status 2."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import eyespot
from eyespot.command import app

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "format" / "2"
IMAGE_PATH = FIXTURE_DIRECTORY / "moth0024.png"


@pytest.mark.parametrize("command", ["add", "remove", "compact", "export", "classify"])
def test_full_disk_exits_with_one_message(command, tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    model_directory = shutil.copytree(FIXTURE_DIRECTORY / "model", tmp_path / "model")
    (image_directory := tmp_path / "images").mkdir()
    shutil.copy(IMAGE_PATH, image_directory / "new.png")
    ids = eyespot.load(model_directory).collection.ids
    arguments = {
        "add": ["index", "add", model_directory, image_directory],
        "remove": ["index", "remove", model_directory, ids[0]],
        "compact": ["index", "compact", model_directory],
        "export": ["index", "export", model_directory, "--out", tmp_path / "vectors.parquet"],
        "classify": ["classify", model_directory, image_directory, "--out", tmp_path / "a.csv"],
    }
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    result = CliRunner().invoke(app, [*map(str, arguments[command])])
    assert result.exit_code == 2
    assert "Error: The disk is full" in result.output
    assert eyespot.load(model_directory).collection.ids == ids


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="requires /dev/full")
def test_full_stdout_exits_with_one_message():
    command = [sys.executable, "-m", "eyespot", "search", FIXTURE_DIRECTORY / "model", IMAGE_PATH]
    with Path("/dev/full").open("w") as stdout:
        process = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True)
    assert process.returncode == 2
    assert process.stderr.splitlines()[-1].startswith("Error: The disk is full")
