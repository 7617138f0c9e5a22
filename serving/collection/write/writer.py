"""Publish edits as new segments under the writer lock, and run the merges that are due."""

import copy
import logging
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np
from filelock import FileLock, Timeout

from catalog.labels.items import Items
from catalog.runtime.atomic import fsync_directory
from catalog.runtime.errors import UserError
from catalog.runtime.progress import NullProgress, Progress
from serving.collection.collection import Collection
from serving.collection.item_data import ItemSelection
from serving.collection.location import CollectionLocation
from serving.collection.manifest import get_manifest_mtime
from serving.collection.segments import write_segments
from serving.collection.versions import (
    INCOMING_DIRECTORY,
    MERGING_DIRECTORY,
    SEGMENTS_DIRECTORY,
    VersionManifest,
    acquire_writer_lock,
    create_scratch_directory,
    delete_unused_files,
    publish_version,
    write_version,
)
from serving.collection.write import base_table
from serving.collection.write.base_table import BASE_TABLE_FILE
from serving.collection.write.compaction import (
    find_deleted_range,
    find_merge_range,
    find_removal_range,
    find_uncompacted_range,
    merge_segments,
)
from serving.collection.write.deferred import defer_task

ERASURE_DELAY_SECONDS = 600
"""How long deleted rows may await erasure, so that many edits share one large rewrite."""


class CollectionOwner(Protocol):
    """The members of a model that `CollectionWriter` uses."""

    directory: Path
    collection: Collection
    collection_location: CollectionLocation

    def refresh(self) -> bool: ...


