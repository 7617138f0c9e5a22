"""Segment a specimen from a plain background, without training masks or a network."""

import numpy as np
import scipy
from scipy import ndimage

from catalog.images.codec import Photo, resize_image, shrink_image
from catalog.images.pixels import uint8_to_float
from catalog.runtime.errors import UnreadableImageError
from catalog.segmentation.mask_geometry import (
    EIGHT_CONNECTED,
    fill_holes,
    refine_mask_edges,
    select_largest_component,
    select_seeded_components,
)
from catalog.segmentation.padding import find_content_window, locate_photograph
from catalog.segmentation.segmenters import MaskLookupSegmenter, Segmentation

WORKING_SIDE, COARSE_SIDE = 384, 192
MIN_COLOUR_DISTANCE = 0.07
"""The minimum RGB distance of foreground from the background, even a noise-free one."""


def segment_plain_background(photo: Photo, rgba: np.ndarray) -> Segmentation:
    """Segment `rgba`, the decoded `photo`. Raise UnreadableImageError if it has no foreground."""
    # Cropping first keeps padding from changing the working resolution and the image centre.
    window = locate_photograph(rgba[..., :3])
    rgb = rgba[window][..., :3]
    thumbnail = uint8_to_float(shrink_image(rgb, WORKING_SIDE))
    contrast, uniformity = compute_background_contrast(thumbnail)
    specimen, dominance = _choose_specimen(contrast)
    alpha = np.zeros(rgba.shape[:2], np.uint8)
    if specimen.any():
        alpha[window] = refine_mask_edges(specimen, rgb)
    if alpha.max() < 128:
        raise UnreadableImageError(
            photo.name, "no specimen differs from the background; draw a few masks and pass --masks"
        )
    loose_mask = select_largest_component(specimen | (contrast > 0.7), specimen)
    strict_mask = specimen & fill_holes(contrast > 1.4)
    return Segmentation(alpha, float(uniformity * dominance * strict_mask.sum() / loose_mask.sum()))


DEFAULT_SEGMENTER = MaskLookupSegmenter({}, segment_plain_background)
"""Uses the image's alpha channel if it has one, and otherwise assumes a plain background."""


def estimate_coarse_mask(rgb: np.ndarray) -> np.ndarray:
    """Return a coarse (h, w) uint8 mask of opaque `rgb`, all 0 if no specimen is detected."""
    thumbnail = uint8_to_float(shrink_image(rgb, COARSE_SIDE)[..., :3])
    specimen, _ = _choose_specimen(compute_background_contrast(thumbnail)[0])
    if specimen.shape == rgb.shape[:2] and specimen.any():
        return refine_mask_edges(specimen, rgb[..., :3])
    return resize_image(255 * specimen[..., None].astype(np.uint8), *rgb.shape[:2])[..., 0]


def compute_background_contrast(rgb: np.ndarray) -> tuple[np.ndarray, float]:
    """Return each pixel's (h, w) contrast with the background, and its uniformity in 0..1.

    `rgb` is (h, w, 3) in 0..1. A contrast above 1 indicates foreground. Padding around the
    photograph has a contrast of 0.
    """
    window = find_content_window(rgb)
    contrast = np.zeros(rgb.shape[:2])
    contrast[window], uniformity = _compute_surface_contrast(rgb[window])
    return contrast, uniformity


