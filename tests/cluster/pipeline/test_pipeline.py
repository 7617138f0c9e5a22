"""End-to-end fits with real Ray and MLflow."""

import csv
import shutil

import numpy as np
import pytest
from mlflow import MlflowClient
from safetensors.numpy import load_file

import eyespot
from catalog.images.codec import encode_image
from catalog.images.pixels import composite_uint8_on_white
from catalog.runtime.progress import NullProgress
from catalog.sources.dataset import read_items
from catalog.sources.factory import open_source
from catalog.synthetic.moths import render_specimen, sample_factors
from cluster.pipeline.context import FitContext, FitInputs
from cluster.pipeline.run_directory import StageOutput, lock_run_directory
from cluster.pipeline.stages.ladder import TRIAL_STAGES, FinetuneStage
from cluster.pipeline.stages.preprocess import PreprocessStage
from cluster.pipeline.weights import WeightCache
from cluster.presets.loader import load_run_config
from cluster.ray.executor import TaskExecutor
from cluster.tracking.events import RunTracker
from studies.statistics.scales import measure_code_effects
from trainers.log import TrainingLog

STAGES = ["pack", "gan", "generate", "pretrain", "trial-dhrl", "trial-real", "finetune"]
STAGES += ["features", "templates", "export", "index", "report"]


def read_mlflow_runs(run):
    client = MlflowClient(f"sqlite:///{run.parent}/mlflow.db")
    parent = client.get_run((run / "tracking.txt").read_text())
    query = f"tags.mlflow.parentRunId = '{parent.info.run_id}'"
    children = client.search_runs([parent.info.experiment_id], query, order_by=["start_time"])
    return client, parent, {child.info.run_name: child for child in children}


def list_rerun_stages(run):
    *_, stages = read_mlflow_runs(run)
    return [name for name, child in stages.items() if "eyespot.reused" not in child.data.tags]


def test_mlflow_records_params_and_metrics_but_no_artifacts(run):
    client, parent, stages = read_mlflow_runs(run)
    assert list(stages) == STAGES
    assert {mlflow_run.info.status for mlflow_run in (parent, *stages.values())} == {"FINISHED"}
    assert {"eyespot.data", "eyespot.code", "eyespot.version"} <= parent.data.tags.keys()
    assert parent.data.metrics["system/system_memory_usage_megabytes"] > 0
    finetune_run_id = stages["finetune"].info.run_id
    assert parent.data.params["ladder.steps"] == stages["finetune"].data.params["ladder.steps"]
    steps = [metric.step for metric in client.get_metric_history(finetune_run_id, "pixel")]
    assert steps == list(range(25, 201, 25))
    assert not any(client.list_artifacts(child.info.run_id) for child in (parent, *stages.values()))


def test_only_stages_with_changed_inputs_rerun(run, refit, model, tmp_path):
    run_copy = shutil.copytree(run, tmp_path / "copy")
    assert refit(run_copy).version == model.version
    assert list_rerun_stages(run_copy) == []
    (run_copy / "report" / "notes.txt").write_text("mine")
    assert refit(run_copy, **{"templates.ridge": 2}).version != model.version
    assert list_rerun_stages(run_copy) == ["templates", "index", "report"]
    assert (run_copy / "report-1" / "notes.txt").read_text() == "mine"
    (run_copy / "model" / "encoder.onnx").write_bytes(b"damaged")
    refit(run_copy, **{"templates.ridge": 2})
    assert list_rerun_stages(run_copy) == ["index"]
    refit(run_copy)
    assert "report" in list_rerun_stages(run_copy)
    assert not (run_copy / "report-2").exists()


def test_test_split_does_not_affect_model(specimens, paths, model, tiny, without_ray, tmp_path):
    images = shutil.copytree(specimens[0], tmp_path / "images")
    for path in paths[7::8]:
        # A copy of a training image would move that image to the test split.
        (images / path.name).write_bytes(encode_image(np.full((64, 96, 3), 90, np.uint8)))
    rows = [line.split(",") for line in specimens[1].read_text().splitlines()]
    lines = [",".join([row[0], "red", *row[2:]] if row[4] == "test" else row) for row in rows]
    (tmp_path / "labels.csv").write_text("\n".join(lines))
    columns = [column.name for column in model.manifest.columns]
    modified_model = eyespot.fit(
        images,
        tmp_path / "run",
        labels=tmp_path / "labels.csv",
        label_columns=columns,
        settings=tiny,
    )
    np.testing.assert_allclose(modified_model.encode(paths[:5]), model.encode(paths[:5]), atol=1e-5)
    np.testing.assert_allclose(
        modified_model.classify(paths[:5]), model.classify(paths[:5]), atol=1e-4
    )


def test_report_states_trial_outcome(run):
    last_entries = [
        TrainingLog(run / name).read_entries()[-1] for name in ("trial-dhrl", "trial-real")
    ]
    assert [entry["step"] for entry in last_entries] == [10, 20]
    outcome = (
        "kept"
        if last_entries[0]["validation_psnr"] >= last_entries[1]["validation_psnr"]
        else "dropped"
    )
    assert f"the GAN was {outcome}" in (run / "report" / "index.html").read_text()


