"""Test the association of codes with a variable: permutation tests, effect sizes, intervals."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from catalog.runtime.errors import UserError
from studies.statistics.permutation_units import build_permutation_units

JACKKNIFE_BLOCK_COUNT = 30
"""The maximum number of blocks of whole groups that the jackknife leaves out in turn."""
MAX_BATCH_ELEMENTS = 2**21
TIE_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Association:
    """The result of testing every level and every code against one variable."""

    unit_count: int
    """The number of rows that were permuted."""
    unit_name: str
    """What a row represents: "image", "specimen mean" or "group mean"."""
    image_count: int
    """The number of images used. Every row represents the same number of them."""
    is_within_groups: bool
    """True if rows were compared within groups, False if groups were compared."""
    dimension_count: int
    """The dimensions tested per level. With few units, only the leading components are tested."""
    is_signed: bool
    """Whether code effects are correlations. With over two classes they are variance fractions."""
    permutations: int
    level_statistics: np.ndarray
    """(levels, 5): chance-corrected explained variance, its 95% interval, p, and Holm's p."""
    code_statistics: np.ndarray
    """(levels × codes, 5): effect size, its 95% interval, p, and p corrected for all codes."""


def compute_association(
    codes: np.ndarray,
    design: np.ndarray,
    covariates: np.ndarray,
    groups: np.ndarray,
    specimens: np.ndarray | None = None,
    permutation_count: int = 999,
    seed: int = 0,
    image_names: Sequence[str] = (),
    with_intervals: bool = True,
) -> Association:
    """Test each level and each code against a variable, adjusted for covariates.

    A level's statistic is Pillai's trace. Residuals are permuted as in Freedman and Lane.

    Args:
        codes: (n, levels, codes).
        design: (n, q), a numeric variable or one indicator column per class.
        covariates: (n, p), encoded like `design`.
        groups: (n,) indices, equal for images that are not independent.
        specimens: (n,) a second grouping, such as the individual fish in a tank.
        image_names: The names to use in error messages.
        with_intervals: If False, the confidence intervals are NaN.

    Raises:
        UserError: The variable is constant after adjustment, there are too few independent rows, or
            specimens and groups are inconsistent.
    """
    level_count, level_size = codes.shape[1:]
    values = codes.reshape(len(codes), -1)
    units = build_permutation_units(
        values, design, covariates, groups, specimens, image_names, seed
    )
    table, groups, is_within = units.table, units.groups, units.is_within_groups
    boundaries = [units.design_columns.start, units.design_columns.stop]
    stratum_count = len(np.unique(groups)) if is_within else 1
    values, design, covariates = np.split(table, boundaries, axis=1)
    data = _RegressionData(values, design, covariates, groups if is_within else None, level_count)
    fit = data.fit_regression(level_size)
    if not fit.design.shape[1]:
        raise UserError("it does not vary after adjusting for the groups and covariates")
    residual_dof = len(table) - stratum_count - fit.covariates.shape[1] - fit.design.shape[1]
    if residual_dof < 3:
        raise UserError(
            f"its {len(table):,} independent rows are too few for its classes and covariates"
        )
    dimension_count = min(level_size, residual_dof // 2)
    fit = data.fit_regression(dimension_count)
    rng = np.random.default_rng(seed)
    observed = fit.compute_statistics(np.arange(len(table))[None])[0]
    element_count = len(table) * (table.shape[1] - boundaries[0]) + boundaries[0] ** 2
    batch_size = max(1, MAX_BATCH_ELEMENTS // element_count)
    strata = groups if is_within else np.zeros(len(table))
    batches = generate_permutations(strata, permutation_count, batch_size, rng)
    null_statistics = np.concatenate([fit.compute_statistics(batch) for batch in batches])
    p_values = compute_p_values(null_statistics, observed)
    # Westfall and Young: compare each code with the maximum over all codes in each permutation.
    null_maxima = null_statistics[:, level_count:].max(1, keepdims=True)
    corrected_p = compute_p_values(null_maxima, observed[level_count:])
    is_signed = fit.design.shape[1] == 1
    effects = _compute_intervals(data, groups * with_intervals, dimension_count, is_signed, rng)
    effects[:level_count] = effects[:level_count].clip(0, 1)
    effects[level_count:] = effects[level_count:].clip(-is_signed, 1)
    return Association(
        unit_count=len(table),
        unit_name=units.unit_name,
        image_count=len(table) * units.images_per_unit,
        is_within_groups=is_within,
        dimension_count=dimension_count,
        is_signed=is_signed,
        permutations=permutation_count,
        level_statistics=np.column_stack(
            [
                effects[:level_count],
                p_values[:level_count],
                apply_holm_correction(p_values[:level_count]),
            ]
        ),
        code_statistics=np.column_stack(
            [effects[level_count:], p_values[level_count:], corrected_p]
        ),
    )


@dataclass(frozen=True)
class _RegressionFit:
    """Orthonormal bases and residuals from which permuted statistics are computed."""

    design: np.ndarray
    """(n, q) orthonormal, and orthogonal to the covariates."""
    covariates: np.ndarray
    """(n, p) orthonormal."""
    codes: np.ndarray
    """(n, levels × codes) residuals with unit norm, or 0 for a constant code."""
    whitenings: list[np.ndarray]
    """One (levels × codes, k) matrix per level, from `codes` to its orthonormal components."""

    def compute_statistics(self, permutations: np.ndarray) -> np.ndarray:
        """Return (m, levels + levels × codes) Pillai traces and partial R² for (m, n) orders."""
        bases = np.hstack([self.design, self.covariates])[permutations].swapaxes(1, 2)
        on_design, on_covariates = np.split(bases @ self.codes, [self.design.shape[1]], axis=1)
        traces = []
        for whitening in self.whitenings:
            effect, nuisance = on_design @ whitening, on_covariates @ whitening
            identity = np.eye(whitening.shape[1]) * (1 + TIE_TOLERANCE)
            total = identity - nuisance.swapaxes(1, 2) @ nuisance
            solution = np.linalg.solve(total, effect.swapaxes(1, 2)).swapaxes(1, 2)
            traces.append((effect * solution).sum((1, 2)))
        unexplained = 1 + TIE_TOLERANCE - np.square(on_covariates).sum(1)
        return np.column_stack([*traces, np.square(on_design).sum(1) / unexplained])


@dataclass(frozen=True)
class _RegressionData:
    """The codes, design, covariates and strata of the units that are tested."""

    codes: np.ndarray
    design: np.ndarray
    covariates: np.ndarray
    strata: np.ndarray | None
    level_count: int

    def select_rows(self, rows: np.ndarray) -> "_RegressionData":
        strata = None if self.strata is None else self.strata[rows]
        arrays = self.codes[rows], self.design[rows], self.covariates[rows]
        return _RegressionData(*arrays, strata, self.level_count)

    def compute_residuals(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the codes and design with covariates regressed out, and the covariate basis."""
        covariates = compute_orthonormal_basis(self.covariates - self.covariates.mean(0))
        centred = (array - array.mean(0) for array in (self.codes, self.design))
        codes, design = (array - covariates @ (covariates.T @ array) for array in centred)
        return codes, design, covariates

    def fit_regression(self, dimension_count: int) -> _RegressionFit:
        """Fit the regression, keeping `dimension_count` principal components per level."""
        codes, design, covariates = self.compute_residuals()
        basis = compute_orthonormal_basis(design)
        # Orient a rank-1 design so that a positive correlation means a higher last column.
        basis[:, :1] *= np.where(design[:, -1] @ basis[:, :1] < 0, -1, 1)
        norms = np.linalg.norm(codes, axis=0)
        norms *= norms > 1e-6 * np.sqrt(len(codes))
        whitenings = []
        for columns in np.split(np.arange(codes.shape[1]), self.level_count):
            singular_values, axes = _compute_singular_axes(codes[:, columns] * (norms[columns] > 0))
            whitening = np.zeros((codes.shape[1], len(singular_values)))
            whitening[columns] = norms[columns, None] * axes / singular_values
            whitenings.append(whitening[:, :dimension_count])
        return _RegressionFit(basis, covariates, codes / np.where(norms, norms, np.inf), whitenings)

    def compute_effects(self, dimension_count: int, is_signed: bool) -> np.ndarray:
        """Return the effect size of each level, then of each code.

        An effect is explained variance, scaled to be 0 at chance and at most 1 (the adjusted R² for
        a numeric variable). With `is_signed`, a code's effect is its correlation.
        """
        fit = self.fit_regression(dimension_count)
        (row_count, rank), strata = fit.design.shape, self.strata
        dof = row_count - fit.covariates.shape[1] - (1 if strata is None else len(set(strata)))
        sizes = np.array([matrix.shape[1] for matrix in fit.whitenings] + [1] * fit.codes.shape[1])
        chance = rank * sizes / max(dof, 1)
        max_excess = np.minimum(rank, sizes) - chance
        excess = fit.compute_statistics(np.arange(row_count)[None])[0] - chance
        effects = excess / np.where(max_excess > 0, max_excess, np.inf)
        if is_signed:
            effects[self.level_count :] = fit.design.sum(1) @ fit.codes
        return effects


def _compute_singular_axes(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the singular values above rounding error, largest first, and their right vectors."""
    eigenvalues, axes = np.linalg.eigh(columns.T @ columns)
    tolerance = 1e-12 * max(len(columns), eigenvalues.max(initial=0))
    indices = np.flatnonzero(eigenvalues > tolerance)[::-1]
    return np.sqrt(eigenvalues[indices]), axes[:, indices]


def compute_orthonormal_basis(columns: np.ndarray) -> np.ndarray:
    """Return an (n, rank) orthonormal basis of the span of (n, k) `columns`."""
    singular_values, axes = _compute_singular_axes(columns)
    return columns @ (axes / singular_values)


def generate_permutations(
    strata: np.ndarray, count: int, batch_size: int, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Yield `count` permutations within the (n,) `strata`, in batches of (≤ batch_size, n)."""
    stratum_indices = np.unique(strata, return_inverse=True)[1]
    sorted_positions = np.argsort(np.argsort(stratum_indices))
    for start in range(0, count, batch_size):
        keys = stratum_indices + rng.random((min(batch_size, count - start), len(stratum_indices)))
        yield np.argsort(keys, axis=1)[:, sorted_positions]


def compute_p_values(null_statistics: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Return upper-tail p-values of `observed`, given a row of null statistics per permutation."""
    return (1 + (null_statistics >= observed - TIE_TOLERANCE).sum(0)) / (1 + len(null_statistics))


def apply_holm_correction(p_values: np.ndarray) -> np.ndarray:
    """Return `p_values` corrected for multiple testing by Holm's step-down method."""
    order = np.argsort(p_values)
    corrected_p = np.maximum.accumulate(p_values[order] * np.arange(len(p_values), 0, -1))
    return np.minimum(corrected_p, 1)[np.argsort(order)]


def _compute_intervals(
    data: _RegressionData,
    groups: np.ndarray,
    dimension_count: int,
    is_signed: bool,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return (effects, 3): each effect size and the bounds of its 95% jackknife interval.

    A bootstrap is not used because its repeated rows would inflate R².
    """
    effects = data.compute_effects(dimension_count, is_signed)
    group_indices = np.unique(groups, return_inverse=True)[1]
    block_count = min(JACKKNIFE_BLOCK_COUNT, int(group_indices.max()) + 1)
    margins = np.full_like(effects, np.nan)
    if block_count > 1:
        blocks = (rng.permutation(group_indices.max() + 1) % block_count)[group_indices]
        subsets = (data.select_rows(blocks != block) for block in range(block_count))
        estimates = [subset.compute_effects(dimension_count, is_signed) for subset in subsets]
        standard_errors = np.sqrt((block_count - 1) * np.var(estimates, axis=0))
        margins = stats.t.ppf(0.975, block_count - 1) * standard_errors
    return np.column_stack([effects, effects - margins, effects + margins])


def compute_trait_angles(codes: np.ndarray, traits: np.ndarray) -> np.ndarray:
    """Return the (t, t) angles in degrees between regressions of (n, d) codes on (n, t) traits.

    NaN marks a missing trait value. A 0/1 trait's axis is the difference of the two class means.
    """
    axes = np.nan_to_num(traits - np.nanmean(traits, 0)).T @ codes
    axes /= np.maximum(np.linalg.norm(axes, axis=1, keepdims=True), 1e-300)
    return np.degrees(np.arccos((axes @ axes.T).clip(-1, 1)))
