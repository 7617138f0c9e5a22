"""Registering a third-party stage, view, ONNX graph and backbone."""

import numpy as np
import pytest
import torch
from torch import nn

import eyespot
from catalog.preprocessing.views import ViewRequest
from catalog.runtime.progress import NullProgress
from catalog.runtime.shards import open_sharded_array
from catalog.synthetic.demo import LABEL_COLUMNS, write_specimens
from cluster.pipeline import registry as stage_registry
from cluster.pipeline.fit import estimate_fit, run_fit
from cluster.pipeline.stage import Stage, StageCost
from cluster.presets.loader import load_run_config
from serving.model.manifest import GraphEntry
from trainers.backbones import registry as backbone_registry
from trainers.backbones.interface import Backbone
from trainers.onnx_export import export_onnx


class RecordingProgress(NullProgress):
    def __init__(self):
        self.text = ""

    def log_message(self, text):
        self.text += f"{text}\n"

    def list_cached_stages(self):
        lines = self.text.splitlines()
        return [line.split(":")[0] for line in lines if line.endswith("using cached outputs.")]


class SingleLayerNetwork(nn.Conv2d):
    def forward(self, images):
        return [super().forward(images).relu()]


def build_backbone():
    torch.manual_seed(0)
    return Backbone(SingleLayerNetwork(3, 12, 4, 4))


class MeanColour(nn.Module):
    def forward(self, pixels):
        return pixels.float().mean((1, 2))


class ColourStage(Stage):
    name, version, dependencies = "colour", 1, ("pack",)
    required_outputs, published = ("colours.npy", "colour.onnx"), ("colour.onnx",)
    should_interrupt = False

    def __init__(self, config):
        super().__init__(config)
        self.views = {"miniature": ViewRequest(8, 2, alpha=False)}
        self.graphs = {"colour.onnx": GraphEntry(view="miniature")}

    def estimate_cost(self, workload):
        return StageCost(seconds=600 * workload.image_count)

    def write_outputs(self, fit, directory, tracker):
        pixels = fit.preprocessed.open_pixels("miniature")[:]
        if not (directory / "colours.npy").exists():
            np.save(directory / "colours.npy", pixels.mean((1, 2)))
        if self.should_interrupt:
            raise KeyboardInterrupt
        export_onnx(MeanColour(), {"pixels": pixels[:2]}, ["colour"], directory / "colour.onnx")


@pytest.fixture
def registered_extensions(monkeypatch):
    monkeypatch.setattr(stage_registry, "STAGES", [*stage_registry.STAGES])
    monkeypatch.setattr(backbone_registry, "_registered", {})
    stage_registry.register_stage(ColourStage)
    backbone_registry.register_backbone("one-layer", build_backbone, version=1, operations=100)


def test_extensions_work_in_dry_run_fit_and_resume(registered_extensions, tmp_path, monkeypatch):
    (images, table), run = write_specimens(tmp_path, 24), tmp_path / "run"
    settings = {"ladder.enabled": False, "backbone.name": "one-layer", "backbone.size": 32}
    labels = {"table": str(table), "columns": LABEL_COLUMNS}
    config = load_run_config("quick", None, settings | {"labels": labels})

    def record_progress(fit_function):
        fit_function(images, run, config, progress := RecordingProgress())
        return progress

    estimate = record_progress(estimate_fit).text
    assert "this machine: 4 hours" in estimate and "colour (4 hours), features (" in estimate

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ColourStage, "should_interrupt", True)
        record_progress(run_fit)
    initial_mtime = (run / "colour" / "colours.npy").stat().st_mtime_ns
    assert record_progress(run_fit).list_cached_stages() == ["pack"]
    assert (run / "colour" / "colours.npy").stat().st_mtime_ns == initial_mtime

    model, paths = eyespot.load(run), sorted(images.iterdir())
    colours = np.concatenate([*model.run("colour.onnx", paths)])
    np.testing.assert_allclose(colours, np.load(run / "colour" / "colours.npy"), atol=1e-3)
    assert open_sharded_array(run / "features" / "features.npy").shape == (24, 12)
    assert model.classify(paths).shape == (24, len(model.labels))

    monkeypatch.setattr(ColourStage, "version", 2)
    backbone_registry.register_backbone("one-layer", build_backbone, version=2, operations=100)
    assert "will be rerun, with their dependants: colour." in record_progress(estimate_fit).text
    rerun_progress = record_progress(run_fit)
    assert rerun_progress.list_cached_stages() == ["pack"]
    assert (
        "features: rerunning after a change in the weights of backbone.name." in rerun_progress.text
    )
    assert (run / "colour" / "colours.npy").stat().st_mtime_ns > initial_mtime


def test_register_stage_rejects_duplicate_name_and_unknown_dependency(registered_extensions):
    with pytest.raises(ValueError, match="named colour is already registered"):
        stage_registry.register_stage(ColourStage)
    with pytest.raises(ValueError, match="unknown stages: pakc"):
        stage_registry.register_stage(
            type("Other", (ColourStage,), {"name": "other", "dependencies": ("pakc",)})
        )
