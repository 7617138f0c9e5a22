"""Publish versions of a collection, each a list of segments, under a single-writer lock."""

import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from catalog.labels.items import Items
from catalog.runtime.atomic import (
    find_unused_path,
    fsync_directory,
    remove_partial_files,
    rename_with_retry,
    write_directory_atomically,
    write_text,
)
from catalog.runtime.errors import UnavailableError
from catalog.runtime.progress import Progress
from index.ann import DEFAULT_RECALL
from serving.collection.item_data import ItemSelection
from serving.collection.manifest import (
    MANIFEST_FILE,
    ChecksumManifest,
    make_corruption_error,
    write_manifest,
)
from serving.collection.segments import write_segments

COLLECTION_DIRECTORY = "collection"
"""The collection's subdirectory of a model directory."""
CURRENT_VERSION_FILE, SEGMENTS_DIRECTORY = "current", "segments"
INCOMING_DIRECTORY, MERGING_DIRECTORY, REWRITE_DIRECTORY = ".incoming", ".merging", ".whole"
"""The scratch directories of an edit, of a concurrent merge and of `write_version`."""


class VersionManifest(ChecksumManifest, frozen=True):
    """The contents of a version's manifest.json."""

    format: int = 2
    checksums: dict[str, str] = {}  # noqa: RUF012
    segments: tuple[str, ...] = ()
    """Directory names, oldest first. In format 1, the version directory is the only segment."""
    serials: int = 0
    """A number greater than every item's serial and group."""
    recall: float = DEFAULT_RECALL
    """The recall@10 to which the approximate indexes are tuned."""
    changed: bool = False
    """Whether the collection has edits that a new fit would not reproduce."""


def read_current_version(directory: Path) -> int:
    """Return the published version number. Raise UserError if its file is missing or damaged."""
    try:
        return int((directory / CURRENT_VERSION_FILE).read_text())
    except (OSError, ValueError):
        raise make_corruption_error(directory / CURRENT_VERSION_FILE) from None


def publish_version(
    directory: Path, version_number: int, segments: Sequence[Path], manifest: VersionManifest
) -> None:
    """Make `segments` the current version, and delete older versions and unused segments.

    New segments are moved into `directory`, so they must be on the same file system. Readers and
    later writers see the old version until CURRENT_VERSION_FILE is atomically replaced.
    """
    segment_root, names = directory / SEGMENTS_DIRECTORY, []
    segment_root.mkdir(parents=True, exist_ok=True)
    for index, path in enumerate(segments):
        names.append(path.name if path.parent == segment_root else f"{version_number}-{index}")
        if path.parent != segment_root:
            shutil.rmtree(segment_root / names[-1], ignore_errors=True)
            rename_with_retry(path, segment_root / names[-1])
    fsync_directory(segment_root)
    with write_directory_atomically(directory / (version := str(version_number))) as new_directory:
        write_manifest(new_directory, manifest.model_copy(update={"segments": tuple(names)}))
        fsync_directory(new_directory, include_files=True)
    fsync_directory(directory)
    write_text(directory / CURRENT_VERSION_FILE, version)
    fsync_directory(directory)
    delete_unused_files(directory, version_number, names)


def delete_unused_files(directory: Path, version_number: int, segment_names: Sequence[str]) -> None:
    """Delete other versions, other segments and partial files. The caller is the only writer."""
    versions = [path for path in directory.iterdir() if path.name.isdecimal()]
    paths = [path for path in versions if path.name != str(version_number)]
    paths += [p for p in directory.glob(f"{SEGMENTS_DIRECTORY}/*") if p.name not in segment_names]
    for path in [*paths, directory / REWRITE_DIRECTORY]:
        shutil.rmtree(path, ignore_errors=True)
    remove_partial_files(directory)


def write_version(
    directory: Path,
    version_number: int,
    items: Items,
    selection: ItemSelection,
    serials: np.ndarray | None = None,
    recall: float = DEFAULT_RECALL,
    is_modified: bool = False,
    progress: Progress | None = None,
) -> None:
    """Write and publish a version that contains only `items`. `serials` defaults to their order."""
    serials = np.arange(len(items)) if serials is None else serials
    with create_scratch_directory(directory, REWRITE_DIRECTORY) as scratch:
        segments = write_segments(scratch, items, selection, serials, (), recall, progress)
        next_serial = int(max(serials.max(), items.groups.max())) + 1
        manifest = VersionManifest(serials=next_serial, recall=recall, changed=is_modified)
        publish_version(directory, version_number, segments, manifest)


@contextmanager
def create_scratch_directory(parent: Path, name: str) -> Iterator[Path]:
    """Yield the directory `parent / name`, cleared of a killed process's files, then delete it."""
    shutil.rmtree(scratch_directory := parent / name, ignore_errors=True)
    scratch_directory.mkdir(parents=True)
    try:
        yield scratch_directory
    finally:
        shutil.rmtree(scratch_directory, ignore_errors=True)


@contextmanager
def acquire_writer_lock(
    directory: Path, progress: Progress, timeout_seconds: float = -1
) -> Iterator[None]:
    """Hold the collection's writer lock, which the operating system releases if a process dies.

    Raise UnavailableError after waiting for `timeout_seconds`. A negative value waits indefinitely.
    """
    lock = FileLock(directory / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        progress.log_message(f"Waiting for another edit of {directory} to finish.")
        try:
            lock.acquire(timeout_seconds, poll_interval=0.005)
        except Timeout:
            raise UnavailableError(
                "Another edit has locked the collection. Try again later."
            ) from None
    try:
        yield
    finally:
        lock.release()


def retire_model(model_directory: Path, progress: Progress) -> None:
    """Prepare to replace a model: back it up if its collection was edited, and stop its writers.

    A model stores no paths to photographs, so the new model cannot re-encode the added items.
    """
    directory = model_directory / COLLECTION_DIRECTORY
    if not directory.is_dir():
        return
    with acquire_writer_lock(directory, progress):
        if _has_edits(directory):
            backup = find_unused_path(model_directory.with_name(f"{model_directory.name}-before"))
            with write_directory_atomically(backup) as destination:
                ignore = shutil.ignore_patterns(MERGING_DIRECTORY, "*.lock")
                shutil.copytree(model_directory, destination, ignore=ignore, dirs_exist_ok=True)
            progress.log_message(
                "The new model searches only the images of this fit. The previous model, with its "
                f"`eyespot index` edits, is kept as {backup}. Repeat those edits if needed."
            )
        # A new mtime tells processes that have the model open that it is replaced, so they stop
        # writing. The lock cannot stay held: Windows cannot rename a directory with an open file.
        with suppress(FileNotFoundError):
            os.utime(model_directory / MANIFEST_FILE, ns=(time.time_ns(),) * 2)


def _has_edits(directory: Path) -> bool:
    """Return whether any version is marked as changed, or is unreadable and not version 1."""
    for path in directory.glob("[0-9]*/manifest.json"):
        try:
            if VersionManifest.model_validate_json(path.read_bytes()).changed:
                return True
        except ValueError:
            if path.parent.name != "1":
                return True
    return False
