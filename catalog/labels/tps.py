"""Read and write Rohlf's TPS landmark files, whose y axis points up from the image's bottom."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from catalog.labels.text import read_text_file
from catalog.runtime.atomic import write_atomically
from catalog.runtime.errors import UserError

MAX_TPS_BYTES = 2**28
_KEYWORD_PATTERN = re.compile(r"([A-Za-z]\w*)\s*=\s*(.*)")
_THOUSANDS_PATTERN = re.compile(r"[1-9],\d{3}")
_MISSING_MARKERS = {"", "na", "nan", "?"}


@dataclass
class TpsSpecimen:
    """One record of a TPS file."""

    points: list[tuple[float, float]] = field(default_factory=list)
    """The (x, y) of each landmark. Both are NaN if the landmark is missing."""
    keywords: dict[str, str] = field(default_factory=dict)
    """Values by upper-case keyword, such as LM, IMAGE, ID and SCALE."""


def read_numbered_lines(path: Path) -> list[tuple[int, str]]:
    """Return the line number, from 1, and stripped text of each non-blank line of `path`."""
    if path.stat().st_size > MAX_TPS_BYTES:
        raise UserError(f"{path.name} exceeds the limit of {MAX_TPS_BYTES >> 20} MiB. Split it.")
    lines = enumerate(map(str.strip, read_text_file(path).splitlines()), 1)
    return [(line_number, line) for line_number, line in lines if line]


def is_tps_file(path: Path) -> bool:
    """Return whether `path` starts with LM=. An editor may have changed its suffix to .txt."""
    with path.open("rb") as file:
        return bool(re.match(rb"(?i)\W*L\0?M\0?\W*?=", file.read(256)))


def parse_point(fields: Iterable[str], location: str) -> tuple[float, float]:
    """Parse two `fields` as (x, y), with a decimal point or comma.

    Return NaNs for a missing landmark, which TPS programs write as -1 -1. Raise UserError, citing
    `location`, if the fields are invalid or ambiguous.
    """
    fields = list(fields)
    if ambiguous := next(filter(_THOUSANDS_PATTERN.fullmatch, fields), None):
        raise UserError(
            f"{location} has {ambiguous}, whose comma may separate thousands. Remove the comma."
        )
    try:
        texts = ("nan" if text.lower() in _MISSING_MARKERS else text for text in fields)
        x, y = (float(text.replace(",", ".")) for text in texts)
        if math.isnan(x) != math.isnan(y) or math.isinf(x + y):
            raise ValueError
    except ValueError:
        excerpt = " ".join(fields)[:40]
        raise UserError(f"{location} must be two numbers, x and y, not {excerpt!r}.") from None
    return (math.nan, math.nan) if x == y == -1 else (x, y)


def split_coordinate_line(line: str) -> list[str]:
    """Split `line` at whitespace or semicolons, or at commas if it has no other separator."""
    fields = [text.strip(",") for text in re.split(r"[\s;]+", line) if text.strip(",")]
    return fields if len(fields) > 1 else line.split(",")


def read_tps(path: Path, warnings: list[str]) -> list[TpsSpecimen]:
    """Return the specimens in `path`, appending to `warnings`. Raise UserError if malformed."""
    specimens: list[TpsSpecimen] = []
    for line_number, line in read_numbered_lines(path):
        keyword = _KEYWORD_PATTERN.fullmatch(line)
        if keyword and keyword[1].upper() == "LM":
            specimens.append(TpsSpecimen())
        if not specimens:
            raise UserError(f"{path.name} must start with LM= to be a 2D TPS file.")
        if keyword:
            specimens[-1].keywords[keyword[1].upper()] = keyword[2]
        elif not specimens[-1].keywords.keys() & {"POINTS", "CURVES", "OUTLINES"}:
            specimens[-1].points.append(
                parse_point(split_coordinate_line(line), f"Line {line_number} of {path.name}")
            )
    for specimen_number, specimen in enumerate(specimens, 1):
        if specimen.keywords["LM"] != str(len(specimen.points)):
            raise UserError(
                f"Specimen {specimen_number} of {path.name} declares LM={specimen.keywords['LM']}, "
                f"but has {len(specimen.points)} landmarks. Correct the count or the landmarks."
            )
    if any("POINTS" in specimen.keywords for specimen in specimens):
        warnings.append(f"The curves in {path.name} are not used. Append them to the landmarks.")
    return specimens


def write_tps(path: Path, specimens: Iterable[TpsSpecimen]) -> None:
    """Write `specimens` to `path` atomically. Raise UserError if a keyword has a line break."""
    with write_atomically(path) as partial_path, partial_path.open("w", encoding="utf-8") as file:
        for specimen in specimens:
            lines = [f"LM={len(specimen.points)}"]
            lines += [f"{x:.2f} {y:.2f}" for x, y in np.nan_to_num(specimen.points, nan=-1)]
            for keyword, value in specimen.keywords.items():
                if len(value.splitlines()) > 1:
                    raise UserError(f"TPS cannot store the line break in {value!r}. Write a CSV.")
                lines.append(f"{keyword}={value}")
            file.write("\n".join(lines) + "\n")
