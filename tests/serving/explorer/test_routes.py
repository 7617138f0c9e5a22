"""The /v1/explorer routes."""

import csv
import gc
import io
import threading
import weakref
from base64 import b64decode

import numpy as np
import pytest
from fastapi.testclient import TestClient

from catalog.codes import CODE_NAMES
from catalog.images.codec import Photo
from serving.application import create_app
from serving.explorer import layout, sample
from serving.explorer.background_tasks import BackgroundTaskCache
from serving.explorer.schemas import MAX_THUMBNAIL_COUNT
from serving.explorer.separation import compute_separation_scores
from serving.model.model import Model
from studies.statistics.variables import Variable

ROUTE_PREFIX = "/v1/explorer"


def create_client(model):
    return TestClient(create_app(model), base_url="http://localhost")


def poll_route(client, route, **query):
    query["edition"] = client.get(f"{ROUTE_PREFIX}/census").json()["edition"]
    while (response := client.get(f"{ROUTE_PREFIX}/{route}", params=query)).status_code == 202:
        pass
    return response


def fetch_colour_values(client, name):
    body = poll_route(client, "colouring", name=name).json()
    values = np.frombuffer(b64decode(body["values"]), "<f4").tolist()
    classes = body["classes"]
    return [
        None if np.isnan(value) else classes[int(value)] if classes else value for value in values
    ]


@pytest.fixture(scope="module")
def client(model):
    return create_client(model)


def test_colour_values_match_table_and_predictions(client, model, paths):
    table = model.collection.items.columns
    colour_by_names = client.get(f"{ROUTE_PREFIX}/census").json()["colourings"]
    assert colour_by_names[:3] == ["colour", "band", "spots"]
    assert fetch_colour_values(client, "colour") == table["colour"].to_pylist()
    np.testing.assert_allclose(fetch_colour_values(client, "span"), table["span"], rtol=1e-6)
    predictions = [model.labels[index] for index in model.classify(paths)[:, :4].argmax(1)]
    assert np.mean(np.equal(fetch_colour_values(client, "colour (predicted)"), predictions)) > 0.98
    rarity = model.typicality(*model.describe(paths))[:, 1]
    np.testing.assert_allclose(fetch_colour_values(client, "rarity (model)"), rarity, atol=0.01)
    status_codes = {
        poll_route(client, "colouring", name=name).status_code for name in colour_by_names
    }
    assert status_codes == {200}


def test_routes_share_one_sample_of_large_collection(model, monkeypatch):
    monkeypatch.setattr(sample, "MAX_MAP_POINTS", 30)
    client, collection = create_client(model), model.collection
    overview = client.get(f"{ROUTE_PREFIX}/census").json()
    rows = [collection.get_row_index(item_id) for item_id in overview["ids"]]
    assert len(set(rows)) == 30 < max(rows)
    assert overview["files"] == [collection.items.files[row] for row in rows]
    expected = collection.items.columns["band"].take(rows).to_pylist()
    assert fetch_colour_values(client, "band") == expected
    assert len(b64decode(poll_route(client, "places", space="z1").json()["places"])) == 30 * 4


def test_layout_is_computed_once_without_blocking_api(model, monkeypatch):
    release_event, calls, compute_layout = threading.Event(), [], layout.compute_layout

    def compute_layout_after_release(*arguments):
        calls.append(release_event.wait(60))
        return compute_layout(*arguments)

    monkeypatch.setattr(layout, "compute_layout", compute_layout_after_release)
    client = create_client(model)
    query = {"space": "z2", "edition": client.get(f"{ROUTE_PREFIX}/census").json()["edition"]}
    assert client.get(f"{ROUTE_PREFIX}/places", params=query).status_code == 202
    assert client.post("/v1/search", json={"item": model.collection.ids[0]}).status_code == 200
    release_event.set()
    assert poll_route(client, "places", space="z2").status_code == 200
    assert calls == [True]


def test_task_cache_releases_replaced_collection(run):
    model, task_cache = Model(run), BackgroundTaskCache()
    while task_cache.get_response(layout.compute_layout, model, "z1").status_code == 202:
        pass
    collection_ref, model = weakref.ref(model.collection), Model(run)
    while task_cache.get_response(layout.compute_layout, model, "z1").status_code == 202:
        pass
    gc.collect()
    assert collection_ref() is None


def test_group_export_escapes_formulas(create_model_variant):
    model = create_model_variant()
    collection, rows = model.collection, [9, 3, 150]
    ids = [collection.ids[row] for row in rows]
    response = create_client(model).post(f"{ROUTE_PREFIX}/group", json={"ids": ids})
    records = list(csv.DictReader(io.StringIO(response.text)))
    assert [record["id"] for record in records] == ids
    expected_files = [f"'=<img src=x>moth{index:04}.png" for index in rows]
    assert [record["file"] for record in records] == expected_files
    assert [record["table_id"] for record in records] == [f"m{row}" for row in rows]
    assert {record["spots"] for record in records} <= {"<b>spotted</b>", "'=plain"}
    codes = [[float(record[name]) for name in CODE_NAMES] for record in records]
    np.testing.assert_allclose(codes, collection.arrays["codes"][rows].reshape(3, 40), rtol=1e-5)


