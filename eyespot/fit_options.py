"""Options shared by the commands that train, and the parser for `--set`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from catalog.runtime.errors import UserError

MasksOption = Annotated[
    str | None,
    Option(metavar="DIR|auto", help="Segment with a few masks, or from a plain background."),
]
PresetOption = Annotated[str, Option(metavar="quick|standard|gpu|paper", help="How long to train.")]
ConfigOption = Annotated[Path | None, Option(metavar="FILE", help="A TOML file of settings.")]


def parse_overrides(overrides: list[str] | None) -> dict[str, object]:
    """Return KEY=VALUE strings as a dict. Raise UserError if one has no equals sign."""
    settings: dict[str, object] = {}
    for override in overrides or ():
        key, separator, value = override.partition("=")
        if not separator:
            raise UserError(f"--set takes KEY=VALUE, as in ladder.steps=500, not {override!r}.")
        settings[key.strip()] = value.strip()
    return settings
