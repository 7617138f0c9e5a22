"""Read a colour standard, and estimate a photograph's colour correction from its patches."""

import re
from contextlib import suppress

import numpy as np
from PIL import ImageColor
from pydantic import BaseModel

from catalog.calibration.chart import CHART_COLOURS, find_chart
from catalog.calibration.correction import compute_leave_one_out_error, fit_correction
from catalog.images.codec import Photo
from catalog.images.colours import linear_to_srgb, srgb_to_linear
from catalog.labels.tables import TextTable, read_table
from catalog.labels.tps import parse_point
from catalog.labels.type_inference import normalise_numeric_columns
from catalog.runtime.errors import UserError
from catalog.runtime.paths import expand_user

COLORCHECKER = "colorchecker"
MAX_PATCH_COUNT, CHART_DETECTION_SIDES, PATCH_SAMPLING_SIDE = 200, (800, 2000), 2000
CLIPPING_MARGIN = 2
"""Compression moves a clipped uint8 value up to this far from 0 or 255."""
_CHANNEL_HEADERS = (("r", "red"), ("g", "green"), ("b", "blue"))


class ColourCorrection(BaseModel, frozen=True):
    """The colour correction of one photograph."""

    matrix: list[list[float]]
    """The (7, 3) coefficients from `fit_correction`."""
    places: list[tuple[float, float]]
    """The x and y of the patches that were used, in pixels."""
    residual: float | None
    """The median leave-one-out error in ΔE00, or None for a single patch."""


class ColourStandard(BaseModel, frozen=True):
    """A set of patches with known reference colours."""

    colours: list[tuple[float, float, float]] = []
    """In linear sRGB. If empty, the standard is a ColorChecker."""
    places: list[tuple[float, float]] = []
    """The patches' x and y in pixels, if they are the same in every photograph."""

    def estimate_correction(
        self, photo: Photo, patch_positions: np.ndarray | None = None
    ) -> ColourCorrection | None:
        """Fit a correction to the unclipped patches. Return None if there are none in `photo`.

        `patch_positions`, (m, 2) x and y, overrides `places`. A ColorChecker is always detected.
        """
        if not self.colours:
            reference, patch_positions = CHART_COLOURS, _locate_chart(photo)
        else:
            reference = np.array(self.colours)
            if patch_positions is None and self.places:
                patch_positions = np.array(self.places)
        if patch_positions is None:
            return None
        measured = sample_patch_colours(photo, patch_positions)
        is_usable = ~(_detect_clipping(measured, reference) | np.isnan(measured).any(1))
        if not is_usable.any():
            return None
        measured, reference = srgb_to_linear(measured[is_usable] / 255), reference[is_usable]
        return ColourCorrection(
            matrix=fit_correction(measured, reference).tolist(),
            places=patch_positions[is_usable].round(1).tolist(),
            residual=compute_leave_one_out_error(measured, reference),
        )


