"""Carry changes of a model's table into an external collection, by a three-way merge.

An external collection starts as a copy of the model's. Its base table records the model's values
for each copied item, so a value that differs from the base table is an edit, and is preserved.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from catalog.labels.items import Items
from catalog.runtime.atomic import write_atomically
from catalog.runtime.file_bytes import read_file_buffer
from catalog.runtime.fingerprints import compute_fingerprint
from serving.collection import records
from serving.collection.collection import Collection
from serving.collection.manifest import make_corruption_error
from serving.collection.write.relabelling import overwrite_metadata

BASE_TABLE_FILE = "base.arrow"
_FINGERPRINT_KEY = b"source"


def write_base_table(directory: Path, collection: Collection, source: Collection) -> None:
    """Record the values in `source`, the model's own collection, of the items of `collection`.

    Once the two have diverged, an existing base table gains no rows, so additions stay independent.
    """
    source_rows = _match_rows(collection, source)
    if collection is not source and (old_table := _read_table(directory)) is not None:
        source_rows = np.where(_find_base_rows(collection, old_table).is_valid(), source_rows, -1)
    rows = np.flatnonzero(source_rows >= 0)
    table = _build_keys(collection).take(rows)
    columns = source.items.take(source_rows[rows]).columns
    table = records.append_section(table, records.COLUMN_PREFIX, columns)
    metadata = {_FINGERPRINT_KEY: _compute_source_fingerprint(source)}
    _write_table(directory, table.replace_schema_metadata(metadata))


def is_base_table_stale(directory: Path, source: Collection) -> bool:
    """Return whether `directory` has a base table that predates a change of `source`."""
    if (table := _read_table(directory)) is None:
        return False
    return table.schema.metadata[_FINGERPRINT_KEY] != _compute_source_fingerprint(source)


def erase_base_rows(directory: Path, serials: np.ndarray) -> None:
    """Delete the items with `serials` from the base table, if there is one."""
    if len(serials) and (table := _read_table(directory)) is not None:
        is_erased = np.isin(table["serial"].to_numpy(), serials)
        if is_erased.any():
            _write_table(directory, table.filter(~is_erased))


def merge_source_values(directory: Path, collection: Collection, source: Collection) -> Items:
    """Return the items of `collection`, with each unedited value replaced by that of `source`."""
    items, base_table = collection.items, _read_table(directory)
    assert base_table is not None
    base_rows = _find_base_rows(collection, base_table)
    base_columns = records.extract_section(base_table.take(base_rows), records.COLUMN_PREFIX)
    source_rows = _match_rows(collection, source)
    is_matched = base_rows.is_valid().to_numpy() & (source_rows >= 0)
    source_items = source.items.take(np.maximum(source_rows, 0))
    tables = source_items.columns, items.columns, base_columns
    types = records.infer_column_types(tables[1:])
    columns, is_unedited = {}, {}
    for name in dict.fromkeys([*tables[0].column_names, *tables[1].column_names]):
        new, current, base = (_get_column(table, name, len(items)) for table in tables)
        left, right = (c.cast(types.get(name) or pa.string(), safe=False) for c in (current, base))
        is_equal = pc.coalesce(pc.equal(left, right), pc.and_(left.is_null(), right.is_null()))
        is_unedited[name] = is_matched & is_equal.to_numpy()
        column = _choose_values(is_unedited[name], new, current)
        if name in tables[0].column_names or column.null_count < len(column):
            columns[name] = column
    label_mask = np.zeros_like(items.labels.known)
    for index, label_column in enumerate(items.labels.columns):
        label_mask[:, index] = is_unedited.get(label_column.name, False)
    relabelled_items, _ = overwrite_metadata(items, source_items, label_mask)
    return replace(relabelled_items, columns=pa.table(columns))


def _choose_values(
    mask: np.ndarray, new: pa.ChunkedArray, current: pa.ChunkedArray
) -> pa.ChunkedArray:
    """Return `new` where `mask` is true and `current` elsewhere, in the chosen values' type."""
    parts = pc.if_else(mask, new, None), pc.if_else(mask, None, current)
    dtype = records.infer_column_types(pa.table({"": part}) for part in parts)[""]
    return pc.coalesce(*(part.cast(dtype or pa.string(), safe=False) for part in parts))


def _get_column(table: pa.Table, name: str, row_count: int) -> pa.ChunkedArray:
    if name in table.column_names:
        return table[name]
    return pa.chunked_array([pa.nulls(row_count, pa.string())])


def _build_keys(collection: Collection) -> pa.Table:
    serials = collection.get_serials(collection.live_selection)
    return pa.table({"serial": serials, "digest": collection.entries["digest"]})


def _find_base_rows(collection: Collection, base_table: pa.Table) -> pa.ChunkedArray:
    """Return each item's row in `base_table`; null if it was added, or its image was replaced."""
    keys = _build_keys(collection)
    rows = pc.index_in(keys["serial"], base_table["serial"])
    return pc.if_else(pc.equal(keys["digest"], base_table["digest"].take(rows)), rows, None)


def _match_rows(collection: Collection, source: Collection) -> np.ndarray:
    """Return for each item the row of `source` with the same image, or -1.

    An equal file name takes precedence. Ids are not used, because `rebuild` can reassign them.
    """
    digests = [c.entries["digest"].cast(pa.string()) for c in (collection, source)]
    files = [c.items.files.arrow.cast(pa.string()) for c in (collection, source)]
    keys = [pc.binary_join_element_wise(*pair, "/") for pair in zip(digests, files, strict=True)]
    return pc.coalesce(pc.index_in(*keys), pc.index_in(*digests)).fill_null(-1).to_numpy()


def _compute_source_fingerprint(source: Collection) -> bytes:
    return compute_fingerprint([s.manifest.checksums for s in source.segments]).encode()


def _read_table(directory: Path) -> pa.Table | None:
    if not (path := directory / BASE_TABLE_FILE).exists():
        return None
    try:
        return pa.ipc.open_file(read_file_buffer(path)).read_all()
    except pa.ArrowInvalid:
        raise make_corruption_error(path, "Delete it, which keeps the current values.") from None


def _write_table(directory: Path, table: pa.Table) -> None:
    with write_atomically(directory / BASE_TABLE_FILE) as path:
        records.write_arrow_file(path, table)
