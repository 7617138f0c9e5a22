"""Assign colours and markers to a variable's classes or values, and draw their legend."""

import math
import re
from collections.abc import Sequence
from itertools import cycle

import matplotlib
import numpy as np
from matplotlib import colors
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.markers import MarkerStyle

from catalog.images.colours import srgb_to_lab
from catalog.images.pixels import float_to_uint8
from studies.report.figures.style import GREY, LIGHT_GREY, truncate_text
from studies.statistics.variables import Variable

NAMED_COLOURS = {
    "red": "#d62728",
    "orange": "#ff8c0e",
    "yellow": "#f5d90a",
    "green": "#2ca02c",
    "olive": "#808000",
    "turquoise": "#30d5c8",
    "cyan": "#30d5e8",
    "blue": "#1f62d0",
    "purple": "#8040b0",
    "violet": "#9a5fe0",
    "magenta": "#d020b0",
    "pink": "#f799c4",
    "brown": "#7b4a22",
    "tan": "#d2b48c",
    "gold": "#d4af37",
    "cream": "#fff3c4",
    "white": "#ffffff",
    "silver": "#c0c0c0",
    "grey": "#8c8c8c",
    "gray": "#8c8c8c",
    "black": "#111111",
}
_SHADE_TARGETS = {"dark": 0, "light": 1, "pale": 1}
"""The grey value towards which each modifier shifts a named colour."""
_TAB20, _TAB20B = (matplotlib.colormaps[name](range(20))[:, :3] for name in ("tab20", "tab20b"))
# Omits tab20's greys, which are reserved for "(other)" and "(unknown)".
_HUES = [0, 2, 4, 6, 8, 10, 12, 16, 18]
CLASS_COLOURS = np.vstack([_TAB20[_HUES], _TAB20B[::4], _TAB20[np.add(_HUES, 1)], _TAB20B[2::4]])
CLASS_MARKERS = (*"o^sDvPX*<>pdh", *((points, 1, 0) for points in (3, 4, 6)))
MIN_COLOUR_DISTANCE = 30
"""The CIELAB distance below which two colours could be confused."""
EDGE_BRIGHTNESS = 0.55
"""The brightness of a marker's edge relative to its face, so that white markers are visible."""


def assign_class_styles(class_names: Sequence[str]) -> list[tuple[np.ndarray, MarkerStyle]]:
    """Return an (RGB colour, marker) pair for each class.

    A class whose name contains a colour gets that colour, and no other class gets a similar one.
    """
    named_colours = [*map(_parse_colour, class_names)]
    reserved = [(1, 1, 1), *(colour for colour in named_colours if colour is not None)]
    reserved_lab = srgb_to_lab(float_to_uint8(np.array(reserved, float)))
    class_lab = srgb_to_lab(float_to_uint8(CLASS_COLOURS))
    distances = np.linalg.norm(class_lab[:, None] - reserved_lab, axis=-1).min(1)
    free_colours = cycle(CLASS_COLOURS[distances >= min(MIN_COLOUR_DISTANCE, distances.max())])
    return [
        (next(free_colours) if colour is None else colour, MarkerStyle(marker))
        for colour, marker in zip(named_colours, cycle(CLASS_MARKERS))
    ]


def _parse_colour(name: str) -> np.ndarray | None:
    """Return the RGB colour in `name`, or None unless exactly one of its words is a colour.

    "green", "Dark_green" and "green morph" match, but "evergreen" and "red and black" do not.
    """
    words = set(re.findall(r"[^\W\d_]+", name.casefold()))
    if len(colour_names := words & NAMED_COLOURS.keys()) != 1:
        return None
    colour = np.array(colors.to_rgb(NAMED_COLOURS[colour_names.pop()]))
    for shade in sorted(words & _SHADE_TARGETS.keys()):
        colour += 0.45 * (_SHADE_TARGETS[shade] - colour)
    return colour


class VariableStyle:
    """The colour and marker of each row of a categorical or continuous variable."""

    def __init__(self, variable: Variable) -> None:
        self.variable, is_known = variable, variable.known_mask
        self.colours = np.tile(colors.to_rgb(LIGHT_GREY), (len(is_known), 1))
        self._markers = np.full(len(is_known), MarkerStyle("o"), object)
        self._legend_entries: list[tuple[str, Line2D]] = []
        self._scale = None
        if variable.classes:
            classes = variable.get_largest_classes(len(CLASS_COLOURS))
            names = [variable.classes[index] for index in classes]
            for index, name, style in zip(classes, names, assign_class_styles(names), strict=True):
                self._add_class(truncate_text(name, 24), variable.values == index, *style)
            is_other = is_known & ~np.isin(variable.values, classes)
            self._add_class("(other)", is_other, GREY, MarkerStyle("."))
        elif is_known.any():
            limits = np.percentile(variable.values[is_known], [1, 99])
            self._scale = ScalarMappable(colors.Normalize(*limits), "viridis")
            self.colours[is_known] = self._scale.to_rgba(variable.values[is_known])[:, :3]
        self._add_class("(unknown)", ~is_known, LIGHT_GREY, MarkerStyle("."))

    @property
    def legend_height(self) -> float:
        """The height that the legend needs, in inches."""
        colour_bar_height = 0.3 if self._scale else 0
        return 0.35 + 0.2 * math.ceil(len(self._legend_entries) / 5) + colour_bar_height

    def plot_points(
        self, axes: Axes, rows: np.ndarray, coordinates: np.ndarray, marker_size: float
    ) -> None:
        """Plot `rows` at (len(rows), 2) `coordinates` in row order, so that no class is on top."""
        colours, (x, y) = self.colours[rows], coordinates.T
        points = axes.scatter(
            x, y, marker_size, colours, edgecolors=EDGE_BRIGHTNESS * colours, linewidths=0.3
        )
        paths = {
            marker: marker.get_path().transformed(marker.get_transform())
            for marker in set(self._markers)
        }
        points.set(paths=[paths[marker] for marker in self._markers[rows]], rasterized=True)

    def add_legend(self, figure: Figure) -> None:
        """Add the class legend, and the colour bar of a continuous variable, below `figure`."""
        title = truncate_text(self.variable.name, 60)
        if self._scale:
            layout: dict = {"location": "bottom", "shrink": 0.3, "aspect": 30, "fraction": 0.04}
            figure.colorbar(self._scale, ax=figure.axes, label=title, pad=0.02, **layout)
        if self._legend_entries:
            names, handles = zip(*self._legend_entries, strict=True)
            title = "" if self._scale else title
            figure.legend(handles, names, loc="outside lower left", ncols=5, title=title)

    def _add_class(
        self, name: str, mask: np.ndarray, colour: np.ndarray | str, marker: MarkerStyle
    ) -> None:
        """Style the rows in the boolean `mask` and add a legend entry, unless there are none."""
        if mask.any():
            rgb = colors.to_rgba_array(colour)[0, :3]
            self.colours[mask], self._markers[mask] = rgb, marker
            handle = Line2D(
                [], [], marker=marker, ls="", mfc=rgb, mec=EDGE_BRIGHTNESS * rgb, mew=0.5
            )
            self._legend_entries.append((name, handle))
