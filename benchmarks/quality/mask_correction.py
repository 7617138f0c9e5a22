"""Measure how masks improve as a user corrects the least confident ones with strokes.

    python -m benchmarks.quality.mask_correction DIRECTORY

DIRECTORY contains images/, and ground-truth masks in masks/ and truth/. The user is simulated: each
of up to four strokes follows the thickest part of the largest error. Corrected photographs are
excluded from the `others` scores. The baseline is segmentation by background colour. `seconds`
covers training and segmenting all photographs again.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from scipy import ndimage

from benchmarks.harness.results import write_results
from benchmarks.quality.segmentation import compute_iou, read_masks
from catalog.images.codec import Photo, resample_planes
from catalog.segmentation.interactive import (
    EditablePhoto,
    PatchClassifier,
    PatchExample,
    Stroke,
    correct_mask,
)
from catalog.segmentation.mask_geometry import select_largest_component
from catalog.sources.directory import find_images
from trainers.segment.patch_features import SegmenterPatchEncoder
from trainers.segment.settings import SegmentSettings

MAX_STROKES, CORRECTION_COUNTS, MAX_STROKE_WIDTH = 4, (1, 2, 4, 8), 0.02


def simulate_stroke(mask: np.ndarray, true_mask: np.ndarray) -> Stroke:
    """Return a stroke along the thickest region where `mask` differs from `true_mask`."""
    error_regions = [
        select_largest_component(errors, errors)
        for errors in (true_mask & ~mask, mask & ~true_mask)
        if errors.any()
    ]
    depth = max(map(ndimage.distance_transform_edt, error_regions), key=np.max)
    start, path = np.array(np.unravel_index(depth.argmax(), depth.shape)), []
    core_points = np.argwhere(depth >= 0.7 * depth.max())
    end = core_points[np.linalg.norm(core_points - start, axis=1).argmax()]
    for point in np.linspace(start, end, 20).round().astype(int):
        if depth[tuple(point)] < 0.5 * depth.max():
            break
        path.append(tuple((point[::-1] + 0.5) / depth.shape[::-1]))
    return Stroke(
        bool(true_mask[tuple(start)]), path, min(MAX_STROKE_WIDTH, depth.max() / max(depth.shape))
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    directory = parser.parse_args().directory
    photos = {
        file: Photo.from_path(directory / "images" / file)
        for file in find_images(directory / "images")[0]
    }
    editables = {file: EditablePhoto.from_photo(photo) for file, photo in photos.items()}
    true_masks = {
        file: resample_planes(np.float32(mask), *editables[file].rgb.shape[:2]) > 0.5
        for part in ("masks", "truth")
        for file, mask in read_masks(directory / part, photos).items()
    }
    patch_encoder = SegmenterPatchEncoder(SegmentSettings())
    patches = {
        file: editable.compute_patch_features(patch_encoder) for file, editable in editables.items()
    }
    segmentations = {file: editable.initial_segmentation for file, editable in editables.items()}
    examples: list[PatchExample] = []
    corrections, rows = [], []
    for count in range(1, max(CORRECTION_COUNTS) + 1):
        file = min(segmentations, key=lambda file: segmentations[file].confidence)
        mask = initial_mask = segmentations.pop(file).alpha > 127
        strokes: list[Stroke] = []
        while len(strokes) < MAX_STROKES and compute_iou(mask, true_masks[file]) < 0.95:
            strokes.append(simulate_stroke(mask, true_masks[file]))
            mask = correct_mask(editables[file].rgb, patches[file], initial_mask, strokes, examples)
        corrections.append(
            (
                compute_iou(initial_mask, true_masks[file]),
                compute_iou(mask, true_masks[file]),
                len(strokes),
            )
        )
        examples.append((patches[file], mask))
        start_time = time.process_time()
        classifier = PatchClassifier.fit_examples(examples)
        segmentations = {
            file: classifier.segment_image(editables[file].rgb, patches[file])
            for file in segmentations
        }
        seconds = time.process_time() - start_time
        if count in CORRECTION_COUNTS:
            scores = [
                compute_iou(segmentation.alpha > 127, true_masks[file])
                for file, segmentation in segmentations.items()
            ]
            baseline_scores = [
                compute_iou(editables[file].initial_segmentation.alpha > 127, true_masks[file])
                for file in segmentations
            ]
            iou_before, iou_after, stroke_count = np.mean(corrections, 0)
            rows.append(
                {
                    "mended": count,
                    "strokes_each": stroke_count,
                    "mended_iou_before": iou_before,
                    "mended_iou_after": iou_after,
                    "others": len(segmentations),
                    "others_iou": np.mean(scores),
                    "others_tenth_percentile": np.quantile(scores, 0.1),
                    "backdrop_iou": np.mean(baseline_scores),
                    "backdrop_tenth_percentile": np.quantile(baseline_scores, 0.1),
                    "seconds": seconds,
                }
            )
    write_results("mending", rows)


if __name__ == "__main__":
    main()
