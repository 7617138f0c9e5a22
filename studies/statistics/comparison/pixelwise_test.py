"""Locate the pixels that are associated with a variable, and estimate the spatial scale."""

from typing import NamedTuple

import numpy as np
from scipy import fft, optimize

from catalog.runtime.errors import UserError
from studies.statistics.association import (
    compute_orthonormal_basis,
    compute_p_values,
    generate_permutations,
)
from studies.statistics.comparison.comparison import Comparison

MAX_BATCH_ELEMENTS = 2**23
NOISE_SAMPLE_SIZE = 16
DIAMETER_PER_SIGMA = 4.27
"""A disc's diameter divided by the sigma of the blur that halves its sum of squares."""


class PixelwiseTestResult(NamedTuple):
    """The effect size and family-wise p-value at each pixel."""

    explained_variance: np.ndarray
    """(pixels,) the fraction of colour variance that the variable explains."""
    p_values: np.ndarray
    """(pixels,) against the maximum statistic of each permutation (Nichols and Holmes 2002)."""


def run_pixelwise_test(
    comparison: Comparison, colours: np.ndarray, permutation_count: int
) -> PixelwiseTestResult:
    """Test each pixel of (n, pixels, 3) CIELAB `colours` against the comparison's variable.

    The variable's residuals are permuted (Smith's method). Raise UserError if there are too few
    independent rows.
    """
    residuals = comparison.compute_residuals(colours.reshape(len(colours), -1))
    design = compute_orthonormal_basis(residuals.design)
    if not design.shape[1] or residuals.degrees_of_freedom - design.shape[1] < 3:
        raise UserError("its independent rows are too few for its classes and covariates")
    values = residuals.values.reshape(len(design), -1, 3)
    # Add a variance floor, so that invisible differences at near-constant pixels do not count.
    values = values / np.sqrt(np.square(values).sum((0, 2)) + len(values))[:, None]
    values = np.ascontiguousarray(values.swapaxes(1, 2), np.float32)

    def compute_r2(permutations: np.ndarray) -> np.ndarray:
        shuffled = design[permutations]
        shuffled -= residuals.covariates @ (residuals.covariates.T @ shuffled)
        bases = np.linalg.qr(shuffled).Q.swapaxes(1, 2).astype(np.float32)
        products = bases.reshape(-1, len(design)) @ values.reshape(len(design), -1)
        return np.square(products).reshape(len(permutations), -1, values.shape[2]).sum(1)

    batch_size = max(1, MAX_BATCH_ELEMENTS // (values[0].size * design.shape[1]))
    rng = np.random.default_rng(comparison.seed)
    batches = generate_permutations(residuals.strata, permutation_count, batch_size, rng)
    maxima = np.concatenate([compute_r2(batch).max(1) for batch in batches])
    (observed,) = compute_r2(np.arange(len(design))[None])
    return PixelwiseTestResult(observed, compute_p_values(maxima[:, None] * (1 + 1e-5), observed))


def estimate_spot_diameter(comparison: Comparison, colours: np.ndarray, mask: np.ndarray) -> float:
    """Return the diameter in pixels of a disc that blurring attenuates like the group difference.

    `colours` is (n, pixels, 3) CIELAB of the pixels in the (h, w) `mask`. The difference is their
    regression on the variable, minus the power expected by chance. Return NaN if no power remains.
    """
    residuals = comparison.compute_residuals(colours.reshape(len(colours), -1))
    design = compute_orthonormal_basis(residuals.design)
    fft_shape = [fft.next_fast_len(2 * n) for n in mask.shape]

    def compute_mean_power(rows: np.ndarray) -> np.ndarray:
        images = np.zeros((len(rows), 3, *mask.shape), np.float32)
        images[:, :, mask] = rows.reshape(len(rows), -1, 3).swapaxes(1, 2)
        return np.square(np.abs(fft.fft2(images, fft_shape))).sum(1).mean(0)

    difference = design.T @ residuals.values
    rows = np.random.default_rng(comparison.seed).permutation(len(design))[:NOISE_SAMPLE_SIZE]
    noise = compute_mean_power(residuals.values[rows] - design[rows] @ difference)
    dof = residuals.degrees_of_freedom - design.shape[1]
    power = compute_mean_power(difference) - noise * len(design) / dof
    omega_squared = np.add.outer(*(np.square(2 * np.pi * fft.fftfreq(side)) for side in fft_shape))

    def compute_excess_power(sigma: float) -> float:
        return (power * np.exp(-omega_squared * sigma**2)).sum() - power.sum() / 2

    max_sigma = max(mask.shape)
    if not compute_excess_power(0) > 0 > compute_excess_power(max_sigma):
        return np.nan
    return DIAMETER_PER_SIGMA * optimize.brentq(compute_excess_power, 0, max_sigma, xtol=0.01)
