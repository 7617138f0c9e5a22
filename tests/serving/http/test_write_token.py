"""Only EYESPOT_WRITE_TOKEN authorises writes, and the client sends it."""

import shutil
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

import eyespot
from browser_helpers import start_server
from catalog.runtime.errors import UserError
from cluster.server_config import ServerArguments, create_replica_config
from serving.application import create_app
from serving.http.auth import AccessPolicy

STORED_MODEL = Path(__file__).parents[2] / "format/2/model"


@pytest.fixture
def stored_model(tmp_path):
    return eyespot.load(shutil.copytree(STORED_MODEL, tmp_path / "model"))


def test_read_token_is_rejected_by_every_write_route(stored_model):
    app, item_id = create_app(stored_model, "read"), stored_model.collection.ids[0]
    client = TestClient(app, "http://localhost", headers={"authorization": "Bearer read"})
    routes = [("POST", "/v1/items")] + [
        (method, path)
        for method in ("PUT", "PATCH", "DELETE")
        for path in ("/v1/items", f"/v1/items/{item_id}")
    ]
    for method, path in routes:
        response = client.request(method, path, json={})
        assert response.status_code == 403 and "EYESPOT_WRITE_TOKEN" in response.json()["error"]
    assert client.get(f"/v1/items/{item_id}").status_code == 200
    assert not client.get("/v1/model").json()["can_write"]


@pytest.mark.parametrize(
    ("read_variable", "write_variable", "token", "can_write"),
    [
        ("read", "", None, False),
        ("read", "write", None, True),
        ("", "write", None, True),
        ("read", "other", None, False),
        ("read", "write", "read", False),
        ("", "", "write", True),
    ],
)
def test_client_selects_token(
    stored_model, monkeypatch, read_variable, write_variable, token, can_write
):
    monkeypatch.setenv("EYESPOT_TOKEN", read_variable)
    monkeypatch.setenv("EYESPOT_WRITE_TOKEN", write_variable)
    with start_server(stored_model, AccessPolicy("read", write_token="write")) as url:
        client = eyespot.connect(url, token)
        item_id = next(client.items())["id"]
        if can_write:
            assert client.index.remove(item_id).removed == [item_id]
        else:
            with pytest.raises(UserError, match=r"token|EYESPOT_WRITE_TOKEN"):
                client.index.remove(item_id)


def test_write_token_must_differ_from_read_token(monkeypatch):
    monkeypatch.setenv("EYESPOT_WRITE_TOKEN", "same")
    with pytest.raises(UserError, match="EYESPOT_WRITE_TOKEN equals EYESPOT_TOKEN"):
        create_replica_config(ServerArguments(model="model"), "same")
