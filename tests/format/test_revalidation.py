"""A rerun recomputes a release's cached stage only if the current readers give another result.

A fault of an earlier reader is simulated by editing the outputs in a copy of format 2's run.
"""

import json
from contextlib import chdir
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from catalog.annotations.discovery import find_masks
from catalog.images.codec import Photo, encode_image
from catalog.runtime.atomic import write_bytes
from catalog.runtime.progress import NullProgress
from catalog.sources.dataset import read_items
from catalog.sources.factory import open_source
from cluster.pipeline.context import FitContext, FitInputs, PublishedFile
from cluster.pipeline.registry import create_stages, select_required_stages
from cluster.pipeline.revalidation import READER_INPUT, revalidate_output
from cluster.pipeline.run_directory import StageOutput
from cluster.pipeline.runner import StageRunner
from cluster.pipeline.weights import WeightCache
from cluster.presets.loader import load_run_config
from cluster.ray.executor import TaskExecutor
from cluster.tracking.events import RunTracker
from stored_runs import FORMAT_2, RecordingProgress, copy_run

INPUT_STAGES = ["calibrate", "segment", "atlas", "region", "pack"]


@pytest.fixture
def run_directory(tmp_path):
    with chdir(tmp_path):
        yield copy_run(FORMAT_2, tmp_path)


def create_fit(run_directory, progress):
    config = load_run_config("quick", run_directory / "config.toml", {})
    source = open_source(run_directory.parent / "images")
    dataset = read_items(source, config.labels)
    inputs, executor = FitInputs(source, dataset), TaskExecutor()
    return FitContext(
        inputs, run_directory, config, progress, executor, WeightCache(None), dataset.items
    )


def run_input_stages(run_directory):
    """Run the stages up to `pack`. Return those that were recomputed, and the messages."""
    fit = create_fit(run_directory, progress := RecordingProgress())
    runner = StageRunner(fit, create_stages(fit.config), RunTracker())
    runner.run_atlas_stages()
    runner.run_stages(select_required_stages("pack", runner.stages))
    cached_stages = {text.split(":")[0] for text in progress.messages if "cached outputs" in text}
    return [name for name in INPUT_STAGES if name not in cached_stages], progress.messages


def is_reused(fit, stage):
    """Return whether the complete, unverified outputs in the directory of `stage` are kept."""
    output = StageOutput(fit.run_directory / stage.name, stage.version, {})
    output._write_state(files=[])
    revised_output = replace(output, input_fingerprints=READER_INPUT)
    return revalidate_output(stage, fit, output, revised_output) == output


def get_stage(fit, name):
    return next(stage for stage in create_stages(fit.config) if stage.name == name)


def edit_first_image(run_directory, offset):
    """Add `offset` to the first preprocessed image, as a different decoder would."""
    [path] = run_directory.glob("pack/shards/*/ladder.u8")
    images = np.fromfile(path, np.uint8).reshape(24, -1).astype(int)
    images[0] += offset
    images.clip(0, 255).astype(np.uint8).tofile(path)
    manifest = json.loads((manifest_path := run_directory / "pack/contents.json").read_text())
    manifest["digests"]["ladder"] = "edited"
    manifest_path.write_text(json.dumps(manifest))


@pytest.mark.long
@pytest.mark.parametrize(("offset", "expected"), [(1, []), (10, ["atlas", "region", "pack"])])
def test_stages_rerun_once_if_pixels_differ_beyond_rounding(offset, expected, run_directory):
    edit_first_image(run_directory, -offset)
    assert run_input_stages(run_directory)[0] == expected
    rerun_stages, messages = run_input_stages(run_directory)
    assert rerun_stages == []
    assert not any("Verifying" in message for message in messages)


@pytest.mark.parametrize(("factor", "expected"), [(1 + 1e-6, True), (1.1, False)])
def test_calibration_is_reused_only_if_reproduced(factor, expected, run_directory):
    calibration = json.loads((path := run_directory / "calibrate/calibration.json").read_text())
    calibration["scales"][next(iter(calibration["scales"]))] *= factor
    path.write_text(json.dumps(calibration))
    fit = create_fit(run_directory, NullProgress())
    assert is_reused(fit, get_stage(fit, "calibrate")) == expected


@pytest.mark.parametrize("is_unchanged", [True, False])
def test_segmenter_is_reused_only_if_masks_are_reproduced(is_unchanged, run_directory):
    fit = create_fit(run_directory, NullProgress())
    stage, file = get_stage(fit, "segment"), fit.items.files[0]
    photo = Photo.from_path(run_directory.parent / "images" / file)
    polygon = {"points": [[5, 5], [40, 5], [20, 30]]}
    mask_path = run_directory.parent / "outline.json"
    mask_path.write_text(json.dumps({"imagePath": file, "shapes": [polygon]}))
    mask = find_masks(mask_path, [file])[0][file].rasterise_mask(photo)
    stored_path = run_directory / "segment/cutter/drawn" / f"{photo.digest}.png"
    write_bytes(stored_path, encode_image(mask if is_unchanged else np.roll(mask, 3)))
    fit.config = load_run_config(
        "quick", run_directory / "config.toml", {"data.masks": str(mask_path)}
    )
    assert is_reused(fit, stage) == is_unchanged


def test_missing_atlas_is_retried_if_a_photograph_has_padding(run_directory):
    (run_directory / "atlas/atlas").rename(run_directory / "unused")
    fit = create_fit(run_directory, NullProgress())
    padded = np.zeros((96, 64, 3), np.uint8)
    padded[16:80], padded[40:56, 20:44] = 200, 60
    Image.fromarray(padded).save(run_directory.parent / "images" / fit.inputs.non_test_files[0])
    assert not is_reused(fit, get_stage(fit, "atlas"))


def test_changed_tokenizer_keeps_features_and_rebuilds_model(run_directory):
    fit = create_fit(run_directory, NullProgress())
    for name in ("features", "model"):
        write_bytes(run_directory / name / "tokenizer.json", b"old")
    tower = SimpleNamespace(tokenizer=SimpleNamespace(to_str=lambda: "new"))
    network = SimpleNamespace(load_network=lambda: SimpleNamespace(text_tower=tower))
    assert is_reused(fit, SimpleNamespace(name="features", version=1, networks=[network]))
    assert (run_directory / "features/tokenizer.json").read_text() == "new"
    fit.stage_outputs["features"] = StageOutput(run_directory / "features", 1, {})
    fit.published_files["tokenizer.json"] = PublishedFile("features", None)
    assert not is_reused(fit, get_stage(fit, "index"))
