"""Render a grid of images as an SVG figure, with labels and colour bars.

The SVG is written directly, because matplotlib takes ten times as long for an image and some text.
"""

import re
import textwrap
from base64 import b64encode
from collections.abc import Iterator, Sequence
from html import escape
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.colors import to_hex

from catalog.images.codec import encode_image
from catalog.images.pixels import tile_images
from studies.report.figures.sizes import POINTS_PER_INCH
from studies.report.figures.style import PAGE_WIDTH_INCHES, truncate_text

GAP_PIXELS = 2
MAX_LOSSLESS_PIXELS = 128**2
"""Grids of larger images are encoded as JPEG. As PNG they would make a page tens of megabytes."""
CHARACTER_WIDTH, LINE_HEIGHT, MARGIN, COLOUR_BAR_WIDTH, COLOUR_BAR_HEIGHT = 5.8, 11.5, 7, 220, 44
"""In points."""
_FONT_STYLE = "font-size: 9px; font-family: 'DejaVu Sans', Verdana, sans-serif"
_SVG_SIZE_PATTERN = re.compile(
    rb'width="(?P<width>[\d.]+)pt" height="(?P<height>[\d.]+)pt" viewBox="[^"]*"'
)


class ColourScale(NamedTuple):
    """A labelled matplotlib colormap over the values from `low` to `high`."""

    label: str
    colormap: str
    low: float
    high: float

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Map `values` of any shape to (..., 3) RGB colours in 0..1."""
        fractions = (values - self.low) / (self.high - self.low)
        return matplotlib.colormaps[self.colormap](fractions)[..., :3]


def render_image_grid(
    images: np.ndarray,
    row_labels: Sequence[str],
    column_labels: Sequence[str],
    use_jpeg: bool = False,
    captions: Sequence[str] = (),
    max_inches: float = 1.5,
    colour_scales: Sequence[ColourScale] = (),
) -> bytes:
    """Return an SVG of (rows, columns, h, w, 3) uint8 `images`, labelled at the left and top.

    `captions` go under the images in row-major order, and a bar for each of `colour_scales` goes
    under the grid. `max_inches` limits the longer side of one image.
    """
    row_count, column_count, height, width, _ = images.shape
    left = MARGIN + CHARACTER_WIDTH * _get_max_line_length(row_labels)
    top = MARGIN + LINE_HEIGHT * _get_max_line_count(column_labels)
    column_width = (PAGE_WIDTH_INCHES * POINTS_PER_INCH - left - MARGIN) / column_count
    # In points per image pixel.
    scale = min(
        column_width / (width + GAP_PIXELS), max_inches * POINTS_PER_INCH / max(height, width)
    )
    text_width = CHARACTER_WIDTH * (_get_max_line_length([*column_labels, *captions]) + 1)
    pad_x = max(0, int(min(column_width, text_width) / scale - width - GAP_PIXELS) // 2)
    captions = [_wrap_text(text, int(column_width / CHARACTER_WIDTH) - 1) for text in captions]
    pad_y = round((LINE_HEIGHT * _get_max_line_count(captions) + MARGIN) / scale) if captions else 0
    padding = (0, 0), (0, pad_y), (pad_x, pad_x), (0, 0)
    cells = np.pad(images.reshape(-1, height, width, 3), padding, constant_values=255)
    grid, (cell_height, cell_width) = tile_images(cells, column_count, GAP_PIXELS), cells.shape[1:3]
    column_centres = left + scale * (
        np.arange(column_count) * (cell_width + GAP_PIXELS) + cell_width / 2
    )
    row_tops = top + scale * np.arange(row_count) * (cell_height + GAP_PIXELS)
    is_lossy = use_jpeg or height * width > MAX_LOSSLESS_PIXELS
    subtype, suffix = ("jpeg", ".jpg[Q=90]") if is_lossy else ("png", ".png")
    elements = [
        f'<image xlink:href="data:image/{subtype};base64,'
        f'{b64encode(encode_image(grid, suffix)).decode()}" '
        f'transform="matrix({scale:.5f} 0 0 {scale:.5f} {left:.1f} {top:.1f})" '
        f'width="{grid.shape[1]}" height="{len(grid)}"/>'
    ]
    for x, label in zip(column_centres, column_labels, strict=False):
        elements += _render_text(label, x, top - LINE_HEIGHT * _get_max_line_count([label]) - 2)
    for y, label in zip(row_tops, row_labels, strict=False):
        elements += _render_text(label, left - 3, y + (scale * height - LINE_HEIGHT) / 2, "end")
    for (row, column), text in zip(np.ndindex(row_count, column_count), captions, strict=False):
        elements += _render_text(text, column_centres[column], row_tops[row] + scale * height + 1)
    bottom = top + scale * len(grid) + MARGIN
    for index, colour_scale in enumerate(colour_scales):
        elements += _render_colour_bar(colour_scale, left + COLOUR_BAR_WIDTH * index, bottom)
    content_width = max(scale * grid.shape[1], COLOUR_BAR_WIDTH * len(colour_scales))
    svg_width = round(left + content_width + MARGIN)
    svg_height = round(bottom + COLOUR_BAR_HEIGHT * bool(colour_scales))
    return (
        '<svg xmlns="http://www.w3.org/2000/svg" xmlns:xlink="http://www.w3.org/1999/xlink" '
        f'width="{svg_width}pt" height="{svg_height}pt" viewBox="0 0 {svg_width} {svg_height}">'
        f'<rect width="{svg_width}" height="{svg_height}" fill="#fff"/>{"".join(elements)}</svg>'
    ).encode()


def render_captioned_grid(
    images: np.ndarray, captions: Sequence[str], column_count: int, max_inches: float = 2
) -> bytes:
    """Return an SVG of (n, h, w, 3) uint8 `images` in row-major order, each above its caption."""
    column_count = min(column_count, len(images))
    padding = (0, -len(images) % column_count), (0, 0), (0, 0), (0, 0)
    grid = np.pad(images, padding, constant_values=255).reshape(-1, column_count, *images.shape[1:])
    return render_image_grid(grid, [], [], use_jpeg=True, captions=captions, max_inches=max_inches)


def append_svg_footer(svg: bytes, text: str) -> bytes:
    """Return `svg`, whose size is in points, enlarged to show one line of `text` at the bottom."""
    match = _SVG_SIZE_PATTERN.search(svg)
    assert match
    top = float(match["height"])
    width = max(float(match["width"]), CHARACTER_WIDTH * len(text))
    height = top + LINE_HEIGHT + MARGIN
    size = f'width="{width:g}pt" height="{height:g}pt" viewBox="0 0 {width:g} {height:g}"'
    background = f'<rect width="{width:g}" height="{height:g}" fill="#fff"/>'
    content = svg[match.end() :].replace(b">", f">{background}".encode(), 1)
    footer = "".join(_render_text(text, MARGIN, top, "start"))
    content = content.rpartition(b"</svg>")[0] + f"{footer}</svg>".encode()
    return svg[: match.start()] + size.encode() + content


def _render_text(text: str, x: float, top: float, anchor: str = "middle") -> Iterator[str]:
    """Yield one SVG text element for each line of `text`."""
    for number, line in enumerate(text.split("\n"), 1):
        position = f'x="{x:.1f}" y="{top + LINE_HEIGHT * number - 2.5:.1f}" text-anchor="{anchor}"'
        content = escape(truncate_text(line, 100), False)
        yield f'<text style="{_FONT_STYLE}" {position}>{content}</text>'


def _render_colour_bar(scale: ColourScale, left: float, top: float) -> Iterator[str]:
    """Yield the SVG elements of a horizontal colour bar with three tick labels."""
    offsets, left, length = np.linspace(0, 1, 21), left + 15, COLOUR_BAR_WIDTH - 30
    values = scale.low + offsets * (scale.high - scale.low)
    yield f'<linearGradient id="{scale.colormap}">'
    for offset, colour in zip(offsets, scale(values), strict=True):
        yield f'<stop offset="{offset:g}" stop-color="{to_hex(colour)}"/>'
    yield (
        f'</linearGradient><rect x="{left:.1f}" y="{top:.1f}" width="{length}" height="9" '
        f'fill="url(#{scale.colormap})" stroke="#777" stroke-width="0.5"/>'
    )
    for offset, value in zip(offsets[::10], values[::10], strict=True):
        yield from _render_text(f"{value:.2g}", left + offset * length, top + 11)
    yield from _render_text(scale.label, left + length / 2, top + 11 + LINE_HEIGHT)


def _get_max_line_length(texts: Sequence[str]) -> int:
    return max((len(line) for text in texts for line in text.split("\n")), default=0)


def _get_max_line_count(texts: Sequence[str]) -> int:
    return max((text.count("\n") + 1 for text in texts), default=0)


def _wrap_text(text: str, width: int) -> str:
    """Wrap each line of `text` at `width` characters, after truncating it to three times that."""
    lines = (truncate_text(line, 3 * width) for line in text.split("\n"))
    return "\n".join(textwrap.fill(line, width, break_on_hyphens=False) for line in lines)
