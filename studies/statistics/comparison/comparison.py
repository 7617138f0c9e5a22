"""Define a comparison: a tested variable, its covariates and the grouping of the images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from studies.statistics.association import (
    Association,
    compute_association,
    compute_orthonormal_basis,
)
from studies.statistics.permutation_units import build_permutation_units
from studies.statistics.variables import Variable


class Residuals(NamedTuple):
    """Values and design with the covariates regressed out, one row per independent unit."""

    values: np.ndarray
    design: np.ndarray
    covariates: np.ndarray
    """An orthonormal basis of the covariates."""
    strata: np.ndarray
    """Rows may be permuted only within a stratum."""
    degrees_of_freedom: int
    """The number of rows minus the number of strata and the rank of the covariates."""
    remaining_variance_fraction: float
    """The fraction of the design's variance left after adjustment, maximised over directions."""


@dataclass(frozen=True)
class Comparison:
    """A variable to test, its covariates, and the (n,) group and specimen index of each image."""

    variable: Variable
    covariates: Sequence[Variable]
    groups: np.ndarray
    specimens: np.ndarray
    image_names: Sequence[str]
    seed: int = 0

    def select_rows(self, rows: np.ndarray) -> "Comparison":
        variable = self.variable.select_rows(rows)
        covariates = [covariate.select_rows(rows) for covariate in self.covariates]
        names = [self.image_names[row] for row in rows]
        groups, specimens = self.groups[rows], self.specimens[rows]
        return Comparison(variable, covariates, groups, specimens, names, self.seed)

    def add_covariates(self, covariates: Sequence[Variable]) -> "Comparison":
        return replace(self, covariates=[*self.covariates, *covariates])

    def compute_association(
        self, values: np.ndarray, permutation_count: int, with_intervals: bool = True
    ) -> Association:
        """Test (n, blocks, columns) `values` against the variable, like levels of codes."""
        return compute_association(
            values, *self._arrays, permutation_count, self.seed, self.image_names, with_intervals
        )

    def compute_residuals(self, values: np.ndarray) -> Residuals:
        """Reduce (n, d) `values` to independent units and regress the covariates out."""
        units = build_permutation_units(values, *self._arrays, self.image_names, self.seed)
        table = units.table - units.table.mean(0)
        boundaries = [units.design_columns.start, units.design_columns.stop]
        unit_values, design, covariates = np.split(table, boundaries, axis=1)
        basis = compute_orthonormal_basis(covariates)
        unit_values, design_residuals, basis_residuals = (
            array - basis @ (basis.T @ array)
            for array in (unit_values, design, compute_orthonormal_basis(design))
        )
        fraction = float(np.linalg.eigvalsh(basis_residuals.T @ basis_residuals).max(initial=0))
        strata = units.groups if units.is_within_groups else np.zeros(len(table), int)
        dof = len(table) - len(set(strata)) - basis.shape[1]
        return Residuals(unit_values, design_residuals, basis, strata, dof, fraction)

    @property
    def _arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The design matrix, covariate matrix, groups and specimens."""
        matrices = [covariate.build_design_matrix() for covariate in self.covariates]
        covariates = np.hstack([np.zeros((len(self.groups), 0)), *matrices])
        return self.variable.build_design_matrix(), covariates, self.groups, self.specimens
