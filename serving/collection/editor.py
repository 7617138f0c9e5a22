"""Add, relabel, remove and reindex the items of a model's collection, without training."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

import numpy as np

from catalog.labels.items import OBJECT_COLUMN, TEST, Items, SplitArray
from catalog.preprocessing.inputs import ImageInputs
from catalog.preprocessing.preprocessor import PreprocessedImage, Preprocessor
from catalog.runtime.errors import NotFoundError, UserError, format_list
from catalog.runtime.progress import NullProgress, Progress
from serving.collection.item_data import ItemSelection
from serving.collection.results import EditResult
from serving.collection.segments import ItemLocation
from serving.collection.versions import write_version
from serving.collection.write.arguments import (
    ColumnValues,
    ItemIds,
    PathOrUrl,
    extract_ids,
    list_ids,
    parse_id,
)
from serving.collection.write.base_table import BASE_TABLE_FILE, erase_base_rows
from serving.collection.write.batch_reader import BatchReader
from serving.collection.write.column_values import (
    build_items,
    check_column_types,
    normalise_rows,
)
from serving.collection.write.ingest import IngestBatch, Ingestion
from serving.collection.write.relabelling import has_metadata, merge_metadata, overwrite_metadata
from serving.collection.write.writer import CollectionOwner, CollectionWriter

MIN_RECALL, MAX_RECALL = 0.5, 0.999


class EditableModel(CollectionOwner, Protocol):
    """The members of a model that `CollectionEditor` uses."""

    @property
    def preprocessor(self) -> Preprocessor: ...

    def compute_item_arrays(
        self, images: Sequence[PreprocessedImage]
    ) -> Mapping[str, np.ndarray]: ...


class _LoggingProgress(NullProgress):
    def log_message(self, text: str) -> None:
        logging.getLogger(__name__).warning("%s", text)


@dataclass(frozen=True)
class CollectionEditor:
    """Edits a collection. Every edit is atomic, and is durable when its method returns."""

    model: EditableModel
    progress: Progress = field(default_factory=_LoggingProgress)
    lock_timeout_seconds: float | None = None
    """How long to wait for another writer; None waits indefinitely.

    Setting it also skips merging and erasing large segments, which a server does in the background.
    """

    def __post_init__(self) -> None:
        self.model.collection_location.require_writable()

    def add(
        self,
        images: ImageInputs,
        labels: PathOrUrl | None = None,
        id_column: str | None = None,
        *,
        ids_from: str | None = None,
        ids: ItemIds | None = None,
        columns: ColumnValues | Sequence[ColumnValues] | None = None,
    ) -> EditResult:
        """Add images to the collection. An item that already exists takes the new non-empty values.

        Pass either a table (`labels`, `id_column`, `ids_from`) or values (`ids`, `columns`).

        Args:
            images: A directory or other image source, or images as `encode` accepts them.
            labels: The path or URL of a label table.
            id_column: The table column that identifies each row's image file, as in a fit.
            ids_from: The table column that holds the item ids; "file" uses the file names.
            ids: One item id per image. An id is generated where it is None.
            columns: A dict of column values for each image, or one dict for all.

        Returns:
            The new item count, the `added` ids, and the `ids` of all the images.

        Raises:
            UserError: If an id or value is invalid, if an id exists with a different image, or if
                both a table and values are passed.
        """
        return self._read_and_ingest(images, labels, id_column, ids_from, ids, columns, False)

    def upsert(
        self,
        images: ImageInputs,
        labels: PathOrUrl | None = None,
        id_column: str | None = None,
        *,
        ids_from: str | None = None,
        ids: ItemIds | None = None,
        columns: ColumnValues | Sequence[ColumnValues] | None = None,
    ) -> EditResult:
        """Add images like `add`, but replace the image and all values of an id that exists.

        Args:
            images: A directory or other image source, or images as `encode` accepts them.
            labels: The path or URL of a label table.
            id_column: The table column that identifies each row's image file, as in a fit.
            ids_from: The table column that holds the item ids; "file" uses the file names.
            ids: One item id per image. Either this or `ids_from` is required.
            columns: A dict of column values for each image, or one dict for all.

        Returns:
            The new item count, and the `added` and `replaced` ids.

        Raises:
            UserError: If an image has no id, if an id or value is invalid, or if both a table and
                values are passed.
        """
        return self._read_and_ingest(images, labels, id_column, ids_from, ids, columns, True)

    def relabel(self, columns: Mapping[str, ColumnValues]) -> EditResult:
        """Set column values of existing items.

        Args:
            columns: The new values by item id, as in {"a": {"site": "north"}}. None clears a value,
                and columns that are not named are unchanged.

        Returns:
            The item count, and the number of items that changed as `relabelled`.

        Raises:
            UserError: If an id is unknown or a value does not suit its column.
        """
        if not isinstance(columns, Mapping):
            raise UserError('columns must map ids to values, as in {"a": {"site": "north"}}.')
        with self._writer.lock_collection() as scratch_directory:
            collection = self.model.collection
            warnings: list[str] = []
            locations = self._get_locations(map(parse_id, columns), "relabelled")
            updates = normalise_rows(columns.values(), collection, warnings)
            rows = [
                collection.get_column_values(location) | update
                for location, update in zip(locations, updates, strict=True)
            ]
            new_items = build_items([item.file for item in locations], rows, collection, warnings)
            warnings += check_column_types(new_items.columns, collection)
            names = [column.name for column in new_items.labels.columns]
            mask = np.array([[name in update for name in names] for update in updates], bool)
            selection = collection.select_items(locations)
            items, is_changed = overwrite_metadata(
                collection.load_items(selection), new_items, mask.reshape(len(rows), len(names))
            )
            for warning in warnings:
                self.progress.log_message(warning)
            if len(changed_rows := np.flatnonzero(is_changed)):
                items, selection = items.take(changed_rows), selection[changed_rows]
                serials = collection.get_serials(selection)
                self._writer.append_segment(scratch_directory, items, selection, serials, serials)
        return self._finish_edit(EditResult(len(collection), [], [], len(changed_rows)))

    def remove(self, ids: str | Iterable[str], missing_ok: bool = False) -> EditResult:
        """Remove items from the collection, and erase their data from disk.

        Erasure from a segment of 1,024 rows or more starts after ten minutes, or at process exit.

        Args:
            ids: One item id or several.
            missing_ok: Whether to ignore unknown ids.

        Returns:
            The new item count and the `removed` ids.

        Raises:
            UserError: If an id is unknown and `missing_ok` is false, or if no item would remain.
                Nothing is removed in either case.
        """
        ids = [*dict.fromkeys(map(parse_id, list_ids(ids)))]
        self._erase_removed_items()  # This call may be the retry of a killed one.
        with self._writer.lock_collection() as scratch_directory:
            collection = self.model.collection
            ids = filter(collection.find_location, ids) if missing_ok else ids
            locations = sorted(self._get_locations(ids, "removed"), key=lambda item: item.serial)
            if len(locations) == len(collection):
                raise UserError(
                    "Cannot remove every item. To replace them all, use `eyespot index rebuild`."
                )
            if locations:
                empty = collection.select_items([])
                tombstones = collection.get_serials(collection.select_items(locations))
                self._writer.append_segment(
                    scratch_directory,
                    collection.load_items(empty),
                    empty,
                    tombstones[:0],
                    tombstones,
                )
            removed_ids = [location.id for location in locations]
        return self._finish_edit(EditResult(len(collection) - len(locations), [], removed_ids, 0))

    def compact(self) -> EditResult:
        """Merge all segments now, which erases removed and replaced data from disk.

        Returns:
            The item count.
        """
        self._writer.merge_all_segments()
        return EditResult(len(self.model.collection), [], [], 0)

    def rebuild(
        self,
        images: PathOrUrl | None = None,
        labels: PathOrUrl | None = None,
        id_column: str | None = None,
        recall: float | None = None,
        *,
        ids_from: str | None = None,
    ) -> EditResult:
        """Rewrite the collection and rebuild its approximate indexes.

        Args:
            images: A directory or other image source that replaces all the items.
            labels: The path or URL of a label table. Without `images`, it relabels the existing
                items by file name.
            id_column: The table column that identifies each row's image file, as in a fit.
            recall: The indexes' target recall@10, from 0.5 to 0.999. By default it is unchanged.
            ids_from: The column whose values become the item ids; "file" uses the file names.

        Returns:
            The new item count, the `added` and `removed` ids, and the `relabelled` count.

        Raises:
            UserError: If `recall` is out of range, if an id is invalid, or if a row of `labels`
                matches several items.
        """
        if recall is not None and not MIN_RECALL <= recall <= MAX_RECALL:
            raise UserError(f"The recall must be {MIN_RECALL} to {MAX_RECALL}, not {recall}.")
        if images is None:
            with self._writer.lock_collection():
                items, relabelled_count = self._relabel_by_file_name(labels, id_column)
                selection = self.model.collection.live_selection
                serials = self.model.collection.get_serials(selection)
                if ids_from:
                    selection = selection.replace_ids(extract_ids(items, ids_from))
                is_modified = bool(relabelled_count or ids_from)
                return self._replace_items(
                    items, selection, serials, recall, relabelled_count, is_modified
                )
        with (
            self._reader.read_with_table(
                images, labels, id_column, ids_from, not ids_from
            ) as batch,
            self._writer.lock_collection() as scratch_directory,
        ):
            ingestion, new_items, new_data = self._encode_new_images(batch, scratch_directory, True)
            existing_data = self.model.collection.select_items([*ingestion.existing_rows])
            old_items = self.model.collection.load_items(existing_data)
            items = self._get_matched_items(ingestion, old_items)
            items = replace(items, split=old_items.split, groups=old_items.groups)
            if unlabelled_count := int((has_metadata(old_items) & ~has_metadata(items)).sum()):
                self.progress.log_message(
                    f"{unlabelled_count:,} items no longer have labels. Pass --labels to set them."
                )
            items, selection = items.concat_items(new_items), existing_data.concatenate(new_data)
            # The serials are reassigned, and every value now comes from this edit.
            (self._writer.directory / BASE_TABLE_FILE).unlink(missing_ok=True)
            return self._replace_items(items, selection, np.arange(len(items)), recall, 0, True)

    def ingest_batch(self, batch: IngestBatch, replace_existing: bool) -> EditResult:
        """Apply `add` to a parsed `batch`, or `upsert` if `replace_existing` is set."""
        if replace_existing and None in batch.ids:
            raise UserError(
                "An upsert needs an id for each image. Pass `ids` or --ids-from COLUMN."
            )
        with self._writer.lock_collection() as scratch_directory:
            collection = self.model.collection
            for warning in check_column_types(batch.items.columns, collection):
                self.progress.log_message(warning)
            ingestion, new_items, new_data = self._encode_new_images(
                batch, scratch_directory, replace_existing
            )
            existing_rows, replacements = ingestion.existing_rows, ingestion.replaced_locations
            if existing_rows and not replace_existing:
                files = format_list(batch.items.files[row] for row in existing_rows.values())
                message = f"Already in the collection ({len(existing_rows):,}): {files}."
                self.progress.log_message(message)
            existing_data = collection.select_items([*existing_rows])
            items, is_changed = self._update_items(ingestion, collection.load_items(existing_data))
            changed_rows = np.flatnonzero(is_changed)
            serials = collection.next_serial + np.arange(len(new_items))
            for index, location in replacements.items():
                serials[index] = location.serial
            serials = np.append(collection.get_serials(existing_data[changed_rows]), serials)
            groups = collection.next_serial + np.unique(new_items.groups, return_inverse=True)[1]
            if len(serials):
                groups = np.append(items.groups[changed_rows], groups)
                items = replace(items.take(changed_rows).concat_items(new_items), groups=groups)
                data = existing_data[changed_rows].concatenate(new_data)
                tombstones = serials[serials < collection.next_serial]
                self._writer.append_segment(scratch_directory, items, data, serials, tombstones)
            new_ids = new_data.gather_entries()["id"].to_pylist()
            added_ids = [item_id for i, item_id in enumerate(new_ids) if i not in replacements]
            replaced_ids = tuple(location.id for location in replacements.values())
            item_count, all_ids = len(collection) + len(added_ids), tuple(ingestion.ids)
            result = EditResult(item_count, added_ids, [], len(changed_rows), replaced_ids, all_ids)
        return self._finish_edit(result)

    @property
    def _writer(self) -> CollectionWriter:
        timeout_seconds = -1 if self.lock_timeout_seconds is None else self.lock_timeout_seconds
        return CollectionWriter(self.model, self.progress, timeout_seconds)

    @property
    def _reader(self) -> BatchReader:
        return BatchReader(self.model.collection, self.model.preprocessor, self.progress)

    def _read_and_ingest(
        self,
        images: ImageInputs,
        labels: PathOrUrl | None,
        id_column: str | None,
        ids_from: str | None,
        ids: ItemIds | None,
        columns: ColumnValues | Sequence[ColumnValues] | None,
        is_upsert: bool,
    ) -> EditResult:
        if ids is None and columns is None:
            with self._reader.read_with_table(images, labels, id_column, ids_from) as batch:
                return self.ingest_batch(batch, is_upsert)
        if labels or id_column or ids_from:
            raise UserError("Pass either a label table, or `ids` and `columns`, but not both.")
        return self.ingest_batch(self._reader.read_with_values(images, ids, columns), is_upsert)

    def _finish_edit(self, result: EditResult) -> EditResult:
        """Run due erasures and merges, except a server's large ones, and return `result`."""
        if self.lock_timeout_seconds is None:
            self._writer.merge_large_segments()
        self._erase_removed_items()
        return result

    def _erase_removed_items(self) -> None:
        self._writer.erase_from_small_segments()
        if self.lock_timeout_seconds is None:
            self._writer.defer_erasure()

    def _get_locations(self, ids: Iterable[str], action: str) -> list[ItemLocation]:
        """Return the locations of `ids`, or raise NotFoundError that names the failed `action`."""
        locations = {item_id: self.model.collection.find_location(item_id) for item_id in ids}
        if unknown_ids := sorted(repr(item_id) for item_id in locations if not locations[item_id]):
            raise NotFoundError(
                f"No item has the id {format_list(unknown_ids)}, so nothing was {action}. "
                "Use ids as `eyespot search` prints them."
            )
        return [*filter(None, locations.values())]

    def _encode_new_images(
        self, batch: IngestBatch, scratch_directory: Path, replace_existing: bool
    ) -> tuple[Ingestion, Items, ItemSelection]:
        """Match `batch` to the collection. Return the matches, and the new items and their data."""
        ingestion = Ingestion(self.model.collection, batch, replace_existing)
        new_data = ingestion.ingest_images(
            self.model.preprocessor, self.model.compute_item_arrays, scratch_directory
        )
        if duplicates := ingestion.duplicate_files:
            message = f"Duplicates, stored once ({len(duplicates):,}): {format_list(duplicates)}."
            self.progress.log_message(message)
        items = batch.items.take(np.array(ingestion.new_rows, int))
        # New items belong to the test split, because the model was not trained on them.
        items = replace(items, split=SplitArray.create_full(len(items), TEST))
        if any(ingestion.object_numbers):
            items = items.with_object_numbers(ingestion.object_numbers)
        return ingestion, items, new_data

    def _get_matched_items(self, ingestion: Ingestion, old_items: Items) -> Items:
        """Return the batch rows that match `old_items`, with the object numbers of `old_items`."""
        items = ingestion.batch.items.take(np.array([*ingestion.existing_rows.values()], int))
        has_objects = self.model.preprocessor.calibrator.each_object
        if has_objects and OBJECT_COLUMN in old_items.columns.column_names:
            return items.with_object_numbers(old_items.columns[OBJECT_COLUMN].to_pylist())
        return items

    def _update_items(self, ingestion: Ingestion, old_items: Items) -> tuple[Items, np.ndarray]:
        """Return `old_items` updated from their batch rows, and an (n,) mask of changes."""
        updates = self._get_matched_items(ingestion, old_items)
        if not ingestion.replace_existing:
            return merge_metadata(old_items, updates)
        overwrite_mask = np.ones_like(old_items.labels.known)
        items, is_changed = overwrite_metadata(old_items, updates, overwrite_mask)
        is_renamed = np.array([*map(str.__ne__, old_items.files, updates.files)], bool)
        return replace(items, files=updates.files), is_changed | is_renamed

    def _relabel_by_file_name(
        self, table: PathOrUrl | None, id_column: str | None
    ) -> tuple[Items, int]:
        """Return all items updated from `table`, and the number that changed."""
        items = self.model.collection.items
        if not table and not id_column:
            return items, 0
        file_counts = Counter(items.files)
        files = sorted(file_counts)
        updates = self._reader.read_items(
            self.model.directory, table, id_column, files, False
        ).items
        labelled_files = (updates.files[row] for row in np.flatnonzero(has_metadata(updates)))
        if ambiguous_files := [file for file in labelled_files if file_counts[file] > 1]:
            raise UserError(
                f"Several items are named {format_list(ambiguous_files)}. To label one of them, "
                "pass its directory and the table to `eyespot index add`."
            )
        self.progress.log_message("Items keep their values where the table has no row or no value.")
        row_by_file = {file: row for row, file in enumerate(updates.files)}
        rows = np.array([*map(row_by_file.get, items.files)])
        items, is_changed = merge_metadata(items, updates.take(rows))
        return items, int(is_changed.sum())

    def _replace_items(
        self,
        items: Items,
        selection: ItemSelection,
        serials: np.ndarray,
        recall: float | None,
        relabelled_count: int,
        is_modified: bool,
    ) -> EditResult:
        """Publish a version that contains only `items`. The caller holds the writer lock."""
        previous, ids = self.model.collection, selection.gather_entries()["id"].to_pylist()
        old_ids, new_ids = set(previous.ids), set(ids)
        recall = recall or previous.manifest.recall
        is_modified = is_modified or previous.manifest.changed
        directory, version = self._writer.directory, previous.version + 1
        erase_base_rows(directory, previous.find_removed_serials())
        write_version(
            directory, version, items, selection, serials, recall, is_modified, self.progress
        )
        self.model.refresh()
        added_ids = [item_id for item_id in ids if item_id not in old_ids]
        removed_ids = [item_id for item_id in previous.ids if item_id not in new_ids]
        return EditResult(len(items), added_ids, removed_ids, relabelled_count)
