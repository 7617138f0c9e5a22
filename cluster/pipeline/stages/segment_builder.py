"""Write a fit's items as the segments of its collection, one parallel task per segment."""

import pickle
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np
import pyarrow as pa

from catalog.labels.items import OBJECT_COLUMN, Items
from catalog.preprocessing.dataset import THUMBNAILS_FILE, PreprocessedDataset
from catalog.runtime.progress import NullProgress, Progress, make_progress_callback
from catalog.runtime.resources import map_threaded
from catalog.runtime.shards import (
    SHARDS_DIRECTORY,
    ProgressCallback,
    list_shards,
    open_sharded_arrays,
    write_shards,
)
from cluster.pipeline.context import FitContext
from serving.collection.item_data import ItemData, ItemSelection, SourceRows, compute_item_id
from serving.collection.segments import MAX_SEGMENT_ROWS, write_segments
from serving.collection.versions import VersionManifest, publish_version

_SEGMENT_NAME = "0"


def build_segments(
    fit: FitContext, items: Items, vector_directory: Path, output_directory: Path
) -> None:
    """Write the segments of `items`, with their search indexes, to `output_directory`.

    `vector_directory` is the output of `write_item_vectors`.
    """
    count, mapper = len(items), fit.executor.create_mapper(max_batch_size=1)
    max_rows = -(-count // -(-count // MAX_SEGMENT_ROWS))
    output_directory.mkdir(exist_ok=True)
    for start in range(0, count, max_rows):
        with (output_directory / f"{start}.items").open("wb") as file:
            pickle.dump(items.take(np.arange(start, min(count, start + max_rows))), file, 5)
    for shard in output_directory.glob(f"{SHARDS_DIRECTORY}/[0-9]*"):
        if not (shard / _SEGMENT_NAME).exists():
            shutil.rmtree(shard)  # An interrupted attempt moved its segment into a partial model.
    progress = fit.progress if mapper is map_threaded else NullProgress()
    write_segment = partial(
        _write_segment, fit.preprocessed.directory, vector_directory, output_directory, progress
    )
    write_shards(
        output_directory,
        count,
        max_rows,
        write_segment,
        mapper,
        make_progress_callback(fit.progress, "segments", count),
    )


def publish_segments(segment_directory: Path, items: Items, collection_directory: Path) -> None:
    """Move the segments into `collection_directory` and publish them as version 1."""
    segments = [shard.directory / _SEGMENT_NAME for shard in list_shards(segment_directory)]
    publish_version(
        collection_directory,
        1,
        segments,
        VersionManifest(serials=max(len(items), int(items.groups.max()) + 1)),
    )


def _write_segment(
    dataset_directory: Path,
    vector_directory: Path,
    item_directory: Path,
    progress: Progress,
    rows: slice,
    output_directory: Path,
    _: ProgressCallback,
) -> int:
    """Write the items at `rows` as one segment in `output_directory`. Return the item count."""
    items = pickle.loads((item_directory / f"{rows.start}.items").read_bytes())
    arrays, sources, start = open_sharded_arrays(vector_directory), [], rows.start
    for shard, span in PreprocessedDataset(dataset_directory).iter_shard_slices(rows):
        views = {name: _OffsetArray(array, start - span.start) for name, array in arrays.items()}
        sources.append(_read_shard(shard, span, cast(dict[str, np.ndarray], views)))
        start += span.stop - span.start
    serials = np.arange(rows.start, rows.stop)
    write_segments(
        output_directory, items, ItemSelection.from_sources(sources), serials, progress=progress
    )
    return len(items)


def _read_shard(shard: Path, rows: slice, arrays: dict[str, np.ndarray]) -> SourceRows:
    """Return the item data of one preprocessed shard, and the indices of `rows` within it."""
    records = PreprocessedDataset(shard).read_records()
    digests, files = records["digest"].to_pylist(), records["file"].to_pylist()
    ids = list(map(compute_item_id, digests, files, strict=True))
    entries = records.drop_columns(["file", OBJECT_COLUMN]).add_column(0, "id", pa.array(ids))
    # Always memory-map, unlike `read_file_buffer`: a segment opens hundreds of these at once.
    with pa.memory_map(str(shard / THUMBNAILS_FILE)) as file:
        thumbnails = np.frombuffer(file.read_buffer(), np.uint8)
    return ItemData(entries, thumbnails, arrays), np.arange(rows.start, rows.stop)


@dataclass(frozen=True)
class _OffsetArray:
    """A lazy view of `array[start:]`, which reads rows only when it is indexed."""

    array: np.ndarray
    start: int

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.array) - self.start, *self.array.shape[1:]

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self.array[rows + self.start]
