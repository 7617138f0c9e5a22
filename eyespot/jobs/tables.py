"""The `encode` and `classify` jobs: write a CSV row per image, in bounded memory."""

from collections.abc import Callable, Iterable, Iterator
from itertools import batched, chain
from pathlib import Path
from typing import NamedTuple

from catalog.labels.items import SkippedFile, format_item_name
from catalog.preprocessing.dataset import (
    add_local_retry,
    apply_or_skip,
    make_no_usable_images_error,
)
from catalog.preprocessing.inputs import BATCH_SIZE, PreprocessedFile, collect_quality_warnings
from catalog.runtime.csv_writer import disambiguate_column_names, encode_csv_rows
from catalog.runtime.devices import Device
from catalog.runtime.errors import UserError
from catalog.runtime.fingerprints import compute_fingerprint
from catalog.runtime.parallel import Lazy, Mapper
from catalog.runtime.progress import Progress, log_skipped_files
from catalog.runtime.resources import map_threaded
from catalog.runtime.shards import choose_shard_size
from catalog.runtime.urls import PathOrUrl
from catalog.sources.factory import open_source
from catalog.sources.source import ImageSource, LazyPhoto
from catalog.version import VERSION
from eyespot.jobs.resumable_csv import CsvBatch, write_resumable_csv
from serving.model.code_table import get_code_table_columns, get_key_columns, get_metadata_columns
from serving.model.model import Model
from serving.model.ood_detection import detect_ood_preprocessed

ImageSourceLike = PathOrUrl | ImageSource
RowsAndWarnings = tuple[Iterable[list[object]], list[str]]


class RemoteExecution(NamedTuple):
    """A mapper over worker processes, each of which loads the model on `device`."""

    mapper: Mapper
    device: Device


def write_codes(
    model: Model,
    images: ImageSourceLike,
    output_path: Path,
    progress: Progress,
    remote: RemoteExecution | None = None,
) -> int:
    """Write each image's codes as CSV, and return the number of usable images.

    The row of an image that is in the model's collection also has the item's column values.
    """
    model.require_ladder()

    def iter_rows(model: Model, batch: list[PreprocessedFile]) -> Iterator[list[object]]:
        collection, columns = model.collection, get_metadata_columns(model)
        codes, misfits = model.describe(entry.preprocessed for entry in batch)
        typicality = model.typicality(codes, misfits)
        for entry, code, scores in zip(batch, codes, typicality, strict=True):
            rows = collection.find_rows_by_digest(entry.preprocessed.digest)
            rows = [row for row in rows if collection.items.files[row] == entry.file] or rows
            values = collection.get_row_values(rows[0]) if rows else {}
            measures = entry.preprocessed.measurements.values()
            yield [*_get_keys(entry), *code.ravel(), *scores, *measures, *map(values.get, columns)]

    def build_rows(model: Model, batch: list[PreprocessedFile]) -> RowsAndWarnings:
        return iter_rows(model, batch), collect_quality_warnings(batch)

    header = get_code_table_columns(model)
    return _write_table(model, images, output_path, header, build_rows, progress, remote)


def _get_keys(entry: PreprocessedFile) -> list[object]:
    """Return the file name and, if the photograph has several objects, the object number."""
    return [entry.file, *filter(None, [entry.preprocessed.object_number])]


