"""Size figures so that their text is legible on screen and their images meet print resolution."""

import io
import math
import re
from base64 import b64decode, b64encode

from PIL import Image

PRINT_DPI, POINTS_PER_INCH, CSS_PIXELS_PER_INCH = 300, 72, 96
MIN_FONT_PIXELS = 10
_SCALED_IMAGE_PATTERN = re.compile(
    rb'data:image/\w+;base64,(?P<data>[^"]+)(?P<tail>"[^>]* transform="matrix\((?P<scale>\S+))'
)
"""Matches an image embedded at its native resolution. `scale` is in points per pixel."""


def compute_screen_widths(svg: bytes) -> tuple[int, int]:
    """Return the natural width of `svg` and the minimum width for legible text, in CSS pixels."""
    width = float(re.findall(rb'<svg [^>]*?width="([\d.]+)pt"', svg)[0])
    font_sizes = re.findall(rb'<text style="[^"]*?font(?:-size)?: [^";]*?([\d.]+)px', svg)
    min_width = width * MIN_FONT_PIXELS / min(map(float, font_sizes), default=math.inf)
    return round(width * CSS_PIXELS_PER_INCH / POINTS_PER_INCH), math.ceil(min_width)


def upsample_for_print(svg: bytes) -> bytes:
    """Return `svg` with its native-resolution images upsampled to PRINT_DPI, adding no detail."""

    def upsample_image(match: re.Match[bytes]) -> bytes:
        factor = PRINT_DPI * float(match["scale"]) / POINTS_PER_INCH
        if factor <= 1:
            return match[0]
        image, buffer = Image.open(io.BytesIO(b64decode(match["data"]))), io.BytesIO()
        size = math.ceil(image.width * factor), math.ceil(image.height * factor)
        image.convert("RGB").resize(size, Image.Resampling.BICUBIC).save(buffer, "JPEG", quality=90)
        return b"data:image/jpeg;base64," + b64encode(buffer.getvalue()) + match["tail"]

    return _SCALED_IMAGE_PATTERN.sub(upsample_image, svg)
