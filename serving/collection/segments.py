"""Read and write segments: immutable sets of items, with their indexes and tombstones.

Each item has a permanent serial number, which orders the collection. A tombstone is a serial whose
rows in earlier segments are deleted, so an update is stored as a tombstone and a new row.
"""

import logging
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from catalog.labels.format1 import load_format1_items
from catalog.labels.items import Items
from catalog.labels.label_matrix import LabelColumn
from catalog.runtime.atomic import fsync_directory
from catalog.runtime.devices import Device
from catalog.runtime.file_bytes import read_file_buffer
from catalog.runtime.progress import NullProgress, Progress
from index.ann import CHUNK_ROWS, DEFAULT_RECALL, AnnIndex
from index.gallery import Gallery
from index.templates import Templates
from serving.collection import records
from serving.collection.item_data import ItemData, ItemSelection
from serving.collection.manifest import (
    ChecksumManifest,
    check_label_count,
    compute_checksums,
    get_manifest_mtime,
    verify_manifest,
    write_manifest,
)
from serving.collection.records import COLUMN_PREFIX, ENTRY_PREFIX

ITEMS_FILE, THUMBNAILS_FILE, TOMBSTONES_FILE = "items.arrow", "thumbnails.bin", "tombstones.bin"
MAX_SEGMENT_ROWS = 2**20
"""Bounds the cost of a merge or index build, and the unit of work assigned to a shard."""
MAX_DISTINCT_VALUES = 10_000
LOOKUP_KEYS = ("id", "digest")


class SegmentManifest(ChecksumManifest, frozen=True):
    """The contents of a segment's manifest.json."""

    format: int = 2
    """A format 1 collection is a single segment that stores its items in Parquet."""
    label_columns: tuple[LabelColumn, ...] = ()


class Segment:
    """An open segment. Its files are opened eagerly, so that it survives a merge deleting them."""

    def __init__(
        self, directory: Path, templates: Templates | None = None, device: Device = "cpu"
    ) -> None:
        self.directory, self.manifest = directory, verify_manifest(directory, SegmentManifest)
        self.manifest_mtime = get_manifest_mtime(directory)
        self._templates, self._device = templates, device
        if self.manifest.format == 1:
            items, self.tombstones = load_format1_items(directory), np.zeros(0, np.int64)
            self.label_columns = items.labels.columns
            entries = pq.ParquetFile(directory / "entries.parquet").read()
            table = records.build_records(items, np.arange(len(items)))
            self.records = _append_entries(table, entries)
        else:
            self.label_columns = self.manifest.label_columns
            self.records = pa.ipc.open_file(read_file_buffer(directory / ITEMS_FILE)).read_all()
            self.tombstones = np.fromfile(directory / TOMBSTONES_FILE, "<i8")
        if templates:
            check_label_count(directory, self.label_columns, len(templates.calibration))
        array_names = [file[:-4] for file in self.manifest.checksums if file.endswith(".npy")]
        thumbnails = np.frombuffer(read_file_buffer(directory / THUMBNAILS_FILE), np.uint8)
        entries = records.extract_section(self.records, ENTRY_PREFIX)
        self.item_data = ItemData(entries, thumbnails, _load_arrays(directory, array_names))
        self.column_table = records.extract_section(self.records, COLUMN_PREFIX)
        self.serials: np.ndarray = self.records["serial"].to_numpy()
        self.filter_cache: dict[object, np.ndarray] = {}
        """The packed row masks of recently used filter conditions, oldest first."""
        self._distinct_values: dict[str, pa.Array | None] = {}
        self._deleted_rows: WeakKeyDictionary[Segment, np.ndarray] = WeakKeyDictionary()

    def __len__(self) -> int:
        return len(self.records)

    @cached_property
    def gallery(self) -> Gallery:
        """The searchable vectors and labels of all rows, including deleted ones."""
        labels = records.parse_labels(self.records, self.label_columns)
        load_index = partial(_load_index, self.directory, self.manifest_mtime)
        return Gallery(self.item_data.arrays, labels, self._templates, load_index, self._device)

    @cached_property
    def removed_serials(self) -> np.ndarray:
        """The tombstones with no new row in this segment: removals, as opposed to updates."""
        return self.tombstones[~np.isin(self.tombstones, self.serials)]

    def find_rows(self, key: str, value: str) -> list[int]:
        """Return the rows, including deleted ones, whose `key` from LOOKUP_KEYS equals `value`.

        This is a binary search of a stored sort order, so it reads little of the file.
        """
        order, column = self.records[f"by_{key}"].to_numpy(), self.item_data.entries[key]

        def get_value(row: int) -> str:
            return column[row].as_py()

        start = bisect_left(order, value, key=get_value)
        if start == len(order) or get_value(order[start]) != value:
            return []
        return order[start : bisect_right(order, value, start, key=get_value)].tolist()

    def list_distinct_values(self, name: str) -> pa.Array | None:
        """Return the distinct non-null values of the column `name` as text, deleted rows included.

        Return None if there are more than MAX_DISTINCT_VALUES.
        """
        if name not in self._distinct_values:
            table = records.cast_columns(self.column_table, len(self), {name: pa.string()})
            values = table[name].unique().drop_null()
            self._distinct_values[name] = values if len(values) <= MAX_DISTINCT_VALUES else None
        return self._distinct_values[name]

    def find_deleted_rows(self, later_segment: "Segment") -> np.ndarray:
        """Return the rows of this segment for which `later_segment` has tombstones."""
        if (rows := self._deleted_rows.get(later_segment)) is None:
            rows = self.serials.searchsorted(tombstones := later_segment.tombstones)
            in_range = rows < len(self)
            rows = rows[in_range][self.serials[rows[in_range]] == tombstones[in_range]]
            self._deleted_rows[later_segment] = rows
        return rows


