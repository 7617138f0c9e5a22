"""Locate the cache of data that Eyespot can download or compute again."""

import os
from pathlib import Path


def get_cache_directory() -> Path:
    """Return $XDG_CACHE_HOME/eyespot, or ~/.cache/eyespot by default."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "eyespot"
