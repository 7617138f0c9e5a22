"""Reject mistyped text values in filters, which would match no item or exclude none."""

import re
from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches

import pyarrow as pa
import pyarrow.compute as pc

from catalog.labels.type_inference import is_boolean_text
from catalog.runtime.errors import UserError, make_unknown_name_error
from serving.collection.collection import Collection
from serving.collection.conditions import (
    ANY_OF,
    COMPARISONS,
    DATE_PATTERN,
    FilterCondition,
    SegmentColumn,
    is_valid_date,
)

MAX_CHECKED_VALUES = 16
"""Bounds the cost of fuzzy matching for a filter with a long list of absent values."""
MIN_TYPO_SIMILARITY = 0.75
_STRAY_SYNTAX_PATTERN = re.compile(r"""^[=<>!~]|^(['"]).*\1$""")
_SERIAL_PATTERN = re.compile(r"\d+|(?<![^\W_])[^\W\d_](?![^\W_])")
"""Matches a number or an isolated letter, which distinguishes the members of a series."""


def check_filter_values(conditions: Sequence[FilterCondition], collection: Collection) -> None:
    """Raise UserError for a text value in `conditions` that no item has and that is mistyped.

    A label column has a closed vocabulary, so any absent value other than a label is an error. In
    other columns, and in one with a single class, an absent value is valid unless it is a typo.
    """
    label_columns = {column.name: column for column in collection.segments[0].label_columns}
    remaining_checks = MAX_CHECKED_VALUES
    for condition in conditions:
        name = condition.column
        if condition.operator in COMPARISONS or name not in collection.column_types:
            continue
        if not pa.types.is_string(condition.data_type):
            continue
        arrays = [segment.list_distinct_values(name) for segment in collection.segments]
        if any(array is None for array in arrays):
            continue
        column = SegmentColumn(pa.chunked_array(arrays, pa.string()))
        labels = label_columns[name].labels if name in label_columns else ()
        classes = [label.removeprefix(f"{name}=") for label in labels]
        values = pa.array([*filter(None, condition.values)], pa.string())
        known_values = pa.chunked_array([*arrays, classes], pa.string())
        absent_values = values.filter(pc.invert(pc.is_in(values, known_values)))
        for value in absent_values[:remaining_checks].to_pylist():
            remaining_checks -= 1
            equality = replace(condition, operator=ANY_OF, values=(value,))
            if equality.compute_mask(column).any():
                continue
            if is_boolean_text(value) and all(map(is_boolean_text, column.distinct_values)):
                continue
            tags = column.explicit_tag_lists.tags.categories
            candidates = sorted({*known_values.to_pylist(), *tags})
            is_closed = len(labels) > 1 or (labels and not label_columns[name].exclusive)
            if is_closed or _is_typo(value, candidates):
                raise make_unknown_name_error(f"{name!r} value", value, candidates)
            if _is_invalid_date(value, column):
                raise UserError(f"{value!r} is not a valid date. Write dates as 2021-03-31.")


def _is_typo(value: str, candidates: Sequence[str]) -> bool:
    """Return whether `value` has a stray operator or quotes, or misspells one of `candidates`.

    A misspelling has at most one edit per word, so female does not misspell male. Members of a
    series, such as lot7 and lot8 or site_A and site_B, are not misspellings either.
    """
    if _STRAY_SYNTAX_PATTERN.search(value):
        return True
    serials = _SERIAL_PATTERN.findall(value := value.casefold())
    spellings = [
        text
        for text in map(str.casefold, candidates)
        if _SERIAL_PATTERN.findall(text) == serials and _has_one_edit_per_word(value, text)
    ]
    return bool(get_close_matches(value, spellings, 1, MIN_TYPO_SIMILARITY))


def _has_one_edit_per_word(first: str, second: str) -> bool:
    if first.count(" ") != second.count(" "):
        return _is_within_one_edit(first, second)
    return all(map(_is_within_one_edit, first.split(" "), second.split(" ")))


def _is_within_one_edit(first: str, second: str) -> bool:
    """Return whether one insertion, deletion, substitution or transposition suffices."""
    start = next((i for i, letter in enumerate(first) if letter != second[i : i + 1]), len(first))
    first, second = first[start:], second[start:]
    is_transposed = first[:2] == second[1::-1] and first[2:] == second[2:]
    return is_transposed or first[1:] in (second, second[1:]) or first == second[1:]


def _is_invalid_date(value: str, column: SegmentColumn) -> bool:
    """Return whether `column` holds dates and `value` has their format but is out of range."""
    if not re.match(DATE_PATTERN, value) or is_valid_date(value):
        return False
    dates = column.distinct_values
    return bool(dates) and all(map(is_valid_date, dates))
