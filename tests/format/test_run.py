"""Resuming the run directories that each release left when a fit was interrupted.

In format 1, pack, gan and generate are complete, pretrain has a checkpoint at step 4 of 12, and
finetune has no checkpoint. Those stages' versions have changed since, so they must run again.
In format 2, finetune has a checkpoint at step 4 of 12, and all earlier stages must be reused.

run-answers.json has the codes that the release computed on completing the run. Users have
directories like these, so a fixture is never regenerated.
"""

import json
import re
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import eyespot
from cluster.pipeline.fit import run_fit
from cluster.presets.loader import load_run_config
from stored_runs import FORMAT_1, FORMAT_2, RecordingProgress, copy_run

OUTDATED_STAGES = ["pack", "gan", "generate", "pretrain", "finetune"]
"""The stages that format 1's run had started."""
COMPLETED_STAGES = [
    "calibrate",
    "segment",
    "atlas",
    "region",
    "pack",
    "gan",
    "generate",
    "pretrain",
]
"""The stages that format 2's run had completed."""
TOLERANCE = 0.005
"""Absolute, for codes. Kernels for another instruction set change them by about 0.0001."""


class ResumedRun(NamedTuple):
    fixture_directory: Path
    run_directory: Path
    messages: list[str]


def poison_outputs(run_directory):
    """Corrupt each stage's output but keep it parseable, so that reusing it raises no error."""
    for path in run_directory.glob("*/*.u8"):
        path.write_bytes(bytes(path.stat().st_size))
    for path in run_directory.glob("*/checkpoint.safetensors"):
        with safe_open(path, "numpy") as checkpoint:
            metadata = checkpoint.metadata()
        weights = load_file(path)
        for array in weights.values():
            if array.dtype == np.float32:
                array.fill(0)
        save_file(weights, path, metadata)
    for path in run_directory.glob("*/curves.jsonl"):
        entries = [json.loads(line) | {"poison": 1} for line in path.read_text().splitlines()]
        path.write_text("".join(f"{json.dumps(entry)}\n" for entry in entries))
    for stage in OUTDATED_STAGES:
        (run_directory / stage / "poison.txt").write_text("poison")


def resume_run(fixture_directory, run_directory):
    progress = RecordingProgress()
    with chdir(run_directory.parent):
        config = load_run_config("quick", run_directory / "config.toml", {})
        run_fit(run_directory.parent / "images", run_directory, config, progress)
    return ResumedRun(fixture_directory, run_directory, progress.messages)


def read_json(path):
    return json.loads(path.read_text("utf-8"))


@pytest.fixture(scope="module")
def format_1_run(ray_session, tmp_path_factory):
    run_directory = copy_run(FORMAT_1, tmp_path_factory.mktemp("format"))
    poison_outputs(run_directory)
    return resume_run(FORMAT_1, run_directory)


@pytest.fixture(scope="module")
def format_2_run(ray_session, tmp_path_factory):
    return resume_run(FORMAT_2, copy_run(FORMAT_2, tmp_path_factory.mktemp("format")))


@pytest.fixture(params=["format_1_run", "format_2_run"])
def resumed_run(request):
    return request.getfixturevalue(request.param)


def test_resume_writes_collection_and_report(resumed_run):
    query_image, *other_images = sorted((resumed_run.run_directory.parent / "images").iterdir())
    hits = eyespot.load(resumed_run.run_directory).search(query_image, 100)
    assert sorted(hit.file for hit in hits) == [image.name for image in other_images]
    assert (resumed_run.run_directory / "report" / "index.html").exists()


def test_resume_matches_recorded_codes(resumed_run):
    expected = read_json(resumed_run.fixture_directory / "run-answers.json")
    images = [resumed_run.run_directory.parent / "images" / name for name in expected]
    codes = eyespot.load(resumed_run.run_directory).encode(images)
    np.testing.assert_allclose(codes, list(expected.values()), rtol=0, atol=TOLERANCE)


def test_resume_reports_outdated_stages(format_1_run):
    pattern = r"earlier Eyespot version and will be rerun, with their dependants: ([^.]*)"
    [stages] = re.findall(pattern, "\n".join(format_1_run.messages))
    assert stages.split(", ") == OUTDATED_STAGES


def test_resume_discards_outdated_outputs(format_1_run):
    _, run_directory, messages = format_1_run
    assert [text for text in messages if "resuming" in text or "cached outputs" in text] == []
    paths = [path for path in run_directory.rglob("*") if path.is_file()]
    assert [path for path in paths if b"poison" in path.read_bytes()] == []
    pixel_paths = [path for path in paths if path.suffix == ".u8" and any(path.read_bytes())]
    stages = {path.relative_to(run_directory).parts[0] for path in pixel_paths}
    assert stages == {"pack", "generate"}


@pytest.mark.parametrize("stage", COMPLETED_STAGES)
def test_resume_reuses_completed_stage(stage, format_2_run):
    assert f"{stage}: unchanged, using cached outputs." in format_2_run.messages
    for path in filter(Path.is_file, (FORMAT_2 / "run" / stage).rglob("*")):
        relative_path = path.relative_to(FORMAT_2 / "run")
        content = (format_2_run.run_directory / relative_path).read_bytes()
        assert content == path.read_bytes(), relative_path


def test_resume_continues_from_checkpoint(format_2_run):
    assert "finetune: resuming from step 4." in format_2_run.messages
    curves = (format_2_run.run_directory / "finetune" / "curves.jsonl").read_text()
    entries = [json.loads(line) for line in curves.splitlines()]
    assert [entry["step"] for entry in entries] == [4, 8, 12]
    assert entries[0] == read_json(FORMAT_2 / "run" / "finetune" / "curves.jsonl")
    assert entries[-1].keys() == entries[0].keys()


def test_stage_cache_keys_match_recorded_keys(format_2_run):
    """A different key would make a completed run of the release repeat that stage."""
    expected = read_json(FORMAT_2 / "run-stages.json")
    actual = {
        stage: read_json(format_2_run.run_directory / stage / ".stage.json") for stage in expected
    }
    # Raising a stage's version invalidates it deliberately, along with the stages after it.
    for stage, state in expected.items():
        if actual[stage]["version"] > state["version"]:
            break
        assert actual[stage]["inputs"] == state["inputs"], stage
        assert actual[stage]["key"] == state["key"], stage


def test_resume_writes_same_model_schema(format_2_run):
    """The new model has every file, tensor name and top-level JSON key of the release's."""
    for path in (FORMAT_2 / "model").rglob("[!.]*.*"):
        relative_path = path.relative_to(FORMAT_2 / "model")
        if relative_path.parts[0] in ("collection", "labels", "traits"):
            continue
        new_path = format_2_run.run_directory / "model" / relative_path
        assert new_path.is_file()
        if read_file := {".safetensors": load_file, ".json": read_json}.get(path.suffix):
            assert read_file(new_path).keys() >= read_file(path).keys(), relative_path
