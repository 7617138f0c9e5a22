"""Combine shards into one image source, naming images as if each shard were unpacked in place."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby, tee
from pathlib import Path
from types import ModuleType
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from catalog.labels.items import TRAIN
from catalog.labels.splits import parse_split_name
from catalog.runtime.errors import UserError, format_list, format_skipped_files
from catalog.runtime.fingerprints import compute_fingerprint
from catalog.runtime.parallel import Mapper
from catalog.runtime.progress import Progress
from catalog.runtime.urls import redact_urls
from catalog.sources.shards import parquet, tars
from catalog.sources.shards.scan import ShardScan
from catalog.sources.source import ImageEntry, ImageSource, LazyPhoto, make_lazy_photo
from catalog.sources.storage import FileSignature, FileStorage

SHARD_SUFFIXES = tars.SUFFIXES + parquet.SUFFIXES
MAX_DECOMPRESSION_PASSES = 16
"""The maximum number of partitions that may each decompress one row group or compressed tar."""
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
ShardFile = tuple[str, FileSignature]


def select_shard_files(names: Iterable[str]) -> list[str]:
    """Return the sorted tars in `names`, or else the Parquet files.

    Tars take precedence because img2dataset writes Parquet copies of their sidecars beside them.
    """
    shards = sorted(name for name in names if name.lower().endswith(SHARD_SUFFIXES))
    return [name for name in shards if _get_format(name) is tars] or shards


def merge_shards(
    storage: FileStorage,
    signatures: Mapping[str, FileSignature],
    mapper: Mapper,
    progress: Progress,
) -> ImageSource:
    """Scan the shards in `signatures` through `mapper`. Raise UserError if none has an image."""
    shards, scans = [*signatures.items()], []
    for scan in mapper(partial(_scan_shard, storage), shards):
        scans.append(scan)
        progress.update("Listing shards", len(scans), len(shards))
    skipped = sorted(file for scan in scans for file in scan.skipped)
    if not any(len(scan.entries) for scan in scans):
        raise UserError(
            f"Found no images in {storage.name}. Check the shards."
            + (f" Skipped: {format_skipped_files(skipped)}." if skipped else "")
        )
    warnings = [*dict.fromkeys(warning for scan in scans for warning in scan.warnings)]
    entries = pa.concat_tables(scan.entries for scan in scans)
    image_counts = [len(scan.entries) for scan in scans]
    shard_indices = np.repeat(np.arange(len(scans), dtype=np.int32), image_counts)
    files = _build_image_names([*signatures], scans, warnings)
    return ImageSource(
        storage.name,
        Path(redact_urls(storage.root)),
        partial(_read_shard_photos, storage, shards),
        pa.table([files, shard_indices, entries["offset"], entries["size"]], ImageEntry._fields),
        skipped,
        warnings,
        _merge_labels(scans),
        compute_fingerprint(shards),
        storage.is_local,
        -(-max(scan.max_sequential_images for scan in scans) // MAX_DECOMPRESSION_PASSES),
    )


def _get_format(shard_name: str) -> ModuleType:
    """Return the module whose `scan_shard` and `read_images` handle this shard."""
    return tars if shard_name.lower().endswith(tars.SUFFIXES) else parquet


def _scan_shard(storage: FileStorage, shard: ShardFile) -> ShardScan:
    with storage.open_file(*shard) as stream:
        scan = _get_format(shard[0]).scan_shard(stream, shard[0])
    for name, value in _parse_hive_partitions(shard[0]).items():
        scan.labels.setdefault(name, pa.repeat(pa.scalar(value, pa.string()), len(scan.entries)))
    return scan


def _parse_hive_partitions(shard_name: str) -> dict[str, str | None]:
    """Return the column values in the `column=value` directories of `shard_name`."""
    pairs = re.findall(r"([^/=]+)=([^/]*)/", shard_name)
    return {unquote(name): None if text == _HIVE_NULL else unquote(text) for name, text in pairs}


def _read_shard_photos(
    storage: FileStorage, shards: Sequence[ShardFile], entries: Iterable[ImageEntry]
) -> Iterator[LazyPhoto]:
    for shard_index, group in groupby(entries, lambda entry: entry.shard):
        (name, signature), (requests, shard_entries) = shards[shard_index], tee(group)
        with storage.open_file(name, signature) as stream:
            results = _get_format(name).read_images(stream, name, requests)
            for data_or_reason, entry in zip(results, shard_entries, strict=True):
                yield make_lazy_photo(entry.file, data_or_reason)


def _build_image_names(
    shards: list[str], scans: list[ShardScan], warnings: list[str]
) -> pa.ChunkedArray:
    """Return every image's path. If any collide, prefix all base names with their shard's name."""
    directories = _get_shard_directories(shards, warnings)

    def build_names(prefixes: Iterable[str]) -> pa.ChunkedArray:
        chunks = []
        for scan, parent, prefix in zip(scans, directories, prefixes, strict=True):
            names = scan.entries["file"]
            if prefix:
                replacement = r"\1" + prefix.replace("\\", "\\\\") + r"\2"
                names = pc.replace_substring_regex(names, "(?s)^(.*/)?(.+)$", replacement)
            chunks += (pc.binary_join_element_wise(parent, names, "") if parent else names).chunks
        return pa.chunked_array(chunks, pa.string())

    if not _has_duplicates(files := build_names([""] * len(shards))):
        return files
    files = build_names(f"{shard.rpartition('/')[2]}:" for shard in shards)
    warnings.append(f"Image names repeat across shards, so all are prefixed, as in {files[0]}.")
    return files


def _has_duplicates(files: pa.ChunkedArray) -> bool:
    """Compare hashes first, because a hash table of the names takes ten times the memory."""
    hashes = np.fromiter((hash(n) for chunk in files.chunks for n in chunk.to_pylist()), np.int64)
    hashes.sort()
    return bool((hashes[1:] == hashes[:-1]).any()) and len(pc.unique(files)) < len(files)


def _get_shard_directories(shards: list[str], warnings: list[str]) -> list[str]:
    """Return the directory prefix for each shard's images.

    Splits in shard names become directories: beside train-0.tar, test-0.tar gives test/.
    """
    path_parts = [shard.rpartition("/") for shard in shards]
    name_tokens = (re.split(r"[\W\d_]+", name) for *_, name in path_parts)
    splits = [next(filter(None, map(parse_split_name, tokens)), "") for tokens in name_tokens]
    if TRAIN not in splits or set(splits) <= {TRAIN, ""}:
        splits = [""] * len(shards)
    elif names := [shard for shard, split in zip(shards, splits, strict=True) if not split]:
        warnings.append(f"Shards with no split in their name count as train: {format_list(names)}.")
        splits = [split or TRAIN for split in splits]
    return [
        parent
        + slash
        + (f"{split}/" if split and parse_split_name(Path(parent).name) != split else "")
        for (parent, slash, _), split in zip(path_parts, splits, strict=True)
    ]


def _merge_labels(scans: list[ShardScan]) -> pa.Table | None:
    """Concatenate the union of the shards' columns. A column whose types differ becomes text."""
    columns = {}
    for header in dict.fromkeys(header for scan in scans for header in scan.labels):
        chunks = [scan.labels.get(header, pa.nulls(len(scan.entries))) for scan in scans]
        data_types = {chunk.type for chunk in chunks if chunk.null_count < len(chunk)}
        dtype = data_types.pop() if len(data_types) == 1 else pa.string()
        columns[header] = pa.chunked_array([_cast_array(chunk, dtype) for chunk in chunks], dtype)
    return pa.table(columns) if columns else None


def _cast_array(array: pa.Array, dtype: pa.DataType) -> pa.Array:
    """Cast `array`, including the all-null and nested arrays that Arrow cannot cast."""
    if array.null_count == len(array):
        return pa.nulls(len(array), dtype)
    if array.type != dtype and pa.types.is_nested(array.type):
        return pa.array([None if item is None else str(item) for item in array.to_pylist()], dtype)
    return array.cast(dtype)
