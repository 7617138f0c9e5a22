"""The write routes, and the Python client against a local server."""

import json
import shutil
import subprocess
import sys
import threading
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from fastapi.testclient import TestClient

import eyespot
from browser_helpers import start_server
from catalog.runtime.errors import ConflictError, NotFoundError, UnavailableError, UserError
from catalog.runtime.progress import NullProgress
from serving.application import create_app
from serving.collection.versions import acquire_writer_lock
from serving.collection.write import compaction, writer
from serving.http import write_queue
from serving.http.auth import AccessPolicy

pytestmark = pytest.mark.filterwarnings("ignore::eyespot.DoubtfulImage")


@pytest.fixture
def model_copy(run, tmp_path):
    return eyespot.load(shutil.copytree(run / "model", tmp_path / "model"))


@pytest.fixture
def server_url(model_copy):
    with start_server(model_copy, AccessPolicy("r", write_token="sesame")) as server_url:
        yield server_url


@pytest.fixture
def client(server_url):
    return eyespot.connect(server_url, "sesame", retries=1)


def create_test_client(model, access, token=""):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return TestClient(create_app(model, access), base_url="http://localhost", headers=headers)


@pytest.mark.parametrize(
    ("access", "token", "read_status", "write_status"),
    [
        (AccessPolicy(), "", 200, 403),
        (AccessPolicy(allow_anonymous=True), "any", 200, 403),
        (AccessPolicy("r"), "", 401, 401),
        (AccessPolicy("r"), "r", 200, 403),
        (AccessPolicy("r", write_token="w"), "r", 200, 403),
        (AccessPolicy("r", write_token="w"), "w", 200, 200),
        (AccessPolicy(write_token="w"), "", 200, 401),
    ],
)
def test_write_authorisation(model, access, token, read_status, write_status, model_copy):
    http_client = create_test_client(model_copy, access, token)
    assert http_client.get("/v1/items").status_code == read_status
    assert http_client.delete(f"/v1/items/{model.collection.ids[0]}").status_code == write_status
    assert len(eyespot.load(model_copy.directory).collection) == 160 - (write_status == 200)
    for method in ("POST", "PUT", "PATCH", "DELETE") if write_status != 200 else ():
        assert http_client.request(method, "/v1/items", json={}).status_code == write_status


def test_root_path_does_not_bypass_write_authorisation(model_copy):
    http_client = TestClient(
        create_app(model_copy), base_url="http://localhost", root_path="/moths"
    )
    assert http_client.get("/moths/v1/items").status_code == 200
    assert http_client.delete(f"/moths/v1/items/{model_copy.collection.ids[0]}").status_code == 403


def test_write_requests_are_idempotent(model_copy, paths):
    http_client = create_test_client(model_copy, AccessPolicy(write_token="t"), "t")
    image = b64encode(paths[0].read_bytes()).decode()
    form = {"files": {"image": ("b.png", paths[1].read_bytes())}}
    steps = [
        ("POST", "", {"json": {"items": [{"image": image, "id": 7}]}}, "added", ["7"]),
        ("PUT", "/7", form | {"data": {"columns": '{"n": 1}'}}, "replaced", ["7"]),
        ("PUT", "/a%2Fb%3F", {"json": {"image": image}}, "added", ["a/b?"]),
        ("POST", "", form | {"data": {"id": "c"}}, "added", ["c"]),
        ("PATCH", "/7", {"json": {"columns": {"Colour": "red"}}}, "relabelled", 1),
        ("DELETE", "/c", {}, "removed", ["c"]),
    ]
    for method, path_suffix, body, field, expected in steps:
        first_result = http_client.request(method, f"/v1/items{path_suffix}", **body).json()
        version = http_client.get("/v1/model").json()["collection"]
        second_result = http_client.request(method, f"/v1/items{path_suffix}", **body).json()
        assert first_result[field] == expected
        assert not second_result[field]
        assert first_result["ids"] == second_result["ids"]
        assert http_client.get("/v1/model").json()["collection"] == version
    item = http_client.get("/v1/items/7").json()
    assert (item["file"], item["labels"], item["columns"]["n"]) == ("b.png", ["red"], 1)
    thumbnail = http_client.get("/v1/items/a%2Fb%3F/thumbnail").content
    assert thumbnail == model_copy.collection.get_thumbnail(0)
    invalid_body = {"items": [{"image": image, "id": "d"}, {"image": "AAAA", "id": "e"}]}
    assert http_client.post("/v1/items", json=invalid_body).status_code == 422
    assert http_client.patch("/v1/items/d", json={"columns": {}}).status_code == 404
    operation = http_client.get("/openapi.json").json()["paths"]["/v1/items"]["post"]
    assert "$ref" not in json.dumps(operation["requestBody"])


def test_client_results_match_model(client, model_copy, paths):
    np.testing.assert_allclose(client.encode(paths[:70]), model_copy.encode(paths[:70]), atol=1e-4)
    np.testing.assert_allclose(client.classify(paths[0]), model_copy.classify(paths[0]), atol=1e-4)
    np.testing.assert_allclose(
        client.embed(paths[:2], "z3"), model_copy.encode(paths[:2])[:, 2], atol=1e-4
    )
    options = {"with_labels": "red", "where": {"split": {"not": "test"}}, "offset": 2}
    remote_hits, local_hits = (
        searcher.search_many(paths[:2], 3, **options) for searcher in (client, model_copy)
    )
    expected = [[(hit.id, hit.columns) for hit in hits] for hits in local_hits]
    assert [[(hit.id, hit.columns) for hit in hits] for hits in remote_hits] == expected
    assert client.search(paths[0], 3, **options) == remote_hits[0]
    assert client.labels == model_copy.labels
    with pytest.raises(UserError, match="Unknown label"):
        client.search(item=model_copy.collection.ids[0], with_labels=["rde"])


