"""Append to several files in step, and resume from their last consistent checkpoint."""

import json
import os
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, Self

from catalog.runtime.atomic import write_text
from catalog.runtime.state_files import read_state_file

WORK_FILE_PREFIX = ".working-"
"""The prefix of files that are needed only until their job finishes."""
CHECKPOINT_INTERVAL_SECONDS = 10
"""The most work that a killed job loses."""


class AppendLog:
    """A context manager for append-only files in `directory` that are checkpointed together.

    Data after the last checkpoint is discarded. If a file is shorter than its checkpointed size,
    the log restarts from zero records.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._checkpoint_path = path = directory / f"{WORK_FILE_PREFIX}sizes.json"
        record_count, sizes = read_state_file(path, tuple[int, dict[str, int]]) or (0, {})
        is_intact = record_count > 0 and all(
            0 <= size <= _get_file_size(directory / name) for name, size in sizes.items()
        )
        self.record_count: int = record_count if is_intact else 0
        """The number of records that the files contain."""
        self._sizes: dict[str, int] = sizes if self.record_count else {}
        self._files: dict[str, BinaryIO] = {}
        self._exit_stack, self._checkpoint_time = ExitStack(), time.monotonic()

    def append_records(self, count: int, chunks: Mapping[str, bytes]) -> None:
        """Append `count` records, given as `chunks` of bytes by file name."""
        for name, chunk in chunks.items():
            self._get_file(name).write(chunk)
            self._sizes[name] = self._sizes.get(name, 0) + len(chunk)
        self.record_count += count
        if time.monotonic() > self._checkpoint_time + CHECKPOINT_INTERVAL_SECONDS:
            self._write_checkpoint()

    def _get_file(self, name: str) -> BinaryIO:
        """Return the open file `name`, truncating it to its checkpointed size on first use."""
        if name not in self._files:
            self._files[name] = self._exit_stack.enter_context((self._directory / name).open("ab"))
            self._files[name].truncate(self._sizes.get(name, 0))
        return self._files[name]

    def _write_checkpoint(self) -> None:
        for file in self._files.values():
            file.flush()
            os.fsync(file.fileno())
        write_text(self._checkpoint_path, json.dumps([self.record_count, self._sizes]))
        self._checkpoint_time = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type | None, *exception_details: object) -> None:
        with self._exit_stack:
            if exception_type is None:
                self._write_checkpoint()


def _get_file_size(path: Path) -> int:
    """Return the size of `path` in bytes, or -1 if it does not exist."""
    return path.stat().st_size if path.exists() else -1
