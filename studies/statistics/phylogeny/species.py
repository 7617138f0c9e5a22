"""Match images to the tips of a tree, and average them by species."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from catalog.runtime.errors import UserError, format_list
from studies.statistics.phylogeny.brownian import compute_whitening_matrix
from studies.statistics.phylogeny.trees import MAX_TIPS, PhylogeneticTree, normalise_tip_name
from studies.statistics.variables import Variable, VariableSet

MIN_TIPS, NO_TIP = 5, -1


@dataclass(frozen=True)
class SpeciesMapping:
    """The assignment of images to the tips of a tree, by the species names in `column`."""

    tree: PhylogeneticTree
    """Pruned to the tips that have images."""
    column: str
    tip_indices: np.ndarray
    """(n,) each image's index among the tree's tips, or NO_TIP."""
    specimens: np.ndarray
    tips_without_images: list[str]
    species_without_tips: list[str]

    @classmethod
    def match_tips(
        cls, tree: PhylogeneticTree, variables: VariableSet, column: str, specimens: np.ndarray
    ) -> "SpeciesMapping":
        """Match the values of `column` to tip names. By default use the column that matches most.

        Raise UserError unless MIN_TIPS to MAX_TIPS tips match and their covariance is invertible.
        """
        tip_names = {normalise_tip_name(name): name for name in tree.names if name}
        candidates = (
            [variables.find_variable(column, is_identifier=True)]
            if column
            else variables.list_categorical_variables()
        )
        columns = [
            [None if value is None else _format_value(value) for value in variable.list_values()]
            for variable in candidates
        ]
        matches = [
            {normalise_tip_name(value) for value in set(values) if value} & tip_names.keys()
            for values in columns
        ]
        if (count := max(map(len, matches), default=0)) < MIN_TIPS:
            subject = f"Column {column!r} matches {count}" if column else "No column matches enough"
            raise UserError(
                f"{subject} of the tree's tips, such as {format_list(tip_names.values(), 3)}, and "
                f"{MIN_TIPS} are needed. Pass the species column as --tip-column."
            )
        if count > MAX_TIPS:
            raise UserError(f"{count:,} species exceed the limit of {MAX_TIPS:,}. Prune the tree.")
        best = [*map(len, matches)].index(count)
        subtree = tree.prune_to_tips({tip_names[key] for key in matches[best]})
        compute_whitening_matrix(subtree.tip_covariance)
        tips = enumerate(subtree.tip_nodes)
        indices = {normalise_tip_name(subtree.names[node]): index for index, node in tips}
        names = columns[best]
        tip_indices = np.array([indices.get(normalise_tip_name(n or ""), NO_TIP) for n in names])
        unused = sorted(name for key, name in tip_names.items() if key not in indices)
        missing = {name for name in names if name and normalise_tip_name(name) not in indices}
        return cls(subtree, candidates[best].name, tip_indices, specimens, unused, sorted(missing))

    @property
    def tip_names(self) -> list[str]:
        return [self.tree.names[node] for node in self.tree.tip_nodes]

    def compute_species_means(
        self, values: np.ndarray, row_mask: np.ndarray | bool = True
    ) -> np.ndarray:
        """Return (tips, d) means of (n, d) `values` in `row_mask`, or NaN where all are missing.

        Specimens have equal weight, whatever their number of images.
        """
        rows = np.flatnonzero((self.tip_indices != NO_TIP) & row_mask)
        _, indices, sizes = np.unique(self.specimens[rows], return_inverse=True, return_counts=True)
        shape = len(self.tree.tip_nodes), len(values)
        weights = sparse.csr_array((1 / sizes[indices], (self.tip_indices[rows], rows)), shape)
        totals = weights @ np.isfinite(values).astype(float)
        return weights @ np.nan_to_num(values) / np.where(totals > 0, totals, np.nan)

    def varies_within(self, variable: Variable) -> bool:
        """Return whether over half of the variance of `variable` is within species."""
        rows = variable.known_mask & (self.tip_indices != NO_TIP)
        design = variable.build_design_matrix()
        deviations = (design - self.compute_species_means(design, rows)[self.tip_indices])[rows]
        return bool(np.square(deviations).mean(0).sum() > design[rows].var(0).sum() / 2)

    def regress_out_covariates(
        self, values: np.ndarray, covariates: list[Variable], test_variables: list[Variable]
    ) -> np.ndarray:
        """Return (n, d) `values` minus the within-species effects of `covariates`.

        The effects are estimated jointly with those of `test_variables`, which are not removed.
        """
        if not covariates:
            return values
        design = np.hstack([covariate.build_design_matrix() for covariate in covariates])
        test_designs = [variable.build_design_matrix() for variable in test_variables]
        has_tip = self.tip_indices != NO_TIP
        is_known = np.all([covariate.known_mask for covariate in covariates], 0) & has_tip
        is_complete = np.all([is_known, *(variable.known_mask for variable in test_variables)], 0)
        adjusted = np.full(values.shape, np.nan)
        for column, raw in zip(adjusted.T, values.T, strict=True):
            if (rows := is_complete & np.isfinite(raw)).any():
                table = np.column_stack([design, *test_designs, raw])
                centred = (table - self.compute_species_means(table, rows)[self.tip_indices])[rows]
                slopes = np.linalg.lstsq(centred[:, :-1], centred[:, -1])[0][: design.shape[1]]
                effects = (design[is_known] - design[rows].mean(0)) @ slopes
                column[is_known] = raw[is_known] - effects
        return adjusted


def _format_value(value: str | float) -> str:
    return value if isinstance(value, str) else f"{value:.15g}"
