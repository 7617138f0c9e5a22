"""Convert, composite and tile pixel arrays."""

import numpy as np

LOG_OFFSET = 0.03
"""Added before taking a logarithm, to limit the noise of the darkest pixels."""


def uint8_to_float(pixels: np.ndarray) -> np.ndarray:
    """Convert uint8 to float32 in 0..1."""
    return pixels.astype(np.float32) / 255


def float_to_uint8(pixels: np.ndarray) -> np.ndarray:
    """Convert floats in 0..1 to uint8, clipping values outside that range."""
    return np.rint(np.clip(pixels, 0, 1) * 255).astype(np.uint8)


def ensure_alpha(pixels: np.ndarray) -> np.ndarray:
    """Return (h, w, 3 or 4) uint8 `pixels` as (h, w, 4), adding opaque alpha if it is missing."""
    if pixels.shape[-1] == 4:
        return pixels
    return np.dstack([pixels, np.full(pixels.shape[:2], 255, np.uint8)])


def composite_on_white(rgba: np.ndarray) -> np.ndarray:
    """Composite (..., 4) floats with straight alpha on white, and return (..., 3) floats."""
    return 1 - rgba[..., 3:] * (1 - rgba[..., :3])


def composite_uint8_on_white(rgba: np.ndarray) -> np.ndarray:
    """Composite (..., 4) uint8 with straight alpha on white, and return (..., 3) uint8."""
    if rgba[..., 3].min() == 255:
        return rgba[..., :3]
    return float_to_uint8(composite_on_white(uint8_to_float(rgba)))


def get_border_pixels(image: np.ndarray) -> np.ndarray:
    """Return the (2h + 2w, ...) pixels on the four edges of an (h, w, ...) image."""
    return np.concatenate([image[0], image[-1], image[:, 0], image[:, -1]])


def tile_images(images: np.ndarray, column_count: int, gap: int = 2) -> np.ndarray:
    """Tile (n, h, w, c) uint8 `images` into one (H, W, c) image, with white `gap`-pixel gaps."""
    image_count, height, width, channel_count = images.shape
    row_count = -(-image_count // column_count)
    cell_shape = height + gap, width + gap, channel_count
    cells = np.full((row_count * column_count, *cell_shape), 255, np.uint8)
    cells[:image_count, :height, :width] = images
    grid = cells.reshape(row_count, column_count, *cell_shape).swapaxes(1, 2)
    sheet = grid.reshape(row_count * (height + gap), column_count * (width + gap), channel_count)
    return sheet[: len(sheet) - gap, : sheet.shape[1] - gap]
