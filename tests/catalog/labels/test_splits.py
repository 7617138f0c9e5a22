"""Group-aware validation splits and folds."""

import numpy as np
import pyarrow as pa
import pytest

from catalog.labels.items import Items
from catalog.labels.label_matrix import LabelMatrix
from catalog.labels.splits import assign_folds, ensure_validation_split
from catalog.runtime.errors import UserError


def make_items(groups, split=None):
    count = len(groups)
    split = np.array(split or ["train"] * count)
    return Items(
        [""] * count, LabelMatrix.create_empty(count), pa.table({}), np.array(groups), split
    )


def test_any_fraction_keeps_groups_intact_and_both_splits_non_empty():
    rng = np.random.default_rng(0)
    for seed in range(50):
        groups = [0, 1, *rng.integers(0, 12, rng.integers(0, 40)), 99]
        items = make_items(groups, ["train"] * (len(groups) - 1) + ["test"])
        split = ensure_validation_split(items, rng.choice([0, 0.1, 0.5, 1]), seed).split
        assert set(split[:-1]) == {"train", "validation"} and split[-1] == "test"
        assert len(set(zip(groups, split, strict=True))) == len(set(groups))


def test_validation_size_and_seed_determinism():
    first, repeated, reseeded = (
        ensure_validation_split(make_items(range(30)), 0.1, seed) for seed in (0, 0, 1)
    )
    assert len(first.get_split_rows("validation")) == 3
    assert first.split.tolist() == repeated.split.tolist() != reseeded.split.tolist()


def test_explicit_validation_split_is_preserved():
    split = ["train", "validation", "train"]
    assert ensure_validation_split(make_items(range(3), split), 0.9, 0).split.tolist() == split


@pytest.mark.parametrize("split", [["train", "train"], ["test", "test"]])
def test_insufficient_training_data_is_rejected(split):
    with pytest.raises(UserError, match=r"[Tt]rain"):
        ensure_validation_split(make_items([0, 0], split), 0.1, 0)


def test_folds_are_balanced_and_keep_groups_intact():
    folds = assign_folds(np.repeat(np.arange(20) * 7, 2), 5, seed=0)
    assert np.bincount(folds).tolist() == [8] * 5
    assert (folds[::2] == folds[1::2]).all()
