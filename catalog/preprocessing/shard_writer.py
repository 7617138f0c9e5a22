"""Preprocess a collection once into shards. Each worker reads its partition and writes a shard."""

import hashlib
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, ConfigDict

from catalog.calibration.calibrator import CalibratedPhoto
from catalog.images.capture_conditions import CONDITIONS_SCHEMA
from catalog.labels.items import OBJECT_COLUMN, SkippedFile, format_item_name
from catalog.preprocessing.dataset import (
    DATASET_MANIFEST_FILE,
    MASK_CONTACT_SHEET_FILE,
    RECORDS_FILE,
    THUMBNAIL_END_COLUMN,
    THUMBNAILS_FILE,
    PreprocessedManifest,
    apply_or_skip,
    get_view_file_name,
    make_no_usable_images_error,
)
from catalog.preprocessing.preprocessor import PreprocessingPlan, Preprocessor
from catalog.runtime.append_log import WORK_FILE_PREFIX
from catalog.runtime.atomic import write_atomically
from catalog.runtime.errors import UnreadableImageError
from catalog.runtime.parallel import Mapper
from catalog.runtime.progress import Progress, group_file_warnings, make_progress_callback
from catalog.runtime.resources import map_threaded
from catalog.runtime.shards import (
    ProgressCallback,
    Shard,
    choose_shard_size,
    list_shards,
    write_shards,
)
from catalog.segmentation.previews import MaskContactSheet, MaskPreview
from catalog.segmentation.segmenters import Segmentation
from catalog.sources.source import EntryPartition, ImageSource, LazyPhoto, PhotoReader

_ENTRIES_FILE, _SUMMARY_FILE = f"{WORK_FILE_PREFIX}listing.arrow", "remarks.json"


@dataclass
class _ItemOutput:
    """The data that one object of a photograph contributes to its shard."""

    name: str
    bytes_by_file: dict[str, bytes] = field(default_factory=dict)
    record: dict[str, object] = field(default_factory=dict)
    skip_reason: str = ""
    warnings: list[str] = field(default_factory=list)
    is_opaque: bool = True
    preview: MaskPreview | None = None
    was_opened: bool = True


class _ShardSummary(BaseModel):
    """The only part of a shard that the driver reads, stored in `_SUMMARY_FILE`."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
    skipped: list[SkippedFile] = []
    unopened: list[str] = []
    """Files that the worker could not open."""
    noted: list[tuple[str, str]] = []
    """(item name, decoding warning) pairs."""
    opaque: bool = True
    sheet: MaskContactSheet = MaskContactSheet()

    @classmethod
    def from_shard(cls, shard: Shard) -> Self:
        return cls.model_validate_json((shard.directory / _SUMMARY_FILE).read_bytes())


def preprocess_dataset(
    source: ImageSource,
    preprocessor: Preprocessor,
    directory: Path,
    progress: Progress,
    mapper: Mapper = map_threaded,
) -> None:
    """Write shards and a manifest to `directory`, reusing shards that an interrupted run finished.

    A shard is rewritten locally if its remote worker could not open a file that this node can.
    Raise UserError if no image is usable.
    """
    with (
        write_atomically(entries_path := directory.absolute() / _ENTRIES_FILE) as path,
        path.open("wb") as file,
        pa.ipc.new_file(file, source.entry_table.schema) as writer,
    ):
        writer.write_table(source.entry_table)
    write_shard = partial(_write_shard, preprocessor, source.reader, entries_path)
    size = max(choose_shard_size(len(source)), source.min_partition_size)
    on_progress = make_progress_callback(progress, "pack", len(source))
    write_shards(entries_path.parent, len(source), size, write_shard, mapper, on_progress)
    if mapper is not map_threaded and source.is_directory:
        for shard in filter(partial(_needs_local_retry, source), list_shards(directory)):
            shutil.rmtree(shard.directory)
        write_shards(entries_path.parent, len(source), size, write_shard, map_threaded, on_progress)
    entries_path.unlink()
    _write_manifest(source, preprocessor.plan, entries_path.parent, mapper)


def _needs_local_retry(source: ImageSource, shard: Shard) -> bool:
    """Return whether this node can open a file that the shard's worker could not."""
    lazy_photos = source.iter_photos(_ShardSummary.from_shard(shard).unopened)
    return not all(isinstance(apply_or_skip(id, photo), SkippedFile) for photo in lazy_photos)