def test_attribution_map_correlates_with_pixel_change(client, model):
    codes = model.collection.arrays["codes"]
    body = {"codes": codes[0].ravel().tolist(), "level": 2, "kind": "acts"}
    image = client.post(f"{ROUTE_PREFIX}/attribution", json=body).json()["images"][1]
    attribution_map = Photo.from_bytes(b64decode(image), "map").decode_rgba().astype(float)
    extreme_codes = np.stack([codes[0], codes[0]])
    extreme_codes[:, 2, 1] = np.abs(codes[:, 2, 1]).max() * np.array([-1, 1])
    pixel_change = np.linalg.norm(np.subtract(*model.decode(extreme_codes)), axis=-1)
    blue_to_red_ratio = attribution_map[..., 2] / attribution_map[..., 0]
    assert np.corrcoef(pixel_change.ravel(), (blue_to_red_ratio).ravel())[0, 1] < -0.8


@pytest.mark.parametrize("classes", [(), ("no", "yes")])
def test_separation_identifies_informative_level(classes):
    rng, singleton_groups = np.random.default_rng(0), np.arange(300)
    factor, levels = rng.normal(size=300), rng.normal(size=(3, 300, 4))
    values = (factor > 0).astype(float) if classes else factor
    vectors = {"noise": levels[0], "weak": levels[1] + values[:, None] / 2}
    vectors["strong"] = levels[2] + 30 * values[:, None]
    scores, best = compute_separation_scores(
        vectors, Variable("factor", values, classes), singleton_groups
    )
    assert best == ["strong"]
    assert abs(scores["noise"]) < 0.08 < scores["weak"] < 0.95 < scores["strong"]
    shuffled = Variable("shuffled", rng.permutation(values), classes)
    assert compute_separation_scores(vectors, shuffled, singleton_groups)[1] == []


def test_separation_accounts_for_specimen_groups():
    rng, groups = np.random.default_rng(0), np.arange(40).repeat(6)
    vectors = {"z1": rng.normal(size=(40, 10))[groups] + rng.normal(0, 0.01, (240, 10))}
    side = Variable("side", groups % 2.0, ("left", "right"))
    assert compute_separation_scores(vectors, side, groups)[1] == []
    name = Variable("name", groups.astype(float), tuple(map(str, range(40))))
    assert compute_separation_scores(vectors, name, groups) == ({"z1": 1.0}, ["z1"])
    assert compute_separation_scores(vectors, side, groups // 10) == ({}, [])


def test_image_export_applies_width_and_background(client, model):
    body = {"codes": model.collection.arrays["codes"][0].ravel().tolist(), "width": 512}
    response = client.post(f"{ROUTE_PREFIX}/picture", json=body | {"background": "black"})
    pixels = Photo.from_bytes(response.content, "saved").decode_rgba()
    assert pixels.shape[1] == 512 and pixels[..., 3].min() == 255 and pixels[0, 0, :3].max() < 50


def test_missing_item_gets_empty_thumbnail(client, model):
    response = client.post(
        f"{ROUTE_PREFIX}/thumbnails", json={"ids": ["gone", model.collection.ids[2]]}
    )
    assert [*map(b64decode, response.json()["images"])] == [b"", model.collection.get_thumbnail(2)]


def test_invalid_requests_report_cause(client):
    valid_body = {"codes": [0] * 40, "level": 0, "kind": "acts"}
    cases = [
        (poll_route(client, "places", space="z9"), 422, "Unknown space"),
        (poll_route(client, "colouring", name="color"), 422, "Did you mean 'colour'"),
        (client.get(f"{ROUTE_PREFIX}/places?space=z1&edition=old"), 409, "Reload"),
        (client.get("/static/routes.py"), 404, "no such file"),
        (client.post(f"{ROUTE_PREFIX}/group", json={"ids": ["nobody"]}), 409, "nobody"),
        (
            client.post(f"{ROUTE_PREFIX}/thumbnails", json={"ids": [0] * 20_000}),
            422,
            "10,000 values",
        ),
        (poll_route(client, "separation", name="color"), 422, "Did you mean 'colour'"),
        (
            client.post(f"{ROUTE_PREFIX}/picture", json={"codes": [0] * 40, "width": 9000}),
            422,
            "2048",
        ),
        (client.post(f"{ROUTE_PREFIX}/group", json={"ids": []}), 422, "ids"),
        (
            client.post(
                f"{ROUTE_PREFIX}/thumbnails", json={"ids": [""] * (MAX_THUMBNAIL_COUNT + 1)}
            ),
            422,
            "256",
        ),
        (client.post(f"{ROUTE_PREFIX}/attribution", json=valid_body | {"level": 4}), 422, "level"),
        (
            client.post(f"{ROUTE_PREFIX}/attribution", json=valid_body | {"codes": [1e30] * 40}),
            422,
            "finite",
        ),
    ]
    for response, status, message in cases:
        assert (response.status_code, message in response.json()["error"]) == (status, True), (
            response.text
        )
