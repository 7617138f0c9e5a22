"""Remove the effects of imaging conditions from comparisons between species."""

import numpy as np
from scipy.sparse.csgraph import connected_components

from catalog.runtime.errors import UserError
from studies.statistics.comparison.effects import group_by_missing_pattern
from studies.statistics.phylogeny.brownian import compute_whitening_matrix
from studies.statistics.phylogeny.species import NO_TIP, SpeciesMapping
from studies.statistics.variables import Variable

MIN_RESIDUAL_DOF = 3


def has_within_species_variation(species: SpeciesMapping, variable: Variable) -> bool:
    """Return whether any species has two different values of `variable`."""
    rows = variable.known_mask & (species.tip_indices != NO_TIP)
    pairs = np.unique(np.column_stack([species.tip_indices, variable.values])[rows], axis=0)
    return len(pairs) > len(np.unique(pairs[:, 0]))


def merge_linked_batches(species: SpeciesMapping, batch: Variable) -> Variable:
    """Return `batch` with the classes that share a species merged, transitively.

    Differences among merged classes can be estimated within species. The remaining ones cannot.
    """
    has_tip, batch_indices = species.tip_indices != NO_TIP, batch.values.astype(int)
    incidence = np.zeros((len(species.tip_names), len(batch.classes)))
    incidence[species.tip_indices[has_tip], batch_indices[has_tip]] = 1
    count, components = connected_components(incidence.T @ incidence, directed=False)
    values = np.where(has_tip, components[batch_indices], np.nan)
    return Variable(batch.name, values, tuple(map(str, range(count))))


def regress_out_between_species(
    species: SpeciesMapping, means: np.ndarray, variable: Variable
) -> np.ndarray:
    """Return (tips, d) `means` minus the PGLS effect of `variable` (Revell 2009).

    A column is NaN if the fit leaves under MIN_RESIDUAL_DOF degrees of freedom. Raise UserError if
    every column is.
    """
    design = species.compute_species_means(variable.build_design_matrix())
    adjusted = np.full(means.shape, np.nan)
    for tips, columns in group_by_missing_pattern(means):
        if len(tips) <= MIN_RESIDUAL_DOF:
            continue
        centred, values = design[tips] - design[tips].mean(0), means[np.ix_(tips, columns)]
        whitening = compute_whitening_matrix(species.tree.tip_covariance[np.ix_(tips, tips)])
        predictors = whitening @ np.column_stack([np.ones(len(tips)), centred])
        slopes, _, rank, _ = np.linalg.lstsq(predictors, whitening @ values, rcond=1e-10)
        if len(tips) - rank >= MIN_RESIDUAL_DOF:
            adjusted[np.ix_(tips, columns)] = values - centred @ slopes[1:]
    if np.isnan(adjusted).all():
        raise UserError(f"the species and {variable.name} cannot be told apart")
    return adjusted
