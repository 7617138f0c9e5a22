"""Score segmentation from a few masks, and three baselines, against ground-truth masks.

    python -m benchmarks.quality.segmentation DIRECTORY

DIRECTORY contains images/, masks/ for training and truth/ for scoring. `seconds` covers training
and all photographs. `segment --masks` runs first, so its time includes importing torch.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression

from benchmarks.harness.results import write_results
from catalog.annotations.discovery import find_masks
from catalog.images.codec import Photo, resize_image
from catalog.images.pixels import uint8_to_float
from catalog.runtime.progress import NullProgress
from catalog.sources.directory import find_images
from eyespot.jobs.segmentation import segment_directory
from trainers.segment.settings import SegmentSettings

Photos = dict[str, Photo]
Masks = dict[str, np.ndarray]


def read_masks(directory: Path, photos: Photos) -> Masks:
    """Return the boolean mask of each photograph that has an annotation in `directory`."""
    annotations, _ = find_masks(directory, list(photos))
    return {
        file: annotation.rasterise_mask(photos[file]) > 127
        for file, annotation in annotations.items()
    }


def compute_iou(predicted_mask: np.ndarray, true_mask: np.ndarray) -> float:
    return float((predicted_mask & true_mask).sum() / (predicted_mask | true_mask).sum())


def run_segment_job(image_directory: Path, mask_directory: Path | None, photos: Photos) -> Masks:
    with tempfile.TemporaryDirectory() as output_directory:
        segment_directory(
            image_directory,
            mask_directory,
            Path(output_directory),
            SegmentSettings(),
            NullProgress(),
        )
        return read_masks(Path(output_directory, "masks"), photos)


def segment_by_border_colour(photos: Photos, train_masks: Masks) -> Masks:
    """Threshold the distance from the median border colour, at the best value for `train_masks`."""
    distances = {}
    for file, photo in photos.items():
        rgb = uint8_to_float(photo.decode_rgba()[..., :3])
        border_colour = np.median(np.concatenate([rgb[0], rgb[-1], rgb[:, 0], rgb[:, -1]]), 0)
        distances[file] = np.linalg.norm(rgb - border_colour, axis=-1)
    threshold = max(
        np.linspace(0.02, 0.5, 25),
        key=lambda threshold: sum(
            compute_iou(distances[file] > threshold, train_masks[file]) for file in train_masks
        ),
    )
    return {file: distance > threshold for file, distance in distances.items()}


def segment_by_patch_regression(photos: Photos, train_masks: Masks) -> Masks:
    """Classify last-layer patches by logistic regression, at the segmenter's backbone and size."""
    import torch

    from trainers.backbones.registry import find_backbone
    from trainers.segment.network import PatchFeatures

    settings = SegmentSettings()
    backbone = PatchFeatures(find_backbone(settings.backbone, "segment.backbone"), settings.size)
    size, grid_side = backbone.size, backbone.grid_side
    features = {}
    for file, photo in photos.items():
        image = torch.from_numpy(
            uint8_to_float(resize_image(photo.decode_rgba()[..., :3], size, size))
        )
        patches = backbone(image.permute(2, 0, 1)[None])[0, ..., -backbone.feature_width :]
        features[file] = patches.flatten(0, 1).numpy()
    patch_labels = [
        resize_image(mask[..., None].astype(np.float32), grid_side, grid_side) > 0.5
        for mask in train_masks.values()
    ]
    model = LogisticRegression(alpha=100, max_iter=1000)
    model.fit(np.concatenate([features[file] for file in train_masks]), np.ravel(patch_labels))
    predictions = {}
    for file, photo in photos.items():
        probabilities = model.predict_proba(features[file])[:, 1].reshape(grid_side, grid_side, 1)
        predictions[file] = (
            resize_image(probabilities.astype(np.float32), photo.height, photo.width)[..., 0] > 0.5
        )
    return predictions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    directory = parser.parse_args().directory
    image_directory = directory / "images"
    photos = {
        file: Photo.from_path(image_directory / file) for file in find_images(image_directory)[0]
    }
    train_masks = read_masks(directory / "masks", photos)
    true_masks = read_masks(directory / "truth", photos)
    methods: dict[str, tuple[int, Callable[[], Masks]]] = {
        "segment --masks": (
            len(train_masks),
            lambda: run_segment_job(image_directory, directory / "masks", photos),
        ),
        "segment, plain backdrop": (0, lambda: run_segment_job(image_directory, None, photos)),
        "DINOv2 patches, logistic regression": (
            len(train_masks),
            lambda: segment_by_patch_regression(photos, train_masks),
        ),
        "border colour": (len(train_masks), lambda: segment_by_border_colour(photos, train_masks)),
    }
    rows = []
    for name, (mask_count, method) in methods.items():
        start_time = time.perf_counter()
        predictions = method()
        seconds = time.perf_counter() - start_time
        scores = [
            compute_iou(predictions[file], true_mask) if file in predictions else 0
            for file, true_mask in true_masks.items()
        ]
        rows.append(
            {
                "method": name,
                "masks": mask_count,
                "scored": len(scores),
                "iou_mean": np.mean(scores),
                "iou_tenth_percentile": np.quantile(scores, 0.1),
                "iou_median": np.median(scores),
                "iou_worst": float(min(scores)),
                "seconds": round(seconds),
                "seed": 0,
            }
        )
    write_results("segmentation", rows)


if __name__ == "__main__":
    main()