def _write_shard(
    preprocessor: Preprocessor,
    reader: PhotoReader,
    entries_path: Path,
    rows: slice,
    directory: Path,
    on_progress: ProgressCallback,
) -> int:
    """Preprocess `rows` of the entry table into `directory`, and return the number of items."""
    plan, summary, records, thumbnail_end = preprocessor.plan, _ShardSummary(), [], 0
    with ExitStack() as stack:
        table = pa.ipc.open_file(stack.enter_context(pa.memory_map(str(entries_path)))).read_all()
        names = [*map(get_view_file_name, plan.views), THUMBNAILS_FILE]
        files = {name: stack.enter_context((directory / name).open("wb")) for name in names}
        photos = reader(EntryPartition(table[rows]))
        for index, items in enumerate(map_threaded(partial(_process_photo, preprocessor), photos)):
            for item in items:
                _add_to_summary(item, summary)
                for name, data in item.bytes_by_file.items():
                    files[name].write(data)
                if not item.skip_reason:
                    thumbnail_end += len(item.bytes_by_file[THUMBNAILS_FILE])
                    records.append(item.record | {THUMBNAIL_END_COLUMN: thumbnail_end})
            on_progress(index)
    fields = [("file", pa.string()), (OBJECT_COLUMN, pa.int64())]
    fields += [(THUMBNAIL_END_COLUMN, pa.int64()), ("digest", pa.string())]
    fields += [(name, pa.float64()) for name in plan.measurement_names]
    schema = pa.schema([*fields, *CONDITIONS_SCHEMA])
    pq.write_table(pa.Table.from_pylist(records, schema), directory / RECORDS_FILE)
    (directory / _SUMMARY_FILE).write_text(summary.model_dump_json(), encoding="utf-8")
    return len(records)


def _add_to_summary(item: _ItemOutput, summary: _ShardSummary) -> None:
    summary.opaque &= item.is_opaque
    summary.noted += [(item.name, warning) for warning in item.warnings]
    if item.preview:
        summary.sheet.add_preview(item.name, item.preview)
    if item.skip_reason:
        summary.skipped.append(SkippedFile(item.name, item.skip_reason))
    if not item.was_opened:
        summary.unopened.append(item.name)


def _process_photo(preprocessor: Preprocessor, lazy_photo: LazyPhoto) -> list[_ItemOutput]:
    """Return one output per object, or a single skipped one if the photograph is unusable."""
    file, photo = lazy_photo[0], apply_or_skip(lambda photo: photo, lazy_photo)
    if isinstance(photo, SkippedFile):
        return [_ItemOutput(file, skip_reason=photo.reason, was_opened=False)]
    try:
        objects = preprocessor.calibrator.extract_objects(photo)
    except UnreadableImageError as error:
        return [_ItemOutput(file, skip_reason=error.reason)]
    return [_process_object(preprocessor, object_photo, file) for object_photo in objects]


def _process_object(preprocessor: Preprocessor, photo: CalibratedPhoto, file: str) -> _ItemOutput:
    item = _ItemOutput(format_item_name(file, photo.object_number))

    def set_preview(rgba: np.ndarray, segmentation: Segmentation | None) -> None:
        item.preview = MaskPreview.from_segmentation(rgba, segmentation)

    try:
        image = preprocessor.preprocess_object(
            photo, record_conditions=True, on_segmentation=set_preview
        )
    except UnreadableImageError as error:
        item.skip_reason = error.reason
        return item
    if image.segmentation_failed:
        item.skip_reason = image.quality_warning
        return item
    views = {name: preprocessor.render_view(name, image.rgba) for name in preprocessor.plan.views}
    item.bytes_by_file = {get_view_file_name(name): view.tobytes() for name, view in views.items()}
    item.bytes_by_file[THUMBNAILS_FILE] = preprocessor.make_thumbnail(image.rgba)
    item.record = {"file": file, OBJECT_COLUMN: photo.object_number, "digest": photo.digest}
    item.record |= image.measurements | image.conditions
    item.is_opaque = all((pixels[..., 3:] == 255).all() for pixels in views.values())
    item.warnings = photo.warnings
    return item


def _write_manifest(
    source: ImageSource, plan: PreprocessingPlan, directory: Path, mapper: Mapper
) -> None:
    """Merge the shards' summaries into the dataset's manifest and mask contact sheet."""
    shards, merged = list_shards(directory), _ShardSummary()

    def merge_summaries() -> Iterator[tuple[str, str]]:
        """Accumulate into `merged`, and yield the warnings so that they are never all in memory."""
        for summary in map(_ShardSummary.from_shard, shards):
            merged.skipped += summary.skipped
            merged.opaque &= summary.opaque
            merged.sheet.merge_sheet(summary.sheet)
            yield from summary.noted

    warnings = group_file_warnings(merge_summaries())
    if not any(shard.row_count for shard in shards):
        raise make_no_usable_images_error(source, merged.skipped)
    if plan.cut or plan.atlas:
        merged.sheet.write_image(directory / MASK_CONTACT_SHEET_FILE)
    digests = dict(zip(plan.views, mapper(partial(_hash_view, shards), plan.views), strict=True))
    manifest = PreprocessedManifest(
        preparation=plan,
        opaque=merged.opaque,
        skipped=merged.skipped,
        digests=digests,
        notes=warnings,
    )
    (directory / DATASET_MANIFEST_FILE).write_text(manifest.model_dump_json(), encoding="utf-8")


def _hash_view(shards: Iterable[Shard], view: str) -> str:
    """Return the SHA-256 of a view's concatenated pixels, which is independent of the sharding."""
    digest = hashlib.sha256()
    for shard in shards:
        with (shard.directory / get_view_file_name(view)).open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()
