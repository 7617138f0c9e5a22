"""The `audit` job: run the data quality checks on a model's collection and write the findings."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from catalog.images.codec import Photo, encode_thumbnail
from catalog.images.pixels import composite_uint8_on_white
from catalog.labels.items import OBJECT_COLUMN, Items
from catalog.labels.label_matrix import LabelMatrix
from catalog.preprocessing.dataset import map_photos
from catalog.preprocessing.preprocessor import THUMBNAIL_SIDE, PreprocessedImage
from catalog.runtime.csv_writer import write_csv
from catalog.runtime.errors import UserError
from catalog.runtime.progress import Progress
from catalog.runtime.urls import PathOrUrl
from catalog.sources.factory import open_source
from index.audit.checks import AuditInputs, run_audit_checks
from index.audit.findings import FINDING_KINDS, PAIR_KINDS, AuditResult
from index.templates import l2_normalise
from index.vectors import get_space_vectors
from serving.model import manifest
from serving.model.model import Model
from serving.model.report_inputs import get_run_name
from studies.report.review.page import is_review_page, write_review_page
from studies.report.training_history import TRAINING_FILE, TrainingHistory

FINDING_COLUMNS = "file", "kind", "other", "score", "reason", "id", "other_id"
_GAN_CATEGORY_PATTERN = re.compile(r"category \d+")


def run_audit(
    model: Model,
    output_path: Path | None,
    image_locations: Sequence[PathOrUrl],
    group_column: str | None,
    progress: Progress,
) -> pa.Table:
    """Return the findings, with any warnings under "notes" in the schema metadata.

    If `output_path` is set, write them there as CSV, with an HTML review page beside it. Raise
    UserError if the collection is empty.
    """
    if output_path:
        _check_output_path(output_path)
    collection, preprocessing = model.collection, model.manifest.preparation
    items, warnings = _get_items_with_user_labels(model)
    if not len(items):
        raise UserError("The collection is empty. Add images with `eyespot index add`.")
    inputs = AuditInputs(
        items,
        collection.get_thumbnail,
        is_segmented=bool(preprocessing.cut or preprocessing.atlas),
        load_features=partial(load_audit_features, model, warnings, progress),
        compute_rarity=partial(_compute_rarity, model) if model.has_ladder else None,
        photo_thumbnails=_load_photo_thumbnails(model, image_locations, warnings, progress),
    )
    result = run_audit_checks(inputs, group_column, progress)
    result.warnings += filter(None, [*warnings, model.recolouring_notice])
    for warning in result.warnings:
        progress.log_message(warning)
    objects = items.columns[OBJECT_COLUMN] if model.preprocessor.calibrator.each_object else None
    table = _build_findings_table(result, items, collection.ids, objects)
    if output_path:
        write_csv(output_path, table.column_names, (row.values() for row in table.to_pylist()))
        page_path, name = get_review_page_path(output_path), get_run_name(model)
        write_review_page(
            page_path, name, result, items.files, collection.ids, objects, collection.get_thumbnail
        )
    return table.replace_schema_metadata({"notes": "\n".join(result.warnings)})


def _load_photo_thumbnails(
    model: Model, locations: Sequence[PathOrUrl], warnings: list[str], progress: Progress
) -> dict[int, bytes]:
    """Return unsegmented, unwarped thumbnails by collection row, matching files by digest."""

    def make_thumbnails(photo: Photo) -> dict[int, bytes]:
        if not (rows := model.collection.find_rows_by_digest(photo.digest)):
            return {}
        return dict.fromkeys(
            rows, encode_thumbnail(composite_uint8_on_white(photo.decode_rgba(THUMBNAIL_SIDE)))
        )

    thumbnails_by_row: dict[int, bytes] = {}
    for source in (open_source(location, progress) for location in locations):
        for _, photo_thumbnails in map_photos(
            make_thumbnails, source, source.files, [], progress, "images"
        ):
            thumbnails_by_row |= photo_thumbnails
    if locations and (missing_count := len(model.collection) - len(thumbnails_by_row)):
        warnings.append(
            f"{missing_count:,} items are not among the photographs passed as --images."
        )
    if not locations and model.preprocessor.registrar:
        warnings.append(
            "Registration to the atlas stretches crops that cut through the specimen, so they are "
            "rarely detected. To detect them, pass the photographs with --images."
        )
    return thumbnails_by_row


def get_review_page_path(csv_path: Path) -> Path:
    return csv_path.with_suffix(".html")


def _check_output_path(csv_path: Path) -> None:
    """Create the parent directory. Raise UserError rather than overwrite a non-audit file."""
    if csv_path.suffix.lower() != ".csv" or csv_path.is_dir():
        raise UserError(f"--out must be a .csv file, not {csv_path}.")
    csv_path.parent.mkdir(parents=True, exist_ok=True)
    if csv_path.exists():
        with csv_path.open(errors="replace") as file:
            header = file.readline(200).strip()
        if header not in (
            "",
            ",".join(FINDING_COLUMNS),
            ",".join([*FINDING_COLUMNS, OBJECT_COLUMN, f"other_{OBJECT_COLUMN}"]),
        ):
            raise UserError(f"{csv_path} exists and is not an audit's output. Change --out.")
    if (page_path := get_review_page_path(csv_path)).exists() and not is_review_page(page_path):
        raise UserError(f"{page_path} exists and is not an audit's output. Change --out.")


def _get_items_with_user_labels(model: Model) -> tuple[Items, list[str]]:
    """Return the items and warnings. A GAN's categories are dropped: they are not user labels."""
    items, generator = model.collection.items, model.manifest.generator
    names = items.labels.names
    if names and not (
        generator and generator.gan and all(map(_GAN_CATEGORY_PATTERN.fullmatch, names))
    ):
        return items, []
    warning = "Labels were not checked: the model was trained without labels."
    return replace(items, labels=LabelMatrix.create_empty(len(items))), [warning]


