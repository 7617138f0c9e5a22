"""Map functions over a collection's photographs, and read its preprocessed shards."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, tee
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel

from catalog.calibration.calibrator import Calibrator
from catalog.images.codec import Photo
from catalog.labels.items import SkippedFile
from catalog.preprocessing.preprocessor import (
    DataSettings,
    PreprocessingPlan,
    decode_and_segment,
    plan_preprocessing,
)
from catalog.preprocessing.views import ViewRequest
from catalog.runtime.errors import UnreadableImageError, UserError, format_skipped_files
from catalog.runtime.fingerprints import compute_fingerprint
from catalog.runtime.output_lock import compute_file_digest
from catalog.runtime.parallel import Mapper
from catalog.runtime.progress import Progress
from catalog.runtime.resources import map_threaded
from catalog.runtime.shards import Shard, list_shards, open_sharded_array
from catalog.segmentation.segmenters import Segmenter
from catalog.sources.source import ImageSource, LazyPhoto, ensure_source

DATASET_MANIFEST_FILE = "contents.json"
RECORDS_FILE, THUMBNAILS_FILE = "packed.parquet", "thumbnails.bin"
THUMBNAIL_END_COLUMN = "thumbnail_end"
MASK_CONTACT_SHEET_FILE = "cut-outs.png"
SHAPE_SAMPLE_SIZE, SEGMENTED_SAMPLE_SIZE = 200, 64


def apply_or_skip[Result](
    function: Callable[[Photo], Result], lazy_photo: LazyPhoto
) -> Result | SkippedFile:
    """Load a photograph and apply `function`. Return a SkippedFile if the image is unreadable."""
    try:
        return function(lazy_photo[1]())
    except UnreadableImageError as error:
        return SkippedFile(lazy_photo[0], error.reason)


def map_photos[Result](
    function: Callable[[Photo], Result],
    root: Path | ImageSource,
    files: Sequence[str],
    skipped: list[SkippedFile],
    progress: Progress,
    task: str,
    file_warnings: list[tuple[str, str]] | None = None,
) -> Iterator[tuple[str, Result]]:
    """Apply `function` in threads, and yield (file, result) in `ImageSource.iter_photos` order.

    Unreadable files are appended to `skipped`, and decoding warnings to `file_warnings` as
    (file, warning). Progress is reported under the name `task`.
    """

    def process_photo(item: LazyPhoto) -> tuple[str, tuple[Result, list[str]] | SkippedFile]:
        return item[0], apply_or_skip(lambda photo: (function(photo), photo.warnings), item)

    results = map_threaded(process_photo, ensure_source(root).iter_photos(files))
    for done_count, (file, result) in enumerate(results, 1):
        progress.update(task, done_count, len(files))
        if isinstance(result, SkippedFile):
            skipped.append(result)
            continue
        if file_warnings is not None:
            file_warnings += [(file, warning) for warning in result[1]]
        yield file, result[0]


def make_no_usable_images_error(
    root: Path | ImageSource, skipped: Sequence[SkippedFile]
) -> UserError:
    reasons = format_skipped_files(skipped)
    return UserError(f"No image in {ensure_source(root).name} can be used: {reasons}.")


def plan_from_sample(
    root: Path | ImageSource,
    files: Sequence[str],
    segmenter: Segmenter | None,
    settings: DataSettings,
    requests: Mapping[str, ViewRequest],
    progress: Progress,
    calibrator: Calibrator | None = None,
) -> PreprocessingPlan:
    """Plan preprocessing from a seeded sample of `files`. Raise UserError if none is readable."""

    def measure_photo(photo: Photo) -> tuple[tuple[int, int], np.ndarray | None]:
        photo = calibrator(photo) if calibrator else photo
        rgba = decode_and_segment(photo, segmenter)[0] if segmenter else None
        return (photo.height, photo.width), rgba

    order = np.random.default_rng(0).permutation(len(files))
    sample_size = SEGMENTED_SAMPLE_SIZE if segmenter else SHAPE_SAMPLE_SIZE
    skipped: list[SkippedFile] = []
    for start in range(0, len(files), sample_size):
        sample = [files[row] for row in order[start : start + sample_size]]
        pairs = map_photos(measure_photo, root, sample, skipped, progress, "frame")
        if results := [result for _, result in pairs]:
            images = [rgba for _, rgba in results if rgba is not None]
            return plan_preprocessing([shape for shape, _ in results], images, settings, requests)
    raise make_no_usable_images_error(root, skipped)


def add_local_retry(mapper: Mapper, is_failure: Callable[[Any], bool]) -> Mapper:
    """Wrap `mapper` to rerun failed jobs locally, since a remote node may not see their files."""

    def map_with_retry[Job, Result](
        function: Callable[[Job], Result], jobs: Iterable[Job]
    ) -> Iterator[Result]:
        remote_jobs, local_jobs = tee(jobs)
        for result, job in zip(mapper(function, remote_jobs), local_jobs, strict=True):
            yield function(job) if is_failure(result) else result

    return mapper if mapper is map_threaded else map_with_retry


def get_view_file_name(view: str) -> str:
    """Return the name of the file that holds a view's raw uint8 pixels in each shard."""
    return f"{view}.u8"


