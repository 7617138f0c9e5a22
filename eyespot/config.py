"""Convert the arguments of a fit, from Python or the command line, to a `RunConfig`."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from catalog.runtime.devices import Device
from catalog.runtime.paths import expand_user
from catalog.runtime.urls import PathOrUrl, normalise_location

if TYPE_CHECKING:
    from cluster.presets.config import RunConfig


def stringify_options(**options: object) -> dict[str, str]:
    """Return the options that are not None, with their values converted to strings."""
    return {name: str(value) for name, value in options.items() if value is not None}


def build_calibration_settings(
    standard: PathOrUrl | None,
    patches: PathOrUrl | None,
    scale: PathOrUrl | float | None,
    objects: str | None,
    batch_column: str | None,
) -> dict[str, str]:
    """Return the calibration and batch arguments that are not None, by dotted setting name."""
    options = stringify_options(standard=standard, patches=patches, scale=scale, objects=objects)
    settings = {f"calibration.{name}": value for name, value in options.items()}
    return settings if batch_column is None else settings | {"labels.batch_column": batch_column}


def build_run_config(
    labels: PathOrUrl | None,
    label_columns: Sequence[str],
    group_column: str | None,
    id_column: str | None,
    masks: PathOrUrl | None,
    preset: str,
    config_path: PathOrUrl | None,
    settings: Mapping[str, Any] | None,
    workers: int | None,
    device: Device = "auto",
    landmarks: PathOrUrl | None = None,
    region: PathOrUrl | None = None,
) -> RunConfig:
    """Return the configuration from `preset`, `config_path` and `settings`, in rising priority.

    Every other argument is shorthand for one setting and, unless empty, overrides `settings`. Raise
    UserError if a setting is unknown or invalid.
    """
    from cluster.presets.loader import load_run_config

    columns = [label_columns] if isinstance(label_columns, str) else list(label_columns)
    shorthands = {
        "labels.table": normalise_location(labels) if labels else labels,
        "labels.columns": columns,
        "labels.group_column": group_column,
        "labels.id_column": id_column,
        "data.masks": None if masks is None else str(masks),
        "atlas.landmarks": str(expand_user(landmarks)) if landmarks else None,
        "atlas.region": str(expand_user(region)) if region else None,
        "workers": workers,
        "loop.device": None if device == "auto" else device,
    }
    overrides = {key: value for key, value in shorthands.items() if value not in (None, [])}
    config_path = expand_user(config_path) if config_path else None
    return load_run_config(preset, config_path, {**(settings or {}), **overrides})
