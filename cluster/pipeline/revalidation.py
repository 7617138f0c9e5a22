"""Verify cached stage outputs that were computed by an earlier version of the input readers.

Cache keys cover input files, not the code that decodes, calibrates and segments them. Raising stage
versions after a fix to that code would retrain every network. Instead, each affected stage is
checked once against the current readers, and is invalidated only if its result differs.
"""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import batched
from pathlib import Path

import numpy as np

from catalog.annotations.discovery import find_masks
from catalog.calibration.calibrator import Calibrator
from catalog.images.codec import Photo
from catalog.preprocessing.dataset import PreprocessedDataset, map_photos
from catalog.preprocessing.preprocessor import Preprocessor
from catalog.preprocessing.shard_writer import preprocess_dataset
from catalog.runtime.append_log import WORK_FILE_PREFIX
from catalog.runtime.atomic import write_bytes, write_text
from catalog.runtime.parallel import Lazy
from catalog.runtime.progress import NullProgress
from catalog.segmentation.padding import DETECTION_SIDE, locate_photograph
from catalog.segmentation.segmenters import USER_MASKS_DIRECTORY
from cluster.pipeline.context import FitContext
from cluster.pipeline.run_directory import StageOutput, read_stage_state
from cluster.pipeline.stage import Stage
from cluster.pipeline.stages.preprocess import PreprocessStage, create_lazy_registrar
from cluster.tracking.events import RunTracker
from serving.model.manifest import (
    ATLAS_DIRECTORY,
    CALIBRATION_FILE,
    REGION_FILE,
    SEGMENTER_DIRECTORY,
    TOKENIZER_FILE,
)
from serving.model.segmenter import load_segmenter

READER_VERSION = "2"
"""Increment it when a fix changes how some images, masks, standards or texts are read."""
READER_INPUT = {"the input readers": READER_VERSION}
"""Added to the cache key of a stage that fails its check, so that its dependants rerun too."""
READER_VERSION_FILE = ".reader-version"
MAX_PIXEL_ERROR, MAX_CALIBRATION_ERROR = 1.0, 1e-3
"""Tolerances for rounding: an image's mean absolute error in 0..255, and a relative error."""
_COMPARISON_BATCH_SIZE = 64


def revalidate_output(
    stage: Stage, fit: FitContext, output: StageOutput, revised_output: StageOutput
) -> StageOutput:
    """Return `output`, or `revised_output` if the current readers contradict the cached files.

    `revised_output` has the inputs of `output` and READER_INPUT.
    """
    if revised_output.is_started:
        return revised_output
    if stage.name not in _CHECKS or not output.is_started or _is_current(output.directory):
        return output
    if not (output.is_complete and _CHECKS[stage.name](stage, fit, output.directory)):
        return revised_output
    record_reader_version(output.directory)
    return output


def record_reader_version(directory: Path) -> None:
    """Mark the stage `directory` as consistent with READER_VERSION, if its stage has a check."""
    if directory.name in _CHECKS:
        write_text(directory / READER_VERSION_FILE, READER_VERSION)


def _is_current(directory: Path) -> bool:
    path = directory / READER_VERSION_FILE
    return path.exists() and path.read_text("utf-8") == READER_VERSION


@contextmanager
def _create_scratch_directory(parent: Path) -> Iterator[Path]:
    """Yield an empty directory in `parent`. Its name is fixed, so a retry deletes a leftover."""
    directory = parent / f"{WORK_FILE_PREFIX}revalidation"
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    try:
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def _recompute_outputs(stage: Stage, fit: FitContext, directory: Path) -> Iterator[Path]:
    """Run `stage` silently, and yield the temporary directory that holds its outputs."""
    with _create_scratch_directory(directory) as scratch_directory:
        stage.write_outputs(replace(fit, progress=NullProgress()), scratch_directory, RunTracker())
        yield scratch_directory


def _check_calibration(stage: Stage, fit: FitContext, directory: Path) -> bool:
    with _recompute_outputs(stage, fit, directory) as new_directory:
        old, new = (
            _flatten_calibration(Calibrator.load(parent / CALIBRATION_FILE))
            for parent in (directory, new_directory)
        )
    tolerance = MAX_CALIBRATION_ERROR
    return old.keys() == new.keys() and all(
        np.allclose(old[key], new[key], tolerance, tolerance) for key in old
    )


def _flatten_calibration(calibrator: Calibrator) -> dict[tuple[str, str], np.ndarray]:
    """Return each colour matrix and scale that was found, by its kind and photograph digest."""
    corrections, scales = calibrator.corrections.items(), calibrator.scales.items()
    matrices = {("colour", key): np.array(value.matrix) for key, value in corrections if value}
    return matrices | {("scale", key): np.array(value) for key, value in scales if value}


def _read_mask(path: Path) -> np.ndarray:
    return Photo.from_path(path).decode_samples()[..., 0]


def _check_region(stage: Stage, fit: FitContext, directory: Path) -> bool:
    with _recompute_outputs(stage, fit, directory) as new_directory:
        new_mask = _read_mask(new_directory / REGION_FILE)
    return np.array_equal(_read_mask(directory / REGION_FILE), new_mask)


