"""The HTTP API on Ray Serve."""

import csv
from base64 import b64decode, b64encode
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from io import BytesIO
from pathlib import Path

import httpx
import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from catalog.images.codec import encode_image
from catalog.segmentation.background import segment_plain_background
from cluster.endpoint import start_server
from image_encoders import encode_all_formats
from serving.application import create_app
from serving.model.model import Model
from studies.stimuli.series import edit_between


@pytest.fixture(scope="module")
def client(run, ray_session):
    with (
        start_server(run, "127.0.0.1", 0, "") as server_url,
        httpx.Client(base_url=server_url, timeout=60, trust_env=False) as client,
    ):
        yield client


def decode_images(response):
    return np.stack([Image.open(BytesIO(b64decode(file))) for file in response["images"]]) / 255


def read_base64(path):
    return b64encode(path.read_bytes()).decode()


def test_multipart_and_json_uploads_match_model(client, model, paths):
    files = [("images", (path.name, path.read_bytes())) for path in paths[:3]]
    for body in ({"files": files}, {"json": {"images": [read_base64(path) for path in paths[:3]]}}):
        codes = client.post("/v1/encode", **body).json()["codes"]
        np.testing.assert_allclose(codes, model.encode(paths[:3]), atol=1e-4)
        scores = client.post("/v1/classify", **body).json()
        assert (scores["labels"], scores["model"]) == (model.labels, model.version)
        np.testing.assert_allclose(scores["probabilities"], model.classify(paths[:3]), atol=1e-4)


def test_encode_accepts_all_image_formats(client):
    files = [("images", file) for file in encode_all_formats().items()]
    codes = np.array(client.post("/v1/encode", files=files).json()["codes"])
    assert len(codes) == 10
    assert np.abs(codes - codes[1]).max() < 0.1 * np.abs(codes).max()


def test_routes_flag_blank_and_out_of_distribution_images(client, paths):
    rng, brightness_gradient = np.random.default_rng(0), np.linspace(170, 220, 400)[:, None]
    images = {
        "white.png": np.full((300, 400, 3), 255),
        "paper.png": rng.normal(brightness_gradient, 3, (300, 400, 3)),
        "clear.png": np.zeros((40, 60, 4)),
        "squares.png": rng.integers(256, size=(4, 6, 3)).repeat(20, 0).repeat(20, 1),
    }
    files = [(name, encode_image(image.astype(np.uint8))) for name, image in images.items()]
    files += [(path.name, path.read_bytes()) for path in paths[:20]]
    for route in ("encode", "classify"):
        response = client.post(f"/v1/{route}", files=[("images", file) for file in files]).json()
        assert response["verdicts"] == [*["blank"] * 3, "unlike", *["like"] * 20]
        assert len(response["warnings"]) == 4
        assert "No specimen was found in paper.png" in response["warnings"][1]
        assert "squares.png is unlike the collection" in response["warnings"][3]
    for route in ("search", "edit"):
        response = client.post(
            f"/v1/{route}", files={"image": files[0]}, data={"swap": ["red", "blue"]}
        )
        assert response.json()["verdicts"] == ["blank"]


def test_decode_matches_model(client, model, paths):
    codes = model.encode(paths[:1])
    response = client.post("/v1/decode", json={"codes": codes.tolist()}).json()
    np.testing.assert_allclose(decode_images(response), model.decode(codes), atol=0.003)


def test_search_matches_model(client, model, paths):
    expected = model.search(paths[0], 3, swap=("green", "red"), with_labels=["banded"])
    options = {"k": 3, "swap": ["green", "red"], "with": ["banded"]}
    for body in (
        {"files": {"image": paths[0].read_bytes()}, "data": options},
        {"json": {"image": read_base64(paths[0]), **options}},
    ):
        hits = client.post("/v1/search", **body).json()["hits"]
        assert [(hit["id"], hit["colour"]) for hit in hits] == [(hit.id, "red") for hit in expected]


def test_search_by_item_or_codes_matches_search_by_image(client, model, paths):
    def search_ids(**body):
        return [hit["id"] for hit in client.post("/v1/search", json=body).json()["hits"]]

    item_id = model.collection.ids[3]
    for options in ({"space": "z2"}, {"swap": ["red", "blue"]}, {"where": ["colour=red"]}):
        expected = search_ids(image=read_base64(paths[3]), **options)
        assert search_ids(item=item_id, **options) == expected
    codes = client.get(f"/v1/items/{item_id}").json()["codes"]
    assert search_ids(codes=codes, k=4) == [item_id, *search_ids(item=item_id, k=3)]


def test_generate_and_edit_match_model(client, model, paths):
    response = client.post("/v1/generate", json={"count": 2, "seed": 5}).json()
    np.testing.assert_allclose(decode_images(response), model.generate(2, 5), atol=0.003)
    options = {"swap": ["red", "blue"], "strengths": [0, 1]}
    response = client.post("/v1/edit", files={"image": paths[0].read_bytes()}, data=options).json()
    original_codes = model.encode(paths[0])
    codes = np.concatenate([original_codes, edit_between(model, "red", "blue")(original_codes)])
    np.testing.assert_allclose(response["codes"], codes, atol=1e-3)
    np.testing.assert_allclose(decode_images(response), model.decode(codes), atol=0.005)