@pytest.mark.parametrize("best_trial", TRIAL_STAGES)
def test_finetune_starts_from_best_trial_weights(best_trial, run, specimens, tmp_path):
    """One step at a negligible learning rate leaves the initial weights unchanged."""
    run_copy = shutil.copytree(run, tmp_path / "copy", ignore=shutil.ignore_patterns("finetune"))
    for name in TRIAL_STAGES:
        TrainingLog(run_copy / name).append_entry(
            99, {"validation_psnr": 30.0 if name == best_trial else 20.0}
        )
    config = load_run_config(
        "quick", run / "config.toml", {"ladder.steps": 1, "ladder.learning_rate": 1e-9}
    )
    inputs = FitInputs(open_source(specimens[0]), read_items(specimens[0], config.labels))
    fit = FitContext(
        inputs,
        run_copy,
        config,
        NullProgress(),
        TaskExecutor(),
        WeightCache(None),
        inputs.dataset.items,
    )
    fit.stage_outputs = {
        name: StageOutput(run_copy / name, 1, {}) for name in ("pack", *TRIAL_STAGES, "finetune")
    }
    PreprocessStage(config).after_run(fit, run_copy / "pack")
    (run_copy / "finetune").mkdir()
    FinetuneStage(config).write_outputs(fit, run_copy / "finetune", RunTracker())
    checkpoints = {
        name: load_file(fit.get_training_log(name).checkpoint_path)
        for name in (*TRIAL_STAGES, "finetune")
    }
    weight_names = [key for key in checkpoints["finetune"] if key.endswith(".weight")]
    for name in TRIAL_STAGES:
        max_difference = max(
            np.abs(checkpoints[name][key] - checkpoints["finetune"][key]).max()
            for key in weight_names
        )
        assert max_difference < 1e-6 if name == best_trial else max_difference > 1e-3


def test_codes_are_sorted_by_descending_effect(model):
    effects = np.array(model.manifest.effects)
    assert (np.diff(effects) <= 0).all()
    measured_effects = measure_code_effects(
        model.decode, np.array(model.collection.arrays["codes"])
    )
    assert np.corrcoef(effects.ravel(), measured_effects.ravel())[0, 1] > 0.95


def test_concurrent_fit_in_same_directory_is_rejected(refit, tmp_path):
    with lock_run_directory(tmp_path), pytest.raises(eyespot.UserError, match="Another fit"):
        refit(tmp_path)


@pytest.fixture
def small_image_directory(paths, tmp_path):
    (tmp_path / "images").mkdir()
    for path in paths[:30]:
        shutil.copy(path, tmp_path / "images")
    return tmp_path / "images"


def test_search_works_without_ladder_or_labels(small_image_directory, local_backbone):
    settings = {"ladder.enabled": False, "backbone.name": str(local_backbone)}
    model = eyespot.fit(
        small_image_directory, small_image_directory.parent / "run", settings=settings
    )
    query_image = render_specimen(sample_factors(4, 0)[3] + 0.001)
    assert model.search(query_image, 1)[0].file == "moth0003.png"
    with pytest.raises(eyespot.UserError, match=r"ladder\.enabled=false"):
        model.encode(query_image)
    with pytest.raises(eyespot.UserError, match="neither labels to learn from nor a GAN"):
        model.search(query_image, with_labels=["red"])


def render_photograph(factors, scale, offset):
    scene = np.full((240, 300, 3), 255, np.uint8)
    moth = composite_uint8_on_white(render_specimen(factors, round(96 * scale), round(144 * scale)))
    scene[offset : offset + len(moth), offset : offset + moth.shape[1]] = moth
    return scene


@pytest.mark.long
def test_raw_photographs_are_preprocessed_identically_for_training_and_queries(
    tiny, without_ray, tmp_path
):
    factors, scales = sample_factors(16, 1), np.linspace(1, 1.6, 16)
    (tmp_path / "raw").mkdir()
    for index, (specimen, scale) in enumerate(zip(factors, scales, strict=True)):
        (tmp_path / "raw" / f"{index}.png").write_bytes(
            encode_image(render_photograph(specimen, scale, 30))
        )
    (tmp_path / "raw" / "blank.png").write_bytes(encode_image(np.full((99, 99, 3), 255, np.uint8)))
    settings = tiny | {"gan.enabled": False, "ladder.steps": 100}
    model = eyespot.fit(tmp_path / "raw", tmp_path / "run", masks="auto", settings=settings)
    files = model.collection.items.files
    assert len(files) == 16
    stored_codes = model.collection.arrays["codes"]
    np.testing.assert_allclose(
        model.encode([tmp_path / "raw" / file for file in files]), stored_codes, atol=1e-4
    )
    rotated_images = [np.rot90(render_photograph(specimen, 1.2, 60)) for specimen in factors]
    top_files = [model.search(image, 1)[0].file for image in rotated_images]
    assert sum(file == f"{index}.png" for index, file in enumerate(top_files)) >= 14
    with (tmp_path / "run" / "report" / "codes.csv").open() as file:
        sizes = {row["file"]: float(row["specimen_size"]) for row in csv.DictReader(file)}
    spans = [
        np.ptp(render_specimen(specimen)[..., 3].any(0).nonzero()) for specimen in factors
    ] * scales
    np.testing.assert_allclose([sizes[f"{index}.png"] for index in range(16)], spans, rtol=0.06)