class ItemLocation(NamedTuple):
    """The segment and row that store one item."""

    segment: Segment
    row: int

    @property
    def id(self) -> str:
        return self.segment.item_data.entries["id"][self.row].as_py()

    @property
    def digest(self) -> str:
        return self.segment.item_data.entries["digest"][self.row].as_py()

    @property
    def file(self) -> str:
        return self.segment.records["file"][self.row].as_py()

    @property
    def serial(self) -> int:
        return int(self.segment.serials[self.row])

    @property
    def thumbnail(self) -> bytes:
        """The item's thumbnail as a JPEG."""
        return self.segment.item_data.get_thumbnail(self.row)

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """A copy of the item's arrays, each with a leading axis of length 1."""
        arrays = self.segment.item_data.arrays
        return {name: np.array(array[self.row : self.row + 1]) for name, array in arrays.items()}


def write_segments(
    directory: Path,
    items: Items,
    selection: ItemSelection,
    serials: np.ndarray,
    tombstones: Sequence[int] | np.ndarray = (),
    recall: float = DEFAULT_RECALL,
    progress: Progress | None = None,
) -> list[Path]:
    """Write `items` in serial order as the fewest possible segments, and return their paths.

    `selection` and `serials` have one row per item, and `tombstones` go in the first segment.
    `directory` must not hold segments yet. No lock is needed: readers see only published segments.
    """
    order, paths = np.argsort(serials, kind="stable"), []
    segment_count = max(1, -(-len(order) // MAX_SEGMENT_ROWS))
    for index, rows in enumerate(np.array_split(order, segment_count)):
        paths.append(path := directory / str(index))
        table = records.build_records(items.take(rows), serials[rows])
        _write_files(
            path, table, items.labels.columns, selection[rows], () if index else tombstones
        )
        if len(rows):
            _write_indexes(path, recall, progress or NullProgress())
        fsync_directory(path, include_files=True)
    return paths


def _write_files(
    directory: Path,
    table: pa.Table,
    label_columns: tuple[LabelColumn, ...],
    selection: ItemSelection,
    tombstones: Sequence[int] | np.ndarray,
) -> None:
    directory.mkdir(parents=True)
    table = _append_entries(table, selection.gather_entries())
    records.write_arrow_file(directory / ITEMS_FILE, table)
    (directory / TOMBSTONES_FILE).write_bytes(np.unique(np.asarray(tombstones, "<i8")).tobytes())
    with (directory / THUMBNAILS_FILE).open("wb") as file:
        file.writelines(selection.iter_thumbnails())
    for name in selection.array_names:
        _write_array(directory / f"{name}.npy", name, selection)
    manifest = SegmentManifest(checksums=compute_checksums(directory), label_columns=label_columns)
    write_manifest(directory, manifest)


def _write_indexes(directory: Path, recall: float, progress: Progress) -> None:
    """Build the approximate indexes. They are only caches, so the manifest does not list them."""
    gallery = Segment(directory).gallery
    for space in gallery.large_spaces:
        progress.log_message(f"Building the approximate index of {space}.")
        index = gallery.build_index(space, recall)
        index.save(directory / f"{space}.index")
        progress.log_message(
            f"Its recall@10 is {index.recall:.3f}, scanning {index.scan_budget:,} vectors."
        )


def _append_entries(table: pa.Table, entries: pa.Table) -> pa.Table:
    """Return `table` with `entries` and a sort order for each of LOOKUP_KEYS."""
    for key in LOOKUP_KEYS:
        table = table.append_column(f"by_{key}", pc.sort_indices(entries[key]).cast(pa.int32()))
    # One chunk, because Arrow's `take` would concatenate multiple chunks on every call.
    return records.append_section(table, ENTRY_PREFIX, entries).combine_chunks()


def _write_array(path: Path, name: str, selection: ItemSelection) -> None:
    """Stream the array `name` to a .npy file. A memory map would crash on a full disk."""
    shape = (len(selection), *selection.sources[0].arrays[name].shape[1:])
    with path.open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for start in range(0, len(selection), CHUNK_ROWS):
            file.write(selection[start : start + CHUNK_ROWS].gather_array(name).data)


def _load_arrays(directory: Path, names: Sequence[str]) -> dict[str, np.ndarray]:
    arrays = {}
    for name in names:
        file = pa.BufferReader(read_file_buffer(directory / f"{name}.npy"))
        np.lib.format.read_magic(file)
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        arrays[name] = np.frombuffer(file.read_buffer(), dtype).reshape(shape)
    return arrays


def _load_index(directory: Path, manifest_mtime: int | None, space: str) -> AnnIndex | None:
    """Return the stored index of `space`, or None to fall back to exact search."""
    index = AnnIndex.load(directory / f"{space}.index")
    if get_manifest_mtime(directory) != manifest_mtime:
        return None  # A later fit has replaced the segment, or a merge has deleted it.
    if index is None:
        logging.getLogger(__name__).warning(
            "The index of %s is missing, damaged or from another FAISS version, so this search is "
            "exact and slow. Rebuild it with `eyespot index rebuild RUN`.",
            space,
        )
    return index
