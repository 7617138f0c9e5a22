"""Measure convergent evolution between lineages (Stayton 2015)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from sklearn.metrics import euclidean_distances

from studies.statistics.association import compute_p_values
from studies.statistics.phylogeny.brownian import (
    compute_ancestral_weights,
    compute_whitening_matrix,
)
from studies.statistics.phylogeny.trees import PhylogeneticTree

MAX_SIMULATION_ELEMENTS = 3e8
"""The budget of node pairs over all simulations, so a large tree gets fewer simulations."""


class ConvergenceResult(NamedTuple):
    """Stayton's measures for every pair of tips, and their tests."""

    c2_distances: np.ndarray
    """(tips, tips) C2: the maximum past distance of two lineages minus their present distance."""
    c1_fractions: np.ndarray
    """(tips, tips) C1: C2 as a fraction of that maximum distance."""
    p_values: np.ndarray
    """(tips, tips) against the largest C2 of each simulation."""
    set_statistics: np.ndarray
    """(sets, 2): the mean C1 of each set of tips, and its p-value."""
    simulation_count: int


def compute_convergence(
    values: np.ndarray, tree: PhylogeneticTree, tip_sets: Sequence[np.ndarray], seed: int
) -> ConvergenceResult:
    """Test (tips, d) `values` for convergence, against Brownian motion at their estimated rates."""
    weights, tip_count = compute_ancestral_weights(tree), len(tree.tip_nodes)

    def measure_convergence(tip_values: np.ndarray) -> tuple[np.ndarray, np.ndarray, list[float]]:
        max_distances = _compute_max_distances(weights @ tip_values, tree)
        distances = euclidean_distances(tip_values)
        c2 = (max_distances - distances).clip(0)
        c1 = c2 / np.maximum(max_distances, 1e-300)
        return c2, c1, [c1[np.ix_(s, s)].sum() / (len(s) * (len(s) - 1)) for s in tip_sets]

    contrasts = compute_whitening_matrix(tree.tip_covariance) @ (values - weights[0] @ values)
    rates = np.linalg.svd(contrasts, compute_uv=False) / (tip_count - 1) ** 0.5
    cholesky, rng = np.linalg.cholesky(tree.tip_covariance), np.random.default_rng(seed)
    simulation_count = int(np.clip(MAX_SIMULATION_ELEMENTS // len(weights) ** 2, 39, 999))
    null_rows = []
    for _ in range(simulation_count):
        c2, _, means = measure_convergence(
            cholesky @ rng.standard_normal((tip_count, len(rates))) * rates
        )
        null_rows.append([c2.max(), *means])
    (c2, c1, means), null = measure_convergence(values), np.array(null_rows)
    p = (1 + simulation_count - np.searchsorted(np.sort(null[:, 0]), c2)) / (1 + simulation_count)
    set_statistics = np.column_stack([means, compute_p_values(null[:, 1:], np.array(means))])
    return ConvergenceResult(c2, c1, p, set_statistics, simulation_count)


def _compute_max_distances(states: np.ndarray, tree: PhylogeneticTree) -> np.ndarray:
    """Return the (tips, tips) maximum distance between nodes of two lineages since they split."""
    distances = euclidean_distances(states)
    for _ in range(2):
        for node, parent in enumerate(tree.parents[1:], 1):
            row = distances[node]
            np.maximum(row, distances[parent], out=row, where=~tree.descendant_matrix[node])
        distances = np.ascontiguousarray(distances.T)
    return distances[np.ix_(tree.tip_nodes, tree.tip_nodes)]
