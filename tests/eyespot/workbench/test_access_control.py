"""Workbench authentication, path validation and job state."""

import shlex
import time

import httpx
import pytest

import eyespot
from catalog.sources.directory import find_images
from synthetic_scenes import write_moths_with_card


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    image_directory = tmp_path_factory.mktemp("access_control") / "photos"
    write_moths_with_card(image_directory, 4)
    (image_directory / "labels.csv").write_text("file,--out=x; ls\nm00,a\nm01,a\nm02,b\nm03,b\n")
    (image_directory / "m00.png").with_name("numpy.py").write_text("raise SystemExit('imported')")
    (image_directory.parent / "secret.csv").write_text("file,kind\nm00,secret\n")
    (image_directory.parent / "other.png").write_bytes((image_directory / "m00.png").read_bytes())
    return image_directory


@pytest.fixture(scope="module")
def client(image_directory):
    with eyespot.open(image_directory) as url, httpx.Client(base_url=url, timeout=60) as client:
        yield client


def test_requests_require_token_host_and_origin(client):
    url = client.base_url
    assert url.host == "127.0.0.1" and client.get("api/study").status_code == 200
    for path in ("/", "/api/study", f"{url.path[:-2]}/api/study", "/static/main.js"):
        assert httpx.get(url.copy_with(path=path)).status_code == 403
    for headers in ({"Host": "example.test"}, {"Origin": "http://localhost:1"}, {"Origin": "null"}):
        assert client.post("api/stop", headers=headers).status_code == 403
    assert client.get("").headers["Referrer-Policy"] == "same-origin"


def test_paths_outside_project_are_rejected(client, image_directory):
    (image_directory / "eyespot-study" / "link").symlink_to(image_directory.parent)
    initial_paths = sorted(image_directory.parent.iterdir())
    polygon = {"name": "spot", "file": "../other.png", "points": [[0, 0], [9, 0], [9, 9]]}
    responses = [
        *(client.get(f"files/{name}") for name in ("..%2F..%2Fsecret.csv", "link/secret.csv")),
        client.get(f"files/{image_directory.parent}/secret.csv"),
        client.get("api/photograph", params={"file": "../other.png"}),
        client.get("api/archive", params={"folder": "link"}),
        client.post("api/choices", json={"table": "../secret.csv"}),
        client.post("api/choices", json={"images": ".."}),
        client.post("api/choices", json={"photograph": "../other.png"}),
        client.post("api/choices", json={"scale": "../a.TPS:mm"}),
        client.post("api/given/table", params={"name": "../../../a.csv"}, content=b"a"),
        client.post("api/drawn", json={"marks": [polygon]}),
        client.post("api/cutout/save", json={"file": "../other.png"}),
    ]
    assert [response.status_code for response in responses] == [422] * len(responses)
    assert sorted(image_directory.parent.iterdir()) == initial_paths
    (image_directory / "eyespot-study" / "link").unlink()


def test_job_quotes_column_name_and_ignores_project_modules(client, image_directory):
    client.post("api/choices", json={"label_columns": ["--out=x; ls"]})
    job = client.post("api/start/inspect").json()["jobs"]["inspect"]
    assert shlex.split(job["command"])[-1] == "--label-column=--out=x; ls"
    assert "still running" in client.post("api/start/fit").json()["error"]
    while job["state"] == "running":
        time.sleep(0.1)
        job = client.get("api/study").json()["jobs"]["inspect"]
    assert (job["state"], job["is_outdated"]) == ("done", False)
    assert (image_directory / "eyespot-study" / "commands.txt").read_text() == job["command"] + "\n"
    (image_directory / "labels.csv").touch()
    assert client.get("api/study").json()["jobs"]["inspect"]["is_outdated"]


def test_work_directory_is_excluded_from_image_scan(client, image_directory):
    (image_directory / "eyespot-study" / "a.png").write_bytes(
        (image_directory / "m00.png").read_bytes()
    )
    assert len(find_images(image_directory)[0]) == 4


def test_open_rejects_locked_foreign_or_missing_directory(client, image_directory, tmp_path):
    (tmp_path / "eyespot-study").mkdir()
    for path, message in [
        (image_directory, "already open"),
        (tmp_path, "Rename"),
        (tmp_path / "x", "is not a directory"),
    ]:
        with pytest.raises(eyespot.UserError, match=message), eyespot.open(path):
            pass


def test_new_photograph_marks_job_outdated(client, image_directory):
    client.post("api/start/inspect")
    assert not client.post("api/stop").json()["jobs"]["inspect"]["is_outdated"]
    (image_directory / "new.png").write_bytes((image_directory / "m00.png").read_bytes())
    assert client.post("api/survey").json()["jobs"]["inspect"]["is_outdated"]


def test_manually_edited_files_are_parsed_or_reported(client, image_directory):
    work_directory = image_directory / "eyespot-study"
    (work_directory / "palette.csv").write_text("Name;Colour\norange;#FF8800\nsoot;black\n")
    (work_directory / "logs" / "fit.json").touch()
    palette = client.get("api/drawn").json()["palette"]
    assert [entry["colour"] for entry in palette] == ["#ff8800", "#000000"]
    assert client.get("api/study").json()["jobs"]["fit"]["state"] == "new"
    (work_directory / "atlas-landmarks.csv").write_text("file,x1,y1\natlas.png,3,\n")
    assert "atlas-landmarks.csv" in client.get("api/drawn").json()["error"]
