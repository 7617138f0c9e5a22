"""Migrate a complete configuration that an earlier release stored, such as RUN/config.toml."""

from collections.abc import Mapping
from typing import Any

RENAMED_SETTINGS = {
    "ladder.plenty": "ladder.augment_below",
    "ladder.likeness_weight": "ladder.guide_weight",
}
IMPLICIT_SETTINGS = {"gan.architecture": "dcgan", "ladder.components": 0}
"""The value of each setting in a release that did not have that setting."""
_FORMAT_1_GROUPS = {"labels", "data", "segment", "loop", "gan", "ladder", "backbone", "templates"}


def list_groups(values: Mapping[str, Any]) -> set[str]:
    """Return the first components of the dotted names in `values`."""
    return {name.partition(".")[0] for name in values}


def is_stored_config(values: Mapping[str, Any]) -> bool:
    """Return whether `values`, by dotted name, has every group that all releases have stored."""
    return list_groups(values) >= _FORMAT_1_GROUPS


def migrate_config(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the stored `values` with current setting names and an explicit `ladder.solver`."""
    migrated = IMPLICIT_SETTINGS | dict(values)
    for old_name, new_name in RENAMED_SETTINGS.items():
        if old_name in migrated and new_name not in migrated:
            migrated[new_name] = migrated.pop(old_name)
    if "ladder.solver" not in values:
        # Release 0.2.0 stored the closed form as linear heads with steps=1.
        for group in ("ladder", "on_atlas.ladder"):
            has_heads, steps = (
                values.get(f"{group}.{name}", values.get(f"ladder.{name}"))
                for name in ("linear_heads", "steps")
            )
            solver = "closed" if has_heads and steps == 1 else "auto"
            if solver != migrated.get("ladder.solver", "auto"):
                migrated[f"{group}.solver"] = solver
    return migrated