def _compute_surface_contrast(rgb: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the contrast and uniformity of `rgb`, which has no padding.

    The background is a polynomial colour surface, fitted to a region grown from the most common
    border colour.
    """
    height, width = rgb.shape[:2]
    y, x = np.meshgrid(
        np.linspace(-1, 1, height), np.linspace(-1, 1, width), indexing="ij", sparse=True
    )
    terms = np.stack([x**i * y**j for i in range(5) for j in range(5 - i)], -1)
    # Penalise higher powers, or the surface would fit the specimen that occludes it.
    ridge = np.diag([(0, 1e-5, 1e-5, 1e-4, 1e-4)[i + j] for i in range(5) for j in range(5 - i)])
    border = np.maximum(np.abs(x), np.abs(y)) > 0.9
    step = max(1, max(height, width) // 96)
    colours, basis, on_border = rgb[::step, ::step], terms[::step, ::step], border[::step, ::step]

    samples = colours[on_border][:: max(1, on_border.sum() // 300)]
    is_similar = _norm_rgb(samples[:, None] - samples) < MIN_COLOUR_DISTANCE
    distance = _norm_rgb(colours - samples[is_similar.sum(1).argmax()])
    inliers = on_border & (distance < MIN_COLOUR_DISTANCE)
    # Illumination may fall off strongly, but it does so without an edge.
    blurred = ndimage.uniform_filter(rgb, step, axes=(0, 1))[::step, ::step]
    gradient = ndimage.morphological_gradient(blurred, (3, 3, 1))
    smooth = _norm_rgb(gradient) < 0.7 * MIN_COLOUR_DISTANCE
    inliers |= select_seeded_components(smooth, inliers)
    for _ in range(10):
        design = basis[inliers]
        surface = np.linalg.solve(
            design.T @ design + len(design) * ridge, design.T @ colours[inliers]
        )
        distance = _norm_rgb(colours - basis @ surface)
        threshold = max(MIN_COLOUR_DISTANCE, 4 * float(np.median(distance[inliers])))
        inliers, previous = select_seeded_components(distance < 0.7 * threshold, on_border), inliers
        if np.array_equal(inliers, previous):
            break

    background = np.clip(terms @ surface, 1e-3, 1)
    # A shadow is a slightly dimmed background colour, so dimming of up to 25% counts a quarter.
    dimming = 1 - (_dot_rgb(rgb, background) / _dot_rgb(background, background))[..., None]
    shaded = background * (1 - 0.75 * np.clip(dimming, 0, 0.25))
    contrast = _norm_rgb(rgb - shaded) / threshold
    return contrast, float(inliers[on_border].mean() * MIN_COLOUR_DISTANCE / threshold)


def _dot_rgb(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the dot product over three channels, which is faster than NumPy's sum over an axis."""
    products = first * second
    return products[..., 0] + products[..., 1] + products[..., 2]


def _norm_rgb(colours: np.ndarray) -> np.ndarray:
    return np.sqrt(_dot_rgb(colours, colours))


def threshold_foreground(contrast: np.ndarray) -> np.ndarray:
    """Return the foreground mask. Blurred pixels at a strong edge join the more similar side."""
    return contrast > np.clip(0.4 * ndimage.maximum_filter(contrast, 3), 1, 5)


def _choose_specimen(contrast: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the mask, maybe empty, of the best-scoring object, and its fraction of all scores."""
    foreground = threshold_foreground(contrast)
    filled = fill_holes(foreground)
    # Morphological opening separates objects joined only by a pin, a thread or an antenna.
    cores, _ = ndimage.label(ndimage.binary_opening(filled, EIGHT_CONNECTED), EIGHT_CONNECTED)
    areas = np.bincount(cores.ravel())
    areas[0] = 0
    candidates = [core for core in np.argsort(-areas)[:12] if areas[core] > 3e-4 * cores.size]
    if not candidates:
        return np.zeros_like(foreground), 0.0
    scores = np.array(
        [
            compute_specimen_score(cores == core) * _score_centring(cores == core)
            for core in candidates
        ]
    )
    best_label = candidates[scores.argmax()]

    # Assign thin parts and fragments to the nearest large object.
    objects = np.where(areas[cores] > 0.05 * areas[best_label], cores, 0)
    nearest = ndimage.distance_transform_edt(
        objects == 0, return_distances=False, return_indices=True
    )
    specimen = select_largest_component(
        filled & (objects[tuple(nearest)] == best_label), cores == best_label
    )
    # A pale spot is enclosed by the body. A background gap is enclosed by a leg or an antenna.
    body = fill_holes(ndimage.binary_opening(foreground, EIGHT_CONNECTED))
    holes, _ = ndimage.label(specimen & ~foreground & ~body)
    gaps = [
        hole
        for hole in np.flatnonzero(np.bincount(holes.ravel()) > 0.005 * areas[best_label])
        if hole and np.median(contrast[holes == hole]) < 0.4
    ]
    trimmed = specimen & ~np.isin(holes, gaps)
    # A pale specimen with a thin dark outline would be one large gap, so keep it intact.
    specimen = trimmed if trimmed.sum() > 0.6 * specimen.sum() else specimen
    return specimen, float(scores.max() / scores.sum())


def compute_specimen_score(component: np.ndarray) -> float:
    """Score a mask by area, penalising rectangles such as rulers, tags and colour charts."""
    border = np.argwhere(component & ~ndimage.binary_erosion(component))
    hull = scipy.spatial.ConvexHull(border)
    corners, normals = border[hull.vertices], hull.equations[:, :2]
    tangents = normals[:, ::-1] * (1, -1)
    # The smallest rectangle around a polygon has a side along one of its edges.
    box_area = (np.ptp(corners @ normals.T, axis=0) * np.ptp(corners @ tangents.T, axis=0)).min()
    shape_weight = np.interp(hull.volume / box_area, (0.88, 0.94), (1, 0.005))
    # An L-shaped scale bar or a frame is not a rectangle, but its hull is mostly background.
    solidity_weight = np.interp(component.sum() / hull.volume, (0.3, 0.55), (0.2, 1))
    return float(component.sum() * shape_weight * solidity_weight)


def _score_centring(component: np.ndarray) -> float:
    """Return a weight in 0..1 that decreases with the centroid's distance from the image centre."""
    off_centre = np.linalg.norm(np.argwhere(component).mean(0) / component.shape - 0.5)
    return float(np.exp(-((off_centre / 0.35) ** 2)))
