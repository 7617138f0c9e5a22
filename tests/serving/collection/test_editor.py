"""`CollectionEditor`: adding, removing and rebuilding items."""

import json
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image
from typer.testing import CliRunner

import eyespot
from catalog.images.codec import Photo
from catalog.labels.label_matrix import UNKNOWN, LabelColumn
from catalog.runtime.atomic import write_directory_atomically
from catalog.runtime.progress import NullProgress
from catalog.sources.dataset import read_items_without_table
from catalog.synthetic.moths import render_specimen, sample_factors
from eyespot import UserError
from eyespot.command import app
from eyespot.jobs.evaluation import evaluate_model
from index import gallery
from serving.application import create_app
from serving.collection.versions import retire_model


@pytest.fixture
def model_copy(run, tmp_path):
    return eyespot.load(shutil.copytree(run / "model", tmp_path / "model"))


@pytest.fixture(scope="module")
def image_directories(tmp_path_factory):
    """Two directories with the same file names and different moths."""
    directories = [tmp_path_factory.mktemp(name) for name in ("first", "second")]
    for seed, directory in enumerate(directories, 70):
        for name, factors in zip("abc", sample_factors(3, seed=seed), strict=True):
            Image.fromarray(render_specimen(factors)).save(directory / f"{name}.png")
    return directories


def write_table(directory, text):
    (directory / "table.csv").write_text(text)
    return directory / "table.csv"


def test_added_items_are_searchable(model_copy, model, image_directories, paths):
    added_ids = [
        item_id
        for directory in image_directories
        for item_id in model_copy.index.add(directory).added
    ]
    reloaded = eyespot.load(model_copy.directory)
    assert reloaded.collection.ids == model.collection.ids + added_ids and len(set(added_ids)) == 6
    assert reloaded.collection.items.files[160:] == ["a.png", "b.png", "c.png"] * 2
    image = np.array(Image.open(image_directories[1] / "a.png"))
    for array in (image, reloaded.prepare(image)[0]):
        assert added_ids[3] not in [hit.id for hit in reloaded.search(array)]
    for space in reloaded.spaces:
        hit = reloaded.search(
            reloaded.preprocessor(Photo.from_path(image_directories[1] / "a.png")), 1, space=space
        )[0]
        assert (hit.id, round(hit.similarity, 3)) == (added_ids[3], 1)
    hits = reloaded.search(image_directories[1] / "a.png", 999)
    assert added_ids[3] not in [hit.id for hit in hits]
    model_copy.index.remove(model.collection.ids[5])
    assert model_copy.index.add(paths[5]).added == [model.collection.ids[5]]
    assert model_copy.collection.get_thumbnail(165) == model.collection.get_thumbnail(5)
    for name, array in model.collection.arrays.items():
        np.testing.assert_allclose(model_copy.collection.arrays[name][165], array[5], atol=1e-4)


def test_add_deduplicates_content_and_reports_corrupt_file(
    model_copy, image_directories, tmp_path, caplog
):
    directory = shutil.copytree(image_directories[0], tmp_path / "more")
    shutil.copy(directory / "a.png", directory / "copy.png")
    (directory / "broken.png").write_text("no")
    assert model_copy.index.add(directory).items == 163
    assert "copy.png" in caplog.text and "broken.png" in caplog.text
    assert model_copy.index.add(image_directories[0]).added == []
    assert model_copy.collection.version == 2


def test_label_table_applies_to_new_and_existing_items(
    model_copy, image_directories, paths, tmp_path
):
    first_ids, second_ids = (
        model_copy.index.add(directory).added for directory in image_directories
    )
    table_path = write_table(tmp_path, "file,colour,id,mass\na.png,blue,7,1.5\nb.png,,8,\n")
    assert model_copy.index.add(image_directories[0], table_path).relabelled == 2
    assert model_copy.index.add(image_directories[0], table_path).relabelled == 0
    hits = {hit.id: hit for hit in model_copy.search(paths[0], 999, with_labels=["blue"])}
    assert hits[first_ids[0]].probabilities == {"blue": 1}
    assert [hits[first_ids[0]].columns[name] for name in ("id", "mass")] == ["7", 1.5]
    assert hits[first_ids[1]].columns["colour"] is hits[second_ids[0]].columns["id"] is None
    with pytest.raises(UserError, match=r"Several items are named a\.png"):
        model_copy.index.rebuild(labels=table_path)
    before = model_copy.collection.items.labels.to_dense()
    table_path = write_table(tmp_path, "file,colour\nmoth0009.png,red")
    assert model_copy.index.rebuild(labels=table_path).relabelled == 1
    after = model_copy.collection.items.labels.to_dense()
    assert np.argwhere(after != before).tolist() == [[9, label] for label in range(4)]
    assert after[9, model_copy.get_label_index("red")] == 1
    assert model_copy.collection.get_row_values(9)["id"] == "m9"


