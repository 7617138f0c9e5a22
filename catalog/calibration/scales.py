"""Parse the scale setting and compute pixels per millimetre. Units are never inferred."""

import math
import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from catalog.calibration.ruler import TickDivision, find_ruler
from catalog.images.codec import Photo
from catalog.labels.text import normalise_header
from catalog.runtime.errors import UserError, format_list
from catalog.runtime.paths import expand_user
from catalog.sources.landmarks import read_tps_scales
from catalog.sources.source import ImageSource

MM_PER_UNIT = {"um": 1e-3, "µm": 1e-3, "mm": 1.0, "cm": 10.0, "m": 1e3, "in": 25.4, "inch": 25.4}
RULER_DETECTION_SIDE, MAX_TICK_MM = 2560, 25.4 / 8
_LENGTH_PATTERN = re.compile(r"(\d{1,4}/[1-9]\d{0,3}|\d{0,4}\.?\d{1,6})?\s*([a-zµ]+)")


class ScaleRule(BaseModel, frozen=True):
    """How to get any photograph's scale: a constant `px_per_mm`, or a ruler with `tick_mm` ticks.

    With neither, only photographs that a table or TPS file lists have a scale.
    """

    px_per_mm: float | None = None
    tick_mm: float | None = None
    division: TickDivision = "tenths"

    def measure_px_per_mm(self, photo: Photo) -> float | None:
        """Return pixels per millimetre, or None if there is neither a constant nor a ruler."""
        if not self.tick_mm:
            return self.px_per_mm
        grey = photo.decode_rgba(RULER_DETECTION_SIDE)[..., :3].mean(-1, dtype=np.float32) / 255
        ruler = find_ruler(grey, self.division)
        return ruler and float(ruler.period * photo.width / grey.shape[1] / self.tick_mm)


def read_scale(
    text: str,
    root: Path | ImageSource,
    files: Sequence[str],
    columns: Mapping[str, list],
    warnings: list[str],
) -> tuple[ScaleRule, dict[str, float]]:
    """Parse the --scale value `text` into a rule and per-file pixels per millimetre.

    `text` is ruler:TICK, FILE.tps:UNIT, a number, or the name of one of `columns`, which are
    parallel to `files`. Raise UserError if it is none of these.
    """
    prefix, _, unit = text.rpartition(":") if ".tps:" in text.lower() else text.partition(":")
    if prefix.strip().casefold() == "ruler":
        return _parse_ruler_rule(unit), {}
    if prefix.lower().endswith(".tps") or text.lower().endswith(".tps"):
        if not (unit_mm := _parse_millimetres(unit)):
            raise UserError("A TPS SCALE has no unit. Specify it, as in --scale FILE.tps:cm.")
        tps_scales = read_tps_scales(expand_user(prefix), root, files, warnings)
        return ScaleRule(), {
            file: 1 / (unit_mm * _parse_positive(value, f"SCALE of {file}"))
            for file, value in tps_scales.items()
        }
    headers = (name for name in columns if normalise_header(name) == normalise_header(text))
    if header := next(headers, None):
        return ScaleRule(), {
            file: _parse_positive(value, f"{header} of {file}")
            for file, value in zip(files, columns[header], strict=True)
            if value is not None
        }
    if not re.fullmatch(r"[-+\d.,e]+", text.strip()):
        raise UserError(
            f"The scale {text!r} is not a number of pixels per millimetre, ruler:TICK, "
            f"FILE.tps:UNIT or a table column ({format_list(columns, 10) or 'there is none'})."
        )
    return ScaleRule(px_per_mm=_parse_positive(text, "scale")), {}


def _parse_ruler_rule(tick: str) -> ScaleRule:
    if not 0 < (tick_mm := _parse_millimetres(tick)) <= MAX_TICK_MM:
        raise UserError(
            "A ruler may also show inches, so its unit is never inferred. Specify the spacing of "
            "its finest ticks, as in --scale ruler:1mm, ruler:0.5mm or ruler:1/16in."
        )
    is_binary_fraction = "in" in tick.lower() and math.log2(25.4 / tick_mm) % 1 < 1e-6
    return ScaleRule(tick_mm=tick_mm, division="halves" if is_binary_fraction else "tenths")


def _parse_millimetres(text: str) -> float:
    """Convert a length such as "cm", "0.5mm" or "1/16in" to millimetres, or 0 if it is invalid."""
    match = _LENGTH_PATTERN.fullmatch(text.strip().lower())
    return float(Fraction(match[1] or 1)) * MM_PER_UNIT.get(match[2], 0) if match else 0


def _parse_positive(value: object, name: str) -> float:
    """Parse a positive number with a decimal point or comma. `name` identifies it in errors."""
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", str(value).strip()):
        raise UserError(f"The {name} is {value}, which may be in thousands. Remove the comma.")
    try:
        if 1e-9 < (number := float(str(value).replace(",", "."))) < 1e9:
            return number
    except ValueError:
        pass
    raise UserError(f"The {name} is {value!r}, and must be a number above 0.")
