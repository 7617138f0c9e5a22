"""Assemble an atlas from a registered sample: its box, mean image, shape modes and metadata."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from catalog.images.pixels import float_to_uint8, uint8_to_float
from catalog.registration.atlas import Atlas, AtlasMetadata
from catalog.registration.planes import Box
from catalog.registration.rectify import rectify_image
from catalog.registration.register import build_registration, compute_body_colour
from catalog.registration.settings import AtlasSettings, WarpFreedom
from catalog.registration.shape_model import (
    compute_shape_residual,
    compute_shape_weights,
    fit_shape_modes,
)
from catalog.registration.solver import localiser
from catalog.registration.solver.localiser import AtlasMatcher, Detection
from catalog.segmentation.mask_geometry import compute_bounding_window

MAX_MEAN_IMAGE_SIDE = 320
"""The maximum length of the mean image's longer side, in pixels."""


def compute_failure_threshold(scores: np.ndarray) -> float:
    """Return the median score minus 9 median absolute deviations, within 50–70% of the median."""
    median = np.median(scores)
    return float(
        np.clip(median - 9 * np.median(np.abs(scores - median)), 0.5 * median, 0.7 * median)
    )


def assemble_atlas(
    matcher: AtlasMatcher,
    detections: Sequence[Detection],
    images: Sequence[np.ndarray],
    settings: AtlasSettings,
    freedom: WarpFreedom,
    shared_markings: float,
    downscale_factor: float,
) -> Atlas:
    """Build the atlas from the `detections` that reach the failure threshold.

    `images` holds each detection's (h, w, 4) uint8 image. `downscale_factor` is the number of
    pixels of a typical original photograph along one pixel of those images.
    """
    scores = np.array([localiser.score_detection(matcher, item) for item in detections])
    min_score = compute_failure_threshold(scores)
    rows = np.flatnonzero(scores >= min_score).tolist()
    inliers = [detections[row] for row in rows]
    box = _compute_box(matcher)
    scale = np.median([abs(np.linalg.det(item.photo_warp.affine)) for item in inliers]) ** 0.5
    colours = np.stack([compute_body_colour(item) for item in inliers])
    sides = np.sort([box[2] - box[0], box[3] - box[1]])
    # Cap the scale at the image size: the box's margin adds no pixels outside the photograph.
    scale = min(scale, *np.median([np.sort(image.shape[:2]) for image in images], 0) / sides)
    metadata = AtlasMetadata(
        box=box,
        resolution=float(downscale_factor * scale * sides[1]),
        freedom=freedom,
        remove_light=settings.remove_light is True,
        colour=tuple(np.exp(np.log(colours).mean(0))),
        least_score=min_score,
        shared_markings=shared_markings,
    )
    residuals = np.stack([compute_shape_residual(matcher, item.warp) for item in inliers])
    modes = fit_shape_modes(residuals, compute_shape_weights(matcher), settings.shapes)
    atlas = Atlas(matcher, metadata, np.zeros((0, 0, 4), np.uint8), modes)

    long_side = min(scale * sides[1], MAX_MEAN_IMAGE_SIDE)
    height, width = (
        max(2, round(long_side * min(1, ratio)))
        for ratio in (1 / atlas.aspect_ratio, atlas.aspect_ratio)
    )
    total = np.zeros((height, width, 4), np.float32)
    for row in rows[:48]:
        registration = build_registration(atlas, images[row], detections[row], scores[row])
        rectified = uint8_to_float(rectify_image(atlas, registration, images[row], height, width))
        total += np.dstack([rectified[..., :3] * rectified[..., 3:], rectified[..., 3]])
    mean = np.dstack([total[..., :3] / (total[..., 3:] + 1e-6), total[..., 3] / len(rows[:48])])
    return replace(atlas, mean_image=float_to_uint8(mean))


def _compute_box(matcher: AtlasMatcher) -> Box:
    """Return the canvas box around all that over 6% of specimens cover, which includes tails."""
    mask = matcher.mean_mask > 0.06 * matcher.mean_mask.max()
    rows, columns = compute_bounding_window(mask | mask[:, ::-1] if matcher.symmetric else mask)
    pitch = matcher.extent[0] / matcher.view_shape[1]
    x, y = 0.015 * (columns.stop - columns.start), 0.015 * (rows.stop - rows.start)
    return (
        pitch * (columns.start - x),
        pitch * (rows.start - y),
        pitch * (columns.stop + x),
        pitch * (rows.stop + y),
    )
