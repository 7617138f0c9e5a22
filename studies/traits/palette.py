"""Fit, read and apply palettes: named colour classes shared by a collection."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import scipy
from pydantic import BaseModel

from catalog.calibration.standards import parse_table_colours
from catalog.images.colours import lab_to_srgb, srgb_to_lab
from catalog.images.pixels import float_to_uint8
from catalog.labels.tables import read_table
from catalog.runtime.atomic import write_bytes
from catalog.runtime.csv_writer import encode_csv_rows
from catalog.runtime.errors import UserError

DEFAULT_PALETTE_CLASSES, MAX_PALETTE_CLASSES, MAX_PALETTE_COLOURS = 6, 16, 1000
LIGHTNESS_WEIGHT, CHROMA_SCALE = 0.5, 22.0
"""As in DIN99 for textiles: lightness counts half, and high chroma is compressed by a log.


"""
PIXEL_COUNT_EXPONENT = 2 / 3
"""A colour's weight is its pixel count to this power, so that small vivid areas get a class."""
CHANNEL_BIN_COUNT, FITTED_ORIGIN_PREFIX = 64, "learned from"
RgbColour = tuple[int, int, int]
_HUE_LIMITS = (
    (48, "red"),
    (80, "orange"),
    (106, "yellow"),
    (200, "green"),
    (310, "blue"),
    (345, "purple"),
)


