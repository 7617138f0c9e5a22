"""User-facing errors and warnings, and helpers that format their messages."""

import errno
from collections.abc import Iterable, Sequence
from difflib import get_close_matches


class UserError(Exception):
    """Invalid input. The message states the cause and the fix."""


class UnreadableImageError(UserError):
    """An image that cannot be used. Batch jobs report it and continue."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.name = name
        self.reason = reason

    def __str__(self) -> str:
        return f"Cannot use {self.name}: {self.reason}."


class NotFoundError(UserError):
    """No item has the requested id."""


class ConflictError(UserError):
    """The input is valid, but would overwrite existing data."""


class UnavailableError(UserError):
    """A temporary failure: the same call may succeed later."""


class DoubtfulImage(UserWarning):
    """A result was returned for an image whose specimen may not have been detected."""


class FreeWords(UserWarning):
    """A name in a query is not a label, so it was interpreted as free text."""


def make_unknown_name_error(kind: str, name: str, known_names: Iterable[str]) -> UserError:
    """Return an error for the unknown `name`, suggesting the closest of `known_names`.

    `kind` is the noun for the message, such as "label", "column" or "setting".
    """
    known_names = list(known_names)
    names_by_key = {candidate.casefold(): candidate for candidate in known_names}
    matches = get_close_matches(name.casefold(), names_by_key, n=1, cutoff=0.5)
    if matches:
        return UserError(f"Unknown {kind} {name!r}. Did you mean {names_by_key[matches[0]]!r}?")
    return UserError(
        f"Unknown {kind} {name!r}. Choose from: {format_list(known_names, 20) or 'none'}."
    )


def format_list(names: Iterable[str], max_count: int = 5, total_count: int = 0) -> str:
    """Join the first `max_count` of `names`, followed by a count of the remainder.

    If `total_count` is passed, `names` need contain only the first `max_count`.
    """
    names = names if isinstance(names, Sequence) else list(names)
    total_count = total_count or len(names)
    suffix = f" and {total_count - max_count:,} more" if total_count > max_count else ""
    return ", ".join(names[:max_count]) + suffix


def format_skipped_files(skipped: Iterable[tuple[str, str]]) -> str:
    """Format the first three (file, reason) pairs of `skipped`, and a count of the remainder."""
    return format_list((f"{file} ({reason})" for file, reason in skipped), 3)


def get_first_line(error: BaseException) -> str:
    """Return the first line of `error`, omitting any traceback or advice that a library appends."""
    return str(error).strip().partition("\n")[0]


def is_disk_full(error: BaseException) -> bool:
    """Return whether `error` reports a full disk or an exceeded quota."""
    if not isinstance(error, OSError):
        return False
    # NumPy reports a short write without an errno.
    is_short_write = error.errno is None and "requested and" in str(error)
    return is_short_write or error.errno in (errno.ENOSPC, errno.EDQUOT)
