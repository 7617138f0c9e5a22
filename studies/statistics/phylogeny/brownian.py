"""Phylogenetic signal, regression and ancestral states under Brownian motion."""

from typing import NamedTuple

import numpy as np

from catalog.runtime.errors import UserError
from studies.statistics.association import compute_orthonormal_basis, compute_p_values
from studies.statistics.phylogeny.trees import PhylogeneticTree


class PermutationTestResult(NamedTuple):
    """Arrays of shape (1 + d,): the joint test of all d columns, then each column's test."""

    statistics: np.ndarray
    p_values: np.ndarray
    corrected_p_values: np.ndarray
    """Corrected for the number of columns, by the maximum statistic of each permutation."""


class PglsResult(NamedTuple):
    """The result of phylogenetic generalised least squares."""

    f_test: PermutationTestResult
    """The permutation test of the F statistic."""
    explained_variance: np.ndarray
    slopes: np.ndarray
    """(d,) regression slopes on the design's last column."""


def compute_whitening_matrix(covariance: np.ndarray) -> np.ndarray:
    """Return the (n, n) matrix that decorrelates the tips, ignoring branches shared by all.

    Raise UserError if `covariance` is singular.
    """
    eigenvalues, axes = np.linalg.eigh(covariance - covariance.min())
    if eigenvalues[0] < 1e-10 * eigenvalues[-1]:
        raise UserError(
            "Some tips of the tree are separated by a branch length of 0. Give it a small length."
        )
    return axes / np.sqrt(eigenvalues) @ axes.T


def compute_phylogenetic_signal(
    values: np.ndarray, covariance: np.ndarray, permutation_count: int, seed: int
) -> PermutationTestResult:
    """Test K_mult (Adams 2014) and Blomberg's K of (n, d) values. Brownian motion gives K = 1."""
    tip_count, whitening = len(values), compute_whitening_matrix(covariance)
    ones = whitening.sum(1)
    weights = ones @ whitening / (ones @ ones)
    expected = (np.trace(covariance - covariance.min()) - tip_count / (ones @ ones)) / (
        tip_count - 1
    )

    def compute_k(order: np.ndarray) -> np.ndarray:
        centred = values[order] - weights @ values[order]
        return (
            _sum_squares(centred) / np.maximum(_sum_squares(whitening @ centred), 1e-300) / expected
        )

    rng = np.random.default_rng(seed)
    return _build_test_result(
        compute_k(np.arange(tip_count)),
        [compute_k(rng.permutation(tip_count)) for _ in range(permutation_count)],
    )


def fit_pgls(
    values: np.ndarray,
    design: np.ndarray,
    covariates: np.ndarray,
    covariance: np.ndarray,
    permutation_count: int,
    seed: int,
) -> PglsResult:
    """Regress (n, d) values on an (n, q) design, adjusted for (n, p) covariates.

    Any intercept must be among `covariates`. Whitened residuals of the reduced model are permuted
    (Adams and Collyer 2018). With no covariates their signs are also flipped, which tests the mean.
    Raise UserError if the design has rank 0 or leaves fewer than 3 degrees of freedom.
    """
    tip_count, whitening = len(values), compute_whitening_matrix(covariance)
    reduced = compute_orthonormal_basis(_scale_columns(whitening @ covariates))
    residuals, predictors = (
        array - reduced @ (reduced.T @ array) for array in (whitening @ values, whitening @ design)
    )
    basis = compute_orthonormal_basis(
        predictors / np.maximum(np.linalg.norm(whitening @ design, axis=0), 1e-300) * tip_count**0.5
    )
    rank, residual_dof = basis.shape[1], tip_count - reduced.shape[1] - basis.shape[1]
    if not rank or residual_dof < 3:
        raise UserError(
            f"its {tip_count:,} species are too few, or too alike, for its classes and covariates"
        )
    total, full_basis = np.maximum(_sum_squares(residuals), 1e-300), np.hstack([basis, reduced])

    def compute_f(bases: np.ndarray) -> np.ndarray:
        products = bases.T @ residuals
        unexplained = np.maximum(total - _sum_squares(products), 1e-12 * total)
        return _sum_squares(products[:rank]) / rank / (unexplained / residual_dof)

    rng = np.random.default_rng(seed)
    signs = np.array([1] if covariates.shape[1] else [1, -1])
    null_statistics = [
        compute_f(rng.permutation(full_basis) * rng.choice(signs, (tip_count, 1)))
        for _ in range(permutation_count)
    ]
    slopes = predictors[:, -1] @ residuals / max(predictors[:, -1] @ predictors[:, -1], 1e-300)
    return PglsResult(
        _build_test_result(compute_f(full_basis), null_statistics),
        _sum_squares(basis.T @ residuals) / total,
        slopes,
    )


def estimate_ancestral_states(values: np.ndarray, tree: PhylogeneticTree) -> np.ndarray:
    """Return the (nodes, d) maximum-likelihood state of each node, from (tips, d) values."""
    return compute_ancestral_weights(tree) @ values


def compute_ancestral_weights(tree: PhylogeneticTree) -> np.ndarray:
    """Return (nodes, tips) weights that give each node's state as a weighted mean of the tips."""
    whitening = compute_whitening_matrix(tree.tip_covariance)
    precision = whitening @ whitening
    root_weights = precision.sum(0) / precision.sum()
    weights = tree.shared_branch_lengths @ precision
    return weights + np.outer(1 - weights.sum(1), root_weights)


def _scale_columns(columns: np.ndarray) -> np.ndarray:
    return columns / np.maximum(np.sqrt(np.square(columns).mean(0)), 1e-300)


def _sum_squares(columns: np.ndarray) -> np.ndarray:
    """Return (1 + d,): the total sum of squares, then that of each of d `columns`."""
    sums = np.square(columns).sum(0)
    return np.r_[sums.sum(), sums]


def _build_test_result(
    observed: np.ndarray, null_statistics: list[np.ndarray]
) -> PermutationTestResult:
    null = np.array(null_statistics)
    p = compute_p_values(null, observed)
    return PermutationTestResult(
        observed, p, np.r_[p[0], compute_p_values(null[:, 1:].max(1, keepdims=True), observed[1:])]
    )