class PreprocessedManifest(BaseModel, frozen=True):
    """The summary of a preprocessed dataset, stored in DATASET_MANIFEST_FILE."""

    preparation: PreprocessingPlan
    opaque: bool
    """Whether no image has any transparency."""
    skipped: list[SkippedFile]
    digests: dict[str, str]
    """By view, a digest of its pixels, which copying or touching the photographs cannot change."""
    notes: list[str] = []
    """Warnings from decoding the files."""

    @property
    def fingerprint(self) -> str:
        return compute_fingerprint(self.digests, self.preparation)


@dataclass(frozen=True)
class PreprocessedDataset:
    """A reader for the sharded directory that `preprocess_dataset` writes."""

    directory: Path

    @cached_property
    def manifest(self) -> PreprocessedManifest:
        path = self.directory / DATASET_MANIFEST_FILE
        return PreprocessedManifest.model_validate_json(path.read_bytes())

    @cached_property
    def shards(self) -> list[Shard]:
        """The non-empty shards. An unsharded directory from an earlier release counts as one."""
        shards = [shard for shard in list_shards(self.directory) if shard.row_count]
        return shards or [
            Shard(self.directory, pq.read_metadata(self.directory / RECORDS_FILE).num_rows)
        ]

    def __len__(self) -> int:
        return sum(shard.row_count for shard in self.shards)

    def iter_shard_slices(self, rows: slice) -> Iterator[tuple[Path, slice]]:
        """Yield (shard directory, slice within that shard) for each shard that overlaps `rows`."""
        start, stop, _ = rows.indices(len(self))
        for directory, row_count in self.shards:
            if start < row_count and stop > 0:
                yield directory, slice(max(0, start), min(row_count, stop))
            start, stop = start - row_count, stop - row_count

    def read_records(
        self, rows: slice = slice(None), columns: Sequence[str] | None = None
    ) -> pa.Table:
        """Return one row per item: file, object, thumbnail_end, digest, measurements, conditions.

        thumbnail_end is a byte offset into the thumbnail file of the item's own shard.
        """
        return pa.concat_tables(
            pq.ParquetFile(directory / RECORDS_FILE).read(columns)[shard_rows]
            for directory, shard_rows in self.iter_shard_slices(rows)
        )

    def read_thumbnails(self) -> list[bytes]:
        """Return every item's JPEG thumbnail."""
        thumbnails = []
        for directory, _ in self.shards:
            data = (directory / THUMBNAILS_FILE).read_bytes()
            ends = pq.ParquetFile(directory / RECORDS_FILE).read([THUMBNAIL_END_COLUMN])[0]
            thumbnails += [data[start:end] for start, end in pairwise([0, *ends.to_pylist()])]
        return thumbnails

    @property
    def records_fingerprint(self) -> str:
        return compute_fingerprint(
            compute_file_digest(shard.directory / RECORDS_FILE) for shard in self.shards
        )

    def get_view_path(self, view: str) -> Path:
        """Return the path from which `open_sharded_array` opens a view across all shards."""
        return self.directory / get_view_file_name(view)

    def open_pixels(self, view: str) -> np.ndarray:
        """Return a lazy (n, h, w, 3 or 4) uint8 array that reads only the rows that are indexed."""
        shape = self.manifest.preparation.views[view].shape
        return open_sharded_array(self.get_view_path(view), shape)

    def read_network_inputs(self, view: str, rows: np.ndarray | slice) -> np.ndarray:
        """Return `rows` of a view in the format that its ONNX graph takes."""
        return self.manifest.preparation.views[view].to_network_input(self.open_pixels(view)[rows])
