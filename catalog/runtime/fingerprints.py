"""Compute fingerprints that change when settings, arrays or files change."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

BATCH_SIZE = 4096


def compute_fingerprint(*parts: object) -> str:
    """Return a 16-digit hexadecimal hash of `parts`: settings, arrays or JSON values.

    An iterator, sequence or Arrow array hashes as the list of its values, and an Arrow table as a
    dictionary of lists. Only BATCH_SIZE values at a time become Python objects. Raise TypeError for
    an unsupported type.
    """
    digest = hashlib.sha256()
    for chunk in _iter_json_chunks(parts):
        digest.update(chunk.encode())
    return digest.hexdigest()[:16]


def _iter_json_chunks(values: Sequence[object]) -> Iterator[str]:
    """Yield the JSON text of `values` in chunks.

    Each lazy sequence is first serialised as a placeholder, which is then expanded batch by batch.
    """
    placeholder = uuid.uuid4().hex
    streamed_lists: list[Iterator[Sequence]] = []

    def encode_part(part: Any) -> object:
        if isinstance(part, BaseModel):
            return part.model_dump()
        if hasattr(part, "column_names"):
            return dict(zip(part.column_names, part.columns, strict=True))
        if hasattr(part, "to_pylist"):
            streamed_lists.append(batch.to_pylist() for batch in _iter_slices(part))
        elif isinstance(part, Sequence | Iterator) and not isinstance(part, bytes):
            streamed_lists.append(batched(part, BATCH_SIZE))
        elif hasattr(part, "__array__") and not isinstance(part, np.generic):
            digest = hashlib.sha256()
            for batch in _iter_slices(part) if part.shape else [part]:
                digest.update(np.asarray(batch).tobytes())
            return [part.shape, digest.hexdigest()]
        else:
            raise TypeError(f"Cannot fingerprint a value of type {type(part).__name__}.")
        return placeholder

    prefix, *suffixes = json.dumps(values, default=encode_part).split(f'"{placeholder}"')
    yield prefix
    for batches, suffix in zip(streamed_lists, suffixes, strict=True):
        texts = ("".join(_iter_json_chunks(batch))[1:-1] for batch in batches)
        yield f"[{next(texts, '')}"
        yield from (f", {text}" for text in texts)
        yield f"]{suffix}"


def _iter_slices(array: Any) -> Iterator[Any]:
    return (array[start : start + BATCH_SIZE] for start in range(0, len(array), BATCH_SIZE))


def get_file_signature(path: Path) -> tuple | None:
    """Return the size, mtime and readability of `path`, or None if `stat` fails."""
    try:
        status = path.stat()
    except OSError:
        return None  # The code that opens the file reports the error.
    return status.st_size, status.st_mtime_ns, os.access(path, os.R_OK)
