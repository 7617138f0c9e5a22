"""Measure traits in photographs, and store the configuration and the results in the model."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import pyarrow as pa

from catalog.calibration.calibrator import Calibrator
from catalog.calibration.settings import CalibrationSettings
from catalog.images.codec import Photo, encode_image
from catalog.labels.items import format_item_name
from catalog.labels.text import normalise_header
from catalog.preprocessing.batch_calibration import CalibrationInputs, calibrate_photos
from catalog.preprocessing.dataset import make_no_usable_images_error, map_photos
from catalog.registration.atlas import ATLAS_IMAGE_FILE
from catalog.runtime.atomic import write_bytes
from catalog.runtime.errors import UserError, format_list
from catalog.runtime.paths import expand_user
from catalog.runtime.progress import (
    MAX_LISTED_FILES,
    Progress,
    group_file_warnings,
    log_skipped_files,
)
from catalog.runtime.urls import PathOrUrl
from catalog.sources.dataset import read_metadata_columns
from catalog.sources.source import ImageSource
from eyespot.jobs.measurement.config import (
    fit_palette_to_photos,
    get_or_train_mark_detector,
    load_mark_training_set,
    read_mark_annotations,
    read_regions,
)
from eyespot.jobs.measurement.output_paths import (
    OUTPUT_SUFFIXES,
    OVERLAYS_SUFFIX,
    PALETTE_SUFFIX,
    get_sibling_path,
)
from eyespot.jobs.measurement.outputs import (
    MeasurementRow,
    build_trait_table,
    write_fitted_palette,
    write_measurements,
)
from serving.model.manifest import ATLAS_DIRECTORY
from serving.model.model import Model
from serving.model.specimens import SpecimenExtractor
from serving.model.traits import DIGEST_COLUMN, MARK_NETWORK_FILE
from studies.traits.measurement import MeasurementConfig, SpecimenMeasurement
from studies.traits.overlays import render_trait_overlay
from studies.traits.palette import DEFAULT_PALETTE_CLASSES, MAX_PALETTE_CLASSES, read_palette


@dataclass(frozen=True)
class MeasureOptions:
    """The options of `eyespot measure`. None reuses what the model has stored."""

    palette: int | Path | None = None
    regions: Path | None = None
    marks: Path | None = None
    clear_regions: bool = False
    clear_marks: bool = False
    calibration: CalibrationSettings = field(default_factory=CalibrationSettings)
    labels: PathOrUrl | None = None
    """A table with the scale column. It overrides the shards' and the collection's columns."""


def measure_traits(
    model: Model,
    image_source: ImageSource,
    output_path: Path | None,
    options: MeasureOptions,
    progress: Progress,
) -> pa.Table:
    """Return a table of traits with one row per specimen, and write it if `output_path` is set.

    The model stores the measurement configuration and the traits of its collection's items. Raise
    UserError if an input is invalid or no image is usable.
    """
    image_source = image_source.exclude_paths(options.marks, options.regions)
    files, skipped = [*image_source.files], [*image_source.skipped]
    if output_path:
        _check_output_path(output_path, options)
    if output_path and image_source.is_directory:
        sheet_path = get_sibling_path(output_path, OVERLAYS_SUFFIX).resolve()
        candidates = [file for file in files if file.endswith(sheet_path.name)]
        sheet_files = {
            file for file in candidates if (image_source.directory / file).resolve() == sheet_path
        }
        files = [file for file in files if file not in sheet_files]
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        extractor, config = _prepare_measurement(
            model, image_source, files, options, directory, progress
        )

        def measure_photo(photo: Photo) -> list[MeasurementRow]:
            return [*_measure_objects(extractor, config, photo, directory)]

        file_warnings: list[tuple[str, str]] = []
        results = map_photos(
            measure_photo, image_source, files, skipped, progress, "measure", file_warnings
        )
        rows = [row._replace(file=file) for file, photo_rows in results for row in photo_rows]
        if not rows:
            raise make_no_usable_images_error(image_source, skipped)
        log_skipped_files(progress, skipped)
        for warning in group_file_warnings(file_warnings):
            progress.log_message(warning)
        _log_quality_warnings(rows, extractor.calibrator, progress)
        if notice := model.recolouring_notice:
            progress.log_message(f"{notice} Palette classes and shares use the recoloured pixels.")
        table = build_trait_table(model, rows)
        previous_palette = model.trait_store.load_palette()
        if message := _save_to_model(model, config, extractor.calibrator, directory, rows, table):
            progress.log_message(message)
        if output_path:
            write_measurements(model, rows, table, config, output_path)
            write_fitted_palette(config.palette, previous_palette, output_path, progress)
    return table


def _check_output_path(output_path: Path, options: MeasureOptions) -> None:
    """Create the parent directory. Raise UserError if an output is a directory or an input."""
    calibration = options.calibration
    inputs = [options.palette, options.labels, options.marks, options.regions]
    inputs += [calibration.standard, calibration.patches, calibration.scale.rpartition(":")[0]]
    input_paths = {expand_user(str(path)).resolve() for path in inputs if path}
    # The palette file is exempt: it is only written when no palette file is an input.
    suffixes = (suffix for suffix in OUTPUT_SUFFIXES if suffix != PALETTE_SUFFIX)
    for path in (output_path, *(get_sibling_path(output_path, suffix) for suffix in suffixes)):
        if path.is_dir() or path.resolve() in input_paths:
            raise UserError(f"{path} is a directory or an input. --out must name a new CSV file.")
    output_path.parent.mkdir(parents=True, exist_ok=True)


def _prepare_measurement(
    model: Model,
    images: ImageSource,
    files: list[str],
    options: MeasureOptions,
    directory: Path,
    progress: Progress,
) -> tuple[SpecimenExtractor, MeasurementConfig]:
    """Return the extractor and the configuration, reading all user files before any slow work."""
    config, warnings = model.trait_store.load_config(), [*images.warnings]
    if options.clear_regions:
        config = replace(config, regions={})
    if options.clear_marks:
        config = replace(config, mark_detector=None)
    if isinstance(options.palette, Path):
        config = replace(config, palette=read_palette(options.palette, warnings))
    elif options.palette is not None and not 2 <= options.palette <= MAX_PALETTE_CLASSES:
        raise UserError(
            f"--palette must be 2 to {MAX_PALETTE_CLASSES} colours, not {options.palette}."
        )
    if options.regions:
        model.inference.require_atlas()
        atlas = Photo.from_path(model.directory / ATLAS_DIRECTORY / ATLAS_IMAGE_FILE)
        config = replace(config, regions=read_regions(options.regions, atlas, warnings))
    annotations = read_mark_annotations(options.marks, files, warnings) if options.marks else {}
    columns = _read_scale_columns(model, images, files, options, warnings)
    calibration = CalibrationInputs.from_settings(
        options.calibration, images, files, columns, warnings
    )
    for warning in warnings:
        progress.log_message(warning)
    calibrator = _build_calibrator(model, calibration, images, files, progress)
    extractor = SpecimenExtractor(model.preprocessor, calibrator)
    if options.marks:
        training_set = load_mark_training_set(
            extractor, images, annotations, options.marks, progress
        )
        detector = get_or_train_mark_detector(
            training_set, config.mark_detector, directory, progress
        )
        config = replace(config, mark_detector=detector)
    kinds = [kind.name for kind in config.mark_kinds]
    if isinstance(options.palette, int) or not config.palette:
        count = options.palette if isinstance(options.palette, int) else DEFAULT_PALETTE_CLASSES
        palette = fit_palette_to_photos(extractor, images, files, count, progress)
        config = replace(config, palette=palette)
    assert config.palette
    config = replace(config, palette=config.palette.rename_conflicting_classes(kinds))
    for warning in config.describe_config():
        progress.log_message(warning)
    return extractor, config


def _read_scale_columns(
    model: Model,
    images: ImageSource,
    files: list[str],
    options: MeasureOptions,
    warnings: list[str],
) -> dict[str, list]:
    """Return columns, aligned with `files`, in which `--scale COLUMN` is looked up."""
    headings = images.table.column_names if images.table is not None else []
    if options.labels or normalise_header(options.calibration.scale) in filter(
        None, map(normalise_header, headings)
    ):
        return read_metadata_columns(images, files, options.labels, warnings).to_pydict()
    items = model.collection.items
    if not (options.calibration.scale and items.columns.num_columns):
        return {}
    row_by_file = {file: row for row, file in enumerate(items.files)}
    return items.columns.take(pa.array(map(row_by_file.get, files), pa.int64())).to_pydict()


def _build_calibrator(
    model: Model,
    calibration: CalibrationInputs,
    images: ImageSource,
    files: list[str],
    progress: Progress,
) -> Calibrator:
    """Return the model's calibrator, with the standard and scale that `calibration` overrides."""
    calibrator, _ = calibrate_photos(calibration, images, files, progress)
    field_names = ["standard", "corrections"] * bool(calibration.standard)
    field_names += ["scale", "scales"] * bool(calibration.scale)
    return model.preprocessor.calibrator.model_copy(
        update={name: getattr(calibrator, name) for name in field_names}
    )


