"""Choose the common frame size of a collection's images, and fit an image to it."""

import math
from typing import NamedTuple

import numpy as np

from catalog.images.codec import resize_image

MAX_ASPECT_RATIO = 8.0


class FrameSize(NamedTuple):
    """An image size in pixels."""

    height: int
    width: int


def choose_frame_size(size: float, aspect_ratio: float, multiple: int) -> FrameSize:
    """Return a frame of about `size`² pixels whose width / height is near `aspect_ratio`.

    Each side is a multiple of `multiple`, and at least twice `multiple`.
    """
    aspect_root = math.sqrt(min(max(aspect_ratio, 1 / MAX_ASPECT_RATIO), MAX_ASPECT_RATIO))
    sides = (size / aspect_root, size * aspect_root)
    return FrameSize(*(max(2, round(side / multiple)) * multiple for side in sides))


def floor_frame_size(max_height: float, max_width: float, multiple: int) -> FrameSize:
    """Round each side down to a multiple of `multiple`, but not below twice `multiple`."""
    return FrameSize(
        *(max(2, int(side // multiple)) * multiple for side in (max_height, max_width))
    )


def fit_to_frame(rgba: np.ndarray, frame: FrameSize, max_stretch: float) -> np.ndarray:
    """Resize (h, w, 4) uint8 `rgba` to `frame`, changing its aspect by at most `max_stretch`.

    The remainder is padded with white, which is transparent unless `rgba` is opaque.
    """
    relative_aspect = (rgba.shape[1] / rgba.shape[0]) / (frame.width / frame.height)
    height = max(1, round(frame.height * min(1, max_stretch / relative_aspect)))
    width = max(1, round(frame.width * min(1, max_stretch * relative_aspect)))
    canvas = np.full((*frame, 4), 255, np.uint8)
    canvas[..., 3] = 255 if rgba[..., 3].min() == 255 else 0
    top, left = (frame.height - height) // 2, (frame.width - width) // 2
    canvas[top : top + height, left : left + width] = resize_image(rgba, height, width)
    return canvas
