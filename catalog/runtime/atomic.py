"""Write a file or directory under a temporary name, and rename it once it is complete."""

import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import numpy as np
import safetensors.numpy

PARTIAL_PREFIX = ".partial-"
"""The prefix of files and directories that are still being written."""
BACKUP_PREFIX = ".replaced-"
"""The prefix of a directory's previous version while it is being replaced."""
RENAME_TIMEOUT_SECONDS = 5 if os.name == "nt" else 0
"""Windows refuses a rename while a reader or a virus scanner has the file open."""


def rename_with_retry(path: Path, target: Path) -> None:
    """Rename `path` to `target`, retrying on PermissionError for RENAME_TIMEOUT_SECONDS."""
    deadline = time.monotonic() + RENAME_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with suppress(PermissionError):
            path.replace(target)
            return
        time.sleep(0.02)
    path.replace(target)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, which replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(f"{PARTIAL_PREFIX}{os.getpid()}-{path.name}")
    try:
        yield partial_path
        fsync_file(partial_path)
        rename_with_retry(partial_path, path)
    finally:
        partial_path.unlink(missing_ok=True)


def fsync_file(path: Path) -> None:
    """Flush `path` to disk, so that a crash cannot leave its name without its contents."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def fsync_directory(directory: Path, include_files: bool = False) -> None:
    """Flush the entries of `directory` to disk, and with `include_files` their contents too."""
    for path in directory.iterdir() if include_files else ():
        fsync_file(path)
    if os.name == "posix":  # Windows cannot open a directory.
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def write_directory_atomically(path: Path) -> Iterator[Path]:
    """Yield an empty temporary directory, which replaces `path` if the block succeeds.

    The caller must be the only writer, because the partial output of a killed writer is removed.
    A reader that finds `path` missing must call `restore_directory`.
    """
    partial_path = path.with_name(f"{PARTIAL_PREFIX}{path.name}")
    _clean_up_replacement(path, partial_path)
    partial_path.mkdir(parents=True)
    try:
        yield partial_path
        while True:
            if path.exists():
                rename_with_retry(path, _get_backup_path(path))
            try:
                rename_with_retry(partial_path, path)
                break
            except OSError:
                # Retry only if a concurrent reader restored the backup between the two renames.
                if not path.exists():
                    raise
    finally:
        _clean_up_replacement(path, partial_path)


def restore_directory(path: Path) -> None:
    """Roll back a replacement of `path` that was interrupted between its two renames, if any."""
    backup_path = _get_backup_path(path)
    if path.exists() or not backup_path.is_dir():
        return
    try:
        rename_with_retry(backup_path, path)
    except OSError:
        # The writer or another reader may have recreated `path` since the check.
        if backup_path.exists() and not path.exists():
            raise


def restore_subdirectories(directory: Path) -> None:
    """Call `restore_directory` for each subdirectory of `directory` that has a backup."""
    for backup_path in directory.glob(f"{BACKUP_PREFIX}?*"):
        restore_directory(directory / backup_path.name.removeprefix(BACKUP_PREFIX))


def _get_backup_path(path: Path) -> Path:
    return path.parent / f"{BACKUP_PREFIX}{path.name}"


def _clean_up_replacement(path: Path, partial_path: Path) -> None:
    """Restore `path` if it is missing, then delete `partial_path` and any obsolete backup."""
    restore_directory(path)
    shutil.rmtree(partial_path, ignore_errors=True)
    with suppress(OSError):
        # Renamed first, so that a partly deleted backup is never restored.
        _get_backup_path(path).rename(partial_path)
        partial_path.unlink() if partial_path.is_symlink() else shutil.rmtree(partial_path)


def find_unused_path(stem: Path, suffix: str = "") -> Path:
    """Return the first of STEM-1, STEM-2 and so on, plus `suffix`, that does not exist."""
    paths = (stem.with_name(f"{stem.name}-{number}{suffix}") for number in count(1))
    return next(path for path in paths if not path.exists())


def remove_partial_files(directory: Path, prefix: str = PARTIAL_PREFIX) -> None:
    """Delete the entries of `directory` that start with `prefix`, left by a killed writer.

    The caller must be the only writer.
    """
    for path in directory.glob(f"{prefix}*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with write_atomically(path) as partial_path:
        partial_path.write_text(text, encoding="utf-8")


def write_bytes(path: Path, data: bytes) -> None:
    """Write `data` to `path` atomically."""
    with write_atomically(path) as partial_path:
        partial_path.write_bytes(data)


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Write `arrays` to `path` atomically, in safetensors format.

    The safetensors file writer is not used, because it does not raise OSError on a full disk.
    """
    contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    write_bytes(path, safetensors.numpy.save(contiguous))
