"""Test whether a collection has a common body plan, and measure how many markings it shares."""

from collections.abc import Sequence

import numpy as np

from catalog.registration.planes import blur_and_resize
from catalog.registration.solver.features import FeatureSpec
from catalog.registration.solver.localiser import (
    AtlasMatcher,
    Detection,
    compute_coarse_view_shape,
    fit_level,
)
from trainers.atlas.congealing import warp_to_canvas
from trainers.atlas.schedule import compute_grid_shape

MIN_PHOTO_COUNT = 4
# These thresholds separate the values measured on collections of one kind of animal from those
# measured on scenes and on mixed collections.
MIN_OUTLINE_IOU, MIN_MINORITY_FRACTION = 0.78, 0.22
MIN_MEDIAN_SCORE = {"anatomy": 0.55, "outline": 0.72}
BIMODALITY_THRESHOLDS = {"anatomy": (0.045, 0.9), "outline": (0.024, 0.75)}
SHARED_MARKINGS_THRESHOLD = 0.25


def check_sample_size(outlined_count: int, total_count: int) -> str | None:
    """Return why there are too few segmented photographs for an atlas, or None."""
    if total_count < MIN_PHOTO_COUNT:
        return f"at least {MIN_PHOTO_COUNT} photographs are required, got {total_count}"
    if outlined_count < max(MIN_PHOTO_COUNT, total_count / 2):
        return f"only {outlined_count} of {total_count} photographs could be segmented"
    return None


def check_outline_agreement(detections: Sequence[Detection], matcher: AtlasMatcher) -> str | None:
    """Return why the outlines differ too much, or None. This rejects scenes without a network."""
    fitted = [fit_level(matcher.outline_level, item) for item in detections]
    shape = compute_coarse_view_shape(matcher.view_shape)
    outlines = warp_to_canvas(fitted, lambda item: item.feature_maps.outline[None], shape)[:, 0]
    consensus = outlines.mean(0) > 0.5
    intersection, union = (op(outlines, consensus).sum((1, 2)) for op in (np.minimum, np.maximum))
    if np.median(intersection / (union + 1e-9)) < MIN_OUTLINE_IOU:
        return "the objects in these photographs have no outline in common"
    return None


def check_anatomy_agreement(
    detections: Sequence[Detection], matcher: AtlasMatcher, scores: np.ndarray
) -> str | None:
    """Return why affine-fitted `detections`, with `scores`, have no single body plan, or None."""
    specs = {term.feature_spec.kind: term.feature_spec for term in matcher.levels[-1].terms}
    spec = specs.get("anatomy", specs["outline"])
    if np.median(scores) < MIN_MEDIAN_SCORE[spec.kind]:
        return "the objects in these photographs have no parts in common"
    planes = warp_to_canvas(
        detections, lambda item: item.feature_maps.compute_planes(spec), spec.shape
    )
    if spec.kind == "anatomy":
        body = blur_and_resize(matcher.mean_mask, 0, spec.shape)
        planes = (planes - (planes * body).sum((2, 3), keepdims=True) / body.sum()) * np.sqrt(body)
    energy, separation, minority = _measure_bimodality(planes.reshape(len(planes), -1))
    max_energy, max_separation = BIMODALITY_THRESHOLDS[spec.kind]
    if energy > max_energy and separation > max_separation and minority >= MIN_MINORITY_FRACTION:
        return "these photographs show two or more kinds of body; fit each kind separately"
    return None


def _measure_bimodality(rows: np.ndarray) -> tuple[float, float, float]:
    """Split (n, d) `rows` along their first principal component, by Otsu's method.

    Returns that component's fraction of the total energy, the fraction of its variance that the
    split explains, and the smaller group's fraction of the rows.
    """
    scores, sigma, _ = np.linalg.svd(rows - rows.mean(0), full_matrices=False)
    count, ranks = len(rows), np.arange(1, len(rows))
    explained = np.cumsum(np.sort(scores[:, 0]))[:-1] ** 2 * count / (ranks * (count - ranks))
    fraction = ranks[explained.argmax()] / count
    return (
        sigma[0] ** 2 / (np.square(rows).sum() + 1e-9),
        explained.max(),
        min(fraction, 1 - fraction),
    )


def measure_shared_markings(detections: Sequence[Detection], matcher: AtlasMatcher) -> float:
    """Return the fraction of the markings' energy that the leave-one-out mean explains."""
    spec = FeatureSpec(kind="markings", shape=compute_grid_shape(56, matcher.extent, 4), weight=1)
    planes = warp_to_canvas(
        detections, lambda item: item.feature_maps.compute_planes(spec), spec.shape
    )
    body = blur_and_resize(matcher.mean_mask, 0, spec.shape)
    interior = blur_and_resize(body, 1.5) > 0.9 * matcher.mean_mask.max()
    errors = (planes - planes.mean(0)) * len(planes) / (len(planes) - 1)
    return float(1 - ((errors**2 * interior).sum() + 1e-9) / ((planes**2 * interior).sum() + 1e-9))
