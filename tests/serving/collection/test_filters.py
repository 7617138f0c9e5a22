"""Parsing and evaluation of `where` filters."""

import numpy as np
import pyarrow as pa
import pytest

from catalog.labels.encoding import encode_labels
from catalog.labels.items import Items
from catalog.labels.label_matrix import LabelMatrix
from catalog.labels.type_inference import parse_label_column
from catalog.runtime.errors import UserError
from serving.collection.conditions import SegmentColumn
from serving.collection.filters import parse_conditions

TABLE = {"site": ["a=b", "north", None, "7"], "year": [1, 2, 2, None], "x=y": [0.1, 1.0, 2.5, 1.0]}
ITEMS = Items(
    [*"abcd"], LabelMatrix.create_empty(4), pa.table(TABLE), np.arange(4), np.full(4, "train")
)


def evaluate_filter(items, where):
    column_types = {field.name: field.type for field in items.columns.schema}
    conditions = parse_conditions(where, column_types, items.labels.columns)
    masks = [
        condition.compute_mask(SegmentColumn(items.columns[condition.column]))
        for condition in conditions
    ]
    return np.all([np.ones(len(items), bool), *masks], 0)


@pytest.mark.parametrize(
    ("where", "rows"),
    [
        ((), [0, 1, 2, 3]),
        ("site=a=b", [0]),
        ("site=", [2]),
        (["year=1", "year=2", "x=y=1"], [1]),
        ("x=y=0.1", [0]),
        ("year=true", [0]),
        ({"site": [7, "north"]}, [1, 3]),
        ({"year": None}, [3]),
        ({"x=y": {">": 0.1, "lte": 1}}, [1, 3]),
        (["year >= 2", "x=y<2"], [1]),
        ({"year": range(2, 9), "site": {"not": [None]}}, [1]),
        (["site!=north", "site!=7"], [0, 2]),
    ],
)
def test_filter_values_are_cast_to_column_type(where, rows):
    assert np.flatnonzero(evaluate_filter(ITEMS, where)).tolist() == rows


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("site", "COLUMN=VALUE"),
        ("sit=a", "'site'"),
        ("year=x", "holds integers"),
        ("site>3", "cannot be compared"),
        ("site>2021-01-01", "holds 'a=b'"),
        ({"year": {}}, "has no value"),
        ({"site": {"all": []}}, "has no value"),
        ({"year": {"about": 2}}, "Unknown filter operator 'about'"),
        ({"site": {"all": [*map(str, range(999))]}}, "up to 256"),
    ],
)
def test_invalid_filter_is_rejected(where, message):
    with pytest.raises(UserError, match=message):
        evaluate_filter(ITEMS, where)


def test_filtered_search_matches_filtered_ranking(model, paths):
    ranking = [hit.id for hit in model.search(paths[0], 999) if hit.columns["split"] == "test"]
    assert [hit.id for hit in model.search(paths[0], 5, where={"split": "test"})] == ranking[:5]


@pytest.mark.parametrize(
    ("where", "rows"),
    [
        ("re\u0301gion=Que\u0301bec", [0]),
        ({"re\u0301gion": " Que\u0301bec\u00a0"}, [0]),
        ("sex = F", [0, 1]),
        ("gene=Aa", [0]),
        ("région=québec", [1]),
    ],
)
def test_text_values_are_normalised(where, rows):
    table = {"région": ["Québec", "québec", ""], "sex": [*"FfM"], "gene": ["Aa", "aa", "AA"]}
    sources = {
        name: (table[name], parse_label_column(name, table[name])) for name in ("sex", "gene")
    }
    items = Items(
        [*"abc"], encode_labels(3, sources, []), pa.table(table), np.arange(3), ITEMS.split
    )
    assert np.flatnonzero(evaluate_filter(items, where)).tolist() == rows


@pytest.mark.parametrize("is_label", [True, False])
@pytest.mark.parametrize(
    ("value", "rows"), [("person", [0, 1, 3]), ("car|person", [0]), ("son", []), ("car", [0])]
)
def test_filter_matches_tag_in_list(is_label, value, rows):
    values = ["car|person", "person", "", '["dog", "person"]']
    labels = encode_labels(
        4, {"tags": (values, parse_label_column("tags", values))} if is_label else {}, []
    )
    items = Items(ITEMS.files, labels, pa.table({"tags": values}), ITEMS.groups, ITEMS.split)
    assert np.flatnonzero(evaluate_filter(items, {"tags": value})).tolist() == rows
    combined_filter = {"tags": {"all": [value, "person"], "not": "dog"}}
    expected = [row for row in rows if row < 2]
    assert np.flatnonzero(evaluate_filter(items, combined_filter)).tolist() == expected


def test_dates_and_large_integers_are_compared_exactly():
    dates = ["2021-03-30", "2021-03-31T23:59", None, "2021-04-01 00:00"]
    table = pa.table({"day": dates, "time": [2**60 + offset for offset in range(4)]})
    items = Items(ITEMS.files, ITEMS.labels, table, ITEMS.groups, ITEMS.split)
    assert evaluate_filter(items, "day<=2021-03-31").tolist() == [True, True, False, False]
    assert evaluate_filter(items, f"time>{2**60 + 2}").tolist() == [False, False, False, True]


@pytest.mark.parametrize(
    ("times", "where", "expected"),
    [
        (["2021-03-31T23:00-05:00", "2021-04-01 05:00+0200"], "t>2021-04-01T03:30Z", [True, False]),
        (["2021-03-31 22:00Z", "2021-03-31 21:59:59Z"], "t>=2021-04-01T00:00+02:00", [True, False]),
        (["2021-03-31T10:00Z", "2021-03-31T10:01+09"], "t<=2021-03-31 10:00:00", [True, False]),
        (["2021-03-31", "2021-03-30"], "t>=2021-03-31T00:00", [True, False]),
        (["2021-03", "2021-02"], "t>=2021-03-01", [True, False]),
    ],
)
def test_times_are_compared_across_zones_and_precisions(times, where, expected):
    [condition] = parse_conditions(where, {"t": pa.string()}, ())
    column = SegmentColumn(pa.chunked_array([[*times, None]]))
    assert condition.compute_mask(column).tolist() == [*expected, False]


def test_zoned_bound_is_rejected_for_local_times():
    [condition] = parse_conditions("t>2021-03-31T10:00Z", {"t": pa.string()}, ())
    with pytest.raises(UserError, match="Omit the bound's time zone"):
        condition.compute_mask(SegmentColumn(pa.chunked_array([["2021-03-31T11:00"]])))


def test_label_filter_matches_width_variants():
    values = ["red", "ｒｅｄ", "red", "blue"]
    labels = encode_labels(4, {"colour": (values, parse_label_column("colour", values))}, [])
    items = Items(ITEMS.files, labels, pa.table({"colour": values}), ITEMS.groups, ITEMS.split)
    assert evaluate_filter(items, "colour=red").tolist() == [True, True, True, False]


def test_tag_lists_support_mixed_separators():
    values = ["Person,zebra", "car;person", "car|dog", "Paris, France"]
    training_values = ["person|zebra", "car|dog", "Paris, France", "dog"]
    labels = encode_labels(
        4, {"tags": (training_values, parse_label_column("tags", training_values))}, []
    )
    items = Items(ITEMS.files, labels, pa.table({"tags": values}), ITEMS.groups, ITEMS.split)
    rows_by_tag = {"person": [0, 1], "car": [1, 2], "Paris": [], "Paris, France": [3]}
    for tag, rows in rows_by_tag.items():
        assert np.flatnonzero(evaluate_filter(items, {"tags": tag})).tolist() == rows
