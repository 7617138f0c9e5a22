"""The content blocks of a report. All text is plain text, which the page template escapes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class TextBlock:
    """A paragraph or a list entry."""

    text: str
    is_warning: bool = False


@dataclass(frozen=True)
class HeadingBlock:
    text: str


@dataclass(frozen=True)
class ListBlock:
    entries: Sequence[TextBlock]


class FloorPValue(float):
    """The smallest p-value that a permutation test can attain; the true value may be smaller."""


@dataclass(frozen=True)
class TableData:
    """The contents of a table's or figure's CSV file."""

    header: Sequence[str]
    rows: Sequence[Sequence[Any]]


@dataclass(frozen=True)
class TableBlock:
    """A table that is shown on the page and written as CSV."""

    title: str
    """Also determines the file name and the HTML anchor."""
    caption: str
    data: TableData
    is_collapsed: bool = False
    max_rows: int = 200
    """The maximum number of rows on the page. The CSV file has all rows."""


@dataclass(frozen=True)
class FigureBlock:
    """A figure and its plotted data. `title` determines the file names and the HTML anchor."""

    title: str
    caption: str
    svg: bytes
    data: TableData


@dataclass(frozen=True)
class TabsBlock:
    """Tabs, as (title, blocks) pairs, of which the page shows one at a time."""

    panels: Sequence[tuple[str, Sequence["ReportBlock"]]]


ReportBlock = TextBlock | HeadingBlock | ListBlock | TableBlock | FigureBlock | TabsBlock


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, pluralised if necessary: "1,200 images"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def mark_p_value_floor(p_value: float, permutation_count: int, test_count: float = 1) -> float:
    """Return `p_value` as a FloorPValue if it is the smallest attainable, and otherwise as a float.

    `test_count` is the factor by which a multiple-testing correction has multiplied `p_value`.
    """
    is_floor = p_value <= test_count / (permutation_count + 1) * (1 + 1e-9)
    return FloorPValue(p_value) if is_floor else float(p_value)


def format_p_value(p_value: float) -> str:
    """Format `p_value` for a table. A FloorPValue is rounded up and prefixed with "≤"."""
    if isinstance(p_value, FloorPValue):
        return f"≤ {math.ceil(p_value * 1e4 - 1e-6) / 1e4:g}"
    return "< 0.0001" if p_value < 1e-4 else f"{p_value:.4f}" if p_value < 0.1 else f"{p_value:.2f}"


def format_p_statement(p_value: float) -> str:
    """Format `p_value` for a sentence: "p = 0.0300" or "p ≤ 0.001"."""
    text = format_p_value(p_value)
    return f"p = {text}" if text[0].isdigit() else f"p {text}"
