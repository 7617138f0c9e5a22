"""The `on_atlas` overrides, and runs without an atlas."""

import shutil
from pathlib import Path

import pytest

from catalog.runtime.errors import UserError
from cluster.pipeline.registry import create_stages
from cluster.pipeline.stages.ladder import FinetuneStage
from cluster.presets.loader import load_run_config

FORMAT_1 = Path(__file__).parents[2] / "format" / "1"


def test_atlas_raises_ladder_size_unless_set_explicitly():
    sizes = [
        load_run_config(name, None, {}).apply_atlas_overrides().ladder.size
        for name in ("quick", "standard")
    ]
    explicit = load_run_config("quick", None, {"ladder.size": "64"}).apply_atlas_overrides().ladder
    assert (sizes, explicit.size, explicit.linear_heads) == ([224, 256], 64, True)
    assert load_run_config("quick", None, {}).ladder.size == 48


@pytest.mark.parametrize(
    ("settings", "has_shared_markings", "expected_components", "expected_steps"),
    [
        ({}, True, 0, 1),
        ({}, False, 160, 400),
        ({"ladder.steps": 50}, True, 160, 50),
        ({"ladder.steps": 1}, True, 160, 1),
        ({"ladder.solver": "sgd"}, True, 160, 400),
        ({"ladder.solver": "closed"}, False, 0, 1),
        ({"ladder.solver": "closed", "ladder.steps": 50}, False, 0, 1),
    ],
)
def test_solver_selection(settings, has_shared_markings, expected_components, expected_steps):
    config = load_run_config("quick", None, settings).apply_atlas_overrides(has_shared_markings)
    assert config.ladder.is_closed_form == (expected_components == 0)
    assert config.ladder.components == expected_components
    assert FinetuneStage(config).steps == expected_steps


def test_closed_form_keeps_cache_inputs_of_release():
    """Release 0.2.0 had no ladder.solver, and keyed the closed form as ladder.steps=1."""
    config = load_run_config("quick", None, {}).apply_atlas_overrides(has_shared_markings=True)
    overrides = {"ladder.steps": 1, "ladder.components": 0}
    single_step = load_run_config("quick", None, overrides).apply_atlas_overrides()
    values = FinetuneStage(config).setting_values
    single_step_values = FinetuneStage(single_step).setting_values
    assert list(values.items()) == list(single_step_values.items())
    assert not {"ladder.solver", "ladder.components"} & values.keys()


@pytest.mark.parametrize(
    ("settings", "size", "expects_pretraining"),
    [
        ({}, 48, False),
        ({"ladder.size": 32}, 32, False),
        ({"gan.enabled": "true"}, 224, True),
        ({"ladder.pretrain_steps": 5}, 224, True),
        ({"ladder.pretrain_steps": 5, "gan.enabled": "auto"}, 48, False),
        ({"gan.enabled": True, "gan.size": 64}, 64, False),
        ({"ladder.pretrain_steps": 0, "gan.enabled": True}, 224, False),
    ],
)
def test_pretraining_requires_explicit_full_size_gan(settings, size, expects_pretraining):
    config = load_run_config("quick", None, settings).apply_atlas_overrides()
    names = {stage.name for stage in create_stages(config)}
    pretraining_stages = {"generate", "pretrain", "trial-dhrl", "trial-real"}
    assert (config.gan_size, names & pretraining_stages) == (
        size,
        pretraining_stages if expects_pretraining else set(),
    )


def test_format_1_run_keeps_gan_unless_overridden(tmp_path):
    shutil.copy(FORMAT_1 / "config.toml", tmp_path)
    assert load_run_config("quick", None, {}).merge_stored_config(tmp_path).is_pretraining_enabled
    overridden = load_run_config("quick", None, {"gan.enabled": "auto"})
    assert not overridden.merge_stored_config(tmp_path).is_pretraining_enabled


@pytest.mark.parametrize("has_atlas", [False, True])
def test_config_round_trips_under_other_preset(has_atlas, tmp_path):
    config = load_run_config("standard", None, {"ladder.batch": 8})
    atlas_config = config.apply_atlas_overrides()
    (tmp_path / "c.toml").write_text((atlas_config if has_atlas else config).to_toml())
    reloaded = load_run_config("quick", tmp_path / "c.toml", {}).apply_atlas_overrides()
    assert reloaded.to_flat_dict() == atlas_config.to_flat_dict()


def test_format_1_config_disables_atlas(tmp_path):
    assert not load_run_config("quick", FORMAT_1 / "config.toml", {}).is_atlas_enabled
    initialised = load_run_config("quick", None, {"ladder.init": str(FORMAT_1 / "model")})
    assert not initialised.is_atlas_enabled
    shutil.copy(FORMAT_1 / "config.toml", tmp_path)
    merged = load_run_config("quick", None, {}).merge_stored_config(tmp_path)
    (tmp_path / "config.toml").write_text(merged.to_toml())
    assert not merged.is_atlas_enabled
    assert not load_run_config("quick", None, {}).merge_stored_config(tmp_path).is_atlas_enabled
    overridden = load_run_config("quick", None, {"atlas.enabled": "true"})
    assert overridden.merge_stored_config(tmp_path).is_atlas_enabled


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"atlas.region": "a.png", "data.align": False}, "require an atlas"),
        ({"on_atlas.backbone.size": 64}, "before the atlas is learned"),
        ({"on_atlas.ladder.sise": 64}, "Did you mean 'ladder.size'"),
        ({"ladder.solver": "closed", "atlas.enabled": False}, "requires ladder.linear_heads"),
        ({"ladder.components": 39}, "ladder.components.*at least 40"),
        (
            {"ladder.solver": "closed", "ladder.linear_heads": True, "ladder.components": 40},
            "requires ladder.components=0",
        ),
        ({"atlas.freedom": "loose"}, "Invalid value 'loose' for atlas.freedom.*'coarse'"),
    ],
)
def test_invalid_atlas_setting_is_rejected(settings, message):
    with pytest.raises(UserError, match=message):
        load_run_config("quick", None, settings)


def test_stored_config_keeps_atlas_overrides_pending(tmp_path):
    (tmp_path / "config.toml").write_text(load_run_config("quick", None, {}).to_toml())
    stored = load_run_config("quick", tmp_path / "config.toml", {})
    assert stored.apply_atlas_overrides().ladder.steps == 400
    assert stored.ladder.linear_heads is False
