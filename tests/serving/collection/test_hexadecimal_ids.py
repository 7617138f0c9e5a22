"""A user's id protects its item even if it has the format of a generated id."""

import shutil
from pathlib import Path

import eyespot

STORED_DIRECTORY = Path(__file__).parents[2] / "format" / "2"


def test_row_without_id_does_not_update_item_with_hexadecimal_id(tmp_path):
    model = eyespot.load(shutil.copytree(STORED_DIRECTORY / "model", tmp_path / "model"))
    image, item_id = (STORED_DIRECTORY / "moth0024.png").read_bytes() + b" ", "0123456789abcdef"
    model.index.add(image, ids=item_id)
    [generated_id] = model.index.add(image, columns={"site": "east"}).ids
    assert generated_id != item_id
    collection = model.collection
    assert collection.get_column_values(collection.get_location(item_id)).get("site") is None
    assert model.index.add(image, columns={"site": "east", "year": 1999}).ids == (generated_id,)
    [second_id] = model.index.add(image, columns={"site": "west"}).ids
    assert second_id not in (item_id, generated_id)
    assert model.index.add(image, columns={"site": "west", "year": 1998}).ids == (second_id,)
