"""Find a specimen's orientation by testing every angle against the atlas's coarsest level."""

from dataclasses import replace

import numpy as np

from catalog.registration.planes import make_pixel_grid, sample_bilinear, transform_points
from catalog.registration.solver.features import FeatureMaps
from catalog.registration.solver.gauss_newton import PyramidLevel, compute_level_cost, fit_warp
from catalog.registration.solver.views import compute_centroid_and_radius
from catalog.registration.warp import Warp, make_similarity_matrix

ANGLE_COUNT, CANDIDATE_COUNT = 36, 3
MAX_ANISOTROPY = 2.0
"""A fit whose principal stretches differ by this factor or more has diverged, and is rejected."""


def search_rotation(level: PyramidLevel, feature_maps: FeatureMaps, allow_mirroring: bool) -> Warp:
    """Return the lowest-cost affine warp into a view, over all angles and optionally mirrored."""
    extent = level.extent
    planes = [feature_maps.compute_planes(term.feature_spec) for term in level.terms]
    mask = next(term.template[0] for term in level.terms if term.feature_spec.kind == "outline")
    origin, atlas_radius = compute_centroid_and_radius(mask, extent)
    centre, radius = compute_centroid_and_radius(feature_maps.outline, extent)
    rotations = radius / atlas_radius * np.exp(2j * np.pi * np.arange(ANGLE_COUNT) / ANGLE_COUNT)
    matrices = [
        make_similarity_matrix(
            rotation, centre - rotation * (-origin.conjugate() if mirrored else origin), mirrored
        )
        for mirrored in (False, True)[: 1 + allow_mirroring]
        for rotation in rotations
    ]
    costs = np.zeros(len(matrices))
    for term, stack in zip(level.terms, planes, strict=True):
        grid = make_pixel_grid(term.feature_spec.shape, extent)
        points = np.stack([transform_points(matrix, grid) for matrix in matrices], 1)
        costs += term.compute_cost(sample_bilinear(stack, points, extent).swapaxes(0, 1))

    sweep = costs.reshape(-1, ANGLE_COUNT)
    minima = np.flatnonzero((sweep <= np.roll(sweep, 1, 1)) & (sweep <= np.roll(sweep, -1, 1)))
    minima = minima[np.argsort(costs[minima], kind="stable")][: CANDIDATE_COUNT + allow_mirroring]
    identity = Warp(np.eye(3), np.zeros((2, 1, 1), np.float32), extent)
    warps = []
    for index in minima[costs[minima] <= 2 * costs.min()]:
        initial_warp = replace(identity, affine=matrices[index])
        fitted_warp = fit_warp(level, planes, initial_warp)
        update = np.linalg.solve(initial_warp.affine, fitted_warp.affine)[:2, :2]
        is_valid = np.linalg.cond(update) < MAX_ANISOTROPY and 0.3 < np.linalg.det(update) < 3
        warps.append(fitted_warp if is_valid else initial_warp)
    return min(warps, key=lambda warp: compute_level_cost(level, planes, warp))
