"""Space-separated tags, locale-dependent numbers and invalid values in numeric columns."""

import numpy as np
import pyarrow as pa
import pytest

from catalog.labels.tables import convert_arrow_table
from catalog.labels.type_inference import find_invalid_number
from catalog.runtime.errors import UserError
from catalog.sources.dataset import read_ground_truth
from dataset_helpers import get_label_lists
from studies.statistics.variables import VariableSet


def test_spaces_separate_tags_in_training_and_evaluation(read_dataset, tmp_path):
    dataset = read_dataset("file,tags\na,band\nb,band spot\nc,spot tail\n")
    assert get_label_lists(dataset) == [["band"], ["band", "spot"], ["spot", "tail"]]
    assert dataset.items.columns["tags"].to_pylist()[1] == "band|spot"
    (table := tmp_path / "truth.csv").write_text("file,tags\na,band tail\n")
    truth = read_ground_truth(tmp_path / "images", table, dataset.items.labels.columns)
    assert get_label_lists(truth)[0] == ["band", "tail"]


@pytest.mark.parametrize(
    "values", [("dog", "hot dog", "traffic light"), ("dark red", "pale red", "dark blue")]
)
def test_multiword_classes_are_not_split(read_dataset, values):
    dataset = read_dataset("file,labels\na,{}\nb,{}\nc,{}\n".format(*values))
    assert get_label_lists(dataset) == [[value] for value in values]


@pytest.mark.parametrize(
    ("value", "other_values", "expected"),
    [
        ("1.200", ("1,5", "2"), [1200, 950]),
        ("1,200", ("1,5", "2"), [1.2, 950]),
        ("1.200", ("1.5", "2"), [1.2, 950]),
        ("1.200", ("1,5", "2.5"), ["1.200", "950"]),
    ],
)
def test_other_columns_decide_the_decimal_mark(read_dataset, value, other_values, expected):
    table = "file;altitude;x\na;{};{}\nb;950;{}\n".format(value, *other_values)
    assert read_dataset(table).items.columns["altitude"].to_pylist()[:2] == expected


def test_typed_numbers_ignore_decimal_commas_in_text(read_dataset):
    dataset = read_dataset('[{"file": "a", "x": 1.234, "y": "1,5"}, {"file": "b", "x": 2}]')
    assert dataset.items.columns["x"].to_pylist() == [1.234, 2, None]


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_narrow_floats_keep_their_shortest_decimal_form(dtype):
    table = pa.table(
        {"id": ["a", "b"], "x": pa.array(dtype([0.1, 0]), mask=np.array([0, 1], bool))}
    )
    for legacy in (False, "1.13"):
        with np.printoptions(legacy=legacy):
            assert [*convert_arrow_table("t", table, []).columns["x"]] == ["0.1", ""]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["1.5", "2", "", "lost"], "lost"),
        (["1,5", "2,5", "3", "<0,1"], "<0,1"),
        (["0", "1", "2"] * 9 + ["lost"], "lost"),
        (["1,234", "5"], "1,234"),
        (["1", "2", "3", "adult"] * 5, ""),
        (["007", "8", "9"], ""),
        (["1.1", "1.10"], ""),
        (["red", "blue"], ""),
        (["", ""], ""),
    ],
)
def test_invalid_number_is_distinguished_from_classes(values, expected):
    assert find_invalid_number(values) == expected


def test_numeric_column_with_text_is_refused_as_a_variable(read_dataset):
    items = read_dataset("file,mass\na,1.5\nb,2\nc,lost\n").items
    assert not items.labels.columns
    with pytest.raises(UserError, match=r"'mass' holds numbers, but 'lost'"):
        VariableSet([items]).find_variable("mass")
    assert VariableSet([items]).compute_group_indices("mass").tolist() == [0, 1, 2]