class Palette(BaseModel, frozen=True):
    """Named colour classes."""

    colours: tuple[tuple[str, RgbColour], ...]
    """(class name, sRGB) pairs, one or more per class. A pixel gets the nearest colour's class."""
    origin: str = ""

    @property
    def class_names(self) -> list[str]:
        return list(dict.fromkeys(name for name, _ in self.colours))

    @property
    def class_colours(self) -> np.ndarray:
        """(classes, 3) uint8: the first colour of each."""
        first_colours = dict(reversed(self.colours))
        return np.array([first_colours[name] for name in self.class_names], np.uint8)

    def classify_pixels(self, rgb: np.ndarray, gains: Sequence[float] = (1, 1, 1)) -> np.ndarray:
        """Return the (...) uint8 class indices of (..., 3) uint8 `rgb` multiplied by `gains`."""
        scaled_levels = np.outer(gains, np.arange(256)).clip(0, 255)
        bins = (scaled_levels * CHANNEL_BIN_COUNT // 256).astype(np.uint8)
        return _build_lookup_table(self)[tuple(bins[i][rgb[..., i]] for i in range(3))]

    def rename_conflicting_classes(self, reserved_names: Sequence[str]) -> "Palette":
        """Return a palette with `_colour` appended to each class name in `reserved_names`."""
        colours = tuple(
            (f"{name}_colour" if name in reserved_names else name, rgb)
            for name, rgb in self.colours
        )
        return self.model_copy(update={"colours": colours})

    def encode_csv(self) -> bytes:
        rows = ([name, f"#{bytes(colour).hex()}"] for name, colour in self.colours)
        return encode_csv_rows([["name", "colour"], *rows])

    def write_csv_file(self, path: Path) -> None:
        write_bytes(path, self.encode_csv())


@lru_cache(4)
def _build_lookup_table(palette: Palette) -> np.ndarray:
    """Return the class index of each cell of a (CHANNEL_BIN_COUNT,) * 3 RGB cube."""
    shape = (CHANNEL_BIN_COUNT,) * 3
    cube = ((np.indices(shape).reshape(3, -1).T + 0.5) * 256 / CHANNEL_BIN_COUNT).astype(np.uint8)
    names, colours = zip(*palette.colours, strict=True)
    pigments = _lab_to_pigment(srgb_to_lab(np.array(colours, np.uint8)))
    nearest = scipy.cluster.vq.vq(_lab_to_pigment(srgb_to_lab(cube)), pigments)[0]
    return np.array([*map(palette.class_names.index, names)], np.uint8)[nearest].reshape(shape)


def _lab_to_pigment(lab: np.ndarray) -> np.ndarray:
    """Map (n, 3) CIELAB to a space where shaded and dilute forms of a pigment are close."""
    chroma = np.hypot(lab[:, 1:2], lab[:, 2:]) / CHROMA_SCALE + 1e-6
    return np.hstack([LIGHTNESS_WEIGHT * lab[:, :1], lab[:, 1:] * np.log1p(chroma) / chroma])


def _pigment_to_lab(points: np.ndarray) -> np.ndarray:
    chroma = np.hypot(points[:, 1:2], points[:, 2:]) / CHROMA_SCALE + 1e-6
    return np.hstack([points[:, :1] / LIGHTNESS_WEIGHT, points[:, 1:] * np.expm1(chroma) / chroma])


def fit_palette(pixels: np.ndarray, class_count: int, origin: str) -> Palette:
    """Fit a palette to (n, 3) uint8 `pixels` by k-means, with classes from dark to light.

    It has fewer than `class_count` classes only if there are fewer distinct colours.
    """
    # Imported lazily, because applying a palette does not need scikit-learn.
    from sklearn.cluster import KMeans

    bins, counts = np.unique((srgb_to_lab(pixels) / 2).round(), axis=0, return_counts=True)
    kmeans = KMeans(min(class_count, len(bins)), n_init=8, random_state=0)
    kmeans.fit(_lab_to_pigment(2 * bins), sample_weight=counts**PIXEL_COUNT_EXPONENT)
    lab = _pigment_to_lab(kmeans.cluster_centers_)
    lab = lab[np.argsort(lab[:, 0])]
    colours = tuple(zip(_name_classes(lab), lab_to_srgb(lab).tolist(), strict=True))
    return Palette(colours=colours, origin=origin)


def _name_classes(lab: np.ndarray) -> list[str]:
    """Return unique names for (n, 3) CIELAB colours that are sorted by lightness.

    Of colours with the same basic term, the purest gets the term and the others a prefix.
    """
    terms = [_name_colour(*colour) for colour in lab.tolist()]
    chroma = np.hypot(lab[:, 1], lab[:, 2])
    purity = {"black": -lab[:, 0], "white": lab[:, 0], "grey": -chroma}
    names, name_counts = [], Counter[str]()
    for index, term in enumerate(terms):
        purest = int(np.where(np.array(terms) == term, purity.get(term, chroma), -np.inf).argmax())
        name = term if index == purest else f"{'dark' if index < purest else 'pale'}_{term}"
        name_counts[name] += 1
        names.append(f"{name}{name_counts[name]}" if name_counts[name] > 1 else name)
    return names


def _name_colour(lightness: float, a: float, b: float) -> str:
    """Return the basic English colour term for a CIELAB colour."""
    chroma, hue = np.hypot(a, b), np.degrees(np.arctan2(b, a)) % 360
    if chroma < 9 or (lightness < 20 and chroma < 16):
        return "black" if lightness < 25 else "white" if lightness > 85 else "grey"
    term = next((name for limit, name in _HUE_LIMITS if hue < limit), "red")
    if term == "red" and lightness > 55 and chroma < 50:
        return "pink"
    if term in ("red", "orange", "yellow") and (chroma < 35 or (lightness < 45 and term != "red")):
        return "brown" if lightness < 50 else "tan" if lightness < 80 else "cream"
    return term


def read_palette(path: Path, warnings: list[str]) -> Palette:
    """Read a palette from a table of names and colours.

    Raise UserError if the file or a name is missing, if the number of classes or rows is out of
    range, or if two classes have the same colour.
    """
    if not path.is_file():
        raise UserError(f"There is no palette at {path}. Pass a table, or a number of colours.")
    table = read_table(path, ["name", "colour", "color"], warnings)
    names = table.columns[table.require_column_name("name")]
    if not all(names):
        raise UserError(f"Row {table.row_numbers[names.index('')]} of {path.name} has no name.")
    if not 2 <= len(set(names)) <= MAX_PALETTE_CLASSES or len(names) > MAX_PALETTE_COLOURS:
        raise UserError(
            f"{path.name} must have 2 to {MAX_PALETTE_CLASSES} names and up to "
            f"{MAX_PALETTE_COLOURS:,} rows. Every pixel is assigned to the nearest colour, so list "
            "the body's ground colour too."
        )
    colours = [*map(tuple, float_to_uint8(parse_table_colours(table)).tolist())]
    name_by_colour = dict(zip(colours, names, strict=True))
    for name, colour in zip(names, colours, strict=True):
        if name_by_colour[colour] != name:
            raise UserError(
                f"In {path.name}, {name} and {name_by_colour[colour]} have the same colour."
            )
    return Palette(colours=tuple(zip(names, colours, strict=True)), origin=f"from {path.name}")
