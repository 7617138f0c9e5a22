"""Convert items to and from the Arrow table that a segment stores and memory-maps."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from scipy import sparse

from catalog.labels.items import Items, SplitArray
from catalog.labels.label_matrix import LabelColumn, LabelMatrix
from catalog.labels.strings import StringArray

ENTRY_PREFIX, COLUMN_PREFIX = "entries/", "columns/"
"""The column name prefixes of two sections: `ItemData.entries` and the label table."""
CORE_COLUMNS = ["serial", "file", "group", "split", "present", "answered"]
"""`present` lists an item's label indices; `answered` flags the label columns that it has."""


def build_records(items: Items, serials: np.ndarray) -> pa.Table:
    """Return a table of CORE_COLUMNS and the label table section, with one row per item."""
    present, known = items.labels.present.sorted_indices(), items.labels.known
    present.eliminate_zeros()
    columns = [
        pa.array(serials, pa.int64()),
        items.files.arrow,
        pa.array(items.groups, pa.int64()),
        pa.array(items.split.codes),
        _build_lists(present.indptr, present.indices.astype(np.int32)),
        _build_lists(np.arange(len(items) + 1) * known.shape[1], known.ravel().astype(np.uint8)),
    ]
    return append_section(pa.table(columns, CORE_COLUMNS), COLUMN_PREFIX, items.columns)


def parse_items(records: pa.Table, label_columns: Sequence[LabelColumn]) -> Items:
    """Return the items in `records`. This is the inverse of `build_records`."""
    return Items(
        StringArray(records["file"]),
        parse_labels(records, label_columns),
        extract_section(records, COLUMN_PREFIX),
        records["group"].to_numpy(),
        SplitArray(records["split"].to_numpy()),
    )


def parse_labels(records: pa.Table, label_columns: Sequence[LabelColumn]) -> LabelMatrix:
    """Return the label matrix stored in the `present` and `answered` columns of `records`."""
    lists, row_count = records["present"].combine_chunks(), len(records)
    label_indices, offsets = lists.flatten().to_numpy().copy(), lists.offsets.to_numpy()
    present = sparse.csr_array(
        (np.ones(len(label_indices), bool), label_indices, offsets - offsets[0]),
        shape=(row_count, sum(len(column.labels) for column in label_columns)),
    )
    known = records["answered"].combine_chunks().flatten().to_numpy().view(bool)
    return LabelMatrix(tuple(label_columns), present, known.reshape(row_count, len(label_columns)))


def write_arrow_file(path: Path, table: pa.Table) -> None:
    with path.open("wb") as file, pa.ipc.new_file(file, table.schema) as writer:
        writer.write_table(table)


def extract_section(records: pa.Table, prefix: str) -> pa.Table:
    """Return the columns of `records` whose names start with `prefix`, without that prefix."""
    names = (name for name in records.column_names if name.startswith(prefix))
    return pa.table({name.removeprefix(prefix): records[name] for name in names})


def append_section(records: pa.Table, prefix: str, table: pa.Table) -> pa.Table:
    """Return `records` followed by the columns of `table`, with `prefix` added to their names."""
    names = [*records.column_names, *(prefix + name for name in table.column_names)]
    return pa.table([*records.columns, *table.columns], names)


def infer_column_types(tables: Iterable[pa.Table]) -> dict[str, pa.DataType | None]:
    """Return the common type of each column of `tables`, or None if all its values are null.

    Integers mixed with floats become floats, and numbers mixed with text become text.
    """
    type_sets: dict[str, set[pa.DataType]] = {}
    for table in tables:
        for name, column in zip(table.column_names, table.columns, strict=True):
            types = [column.type] if column.null_count < len(column) else []
            type_sets.setdefault(name, set()).update(types)
    return {name: _promote_types(types) for name, types in type_sets.items()}


def _promote_types(types: set[pa.DataType]) -> pa.DataType | None:
    if len(types) > 1:
        return pa.string() if pa.string() in types else pa.float64()
    return next(iter(types), None)


def cast_columns(
    table: pa.Table, row_count: int, column_types: dict[str, pa.DataType | None]
) -> pa.Table:
    """Return `table` with exactly `column_types`. A missing column becomes `row_count` nulls."""
    existing_names, columns = set(table.column_names), {}
    for name, dtype in column_types.items():
        column = table[name] if name in existing_names else pa.nulls(row_count)
        columns[name] = column.cast(dtype or pa.string(), safe=False)
    return pa.table(columns)


def _build_lists(offsets: np.ndarray, values: np.ndarray) -> pa.Array:
    return pa.LargeListArray.from_arrays(offsets.astype(np.int64), values)
