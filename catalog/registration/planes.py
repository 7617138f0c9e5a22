"""Sample, blur and resize stacks of planes, (c, h, w) float32, that cover a rectangle.

Points are (2, ...) arrays of x and y. A rectangle runs from (0, 0) to its `extent`, so the centre
of the first pixel is half a pixel from the origin.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

Extent = tuple[float, float]
"""The width and the height of a rectangle."""
Box = tuple[float, float, float, float]
"""Left, top, right and bottom."""
UNIT_BOX: Box = (0, 0, 1, 1)


def make_box_transform(box: Box) -> np.ndarray:
    """Return the (3, 3) affine matrix that maps the unit square onto `box`."""
    left, top, right, bottom = box
    return np.array([[right - left, 0, left], [0, bottom - top, top], [0, 0, 1]], float)


def make_pixel_grid(shape: Sequence[int], extent: Extent) -> np.ndarray:
    """Return the (2, *shape) float32 centres of the pixels that cover `extent`."""
    height, width = shape
    points = np.empty((2, height, width), np.float32)
    points[0] = (np.arange(width) + 0.5) * (extent[0] / width)
    points[1] = (np.arange(height)[:, None] + 0.5) * (extent[1] / height)
    return points


def transform_points(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Apply a (3, 3) affine `matrix` to (2, ...) `points`."""
    matrix = matrix.astype(points.dtype)
    return (matrix[:2, :2] @ points.reshape(2, -1) + matrix[:2, 2:]).reshape(points.shape)


def sample_bilinear(planes: np.ndarray, points: np.ndarray, extent: Extent) -> np.ndarray:
    """Return (c, ...) bilinear samples of `planes` at (2, ...) `points`, clamped to the edge."""
    channel_count, height, width = planes.shape
    x = np.minimum(np.maximum(points[0] * float(width / extent[0]) - 0.5, 0), width - 1)
    y = np.minimum(np.maximum(points[1] * float(height / extent[1]) - 0.5, 0), height - 1)
    left, top = np.floor(x), np.floor(y)
    x -= left
    y -= top
    top_left = top.astype(np.intp) * width + left.astype(np.intp)
    # At the right and bottom edges the neighbour's index is wrong, but its weight is zero.
    corner_indices = top_left + np.array([0, 1, width, width + 1]).reshape(4, *[1] * top_left.ndim)
    corners = planes.reshape(channel_count, -1).take(corner_indices, 1, mode="clip")
    sides = corners[:, :2] + (corners[:, 2:] - corners[:, :2]) * y
    return sides[:, 0] + (sides[:, 1] - sides[:, 0]) * x


def is_inside_extent(points: np.ndarray, extent: Extent) -> np.ndarray:
    """Return a (...) bool array: whether each of (2, ...) `points` is inside the rectangle."""
    x, y = points
    return (x >= 0) & (x <= extent[0]) & (y >= 0) & (y <= extent[1])


def blur_and_resize(
    planes: np.ndarray, sigma: float, shape: tuple[int, ...] | None = None
) -> np.ndarray:
    """Blur (..., h, w) `planes` by a Gaussian of `sigma` input pixels, and resize to `shape`.

    At these sizes, two matrix products are several times faster than a convolution.
    """
    height, width = planes.shape[-2:]
    rows, columns = shape or (height, width)
    row_weights = _make_gaussian_matrix(height, rows, round(sigma, 2))
    column_weights = _make_gaussian_matrix(width, columns, round(sigma, 2))
    return row_weights @ planes.astype(np.float32, copy=False) @ column_weights.T


@lru_cache(256)
def _make_gaussian_matrix(source_size: int, target_size: int, sigma: float) -> np.ndarray:
    """Return (target_size, source_size) weights. A resize raises `sigma` to avoid aliasing."""
    if source_size != target_size:
        sigma = max(sigma, 0.5, 0.4 * source_size / target_size)
    positions = (np.arange(target_size) + 0.5) * source_size / target_size - 0.5
    distances = (positions[:, None] - np.arange(source_size)) / max(sigma, 1e-3)
    # Truncate to exact zeros, because denormal numbers make the matrix products very slow.
    weights = np.where(np.abs(distances) < 4, np.exp(-0.5 * distances**2), 0)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)
