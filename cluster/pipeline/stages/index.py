"""Compute and index every item's vectors, and assemble the model directory."""

import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from catalog.labels.items import TRAIN, VALIDATION, Items
from catalog.labels.label_matrix import LabelMatrix
from catalog.runtime.append_log import WORK_FILE_PREFIX
from catalog.runtime.atomic import (
    find_unused_path,
    restore_directory,
    write_arrays,
    write_directory_atomically,
    write_text,
)
from catalog.runtime.errors import UserError
from catalog.runtime.progress import Progress
from catalog.runtime.shards import open_sharded_arrays
from catalog.sources.directory import OUTPUT_MARKER
from catalog.version import VERSION
from cluster.pipeline.context import FitContext, PublishedFile
from cluster.pipeline.stage import Stage, StageCost, Workload
from cluster.pipeline.stages.atlas import get_no_atlas_reason
from cluster.pipeline.stages.embeddings import write_item_vectors
from cluster.pipeline.stages.export import CODE_EFFECTS_FILE, describe_generator_inputs
from cluster.pipeline.stages.history import strip_local_path, write_training_history
from cluster.pipeline.stages.ladder import describe_pretraining_result
from cluster.pipeline.stages.preprocess import list_skipped_files
from cluster.pipeline.stages.segment_builder import build_segments, publish_segments
from cluster.pipeline.stages.text_encoder import copy_added_labels, write_lexicon
from cluster.tracking.events import RunTracker
from serving.collection.checksums import compute_checksum
from serving.collection.manifest import compute_checksums, write_manifest
from serving.collection.versions import COLLECTION_DIRECTORY, retire_model
from serving.model import manifest
from serving.model.model import Model
from serving.model.traits import TRAITS_DIRECTORY
from studies.statistics.typicality import TypicalityModel
from trainers.ladder.settings import ARCHITECTURE_SETTINGS

SECONDS_PER_ITEM, BYTES_PER_ITEM = 0.003, 16_000
"""Approximate costs."""
_VECTOR_DIRECTORY, _SEGMENT_DIRECTORY = f"{WORK_FILE_PREFIX}vectors", f"{WORK_FILE_PREFIX}segments"


class IndexStage(Stage):
    name, version = "index", 2
    dependencies, artifact_directories = ("pack",), ("model",)
    setting_names = ("labels.batch_column",)

    def estimate_cost(self, workload: Workload) -> StageCost:
        return StageCost(
            seconds=2 + SECONDS_PER_ITEM * workload.image_count,
            disk_bytes=BYTES_PER_ITEM * workload.image_count,
        )

    def get_cache_inputs(self, fit: FitContext) -> dict[str, object]:
        items, stages = fit.items, {file.stage_name for file in _select_model_files(fit).values()}
        return {
            "the table": (items.files, items.groups, items.columns),
            "the photographs": (list_skipped_files(fit), fit.preprocessed.records_fingerprint),
        } | {f"the {name} stage": fit.stage_outputs[name].cache_key for name in sorted(stages)}

    def has_valid_external_outputs(self, fit: FitContext) -> bool:
        try:
            Model(fit.run_directory / "model", device="cpu")
        except UserError:
            return False
        return True

    def write_outputs(self, fit: FitContext, directory: Path, tracker: RunTracker) -> None:
        vectors, segments = directory / _VECTOR_DIRECTORY, directory / _SEGMENT_DIRECTORY
        write_item_vectors(fit, _get_model_paths(fit), vectors)
        build_segments(fit, _get_model_items(fit), vectors, segments)
        fit.run_on_node(partial(_assemble_model, vectors, segments), tracker)

    def after_run(self, fit: FitContext, directory: Path) -> None:
        if reason := _get_no_labels_reason(fit):
            fit.progress.log_message(f"This model has no templates: {reason}.")


def _assemble_model(vectors: Path, segments: Path, fit: FitContext, tracker: RunTracker) -> None:
    """Assemble the model in a temporary directory, then atomically replace the run's `model`."""
    model_directory = fit.run_directory / "model"
    items, arrays = _get_model_items(fit), open_sharded_arrays(vectors)
    with write_directory_atomically(model_directory) as directory:
        for name, path in _get_model_paths(fit).items():
            _copy_output(path, directory / name)
        if "codes" in arrays:
            _save_typicality(items, arrays, directory / manifest.TYPICALITY_FILE)
        fit_rows = items.get_split_rows(TRAIN, VALIDATION)
        if (directory / manifest.TEXT_GRAPH).exists():
            write_lexicon(arrays["features"], fit_rows, directory)
        digests = fit.preprocessed.read_records(columns=["digest"])["digest"].take(fit_rows)
        write_text(directory / manifest.FITTED_DIGESTS_FILE, "\n".join(digests.to_pylist()))
        write_training_history(fit, arrays.get("codes"), directory)
        model_manifest = _create_manifest(fit, items, compute_checksums(directory))
        # Not checksummed, because `cp *` omits this hidden file and the model works without it.
        (directory / OUTPUT_MARKER).touch()
        _copy_traits(model_directory, directory, model_manifest.checksums, fit.progress)
        publish_segments(segments, items, directory / COLLECTION_DIRECTORY)
        write_manifest(directory, model_manifest)
        copy_added_labels(model_directory, directory, model_manifest, fit.progress)
        retire_model(model_directory, fit.progress)


