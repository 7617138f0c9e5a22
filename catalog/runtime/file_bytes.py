"""Read a file's bytes without preventing its directory from being renamed or removed."""

import math
import os
from pathlib import Path

import pyarrow as pa

MIN_MMAP_BYTES = math.inf if os.name == "nt" else 2**25
"""Windows can neither delete a memory-mapped file nor rename a directory that contains one."""


def read_file_buffer(path: Path) -> pa.Buffer:
    """Return the contents of `path`, memory-mapped if it has at least MIN_MMAP_BYTES.

    Unlike Python's mmap, Arrow's keeps no file descriptor open.
    """
    open_file = pa.memory_map if path.stat().st_size >= MIN_MMAP_BYTES else pa.OSFile
    with open_file(str(path)) as file:
        return file.read_buffer()
