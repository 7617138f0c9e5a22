"""A table cannot convert a numeric column of a collection to text."""

import shutil
from pathlib import Path

import pyarrow as pa
import pytest

import eyespot
from catalog.runtime.errors import UserError

FIXTURE_DIRECTORY = Path(__file__).parents[2] / "format" / "2"


@pytest.fixture
def edited_model(tmp_path):
    model = eyespot.load(shutil.copytree(FIXTURE_DIRECTORY / "model", tmp_path / "model"))
    model.index.relabel({model.collection.ids[0]: {"girth": 1.5, "sku": 7, "specimen_id": 7}})
    return model


@pytest.fixture
def image_directory(tmp_path):
    (directory := tmp_path / "images").mkdir()
    shutil.copy(FIXTURE_DIRECTORY / "moth0024.png", directory / "a.png")
    shutil.copy(FIXTURE_DIRECTORY / "moth0025.png", directory / "b.png")
    return directory


@pytest.mark.parametrize("operation", ["add", "upsert", "rebuild"])
def test_text_in_numeric_column_is_rejected(edited_model, image_directory, tmp_path, operation):
    (table := tmp_path / "t.csv").write_text("file,girth\na.png,2.5\nb.png,torn\n")
    with pytest.raises(UserError, match="'girth' holds numbers, but 'torn' is text"):
        getattr(edited_model.index, operation)(image_directory, table, ids_from="file")
    assert edited_model.collection.column_types["girth"] == pa.float64()


def test_text_is_rejected_when_relabelling_from_table(edited_model, tmp_path):
    file = edited_model.collection.items.files[1]
    (table := tmp_path / "t.csv").write_text(f"file,girth\n{file},torn\n")
    with pytest.raises(UserError, match="'girth' holds numbers, but 'torn' is text"):
        edited_model.index.rebuild(labels=table)


def test_empty_values_and_text_identifiers_are_accepted(edited_model, image_directory, tmp_path):
    table = tmp_path / "t.csv"
    table.write_text("file,girth,sku,specimen_id\na.png,,7b,7b\nb.png,NA,8,8\n")
    assert edited_model.index.add(image_directory, table, ids_from="sku").added == ["7b", "8"]
    assert edited_model.collection.column_types["girth"] == pa.float64()
