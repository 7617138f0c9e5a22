"""Read the small JSON files in which jobs record their progress."""

import json
from pathlib import Path

from pydantic import TypeAdapter


def read_state_file[State](path: Path, state_type: type[State]) -> State | None:
    """Return the JSON in `path` as `state_type`, or None if the file is missing or damaged."""
    try:
        # pydantic's JSON parser rejects the escapes with which `json` writes non-UTF-8 file names.
        return TypeAdapter(state_type).validate_python(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError):
        return None
