"""Convert between an image's stored frame and its displayed frame, after EXIF orientation.

Annotation tools differ in whether they apply the orientation, and few record which they did, so the
frame of an annotation is inferred from where it lies in the photograph.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from scipy import ndimage

from catalog.images.codec import Photo, resample_planes
from catalog.images.pixels import composite_on_white, get_border_pixels, uint8_to_float

CoordinateFrame = Literal["displayed", "stored"]
AMBIGUOUS_FRAME_HINT = (
    "Apply the rotation to the pixels if your annotation tool showed it, as `mogrify -auto-orient` "
    "does. Otherwise remove the tag, as `exiftool -Orientation=` does."
)
ANALYSIS_SIDE = 384
MIN_FOREGROUND_DISTANCE = 0.1
MIN_COVERAGE, MIN_COVERAGE_GAIN = 0.7, 0.25
"""The fraction of an annotation that must lie on foreground, and its lead over the other frame."""
MIN_OUTLINE_CONTRAST_RATIO, MIN_EDGE_T_STATISTIC = 1.6, 4.0
_NOISE_GRADIENT = 0.002
_MIRRORED_AXES = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}
"""By EXIF orientation, the array axes that are reversed after any transposition."""


def is_reoriented(photo: Photo) -> bool:
    """Return whether the displayed frame of `photo` differs from its stored frame."""
    return 2 <= photo.decoder.orientation <= 8


def orient_pixels(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Convert (h, w, ...) `pixels` from the stored frame to the displayed frame."""
    pixels = pixels.swapaxes(0, 1) if 5 <= orientation <= 8 else pixels
    return np.flip(pixels, _MIRRORED_AXES.get(orientation, ()))


def orient_points(points: np.ndarray, photo: Photo) -> np.ndarray:
    """Convert (m, 2) x and y from the stored frame of `photo` to its displayed frame."""
    return _mirror_points(_transpose_points(points, photo), photo)


def unorient_points(points: np.ndarray, photo: Photo) -> np.ndarray:
    """Convert (m, 2) x and y from the displayed frame of `photo` to its stored frame."""
    return _transpose_points(_mirror_points(points, photo), photo)


def _transpose_points(points: np.ndarray, photo: Photo) -> np.ndarray:
    return points[:, ::-1] if 5 <= photo.decoder.orientation <= 8 else points


def _mirror_points(points: np.ndarray, photo: Photo) -> np.ndarray:
    is_mirrored = np.isin([1, 0], _MIRRORED_AXES.get(photo.decoder.orientation, ()))
    return np.where(is_mirrored, (photo.width, photo.height) - points, points)


def _decode_thumbnail(photo: Photo) -> np.ndarray:
    return composite_on_white(uint8_to_float(photo.decode_rgba(ANALYSIS_SIDE)))


def _estimate_foreground(rgb: np.ndarray) -> np.ndarray:
    """Return the (h, w) mask of pixels on or near an object: all, unless the border is plain."""
    distance = np.abs(rgb - np.median(get_border_pixels(rgb), 0)).max(-1)
    border_distance = np.median(get_border_pixels(distance))
    if border_distance > MIN_FOREGROUND_DISTANCE / 2:
        return np.ones(distance.shape, bool)
    foreground = distance > max(MIN_FOREGROUND_DISTANCE, 4 * border_distance)
    return ndimage.binary_fill_holes(ndimage.maximum_filter(foreground, max(rgb.shape) // 50 | 1))


def _compute_gradient(planes: np.ndarray) -> np.ndarray:
    """Return the smoothed (2, h, w, c) y and x derivatives of (h, w, c) `planes`."""
    orders = (1, 0), (0, 1)
    return np.stack([ndimage.gaussian_filter(planes, 1.5, order, axes=(0, 1)) for order in orders])


def _choose_by_coverage(displayed: float, stored: float) -> CoordinateFrame | None:
    """Return the frame with clearly more of the annotation on foreground, or None."""
    if max(displayed, stored) < MIN_COVERAGE or abs(stored - displayed) < MIN_COVERAGE_GAIN:
        return None
    return "stored" if stored > displayed else "displayed"


def infer_mask_frame(photo: Photo, masks: Sequence[np.ndarray]) -> CoordinateFrame | None:
    """Return the frame in which a mask follows the edges or foreground of `photo`, or None.

    `masks` are the (h, w) bool results of reading it in the displayed and in the stored frame, both
    converted to the displayed frame.
    """
    if (masks[0] ^ masks[1]).sum() <= 0.02 * masks[0].sum():
        return "displayed"
    rgb = _decode_thumbnail(photo)
    gradient, foreground = _compute_gradient(rgb), _estimate_foreground(rgb)
    contrasts, coverages = [], []
    for mask in masks:
        weights = resample_planes(mask.astype(np.uint8) * 255, *rgb.shape[:2]) / 255
        normals = _compute_gradient(weights[..., None])
        # The colour gradient across the outline, averaged along it.
        flux = np.linalg.norm((gradient * normals).sum(0), axis=-1).sum()
        contrasts.append(flux / (np.linalg.norm(normals, axis=0).sum() + 1e-9) + _NOISE_GRADIENT)
        coverages.append(weights[foreground].sum() / (weights.sum() + 1e-9))
    frames = {_choose_by_coverage(*coverages)}
    if max(contrasts) > MIN_OUTLINE_CONTRAST_RATIO * min(contrasts):
        frames.add("stored" if contrasts[1] > contrasts[0] else "displayed")
    return _get_unanimous_frame(frames)


def _get_unanimous_frame(frames: set[CoordinateFrame | None]) -> CoordinateFrame | None:
    frames = frames - {None}
    return frames.pop() if len(frames) == 1 else None


def sample_point_evidence(photo: Photo, point_sets: np.ndarray) -> np.ndarray:
    """Return (2, 2, m): whether each point is on foreground, and the log edge strength around it.

    `point_sets` is (2, m, 2): x and y as read in the displayed and in the stored frame, both
    converted to the displayed frame. Missing points are omitted from the result.
    """
    rgb = _decode_thumbnail(photo)
    edges = ndimage.uniform_filter(np.linalg.norm(_compute_gradient(rgb), axis=(0, 3)), 3)
    maps = np.stack([_estimate_foreground(rgb), np.log(edges + _NOISE_GRADIENT)])
    points = point_sets[:, ~np.isnan(point_sets).any((0, 2))] * rgb.shape[1] / photo.width
    x, y = np.moveaxis(points.astype(int).clip(0, np.subtract(rgb.shape[1::-1], 1)), -1, 0)
    return maps[:, y, x]


def infer_point_frame(evidence: Sequence[np.ndarray], uses_edges: bool) -> CoordinateFrame | None:
    """Return the frame of points from several photographs, or None if it is unclear or varies.

    `evidence` has a result of `sample_point_evidence` for each photograph. `uses_edges` states that
    the points are expected on edges, as anatomical landmarks are.
    """
    is_foreground, edges = np.concatenate(evidence, axis=-1)
    frames = {_choose_by_coverage(*is_foreground.mean(1))}
    gains = edges[1] - edges[0]
    if uses_edges and len(gains) > 4:
        standard_error = max(gains.std(ddof=1), 0.5) / len(gains) ** 0.5
        if abs(gains.mean()) > MIN_EDGE_T_STATISTIC * standard_error:
            frames.add("stored" if gains.mean() > 0 else "displayed")
    for coverages in (entry[0].mean(1) for entry in evidence):
        if np.ptp(coverages) >= 2 * MIN_COVERAGE_GAIN:
            frames.add(_choose_by_coverage(*coverages))
    return _get_unanimous_frame(frames)
