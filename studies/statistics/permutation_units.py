"""Reduce images that share specimens or groups to exchangeable units for permutation tests."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from catalog.runtime.errors import UserError

GROUP_SIZE_QUANTILE = 0.1
"""The fraction of a class's smallest groups that may be dropped rather than limit every mean."""


@dataclass(frozen=True)
class PermutationUnits:
    """A table of values, design and covariates with one row per unit."""

    table: np.ndarray
    """(n, columns)"""
    design_columns: slice
    """The centred columns of `table` that encode the tested variable."""
    groups: np.ndarray
    is_within_groups: bool = False
    """Whether rows are deviations from their group's mean, permuted only within that group."""
    unit_name: str = "image"
    images_per_unit: int = 1
    """The number of images averaged in each row."""

    def varies_within(self, keys: np.ndarray) -> bool:
        """Return whether over half of the design's variance is among rows with equal `keys`."""
        design = self.table[:, self.design_columns]
        return bool(
            np.square(_subtract_key_means(design, keys)).mean(0).sum() > design.var(0).sum() / 2
        )

    def reduce_by_key(
        self, keys: np.ndarray, unit_name: str, rng: np.random.Generator
    ) -> "PermutationUnits":
        """Centre within `keys` if the design mostly varies within them, else average by key."""
        if self.varies_within(keys):
            return self.centre_within_keys(keys)
        return self.average_by_key(keys, unit_name, rng)

    def centre_within_keys(self, keys: np.ndarray) -> "PermutationUnits":
        """Subtract each key's mean from its rows, and drop keys that have only one row."""
        key_indices = _encode_keys(keys)
        is_repeated = np.bincount(key_indices)[key_indices] > 1
        table = _subtract_key_means(self.table, keys)[is_repeated]
        return replace(self, table=table, groups=keys[is_repeated], is_within_groups=True)

    def average_by_key(
        self, keys: np.ndarray, unit_name: str, rng: np.random.Generator
    ) -> "PermutationUnits":
        """Return one row per key: the mean of a random sample of its rows.

        All samples have the same size, because a mean of fewer rows is noisier and so not
        exchangeable. Keys with too few rows are dropped.
        """
        key_indices = _encode_keys(keys)
        sizes = np.bincount(key_indices)
        if sizes.max() == 1:
            return self
        is_high = _compute_key_means(self.table[:, self.design_columns], keys) > 0
        class_sizes = [sizes[mask] for mask in (*is_high.T, *~is_high.T) if mask.any()]
        size = int(
            min(np.quantile(counts, GROUP_SIZE_QUANTILE, method="lower") for counts in class_sizes)
        )
        order = np.lexsort((rng.random(len(keys)), key_indices))
        sample_rows = order[(np.cumsum(sizes) - sizes)[sizes >= size, None] + np.arange(size)]
        table, groups = self.table[sample_rows].mean(1), self.groups[sample_rows[:, 0]]
        count = self.images_per_unit * size
        return replace(self, table=table, groups=groups, unit_name=unit_name, images_per_unit=count)


def shuffle_by_group(groups: np.ndarray, seed: int) -> np.ndarray:
    """Return a random order of the (n,) rows in which each group's rows are contiguous."""
    group_ranks = np.random.default_rng(seed).permutation(groups.max(initial=0) + 1)
    return np.argsort(group_ranks[groups], kind="stable")


def build_permutation_units(
    values: np.ndarray,
    design: np.ndarray,
    covariates: np.ndarray,
    groups: np.ndarray,
    specimens: np.ndarray | None,
    image_names: Sequence[str],
    seed: int,
) -> PermutationUnits:
    """Return exchangeable units of the centred (n, d) values, design and covariates.

    The design and covariates are also scaled to unit variance. Raise UserError if `specimens` and
    `groups` are crossed in a way that cannot be tested.
    """
    start, stop = np.cumsum([values.shape[1], design.shape[1]])
    table = np.hstack([values, design, covariates], dtype=np.float64)
    # Centring a constant column leaves rounding error, which scaling would amplify.
    table = (table - table.mean(0)) * (np.ptp(table, axis=0) > 0)
    table[:, start:] /= np.maximum(table[:, start:].std(0), 1e-300)
    images = PermutationUnits(table, slice(start, stop), groups)
    return _make_exchangeable(images, groups if specimens is None else specimens, image_names, seed)


def _make_exchangeable(
    images: PermutationUnits, specimens: np.ndarray, names: Sequence[str], seed: int
) -> PermutationUnits:
    """Reduce `images` to exchangeable rows, first by specimen and then by group.

    A variable that varies mostly between groups is tested on group means. One that varies mostly
    within groups is tested on deviations from those means. The same rule is applied to specimens
    first, which leaves either one row per specimen or no comparison between specimens.
    """
    rng = np.random.default_rng([seed, 1])
    specimens, groups = _encode_keys(specimens), _encode_keys(images.groups)
    cells = _encode_keys(specimens * (groups.max() + 1) + groups)
    if cells.max() in (specimens.max(), groups.max()):
        # The groupings are nested, and `cells` equals the finer one.
        coarser = groups if groups.max() <= specimens.max() else specimens
        unit_name = "group mean" if coarser.max() == cells.max() else "specimen mean"
        units = replace(images, groups=coarser).reduce_by_key(cells, unit_name, rng)
        if units.is_within_groups:
            return units
        return units.reduce_by_key(units.groups, "group mean", rng)
    if images.varies_within(cells):
        return images.centre_within_keys(cells)
    sizes = np.bincount(cells)
    is_balanced = len(sizes) == (specimens.max() + 1) * (groups.max() + 1) and np.ptp(sizes) == 0
    if is_balanced and not images.varies_within(specimens):
        # The design is fully crossed and balanced, so groups shift every specimen mean equally.
        return replace(images, groups=specimens).average_by_key(specimens, "specimen mean", rng)
    first_rows = np.unique(specimens, return_index=True)[1][specimens]
    conflict = int(np.argmax(groups != groups[first_rows]))
    first_name, second_name = (
        names[row] if names else f"row {row + 1}" for row in (first_rows[conflict], conflict)
    )
    raise UserError(
        f"{first_name} and {second_name} show one specimen but are in different groups. Correct "
        "the group column or, if specimens do change groups, pass it as --covariate instead"
    )


def _encode_keys(keys: np.ndarray) -> np.ndarray:
    return np.unique(keys, return_inverse=True)[1]


def _compute_key_means(table: np.ndarray, keys: np.ndarray) -> np.ndarray:
    numbers = _encode_keys(keys)
    members = sparse.csr_array((np.ones(len(keys)), (numbers, np.arange(len(keys)))))
    return members @ table / np.bincount(numbers)[:, None]


def _subtract_key_means(table: np.ndarray, keys: np.ndarray) -> np.ndarray:
    return table - _compute_key_means(table, keys)[_encode_keys(keys)]
