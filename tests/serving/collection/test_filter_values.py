"""Filters with mistyped values are rejected instead of matching nothing or everything."""

import shutil
from pathlib import Path

import pytest

import eyespot
from catalog.runtime.errors import UserError

FIXTURE_DIRECTORY = Path(__file__).parents[2] / "format" / "2"
ROWS = [
    {"tenant": "acme", "lot": "lot7", "day": "2021-03-31", "girth": 1.5, "marks": ["dot", "band"]},
    {"tenant": "globex", "lot": "lot7", "day": "2021-04-01", "girth": 2.5, "plot": "plot_A"},
    {"sex": "male", "stage": "adult", "aspect": "northeast", "taxon": "Heliconius erato"},
]


@pytest.fixture(scope="module")
def edited_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("filters") / "model"
    model = eyespot.load(shutil.copytree(FIXTURE_DIRECTORY / "model", directory))
    model.index.relabel(dict(zip(model.collection.ids, ROWS, strict=False)))
    return model


def count_hits(model, where):
    return len(model.search(FIXTURE_DIRECTORY / "moth0024.png", 99, where=where))


@pytest.mark.parametrize(
    ("where", "hit_count"),
    [
        ("tenant==acme", 1),
        ("girth == 2.5", 1),
        ({"tenant": {"==": "acme"}}, 1),
        ("tenant=initech", 0),
        (["tenant!=initech", "girth>0"], 2),
        ("lot=lot8", 0),
        ("plot=plot_B", 0),
        ("sex=female", 0),
        ("stage=subadult", 0),
        ("aspect=northwest", 0),
        ("taxon=Heliconius sara", 0),
        ("marks=band", 1),
        ("day>2021-03", 1),
        ("day=2020-02-29", 0),
        ("day<2021-04-01T12:00", 2),
    ],
)
def test_valid_filter_is_accepted(edited_model, where, hit_count):
    assert count_hits(edited_model, where) == hit_count


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("tenant!=acm", "Did you mean 'acme'"),
        ("sex!=mael", "Did you mean 'male'"),
        ("sex=malle", "Did you mean 'male'"),
        ("stage=adolt", "Did you mean 'adult'"),
        ("taxon=Heliconus eratto", "Did you mean 'Heliconius erato'"),
        ("taxon=Heliconiuserato", "Did you mean 'Heliconius erato'"),
        ("tenant=ACME", "Did you mean 'acme'"),
        ("plot=plot_a", "Did you mean 'plot_A'"),
        ({"tenant": ["acme", "globx"]}, "Did you mean 'globex'"),
        ({"marks": {"all": ["dot", "bnd"]}}, "Did you mean 'band'"),
        ("tenant!==acme", "Unknown 'tenant' value '=acme'"),
        ("tenant='acme'", "Did you mean 'acme'"),
        ("day=>2021-01-01", "Unknown 'day' value"),
        ("girth>nan", "finite number"),
        ("girth!=NaN", "finite number"),
        ({"girth": {"<": float("inf")}}, "finite number"),
        ("day>2021-13-45", "not a valid date"),
        ("day=2021-02-30", "not a valid date"),
        ("day<2021-03-31 25:00", "not a valid date"),
    ],
)
def test_mistyped_filter_is_rejected(edited_model, where, message):
    with pytest.raises(UserError, match=message):
        count_hits(edited_model, where)


@pytest.mark.parametrize("operator", ["=", "!="])
def test_unknown_class_of_label_column_is_rejected(edited_model, operator):
    name = edited_model.collection.segments[0].label_columns[0].name
    with pytest.raises(UserError, match=f"Unknown '{name}' value 'xyz'"):
        count_hits(edited_model, f"{name}{operator}xyz")


def test_column_without_values_matches_nothing(edited_model):
    edited_model.index.relabel({edited_model.collection.ids[0]: {"remark": None, "lot": "lot9"}})
    assert count_hits(edited_model, "remark=torn") == 0
    assert count_hits(edited_model, "remark=") == count_hits(edited_model, ())