def test_item_listing_details_and_thumbnails(client, model, specimens):
    with specimens[1].open() as file:
        red_rows = [row for row in csv.DictReader(file) if row["colour"] == "red"]
    page = client.get("/v1/items", params={"where": "colour=red", "offset": 2, "limit": 3}).json()
    assert page["total"] == len(red_rows)
    assert [item["file"] for item in page["items"]] == [row["file"] for row in red_rows[2:5]]
    item_url = f"/v1/items/{page['items'][0]['id']}"
    item = client.get(item_url).json()
    assert item["labels"] == [red_rows[2][name] for name in ("colour", "band", "spots")]
    assert item["columns"]["id"] == red_rows[2]["id"]
    expected = model.classify(specimens[0] / item["file"])[0]
    np.testing.assert_allclose([*item["probabilities"].values()], expected, atol=1e-3)
    assert Image.open(BytesIO(client.get(f"{item_url}/thumbnail").content)).format == "JPEG"
    assert client.get("/v1/items/absent/thumbnail").status_code == 404


def test_segment_removes_background(run, paths):
    model = Model(run)
    model.inference.preprocessor = replace(model.preprocessor, segmenter=segment_plain_background)
    moth = Image.open(paths[0]).convert("RGBA")
    photo = np.array(Image.alpha_composite(Image.new("RGBA", moth.size, "skyblue"), moth))
    client = TestClient(create_app(model), base_url="http://localhost")
    response = client.post("/v1/segment", files={"images": encode_image(photo)}).json()
    segmented_image, mask = (
        Image.open(BytesIO(b64decode(response[key][0]))) for key in ("images", "masks")
    )
    assert (np.array(segmented_image)[..., 3] == mask).all()
    expected_mask = np.array(moth.resize(mask.size))[..., 3] > 127
    assert ((np.array(mask) > 127) == expected_mask).mean() > 0.95


def test_openapi_examples_succeed(client, model):
    routes = client.get("/openapi.json").json()["paths"]
    for name in ("encode", "decode", "generate", "classify", "search", "edit"):
        body = routes[f"/v1/{name}"]["post"]["requestBody"]["content"]["application/json"]
        response = client.post(f"/v1/{name}", json=body["example"])
        assert response.json().get("model") == response.headers["eyespot-model"] == model.version


def test_probes_and_metrics(client):
    def count_not_found_requests():
        families = text_string_to_metric_families(client.get("/v1/metrics").text)
        expected_labels = {"route": "/v1/items/{id}", "status": "404"}.items()
        samples = (sample for family in families for sample in family.samples)
        totals = (sample for sample in samples if sample.name == "eyespot_requests_total")
        return sum(sample.value for sample in totals if expected_labels <= sample.labels.items())

    before = count_not_found_requests()
    assert client.get("/v1/items/absent").status_code == 404
    assert client.get("/v1/health").json()["status"] == "ok"
    assert client.get("/v1/ready").json()["status"] == "ready"
    assert client.get("/v1/model").json()["items"] == 160
    assert count_not_found_requests() == before + 1


def test_corrupt_image_does_not_fail_concurrent_requests(client, model, paths):
    files = [path.read_bytes() for path in paths[:24]]
    files[7] = files[7][:200]
    with ThreadPoolExecutor(24) as pool:
        responses = [*pool.map(lambda file: client.post("/v1/classify", files={"a": file}), files)]
    assert responses.pop(7).status_code == 422
    scores = [response.json()["probabilities"][0] for response in responses]
    np.testing.assert_allclose(scores, model.classify(paths[:7] + paths[8:24]), atol=1e-4)


def test_fuzzed_requests_cause_no_server_error(client, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3])
    from benchmarks.reliability.bad_requests import has_error_message, send_fuzzed_requests

    error_responses = [
        response for response in send_fuzzed_requests(client, 1000) if response.is_error
    ]
    assert len(error_responses) > 800
    for response in error_responses:
        request_body = response.request.read()[:500]
        assert response.status_code < 500 and has_error_message(response), request_body


@pytest.mark.parametrize(
    ("route", "body", "status", "message"),
    [
        ("encode", {"files": {"images": ("a.png", b"junk")}}, 422, "a.png"),
        ("encode", {"json": {"images": []}}, 422, "images"),
        ("encode", {"json": {"images": ["é"]}}, 422, "image 1"),
        ("encode", {"json": {"images": ["AAAA"] * 65}}, 422, "64"),
        ("encode", {"content": b"x"}, 415, "multipart"),
        ("search", {"json": {"image": "AAAA", "k": 5000}}, 422, "1000"),
        ("search", {"json": {"image": "AAAA"}, "params": {"k": 1}}, 422, "body"),
        ("search", {"json": {}}, 422, "The query is empty"),
        ("search", {"json": {"codes": [[0] * 10] * 4, "with": ["red"]}}, 422, "only the ladder"),
        ("search", {"json": {"codes": [[0] * 10] * 4, "where": ["color=red"]}}, 422, "'colour'"),
        ("decode", {"json": {"codes": [0] * 20_000}}, 422, "10,000 values"),
        ("decode", {"json": {"codes": [[[1.0], [1.0, 2.0]]]}}, 422, "shape"),
        (
            "decode",
            {"content": b"[" * 99999, "headers": {"content-type": "application/json"}},
            422,
            "recursion",
        ),
        ("decode", {"json": {}, "headers": {"host": "example.org"}}, 403, "localhost"),
        ("decode", {"json": {}, "headers": {"origin": "http://example.org"}}, 403, "Origin must"),
        ("absent", {}, 404, "Not Found"),
    ],
)
def test_invalid_request_returns_json_error(client, route, body, status, message):
    response = client.post(f"/v1/{route}", **body)
    assert response.status_code == status
    assert message in response.json()["error"]
