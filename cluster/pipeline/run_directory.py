"""Lock a run directory and track which stage outputs in it are up to date."""

import json
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from catalog.runtime import output_lock
from catalog.runtime.append_log import WORK_FILE_PREFIX
from catalog.runtime.atomic import PARTIAL_PREFIX, fsync_file, remove_partial_files, write_text
from catalog.runtime.errors import UserError, is_disk_full
from catalog.runtime.fingerprints import compute_fingerprint
from catalog.runtime.shards import SHARDS_DIRECTORY, list_shards
from catalog.runtime.state_files import read_state_file
from catalog.sources.directory import OUTPUT_MARKER
from serving.collection.manifest import MANIFEST_FILE

STAGE_STATE_FILE = ".stage.json"


def check_run_directory(run_directory: Path) -> None:
    """Raise UserError if a fit may not write to `run_directory`, such as a model directory."""
    if (run_directory / MANIFEST_FILE).exists() and (run_directory / OUTPUT_MARKER).exists():
        raise UserError(
            f"{run_directory} is a model directory. Set --out to a run directory or a new path."
        )
    output_lock.check_output_directory(run_directory, OUTPUT_MARKER, "fit")


def lock_run_directory(run_directory: Path) -> AbstractContextManager[None]:
    """Return a context manager that holds an exclusive lock on `run_directory`."""
    check_run_directory(run_directory)
    return output_lock.lock_output_directory(run_directory, OUTPUT_MARKER, "fit")


@contextmanager
def translate_disk_full_error(run_directory: Path) -> Iterator[None]:
    """Convert a disk-full OSError in the block to a UserError that explains how to resume."""
    try:
        yield
    except OSError as error:
        if not is_disk_full(error):
            raise
        raise UserError(
            f"The disk is full, so {run_directory} is incomplete. Free some space and repeat the "
            "command to resume from the last checkpoint."
        ) from None


class _StageState(TypedDict, total=False):
    key: str
    version: int
    inputs: dict[str, str]
    files: list[str]


def read_stage_state(directory: Path) -> dict:
    """Return the contents of the state file in `directory`, or {} if it is missing or damaged."""
    return dict(read_state_file(directory / STAGE_STATE_FILE, _StageState) or {})


@dataclass(frozen=True)
class StageOutput:
    """A stage's output directory and the fingerprints of the inputs that determine it."""

    directory: Path
    version: int
    input_fingerprints: dict[str, str]
    """A fingerprint of each setting and input, by its name."""

    @property
    def cache_key(self) -> str:
        return compute_fingerprint(self.directory.name, self.version, self.input_fingerprints)

    @property
    def _matching_state(self) -> dict:
        """The stored state if its key equals `cache_key`, otherwise {}."""
        state = read_stage_state(self.directory)
        return state if state.get("key") == self.cache_key else {}

    @property
    def is_started(self) -> bool:
        """Whether the directory has complete or partial outputs for `cache_key`."""
        return bool(self._matching_state)

    @property
    def is_complete(self) -> bool:
        files = self._matching_state.get("files")
        return files is not None and all((self.directory / file).exists() for file in files)

    @property
    def changed_inputs(self) -> list[str]:
        """The inputs whose fingerprints differ from those stored by the same stage version."""
        state = read_stage_state(self.directory)
        if state.get("version") != self.version:
            return []
        old, new = state.get("inputs", {}), self.input_fingerprints
        return [name for name in new | old if old.get(name) != new.get(name)]

    def prepare_directory(self) -> None:
        """Write the state file, first deleting the directory unless its cache key matches."""
        if not self.is_started:
            self.delete_directory()
        self._write_state()

    def mark_complete(self) -> None:
        """Flush the outputs to disk, list them in the state file, and delete temporary files."""
        files = sorted(path.name for path in self.directory.iterdir() if path.name[0] != ".")
        for name in set(files) - {SHARDS_DIRECTORY}:
            entry = self.directory / name
            for path in filter(Path.is_file, [entry, *entry.rglob("[!.]*")]):
                fsync_file(path)
        files += [
            f"{SHARDS_DIRECTORY}/{shard.directory.name}" for shard in list_shards(self.directory)
        ]
        self._write_state(files=files)
        # Clean up only now: a worker may already be writing when the driver reaches the stage.
        for prefix in (WORK_FILE_PREFIX, PARTIAL_PREFIX):
            remove_partial_files(self.directory, prefix)

    def delete_directory(self) -> None:
        # Delete the state first, so that a partly deleted stage is never considered complete.
        (self.directory / STAGE_STATE_FILE).unlink(missing_ok=True)
        if self.directory.exists():
            shutil.rmtree(self.directory)

    def _write_state(self, **extra_fields: object) -> None:
        state = {"key": self.cache_key, "version": self.version, "inputs": self.input_fingerprints}
        write_text(self.directory / STAGE_STATE_FILE, json.dumps(state | extra_fields))
