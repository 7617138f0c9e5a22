"""Export a model's text encoder, and carry added labels over from the previous model."""

import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from catalog.runtime.atomic import find_unused_path, write_arrays
from catalog.runtime.errors import UserError, format_list
from catalog.runtime.progress import Progress
from cluster.pipeline.parity import check_onnx_parity, quantise_and_validate
from cluster.tracking.events import RunTracker
from serving.collection.manifest import MANIFEST_FILE, read_manifest
from serving.model.inference.graph import OnnxGraph
from serving.model.labels.store import LABELS_DIRECTORY, read_added_labels
from serving.model.labels.text_encoder import TextTower
from serving.model.manifest import TEXT_CALIBRATION_FILE, TEXT_GRAPH, TOKENIZER_FILE, ModelManifest
from trainers.backbones.export import export_text_tower
from trainers.backbones.registry import BackboneSource
from trainers.onnx_export import get_probe_path

LEXICON_SAMPLE_COUNT = 4096


def write_text_encoder(
    source: BackboneSource, output_directory: Path, uses_int8: bool, tracker: RunTracker
) -> None:
    """Export and verify the text encoder and tokenizer of `source`, if it has a text encoder."""
    path = output_directory / TEXT_GRAPH
    if not export_text_tower(source, path, output_directory / TOKENIZER_FILE):
        return
    tracker.log_scores({"text_onnx_difference": check_onnx_parity(path)})
    if uses_int8:
        tokens = load_file(get_probe_path(path))["tokens"]
        tracker.log_scores(
            {"text_int8_cosine": quantise_and_validate(path, tokens, np.arange(len(tokens)))}
        )


def read_embedding_width(text_encoder_path: Path) -> int:
    """Return the text embedding dimension, read from the probe saved at export."""
    return load_file(get_probe_path(text_encoder_path))["embeddings"].shape[1]


def write_lexicon(features: np.ndarray, rows: np.ndarray, model_directory: Path) -> None:
    """Calibrate the model's text encoder on a sample of `features[rows]` and save the result."""
    encoder = TextTower(model_directory / TOKENIZER_FILE, OnnxGraph(model_directory / TEXT_GRAPH))
    sample_rows = np.sort(np.random.default_rng(0).permutation(rows)[:LEXICON_SAMPLE_COUNT])
    calibration = encoder.fit_calibration(features[sample_rows])
    write_arrays(model_directory / TEXT_CALIBRATION_FILE, vars(calibration))


def copy_added_labels(
    old_directory: Path, new_directory: Path, new_manifest: ModelManifest, progress: Progress
) -> None:
    """Copy the labels from `eyespot label add` to the new model if its features are unchanged.

    Otherwise back them up beside `old_directory`. `new_manifest` describes `new_directory`.
    """
    if not (old_directory / LABELS_DIRECTORY / MANIFEST_FILE).exists():
        return
    with suppress(UserError):
        if (
            read_manifest(old_directory, ModelManifest).features_version
            == new_manifest.features_version
        ):
            trained_labels = {label for column in new_manifest.columns for label in column.labels}
            added_labels = read_added_labels(old_directory / LABELS_DIRECTORY)
            if names := sorted(added_labels.keys() & trained_labels):
                progress.log_message(f"Trained labels replace the added {format_list(names)}.")
            shutil.copytree(old_directory / LABELS_DIRECTORY, new_directory / LABELS_DIRECTORY)
            return
    backup_path = find_unused_path(old_directory.with_name(f"{LABELS_DIRECTORY}-before"))
    shutil.copytree(old_directory / LABELS_DIRECTORY, backup_path)
    progress.log_message(
        "The added labels are incompatible with the new model, which has a different backbone or "
        f"segmentation. Repeat `eyespot label add`. The previous labels are saved in {backup_path}."
    )
