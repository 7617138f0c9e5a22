"""Lock a job's output directory, and protect user files in it from being overwritten."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from catalog.runtime.atomic import (
    remove_partial_files,
    restore_directory,
    restore_subdirectories,
    write_text,
)
from catalog.runtime.errors import UserError, format_list
from catalog.runtime.state_files import read_state_file

LOCK_FILE = ".lock"
_IGNORED_NAMES = {".DS_Store", "Thumbs.db", "desktop.ini", LOCK_FILE}


def list_entry_names(directory: Path) -> list[str]:
    """Return the sorted names in `directory`, without the lock file and file browser metadata."""
    entries = directory.iterdir() if directory.exists() else ()
    return sorted({entry.name for entry in entries} - _IGNORED_NAMES)


def check_output_directory(
    directory: Path, marker_name: str, job_name: str, flag: str = "--out"
) -> None:
    """Raise UserError unless `directory` is new, is empty, or contains the file `marker_name`.

    `job_name` and the command-line option `flag` appear in the message.
    """
    if directory.exists() and not directory.is_dir():
        raise UserError(f"{directory} is a file. Set {flag} to a new or empty directory.")
    if (names := list_entry_names(directory)) and marker_name not in names:
        raise UserError(
            f"{directory} contains files that {job_name} did not write ({format_list(names, 3)}). "
            f"Set {flag} to a new or empty directory."
        )


def record_output_digests(directory: Path, marker_name: str, names: Iterable[str]) -> None:
    """Write the digests of the files and subdirectories `names` to the file `marker_name`."""
    digests = dict(_iter_digests(directory, set(names) - {marker_name}))
    write_text(directory / marker_name, json.dumps(digests))


def find_modified_files(directory: Path, marker_name: str, names: Iterable[str]) -> list[str]:
    """Return the files in or under `names` whose digests differ from those in `marker_name`.

    If that file is missing or damaged, every file counts as modified.
    """
    recorded_digests = read_state_file(directory / marker_name, dict[str, str]) or {}
    current_digests = _iter_digests(directory, set(names) - {marker_name})
    return [name for name, digest in current_digests if recorded_digests.get(name) != digest]


def check_files_unmodified(
    directory: Path, marker_name: str, job_name: str, names: Iterable[str]
) -> None:
    """Raise UserError if a file in or under `names` has changed since its digest was recorded."""
    if modified := find_modified_files(directory, marker_name, names):
        raise UserError(
            f"In {directory}, {format_list(modified, 3)} changed since {job_name} wrote it, or has "
            "no recorded checksum. It would be overwritten, so move it or use another --out."
        )


def _iter_digests(directory: Path, names: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield the relative path and content digest of each file in or under `names`.

    Modification times are not used, because copying a directory does not preserve them.
    """
    for name in sorted(names):
        path = directory / name
        if path.is_symlink():
            yield name, "link"
        elif path.is_dir():
            children = (f"{name}/{child}" for child in list_entry_names(path))
            yield from _iter_digests(directory, children)
        elif path.is_file():
            yield name, compute_file_digest(path)


def compute_file_digest(path: Path) -> str:
    """Return the hexadecimal SHA-256 of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def lock_output_directory(
    directory: Path, marker_name: str, job_name: str, locked_message: str = ""
) -> Iterator[None]:
    """Create and exclusively lock `directory`, add `marker_name`, and remove partial files.

    An interrupted replacement of `directory` or of a subdirectory is rolled back. Raise UserError
    if it contains another program's files, or if it is already locked. `locked_message` overrides
    the message for the latter.
    """
    restore_directory(directory.resolve())
    check_output_directory(directory, marker_name, job_name)
    directory.mkdir(parents=True, exist_ok=True)
    (directory / marker_name).touch()
    lock = FileLock(directory / LOCK_FILE)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise UserError(
            locked_message
            or f"Another {job_name} is writing to {directory}. Wait, or use another --out."
        ) from None
    try:
        restore_subdirectories(directory)
        remove_partial_files(directory)
        yield
    finally:
        lock.release()
