"""Write rows as atomic shards from any process, and read the shards as one array."""

import json
import math
import shutil
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from catalog.runtime.atomic import (
    PARTIAL_PREFIX,
    fsync_file,
    remove_partial_files,
    rename_with_retry,
    write_text,
)
from catalog.runtime.errors import UserError
from catalog.runtime.parallel import Mapper
from catalog.runtime.resources import map_threaded

SHARDS_DIRECTORY, SHARD_INDEX_FILE, ROW_COUNT_FILE = "shards", "shards.json", "rows.txt"
SHARD_SIZE_MULTIPLE, MAX_SHARD_SIZE = 64, 4096
"""A shard's size is a multiple of SHARD_SIZE_MULTIPLE, and at most MAX_SHARD_SIZE."""
ProgressCallback = Callable[[int], None]
ShardWriter = Callable[[slice, Path, ProgressCallback], int]
"""Writes a slice of items to an empty directory, reports progress, and returns the row count."""


class Shard(NamedTuple):
    """A completed shard."""

    directory: Path
    row_count: int


def choose_shard_size(item_count: int) -> int:
    """Return the items per shard. Size and count both grow with √item_count, to fill a cluster."""
    size = SHARD_SIZE_MULTIPLE * math.ceil(2 * math.sqrt(item_count) / SHARD_SIZE_MULTIPLE)
    return min(MAX_SHARD_SIZE, size)


def has_completed_shards(directory: Path) -> bool:
    """Return whether at least one shard in `directory` is complete."""
    return any(directory.glob(f"{SHARDS_DIRECTORY}/[0-9]*"))


def write_shards(
    directory: Path,
    item_count: int,
    shard_size: int,
    write_shard: ShardWriter,
    mapper: Mapper,
    on_progress: ProgressCallback,
) -> None:
    """Write the missing shards of `item_count` items to `directory`, then the shard index.

    `mapper` transfers only index ranges, never rows. If it is `map_threaded`, shards are written
    sequentially, so that each can use all threads. `on_progress` receives the number of finished
    items.
    """
    (root := directory / SHARDS_DIRECTORY).mkdir(parents=True, exist_ok=True)
    starts = range(0, item_count, shard_size)
    spans = [slice(start, min(item_count, start + shard_size)) for start in starts]
    missing = [span for span in spans if not (root / _format_shard_name(span)).exists()]
    on_progress(done_count := item_count - sum(span.stop - span.start for span in missing))

    def report_progress(count: int) -> None:
        on_progress(done_count + count)

    map_function: Any = map if mapper is map_threaded else mapper
    callback = report_progress if mapper is map_threaded else _ignore_progress
    for count in map_function(partial(_commit_shard, root, write_shard, callback), missing):
        on_progress(done_count := done_count + count)
    names = map(_format_shard_name, spans)
    counts = {name: int((root / name / ROW_COUNT_FILE).read_text()) for name in names}
    write_text(directory / SHARD_INDEX_FILE, json.dumps(counts))
    with suppress(OSError):
        remove_partial_files(root)
    # Remove any unsharded file that an earlier release began to write.
    for path in (root / _format_shard_name(spans[0])).iterdir():
        (directory / path.name).unlink(missing_ok=True)


def _format_shard_name(span: slice) -> str:
    return f"{span.start:09}-{span.stop:09}"


def _ignore_progress(done_count: int) -> None:
    pass


def _commit_shard(
    root: Path, write_shard: ShardWriter, on_progress: ProgressCallback, span: slice
) -> int:
    """Write the shard for `span` and return its item count.

    A task that was presumed lost may be writing the same shard; the first to finish wins.
    """
    (partial_path := root / f"{PARTIAL_PREFIX}{uuid.uuid4().hex}").mkdir()
    try:
        (partial_path / ROW_COUNT_FILE).write_text(
            str(write_shard(span, partial_path, on_progress))
        )
        for path in filter(Path.is_file, partial_path.rglob("*")):
            fsync_file(path)
        rename_with_retry(partial_path, root / _format_shard_name(span))
    except OSError:
        if not (root / _format_shard_name(span)).exists():
            raise
    finally:
        shutil.rmtree(partial_path, ignore_errors=True)
    return span.stop - span.start


def list_shards(directory: Path) -> list[Shard]:
    """Return the shards of `directory`, or [] for the single-file layout of earlier releases."""
    index_path = directory / SHARD_INDEX_FILE
    counts = json.loads(index_path.read_bytes()) if index_path.exists() else {}
    return [Shard(directory / SHARDS_DIRECTORY / name, count) for name, count in counts.items()]


