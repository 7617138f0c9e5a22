"""Convert Parquet and Arrow data to the text that an equivalent CSV file would contain."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from catalog.labels.formats.limits import check_table_size
from catalog.labels.formats.rows import RowBlock, batch_rows, compute_block_row_count, format_value
from catalog.runtime.errors import UserError, format_list
from catalog.runtime.floats import widen_float

# Arrow formats a float32 at its own precision, whereas Python would print float64 digits.
_ARROW_CAST_TYPE_PATTERN = re.compile(r"(large_)?string|u?int\d+|float|dictionary<values=string,.*")


def read_parquet_blocks(path: Path, warnings: list[str]) -> Iterator[RowBlock]:
    """Yield a block with the header of `path`, then blocks of its rows, appending to `warnings`."""
    with path.open("rb") as stream:
        file = pq.ParquetFile(stream, pre_buffer=False)
        check_table_size(
            path.name, row_count=file.metadata.num_rows, column_count=len(file.schema_arrow)
        )
        if names := select_text_columns(file.schema_arrow, warnings):
            yield from batch_rows([(0, names)])
            yield from convert_arrow_batches(
                file.iter_batches(compute_block_row_count(len(names)), columns=names)
            )


def select_text_columns(schema: pa.Schema, warnings: list[str]) -> list[str]:
    """Return the names of the columns that can be formatted as text, and warn about the others."""
    ignored = [field.name for field in schema if re.search("binary|struct|map", str(field.type))]
    if ignored:
        warnings.append(f"Ignored columns that contain bytes or records: {format_list(ignored)}.")
    return [name for name in schema.names if name not in ignored]


def convert_arrow_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[RowBlock]:
    """Yield each of `batches` as a block of text rows, numbered consecutively from 1."""
    row_number = 1
    for batch in batches:
        height, width = batch.shape
        order = np.arange(height * width).reshape(width, height).T.ravel()
        values = pa.concat_arrays([_format_column(array).fill_null("") for array in batch.columns])
        yield RowBlock(row_number + np.arange(height), np.full(height, width), values.take(order))
        row_number += height


def _format_column(column: pa.Array) -> pa.Array:
    """Return `column` as strings, with lists encoded as JSON."""
    if _ARROW_CAST_TYPE_PATTERN.fullmatch(str(column.type)):
        return column.cast(pa.string())
    if pa.types.is_float16(column.type):
        values, indices = np.unique(column.to_numpy(zero_copy_only=False), return_inverse=True)
        texts = np.array([str(widen_float(value)) for value in values], str)[indices]
        return pa.array(texts, pa.string(), mask=column.is_null().to_numpy(zero_copy_only=False))
    if re.fullmatch(r"(large_)?list<\w+: (large_)?string>", str(column.type)):
        # Copy, because `values` of a slice covers the entire parent array.
        column = pa.concat_arrays([column])
        tags = column.values.dictionary_encode()
        quoted = [json.dumps(tag, ensure_ascii=False) for tag in tags.dictionary.to_pylist()]
        elements = pa.array(quoted, pa.string()).take(tags.indices).fill_null("null")
        lists = pa.ListArray.from_arrays(column.offsets, elements, mask=column.is_null())
        return pc.binary_join_element_wise("[", pc.binary_join(lists, ", "), "]", "")
    try:
        return pa.array([*map(format_value, column.to_pylist())], pa.string())
    except OverflowError:
        raise UserError(
            f"A {column.type} column has a date outside the years 1 to 9999. Check its unit."
        ) from None