def load_audit_features(model: Model, warnings: list[str], progress: Progress) -> np.ndarray:
    """Return (n, d) features of the items for the label and outlier checks; append `warnings`.

    Template vectors are never used, because they were fitted to the labels, including wrong ones.
    """
    collection = model.collection
    if TRAINING_FILE in model.manifest.checksums:
        settings = TrainingHistory.load_history(model.directory).settings
        if model.labels and settings.get("templates.train_backbone"):
            warnings.append(
                "The backbone was trained on the labels, so it may have memorised label errors in "
                "the train split. To find those, audit a fit without templates.train_backbone."
            )
    if "features" in collection.arrays:
        return collection.arrays["features"]
    if manifest.BACKBONE_GRAPH not in model.inference.networks:
        codes = np.asarray(get_space_vectors("ladder", collection.arrays))
        # A constant extra dimension makes cosine similarity sensitive to the codes' norm.
        return l2_normalise(
            np.pad(codes, ((0, 0), (0, 1)), constant_values=2 * codes.std() * codes.shape[1] ** 0.5)
        )
    warnings.append(
        "This collection stores no features, so labels and outliers were checked on thumbnails. "
        "A new fit stores the features."
    )
    count = len(collection)
    features: list[np.ndarray] = []
    for start in range(0, count, 64):
        rows = range(start, min(start + 64, count))
        photos = (Photo.from_bytes(collection.get_thumbnail(row), "") for row in rows)
        images = [PreprocessedImage(photo.decode_rgba(), {}) for photo in photos]
        features += map(l2_normalise, model.run(manifest.BACKBONE_GRAPH, images))
        progress.update("features", rows.stop, count)
    return np.concatenate(features)


def _compute_rarity(model: Model) -> np.ndarray:
    arrays = model.collection.arrays
    return model.typicality(arrays["codes"], arrays.get("misfits"))[:, 1]


def _build_findings_table(
    result: AuditResult, items: Items, ids: list[str], objects: pa.ChunkedArray | None
) -> pa.Table:
    """Return FINDING_COLUMNS for each finding, plus object numbers if `objects` is set."""
    findings = [finding for kind in FINDING_KINDS for finding in result.list_findings(kind)]
    other_rows = [finding.other_row if finding.kind in PAIR_KINDS else None for finding in findings]
    columns = (
        [items.files[finding.row] for finding in findings],
        [finding.kind for finding in findings],
        [
            finding.suggested_label if row is None else items.files[row]
            for finding, row in zip(findings, other_rows, strict=True)
        ],
        [round(finding.score, 6) for finding in findings],
        [finding.reason for finding in findings],
        [ids[finding.row] for finding in findings],
        [None if row is None else ids[row] for row in other_rows],
    )
    schema = pa.schema(
        {name: pa.float64() if name == "score" else pa.string() for name in FINDING_COLUMNS}
    )
    table = pa.table([*columns], schema=schema)
    if objects is None:
        return table
    rows = [finding.row for finding in findings]
    for name, indices in ((OBJECT_COLUMN, rows), (f"other_{OBJECT_COLUMN}", other_rows)):
        table = table.append_column(name, objects.take(pa.array(indices, pa.int64())))
    return table
