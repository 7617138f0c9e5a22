"""Recovery from a kill between the two renames of an atomic directory replacement."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import eyespot
from catalog.runtime import atomic
from catalog.runtime.output_lock import lock_output_directory

STORED_MODEL = Path(__file__).parents[2] / "format" / "2" / "model"
KILLED_WRITER = """
import os, sys
from pathlib import Path
from catalog.runtime import atomic

atomic.rename_with_retry = lambda path, target: (path.replace(target), os._exit(9))
with atomic.write_directory_atomically(Path(sys.argv[1])) as directory:
    (directory / "new").touch()
"""


def kill_between_renames(directory):
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER, directory]).returncode == 9
    assert not directory.exists()


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.fixture
def directory(tmp_path):
    (directory := tmp_path / "output").mkdir()
    (directory / "old").touch()
    return directory


def test_next_writer_sees_previous_contents(directory, tmp_path):
    kill_between_renames(directory)
    with atomic.write_directory_atomically(directory) as new_directory:
        assert list_names(directory) == ["old"]
        (new_directory / "newest").touch()
    assert (list_names(tmp_path), list_names(directory)) == (["output"], ["newest"])


@pytest.mark.parametrize("locks_parent", [False, True])
def test_output_lock_restores_directory(directory, tmp_path, locks_parent):
    kill_between_renames(directory)
    (tmp_path / "old").touch()
    with lock_output_directory(tmp_path if locks_parent else directory, "old", "job"):
        assert not (tmp_path / ".replaced-output").exists()
        assert (directory / "old").exists()


def test_interrupt_between_renames_rolls_back(directory, tmp_path, monkeypatch):
    def rename_or_interrupt(path, target):
        if path.name.startswith(atomic.PARTIAL_PREFIX):
            raise KeyboardInterrupt
        path.replace(target)

    monkeypatch.setattr(atomic, "rename_with_retry", rename_or_interrupt)
    with pytest.raises(KeyboardInterrupt), atomic.write_directory_atomically(directory):
        pass
    assert (list_names(tmp_path), list_names(directory)) == (["output"], ["old"])


def test_writer_succeeds_after_concurrent_restore(directory, tmp_path, monkeypatch):
    def rename_then_restore(path, target):
        path.replace(target)
        monkeypatch.undo()
        atomic.restore_directory(directory)

    monkeypatch.setattr(atomic, "rename_with_retry", rename_then_restore)
    with atomic.write_directory_atomically(directory) as new_directory:
        (new_directory / "new").touch()
    assert (list_names(tmp_path), list_names(directory)) == (["output"], ["new"])


@pytest.mark.parametrize("replaced_path", ["model", "model/traits"])
def test_model_and_traits_are_restored_on_read(replaced_path, tmp_path):
    shutil.copytree(STORED_MODEL, tmp_path / "model")
    expected = eyespot.load(tmp_path).trait_store.load_measurements()
    kill_between_renames(tmp_path / replaced_path)
    assert len(expected) and eyespot.load(tmp_path).trait_store.load_measurements() == expected
