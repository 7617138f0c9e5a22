"""Loading presets, config files and overrides."""

from pathlib import Path

import pytest

from catalog.runtime.errors import UserError
from cluster.presets.loader import PRESET_NAMES, load_run_config
from trainers.backbones.registry import EFFICIENTNET


@pytest.mark.parametrize("preset", PRESET_NAMES)
def test_config_round_trips_through_toml(preset, tmp_path):
    config = load_run_config(preset, None, {"labels.columns": ["a,b", 'c"']})
    (tmp_path / "c.toml").write_text(config.to_toml())
    assert load_run_config("quick", tmp_path / "c.toml", {}) == config


def test_precedence_is_overrides_then_file_then_preset(tmp_path):
    (tmp_path / "c.toml").write_bytes(b"\xef\xbb\xbf[ladder]\r\nsteps = 7\r\nbatch = 6\r\n")
    overrides = {"ladder.batch": "4", "gan.enabled": "false", "ladder.widths": "[1, 2,3,4]"}
    config = load_run_config("demo", tmp_path / "c.toml", overrides)
    assert (config.backbone.name, config.ladder.steps, config.ladder.batch) == ("ladder", 7, 4)
    assert (config.gan.enabled, config.ladder.widths) == (False, (1, 2, 3, 4))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"ladder.stpes": "1"}, "Did you mean 'ladder.steps'"),
        ({"ladder": "1"}, "Unknown setting 'ladder'"),
        ({"ladder.steps": "0"}, "Invalid value '0' for ladder.steps"),
        ({"gan.learning_rate": "nan"}, "finite"),
        ({"ladder.enabled": False, "backbone.name": "ladder"}, "requires the ladder"),
        ({"workers": 3}, "gan.batch=33"),
    ],
)
def test_invalid_setting_is_rejected(overrides, message):
    with pytest.raises(UserError, match=message):
        load_run_config("quick", None, overrides)


def test_paper_preset_matches_published_settings():
    config = load_run_config("paper", None, {})
    ladder, templates = config.ladder, config.templates
    assert (ladder.size, config.gan.generated, ladder.salt_and_pepper) == (256, 19_000, 0.1)
    assert not any(
        [ladder.scale_weight, ladder.guide_weight, ladder.augment_below, ladder.trial_steps]
    )
    assert (templates.solver, templates.train_backbone, templates.penalty) == ("sgd", True, 1e-6)
    assert (templates.components, templates.environments, templates.attributes) == (1024, 300, 40)
    with pytest.raises(UserError, match="train_backbone=true is not supported"):
        load_run_config("paper", None, {"backbone.name": "ladder"})


@pytest.mark.parametrize(
    ("overrides", "expected_name"),
    [
        ({}, EFFICIENTNET),
        ({"backbone.name": "ladder"}, None),
        ({"backbone.name": "."}, str(Path.cwd())),
        ({"gan.feature_network": "none"}, None),
        ({"gan.feature_network": "a/b", "backbone.name": "ladder"}, "a/b"),
        ({"gan.architecture": "dcgan"}, None),
    ],
)
def test_gan_downloads_a_feature_network_only_if_the_backbone_does(overrides, expected_name):
    assert load_run_config("quick", None, overrides).gan_feature_network_name == expected_name