def _check_segmenter(stage: Stage, fit: FitContext, directory: Path) -> bool:
    """Return whether the annotations rasterise to the masks on which the segmenter was trained."""
    if not (mask_path := fit.config.mask_path):
        return True
    images = fit.inputs.images
    annotations, _ = find_masks(mask_path, fit.inputs.dataset.items.files)
    file_by_name = images.index_by_photo_name(annotations)

    def compare_mask(photo: Photo) -> bool:
        path = directory / SEGMENTER_DIRECTORY / USER_MASKS_DIRECTORY / f"{photo.digest}.png"
        annotation = annotations[file_by_name[photo.name]]
        return path.exists() and np.array_equal(_read_mask(path), annotation.rasterise_mask(photo))

    results = map_photos(compare_mask, images, [*annotations], [], fit.progress, "verify masks")
    return all(is_equal for _, is_equal in results)


def _check_atlas(stage: Stage, fit: FitContext, directory: Path) -> bool:
    """Return whether the atlas's inputs are unchanged, as shown by the cached `pack` outputs."""
    if fit.config.initial_model:
        return True
    if not (directory / ATLAS_DIRECTORY).exists():
        # Padding that was segmented as background may have prevented an atlas.
        files = fit.inputs.non_test_files
        results = map_photos(_has_padding, fit.inputs.images, files, [], fit.progress, "verify")
        return not any(has_padding for _, has_padding in results)
    pack_directory = directory.with_name(PreprocessStage.name)
    region_path = directory.with_name("region") / REGION_FILE
    state = read_stage_state(pack_directory)
    if "files" not in state or state["version"] != PreprocessStage.version:
        return False
    atlas_paths = directory / ATLAS_DIRECTORY, region_path if region_path.exists() else None
    if is_valid := _reproduces_pixels(fit, pack_directory, *atlas_paths):
        record_reader_version(pack_directory)
    return is_valid


def _has_padding(photo: Photo) -> bool:
    rgb = photo.decode_rgba(DETECTION_SIDE)[..., :3]
    return rgb[locate_photograph(rgb)].shape != rgb.shape


def _check_pixels(stage: Stage, fit: FitContext, directory: Path) -> bool:
    atlas_paths = map(fit.get_published_path, (ATLAS_DIRECTORY, REGION_FILE))
    return _reproduces_pixels(fit, directory, *atlas_paths)


def _reproduces_pixels(
    fit: FitContext, directory: Path, atlas_directory: Path | None, region_path: Path | None
) -> bool:
    """Return whether preprocessing with the plan in `directory` gives its items and pixels."""
    old = PreprocessedDataset(directory)
    plan = old.manifest.preparation
    segmenter_directory = fit.get_published_path(SEGMENTER_DIRECTORY)
    if bool(plan.atlas) != bool(atlas_directory) or plan.cut != bool(segmenter_directory):
        return False
    preprocessor = Preprocessor(
        plan,
        Lazy(load_segmenter, segmenter_directory) if plan.cut and not plan.atlas else None,
        create_lazy_registrar(fit, atlas_directory, region_path) if plan.atlas else None,
        fit.calibrator,
    )
    fit.progress.log_message("Verifying the images that an earlier Eyespot version preprocessed.")
    with _create_scratch_directory(directory) as scratch_directory:
        mapper = fit.executor.create_mapper(max_batch_size=1)
        preprocess_dataset(fit.inputs.images, preprocessor, scratch_directory, fit.progress, mapper)
        new = PreprocessedDataset(scratch_directory)
        return old.read_records(columns=["digest"]) == new.read_records(columns=["digest"]) and all(
            old.manifest.digests[view] == new.manifest.digests[view]
            or _are_pixels_close(old.open_pixels(view), new.open_pixels(view))
            for view in plan.views
        )


def _are_pixels_close(old: np.ndarray, new: np.ndarray) -> bool:
    """Return whether every image of two (n, h, w, c) uint8 arrays is within MAX_PIXEL_ERROR."""
    batches = map(np.array, batched(range(len(old)), _COMPARISON_BATCH_SIZE, strict=False))
    return all(
        np.abs(old[rows].astype(np.int16) - new[rows]).mean((1, 2, 3)).max() <= MAX_PIXEL_ERROR
        for rows in batches
    )


def _refresh_tokenizer(stage: Stage, fit: FitContext, directory: Path) -> bool:
    """Rewrite the tokenizer, if any, and return True: no feature or network depends on it."""
    path = directory / TOKENIZER_FILE
    if path.exists() and (tower := stage.networks[0].load_network().text_tower):
        write_bytes(path, tower.tokenizer.to_str().encode())
    return True


def _check_model_tokenizer(stage: Stage, fit: FitContext, directory: Path) -> bool:
    path = fit.get_published_path(TOKENIZER_FILE)
    model_path = fit.run_directory / "model" / TOKENIZER_FILE
    return not path or (model_path.exists() and model_path.read_bytes() == path.read_bytes())


_CHECKS: dict[str, Callable[[Stage, FitContext, Path], bool]] = {
    "calibrate": _check_calibration,
    "segment": _check_segmenter,
    "atlas": _check_atlas,
    "region": _check_region,
    "pack": _check_pixels,
    "features": _refresh_tokenizer,
    "index": _check_model_tokenizer,
}
"""By stage name, a function that returns whether the outputs in a directory can be reused."""
