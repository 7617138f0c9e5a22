"""A specimen id column groups images by default, and other columns do not."""

import numpy as np
import pytest

from catalog.labels.splits import ensure_validation_split
from catalog.sources.dataset import LabelSettings, read_items

FILES = [f"{row}.png" for row in range(24)]
PAIRED_IDS = [f"m{row // 2}" for row in range(24)]
PAIRED_GROUPS, UNIQUE_GROUPS = [row // 2 for row in range(24)], [*range(24)]


@pytest.fixture
def read_columns(read_dataset):
    """Return a function that reads FILES with a table of `columns`, a mapping of 24 values each."""

    def read_items_with_columns(columns, /, **settings):
        rows = [["file", *columns], *zip(FILES, *columns.values(), strict=True)]
        table = "\n".join(",".join(map(str, row)) for row in rows)
        items = read_dataset(table, FILES, **settings).items
        return items.take(np.array([items.files.index(file) for file in FILES]))

    return read_items_with_columns


def list_groups(items):
    """Return the group ids, renumbered in order of first occurrence."""
    indices = {}
    return [indices.setdefault(group, len(indices)) for group in items.groups.tolist()]


@pytest.mark.parametrize(
    "header",
    [
        *("specimen", "Specimen ID", "specimenID", "specimen_no.", "Specimen #", "id_specimen"),
        *("individual", "ind_id", "voucher", "dwc:catalogNumber", "occurrenceID", "organismID"),
        *("animal_id", "fish", "Bird no", "sample_id", "ID"),
    ],
)
def test_specimen_header_groups_images_and_is_not_a_label(read_columns, header):
    items = read_columns({header: PAIRED_IDS})
    assert list_groups(items) == PAIRED_GROUPS
    assert not items.labels.columns


@pytest.mark.parametrize(
    ("header", "values"),
    [
        ("specimen", ["pinned", "spread"] * 12),
        ("voucher", ["yes", "no"] * 12),
        ("specimen", [0, 1] * 12),
        ("specimen_id", ["unknown", "?", "-"] * 8),
        ("specimen_count", PAIRED_GROUPS),
        ("individualCount", PAIRED_GROUPS),
        ("site_id", PAIRED_IDS),
        ("fish", ["cod", "eel", "ray", "dab", "gar", "koi"] * 4),
        ("fish", [1, 2, 3] * 8),
    ],
)
def test_other_columns_do_not_group_images(read_columns, header, values):
    assert list_groups(read_columns({header: values})) == UNIQUE_GROUPS


def test_most_specific_repeated_id_is_used(read_columns):
    unique_ids = [f"x{row}" for row in range(24)]
    items = read_columns({"occurrenceID": unique_ids, "organismID": PAIRED_IDS})
    assert list_groups(items) == PAIRED_GROUPS
    items = read_columns({"specimen": unique_ids, "sample_id": PAIRED_IDS})
    assert list_groups(items) == UNIQUE_GROUPS


def test_numbers_that_restart_in_each_species_are_distinct_specimens(read_columns):
    columns = {"individual": [row // 2 % 6 for row in range(24)], "species": "a" * 12 + "b" * 12}
    assert list_groups(read_columns(columns)) == PAIRED_GROUPS


def test_one_wrong_species_does_not_separate_a_specimen(read_columns):
    columns = {"individual": PAIRED_IDS, "species": "a" * 11 + "b" * 13}
    assert list_groups(read_columns(columns)) == PAIRED_GROUPS


@pytest.mark.parametrize("settings", [{"columns": ["specimen"]}, {"group_column": "file"}])
def test_explicit_column_roles_override_inference(read_columns, settings):
    assert list_groups(read_columns({"specimen": PAIRED_IDS}, **settings)) == UNIQUE_GROUPS


def test_specimen_in_two_declared_splits_moves_to_test(read_columns):
    items = read_columns({"specimen": PAIRED_IDS, "split": ["test", *["train"] * 23]})
    split = ensure_validation_split(items, 0.3, 0).split.tolist()
    assert split[:2] == ["test", "test"] and split.count("test") == 2
    assert split[::2] == split[1::2] and "validation" in split


@pytest.mark.parametrize(("name", "column"), [("butterflies", "specimen"), ("guppies", "fish")])
def test_default_groups_of_real_tables_equal_explicit_groups(shared_data, name, column):
    images, table = shared_data / name / "images", str(shared_data / name / "labels.csv")
    actual = read_items(images, LabelSettings(table=table)).items
    expected = read_items(images, LabelSettings(table=table, group_column=column)).items
    assert actual.groups.tolist() == expected.groups.tolist()
    assert actual.groups.max() < len(actual) - 1
