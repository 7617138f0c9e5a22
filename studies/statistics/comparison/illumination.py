"""Decide whether a difference in the specimens' overall colour can be due to illumination.

Illumination multiplies the specimen and the background alike, so their log colours have a
regression slope of one. If mounts also vary, the background is a noisy measure of illumination. The
slope is then lower, and adjusting for the background leaves part of the illumination behind.
"""

import numpy as np
from scipy import stats

from catalog.images.colours import srgb_to_linear
from studies.statistics.association import compute_orthonormal_basis
from studies.statistics.comparison.comparison import Comparison

BLACK_OFFSET, WHITE_THRESHOLD = 0.002, 245
SLOPE_ALPHA = 0.05
MAX_DIFFERENCE_RATIO = 2
"""A larger ratio of the overall colour difference to the background's error indicates pigment."""


def measure_overall_colour(image: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return the (3,) median log ratio of `image` to `reference`, (h, w, 3) in 0..255 on white.

    The median is insensitive to local markings. White pixels are background or clipped.
    """
    is_body = np.maximum(image.min(-1), reference.min(-1)) < WHITE_THRESHOLD
    ratios = _compute_log_rgb(image[is_body]) - _compute_log_rgb(reference[is_body])
    return np.median(ratios, 0) if len(ratios) else np.zeros(3)


def has_residual_illumination(
    comparison: Comparison, overall_colours: np.ndarray, background_colours: np.ndarray
) -> bool:
    """Return whether illumination that the background misses could explain the colour difference.

    `overall_colours` is (n, 3) from `measure_overall_colour`, and `background_colours` is (n, 3)
    sRGB in 0..255.
    """
    backgrounds = _compute_log_rgb(background_colours)
    residuals = comparison.compute_residuals(
        np.hstack([backgrounds, overall_colours - backgrounds])
    )
    design = compute_orthonormal_basis(residuals.design)
    between = design.T @ residuals.values
    background_within, ratio_within = np.hsplit(residuals.values - design @ between, 2)
    # Pillai's trace tests whether the specimen-to-background ratio depends on the background.
    correlations = compute_orthonormal_basis(background_within).T @ (
        compute_orthonormal_basis(ratio_within)
    )
    statistic = (residuals.degrees_of_freedom - design.shape[1]) * np.square(correlations).sum()
    if not correlations.size or stats.chi2.sf(statistic, correlations.size) > SLOPE_ALPHA:
        return False
    slope_error = np.linalg.lstsq(background_within, ratio_within, rcond=1e-6)[0]
    adjusted_difference = between[:, 3:] - between[:, :3] @ slope_error
    background_error = residuals.values[:, :3] @ slope_error
    return bool(
        np.linalg.norm(adjusted_difference)
        <= MAX_DIFFERENCE_RATIO * np.linalg.norm(background_error)
    )


def _compute_log_rgb(colours: np.ndarray) -> np.ndarray:
    return np.log(srgb_to_linear(colours / 255) + BLACK_OFFSET)
