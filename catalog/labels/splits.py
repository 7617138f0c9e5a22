"""Assign images to train, validation and test splits, keeping each group in one split."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import numpy as np
import scipy

from catalog.labels.items import SPLITS, TRAIN, VALIDATION, Items, SplitArray
from catalog.labels.text import normalise_header
from catalog.runtime.errors import UserError

UNASSIGNED_SPLIT = -1
SPLIT_HEADER_PATTERN = re.compile(r".*(split|subset|partition)|(data|image)?set|fold|usage")
"""Matches the normalised names that split columns conventionally have."""
_SPLIT_NAME_PATTERN = re.compile(
    r"(?:(train|training|trainval|trn)|(val|valid|validation|validate|dev)"
    r"|(test|testing|tst|hold[ _-]?out|held[ _-]?out))[ _-]?(?:set|data|\d{4})?",
    re.IGNORECASE,
)


def parse_split_name(text: str) -> str:
    """Return the split that the value or directory name `text` denotes, or "" if none."""
    match = _SPLIT_NAME_PATTERN.fullmatch(text)
    return SPLITS[match.lastindex - 1] if match and match.lastindex else ""


def list_split_columns(distinct_values: Mapping[str, Collection[str]]) -> list[str]:
    """Return the column named "split", or else every column whose values declare splits.

    Such a column holds only split names. It also has a conventional name, or both training and
    held-out rows.
    """
    if names := [name for name in distinct_values if normalise_header(name) == "split"]:
        return names
    for name, values in distinct_values.items():
        if all(map(parse_split_name, filter(None, values))):
            splits = set(map(parse_split_name, filter(None, values)))
            has_split_header = SPLIT_HEADER_PATTERN.fullmatch(normalise_header(name))
            if splits > {TRAIN} or (splits and has_split_header):
                names.append(name)
    return names


def encode_splits(names: Iterable[str]) -> np.ndarray:
    """Return the (n,) int8 index in SPLITS of each of `names`, or UNASSIGNED_SPLIT for ""."""
    return np.fromiter(
        (SPLITS.index(name) if name else UNASSIGNED_SPLIT for name in names), np.int8
    )


def merge_groups(groups: np.ndarray, row_pairs: np.ndarray) -> np.ndarray:
    """Return (n,) group ids in which the two rows of each of the (pairs, 2) `row_pairs` are equal.

    Return `groups` itself if no pair connects two groups.
    """
    edges = groups[row_pairs]
    if not len(edges := edges[edges[:, 0] != edges[:, 1]]):
        return groups
    shape = (groups.max() + 1,) * 2
    graph = scipy.sparse.csr_array((np.ones(len(edges), bool), tuple(edges.T)), shape)
    components = scipy.sparse.csgraph.connected_components(graph, directed=False)[1]
    return components[groups].astype(np.int64)


def assign_group_splits(requested_codes: np.ndarray, groups: np.ndarray) -> SplitArray:
    """Assign each group to the most held-out split among its images' `requested_codes`."""
    group_codes = np.zeros(groups.max(initial=0) + 1, np.int8)
    np.maximum.at(group_codes, groups, requested_codes)
    return SplitArray(group_codes[groups])


def ensure_validation_split(items: Items, fraction: float, seed: int) -> Items:
    """Return `items` with a validation split, creating one if it has none.

    Move whole groups, about `fraction` of the training images. Raise UserError if there are no
    training images, or too few groups to hold one out.
    """
    rows = items.get_split_rows(TRAIN)
    _, group_indices, sizes = np.unique(items.groups[rows], return_inverse=True, return_counts=True)
    if not len(rows):
        raise UserError(
            "There are no training images: all are in the test or validation split. Mark some as "
            "train, and check that no group or specimen has images in two splits."
        )
    if len(items.get_split_rows(VALIDATION)):
        return items
    if len(sizes) < 2:
        raise UserError(
            "Training needs two images from different groups, so that one can be held out for "
            "validation. Add images, or pass a --group-column that distinguishes specimens. "
            "Duplicates form one group unless labels.group_duplicates=false."
        )
    order = np.random.default_rng(seed).permutation(len(sizes))
    # Sort a group with more than half of the training images last, so that it is never held out.
    order = order[np.argsort(2 * sizes[order] > len(rows), kind="stable")]
    group_count = 1 + np.abs(np.cumsum(sizes[order[:-1]]) - fraction * len(rows)).argmin()
    split = items.split.codes.copy()
    split[rows[np.isin(group_indices, order[:group_count])]] = SPLITS.index(VALIDATION)
    return replace(items, split=SplitArray(split))


def assign_folds(groups: np.ndarray, fold_count: int, seed: int) -> np.ndarray:
    """Return the (n,) fold index of each image, keeping each of `groups` in one fold.

    With fewer groups than `fold_count`, the last folds are empty.
    """
    _, group_indices, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order = np.random.default_rng(seed).permutation(len(sizes))
    # Assign round-robin, largest group first, to balance the fold sizes.
    order = order[np.argsort(-sizes[order], kind="stable")]
    return (np.argsort(order) % fold_count)[group_indices]
