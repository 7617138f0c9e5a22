"""Read Parquet shards whose image column holds bytes, or Hugging Face (bytes, path) records."""

import json
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain, groupby
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from catalog.labels.items import SkippedFile
from catalog.labels.tables import FILE_COLUMN_NAMES
from catalog.labels.text import normalise_header
from catalog.runtime.errors import UserError, format_list
from catalog.sources.shards.scan import ENTRY_SCHEMA, ShardScan, sanitise_member_path
from catalog.sources.source import ImageEntry

SUFFIXES = (".parquet", ".pq")
_CORRUPTION_PATTERN = r"(?i)^$|thrift|page|corrupt|decompress"
"""Arrow raises one type for corruption and for a lost connection, which must not skip images."""
IMAGE_BATCH_SIZE = 32
"""The number of images in memory at a time."""
_NON_LABEL_TYPE = re.compile("binary|struct|map|list<.*(float|double)")
"""Bytes, records and vectors."""
_IMAGE_COLUMN_NAMES = ("image", "img", "jpg", "jpeg", "png", "webp", "photo", "picture")


def scan_shard(stream: IO[bytes], shard_name: str) -> ShardScan:
    """Read the names and labels, but not the images. An entry's offset is its row index.

    Raise UserError if the image column is missing or ambiguous.
    """
    try:
        file = pq.ParquetFile(stream)
    except pa.ArrowInvalid:
        reason = "it is damaged or truncated; copy it again"
        return ShardScan(ENTRY_SCHEMA.empty_table(), {}, [SkippedFile(shard_name, reason)], [])
    schema, row_count = file.schema_arrow, file.metadata.num_rows
    image_column = _find_image_column(schema, shard_name)
    non_label_columns = [field.name for field in schema if _NON_LABEL_TYPE.search(str(field.type))]
    table = file.read([name for name in schema.names if name not in non_label_columns])
    labels = {name: _decode_class_names(table[name], name, schema) for name in table.column_names}
    warnings = []
    if ignored := [name for name in non_label_columns if name != image_column]:
        warnings.append(f"The image column is {image_column!r}. Ignored: {format_list(ignored)}.")
    names = _extract_image_names(file, image_column, labels) or [
        f"{shard_name.rpartition('/')[2]}:{row}" for row in range(row_count)
    ]
    entries = pa.table([names, np.arange(row_count), np.zeros(row_count, np.int32)], ENTRY_SCHEMA)
    return ShardScan(entries, labels, [], warnings, max(_get_row_group_sizes(file), default=1))


def read_images(
    stream: IO[bytes], shard_name: str, entries: Iterable[ImageEntry]
) -> Iterator[bytes | str]:
    """Yield each entry's image bytes, or the reason it is unreadable. Offsets must ascend."""
    file = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
    column = _find_image_column(file.schema_arrow, shard_name)
    starts = [0, *accumulate(_get_row_group_sizes(file))]
    for group, requests in groupby(entries, lambda entry: bisect_right(starts, entry.offset) - 1):
        batches = file.iter_batches(IMAGE_BATCH_SIZE, [group], [column], use_threads=False)
        rows = enumerate(chain.from_iterable(batch[column] for batch in batches), starts[group])
        for entry in requests:
            try:
                value = next(scalar for row, scalar in rows if row == entry.offset).as_py()
            except (OSError, pa.ArrowInvalid, StopIteration) as error:
                if not re.search(_CORRUPTION_PATTERN, str(error)):
                    raise
                yield f"its row group in {shard_name} is damaged; copy the shard again"
                continue
            data = value["bytes"] if isinstance(value, dict) else value
            yield "its row has no image bytes; embed the image" if data is None else data


def _get_row_group_sizes(file: pq.ParquetFile) -> list[int]:
    return [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]


def _find_image_column(schema: pa.Schema, shard_name: str) -> str:
    """Return the binary column with the earliest of `_IMAGE_COLUMN_NAMES`, or else the only one."""
    names = [field.name for field in schema if _holds_bytes(field.type)]
    if not names:
        raise UserError(
            f"{shard_name} has no image column, only {format_list(schema.names, 10)}. If it lists "
            "file names, pass their directory as the images and this file with --labels."
        )
    preferred = [name for key in _IMAGE_COLUMN_NAMES for name in names if name.lower() == key]
    if len(candidates := preferred[:1] or names) > 1:
        raise UserError(
            f"Several columns of {shard_name} could be the images: {format_list(candidates)}. "
            "Name the right one 'image'."
        )
    return candidates[0]


def _holds_bytes(dtype: pa.DataType) -> bool:
    if pa.types.is_struct(dtype):
        return any(field.name == "bytes" and _holds_bytes(field.type) for field in dtype)
    return dtype in (pa.binary(), pa.large_binary(), pa.binary_view())


def _extract_image_names(
    file: pq.ParquetFile, image_column: str, labels: dict[str, pa.Array]
) -> list[str]:
    """Return the first file name column whose values are unique and non-empty, or [].

    That column is removed from `labels`, unless it is an id.
    """
    columns = {name: labels[name] for name in labels if normalise_header(name) in FILE_COLUMN_NAMES}
    dtype = file.schema_arrow.field(image_column).type
    if pa.types.is_struct(dtype) and dtype.get_field_index("path") >= 0:
        records = file.read([f"{image_column}.path"])[image_column]
        columns[image_column] = pc.struct_field(records, "path")
    for header, column in columns.items():
        values = column.to_pylist()
        names = [sanitise_member_path("" if value is None else str(value)) for value in values]
        if all(names) and len(set(names)) == len(names):
            if not normalise_header(header).endswith("id"):
                labels.pop(header, None)
            return names
    return []


def _decode_class_names(column: pa.ChunkedArray, header: str, schema: pa.Schema) -> pa.Array:
    """Replace Hugging Face class indices by the names in the schema's metadata, and -1 by null."""
    values = column.combine_chunks()
    values = values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
    try:
        feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"][header]
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        names = pa.array(feature["names"], pa.string())
    except (LookupError, TypeError, ValueError, AttributeError):
        return values

    def get_names(indices: pa.Array) -> pa.Array:
        return names.take(pc.if_else(pc.less(indices, 0), None, indices))

    if pa.types.is_integer(values.type):
        return get_names(values)
    if not re.fullmatch(r"(large_)?list<\w+: u?int\d+>", str(values.type)):
        return values  # The metadata is stale: the column no longer holds indices.
    return type(values).from_arrays(values.offsets, get_names(values.values), mask=values.is_null())
