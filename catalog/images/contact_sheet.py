"""Render images and their captions as a contact sheet."""

import html
import math
from collections.abc import Sequence

import numpy as np
import pyvips

from catalog.images.codec import resize_image
from catalog.images.pixels import composite_on_white, float_to_uint8, tile_images, uint8_to_float

TILE_SIZE = 160
"""The default tile width in pixels, which is also the maximum tile height."""
_LINE_HEIGHT, _GAP, _MAX_CAPTION_LINES = 15, 8, 3
# Grey keeps both a white specimen and the edge of a mask visible.
_BACKGROUND = 224


def render_contact_sheet(
    images: Sequence[np.ndarray],
    captions: Sequence[str],
    title: str = "",
    column_count: int = 0,
    tile_width: int = TILE_SIZE,
) -> np.ndarray:
    """Tile (h, w, 4) uint8 `images` of any size, row by row, into one (H, W, 3) uint8 image.

    Each caption shows at most three lines, elided in the middle if wider than `tile_width`. If
    `column_count` is 0, it is chosen from the number of images. Empty lines of `title` are omitted.
    """
    if not len(images):
        return np.full((TILE_SIZE, TILE_SIZE, 3), 255, np.uint8)
    thumbnails = [_render_thumbnail(image, tile_width) for image in images]
    caption_lines = [caption.splitlines()[:_MAX_CAPTION_LINES] for caption in captions]
    height = max(len(image) for image in thumbnails)
    cell_height = height + 2 + _LINE_HEIGHT * max(map(len, caption_lines))
    cells = np.full((len(thumbnails), cell_height, tile_width, 3), 255, np.uint8)
    for cell, image, caption in zip(cells, thumbnails, caption_lines, strict=True):
        top, left = height - len(image), (tile_width - image.shape[1]) // 2
        cell[top:height, left : left + image.shape[1]] = image
        for line_index, line in enumerate(caption):
            top = height + 2 + line_index * _LINE_HEIGHT
            cell[top : top + _LINE_HEIGHT] = _render_text_line(line, tile_width)
    balanced_count = round(math.sqrt(1.4 * len(cells) * cell_height / tile_width))
    column_count = column_count or max(min(len(cells), 6), balanced_count)
    sheet = tile_images(cells, min(column_count, len(cells)), _GAP)
    if title_lines := [*filter(None, title.splitlines())]:
        padding = max(0, 4 * TILE_SIZE - sheet.shape[1])
        sheet = np.pad(sheet, ((_GAP, 0), (0, padding), (0, 0)), constant_values=255)
        sheet = np.vstack(
            [*(_render_text_line(line, sheet.shape[1]) for line in title_lines), sheet]
        )
    return np.pad(sheet, ((_GAP, _GAP), (_GAP, _GAP), (0, 0)), constant_values=255)


def _render_thumbnail(image: np.ndarray, max_side: int) -> np.ndarray:
    """Scale RGBA `image` so that its longer side is `max_side`, and composite it on grey."""
    scale = max_side / max(image.shape[:2])
    height, width = (max(1, round(side * scale)) for side in image.shape[:2])
    rgba = uint8_to_float(resize_image(image, height, width))
    return float_to_uint8(composite_on_white(rgba) - (1 - rgba[..., 3:]) * (1 - _BACKGROUND / 255))


def _render_text_line(text: str, width: int) -> np.ndarray:
    """Render `text` in black on white as (_LINE_HEIGHT, width, 3) uint8, elided to fit."""
    text = "".join(character if character.isprintable() else " " for character in text)
    elided_text, character_count = text, len(text)
    while (coverage := rasterise_text(elided_text[:1000])).shape[1] > width and character_count > 2:
        character_count = min(character_count - 1, character_count * width // coverage.shape[1])
        elided_text = f"{text[: character_count // 2]}…{text[len(text) - character_count // 2 :]}"
    coverage = coverage[:_LINE_HEIGHT, :width]
    line = np.full((_LINE_HEIGHT, width, 3), 255, np.uint8)
    line[: len(coverage), : coverage.shape[1]] -= coverage[..., None]
    return line


def rasterise_text(text: str) -> np.ndarray:
    """Return the (h, w) uint8 glyph coverage of one line of `text`."""
    # libvips crops to the glyphs. A leading bar, removed afterwards, fixes the baseline.
    image = pyvips.Image.text(f"| {html.escape(text)}", font="sans 11", dpi=72)
    return image.numpy().reshape(image.height, image.width)[:, 4:]