def _detect_clipping(measured: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return (m,) bool for the patches that are saturated in any channel, or black in all.

    `measured` is (m, 3) sRGB in 0..255, and `reference` is (m, 3) linear sRGB.
    """
    is_saturated = measured.max(1) >= 255 - CLIPPING_MARGIN
    is_black = measured.max(1) <= CLIPPING_MARGIN
    # A correctly exposed 99% white is 254. A value of 255 is only a lower bound.
    matches_reference = np.abs(measured - 255 * linear_to_srgb(reference)).max(1) <= 1
    return (is_saturated | is_black) & ~(matches_reference & (measured.max(1) < 255))


def _locate_chart(photo: Photo) -> np.ndarray | None:
    """Return a ColorChecker's (24, 2) patch centres in `photo`, trying low resolution first."""
    for side in CHART_DETECTION_SIDES:
        rgb = photo.decode_rgba(side)[..., :3]
        if (centres := find_chart(rgb)) is not None:
            return centres * photo.width / rgb.shape[1]
        if rgb.shape[1] == photo.width:
            break
    return None


def sample_patch_colours(photo: Photo, patch_positions: np.ndarray) -> np.ndarray:
    """Return (m, 3) median colours in 0..255 around (m, 2) x and y, with NaN outside the image."""
    rgb = photo.decode_rgba(PATCH_SAMPLING_SIDE)[..., :3]
    points = (patch_positions * rgb.shape[1] / photo.width) @ (1, 1j)
    distances = np.abs(points[:, None] - points)
    min_distance = distances[distances > 0].min(initial=np.inf)
    radius = max(1, round(min(0.15 * min_distance, 0.005 * max(rgb.shape))))
    colours = np.full((len(points), 3), np.nan)
    for colour, point in zip(colours, points, strict=True):
        if 0 <= point.real < rgb.shape[1] and 0 <= point.imag < rgb.shape[0]:
            top, left = (max(0, int(value) - radius) for value in (point.imag, point.real))
            window = rgb[top : top + 2 * radius + 1, left : left + 2 * radius + 1]
            colour[:] = np.median(window, (0, 1))
    return colours


def read_standard(name: str, warnings: list[str]) -> ColourStandard:
    """Return the standard `name`: "colorchecker", or the path of a table with a row per patch.

    The table has colours or grey reflectances, and optionally x and y. Raise UserError if invalid.
    """
    if name.casefold() == COLORCHECKER:
        return ColourStandard()
    if not (path := expand_user(name)).is_file():
        raise UserError(f"There is no colour standard at {path}. Pass {COLORCHECKER} or a table.")
    table = read_table(path, ["colour", "color", "r", "red", "reflectance"], warnings)
    if not 0 < len(table.row_numbers) <= MAX_PATCH_COUNT:
        raise UserError(f"{path.name} must have 1 to {MAX_PATCH_COUNT} patches, one per row.")
    if reflectance_column := table.find_column_name("reflectance"):
        colours = np.repeat(_parse_fractions(table, [reflectance_column], 100), 3, 1)
    else:
        colours = srgb_to_linear(parse_table_colours(table))
    positions = []
    if (x := table.find_column_name("x")) and (y := table.find_column_name("y")):
        table = normalise_numeric_columns(table, [x, y])
        rows = zip(table.row_numbers, table.columns[x], table.columns[y], strict=True)
        positions = [parse_point(pair, f"Row {number} of {path.name}") for number, *pair in rows]
        if np.isnan(positions).any():
            raise UserError(f"A patch of {path.name} has no x and y. Add them, or use --patches.")
    return ColourStandard(colours=colours.tolist(), places=positions)


def parse_table_colours(table: TextTable) -> np.ndarray:
    """Return (rows, 3) sRGB in 0..1 from a colour column, or else from R, G and B columns.

    Raise UserError if the columns are missing or a value is invalid.
    """
    find_column = table.find_column_name
    channels = [find_column(letter) or find_column(name) for letter, name in _CHANNEL_HEADERS]
    if not (header := find_column("colour") or find_column("color") or find_column("hex")):
        if not all(channels):
            raise UserError(f"{table.name} needs a column named colour, or three named R, G and B.")
        return _parse_fractions(table, [*filter(None, channels)], 255)
    colours = []
    for row_number, value in zip(table.row_numbers, table.columns[header], strict=True):
        css_colour = re.sub(r"^(?=[0-9a-fA-F]{6}$)", "#", value)
        css_colour = re.sub(r"^(\d+)[ ,;]+(\d+)[ ,;]+(\d+)$", r"rgb(\1,\2,\3)", css_colour)
        try:
            colours.append(colour := ImageColor.getrgb(css_colour)[:3])
            if max(colour) > 255:
                raise ValueError
        except ValueError:
            raise UserError(
                f"Row {row_number} of {table.name} has the colour {value!r}. Write it as #e08000."
            ) from None
    return np.reshape(colours, (-1, 3)) / 255


def _parse_fractions(table: TextTable, headers: list[str], max_value: float) -> np.ndarray:
    """Return (rows, headers) values in 0..1.

    A value with a % sign is a percentage. The others are divided by `max_value` if any of them
    exceeds 1. Raise UserError if a value is out of range or its scale is ambiguous.
    """
    is_percentage = np.array(
        [["%" in text for text in table.columns[header]] for header in headers]
    ).T
    table = normalise_numeric_columns(table, headers)
    values = np.full((len(table.row_numbers), len(headers)), np.nan)
    for row, column in np.ndindex(values.shape):
        text = table.columns[headers[column]][row]
        with suppress(ValueError):
            values[row, column] = float(text.rstrip("% ").replace(",", "."))
        if not 0 <= values[row, column] <= (100 if is_percentage[row, column] else max_value):
            raise UserError(
                f"Row {table.row_numbers[row]} of {table.name} has {text!r} as its "
                f"{headers[column]}, which must be from 0 to 1, from 0 to {max_value}, or from "
                "0% to 100%."
            )
    unitless = values[~is_percentage]
    largest = unitless.max(initial=0)
    row_number = table.row_numbers[int(np.where(is_percentage, 0, values).max(1).argmax())]
    if 0 < largest <= 1 and is_percentage.any():
        raise UserError(
            f"{table.name} has percentages, but row {row_number} has {largest:g} without a % sign. "
            "Write all values on the same scale."
        )
    if largest > 1 and np.median(unitless) <= 1 and (unitless[unitless < 1] > 0).any():
        raise UserError(
            f"Most values of {table.name} are in 0..1, but row {row_number} has {largest:g}. "
            "List only patches, all on the same scale."
        )
    return values / np.where(is_percentage, 100, max_value if largest > 1 else 1)
