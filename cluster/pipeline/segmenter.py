"""Train a segmenter from a few user masks and write its directory."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from catalog.annotations.discovery import find_masks
from catalog.images.codec import encode_image, resize_image, shrink_image
from catalog.runtime.atomic import write_bytes, write_directory_atomically, write_text
from catalog.runtime.errors import UnreadableImageError, UserError
from catalog.runtime.progress import Progress
from catalog.runtime.resources import map_threaded
from catalog.segmentation.mask_geometry import compute_bounding_window
from catalog.segmentation.padding import locate_photograph
from catalog.segmentation.segmenters import (
    SEGMENTER_CONFIG_FILE,
    SEGMENTER_GRAPH_FILE,
    USER_MASKS_DIRECTORY,
    SegmenterConfig,
    has_transparency,
)
from catalog.sources.source import ImageSource, ensure_source
from trainers.segment.settings import SegmentSettings

_MAX_MASKS, _MAX_UNMASKED = 64, 120


def build_segmenter(
    images: Path | ImageSource,
    files: Sequence[str],
    mask_path: Path | None,
    settings: SegmentSettings,
    output_directory: Path,
    seed: int,
    progress: Progress,
    test_files: Collection[str] = (),
) -> None:
    """Write the directory that `load_segmenter` reads.

    Without `mask_path` nothing is trained, and the segmenter removes a plain background. The masks
    of `test_files` are stored for their own photographs, and are not trained on.
    """
    with write_directory_atomically(output_directory) as directory:
        config = SegmenterConfig()
        if mask_path:
            config = _train_from_masks(
                ensure_source(images),
                files,
                test_files,
                mask_path,
                settings,
                directory,
                seed,
                progress,
            )
        write_text(directory / SEGMENTER_CONFIG_FILE, config.model_dump_json(indent=2))


def _train_from_masks(
    source: ImageSource,
    files: Sequence[str],
    test_files: Collection[str],
    mask_path: Path,
    settings: SegmentSettings,
    directory: Path,
    seed: int,
    progress: Progress,
) -> SegmenterConfig:
    """Train on the masks of `files`, and write the ONNX graph and the masks to `directory`."""
    annotations, warnings = find_masks(mask_path, files)
    candidates = [file for file in annotations if file not in test_files]
    if not (training_files := set(_sample_evenly(candidates, _MAX_MASKS))):
        raise UserError(
            f"Every mask in {mask_path} belongs to a test image, which is never trained on. Add "
            "masks for training images."
        )
    if len(training_files) < len(annotations):
        warnings.append(
            f"The segmenter trains on {len(training_files)} of the {len(annotations):,} masks: up "
            f"to {_MAX_MASKS}, and none from the test split."
        )
    examples, digests = [], set()
    for file, annotation in annotations.items():
        try:
            photo = source.load_photo(file)
            rgb = photo.decode_rgba(None if file in training_files else 64)[..., :3]
        except UnreadableImageError as error:
            warnings.append(f"Cannot use {file}, which has a mask: {error.reason}.")
            continue
        mask = annotation.rasterise_mask(photo)
        warnings += annotation.get_warnings()
        write_bytes(directory / USER_MASKS_DIRECTORY / f"{photo.digest}.png", encode_image(mask))
        digests.add(photo.digest)
        if file in training_files:
            examples.append(_create_example(rgb, mask, settings.size))
    for warning in warnings:
        progress.log_message(warning)
    if not examples:
        raise UserError(f"No photograph with a mask in {mask_path} is readable. Mask others.")

    def load_opaque_image(file: str) -> np.ndarray | None:
        try:
            rgba = source.load_photo(file).decode_rgba(settings.size * 3 // 2)
        except UnreadableImageError:
            return None  # The preprocessing stage reports unreadable files.
        rgb = rgba[..., :3]
        return None if has_transparency(rgba) else rgb[locate_photograph(rgb)]

    unmasked_files = [file for file in files if file not in annotations]
    images = map_threaded(load_opaque_image, _sample_evenly(unmasked_files, _MAX_UNMASKED))
    unmasked_images = [rgb for rgb in images if rgb is not None]

    # Imported lazily, so that plain-background segmentation never loads torch.
    from cluster.pipeline.parity import check_onnx_parity
    from trainers.segment.train import export_segmenter, train_segmenter

    segmenter = train_segmenter(examples, unmasked_images, settings, seed, progress)
    progress.update("Exporting the segmenter", 0, 1)
    export_segmenter(segmenter, examples[0], directory / SEGMENTER_GRAPH_FILE)
    check_onnx_parity(directory / SEGMENTER_GRAPH_FILE)
    progress.update("Exporting the segmenter", 1, 1)
    return SegmenterConfig(size=segmenter.size, drawn=tuple(sorted(digests)))


def _sample_evenly[Item](items: list[Item], max_count: int) -> list[Item]:
    count = min(max_count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def _create_example(rgb: np.ndarray, alpha: np.ndarray, size: int) -> np.ndarray:
    """Return the image and its mask as (h, w, 4), downscaled to what a specimen crop needs.

    Padding is cropped, as in inference, unless the mask extends into it.
    """
    window = locate_photograph(rgb)
    if np.count_nonzero(alpha[window]) > 0.99 * np.count_nonzero(alpha):
        rgb, alpha = rgb[window], alpha[window]
    specimen_fraction = max(alpha[compute_bounding_window(alpha > 127)].shape) / max(alpha.shape)
    rgb = shrink_image(rgb, round(min(1.5 / specimen_fraction, 6) * size))
    return np.dstack([rgb, resize_image(alpha[..., None], *rgb.shape[:2])])
