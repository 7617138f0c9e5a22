"""Test many traits at once, contrast two classes, and measure repeatability."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from scipy import stats

from catalog.runtime.errors import UserError
from studies.statistics.comparison.comparison import Comparison, Residuals

MIN_REPEATED_SPECIMENS = 3


def group_by_missing_pattern(values: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield (rows, columns) for each set of columns of (n, d) `values` known in the same rows."""
    patterns, pattern_indices = np.unique(np.isfinite(values).T, axis=0, return_inverse=True)
    for index, known_mask in enumerate(patterns):
        if known_mask.any():
            yield np.flatnonzero(known_mask), np.flatnonzero(pattern_indices == index)


def apply_weighted_bonferroni(p_values: np.ndarray, column_count: int) -> np.ndarray:
    """Correct one column set's `p_values`, giving it its share of alpha among `column_count`."""
    return np.minimum(1, p_values * column_count / len(p_values))


def compute_trait_associations(
    comparison: Comparison, values: np.ndarray, permutation_count: int, with_intervals: bool = True
) -> np.ndarray:
    """Test each of (n, d) traits against the comparison's variable.

    Return (d, 6): image count, effect size, its 95% interval, p, and p corrected for all traits. A
    trait that cannot be tested has NaN. Traits with the same missing rows share their permutations,
    and alpha is divided among such sets in proportion to their sizes.
    """
    results = np.full((values.shape[1], 6), np.nan)
    for rows, columns in group_by_missing_pattern(values):
        block = values[np.ix_(rows, columns)]
        with suppress(UserError):
            scaled = block / np.maximum(block.std(0), 1e-300)
            subset = comparison.select_rows(rows)
            result = subset.compute_association(scaled[:, None], permutation_count, with_intervals)
            results[columns, 0], results[columns, 1:] = result.image_count, result.code_statistics
            results[columns, -1] = apply_weighted_bonferroni(results[columns, -1], len(results))
    return results


def compute_contrasts(comparison: Comparison, values: np.ndarray) -> np.ndarray:
    """Contrast two classes on each column of (n, d) `values`.

    Return (d, 5): the second class's mean minus the first's, its 95% interval, Hedges' g, and p.
    The standard error is HC3, which allows unequal variances.
    """
    results = np.full((values.shape[1], 5), np.nan)
    for rows, columns in group_by_missing_pattern(values):
        if (subset := comparison.select_rows(rows)).variable.has_variation:
            # Pass the class indicator as a value, because design columns are rescaled.
            indicator = subset.variable.build_design_matrix()[:, -1]
            block = np.column_stack([values[np.ix_(rows, columns)], indicator])
            with suppress(UserError):
                results[columns] = _compute_contrast(subset.compute_residuals(block))
    return results


def _compute_contrast(residuals: Residuals) -> np.ndarray | float:
    """Return the rows of `compute_contrasts`, or NaN. The last value column is the indicator."""
    values = residuals.values[:, :-1]
    indicator = residuals.values[:, -1]
    dof = residuals.degrees_of_freedom - 1
    if dof < 2 or residuals.remaining_variance_fraction < 1e-6:
        return np.nan
    weights = indicator / (indicator @ indicator)
    difference = weights @ values
    errors = values - np.outer(indicator, difference)
    _, strata, sizes = np.unique(residuals.strata, return_inverse=True, return_counts=True)
    leverage = 1 / sizes[strata] + weights * indicator + np.square(residuals.covariates).sum(1)
    # Limit the degrees of freedom to the effective row count, which is low if a class is small.
    effective_dof = min(dof, (weights @ weights) ** 2 / (weights**4).sum() - 1)
    if effective_dof < 0.9:
        return np.nan
    hc3_weights = weights / np.maximum(1 - leverage, 1e-6)
    standard_error = np.linalg.norm(errors * hc3_weights[:, None], axis=0)
    standard_error[standard_error < 1e-12] = np.nan
    pooled_sd = np.sqrt(np.square(errors).sum(0) / dof) + 0 * standard_error
    margin = stats.t.ppf(0.975, effective_dof) * standard_error
    p = 2 * stats.t.sf(np.abs(difference / standard_error), effective_dof)
    g = difference / pooled_sd * (1 - 3 / (4 * dof - 1))
    return np.column_stack([difference, difference - margin, difference + margin, g, p])


def compute_repeatability(values: np.ndarray, specimens: np.ndarray) -> np.ndarray:
    """Return (d, 3): the repeatability of (n, d) `values` and its 95% interval, or NaN.

    Repeatability is the fraction of variance between `specimens` (Lessells and Boag 1987).
    """
    results = np.full((values.shape[1], 3), np.nan)
    for rows, columns in group_by_missing_pattern(values):
        _, indices, sizes = np.unique(specimens[rows], return_inverse=True, return_counts=True)
        if (sizes > 1).sum() < MIN_REPEATED_SPECIMENS:
            continue
        block, sums = values[np.ix_(rows, columns)], np.zeros((len(sizes), len(columns)))
        np.add.at(sums, indices, block)
        means, dofs = sums / sizes[:, None], (len(sizes) - 1, len(rows) - len(sizes))
        between = sizes @ np.square(means - block.mean(0)) / dofs[0]
        within = np.square(block - means[indices]).sum(0) / dofs[1]
        effective_size = (len(rows) - sizes @ sizes / len(rows)) / dofs[0]
        ratios = (between / np.maximum(within, 1e-12 * between + 1e-300))[:, None]
        ratios = ratios / np.r_[1, stats.f.ppf([0.975, 0.025], *dofs)]
        fractions = ((ratios - 1) / (ratios + effective_size - 1)).clip(0, 1)
        results[columns] = np.where(np.ptp(block, axis=0)[:, None] > 0, fractions, np.nan)
    return results
