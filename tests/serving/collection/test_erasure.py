"""No file of a collection keeps a removed item's thumbnail, values or vectors."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from fastapi.testclient import TestClient
from typer.testing import CliRunner

import eyespot
from eyespot.command import app
from serving.application import create_app
from serving.collection import versions
from serving.collection.editor import CollectionEditor
from serving.collection.write import compaction, writer
from serving.http import write_queue
from serving.http.auth import AccessPolicy
from serving.replica import Replica, ReplicaConfig

STORED_MODEL = Path(__file__).parents[2] / "format/2/model"
ACCESS = AccessPolicy(write_token="w")


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """A model directory, an item with rows in three segments, and that item's stored bytes."""
    model = eyespot.load(shutil.copytree(STORED_MODEL, tmp_path_factory.mktemp("erasure") / "m"))
    model.index.compact()
    location = model.collection.get_row_location(3)
    for value in ("first locality", "second locality"):
        model.index.relabel({location.id: {"locality": value}})
    assert [len(segment) >= 10 for segment in model.collection.segments] == [True, False, False]
    vectors = [location.arrays[name].tobytes() for name in ("codes", "features", "templates")]
    patterns = [b"first locality", b"second locality", location.thumbnail, *vectors]
    patterns += [location.id.encode(), location.digest.encode()]
    assert find_patterns(model.directory / "collection", patterns) == patterns
    return model.directory, location.id, patterns


@pytest.fixture
def stored_model(template, tmp_path):
    return eyespot.load(shutil.copytree(template[0], tmp_path / "model"))


def find_patterns(directory, patterns):
    """Return the `patterns` that any file under `directory` contains, or all if one vanishes."""
    try:
        contents = [path.read_bytes() for path in directory.rglob("*") if path.is_file()]
    except FileNotFoundError:
        return patterns
    return [pattern for pattern in patterns if any(pattern in content for content in contents)]


def wait_until_erased(directory, patterns):
    deadline = time.monotonic() + 60
    while find_patterns(directory, patterns):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_python_erases_small_segments_before_returning(stored_model, template):
    _, item_id, patterns = template
    expected_ids = [other_id for other_id in stored_model.collection.ids if other_id != item_id]
    stored_model.index.remove(item_id)
    assert not find_patterns(stored_model.directory / "collection", patterns)
    assert eyespot.load(stored_model.directory).collection.ids == expected_ids


def test_external_collection_is_erased(template, tmp_path):
    eyespot.load(template[0], collection=tmp_path / "c").index.remove(template[1])
    assert not find_patterns(tmp_path / "c", template[2])


def test_server_erases_small_segments_before_responding(stored_model, template):
    client = TestClient(create_app(stored_model, ACCESS), "http://localhost")
    response = client.delete(f"/v1/items/{template[1]}", headers={"authorization": "Bearer w"})
    assert (response.json()["removed"], response.json()["warnings"]) == ([template[1]], [])
    assert not find_patterns(stored_model.directory / "collection", template[2])


def test_command_erases_large_segments_before_exiting(stored_model, template, monkeypatch):
    monkeypatch.setattr(compaction, "SMALL_SEGMENT_ROWS", 10)
    result = CliRunner().invoke(app, ["index", "remove", str(stored_model.directory), template[1]])
    assert result.exit_code == 0
    assert not find_patterns(stored_model.directory / "collection", template[2])


def test_python_erases_large_segments_after_delay(stored_model, template, monkeypatch):
    monkeypatch.setattr(compaction, "SMALL_SEGMENT_ROWS", 10)
    monkeypatch.setattr(writer, "ERASURE_DELAY_SECONDS", 0.1)
    stored_model.index.remove(template[1])
    wait_until_erased(stored_model.directory / "collection", template[2])


@pytest.mark.long
def test_python_erases_large_segments_at_exit(stored_model, template):
    program = (
        "import sys, eyespot, serving.collection.write.compaction as compaction; "
        "compaction.SMALL_SEGMENT_ROWS = 10; model = eyespot.load(sys.argv[1]); "
        "model.index.remove(sys.argv[2]); assert len(model.collection.find_removed_serials())"
    )
    command = [sys.executable, "-c", program, stored_model.directory, template[1]]
    subprocess.run(command, check=True, timeout=120)
    assert not find_patterns(stored_model.directory / "collection", template[2])


@pytest.mark.parametrize("is_restarted", [False, True], ids=["idle", "restarted"])
def test_server_erases_large_segments_without_requests(
    stored_model, template, monkeypatch, is_restarted
):
    _, item_id, patterns = template
    directory = stored_model.directory / "collection"
    monkeypatch.setattr(compaction, "SMALL_SEGMENT_ROWS", 10)
    # A replica's threads never end, so this one must not follow the model after the test.
    monkeypatch.setattr("serving.http.reloader.ModelReloader.poll_forever", lambda *_: None)
    config = ReplicaConfig(lambda: stored_model.directory, None, False, ACCESS, 1, "cpu")
    if not is_restarted:
        monkeypatch.setattr(write_queue, "ERASURE_DELAY_SECONDS", 0.1)
        Replica(config)
        wait_until_erased(directory, [b"first locality"])  # The pass at startup has run.
    CollectionEditor(stored_model, lock_timeout_seconds=60).remove(item_id)
    if is_restarted:
        assert patterns[2] in find_patterns(directory, patterns)
        Replica(config)
    wait_until_erased(directory, patterns)


def test_retry_deletes_files_of_killed_writer(stored_model, template):
    directory = stored_model.directory / "collection"
    stored_model.index.remove(template[1])
    for name in ("segments/orphan", ".merging", ".incoming", versions.REWRITE_DIRECTORY):
        shutil.copytree(template[0] / "collection/segments", directory / name)
    with pytest.raises(eyespot.UserError, match="No item has the id"):
        stored_model.index.remove(template[1])
    assert not find_patterns(directory, template[2])
