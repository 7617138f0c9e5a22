"""Inspect a dataset before training: unreadable files, rare labels and cross-split duplicates."""

from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

import numpy as np
import pyarrow as pa

from catalog.images.capture_conditions import (
    ANALYSIS_MAX_SIDE,
    CONDITIONS_SCHEMA,
    measure_capture_conditions,
)
from catalog.images.codec import Photo, encode_image
from catalog.images.contact_sheet import TILE_SIZE, render_contact_sheet
from catalog.labels.items import TRAIN, Items
from catalog.preprocessing.dataset import map_photos
from catalog.preprocessing.duplicates import (
    SIGNATURE_SIDE,
    compute_image_signature,
    find_cross_split_duplicates,
)
from catalog.runtime.atomic import write_bytes
from catalog.runtime.errors import UserError, format_list, format_skipped_files
from catalog.runtime.progress import NullProgress, Progress, group_file_warnings
from catalog.runtime.urls import PathOrUrl
from catalog.sources.dataset import LabelSettings, LoadedItems, read_items
from catalog.sources.factory import open_source
from catalog.sources.source import ImageSource

MIN_SPECIMENS_PER_LABEL = 5
"""A label with fewer training specimens triggers a warning."""
MAX_CONTACT_SHEET_IMAGES = 96


@dataclass(frozen=True)
class DatasetInspection(LoadedItems):
    """The items whose images decoded successfully, with each one's capture conditions."""

    conditions: pa.Table
    source: ImageSource

    def build_summary(self) -> dict[str, object]:
        """Return JSON-compatible counts. `unlabelled` counts images with no positive label."""
        labels = self.items.labels
        return {
            "images": len(self.items),
            "skipped": [skipped._asdict() for skipped in self.skipped],
            "labels": dict(zip(labels.names, labels.present.sum(axis=0).tolist(), strict=True)),
            "unlabelled": int((labels.present.sum(axis=1) == 0).sum()),
        }


def inspect_dataset(
    images: PathOrUrl | ImageSource, settings: LabelSettings, progress: Progress
) -> DatasetInspection:
    """Read the labels, decode every image and collect warnings. Raise UserError if none decodes."""
    source = open_source(images, progress)
    dataset = read_items(source, settings)
    files = dataset.items.files

    def analyse_photo(photo: Photo) -> tuple[np.ndarray, dict[str, object]]:
        rgba = photo.decode_rgba(ANALYSIS_MAX_SIDE)
        return compute_image_signature(rgba), measure_capture_conditions(photo, rgba)

    row_by_file = {file: row for row, file in enumerate(files)}
    signatures = np.empty((len(files), SIGNATURE_SIDE, SIGNATURE_SIDE, 3), np.uint8)
    readable_rows: list[int] = []
    skipped = list(dataset.skipped)
    conditions = []
    file_warnings: list[tuple[str, str]] = []
    for file, (signature, photo_conditions) in map_photos(
        analyse_photo, source, files, skipped, progress, "Reading images", file_warnings
    ):
        signatures[len(readable_rows)] = signature
        conditions.append(photo_conditions)
        readable_rows.append(row_by_file[file])
    if not readable_rows:
        reasons = format_skipped_files(sorted(skipped))
        raise UserError(f"None of the images in {source.name} can be read: {reasons}.")
    items = dataset.items.take(np.array(readable_rows))
    warnings = dataset.warnings + group_file_warnings(file_warnings)
    warnings += _find_duplicate_warnings(items, signatures[: len(items)])
    warnings += find_rare_label_warnings(items)
    condition_table = pa.Table.from_pylist(conditions, CONDITIONS_SCHEMA)
    return DatasetInspection(items, sorted(skipped), warnings, condition_table, source)


def find_rare_label_warnings(items: Items) -> list[str]:
    """Return a warning if any label has too few training specimens. Each group counts once."""
    train_rows = items.get_split_rows(TRAIN)
    rows, label_indices = items.labels.present[train_rows].nonzero()
    names = items.labels.names
    pairs = np.unique(items.groups[train_rows][rows].astype(np.int64) * len(names) + label_indices)
    counts = np.bincount(pairs % max(1, len(names)), minlength=len(names))
    rare_labels = [
        f"{names[i]} ({counts[i]})"
        for i in counts.argsort(kind="stable")
        if counts[i] < MIN_SPECIMENS_PER_LABEL
    ]
    if not rare_labels:
        return []
    return [
        f"Labels too rare to learn, with fewer than {MIN_SPECIMENS_PER_LABEL} training specimens: "
        f"{format_list(rare_labels, 10)}. Add images of them, or merge them into other labels."
    ]


def _find_duplicate_warnings(items: Items, signatures: np.ndarray) -> list[str]:
    pairs = [
        " and ".join(f"{items.files[row]} ({items.split[row]})" for row in pair)
        for pair in find_cross_split_duplicates(signatures, np.asarray(items.split))
    ]
    if not pairs:
        return []
    return [
        f"Likely duplicates across splits, which would inflate the scores ({len(pairs):,}): "
        f"{format_list(pairs)}. Check each pair. If it is one specimen, remove one image or put "
        "both in one split."
    ]


def write_inspection_sheet(inspection: DatasetInspection, path: Path) -> None:
    """Write a contact sheet of up to MAX_CONTACT_SHEET_IMAGES images, balanced across labels.

    Raise UserError if `path` has an unsupported extension or cannot be written.
    """
    if path.suffix.lower() not in {".png", ".jpg", ".jpeg", ".webp"}:
        raise UserError(f"Cannot write a contact sheet named {path.name}. End its name in .png.")
    items = inspection.items
    names, present = items.labels.names, items.labels.present
    # Group each image under its rarest label, so that one common label cannot fill the sheet.
    label_counts = present.sum(axis=0)
    row_labels = [
        sorted(labels.tolist(), key=label_counts.__getitem__)
        for labels in np.split(present.indices, present.indptr[1:-1])
    ]
    rows_by_label: dict[int, list[int]] = {}
    for row in np.random.default_rng(0).permutation(len(items)).tolist():
        rarest_label = row_labels[row][0] if row_labels[row] else len(names)
        rows_by_label.setdefault(rarest_label, []).append(row)
    rounds = zip_longest(*(rows[:MAX_CONTACT_SHEET_IMAGES] for rows in rows_by_label.values()))
    rows = [row for batch in rounds for row in batch if row is not None][:MAX_CONTACT_SHEET_IMAGES]
    rows.sort(key=lambda row: (row_labels[row][:1] or [len(names)], row))
    files, source = [items.files[row] for row in rows], inspection.source
    tiles = dict(
        map_photos(
            lambda photo: photo.decode_rgba(TILE_SIZE), source, files, [], NullProgress(), ""
        )
    )
    captions = [
        "\n".join(
            [names[row_labels[row][0]] if row_labels[row] else "(no label)", items.files[row]]
        )
        + "\n"
        + ", ".join(names[label] for label in row_labels[row][1:])
        for row in rows
    ]
    title = "All" if len(rows) == len(items) else f"A sample of {len(rows)} of the"
    title += f" {len(items):,} images" + (", grouped by rarest label" if names else "")
    sheet = render_contact_sheet(
        [tiles[file] for file in files], captions if names else files, title
    )
    try:
        write_bytes(path, encode_image(sheet, path.suffix.lower()))
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None
