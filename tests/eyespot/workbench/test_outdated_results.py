"""The workbench neither computes nor offers results from inputs that have since changed."""

import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pandas as pd
import pytest

import eyespot
from eyespot.workbench.command_lines import (
    COMMAND_BUILDERS,
    format_command_line,
    parse_command_lines,
)

FIXTURE_DIRECTORY = Path(__file__).parents[2] / "format" / "2"


@pytest.fixture
def work_directory(tmp_path):
    shutil.copy(FIXTURE_DIRECTORY / "moth0024.png", tmp_path)
    shutil.copytree(FIXTURE_DIRECTORY / "model", tmp_path / "eyespot-study" / "run" / "model")
    (tmp_path / "eyespot-study" / ".eyespot").touch()
    return tmp_path / "eyespot-study"


@pytest.fixture
def client(work_directory):
    with (
        eyespot.open(work_directory.parent) as url,
        httpx.Client(base_url=url, timeout=60) as client,
    ):
        yield client


@pytest.fixture
def stub_commands(monkeypatch):
    """Replace each job's subprocess with one that exits successfully."""
    start_process = subprocess.Popen
    monkeypatch.setattr(
        subprocess,
        "Popen",
        lambda _, **options: start_process([sys.executable, "-c", ""], **options),
    )


def run_job(client, name):
    job = client.post(f"api/start/{name}").raise_for_status().json()["jobs"][name]
    while job["state"] == "running":
        time.sleep(0.05)
        job = client.get("api/study").json()["jobs"][name]
    assert job["state"] == "done", job["lines"]


def test_measure_drops_removed_regions_and_marks(client, work_directory):
    model = eyespot.load(work_directory / "run")
    table_path = work_directory / "traits.csv"
    stored_columns = {"front_area_px", "eyespot_count"}
    traits = eyespot.measure(model, work_directory.parent, table_path, quiet=True)
    assert stored_columns <= set(traits) and (work_directory / "traits-marks.csv").exists()
    run_job(client, "measure")
    assert not stored_columns & set(pd.read_csv(table_path))
    assert not (work_directory / "traits-marks.csv").exists()
    config = model.trait_store.load_config()
    assert not config.regions and not config.mark_detector


@pytest.mark.usefixtures("stub_commands")
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"scale": "20"}, "scale"),
        ({"scale": ""}, "scale"),
        ({"has_chart": True}, "ColorChecker"),
        ({"has_objects": True}, "multiple-objects"),
        ({}, "masks"),
    ],
)
def test_measure_requires_refit_after_preprocessing_change(client, work_directory, changes, cause):
    client.post("api/choices", json={"scale": "10"})
    run_job(client, "fit")
    client.post("api/choices", json={"preset": "standard"})
    run_job(client, "measure")
    client.post("api/choices", json=changes)
    if cause == "masks":
        (work_directory / "masks").mkdir()
        (work_directory / "masks" / "moth0024.png.png").touch()
    assert client.get("api/study").json()["jobs"]["measure"]["is_outdated"]
    response = client.post("api/start/measure")
    assert response.status_code == 422 and cause in response.json()["error"]
    run_job(client, "fit")
    run_job(client, "measure")


@pytest.mark.usefixtures("stub_commands")
def test_outdated_table_is_not_listed_or_served(client, work_directory):
    run_job(client, "measure")
    (work_directory / "traits.csv").write_text("file,area_px\n")
    assert "traits.csv" in client.get("api/results").json()["tables"]
    assert client.get("files/traits.csv").status_code == 200
    client.post("api/choices", json={"colours": 3})
    assert "traits.csv" not in client.get("api/results").json()["tables"]
    assert "out of date" in client.get("files/traits.csv").json()["error"]


@pytest.mark.usefixtures("stub_commands")
def test_history_preserves_newline_in_argument(client, work_directory):
    value = "it's\neyespot fit \"a\r\u2028b"
    client.post("api/choices", json={"test": value})
    for name in ("report", "fit", "report", "measure"):
        run_job(client, name)
    script = (work_directory / "commands.txt").read_bytes().decode()
    jobs = client.get("api/study").json()["jobs"]
    assert script == "".join(f"{jobs[name]['command']}\n" for name in ("fit", "measure", "report"))
    assert f"--test={value}" in shlex.split(script)


def test_command_lines_with_newline_in_file_name_round_trip():
    commands = {name: format_command_line([name, "./a'\n\"b.png"]) for name in COMMAND_BUILDERS}
    assert parse_command_lines("\n".join(commands.values())) == commands
