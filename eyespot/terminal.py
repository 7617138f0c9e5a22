"""Print progress to standard error and tables to standard output, escaping user text."""

import os
import sys
import time
from collections.abc import Iterable, Sequence

from catalog.runtime.progress import LOG_INTERVAL_VARIABLE

_CONTROL_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if code != 10}


def escape_control_characters(text: object) -> str:
    """Escape control characters except newlines, so a file name cannot inject terminal codes."""
    return str(text).translate(_CONTROL_ESCAPES)


def print_escaped(text: str) -> None:
    print(escape_control_characters(text))


def print_to_stderr(text: str) -> None:
    print(escape_control_characters(text), file=sys.stderr, flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print left-aligned columns. Floats have three decimals, and None is blank."""
    lines = [[_format_cell(value) for value in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths, strict=True)).rstrip())


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3f}"
    return "" if value is None else escape_control_characters(value).replace("\n", " ")


class ProgressBars:
    """A `Progress` with one bar per task, or periodic log lines if stderr is not a terminal."""

    def __init__(self) -> None:
        # Imported lazily, because most commands show no progress bar.
        from rich import progress
        from rich.console import Console

        console = Console(stderr=True)
        self._bars = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=console,
            refresh_per_second=2,
            # A sweep may finish no trial within rich's default period of 30 seconds.
            speed_estimate_period=24 * 3600,
            redirect_stdout=False,
            disable=not (console.is_terminal or console.is_jupyter),
        )
        self._task_ids: dict[str, progress.TaskID] = {}
        self._last_log_time = time.monotonic()
        self._log_interval = float(os.environ.get(LOG_INTERVAL_VARIABLE) or 15)

    def __enter__(self) -> ProgressBars:
        self._bars.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        if not self._bars.disable:
            self._bars.stop()

    def update(self, task: str, done: int, total: int) -> None:
        """Record that `done` of the `total` units of `task` are complete."""
        if task not in self._task_ids:
            self._task_ids[task] = self._bars.add_task(task, total=total, completed=done)
        state = self._bars.tasks[self._task_ids[task]]
        was_finished = state.finished
        self._bars.update(state.id, completed=done, total=total)
        if not self._bars.disable or was_finished:
            return
        if state.finished:
            print_to_stderr(f"{task}: done in {state.finished_time:.0f} s")
        elif (
            time.monotonic() > self._last_log_time + self._log_interval
            and state.time_remaining is not None
        ):
            self._last_log_time = time.monotonic()
            # eyespot.workbench.job_runner parses this format.
            print_to_stderr(f"{task}: {done:,} of {total:,}, {state.time_remaining:.0f} s left")

    def log_message(self, text: str) -> None:
        print_to_stderr(text)