def _get_model_items(fit: FitContext) -> Items:
    """Return the fit's items, without labels if no templates were trained."""
    items = fit.items
    return (
        items
        if "templates" in fit.stage_outputs
        else replace(items, labels=LabelMatrix.create_empty(len(items)))
    )


def _get_model_paths(fit: FitContext) -> dict[str, Path]:
    """Return the source path of each file of the model, by name."""
    return {
        name: fit.get_stage_directory(file.stage_name) / name
        for name, file in _select_model_files(fit).items()
    }


def _copy_traits(
    old_model: Path, new_model: Path, checksums: dict[str, str], progress: Progress
) -> None:
    """Copy the regions, marks and traits from the old model directory to the new one.

    If segmentation, registration or calibration changed, back them up beside the old one instead.
    """
    restore_directory(old_model / TRAITS_DIRECTORY)
    if not (old_model / TRAITS_DIRECTORY).is_dir():
        return

    prefixes = (manifest.ATLAS_DIRECTORY, manifest.SEGMENTER_DIRECTORY, manifest.CALIBRATION_FILE)
    roots = [old_model / prefix for prefix in prefixes]
    old_paths = (path for root in roots for path in (root, *root.rglob("*")))
    # The old manifest may be damaged, so its checksums are recomputed from the files.
    old_checksums = {
        path.relative_to(old_model).as_posix(): compute_checksum(path)
        for path in old_paths
        if path.is_file()
    }
    new_checksums = {name: checksums[name] for name in checksums if name.startswith(prefixes)}
    destination = new_model / TRAITS_DIRECTORY
    if old_checksums != new_checksums:
        destination = find_unused_path(old_model.with_name(f"{TRAITS_DIRECTORY}-before"))
        progress.log_message(
            "The new model segments or registers photographs differently. Run `eyespot measure` "
            "again, with any --palette, --regions and --marks. The previous traits are saved in "
            f"{destination}."
        )
    shutil.copytree(old_model / TRAITS_DIRECTORY, destination)


def _select_model_files(fit: FitContext) -> dict[str, PublishedFile]:
    """Return the published files that the model uses.

    Fine-tuning the backbone invalidates the text encoder. A model with a ladder needs the backbone
    only for templates or a text encoder.
    """
    unused_names = (
        {manifest.TEXT_GRAPH, manifest.TOKENIZER_FILE}
        if "trained-features" in fit.stage_outputs
        else set()
    )
    if "export" in fit.stage_outputs and not (
        "templates" in fit.stage_outputs or manifest.TEXT_GRAPH in fit.published_files
    ):
        unused_names.add(manifest.BACKBONE_GRAPH)
    return {name: file for name, file in fit.published_files.items() if name not in unused_names}


def _get_no_labels_reason(fit: FitContext) -> str:
    """Return why the model has no templates, as stored in the manifest, or "" if it has them."""
    if "templates" in fit.stage_outputs:
        return ""
    if "categories" in fit.stage_outputs:
        return "it was fitted without labels, and the GAN found only one category"
    return "it was fitted with neither labels to learn from nor a GAN"


def _create_manifest(
    fit: FitContext, items: Items, checksums: dict[str, str]
) -> manifest.ModelManifest:
    config, has_ladder = fit.config, "export" in fit.stage_outputs
    return manifest.ModelManifest(
        checksums=checksums,
        eyespot=VERSION,
        preparation=fit.preprocessed.manifest.preparation,
        graphs={name: file.graph for name, file in _select_model_files(fit).items() if file.graph},
        columns=items.labels.columns,
        no_labels_because=_get_no_labels_reason(fit),
        no_atlas_because=get_no_atlas_reason(fit),
        generator=describe_generator_inputs(fit) if manifest.GENERATOR_GRAPH in checksums else None,
        backbone=strip_local_path(config.backbone.name)
        if manifest.BACKBONE_GRAPH in checksums
        else None,
        design=config.ladder.model_dump(include=set(ARCHITECTURE_SETTINGS)) if has_ladder else None,
        effects=np.load(fit.get_stage_directory("export") / CODE_EFFECTS_FILE).tolist()
        if has_ladder
        else None,
        pretraining=describe_pretraining_result(fit),
    )


def _copy_output(path: Path, destination: Path) -> None:
    """Copy a file or a directory, without ONNX parity probes."""
    if path.is_dir():
        shutil.copytree(path, destination, ignore=shutil.ignore_patterns("*.probe.safetensors"))
    else:
        shutil.copyfile(path, destination)


def _save_typicality(items: Items, arrays: dict[str, np.ndarray], path: Path) -> None:
    """Fit the typicality model to the codes outside the test split, and save it to `path`."""
    rows = items.get_split_rows(TRAIN, VALIDATION)
    codes, errors = arrays["codes"][rows].reshape(len(rows), -1), arrays["misfits"][rows]
    model = TypicalityModel.fit_to_codes(codes, errors, items.split[rows] == VALIDATION)
    write_arrays(path, vars(model))
