"""Tables and `columns=` values have the same size limits and the same tag syntax."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import eyespot
from catalog.labels.label_matrix import LabelColumn
from catalog.runtime.errors import UserError
from serving.collection.write import column_values
from serving.collection.write.arguments import read_new_items

FIXTURE_DIRECTORY = Path(__file__).parents[2] / "format" / "2"
IMAGE_PATH = FIXTURE_DIRECTORY / "moth0024.png"


@pytest.fixture
def stored_model(tmp_path):
    return eyespot.load(shutil.copytree(FIXTURE_DIRECTORY / "model", tmp_path / "model"))


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ("note", "x" * 10_001, "10,001 characters"),
        (",".join(f"c{n}" for n in range(21)), ",".join("x" * 21), "limit of 20 columns"),
    ],
    ids=["length", "column_count"],
)
def test_table_over_limit_is_rejected(stored_model, tmp_path, monkeypatch, header, row, message):
    monkeypatch.setattr(column_values, "MAX_COLUMN_COUNT", 20)
    file, version = stored_model.collection.items.files[0], stored_model.collection.version
    (table := tmp_path / "t.csv").write_text(f"file,{header}\n{IMAGE_PATH.name},{row}\n")
    with pytest.raises(UserError, match=message):
        stored_model.index.add([IMAGE_PATH], table)
    if header == "note":
        table.write_text(f"file,{header}\n{file},{row}\n")
        with pytest.raises(UserError, match=message):
            stored_model.index.rebuild(labels=table)
    assert stored_model.collection.version == version


def test_stored_value_over_limit_does_not_block_edits(stored_model, tmp_path, monkeypatch):
    item_id, file = stored_model.collection.ids[0], stored_model.collection.items.files[0]
    stored_model.index.relabel({item_id: {"note": "x" * 50}})
    monkeypatch.setattr(column_values, "MAX_VALUE_LENGTH", 40)
    assert stored_model.index.relabel({item_id: {"girth": 1}}).relabelled == 1
    (table := tmp_path / "t.csv").write_text(f"file,note,girth\n{file},{'x' * 50},2\n")
    assert stored_model.index.rebuild(labels=table).relabelled == 1
    assert stored_model.collection.get_row_values(0)["note"] == "x" * 50
    with pytest.raises(UserError, match="50 characters"):
        stored_model.index.relabel({item_id: {"note": "y" * 50}})


@pytest.mark.parametrize(
    ("labels", "value", "expected"),
    [
        (("car", "dog", "person"), "car  person", [1, 0, 1]),
        (("car", "person", "sports car"), "sports car", [0, 0, 1]),
    ],
)
def test_space_separated_tags_match_table(tmp_path, labels, value, expected):
    label_columns = [LabelColumn(name="tags", labels=labels, exclusive=False)]
    segment = SimpleNamespace(label_columns=label_columns)
    collection = SimpleNamespace(segments=[segment], column_types={})
    rows = column_values.normalise_rows([{"Tags": value}], collection, [])
    items = column_values.build_items(["a.png"], rows, collection, [])
    (tmp_path / "a.png").touch()
    (table := tmp_path / "t.csv").write_text(f"file,tags\na.png,{value}\n")
    table_items = read_new_items(tmp_path, table, None, label_columns, True).items
    assert items.labels.to_dense().tolist() == table_items.labels.to_dense().tolist() == [expected]
    assert items.columns == table_items.columns