def test_client_edits_collection(client, model_copy, paths, tmp_path, monkeypatch):
    (directory := tmp_path / "new").mkdir()
    for name, path in zip("ab", paths, strict=False):
        shutil.copy(path, directory / f"{name}.png")
    (tmp_path / "t.csv").write_text("file,sku,colour,tags\na.png,k/1,red,x|y\nb.png,k/2,,y\n")
    assert client.index.add(directory, tmp_path / "t.csv", ids_from="sku").added == ["k/1", "k/2"]
    assert [hit.id for hit in client.search(paths[9], where="tags=x")] == ["k/1"]
    with pytest.raises(ConflictError):
        client.index.add(paths[5], ids="k/1")
    assert client.index.upsert(paths[5], ids="k/1", columns={"tags": ["z"]}).replaced == ("k/1",)
    assert client.index.relabel({"k/2": {"colour": "blue"}}).relabelled == 1
    assert client.item("k/2")["labels"] == ["blue"]
    monkeypatch.setattr("eyespot.client.client.PAGE_SIZE", 50)
    item_iterator = client.items()
    first_ids = [next(item_iterator)["id"]]
    assert client.index.remove([*first_ids, "k/2", "absent"]).removed == [*first_ids, "k/2"]
    assert first_ids + [item["id"] for item in item_iterator] == [*model_copy.collection.ids, "k/1"]
    with pytest.raises(NotFoundError):
        client.thumbnail("k/2")


def test_reads_and_writes_proceed_during_merge(client, model_copy, paths, monkeypatch):
    merge_started = threading.Event()
    release_event = threading.Event()
    merge_segments = writer.merge_segments

    def merge_after_release(collection, segment_range, *arguments):
        if threading.current_thread().name.startswith("merger"):
            merge_started.set()
            assert release_event.wait(60)
        return merge_segments(collection, segment_range, *arguments)

    def add_and_search(index):
        client.index.add(paths[index], ids=f"n{index}", columns={"n": index})
        return [hit.id for hit in client.search(paths[99], where={"n": index})]

    monkeypatch.setattr(compaction, "SMALL_SEGMENT_ROWS", 100)
    monkeypatch.setattr(writer, "merge_segments", merge_after_release)
    client.index.remove(model_copy.collection.ids[:50])
    assert merge_started.wait(60)
    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(add_and_search, range(9))] == [[f"n{index}"] for index in range(9)]
    release_event.set()
    model_copy.index.compact()
    assert len(model_copy.collection) == len([*client.items()]) == 119


def test_write_times_out_on_locked_collection(client, model_copy, monkeypatch):
    monkeypatch.setattr(write_queue, "LOCK_TIMEOUT_SECONDS", 0.01)
    with (
        acquire_writer_lock(model_copy.directory / "collection", NullProgress()),
        pytest.raises(UnavailableError),
    ):
        client.index.remove(model_copy.collection.ids[0])


def test_client_imports_no_heavy_library(server_url, paths):
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'ray', 'onnxruntime', 'faiss']));"
        "import eyespot; client = eyespot.connect(sys.argv[1], 'sesame');"
        "print(client.index.add(sys.argv[2], ids='a').added, len(client.search(sys.argv[2])))"
    )
    arguments = [sys.executable, "-c", program, server_url, paths[0]]
    assert subprocess.check_output(arguments, text=True) == "['a'] 10\n"


def test_client_add_relabels_from_changed_table(client, paths, tmp_path):
    shutil.copy(paths[0], tmp_path / "new.png")
    for site in ("nrth", "north"):
        (tmp_path / "t.csv").write_text(f"file,colour,site\nnew.png,none,{site}")
        result = client.index.add(tmp_path, tmp_path / "t.csv")
    assert (result.added, result.relabelled) == ([], 1)


def test_client_parses_table_values_like_model(client, run, paths, tmp_path):
    local_model = eyespot.load(shutil.copytree(run / "model", tmp_path / "local"))
    (directory := tmp_path / "new").mkdir()
    shutil.copy(paths[0], directory / "a.png")
    (table := tmp_path / "t.csv").write_text("file,sku,lot,span,girth\na.png,1.10,1.10,1.10,1.10")
    for target in (client, local_model):
        target.index.relabel({local_model.collection.ids[-1]: {"lot": "A"}})
        target.index.add(directory, table, ids_from="sku")
    values = client.item("1.10")["columns"]
    location = local_model.collection.get_location("1.10")
    assert values == local_model.collection.get_column_values(location)
    assert (values["lot"], values["span"], values["girth"]) == ("1.10", 1.1, 1.1)
    for text, labels in (("1.10", []), ("red", ["red"])):
        table.write_text(f"file,sku,Colour\na.png,b,{text}")
        client.index.upsert(directory, table, ids_from="sku")
        item = client.item("b")
        assert (item["columns"]["colour"], item["labels"]) == (text, labels)


def test_write_is_visible_while_shard_is_unavailable(model_copy):
    def raise_unavailable(*_):
        raise UnavailableError("A shard is unresponsive.")

    model_copy.search_backend, removed_id = raise_unavailable, model_copy.collection.ids[0]
    http_client = create_test_client(model_copy, AccessPolicy(write_token="w"), "w")
    assert http_client.delete(f"/v1/items/{removed_id}").json()["removed"] == [removed_id]
    assert http_client.get(f"/v1/items/{removed_id}").status_code == 404
