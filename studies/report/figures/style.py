"""Create matplotlib figures in the report's style, and render them as SVG with editable text."""

import io
import re
import warnings
from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from studies.report.figures.sizes import PRINT_DPI

PAGE_WIDTH_INCHES = 10
"""The width of a figure that fills the page."""
ACCENT_COLOUR, GREY, LIGHT_GREY = "#b4500f", "#777777", "#d9d9d9"
_PNG_PATTERN = re.compile(rb'data:image/png;base64,([^"]+)(?="[^>]* transform="(matrix)?)')
"""Group 2 matches for an image at its native resolution, but not for a rasterised plot."""
MAX_UNCOMPRESSED_BYTES = 50_000
_STYLE: dict = {
    "svg.fonttype": "none",
    "svg.hashsalt": "eyespot",
    "text.parse_math": False,
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


@contextmanager
def use_report_style() -> Iterator[None]:
    """Apply the report's matplotlib style within the context, overriding any matplotlibrc."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)
        # The viewer's fonts render the text, so glyphs missing from matplotlib's are harmless.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def create_figure(height: float, width: float = PAGE_WIDTH_INCHES) -> Figure:
    """Return an empty figure with a constrained layout. The size is in inches."""
    return Figure(figsize=(width, height), layout="constrained")


def render_svg(figure: Figure) -> bytes:
    """Return `figure` as reproducible SVG, with embedded images smoothed and compressed."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", dpi=PRINT_DPI, metadata={"Date": None, "Creator": None})
    svg = buffer.getvalue().replace(b"image-rendering:crisp-edges;image-rendering:pixelated", b"")
    return _PNG_PATTERN.sub(_compress_image, svg)


def _compress_image(match: re.Match[bytes]) -> bytes:
    """Shrink a large PNG to about a quarter: thumbnails to JPEG, and markers to 256 colours."""
    if len(match[1]) <= MAX_UNCOMPRESSED_BYTES:
        return match[0]
    image, buffer = Image.open(io.BytesIO(b64decode(match[1]))), io.BytesIO()
    if match[2]:
        image.convert("RGB").save(buffer, "JPEG", quality=90)
    else:
        image.quantize().save(buffer, "PNG")
    subtype = b"jpeg" if match[2] else b"png"
    return b"data:image/%s;base64,%s" % (subtype, b64encode(buffer.getvalue()))


def truncate_text(text: str, max_length: int = 28) -> str:
    """Return `text` as one printable line, with its middle elided if it exceeds `max_length`."""
    text = "".join(char if char.isprintable() else " " for char in text)
    if len(text) <= max_length:
        return text
    return f"{text[: max_length // 2]}…{text[1 - max_length // 2 :]}"


def hide_spines(axes: Axes) -> None:
    """Hide the border and tick marks of `axes`."""
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)


def plot_heatmap(
    axes: Axes, values: np.ndarray, names: Sequence[str], unit: str, **imshow_options: object
) -> None:
    """Plot the square matrix `values`, with `names` on both axes and a colour bar in `unit`."""
    image = axes.imshow(values, interpolation="nearest", **imshow_options)  # type: ignore[arg-type]
    font_size, labels = min(9, 540 / len(names)), [truncate_text(name, 40) for name in names]
    axes.set_xticks(range(len(names)), labels, rotation=90, fontsize=font_size)
    axes.set_yticks(range(len(names)), labels, fontsize=font_size)
    hide_spines(axes)
    axes.figure.colorbar(image, ax=axes, label=unit, shrink=0.6)