def test_known_subdirectory_names_become_labels(tmp_path):
    for name in ("new/cat/a.png", "fox/b.png"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    columns = [LabelColumn(name="folder", labels=("cat", "dog"), exclusive=True)]
    labels = read_items_without_table(tmp_path, columns).items.labels
    assert labels.to_dense().tolist() == [[-1, -1], [1, 0]]


def test_remove_is_atomic_and_preserves_other_items(model_copy, model):
    ids = model.collection.ids
    for invalid_ids, message in [
        ([ids[0], "absent"], "'absent'"),
        (ids, "Cannot remove every item"),
    ]:
        with pytest.raises(UserError, match=message):
            model_copy.index.remove(invalid_ids)
    assert model_copy.index.remove(ids[:2]).removed == ids[:2]
    assert model_copy.collection.ids == ids[2:]
    assert model_copy.collection.get_thumbnail(0) == model.collection.get_thumbnail(2)
    assert model_copy.collection.get_row_values(0) == model.collection.get_row_values(2)


def test_rebuild_replaces_items_and_preserves_known_ids(
    model_copy, model, paths, image_directories
):
    directory = shutil.copytree(image_directories[0], model_copy.directory.parent / "next")
    shutil.copy(paths[3], directory / "renamed.png")
    result = model_copy.index.rebuild(directory)
    assert (result.items, len(result.added), len(result.removed)) == (4, 3, 159)
    assert model_copy.collection.ids[0] == model.collection.ids[3]
    assert model_copy.collection.items.files[0] == "renamed.png"
    assert (model_copy.collection.items.labels.to_dense() == UNKNOWN).all()
    assert model_copy.index.rebuild(image_directories[1]).items == 3
    assert len(model_copy.search(paths[0], 3, swap=("red", "blue"))) == 3


def test_edits_preserve_groups_and_training_membership(model_copy, model, specimens):
    model_copy.index.rebuild(specimens[0])
    np.testing.assert_array_equal(model_copy.collection.items.groups, model.collection.items.groups)
    model_copy.index.remove(model_copy.collection.ids[1:])
    table_path = model_copy.directory.parent / "some.csv"
    table_path.write_text("file,colour\nmoth0001.png,red\nmoth0002.png,blue\n")
    with pytest.raises(UserError, match="trained on 140 of these"):
        evaluate_model(model_copy, specimens[0], table_path, "", NullProgress())


def get_ann_index(model):
    return model.collection.segments[0].gallery.get_space("ladder", False, 2).ann_index


def test_corrupt_ann_index_falls_back_to_exact_search(
    model_copy, model, paths, monkeypatch, caplog
):
    expected = [hit.id for hit in model.search(paths[0], space="ladder")]
    monkeypatch.setattr(gallery.Gallery, "large_spaces", ["ladder"])
    model_copy.index.rebuild(recall=0.99)
    assert [hit.id for hit in model_copy.search(paths[0])] == expected
    assert get_ann_index(model_copy).recall >= 0.99
    (model_copy.collection.segments[0].directory / "ladder.index").write_bytes(b"damaged")
    reloaded = eyespot.load(model_copy.directory)
    assert [hit.id for hit in reloaded.search(paths[0])] == expected
    assert "index rebuild" in caplog.text
    reloaded.index.rebuild()
    assert get_ann_index(reloaded).recall >= 0.99


def test_concurrent_writers_both_succeed(model_copy, image_directories):
    models = [model_copy, eyespot.load(model_copy.directory)]
    with ThreadPoolExecutor(2) as pool:
        results = list(
            pool.map(lambda model, directory: model.index.add(directory), models, image_directories)
        )
    assert sorted(result.items for result in results) == [163, 166]
    assert len(eyespot.load(model_copy.directory).collection) == 166


def test_killed_writer_leaves_collection_intact(model_copy, model, image_directories):
    program = (
        "import os, sys, eyespot, serving.collection.versions as versions; "
        "versions.write_text = lambda *_: os.kill(os.getpid(), 9); "
        "eyespot.load(sys.argv[1]).index.add(sys.argv[2])"
    )
    process = subprocess.run(
        [sys.executable, "-c", program, model_copy.directory, image_directories[0]]
    )
    assert process.returncode == -signal.SIGKILL
    assert eyespot.load(model_copy.directory).collection.ids == model.collection.ids
    assert model_copy.index.add(image_directories[1]).items == 163
    entry_names = {path.name for path in (model_copy.directory / "collection").glob("*")}
    assert entry_names <= {"2", "current", "segments", ".lock"}


def test_refit_backs_up_edited_model_and_rejects_stale_writer(model_copy, run, image_directories):
    def simulate_refit():
        with write_directory_atomically(model_copy.directory) as directory:
            shutil.copytree(run / "model", directory, dirs_exist_ok=True, copy_function=shutil.copy)
            retire_model(model_copy.directory, NullProgress())

    simulate_refit()
    assert not list(model_copy.directory.parent.glob("*before*"))
    with pytest.raises(UserError, match="Open it again"):
        model_copy.index.add(image_directories[0])
    eyespot.load(model_copy.directory).index.add(image_directories[0])
    simulate_refit()
    assert len(eyespot.load(model_copy.directory.with_name("model-before-1")).collection) == 163


def test_index_commands_update_running_server(model_copy, image_directories):
    def invoke_command(*arguments):
        return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False).stdout

    client = TestClient(create_app(model_copy), base_url="http://localhost")
    output = invoke_command("index", "add", model_copy.directory, image_directories[0])
    assert "163 items: 3 added" in output
    assert client.get("/v1/model").json()["items"] == 163
    query = image_directories[1] / "a.png"
    arguments = [
        "search",
        model_copy.directory,
        query,
        "--swap",
        "red",
        "blue",
        "--method",
        "SIM",
        "--json",
    ]
    first_id, *remaining_ids = (hit["id"] for hit in json.loads(invoke_command(*arguments)))
    assert "1 removed" in invoke_command("index", "remove", model_copy.directory, first_id)
    options = {"k": 9, "swap": ["red", "blue"], "method": "sim"}
    response = client.post("/v1/search", files={"image": query.read_bytes()}, data=options)
    assert [hit["id"] for hit in response.json()["hits"]] == remaining_ids
    output = invoke_command("index", "rebuild", model_copy.directory, image_directories[0])
    assert "3 items" in output


def test_add_accepts_paths_and_bytes_with_unlabelled_table(model_copy, image_directories, tmp_path):
    first_directory, second_directory = image_directories
    images = [
        first_directory / "a.png",
        str(second_directory / "b.png"),
        (first_directory / "c.png").read_bytes(),
    ]
    table_path = write_table(tmp_path, "file,site\na.png,north\n")
    assert len(model_copy.index.add(images, table_path).added) == 3
    hits = model_copy.search(first_directory / "b.png", where={"site": "north"})
    assert [hit.file for hit in hits] == ["a.png"]
    assert len(model_copy.index.add((second_directory / "c.png").read_bytes()).added) == 1
    with pytest.raises(UserError, match=r"Two images are named a\.png"):
        model_copy.index.add([first_directory / "a.png", second_directory / "a.png"])


def test_read_only_model_error_suggests_collection_option(
    model_copy, image_directories, monkeypatch
):
    # chmod has no effect when the tests run as root.
    monkeypatch.setattr("serving.collection.location.os.access", lambda *_: False)
    with pytest.raises(UserError, match=r"read-only.*--collection"):
        model_copy.index.add(image_directories[0])
