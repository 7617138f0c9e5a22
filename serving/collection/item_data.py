"""Hold items' entries, thumbnails and vectors, and select rows across several sources."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from index.vectors import ItemArrays

THUMBNAIL_END_COLUMN = "thumbnail_end"


def compute_item_id(digest: str, file: str) -> str:
    """Return an id derived from the content `digest` and `file` name, stable across fits."""
    return hashlib.sha256(f"{digest}/{file}".encode()).hexdigest()[:16]


@dataclass(frozen=True)
class ItemData:
    """Everything stored for a set of items except their file names and labels."""

    entries: pa.Table
    """One row per item: id, thumbnail_end, digest, measurements and any capture conditions."""
    thumbnail_bytes: np.ndarray
    """The concatenated JPEG thumbnails. `thumbnail_end` is the end offset of each."""
    arrays: ItemArrays

    def get_thumbnail(self, row: int) -> bytes:
        ends = self.entries[THUMBNAIL_END_COLUMN]
        start = ends[row - 1].as_py() if row else 0
        return self.thumbnail_bytes[start : ends[row].as_py()].tobytes()


SourceRows = tuple[ItemData, np.ndarray]
"""A source, and the indices of the rows to select from it."""


@dataclass(frozen=True)
class ItemSelection:
    """A lazy view of rows from several `ItemData` sources, in any order."""

    sources: Sequence[ItemData]
    source_indices: np.ndarray
    """(n,) each item's index into `sources`."""
    rows: np.ndarray
    """(n,) each item's row in its source."""

    @classmethod
    def from_sources(cls, parts: Sequence[SourceRows]) -> "ItemSelection":
        sources, rows = zip(*parts, strict=True)
        source_indices = np.repeat(np.arange(len(parts), dtype=np.int32), [*map(len, rows)])
        return cls(sources, source_indices, np.concatenate(rows).astype(np.int64))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, indices: np.ndarray | slice) -> "ItemSelection":
        return ItemSelection(self.sources, self.source_indices[indices], self.rows[indices])

    def concatenate(self, other: "ItemSelection") -> "ItemSelection":
        """Return this selection followed by `other`."""
        source_indices = np.append(self.source_indices, other.source_indices + len(self.sources))
        rows = np.append(self.rows, other.rows)
        return ItemSelection([*self.sources, *other.sources], source_indices, rows)

    def replace_ids(self, ids: Sequence[str]) -> "ItemSelection":
        """Return a copy whose items have `ids`, in order."""
        sources, new_ids = [*self.sources], pa.array(ids, pa.string())
        for source_index, positions in self.group_by_source():
            entries = sources[source_index].entries
            id_indices = np.zeros(len(entries), np.int64)
            id_indices[self.rows[positions]] = positions
            entries = entries.set_column(0, "id", new_ids.take(id_indices))
            sources[source_index] = replace(sources[source_index], entries=entries)
        return replace(self, sources=sources)

    @property
    def array_names(self) -> list[str]:
        """The arrays that every source has. An older model's items may lack a newer array."""
        return [n for n in self.sources[0].arrays if all(n in s.arrays for s in self.sources[1:])]

    def group_by_source(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the index of each source in use, with its items' positions in the selection."""
        for source_index in np.flatnonzero(np.bincount(self.source_indices)):
            yield int(source_index), np.flatnonzero(self.source_indices == source_index)

    def merge_tables(self, tables: Sequence[pa.Table]) -> pa.Table:
        """Merge `tables`, one per group of `group_by_source`, into the selection's order."""
        table = pa.concat_tables(tables)
        if (np.diff(self.source_indices) >= 0).all():
            return table
        return table.take(np.argsort(np.argsort(self.source_indices, kind="stable")))

    def gather_entries(self) -> pa.Table:
        """Return the items' entries, with thumbnail offsets that match `iter_thumbnails`."""
        thumbnail_sizes, tables = np.zeros(len(self), np.int64), []
        for source_index, positions in self.group_by_source():
            entries, rows = self.sources[source_index].entries, self.rows[positions]
            ends = entries[THUMBNAIL_END_COLUMN].to_numpy()
            thumbnail_sizes[positions] = ends[rows] - np.where(rows, ends[rows - 1], 0)
            tables.append(entries.take(rows))
        entries = self.merge_tables(tables or [self.sources[0].entries.schema.empty_table()])
        return entries.set_column(1, THUMBNAIL_END_COLUMN, pa.array(thumbnail_sizes.cumsum()))

    def iter_thumbnails(self) -> Iterator[memoryview]:
        """Yield each item's JPEG thumbnail without copying it."""
        ends = {
            index: self.sources[index].entries[THUMBNAIL_END_COLUMN].to_numpy()
            for index, _ in self.group_by_source()
        }
        for index, row in zip(self.source_indices.tolist(), self.rows.tolist(), strict=True):
            start = ends[index][row - 1] if row else 0
            yield self.sources[index].thumbnail_bytes[start : ends[index][row]].data

    def gather_array(self, name: str) -> np.ndarray:
        """Return a float32 copy of the array `name`, with one row per item."""
        array = np.empty((len(self), *self.sources[0].arrays[name].shape[1:]), "<f4")
        for source_index, positions in self.group_by_source():
            array[positions] = self.sources[source_index].arrays[name][self.rows[positions]]
        return array
