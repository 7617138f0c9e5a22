"""Load a run's configuration from a preset, a TOML file and overrides."""

import tomllib
from collections.abc import Collection, Mapping
from importlib import resources
from pathlib import Path
from typing import Any, get_origin

from pydantic import ValidationError

from catalog.calibration.standards import read_standard
from catalog.runtime.errors import UserError, make_unknown_name_error
from catalog.runtime.paths import expand_user
from cluster.presets.config import RunConfig, flatten_mapping, iter_setting_fields, read_flat_toml
from cluster.presets.initial_model import load_initial_model
from cluster.presets.migration import (
    RENAMED_SETTINGS,
    is_stored_config,
    list_groups,
    migrate_config,
)
from trainers.backbones.settings import LADDER_BACKBONE
from trainers.ladder.settings import ARCHITECTURE_SETTINGS

PRESET_DIRECTORY = resources.files("cluster") / "presets"
PRESET_NAMES = sorted(
    path.name.removesuffix(".toml")
    for path in PRESET_DIRECTORY.iterdir()
    if path.name.endswith(".toml")
)
ATLAS_OVERRIDE_PREFIX = "on_atlas."
"""The prefix of a setting whose value applies only once an atlas has been learned."""
_PRETRAINING_SETTINGS = {"gan.generated", "ladder.pretrain_steps", "ladder.trial_steps"}
_NETWORK_KEYS = (
    *("backbone.name", "segment.backbone", "atlas.backbone"),
    *("gan.feature_network", "ladder.guide", "ladder.perceptual_network"),
)


def check_setting_name(name: str, known_names: Collection[str]) -> None:
    """Raise UserError, with the new name or the closest match, if `name` is not a setting."""
    if name in RENAMED_SETTINGS:
        raise UserError(f"The setting {name} was renamed. Use {RENAMED_SETTINGS[name]}.")
    if name not in known_names:
        raise make_unknown_name_error("setting", name, known_names)


def load_run_config(
    preset: str, config_path: Path | None, overrides: Mapping[str, Any]
) -> RunConfig:
    """Merge `preset`, the file at `config_path` and `overrides`, in increasing precedence.

    String values are parsed as the setting's type. Raise UserError for an unknown preset or
    setting, an invalid value or conflicting settings.
    """
    if preset not in PRESET_NAMES:
        raise make_unknown_name_error("preset", preset, PRESET_NAMES)
    values = dict(
        flatten_mapping(tomllib.loads((PRESET_DIRECTORY / f"{preset}.toml").read_text("utf-8")))
    )
    file_values = read_flat_toml(config_path) if config_path else {}
    overridden = dict(flatten_mapping(overrides))
    if is_stored_config(file_values):
        file_values = migrate_config(file_values)
    if is_stored_config(file_values) and "atlas" not in list_groups(file_values):
        values["atlas.enabled"] = bool(overridden.keys() & {"atlas.landmarks", "atlas.region"})
    if (file_values | overridden).keys() & _PRETRAINING_SETTINGS:
        values["gan.enabled"] = True
    for source in (file_values, overridden):
        if any(name.endswith("ladder.steps") for name in source):
            # A step count requests training, so it overrides an earlier source's closed form.
            for name in ("ladder.solver", f"{ATLAS_OVERRIDE_PREFIX}ladder.solver"):
                if values.get(name) == "closed":
                    del values[name]
        # A source's setting also replaces the on_atlas value from an earlier source.
        values = {
            name: value
            for name, value in values.items()
            if name.removeprefix(ATLAS_OVERRIDE_PREFIX) not in source
        } | source
    atlas_values = {
        key.removeprefix(ATLAS_OVERRIDE_PREFIX): values.pop(key)
        for key in [*values]
        if ATLAS_OVERRIDE_PREFIX in key
    }
    config = _validate_values(_resolve_patch_landmarks(values))
    if config.ladder.init:
        config = _apply_initial_model(config, frozenset(file_values | overridden))
        atlas_values = {
            name: value
            for name, value in atlas_values.items()
            if name.removeprefix("ladder.") not in ARCHITECTURE_SETTINGS
        }
    config._atlas_overrides = {}
    parsed_values = _validate_values(values | atlas_values).to_flat_dict()
    for key in atlas_values:
        group, _, name = key.partition(".")
        if group not in ("gan", "ladder") or name in ("enabled", "init"):
            raise UserError(f"{key} is read before the atlas is learned. Move it out of on_atlas.")
        if config.is_atlas_enabled:
            config._atlas_overrides.setdefault(group, {})[name] = parsed_values[key]
    _check_conflicts(config)
    return config


