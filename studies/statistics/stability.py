"""Measure how well each level and code is reproduced by a fit with another seed."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

MIN_REPLICATE_IMAGES = 30


class CodeStability(NamedTuple):
    """The agreement between the codes of a fit and those of a replicate fit."""

    shared_variance: np.ndarray
    """(levels,) the adjusted R² of each level, predicted from the replicate's same level."""
    matched_indices: np.ndarray
    """(levels, codes) the index of each code's one-to-one match in the replicate's level."""
    correlations: np.ndarray
    """(levels, codes) the correlation of each code with its match."""


def compute_code_stability(codes: np.ndarray, replicate_codes: np.ndarray) -> CodeStability:
    """Compare (n, levels, codes) `codes` with the same images' `replicate_codes`."""
    first, second = ((array - array.mean(0)).swapaxes(0, 1) for array in (codes, replicate_codes))
    levels = [_compare_level(*pair) for pair in zip(first, second, strict=True)]
    return CodeStability(*map(np.array, zip(*levels, strict=True)))


def _compare_level(
    codes: np.ndarray, replicate: np.ndarray
) -> tuple[float, np.ndarray, np.ndarray]:
    """Return the fields of CodeStability for one level's centred (n, codes) arrays."""
    count, size = replicate.shape
    errors = codes - replicate @ np.linalg.lstsq(replicate, codes)[0]
    residual = np.square(errors).sum() / (count - 1 - size)
    total = np.square(codes).sum() / (count - 1)
    norms = np.outer(*(np.linalg.norm(array, axis=0) for array in (codes, replicate)))
    correlations = codes.T @ replicate / np.where(norms, norms, np.inf)
    rows, matches = linear_sum_assignment(np.abs(correlations), maximize=True)
    return 1 - residual / total if total else np.nan, matches, correlations[rows, matches]
