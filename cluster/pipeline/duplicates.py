"""Group the preprocessed images that show one specimen, so that they share a split."""

from dataclasses import replace

import numpy as np
import safetensors.numpy

from catalog.labels.items import Items
from catalog.labels.specimens import merge_groups_by_key, read_text_column
from catalog.labels.splits import assign_group_splits, merge_groups
from catalog.preprocessing.dataset import PreprocessedDataset
from catalog.runtime.atomic import write_arrays
from catalog.runtime.errors import format_list
from catalog.runtime.progress import Progress
from index.audit.leaks import find_duplicate_findings

DUPLICATES_FILE = "duplicates.safetensors"
"""A cache in the preprocessed dataset's directory, which is cleared when its images change."""
MAX_COMPARED_IMAGES = 10_000
"""Comparing pixels takes 15 to 30 ms per image. Larger datasets compare only file digests."""


def group_duplicates(items: Items, preprocessed: PreprocessedDataset, progress: Progress) -> Items:
    """Return `items` with duplicates in one group, and each group in its most held-out split.

    The rows of `items` must match those of `preprocessed`.
    """
    digests = read_text_column(preprocessed.read_records(columns=["digest"]), "digest")
    groups = merge_groups_by_key(items.groups, digests)
    if len(items) <= MAX_COMPARED_IMAGES:
        groups = merge_groups(groups, _load_duplicate_pairs(preprocessed, progress))
    else:
        progress.log_message(
            f"With over {MAX_COMPARED_IMAGES:,} images, only identical files are grouped as "
            "duplicates. `eyespot audit` finds the others."
        )
    if groups is items.groups:
        return items
    is_merged = np.bincount(groups)[groups] > np.bincount(items.groups)[items.groups]
    split = assign_group_splits(items.split.codes, groups)
    message = (
        f"{is_merged.sum():,} images are duplicates or repeated photographs, and count as "
        f"{len(np.unique(groups[is_merged])):,} specimens in splits and tests. `eyespot audit` "
        "lists them."
    )
    if moved_files := items.files.filter(split != items.split):
        message += (
            f" To prevent leakage, these moved to their specimen's test or validation split "
            f"({len(moved_files):,}): {format_list(moved_files)}."
        )
    progress.log_message(message)
    return replace(items, groups=groups, split=split)


def _load_duplicate_pairs(preprocessed: PreprocessedDataset, progress: Progress) -> np.ndarray:
    """Return the (pairs, 2) rows that the audit reports as duplicates, computing them once."""
    path, plan = preprocessed.directory / DUPLICATES_FILE, preprocessed.manifest.preparation
    if not path.exists():
        thumbnails = preprocessed.read_thumbnails()
        findings = find_duplicate_findings(
            thumbnails.__getitem__,
            np.zeros(len(thumbnails), np.uint8),
            bool(plan.cut or plan.atlas),
            progress,
        )
        pairs = np.array([(finding.row, finding.other_row) for finding in findings], np.int64)
        write_arrays(path, {"rows": pairs.ravel()})
    return safetensors.numpy.load(path.read_bytes())["rows"].reshape(-1, 2)
