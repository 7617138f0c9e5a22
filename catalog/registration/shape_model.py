"""Model shape: the part of a warp that remains without translation, rotation and scale."""

import numpy as np

from catalog.registration.planes import blur_and_resize, transform_points
from catalog.registration.solver.localiser import AtlasMatcher, estimate_similarity
from catalog.registration.warp import Warp


def compute_shape_residual(matcher: AtlasMatcher, warp: Warp) -> np.ndarray:
    """Return the (2, m, n) displacement of each lattice point after Procrustes superimposition."""
    matrix = np.linalg.solve(estimate_similarity(matcher, warp), warp.affine)
    return transform_points(matrix, warp.lattice + warp.displacement) - warp.lattice


def compute_shape_weights(matcher: AtlasMatcher) -> np.ndarray:
    """Return (m, n) lattice weights that sum to 1 and restrict shape to the body."""
    weights = blur_and_resize(matcher.mean_mask, 0, matcher.lattice_shape)
    return weights / weights.sum()


def fit_shape_modes(residuals: np.ndarray, weights: np.ndarray, mode_count: int) -> np.ndarray:
    """Return (mode_count + 1, 2, m, n): the mean and principal components of `residuals`.

    `residuals` is (specimens, 2, m, n) and `weights` is (m, n). Every component is scaled to one
    standard deviation of the first, so that distances between shape scores follow the Procrustes
    distance. Components beyond the rank of the sample are zero.
    """
    mean = residuals.mean(0)
    centred = residuals - mean
    scores, singular_values, _ = np.linalg.svd(
        (centred * np.sqrt(weights)).reshape(len(centred), -1), full_matrices=False
    )
    indices = np.flatnonzero(singular_values > 1e-3 * singular_values[0] + 1e-7)[:mode_count]
    scores = scores[:, indices] * (singular_values[0] / singular_values[indices])
    scores = scores * np.sign((scores**3).sum(0) + 1e-12)
    modes = np.zeros((mode_count + 1, *mean.shape), np.float32)
    modes[0] = mean
    modes[1 : 1 + scores.shape[1]] = np.tensordot(scores.T, centred, 1) / np.sqrt(len(centred))
    return modes


def compute_shape_scores(
    residual: np.ndarray, modes: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return the (k,) coordinates of a (2, m, n) `residual` along the shape `modes`."""
    weighted = modes[1:] * weights
    squared_norms = (weighted * modes[1:]).sum((1, 2, 3))
    return (weighted * (residual - modes[0])).sum((1, 2, 3)) / np.maximum(squared_norms, 1e-20)
