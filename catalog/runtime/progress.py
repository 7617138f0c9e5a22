"""Progress reporting for long-running jobs."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from catalog.runtime.errors import format_list

MAX_LISTED_FILES = 50
LOG_INTERVAL_VARIABLE = "EYESPOT_LOG_EVERY"
"""The environment variable that sets the seconds between progress lines in a log."""


class Progress(Protocol):
    """A receiver of progress updates and messages."""

    def update(self, task: str, done: int, total: int) -> None:
        """Report that `done` of the `total` units of `task` are finished."""

    def log_message(self, text: str) -> None:
        """Show the plain-text message `text` to the user."""


class NullProgress:
    """A Progress that discards all updates and messages."""

    def update(self, task: str, done: int, total: int) -> None:
        pass

    def log_message(self, text: str) -> None:
        pass


def make_progress_callback(progress: Progress, task: str, total: int) -> Callable[[int], None]:
    """Return a function that reports its argument as the finished units of `task`."""
    return lambda done: progress.update(task, done, total)


def log_skipped_files(progress: Progress, skipped: Sequence[tuple[str, str]]) -> None:
    """Log up to MAX_LISTED_FILES (file, reason) pairs, and a count of the remainder."""
    for file, reason in sorted(skipped)[:MAX_LISTED_FILES]:
        progress.log_message(f"Skipped {file}: {reason}.")
    if len(skipped) > MAX_LISTED_FILES:
        remaining_count = len(skipped) - MAX_LISTED_FILES
        progress.log_message(
            f"Skipped {remaining_count:,} more files. `eyespot inspect --json` lists them all."
        )


def group_file_warnings(file_warnings: Iterable[tuple[str, str]]) -> list[str]:
    """Return one sentence per distinct warning in the (file, warning) pairs, naming its files."""
    files_by_warning = defaultdict(list)
    for file, warning in file_warnings:
        files_by_warning[warning].append(file)
    return [
        f"{format_list(names, 3)}: {warning}."
        if len(names) == 1
        else f"Each of {format_list(names, 3)}: {warning}."
        for warning, names in files_by_warning.items()
    ]
