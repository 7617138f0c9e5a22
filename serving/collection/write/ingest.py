"""Match incoming images to existing items, and compute vectors and thumbnails for new ones."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa

from catalog.labels.items import OBJECT_COLUMN, Items
from catalog.preprocessing.preprocessor import PreprocessedImage, Preprocessor
from catalog.runtime.errors import ConflictError, UserError
from catalog.runtime.file_bytes import read_file_buffer
from serving.collection.collection import Collection
from serving.collection.item_data import (
    THUMBNAIL_END_COLUMN,
    ItemData,
    ItemSelection,
    compute_item_id,
)
from serving.collection.segments import THUMBNAILS_FILE, ItemLocation
from serving.collection.write.column_values import format_value

ArrayExtractor = Callable[[Sequence[PreprocessedImage]], Mapping[str, np.ndarray]]


@dataclass(frozen=True)
class IngestBatch:
    """The images and metadata of one add, upsert or rebuild."""

    items: Items
    """One row per photograph."""
    ids: Sequence[str | None]
    """The user's id for each row, or None to generate one."""
    image_batches: Iterable[list[tuple[int, PreprocessedImage]]]
    """Each usable image with its row. A photograph with several objects has several images."""
    has_user_file_names: bool = True
    """Whether the user chose the file names, so that equal name and content identify an item."""


