"""Detect that a local Ray has died. Ray itself would wait indefinitely for the node to return."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from catalog.runtime.errors import UserError

_ESSENTIAL_NAMES = ("raylet", "gcs_server")
_monitored: dict[str, psutil.Process | None] = {}
"""By name, while this process runs a local Ray. None marks one that exited during start-up."""


@contextmanager
def monitor_local_ray(processes: Iterable[psutil.Process]) -> Iterator[None]:
    """Make `check_local_ray` check the raylet and the GCS server among `processes`."""
    _monitored.update(dict.fromkeys(_ESSENTIAL_NAMES) | find_essential_processes(processes))
    try:
        yield
    finally:
        _monitored.clear()


def find_essential_processes(processes: Iterable[psutil.Process]) -> dict[str, psutil.Process]:
    """Return the raylet and the GCS server among `processes`, by name."""
    essential = {}
    for process in processes:
        with suppress(psutil.Error):
            if (name := Path(process.name()).stem) in _ESSENTIAL_NAMES:
                essential[name] = process
    return essential


def check_local_ray() -> None:
    """Raise UserError if a monitored process has exited. Call it while waiting on Ray."""
    for name, process in [*_monitored.items()]:
        with suppress(psutil.NoSuchProcess):
            if process and process.status() != psutil.STATUS_ZOMBIE:
                continue
        raise UserError(
            f"Ray's {name} process exited unexpectedly, for example because memory or disk space "
            f"ran out. Its log is {name}.out in Ray's temporary directory. Repeat the command; "
            "a fit resumes from its last checkpoint."
        )
