"""Write results as CSV that is safe to open in a spreadsheet."""

import csv
import io
import math
import re
from collections.abc import Collection, Iterable, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from catalog.runtime.atomic import write_atomically

_FORMULA_PATTERN = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER_PATTERN = re.compile(r"[+-]\d+([.,]\d+)?([eE][+-]?\d+)?")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Stream `header` and `rows` to `path` atomically, as UTF-8.

    Text that a spreadsheet would evaluate as a formula is prefixed with an apostrophe. None and NaN
    are written as empty values, np.float32 with 7 significant digits, and a Python float in full.
    """
    with write_atomically(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(map(_format_value, row) for row in chain([header], rows))


def encode_csv_rows(rows: Iterable[Sequence[object]]) -> bytes:
    """Return `rows` as UTF-8 bytes, formatted as by `write_csv`."""
    csv.writer(text := io.StringIO()).writerows(map(_format_value, row) for row in rows)
    return text.getvalue().encode()


def disambiguate_column_names(
    columns: Collection[str], reserved_names: Collection[str]
) -> list[str]:
    """Return `columns`, with `table_` prefixed to any name that is in `reserved_names`."""
    names = []
    for column in columns:
        name = column
        while name in reserved_names or (name != column and name in columns):
            name = f"table_{name}"
        names.append(name)
    return names


def _format_value(value: object) -> str:
    if isinstance(value, np.float32 | np.float16):
        return "" if math.isnan(value) else f"{value:.7g}"
    if isinstance(value, float):
        return "" if math.isnan(value) else str(value)
    text = "" if value is None else str(value)
    is_formula = _FORMULA_PATTERN.match(text) and not _NUMBER_PATTERN.fullmatch(text)
    return f"'{text}" if is_formula else text
