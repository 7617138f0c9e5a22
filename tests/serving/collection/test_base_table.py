"""An external collection follows a refit's table, and keeps its own edits."""

import shutil
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

import eyespot
from serving.collection.versions import write_version

FIXTURE_DIRECTORY = Path(__file__).parents[2] / "format" / "2"


def replace_table(model_directory, **columns):
    """Rewrite the model's own collection as a fit does, with its label columns and `columns`."""
    collection = eyespot.load(model_directory).collection
    items, count = collection.items, len(collection)
    table = {column.name: items.columns[column.name] for column in items.labels.columns}
    table |= {name: [value] * count for name, value in columns.items()}
    items = replace(items, columns=pa.table(table))
    write_version(model_directory / "collection", 1, items, collection.live_selection)


def get_values(model, item_id, *names):
    values = model.collection.get_column_values(model.collection.get_location(item_id))
    return tuple(values[name] for name in names)


def test_refit_updates_only_unedited_values(tmp_path):
    directory = shutil.copytree(FIXTURE_DIRECTORY / "model", tmp_path / "model")
    replace_table(directory, site="nrth", girth="torn", mass=1, locality="secret place")
    model = eyespot.load(directory, collection=tmp_path / "c")
    plain, edited, cleared, removed, replaced = model.collection.ids[:5]
    label_column = model.manifest.columns[0].name
    model.index.relabel(
        {edited: {"site": "east", "mass": 1.5, label_column: None}, cleared: {"site": None}}
    )
    model.index.remove(removed)
    images = [FIXTURE_DIRECTORY / "moth0024.png", FIXTURE_DIRECTORY / "moth0025.png"]
    model.index.upsert(images, ids=["added", replaced], columns={"site": "nrth"})
    ids, labels = model.collection.ids, model.collection.items.labels.to_dense().tolist()
    for site in ("north", "south"):
        replace_table(directory, site=site, girth=2.5, mass=3, host="oak")
        model = eyespot.load(directory, collection=tmp_path / "c")
        expected = {
            plain: (site, 2.5, 3, "oak"),
            edited: ("east", 2.5, 1.5, "oak"),
            cleared: (None, 2.5, 3, "oak"),
            replaced: ("nrth", None, None, None),
            "added": ("nrth", None, None, None),
        }
        names = "site", "girth", "mass", "host"
        assert {item_id: get_values(model, item_id, *names) for item_id in expected} == expected
        assert model.collection.ids == ids and removed not in ids
        assert model.collection.items.labels.to_dense().tolist() == labels
    assert "locality" not in model.collection.column_types
    files = (path for path in (tmp_path / "c").rglob("*") if path.is_file())
    assert not any(b"secret place" in path.read_bytes() for path in files)
    reopened = eyespot.load(directory, collection=tmp_path / "c")
    assert reopened.collection.version == model.collection.version


def test_collection_without_base_table_follows_model_after_its_next_edit(tmp_path):
    for name in ("model", "collection"):
        shutil.copytree(FIXTURE_DIRECTORY / name, tmp_path / name)
    model = eyespot.load(tmp_path / "model", collection=tmp_path / "collection")
    model.index.compact()
    item_id, column = model.collection.ids[5], model.manifest.columns[0]
    old_label = get_values(model, item_id, column.name)[0]
    new_label = next(label for label in column.labels if label != old_label)
    eyespot.load(tmp_path / "model").index.relabel({item_id: {column.name: new_label}})
    model = eyespot.load(tmp_path / "model", collection=tmp_path / "collection")
    assert get_values(model, item_id, column.name) == (new_label,)
    assert model.collection.items.labels.to_dense()[5, model.get_label_index(new_label)] == 1