@dataclass(frozen=True)
class CollectionWriter:
    """Publishes new versions of a model's collection, and refreshes the model after each."""

    model: CollectionOwner
    progress: Progress
    lock_timeout_seconds: float = -1
    """How long to wait for another writer. A negative value waits indefinitely."""

    @property
    def directory(self) -> Path:
        """The collection directory to write to, which is created if needed."""
        return self.model.collection_location.ensure_write_directory()

    @contextmanager
    def lock_collection(self) -> Iterator[Path]:
        """Take the writer lock, refresh the model and yield an empty scratch directory.

        Raise UserError if a new fit has replaced the model.
        """
        with acquire_writer_lock(self.directory, self.progress, self.lock_timeout_seconds):
            if not self.model.refresh():
                raise UserError(
                    f"{self.model.directory} was replaced after it was opened. Open it again."
                )
            self._delete_leftover_files()
            self._ensure_base_table()
            with create_scratch_directory(self.directory, INCOMING_DIRECTORY) as scratch_directory:
                yield scratch_directory

    def append_segment(
        self,
        scratch_directory: Path,
        items: Items,
        selection: ItemSelection,
        serials: np.ndarray,
        tombstones: np.ndarray,
    ) -> None:
        """Durably publish `items` and `tombstones` as a new segment, then merge small segments.

        The caller must be inside `lock_collection`, which yields `scratch_directory`.
        """
        collection = self.model.collection
        recall = collection.manifest.recall
        new_paths = write_segments(
            scratch_directory / "new", items, selection, serials, tombstones, recall, self.progress
        )
        next_serial = int(max(serials.max(initial=-1), items.groups.max(initial=-1))) + 1
        paths = [*self._stage_segments(scratch_directory), *new_paths]
        self._publish_version(paths, serials=max(collection.next_serial, next_serial), changed=True)
        with _log_merge_errors():
            merge_directory = scratch_directory / "merged"
            while span := find_merge_range(collection := self.model.collection, small_only=True):
                paths = merge_segments(collection, span, merge_directory, self.progress)
                self._publish_merge(collection, span, paths)

    def merge_large_segments(self) -> None:
        """Run the large merges that are due, unless another process is merging. Edits continue."""
        with _log_merge_errors(), suppress(Timeout):
            self._run_due_merges(partial(find_merge_range, small_only=False), wait=False)

    def erase_from_small_segments(self) -> None:
        """Erase removed items from small segments, unless another process is merging."""
        writer = replace(self, progress=NullProgress())
        with _log_merge_errors(), suppress(Timeout):
            writer._run_due_merges(partial(find_removal_range, small_only=True), wait=False)

    def erase_removed_items(self) -> None:
        """Rewrite every segment that stores a removed item."""
        self._run_due_merges(find_removal_range, wait=True)

    def defer_erasure(self) -> None:
        """Schedule `erase_removed_items`, if needed, for ERASURE_DELAY_SECONDS or process exit."""

        def erase_with_logging() -> None:
            with _log_merge_errors():
                if writer.model.refresh():
                    writer.erase_removed_items()

        if self._owns_segments and find_removal_range(self.model.collection):
            writer = CollectionWriter(copy.copy(self.model), NullProgress())
            key = self.directory, get_manifest_mtime(self.model.directory)
            defer_task(key, erase_with_logging, ERASURE_DELAY_SECONDS)

    def erase_deleted_rows(self) -> None:
        """Erase all removed and replaced rows so far, and the files of killed writers."""
        if self.model.refresh() and self._owns_segments:
            with self.lock_collection():
                # Only these segments are rewritten, so that steady edits cannot prolong the pass.
                names = self.model.collection.manifest.segments
            self._run_due_merges(partial(find_deleted_range, segment_names=names), wait=True)

    def update_from_model_table(self) -> None:
        """Give an external collection the model's current values, except where it has edits."""
        location = self.model.collection_location
        if (directory := location.active_directory) == location.internal_directory:
            return
        source = Collection(location.internal_directory)
        if not base_table.is_base_table_stale(directory, source):
            return
        if not os.access(directory, os.W_OK):
            raise UserError(
                f"The model's table has changed, but {directory} is read-only. Open the model once "
                "with write access to that --collection directory."
            )
        with self.lock_collection():
            if not base_table.is_base_table_stale(directory, source):
                return
            collection = self.model.collection
            selection, manifest = collection.live_selection, collection.manifest
            items = base_table.merge_source_values(directory, collection, source)
            if items.columns != collection.items.columns:
                base_table.erase_base_rows(directory, collection.find_removed_serials())
                serials, version = collection.get_serials(selection), collection.version + 1
                write_version(directory, version, items, selection, serials, manifest.recall, True)
                self.model.refresh()
            # Written last: if the process is killed before, repeating the merge changes nothing.
            base_table.write_base_table(directory, collection, source)

    def merge_all_segments(self) -> None:
        """Compact the collection fully, after waiting for any merge in progress."""
        with self.lock_collection() as scratch_directory:
            paths = self._stage_segments(scratch_directory)
            if paths != [segment.directory for segment in self.model.collection.segments]:
                self._publish_version(paths)
        self._run_merges(find_uncompacted_range, wait=True)

    @property
    def _owns_segments(self) -> bool:
        """False while an external collection has no edit, and so reads the model's segments."""
        location = self.model.collection_location
        directory = location.external_directory or location.internal_directory
        return self.model.collection.version_directory.parent == directory

    def _create_merge_lock(self, wait: bool) -> FileLock:
        return FileLock(self.directory / f"{MERGING_DIRECTORY}.lock", blocking=wait)

    def _delete_leftover_files(self) -> None:
        """Delete what killed writers left, which may hold removed items. Needs the writer lock."""
        if self._owns_segments:
            collection = self.model.collection
            delete_unused_files(self.directory, collection.version, collection.manifest.segments)
        if (merge_directory := self.directory / MERGING_DIRECTORY).exists():
            with suppress(Timeout), self._create_merge_lock(wait=False):
                shutil.rmtree(merge_directory, ignore_errors=True)

    def _ensure_base_table(self) -> None:
        """Record the model's values before an external collection diverges from them."""
        location, collection = self.model.collection_location, self.model.collection
        if not self._owns_segments:
            base_table.write_base_table(self.directory, collection, collection)
        elif location.external_directory and not (self.directory / BASE_TABLE_FILE).exists():
            source = Collection(location.internal_directory)
            base_table.write_base_table(self.directory, collection, source)

    def _run_due_merges(self, find_range: Callable[[Collection], slice | None], wait: bool) -> None:
        if self._owns_segments and find_range(self.model.collection):
            self._run_merges(find_range, wait)

    def _run_merges(self, find_range: Callable[[Collection], slice | None], wait: bool) -> None:
        """Merge until `find_range` returns None, taking the writer lock only to publish."""
        with self._create_merge_lock(wait):
            while self.model.refresh() and (span := find_range(snapshot := self.model.collection)):
                row_count = sum(map(len, snapshot.segments[span]))
                self.progress.log_message(f"Merging {row_count:,} rows.")
                with create_scratch_directory(self.directory, MERGING_DIRECTORY) as scratch:
                    paths = merge_segments(snapshot, span, scratch / "merged", self.progress)
                    with self.lock_collection():
                        self._publish_merge(snapshot, span, paths)

    def _publish_merge(self, snapshot: Collection, span: slice, merged_paths: list[Path]) -> None:
        """Replace `snapshot.segments[span]` with `merged_paths`, if they are all still current."""
        old_paths = [segment.directory for segment in snapshot.segments[span]]
        paths = [segment.directory for segment in self.model.collection.segments]
        start = paths.index(old_paths[0]) if old_paths[0] in paths else 0
        if paths[start : start + len(old_paths)] == old_paths:
            base_table.erase_base_rows(self.directory, snapshot.find_removed_serials(span))
            self._publish_version([*paths[:start], *merged_paths, *paths[start + len(old_paths) :]])

    def _stage_segments(self, scratch_directory: Path) -> list[Path]:
        """Return publishable paths for the current segments.

        A format 1 segment is migrated to `scratch_directory`, and segments outside the write
        directory are copied there.
        """
        collection, paths = self.model.collection, []
        if collection.manifest.format == 1:
            self.progress.log_message("Converting the collection to the current format, once.")
            destination = scratch_directory / "migrated"
            return merge_segments(collection, slice(0, 1), destination, self.progress)
        for segment in collection.segments:
            if (path := segment.directory).parent != self.directory / SEGMENTS_DIRECTORY:
                path = scratch_directory / path.name
                shutil.copytree(segment.directory, path, copy_function=shutil.copyfile)
                path.chmod(scratch_directory.stat().st_mode)
                fsync_directory(path, include_files=True)
            paths.append(path)
        return paths

    def _publish_version(self, segments: Sequence[Path], **overrides: object) -> None:
        """Publish `segments` as the next version, with `overrides` applied to its manifest."""
        collection = self.model.collection
        fields = collection.manifest.model_dump(include={"recall", "changed"})
        fields |= {"serials": collection.next_serial} | overrides
        manifest = VersionManifest.model_validate(fields)
        publish_version(self.directory, collection.version + 1, segments, manifest)
        self.model.refresh()


@contextmanager
def _log_merge_errors() -> Iterator[None]:
    """Log a failed merge instead of raising, because the edit before it is already published."""
    try:
        yield
    except (OSError, UserError) as error:
        logging.getLogger(__name__).warning("The segments could not be merged: %s", error)
