"""Expand the home directory in paths that the user supplies."""

import os
from pathlib import Path

from catalog.runtime.errors import UserError


def expand_user(path: str | os.PathLike) -> Path:
    """Return `path` with a leading ~ or ~user expanded.

    As in a shell, the name stays literal if there is no such user, so "~moth.png" is a valid file
    name. `Path.expanduser` raises RuntimeError in that case. Raise UserError for a null character.
    """
    if "\0" in (text := os.fsdecode(path)):
        raise UserError(f"The path {text!r} contains a null character. Remove it.")
    return Path(os.path.expanduser(path))  # noqa: PTH111