def _resolve_patch_landmarks(values: dict[str, Any]) -> dict[str, Any]:
    """Reinterpret atlas.landmarks as calibration.patches if the standard has no patch positions."""
    name, landmarks = values.get("calibration.standard"), values.get("atlas.landmarks")
    if not (name and landmarks) or values.get("calibration.patches"):
        return values
    standard = read_standard(str(name), [])
    has_layout = standard.places or not standard.colours
    return (
        values if has_layout else values | {"calibration.patches": landmarks, "atlas.landmarks": ""}
    )


def _validate_values(values: Mapping[str, Any]) -> RunConfig:
    """Parse and validate `values`, keyed by dotted name. Raise UserError at the first bad one."""
    fields = dict(iter_setting_fields())
    nested: dict[str, Any] = {}
    for key, value in values.items():
        check_setting_name(key, fields)
        if isinstance(value, str) and get_origin(fields[key].annotation) is tuple:
            value = [part.strip(" \"'") for part in value.strip("[]() ").split(",") if part.strip()]
        if key in _NETWORK_KEYS and isinstance(value, str):
            value = value if value in (LADDER_BACKBONE, "auto", "none") else _resolve_network(value)
        group, _, name = key.rpartition(".")
        (nested.setdefault(group, {}) if group else nested)[name] = value
    try:
        return RunConfig.model_validate(nested)
    except ValidationError as error:
        location, value = error.errors()[0]["loc"][:2], error.errors()[0]["input"]
        key = ".".join(part for part in location if isinstance(part, str))
        # A setting with a union type has one error message per member type.
        details = (detail for detail in error.errors() if detail["loc"][:2] == location)
        reasons = ". Or: ".join(dict.fromkeys(detail["msg"] for detail in details))
        raise UserError(f"Invalid value {value!r} for {key}. {reasons}.") from None


def _apply_initial_model(config: RunConfig, explicit_names: frozenset[str]) -> RunConfig:
    """Return `config` with the architecture and the atlas of the model in ladder.init.

    A ladder that starts from another's weights needs identically preprocessed images.
    """
    ladder, initial_model = load_initial_model(config.ladder, explicit_names)
    if config.atlas.landmarks or config.atlas.region:
        raise UserError("ladder.init reuses its model's atlas. Omit --landmarks and --region.")
    has_atlas = initial_model.atlas_directory is not None
    is_disabled = "atlas.enabled" in explicit_names and not config.atlas.enabled
    if has_atlas and (is_disabled or not config.data.align):
        raise UserError(
            f"The ladder of {ladder.init} requires images registered to its atlas. Keep "
            "atlas.enabled and data.align true, or omit ladder.init."
        )
    atlas = config.atlas.model_copy(update={"enabled": has_atlas})
    config = config.model_copy(update={"ladder": ladder, "atlas": atlas})
    config._initial_model = initial_model
    return config


def _resolve_network(network: str) -> str:
    """Return a directory as an absolute path, which workers need, and a hub name unchanged."""
    directory = expand_user(network)
    return str(directory.resolve()) if network and directory.is_dir() else network


def _check_conflicts(config: RunConfig) -> None:
    """Raise UserError if settings that are individually valid conflict with each other."""
    if config.atlas.backbone in ("", LADDER_BACKBONE):
        raise UserError("atlas.backbone must be a network name, a directory, `auto` or `none`.")
    if (config.atlas.landmarks or config.atlas.region) and not config.is_atlas_enabled:
        raise UserError(
            "--landmarks and --region require an atlas. Omit them, or keep atlas.enabled, "
            "ladder.enabled and data.align true."
        )
    if config.calibration.objects == "each" and (config.mask_path or config.atlas.landmarks):
        raise UserError(
            "Masks and landmarks assume one specimen per photograph. Omit them, or omit "
            "--objects each."
        )
    if config.backbone.name == LADDER_BACKBONE and not config.ladder.enabled:
        raise UserError("backbone.name=ladder requires the ladder. Enable it, or set a backbone.")
    if config.backbone.name == LADDER_BACKBONE and config.templates.train_backbone:
        raise UserError(
            "templates.train_backbone=true is not supported with backbone.name=ladder. Set "
            "another backbone.name, or templates.train_backbone=false."
        )
    if config.ladder.is_closed_form and config.ladder.components:
        raise UserError("ladder.solver=closed requires ladder.components=0.")
    if config.ladder.solver == "closed" and not (
        config.ladder.linear_heads or config.apply_atlas_overrides().ladder.linear_heads
    ):
        raise UserError("ladder.solver=closed requires ladder.linear_heads=true.")
    for group, batch_size in (
        *config.batch_sizes.items(),
        *config.apply_atlas_overrides().batch_sizes.items(),
    ):
        if batch_size % config.workers or batch_size < 2 * config.workers:
            valid_size = max(2, -(-batch_size // config.workers)) * config.workers
            raise UserError(
                f"{group}.batch={batch_size} must divide evenly among {config.workers} workers, "
                f"with at least 2 images each. Use --set {group}.batch={valid_size}."
            )