def write_scores(
    model: Model,
    images: ImageSourceLike,
    output_path: Path,
    progress: Progress,
    explain: bool = False,
    remote: RemoteExecution | None = None,
) -> int:
    """Write each image's label probabilities as CSV, and return the number of usable images.

    `explain` adds a last column that describes how the image differs from its class templates.
    A blank or out-of-distribution image gets empty cells, and the reason is logged.
    """
    if explain or not model.labels:
        model.inference.require_templates()

    def build_rows(model: Model, batch: list[PreprocessedFile]) -> RowsAndWarnings:
        named_images = [
            (format_item_name(file, image.object_number), image) for file, image in batch
        ]
        ood_result = detect_ood_preprocessed(model, named_images)
        if explain:
            values = [
                [*scores, " | ".join(map(str, explanations))]
                for scores, explanations in model.explain_batch(ood_result)
            ]
        else:
            values = [[*scores] for scores in model.classify_batch(ood_result)]
        rows = [[*_get_keys(entry), *row] for entry, row in zip(batch, values, strict=True)]
        return rows, ood_result.classification_warnings

    extras = ["explanation"] if explain else []
    keys = get_key_columns(model)
    header = [*keys, *disambiguate_column_names(model.labels, [*keys, *extras]), *extras]
    return _write_table(model, images, output_path, header, build_rows, progress, remote)


def _write_table(
    model: Model,
    images: ImageSourceLike,
    output_path: Path,
    header: list[str],
    build_rows: Callable[[Model, list[PreprocessedFile]], RowsAndWarnings],
    progress: Progress,
    remote: RemoteExecution | None,
) -> int:
    """Write `build_rows` of every batch to a resumable CSV; return the number of usable images."""
    if output_path.is_dir():
        raise UserError(f"{output_path} is a directory. --out must name a CSV file.")
    source, version = open_source(images, progress), model.version
    reader, is_directory = source.reader, source.is_directory
    labels_version = _fingerprint_added_labels(model)
    for warning in source.warnings:
        progress.log_message(warning)

    def process_photos(worker_model: Model, photos: Iterable[LazyPhoto]) -> Iterator[CsvBatch]:
        if worker_model.version != version:
            raise UserError(f"A new fit replaced {worker_model.directory}. Run the command again.")
        if _fingerprint_added_labels(worker_model) != labels_version:
            raise UserError("The model's labels changed during the job. Run the command again.")
        preprocess = worker_model.preprocessor.preprocess_objects
        results = map_threaded(lambda photo: (photo[0], apply_or_skip(preprocess, photo)), photos)
        for chunk in batched(results, BATCH_SIZE, strict=False):
            skipped_files = [result for _, result in chunk if isinstance(result, SkippedFile)]
            usable = [(file, item) for file, item in chunk if not isinstance(item, SkippedFile)]
            batch = [PreprocessedFile(file, image) for file, images in usable for image in images]
            rows, warnings = build_rows(worker_model, batch) if batch else ([], [])
            yield CsvBatch(len(chunk), encode_csv_rows(rows), skipped_files, warnings)

    def iter_batches_from(start: int) -> Iterator[CsvBatch]:
        if not remote:
            return process_photos(model, reader(source.get_partition(slice(start, None))))
        external_directory = model.collection_location.external_directory
        collection_path = external_directory and external_directory.parent.absolute()
        lazy_model = Lazy(Model, model.directory.absolute(), collection_path, device=remote.device)
        lazy_model.set_value(model)
        mapper = add_local_retry(
            remote.mapper, lambda batches: is_directory and any(batch.skipped for batch in batches)
        )
        size = max(choose_shard_size(len(source)), source.min_partition_size)
        partitions = (
            source.get_partition(slice(row, row + size)) for row in range(start, len(source), size)
        )
        results = mapper(lambda part: [*process_photos(lazy_model.value, reader(part))], partitions)
        return chain.from_iterable(results)

    fingerprint = compute_fingerprint(
        VERSION, version, labels_version, model.collection.version, source.signature, header
    )
    with write_resumable_csv(
        output_path, fingerprint, header, len(source), iter_batches_from, progress
    ) as skipped_files:
        skipped = source.skipped + skipped_files
        if len(skipped_files) == len(source):
            raise make_no_usable_images_error(source, skipped)
    log_skipped_files(progress, skipped)
    return len(source) - len(skipped_files)


def _fingerprint_added_labels(model: Model) -> str:
    return compute_fingerprint(model.added_labels)
