"""Score how well each ladder level separates the values of the map's colour-by variable."""

import numpy as np
from scipy.stats import rankdata

from catalog.codes import LEVEL_NAMES
from catalog.labels.specimens import group_specimens
from index.vectors import get_space_vectors
from serving.explorer.colour_by import load_variable
from serving.explorer.sample import sample_map_rows
from serving.explorer.schemas import SeparationResponse
from serving.model.model import Model
from studies.statistics.variables import Variable

NEIGHBOUR_COUNT, MIN_GROUP_COUNT, MAX_SAMPLE_SIZE = 5, 10, 1500
PERMUTATION_COUNT = 99
"""A level must outscore the best level of every permutation, so p ≤ 0.01."""
MIN_LEAD_STANDARD_ERRORS = 3.0
"""Margin by which one level must lead another. It exceeds 2 because items share neighbours."""


def build_separation_response(model: Model, name: str) -> SeparationResponse:
    """Score each level for variable `name`, on up to `MAX_SAMPLE_SIZE` items with known values."""
    model.require_ladder()
    variable, collection = load_variable(model, name), model.collection
    sample = np.flatnonzero(variable.known_mask)
    sample = np.random.default_rng(0).permutation(sample)[:MAX_SAMPLE_SIZE]
    rows = sample_map_rows(collection)[sample]
    vectors = {space: get_space_vectors(space, collection.arrays)[rows] for space in LEVEL_NAMES}
    scores, best = compute_separation_scores(
        vectors, variable.select_rows(sample), group_specimens(collection.items)[0][rows]
    )
    return SeparationResponse(model=model.version, scores=scores, best=best)


def compute_separation_scores(
    vectors: dict[str, np.ndarray], variable: Variable, groups: np.ndarray
) -> tuple[dict[str, float], list[str]]:
    """Return the score of each (n, d) space in `vectors`, and the names of the best spaces.

    A score is 1 − (difference between neighbours) / (difference between any two items). The best
    spaces exceed chance and are not significantly worse than another. Neighbours come from other
    `groups`, unless the classes are the groups. Both results are empty if there are too few groups.
    """
    values = variable.values if variable.classes else rankdata(variable.values)
    if variable.classes and (values[:, None] != values)[groups[:, None] != groups].all():
        groups = np.arange(len(values))
    groups = np.unique(groups, return_inverse=True)[1]
    if not variable.has_variation or groups.max() + 1 < MIN_GROUP_COUNT:
        return {}, []
    nearest = np.stack([_find_neighbours(points, groups) for points in vectors.values()])

    def compute_errors(values: np.ndarray) -> np.ndarray:
        """Return (spaces, n) differences from neighbours, relative to that of a random pair."""
        deltas = values[nearest] - values[:, None]
        if variable.classes:
            frequencies = np.bincount(values.astype(int)) / len(values)
            errors, baseline = deltas != 0, 1 - frequencies @ frequencies
        else:
            errors, baseline = np.square(deltas), 2 * values.var()
        return errors.mean(-1) / baseline if baseline else np.ones(nearest.shape[:2])

    errors, rng = compute_errors(values), np.random.default_rng(0)
    null_error = min(
        compute_errors(_permute_groups(values, groups, rng)).mean(1).min()
        for _ in range(PERMUTATION_COUNT)
    )
    best = [
        space
        for space, error in zip(vectors, errors, strict=True)
        if error.mean() < null_error
        and not any(_is_significantly_positive(error - other, groups) for other in errors)
    ]
    return dict(zip(vectors, (1 - errors.mean(1)).tolist(), strict=True)), best


def _find_neighbours(points: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the (n, NEIGHBOUR_COUNT) rows of each point's nearest neighbours in other groups."""
    distances = np.square(points).sum(1) - 2 * points @ points.T
    distances[groups[:, None] == groups] = np.inf
    return np.argpartition(distances, NEIGHBOUR_COUNT)[:, :NEIGHBOUR_COUNT]


def _permute_groups(values: np.ndarray, groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Permute the groups, and resample each group's `values` from the group that replaces it."""
    sizes = np.bincount(groups)
    donors = rng.permutation(len(sizes))[groups]
    indices = (np.cumsum(sizes) - sizes)[donors] + rng.integers(sizes[donors])
    return values[np.argsort(groups)[indices]]


def _is_significantly_positive(differences: np.ndarray, groups: np.ndarray) -> bool:
    """Test whether the mean of (n,) `differences` exceeds 0, with one observation per group."""
    sums = np.bincount(groups, differences)
    return bool(sums.mean() > MIN_LEAD_STANDARD_ERRORS * sums.std(ddof=1) / np.sqrt(len(sums)))
