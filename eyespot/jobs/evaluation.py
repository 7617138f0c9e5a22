"""The `evaluate` job: score a model on labelled images."""

from functools import partial

import numpy as np

from catalog.labels.items import TEST, TRAIN, VALIDATION, Items
from catalog.labels.specimens import (
    group_specimens,
    read_specimen_keys,
    read_text_column,
    select_specimen_columns,
)
from catalog.preprocessing.dataset import map_photos
from catalog.preprocessing.inputs import preprocess_batches
from catalog.runtime.errors import UserError, format_list
from catalog.runtime.progress import Progress
from catalog.runtime.urls import PathOrUrl
from catalog.sources.dataset import read_ground_truth
from catalog.sources.factory import open_source
from catalog.sources.source import ImageSource
from eyespot.jobs.tables import ImageSourceLike
from serving.model.manifest import FITTED_DIGESTS_FILE
from serving.model.model import Model
from studies.statistics.scores import (
    compute_classification_metrics,
    compute_image_mse,
    compute_psnr,
)

MIN_GLOBAL_ID_LENGTH = 5
"""Shorter ids, such as 12 or S3, may denote different specimens in different tables."""


def evaluate_model(
    model: Model,
    images: ImageSourceLike,
    label_table: PathOrUrl | None,
    id_column: str,
    progress: Progress,
) -> dict:
    """Return the model's metrics on the table's test split, or on all images if it has none.

    The result has image counts, classification metrics and, with a ladder, reconstruction PSNR.
    Training images, and other photographs of their specimens, are excluded. Raise UserError if no
    remaining image has a label that the model knows.
    """
    model.inference.require_templates()
    source = open_source(images, progress)
    dataset = read_ground_truth(source, label_table, model.manifest.columns, id_column)
    for warning in dataset.warnings:
        progress.log_message(warning)
    items, training_digests = dataset.items, _read_training_digests(model)
    if len(scored_rows := items.get_split_rows(TEST)):
        progress.log_message(f"Scoring only the {len(scored_rows):,} images of the test split.")
    else:
        scored_rows = np.arange(len(items))
    is_leaked = _find_leaked_images(model, source, items, scored_rows, training_digests, progress)
    if is_leaked.all():
        raise UserError(
            "Every image to score shows a specimen that the model was trained on, such as "
            f"{items.files[scored_rows[0]]}. Evaluate on other specimens, or fit again with these "
            "specimens in the test split."
        )
    if leaked_files := items.files.take(scored_rows[is_leaked]):
        progress.log_message(
            "Not scored, because the model was trained on another photograph of the same specimen "
            f"({len(leaked_files):,}): {format_list(leaked_files)}."
        )
    items = items.take(scored_rows[~is_leaked])
    label_count = len(model.label_registry.vocabulary.fitted_labels)
    row_by_file = {file: row for row, file in enumerate(items.files)}
    rows, scores, errors, overlap_count = [], [], [], 0
    for batch in preprocess_batches(
        model.preprocessor, source, items.files, dataset.skipped, progress
    ):
        held_out = [entry for entry in batch if entry.preprocessed.digest not in training_digests]
        overlap_count += len(batch) - len(held_out)
        if not held_out:
            continue
        inputs = [entry.preprocessed for entry in held_out]
        rows += [row_by_file[entry.file] for entry in held_out]
        # Omitting the images that `classify` withholds would inflate the metrics.
        scores.append(model.compute_label_scores(inputs)[:, :label_count])
        if model.has_ladder:
            targets = model.prepare(inputs)
            errors.append(compute_image_mse(targets, model.decode(model.encode(targets))))
    labels = items.labels.take(np.array(rows, int))
    if overlap_count and not labels.present.count_nonzero():
        raise UserError(
            f"The model was trained on {overlap_count:,} of these images, which would inflate its "
            "scores, and no other has a known label. Pass new images, or fit again with a test "
            "split. The fit's report has held-out scores."
        )
    if not labels.present.count_nonzero():
        raise UserError("None of these images has a label that the model knows. Check --labels.")
    if overlap_count:
        progress.log_message(f"Not scored: {overlap_count:,} images that the model was trained on.")
    result = {"images": len(rows), "trained_on": overlap_count, "skipped": len(dataset.skipped)}
    reconstruction = {"psnr": compute_psnr(np.concatenate(errors))} if errors else {}
    return result | reconstruction | compute_classification_metrics(np.concatenate(scores), labels)


def _find_leaked_images(
    model: Model,
    source: ImageSource,
    items: Items,
    rows: np.ndarray,
    training_digests: set[str],
    progress: Progress,
) -> np.ndarray:
    """Return (rows,) bool, True for a new photograph of a specimen that the model was trained on.

    The specimen either has a training image among `items`, or has a training specimen's id.
    """
    specimens = group_specimens(items)[0]
    has_training_id = _match_training_ids(model.collection.items, items)
    is_repeated = np.bincount(specimens)[specimens] > 1
    is_candidate = (is_repeated | has_training_id) & np.isin(specimens, specimens[rows])
    if not is_candidate.any():
        return np.zeros(len(rows), bool)
    files = items.files.filter(is_candidate)
    digests = map_photos(lambda photo: photo.digest, source, files, [], progress, "specimens")
    is_trained = items.files.isin([file for file, digest in digests if digest in training_digests])
    return (np.isin(specimens, specimens[is_trained | has_training_id]) & ~is_trained)[rows]


def _match_training_ids(model_items: Items, items: Items) -> np.ndarray:
    """Return (items,) bool, True where the specimen id is that of a train or validation item."""
    model_headers, headers = (
        select_specimen_columns(part.columns) for part in (model_items, items)
    )
    if not (model_headers and headers):
        return np.zeros(len(items), bool)
    model_keys = read_specimen_keys(model_headers, partial(read_text_column, model_items.columns))
    training_keys = model_keys.take(model_items.get_split_rows(TRAIN, VALIDATION)).categories
    keys = read_specimen_keys(headers, partial(read_text_column, items.columns))
    is_global_id = keys.categories.contains_regex(f"^[^\t]{{{MIN_GLOBAL_ID_LENGTH}}}")
    return (keys.categories.isin(training_keys) & is_global_id)[keys.codes]


def _read_training_digests(model: Model) -> set[str]:
    """Return the digests of the train and validation images, even if since removed."""
    if (path := model.directory / FITTED_DIGESTS_FILE).exists():
        return set(path.read_text().split())
    rows = model.collection.items.get_split_rows(TRAIN, VALIDATION)
    return set(model.collection.entries["digest"].take(rows).to_pylist())
