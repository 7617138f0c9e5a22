"""The atlas stage of release 0.2.0 is reused unless atlas.remove_light=auto recoloured it."""

import shutil
from pathlib import Path
from unittest.mock import MagicMock

import pytest

from cluster.pipeline.runner import StageRunner
from cluster.pipeline.stages.atlas import RECOLOURING_CACHE_INPUT, AtlasStage
from cluster.presets.loader import load_run_config

STAGE_DIRECTORY = Path(__file__).parents[2] / "format" / "2" / "run" / "atlas"


def plan_atlas_stage(run_directory, remove_light):
    settings = {"atlas.backbone": "none", "atlas.remove_light": remove_light}
    stage = AtlasStage(load_run_config("quick", None, settings))
    fit = MagicMock(run_directory=run_directory, stage_outputs={})
    fit.inputs.images.signature = fit.inputs.test_split_fingerprint = "unchanged"
    return StageRunner(fit, [stage], MagicMock())._plan_stage(stage)


def complete_stage(output, is_recoloured):
    output.prepare_directory()
    shutil.copytree(STAGE_DIRECTORY / "atlas", output.directory / "atlas")
    if is_recoloured:
        path = output.directory / "atlas" / "atlas.json"
        path.write_text(path.read_text().replace('"remove_light": false', '"remove_light": true'))
    output.mark_complete()


@pytest.mark.parametrize(
    ("remove_light", "is_recoloured", "is_reused"),
    [("auto", True, False), ("auto", False, True), (True, True, True), (False, False, True)],
)
def test_legacy_atlas_is_invalid_only_if_auto_recoloured_it(
    remove_light, is_recoloured, is_reused, tmp_path
):
    legacy_output = plan_atlas_stage(tmp_path, remove_light)
    legacy_output.input_fingerprints.pop(RECOLOURING_CACHE_INPUT, None)
    complete_stage(legacy_output, is_recoloured)
    output = plan_atlas_stage(tmp_path, remove_light)
    assert output.is_complete == is_reused
    # Dependent stages include this key in theirs.
    assert (output.cache_key == legacy_output.cache_key) == is_reused
    if not is_reused:
        complete_stage(output, is_recoloured=False)
        assert plan_atlas_stage(tmp_path, remove_light).is_complete