def write_sharded_arrays(
    directory: Path,
    row_count: int,
    batch_size: int,
    compute_batch: Callable[[slice], Mapping[str, np.ndarray]],
    mapper: Mapper,
    on_progress: ProgressCallback,
) -> None:
    """Write float32 NAME.npy shards for each named array that `compute_batch` returns.

    `compute_batch` receives a slice of up to `batch_size` of the `row_count` rows.
    """

    def write_shard(span: slice, shard_directory: Path, on_progress: ProgressCallback) -> int:
        starts = range(span.start, span.stop, batch_size)
        batches_by_name = defaultdict(list)
        batches = (slice(start, min(start + batch_size, span.stop)) for start in starts)
        for batch_index, arrays in enumerate(map_threaded(compute_batch, batches)):
            for name, values in arrays.items():
                batches_by_name[name].append(values)
            on_progress(batch_index * batch_size)
        for name, name_batches in batches_by_name.items():
            # np.save would not raise OSError on a full disk.
            values = np.ascontiguousarray(np.concatenate(name_batches), "<f4")
            with (shard_directory / f"{name}.npy").open("wb") as file:
                header = np.lib.format.header_data_from_array_1_0(values)
                np.lib.format.write_array_header_1_0(file, header)
                file.write(values.tobytes())
        return span.stop - span.start

    shard_size = choose_shard_size(row_count)
    write_shards(directory, row_count, shard_size, write_shard, mapper, on_progress)


def open_sharded_arrays(directory: Path) -> dict[str, np.ndarray]:
    """Open every array that `write_sharded_arrays` wrote to `directory`, by name."""
    paths = sorted(list_shards(directory)[0].directory.glob("*.npy"))
    return {path.stem: open_sharded_array(directory / path.name) for path in paths}


def open_sharded_array(path: Path, row_shape: Sequence[int] = ()) -> np.ndarray:
    """Lazily open the shard files named like `path`, or `path` itself if there are no shards.

    The files are .npy, or else raw uint8 rows of `row_shape`. The result supports NumPy indexing.
    """
    shards = [shard for shard in list_shards(path.parent) if shard.row_count]
    file = shards[0].directory / path.name if shards else path
    sample = np.load(file, "r") if path.suffix == ".npy" else np.memmap(file, np.uint8, "r")
    if not shards:
        return sample.reshape(-1, *row_shape) if row_shape else sample
    array = ShardedArray(
        shards, path.name, tuple(row_shape or sample.shape[1:]), sample.dtype, sample.offset
    )
    return cast(np.ndarray, array)


class ShardedArray:
    """A read-only array over shard files. It avoids mmap, because open files are limited."""

    def __init__(
        self,
        shards: Sequence[Shard],
        file_name: str,
        row_shape: tuple[int, ...],
        dtype: np.dtype,
        header_bytes: int,
    ) -> None:
        self._paths = [shard.directory / file_name for shard in shards]
        self._header_bytes = header_bytes
        self._starts = np.cumsum([0, *(shard.row_count for shard in shards)])
        self.shape = (int(self._starts[-1]), *row_shape)
        self.dtype, self.ndim = dtype, 1 + len(row_shape)
        self._row_bytes = math.prod(row_shape) * dtype.itemsize
        self.nbytes = len(self) * self._row_bytes

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __getitem__(self, key: Any) -> np.ndarray:
        row_key, *other_keys = key if isinstance(key, tuple) else (key,)
        if isinstance(row_key, slice):
            row_key = np.arange(*row_key.indices(len(self)))
        rows = np.asarray(row_key)
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows.astype(np.int64, copy=False)
        if rows.size and not -len(self) <= rows.min() <= rows.max() < len(self):
            raise IndexError(f"A row index is out of range for {len(self):,} rows.")
        result = self._read_rows(rows.ravel() % len(self)).reshape((*rows.shape, *self.shape[1:]))
        return result[(*[slice(None)] * rows.ndim, *other_keys)] if other_keys else result

    def _read_rows(self, rows: np.ndarray) -> np.ndarray:
        result = np.empty((len(rows), self._row_bytes), np.uint8)
        for shard_index, runs in self._iter_runs(rows):
            with self._paths[shard_index].open("rb", buffering=0) as file:
                for index, row, count in runs:
                    file.seek(self._header_bytes + row * self._row_bytes)
                    if file.readinto(result[index : index + count].data) != count * self._row_bytes:
                        raise UserError(
                            f"{file.name} is truncated. Delete its directory, and rerun the "
                            "command."
                        )
        return result.view(self.dtype)

    def _iter_runs(self, rows: np.ndarray) -> Iterator[tuple[int, list[list[int]]]]:
        """Yield each shard's index and runs of consecutive `rows`: [output index, row, count]."""
        shard_indices = self._starts.searchsorted(rows, "right") - 1
        run_starts = np.flatnonzero(
            (np.diff(rows, prepend=-2) != 1) | (rows == self._starts[shard_indices])
        )
        counts, shard_indices = np.diff(run_starts, append=len(rows)), shard_indices[run_starts]
        runs = np.stack([run_starts, rows[run_starts] - self._starts[shard_indices], counts], 1)
        order = np.argsort(shard_indices, kind="stable")
        boundaries = np.flatnonzero(np.diff(shard_indices[order], prepend=-1, append=-1))
        for start, stop in pairwise(boundaries):
            yield shard_indices[order[start]], runs[order[start:stop]].tolist()