def _measure_objects(
    extractor: SpecimenExtractor, config: MeasurementConfig, photo: Photo, directory: Path
) -> Iterator[MeasurementRow]:
    """Yield a row per object in `photo`. The caller fills in `file`."""
    for crop in extractor.calibrator.extract_objects(photo):
        location = extractor.locate_specimen(crop)
        measurement = SpecimenMeasurement(extractor.extract_specimen(crop, location), config)
        overlay_path = directory / f"{hash(crop.name)}.jpg"
        write_bytes(overlay_path, encode_image(render_trait_overlay(measurement), ".jpg[Q=92]"))
        yield MeasurementRow(
            "",
            crop.object_number,
            crop.digest,
            location.confidence,
            location.is_unreliable or bool(crop.quality_warning),
            measurement.specimen.px_per_mm,
            crop.correction.residual if crop.correction else None,
            measurement.trait_values,
            [*measurement.iter_mark_rows()],
            overlay_path,
        )


def _log_quality_warnings(
    rows: Sequence[MeasurementRow], calibrator: Calibrator, progress: Progress
) -> None:
    if unreliable_names := [
        format_item_name(row.file, row.object_number) for row in rows if row.is_doubtful
    ]:
        steps = ", registered or colour-corrected" if calibrator.standard else " or registered"
        names = format_list(unreliable_names, MAX_LISTED_FILES)
        progress.log_message(f"These may be badly segmented{steps}, so check them: {names}.")
    if not calibrator.scale:
        progress.log_message(
            "Without --scale, sizes are in pixels and comparable only at equal magnification."
        )
    elif unscaled_files := dict.fromkeys(row.file for row in rows if not row.px_per_mm):
        progress.log_message(
            f"These have no sizes in millimetres: {format_list(unscaled_files, MAX_LISTED_FILES)}."
        )


def _save_to_model(
    model: Model,
    config: MeasurementConfig,
    calibrator: Calibrator,
    directory: Path,
    rows: Sequence[MeasurementRow],
    table: pa.Table,
) -> str:
    """Store the configuration and the items' traits in `model`; return a message for the user."""
    if model.collection_location.read_only or not os.access(model.directory, os.W_OK):
        return "This model is read-only, so the palette, regions and marks were not stored."
    if model.is_replaced:
        return "A new fit replaced the model during the job, so nothing was stored in it."
    traits = table.select(list(max(rows, key=lambda row: len(row.traits)).traits))
    traits = traits.add_column(0, DIGEST_COLUMN, pa.array([row.digest for row in rows]))
    collection_traits = traits.filter(
        [bool(model.collection.find_rows_by_digest(row.digest)) for row in rows]
    )
    network_directory = directory if (directory / MARK_NETWORK_FILE).exists() else None
    return model.trait_store.save_measurements(
        config, calibrator.settings_fingerprint, network_directory, collection_traits
    )
