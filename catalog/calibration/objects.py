"""Detect separate objects on a plain background, excluding colour charts, rulers and text."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from catalog.calibration.chart import find_chart
from catalog.images.codec import Photo
from catalog.images.pixels import get_border_pixels, uint8_to_float
from catalog.runtime.errors import UnreadableImageError
from catalog.segmentation.background import (
    compute_background_contrast,
    compute_specimen_score,
    threshold_foreground,
)
from catalog.segmentation.mask_geometry import (
    EIGHT_CONNECTED,
    Window,
    compute_bounding_window,
    fill_holes,
    scale_window,
)
from catalog.segmentation.padding import find_content_window
from catalog.segmentation.segmenters import has_transparency

DETECTION_SIDE, CROP_MARGIN, MAX_OBJECT_COUNT = 768, 0.1, 100
MIN_RELATIVE_SIZE, MIN_RELATIVE_CONTRAST = 0.2, 0.4
"""Fractions of the best-scoring object's. Debris, text and stains fall below them."""


class ObjectRegion(NamedTuple):
    """The location and shape of one detected object."""

    window: Window
    """Row and column slices, in the photograph's pixels."""
    mask: np.ndarray
    """A boolean mask that covers `window`, at the detection resolution."""


def find_objects(
    photo: Photo, patch_positions: Sequence[tuple[float, float]] = ()
) -> list[ObjectRegion]:
    """Return the objects of `photo` in reading order.

    Regions under `patch_positions`, a colour standard's x and y, are excluded; by default, those
    under a detected chart. Raise UnreadableImageError for no objects or over MAX_OBJECT_COUNT.
    """
    rgba = photo.decode_rgba(DETECTION_SIDE)
    has_alpha = has_transparency(rgba)
    rgb = uint8_to_float(rgba[..., :3])
    contrast = rgba[..., 3] / 127 if has_alpha else compute_background_contrast(rgb)[0]
    foreground = contrast > 1 if has_alpha else fill_holes(threshold_foreground(contrast))
    # Morphological opening separates objects that only a thread or a shadow connects.
    labels, _ = ndimage.label(
        ndimage.binary_opening(foreground, EIGHT_CONNECTED, 2), EIGHT_CONNECTED
    )
    areas = np.bincount(labels.ravel())
    areas[0] = 0
    patch_centres = (
        np.multiply(patch_positions, rgba.shape[1] / photo.width)
        if patch_positions
        else find_chart(rgba[..., :3])
    )
    if patch_centres is not None:
        areas[labels[tuple(patch_centres.astype(int).T[::-1])]] = 0
    boxes = ndimage.find_objects(labels)
    ids = [i for i in np.argsort(-areas)[: 2 * MAX_OBJECT_COUNT] if areas[i] > 3e-4 * labels.size]
    border_labels = get_border_pixels(labels if has_alpha else labels[find_content_window(rgb)])
    # A ruler or a tray touches the image border along much of its outline.
    ids = [i for i in ids if (border_labels == i).sum() < areas[i] ** 0.5] or ids
    scores = {i: compute_specimen_score(np.pad(labels[boxes[i - 1]] == i, 1)) for i in ids}
    if not scores:
        raise UnreadableImageError(photo.name, "nothing stands out from its background")
    contrasts = dict(zip(ids, ndimage.median(contrast, labels, ids), strict=True))
    best_id = max(ids, key=lambda i: scores[i] * contrasts[i])
    object_boxes = {
        i: boxes[i - 1]
        for i in ids
        if scores[i] >= MIN_RELATIVE_SIZE * scores[best_id]
        and contrasts[i] >= MIN_RELATIVE_CONTRAST * contrasts[best_id]
    }
    if len(object_boxes) > MAX_OBJECT_COUNT:
        raise UnreadableImageError(photo.name, f"it has more than {MAX_OBJECT_COUNT} objects")
    # Assign the pixels that the opening removed to the nearest component.
    nearest_labels = labels[tuple(ndimage.distance_transform_edt(labels == 0, None, False, True))]
    labels = ndimage.binary_dilation(labels > 0, EIGHT_CONNECTED, 6, foreground) * nearest_labels
    return [_build_region(labels == i, photo) for i in _sort_in_reading_order(object_boxes)]


def _sort_in_reading_order(boxes: dict[int, Window]) -> list[int]:
    """Return the keys of `boxes` by row, and from left to right within a row.

    A row is the remaining boxes whose centres are above the topmost bottom edge.
    """
    order: list[int] = []
    while remaining := [key for key in boxes if key not in order]:
        bottom = min(boxes[key][0].stop for key in remaining)
        row = [key for key in remaining if boxes[key][0].start + boxes[key][0].stop < 2 * bottom]
        order += sorted(row, key=lambda key: boxes[key][1].start)
    return order


def _build_region(mask: np.ndarray, photo: Photo) -> ObjectRegion:
    """Crop `mask` to its bounding box with a margin, and scale the box to the pixels of `photo`."""
    window = compute_bounding_window(mask, CROP_MARGIN)
    return ObjectRegion(scale_window(window, mask.shape, (photo.height, photo.width)), mask[window])
