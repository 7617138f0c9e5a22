"""Render synthetic photographs with colour charts, rulers and cards beside a specimen."""

import numpy as np
from PIL import Image, ImageDraw

from catalog.calibration.chart import CHART_COLOURS
from catalog.images.colours import linear_to_srgb, srgb_to_linear
from catalog.images.pixels import float_to_uint8
from catalog.synthetic.moths import render_specimen, sample_factors

BACKGROUND_COLOUR = (185, 195, 205)


def render_chart(pitch=24):
    image = Image.new("RGBA", (6 * pitch + 12, 4 * pitch + 12), (25, 25, 25, 255))
    for index, colour in enumerate(float_to_uint8(linear_to_srgb(CHART_COLOURS.clip(0))).tolist()):
        left, top = 8 + index % 6 * pitch, 8 + index // 6 * pitch
        ImageDraw.Draw(image).rectangle(
            [left, top, left + pitch - 5, top + pitch - 5], tuple(colour)
        )
    return image


def render_ruler(px_per_mm, length=400, millimetres=True, inches=True):
    """Render at 4× resolution and downsample, so that ticks have subpixel positions."""
    image = Image.new("RGBA", (4 * length, 4 * 64), (235, 225, 190, 255))
    draw = ImageDraw.Draw(image)
    for n in range(length * millimetres):
        tick_length = 90 if n % 10 == 0 else 68 if n % 5 == 0 else 48
        draw.line([(4 * n * px_per_mm, 0), (4 * n * px_per_mm, tick_length)], "black", 5)
    for n in range(length * inches):
        x, tick_length = (
            4 * n * px_per_mm * 25.4 / 16,
            40 + 16 * sum(n % k == 0 for k in (2, 4, 8, 16)),
        )
        draw.line([(x, 256), (x, 256 - tick_length)], "black", 5)
    return image.resize((length, 64), Image.Resampling.LANCZOS)


def compose_scene(size, *objects):
    """Paste `objects`, each an (RGBA image, (left, top), angle in degrees), on a background."""
    image = Image.new("RGB", size, BACKGROUND_COLOUR)
    for overlay, corner, angle in objects:
        rotated = overlay.rotate(angle, Image.Resampling.BICUBIC, expand=True)
        image.paste(rotated, corner, rotated)
    return np.array(image)


def apply_colour_cast(rgb, gains):
    return float_to_uint8(linear_to_srgb(srgb_to_linear(rgb / 255) * gains))


def write_moths_with_card(directory, count):
    """Write moths, the first four on a grey card. Return their (h, w) bool masks by file name."""
    rng, masks = np.random.default_rng(0), {}
    directory.mkdir(parents=True, exist_ok=True)
    for index, factors in enumerate(sample_factors(count, 0)):
        moth = Image.fromarray(render_specimen(factors, 88, 132, rng.random(4)))
        corner = tuple(rng.integers(10, 16, 2).tolist())
        card = Image.new("RGBA", (44, 34), "gray")
        cards = [(card, (corner[0] + 24, 2), 0)] * (index < 4)
        Image.fromarray(compose_scene((160, 110), *cards, (moth, corner, 0))).save(
            directory / f"m{index:02}.png"
        )
        (mask := Image.new("L", (160, 110))).paste(moth.getchannel("A"), corner)
        masks[f"m{index:02}.png"] = np.array(mask) > 127
    return masks
