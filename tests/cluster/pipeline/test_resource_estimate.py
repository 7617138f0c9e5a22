"""Resource estimates, the memory check, and initialisation from an earlier model."""

import re

import pytest

import eyespot
from catalog.labels.label_matrix import LabelMatrix
from cluster.pipeline.registry import create_stages
from cluster.pipeline.resource_estimate import check_memory, estimate_resources
from cluster.pipeline.stage import Workload
from cluster.presets.loader import load_run_config


def plan_fit(preset, image_count, settings):
    workload = Workload(image_count, LabelMatrix.create_empty(image_count))
    return create_stages(load_run_config(preset, None, settings)), workload


def test_oversized_critics_are_rejected_before_training(refit, tmp_path, monkeypatch):
    monkeypatch.setattr("cluster.pipeline.resource_estimate.DRIVER_MEMORY_BYTES", -(2**40))
    monkeypatch.setattr("cluster.pipeline.resource_estimate.get_memory_limit", lambda: 10**6)
    with pytest.raises(eyespot.UserError, match=r"templates stage needs.*templates\.environments"):
        refit(tmp_path / "run")
    assert not (tmp_path / "run" / "pack").exists()


def test_memory_error_suggests_batch_size_that_fits(specimens, tmp_path):
    settings = {"ladder.size": 256, "ladder.batch": 1_000_000}
    with pytest.raises(eyespot.UserError, match=r"--set ladder\.batch=\d+") as error:
        eyespot.fit(specimens[0], tmp_path / "run", settings=settings)
    assert not (tmp_path / "run" / "pack").exists()
    batch_size = int(re.search(r"batch=(\d+)", str(error.value))[1])
    check_memory(*plan_fit("quick", 100, settings | {"ladder.batch": batch_size}))
    with pytest.raises(eyespot.UserError):
        check_memory(
            *plan_fit("quick", 100, settings | {"ladder.batch": batch_size * 11 // 10 + 2})
        )


def test_estimates_scale_with_workload():
    quick, large, paper = (
        estimate_resources(*plan_fit(preset, image_count, {}))
        for preset, image_count in [("quick", 2000), ("quick", 200_000), ("paper", 2000)]
    )
    assert large.disk_bytes > 200_000 * 48 * 48 * 4 > quick.disk_bytes
    assert large.memory_bytes == quick.memory_bytes < paper.memory_bytes
    assert paper.disk_bytes > 19_000 * 256 * 256 * 4


def test_ladder_init_determines_architecture(run, specimens):
    overrides = {"ladder.init": str(run)}
    standard_config, quick_config = (
        load_run_config(preset, None, overrides) for preset in ("standard", "quick")
    )
    assert standard_config.initial_model is quick_config.initial_model
    ladder = standard_config.ladder
    assert (ladder.size, ladder.widths) == (24, (16, 16, 16, 16))
    with pytest.raises(eyespot.UserError, match=r"ladder\.size=24"):
        load_run_config("quick", None, overrides | {"ladder.size": 48})
    with pytest.raises(eyespot.UserError, match="another --out"):
        eyespot.fit(specimens[0], run, settings=overrides)
    with pytest.raises(eyespot.UserError, match="no model at"):
        load_run_config("quick", None, {"ladder.init": str(run / "missing")})