@dataclass
class Ingestion:
    """Sorts the images of `batch` into new, existing and duplicate. Fields record the outcome."""

    collection: Collection
    batch: IngestBatch
    replace_existing: bool
    """Whether a batch row replaces the item that it matches."""
    new_rows: list[int] = field(default_factory=list)
    """The batch row of each newly encoded image."""
    object_numbers: list[int | None] = field(default_factory=list)
    """The object number of each newly encoded image within its photograph."""
    replaced_locations: dict[int, ItemLocation] = field(default_factory=dict)
    """The item that a new image replaces, by that image's index in `new_rows`."""
    existing_rows: dict[ItemLocation, int] = field(default_factory=dict)
    """The batch row that matches each existing item with the same content."""
    duplicate_files: list[str] = field(default_factory=list)
    """Files that repeat the content of an earlier file in the batch, and add no values."""
    ids: list[str] = field(default_factory=list)
    """The item id of every image."""
    _rows_by_digest: dict[str, list[tuple[int, str]]] = field(default_factory=dict)
    """The (batch row, item id) of each image so far that had no user id."""
    _used_ids: set[str] = field(default_factory=set)

    def ingest_images(
        self, preprocessor: Preprocessor, compute_arrays: ArrayExtractor, scratch_directory: Path
    ) -> ItemSelection:
        """Encode the new images, streaming their data to `scratch_directory`, and return it.

        Raise ConflictError if an id exists with another image and `replace_existing` is false.
        """
        reference, entries, end = self.collection.segments[0].item_data, [], 0
        for batch in self.batch.image_batches:
            new_images, thumbnails = [], []
            for row, image in batch:
                if self._assign_id(row, image.digest):
                    thumbnails.append(preprocessor.make_thumbnail(image.rgba))
                    end += len(thumbnails[-1])
                    entry = {"id": self.ids[-1], THUMBNAIL_END_COLUMN: end, "digest": image.digest}
                    entries.append(entry | image.measurements | image.conditions)
                    self.object_numbers.append(image.object_number)
                    self.new_rows.append(row)
                    new_images.append(image)
            if new_images:
                outputs = compute_arrays(new_images)
                chunks = {n: outputs[n].astype(np.float32).tobytes() for n in reference.arrays}
                for name, chunk in (chunks | {THUMBNAILS_FILE: b"".join(thumbnails)}).items():
                    with (scratch_directory / name).open("ab") as file:
                        file.write(chunk)
        if not entries:
            return self.collection.select_items([])
        arrays = {}
        for name, reference_array in reference.arrays.items():
            flat_array = np.frombuffer(read_file_buffer(scratch_directory / name), "f4")
            arrays[name] = flat_array.reshape(-1, *reference_array.shape[1:])
        jpeg_bytes = np.frombuffer(read_file_buffer(scratch_directory / THUMBNAILS_FILE), np.uint8)
        data = ItemData(pa.Table.from_pylist(entries, reference.entries.schema), jpeg_bytes, arrays)
        return ItemSelection.from_sources([(data, np.arange(len(entries)))])

    def _assign_id(self, row: int, digest: str) -> bool:
        """Append the image's item id to `ids`, and return whether the image must be encoded."""
        if item_id := self.batch.ids[row]:
            is_new = self._match_by_id(item_id, row, digest)
        else:
            item_id, is_new = self._match_by_content(row, digest)
        self.ids.append(item_id)
        self._used_ids.add(item_id)
        return is_new

    def _match_by_id(self, item_id: str, row: int, digest: str) -> bool:
        """Record any item that has the user's `item_id`, and return whether the image is new."""
        if item_id in self._used_ids:
            raise UserError(
                f"{self.batch.items.files[row]} shows several objects, which cannot share the id "
                f"{item_id!r}. Add it without an id."
            )
        location = self.collection.find_location(item_id)
        if location and location.digest == digest:
            self.existing_rows[location] = row
            return False
        if location and not self.replace_existing:
            raise ConflictError(
                f"The item {item_id!r} has a different image, so nothing was added. "
                "To replace it, use upsert."
            )
        if location:
            self.replaced_locations[len(self.new_rows)] = location
        return True

    def _match_by_content(self, row: int, digest: str) -> tuple[str, bool]:
        """Return the item id for an image without a user id, and whether the image is new.

        Among images with the same `digest`, match an existing item with the same file name, then
        an earlier batch row that has all this row's values, then a compatible existing item.
        """
        file, seen_rows = self.batch.items.files[row], self._rows_by_digest.setdefault(digest, [])
        copies = [c for c in self.collection.find_by_digest(digest) if c not in self.existing_rows]
        values = self._format_row(row) if copies or seen_rows else {}
        name_matches = (copy for copy in copies if copy.file == file and self._is_updatable(copy))
        match = next(name_matches, None) if self.batch.has_user_file_names else None
        for seen_row, item_id in () if match else seen_rows:
            if values.items() <= self._format_row(seen_row).items():
                self.duplicate_files.append(file)
                return item_id, False
        if match := match or next((c for c in copies if self._is_compatible(c, values)), None):
            self.existing_rows[match] = row
            seen_rows.append((row, match.id))
            return match.id, False
        item_id = compute_item_id(digest, file)
        while item_id in self._used_ids or self.collection.find_location(item_id):
            prefix = compute_item_id(item_id, json.dumps(values, sort_keys=True))[:8]
            item_id = _append_id_checksum(prefix, digest)
        seen_rows.append((row, item_id))
        return item_id, True

    def _is_compatible(self, location: ItemLocation, values: dict[str, str]) -> bool:
        """Return whether a row with `values` may match the item without a conflicting value."""
        item_values = _format_values(self.collection.get_column_values(location))
        item_values = values | item_values if self._is_updatable(location) else item_values
        return self.replace_existing or values.items() <= item_values.items()

    def _is_updatable(self, location: ItemLocation) -> bool:
        """Return whether a row without an id may update the item, which a user id prevents."""
        return self.replace_existing or location.id in (
            compute_item_id(location.digest, location.file),
            _append_id_checksum(location.id[:8], location.digest),
        )

    def _format_row(self, row: int) -> dict[str, str]:
        columns = self.batch.items.columns
        return _format_values({name: columns[name][row].as_py() for name in columns.column_names})


def _append_id_checksum(prefix: str, digest: str) -> str:
    """Return the id of a further copy of an image. The checksum distinguishes it from user ids."""
    return prefix + compute_item_id(digest, prefix)[:8]


def _format_values(values: Mapping[str, object]) -> dict[str, str]:
    """Return the non-null `values` as text for comparison, without the object number."""
    return {n: format_value(v) for n, v in values.items() if v is not None and n != OBJECT_COLUMN}
