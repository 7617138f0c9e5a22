"""Sweeps with real Ray Tune."""

import csv
from functools import partial

import pytest
import torch
from mlflow import MlflowClient

import eyespot
from catalog.runtime.fingerprints import get_file_signature
from catalog.synthetic.demo import LABEL_COLUMNS
from cluster.presets.loader import load_run_config
from cluster.sweeps.search_space import load_search_space
from trainers.ladder.prior import standardise_codes

load_quick_config = partial(load_run_config, "quick", None)


@pytest.mark.long
def test_poor_trials_stop_early_and_repeated_sweep_is_cached(
    specimens, tiny, ray_session, tmp_path
):
    (study_path := tmp_path / "rates.toml").write_text("ladder.learning_rate = [1e-3, 1e-2, 1e-9]")
    settings = tiny | {"ladder.steps": 40, "ladder.trial_steps": 0}
    run_sweep = partial(
        eyespot.sweep, study_path, specimens[0], tmp_path / "out", settings=settings
    )
    result = run_sweep()
    assert [(row["ladder.learning_rate"], row["status"]) for row in result.rows] == [
        (1e-2, "finished"),
        (1e-3, "finished"),
        (1e-9, "stopped"),
    ]
    assert result.rows[2]["percent"] == 25
    assert load_run_config("paper", result.best, {}) == load_quick_config(
        settings | {"ladder.learning_rate": 1e-2}
    )
    table_rows = csv.DictReader(result.table.read_text("utf-8-sig").splitlines())
    assert [row["trial"] for row in table_rows] == ["2", "1", "3"]
    assert "ladder.learning_rate" in result.plot.read_text()
    stage_names = [path.name for path in (tmp_path / "out").glob("stages/*/[!.]*")]
    assert [stage_names.count(name) for name in ("pack", "gan", "finetune")] == [1, 1, 3]

    client = MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    parent = client.get_run((tmp_path / "out" / "tracking.txt").read_text()).info
    query = f"tags.mlflow.parentRunId = '{parent.run_id}'"
    children = client.search_runs([parent.experiment_id], query)
    assert [child.info.status for child in children] == ["FINISHED"] * 3

    checkpoints = {
        path: get_file_signature(path) for path in (tmp_path / "out").rglob("checkpoint.*")
    }
    assert run_sweep().rows == result.rows
    assert {path: get_file_signature(path) for path in checkpoints} == checkpoints


@pytest.mark.long
def test_template_sweep_skips_ladder_stages(specimens, local_backbone, ray_session, tmp_path):
    (study_path := tmp_path / "study.toml").write_text(
        "[templates]\nridge = [1e9, 0.2]\ncomponents = [1, 32]"
    )
    result = eyespot.sweep(
        study_path,
        specimens[0],
        tmp_path / "out",
        labels=specimens[1],
        label_columns=LABEL_COLUMNS,
        settings={
            "backbone.name": str(local_backbone),
            "backbone.size": 32,
            "atlas.enabled": False,
        },
    )
    assert result.rows[0]["templates.components"] == 32
    assert result.rows[-1]["templates.components"] == 1
    stage_names = sorted(path.name for path in (tmp_path / "out").glob("stages/*/[!.]*"))
    assert stage_names == ["features", "pack", *["templates"] * 4]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ladder.stepz = [1]", "Did you mean 'ladder.steps'"),
        ("ladder.steps = 5", "must be a non-empty list"),
        ("ladder.steps = [5, -1]", "Invalid value -1"),
        ("workers = [1, 2]", "cannot be swept"),
        ("score = 'mmd'\nseed = [1]", "Unknown score"),
        ("score = 'prior_psnr'\nladder.enabled = [false]", "requires ladder.enabled=true"),
        (f"seed = {list(range(40))}\nladder.steps = {list(range(1, 40))}", "1,560 trials"),
        ("", "sweeps no settings"),
    ],
)
def test_invalid_study_is_rejected(text, message, tmp_path):
    (tmp_path / "study.toml").write_text(text)
    with pytest.raises(eyespot.UserError, match=message):
        load_search_space(str(tmp_path / "study.toml"), load_quick_config)


def test_gan_sweep_enables_pretraining(tmp_path):
    (tmp_path / "study.toml").write_text("gan.steps = [5, 10]")
    trials = load_search_space(str(tmp_path / "study.toml"), load_quick_config).trials
    assert [trial.config.is_pretraining_enabled for trial in trials] == [True, True]


@pytest.mark.parametrize("name", ["bandwidths", "templates"])
def test_builtin_study_includes_default_config(name):
    assert load_quick_config({}).to_flat_dict() in [
        trial.config.to_flat_dict() for trial in load_search_space(name, load_quick_config).trials
    ]


def test_standardise_codes_whitens_and_preserves_prior_samples():
    samples = torch.randn(4000, 2, 3, generator=torch.Generator().manual_seed(0))
    codes = 1 + samples @ torch.tensor([[2.0, 1, 0], [0, 0.3, 0], [0, 1, 1]])
    standardised = standardise_codes(codes, codes)
    torch.testing.assert_close(standardised[:, 1].T.cov(), torch.eye(3), atol=1e-3, rtol=0)
    assert standardised.mean(0).abs().max() < 1e-4
    assert (standardise_codes(samples, samples) - samples).std() < 0.05
