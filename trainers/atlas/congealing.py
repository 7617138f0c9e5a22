"""Congealing (Learned-Miller 2006): iteratively register every specimen to the sample's mean."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np

from catalog.registration.planes import blur_and_resize, transform_points
from catalog.registration.solver.features import FeatureSpec
from catalog.registration.solver.gauss_newton import (
    CostTerm,
    LandmarkConstraints,
    PyramidLevel,
    fit_warp,
    warp_planes,
)
from catalog.registration.solver.localiser import Detection
from catalog.registration.warp import Warp, make_similarity_matrix, remove_folds
from catalog.runtime.resources import get_thread_count, map_threaded
from trainers.atlas.schedule import LevelSpec

LANDMARK_WEIGHT = 300.0
SPECIMENS_PER_MODE = 16
MAX_THREAD_COUNT = 4
"""The arrays are so small that more threads would mostly wait for the GIL."""


def map_specimens[Result](
    function: Callable[..., Result], *argument_lists: Sequence[Any]
) -> list[Result]:
    """Return `list(map(function, *argument_lists))`, computed on up to MAX_THREAD_COUNT threads."""
    jobs = zip(*argument_lists, strict=True)
    thread_count = min(get_thread_count(), MAX_THREAD_COUNT)
    return [*map_threaded(lambda job: function(*job), jobs, thread_count)]


def estimate_cost_term(
    feature_spec: FeatureSpec, observed: np.ndarray, symmetric: bool, max_mode_count: int
) -> CostTerm:
    """Estimate the template and precision of (n, c, h, w) `observed`, downweighting outliers.

    A markings term also gets up to `max_mode_count` principal components. With `symmetric`,
    mirrored copies are added to the sample, except for anatomy.
    """
    # Network features distinguish left from right, so anatomy planes cannot be mirrored.
    if symmetric and feature_spec.kind != "anatomy":
        observed = np.concatenate([observed, observed[..., ::-1]])
    errors = ((observed - observed.mean(0)) ** 2).sum(1).mean((1, 2))
    weights = 1 / np.maximum(1, errors / (2 * np.median(errors) + 1e-9)) ** 2
    template = np.average(observed, 0, weights).astype(np.float32)
    variance = blur_and_resize(np.average(((observed - template) ** 2).sum(1), 0, weights), 1.5)
    # The background has zero variance, so a floor keeps its precision finite.
    floor = 0.5 * (variance**2).sum() / (variance.sum() + 1e-9) + 1e-3
    precision = (1 / (variance + floor)).astype(np.float32)
    # With few specimens, the modes would only memorise each one, including its misalignment.
    if feature_spec.kind != "markings" or not (
        count := min(max_mode_count, len(observed) // SPECIMENS_PER_MODE)
    ):
        return CostTerm(feature_spec, template, precision)
    rows = (observed - template).reshape(len(observed), -1)
    axes = np.linalg.eigh(rows @ rows.T).eigenvectors[:, -count:].T @ rows
    axes /= np.linalg.norm(axes, axis=1, keepdims=True) + 1e-9
    return CostTerm(feature_spec, template, precision, axes.reshape(count, *template.shape))


def centre_warps(warps: Sequence[Warp], symmetric: bool) -> list[Warp]:
    """Remove the average warp from `warps`, so that the atlas keeps the mean shape.

    With `symmetric`, only the symmetric part of the average is removed.
    """
    if not any(warp.displacement.any() for warp in warps):
        common = np.median([warp.affine for warp in warps], 0)
        if symmetric:
            flip = make_similarity_matrix(1, warps[0].extent[0], mirrored=True)
            common = (common + flip @ common @ flip) / 2
        return [replace(warp, affine=warp.affine @ np.linalg.inv(common)) for warp in warps]
    mean = np.mean([warp.displacement for warp in warps], 0)
    if symmetric:
        mean = (mean + mean[..., ::-1] * np.array([[[-1]], [[1]]], np.float32)) / 2
    return [
        replace(warp, displacement=remove_folds(warp.displacement - mean, warp.extent))
        for warp in warps
    ]


def _build_constraints(
    landmarks: Mapping[int, np.ndarray], warps: Sequence[Warp]
) -> dict[int, LandmarkConstraints]:
    """Constrain each landmark to its mean position on the canvas. A missing landmark is NaN."""
    valid = {row: np.isfinite(points[0]) for row, points in landmarks.items()}
    total = sum(
        warps[row].apply_inverse(np.nan_to_num(landmarks[row])) * valid[row] for row in landmarks
    )
    mean_points = total / np.maximum(np.sum([*valid.values()], 0), 1)
    weight = LANDMARK_WEIGHT / mean_points.shape[1]
    return {
        row: LandmarkConstraints(mean_points[:, present], landmarks[row][:, present], weight)
        for row, present in valid.items()
    }


def congeal_level(
    level_spec: LevelSpec,
    detections: Sequence[Detection],
    view_shape: tuple[int, int],
    symmetric: bool,
    landmarks: Mapping[int, np.ndarray] | None = None,
) -> tuple[PyramidLevel, list[Detection]]:
    """Train one pyramid level, and return it with `detections` fitted to it.

    `landmarks` maps an index into `detections` to (2, m) points in that photograph's pixels.
    """
    extent = detections[0].warp.extent
    specs = level_spec.build_feature_specs(
        view_shape, detections[0].feature_maps.anatomy is not None
    )
    cells, shapes = level_spec.compute_spline_cells(view_shape), [spec.shape for spec in specs]
    planes = map_specimens(
        lambda item: [item.feature_maps.compute_planes(spec) for spec in specs], detections
    )
    warps = [item.warp for item in detections]
    view_landmarks = {
        row: transform_points(np.linalg.inv(detections[row].view.matrix), points)
        for row, points in (landmarks or {}).items()
    }

    def estimate_level(max_iterations: int) -> PyramidLevel:
        """Estimate the level's templates from the current warps."""
        canvas_planes = map_specimens(
            lambda stacks, warp: [*map(warp_planes, stacks, repeat(warp), shapes)], planes, warps
        )
        terms = tuple(
            estimate_cost_term(spec, np.stack(observed), symmetric, level_spec.mode_count)
            for spec, observed in zip(specs, zip(*canvas_planes, strict=True), strict=True)
        )
        return PyramidLevel(terms, extent, cells, level_spec.stiffness, max_iterations)

    for _ in range(level_spec.round_count):
        level, by_row = estimate_level(3), {}
        if len(view_landmarks) > 1:
            by_row = _build_constraints(view_landmarks, warps)
        constraints = [*map(by_row.get, range(len(warps)))]
        warps = centre_warps(
            map_specimens(partial(fit_warp, level), planes, warps, constraints), symmetric
        )
    fitted = [replace(item, warp=warp) for item, warp in zip(detections, warps, strict=True)]
    return estimate_level(level_spec.max_iterations), fitted


def warp_to_canvas(
    detections: Sequence[Detection],
    get_planes: Callable[[Detection], np.ndarray],
    shape: tuple[int, ...],
) -> np.ndarray:
    """Return (n, c, *shape): `get_planes` of each detection, resampled onto the canvas."""
    return np.stack(
        map_specimens(lambda item: warp_planes(get_planes(item), item.warp, shape), detections)
    )


def compute_mean_mask(detections: Sequence[Detection], view_shape: tuple[int, int]) -> np.ndarray:
    """Return (*view_shape): the fraction of specimens whose mask covers each canvas point."""
    return warp_to_canvas(
        detections, lambda item: item.feature_maps.outline[None], view_shape
    ).mean((0, 1))
