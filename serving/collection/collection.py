"""Read one version of a collection: the rows of its segments that no tombstone deletes."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa

from catalog.images.capture_conditions import CONDITIONS_SCHEMA
from catalog.labels.items import Items
from catalog.runtime.devices import Device
from catalog.runtime.errors import NotFoundError, UserError
from index.templates import Templates
from index.vectors import ItemArrays, list_spaces
from serving.collection import records
from serving.collection.item_data import ItemSelection
from serving.collection.manifest import get_manifest_mtime, verify_manifest
from serving.collection.segments import ItemLocation, Segment
from serving.collection.versions import SEGMENTS_DIRECTORY, VersionManifest, read_current_version


class Collection:
    """An immutable snapshot of one version, unaffected by later writes.

    Lookups by id or digest return an `ItemLocation`, and take logarithmic time per segment. Members
    that take or return a `row` view all live items as one table, which is built on first use.
    """

    def __init__(
        self,
        directory: Path,
        templates: Templates | None = None,
        device: Device = "cpu",
        previous: "Collection | None" = None,
    ) -> None:
        """Open the current version in `directory`, reusing segments and indexes of `previous`."""
        reusable_segments = previous.segments if previous else []
        cache = {(s.directory, s.manifest_mtime): s for s in reusable_segments}
        while True:
            self.version = read_current_version(directory)
            self.version_directory = directory / str(self.version)
            try:
                self.manifest = verify_manifest(self.version_directory, VersionManifest)
                paths = [directory / SEGMENTS_DIRECTORY / name for name in self.manifest.segments]
                paths = paths or [self.version_directory]
                for path in paths:
                    if (key := (path, get_manifest_mtime(path))) not in cache:
                        cache[key] = Segment(path, templates, device)
                self.segments: list[Segment] = [cache[p, get_manifest_mtime(p)] for p in paths]
                break
            except (UserError, OSError, KeyError):
                # Retry if a writer has published the next version and removed this one.
                if read_current_version(directory) == self.version:
                    raise
        self._live_masks: dict[Segment, np.ndarray | None] = {}

    def __len__(self) -> int:
        return self._item_count

    @cached_property
    def _item_count(self) -> int:
        return sum(map(self.count_live_rows, self.segments))

    def count_live_rows(self, segment: Segment) -> int:
        """Return the number of rows of `segment` that are not deleted."""
        live_mask = self.get_live_mask(segment)
        return len(segment) if live_mask is None else int(np.count_nonzero(live_mask))

    def get_live_mask(self, segment: Segment) -> np.ndarray | None:
        """Return an (n,) mask of the live rows of `segment`, or None if no row is deleted."""
        if segment not in self._live_masks:
            later_segments, live_mask = self.segments[self.segments.index(segment) + 1 :], None
            deletions = (segment.find_deleted_rows(s) for s in later_segments if len(s.tombstones))
            for rows in filter(len, deletions):
                live_mask = np.ones(len(segment), bool) if live_mask is None else live_mask
                live_mask[rows] = False
            self._live_masks[segment] = live_mask
        return self._live_masks[segment]

    def find_removed_serials(self, segment_range: slice = slice(None)) -> np.ndarray:
        """Return the serials of removed items that `segments[segment_range]` still stores."""
        serials = [
            np.intersect1d(segment.serials[segment.find_deleted_rows(later)], later.removed_serials)
            for index, later in enumerate(self.segments)
            if len(later.removed_serials)
            for segment in self.segments[:index][slice(*segment_range.indices(len(self.segments)))]
        ]
        return np.concatenate([np.zeros(0, np.int64), *serials])

    @property
    def spaces(self) -> list[str]:
        """The names of the vector spaces that can be searched."""
        return list_spaces(self.segments[0].item_data.arrays)

    @property
    def next_serial(self) -> int:
        """A number greater than every item's serial and group."""
        return self.manifest.serials or max(len(self), int(self.items.groups.max()) + 1)

    @cached_property
    def column_types(self) -> dict[str, pa.DataType | None]:
        """The common type of each label table column across segments; None if it is all null."""
        return records.infer_column_types(segment.column_table for segment in self.segments)

    def find_location(self, item_id: str) -> ItemLocation | None:
        """Return the location of the item `item_id`, or None if there is no such item."""
        return next(self._iter_matches("id", item_id), None)

    def get_location(self, item_id: str) -> ItemLocation:
        """Return the location of the item `item_id`. Raise NotFoundError if there is none."""
        if not (location := self.find_location(item_id)):
            raise NotFoundError(f"No item has the id {item_id!r}. Use an id from a search result.")
        return location

    def find_by_digest(self, digest: str) -> list[ItemLocation]:
        """Return the items whose file content has `digest`, in serial order."""
        return sorted(self._iter_matches("digest", digest), key=lambda location: location.serial)

    def get_any_item(self) -> ItemLocation:
        """Return the first live row of the first segment that has one."""
        segment = next(filter(self.count_live_rows, self.segments))
        live_mask = self.get_live_mask(segment)
        return ItemLocation(segment, 0 if live_mask is None else int(live_mask.argmax()))

    def get_column_values(self, location: ItemLocation) -> dict[str, object]:
        """Return the item's value in every label table column, or None where it is missing."""
        values, table = dict.fromkeys(self.column_types), location.segment.column_table
        for name, column in zip(table.column_names, table.columns, strict=True):
            if (scalar := column[location.row]).is_valid:
                if scalar.type != self.column_types[name]:
                    scalar = scalar.cast(self.column_types[name], safe=False)
                values[name] = scalar.as_py()
        return values

    def select_items(self, locations: Sequence[ItemLocation]) -> ItemSelection:
        """Return a selection of the items at `locations`, in that order."""
        index_by_segment = {segment: index for index, segment in enumerate(self.segments)}
        indices = np.array([index_by_segment[location.segment] for location in locations], np.int32)
        rows = np.array([location.row for location in locations], np.int64)
        return ItemSelection([segment.item_data for segment in self.segments], indices, rows)

    def select_live_items(self, segment_range: slice = slice(None)) -> ItemSelection:
        """Return a selection of the live items of `segments[segment_range]`, in serial order."""
        source_rows, segments = [], self.segments[segment_range]
        for segment in self.segments:
            live_mask = self.get_live_mask(segment) if segment in segments else np.zeros(0, bool)
            rows = np.arange(len(segment)) if live_mask is None else np.flatnonzero(live_mask)
            source_rows.append((segment.item_data, rows))
        selection = ItemSelection.from_sources(source_rows)
        return selection[np.argsort(self.get_serials(selection), kind="stable")]

    def get_serials(self, selection: ItemSelection) -> np.ndarray:
        """Return the (n,) serial numbers of a `selection` from this collection."""
        serials = np.empty(len(selection), np.int64)
        for segment_index, positions in selection.group_by_source():
            serials[positions] = self.segments[segment_index].serials[selection.rows[positions]]
        return serials

    def load_items(self, selection: ItemSelection) -> Items:
        """Return the file names, labels and columns of a `selection` from this collection."""
        tables = [
            self._read_records(self.segments[segment_index], selection.rows[positions])
            for segment_index, positions in selection.group_by_source()
        ] or [self._read_records(self.segments[0], selection.rows)]
        return records.parse_items(selection.merge_tables(tables), self.segments[0].label_columns)

    def _read_records(self, segment: Segment, rows: np.ndarray) -> pa.Table:
        """Return `rows` of `segment`, with the label table columns cast to `column_types`."""
        table = segment.column_table
        table = table.take(rows) if table.num_columns else table
        core_table = segment.records.select(records.CORE_COLUMNS).take(rows)
        table = records.cast_columns(table, len(rows), self.column_types)
        return records.append_section(core_table, records.COLUMN_PREFIX, table)

    def _iter_matches(self, key: str, value: str) -> Iterator[ItemLocation]:
        """Yield the live items whose `key` ("id" or "digest") equals `value`."""
        for segment in self.segments:
            for row in segment.find_rows(key, value):
                if (live_mask := self.get_live_mask(segment)) is None or live_mask[row]:
                    yield ItemLocation(segment, row)

    # All live items as one table, in serial order

    @cached_property
    def live_selection(self) -> ItemSelection:
        return self.select_live_items()

    @cached_property
    def items(self) -> Items:
        if len(self.segments) == 1:
            return records.parse_items(self.segments[0].records, self.segments[0].label_columns)
        return self.load_items(self.live_selection)

    @cached_property
    def arrays(self) -> ItemArrays:
        if len(self.segments) == 1:
            return self.segments[0].item_data.arrays
        return _LazyArrays(self.live_selection)

    @cached_property
    def entries(self) -> pa.Table:
        """The id, thumbnail offset, digest, measurements and capture conditions of every item."""
        if len(self.segments) == 1:
            return self.segments[0].item_data.entries
        return self.live_selection.gather_entries()

    @cached_property
    def ids(self) -> list[str]:
        return self.entries["id"].to_pylist()

    @cached_property
    def _serials(self) -> np.ndarray:
        return self.get_serials(self.live_selection)

    def get_row_location(self, row: int) -> ItemLocation:
        segment = self.segments[self.live_selection.source_indices[row]]
        return ItemLocation(segment, int(self.live_selection.rows[row]))

    def get_row_index(self, item_id: str) -> int:
        """Return the row of the item `item_id`. Raise NotFoundError if there is none."""
        return int(self._serials.searchsorted(self.get_location(item_id).serial))

    def find_rows_by_digest(self, digest: str) -> list[int]:
        """Return the rows of the items whose file content has `digest`."""
        locations = self.find_by_digest(digest)
        return [int(self._serials.searchsorted(location.serial)) for location in locations]

    def get_row_values(self, row: int) -> dict[str, object]:
        """Return the label table values of the item in `row`, by column name."""
        return self.get_column_values(self.get_row_location(row))

    def get_row_measures(self, row: int) -> list[float]:
        """Return the values of `PreprocessingPlan.measurement_names` for the item in `row`."""
        names = self.entries.column_names[3:]  # After id, thumbnail_end and digest.
        return [self.entries[n][row].as_py() for n in names if n not in CONDITIONS_SCHEMA.names]

    def get_thumbnail(self, row: int) -> bytes:
        """Return the JPEG thumbnail of the item in `row`."""
        return self.get_row_location(row).thumbnail


class _LazyArrays(Mapping[str, np.ndarray]):
    """The arrays of a selection, each copied from its segments on first access."""

    def __init__(self, selection: ItemSelection) -> None:
        self._selection, self._names = selection, selection.array_names
        self._cache: dict[str, np.ndarray] = {}

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._cache:
            self._cache[name] = self._selection.gather_array(name)
        return self._cache[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
