"""Cubic B-splines on a regular grid, and their roughness penalty."""

from functools import lru_cache

import numpy as np

from catalog.registration.planes import Extent

SUPPORT_OVERLAP = 3
"""Knots more than this many rows or columns apart have disjoint support."""


def evaluate_basis(positions: np.ndarray, cell_count: int) -> np.ndarray:
    """Return the (n, cell_count + 3) weights of the knots at n `positions` in 0..1."""
    distance = np.abs(positions[:, None] * cell_count + 1 - np.arange(cell_count + 3))
    return (np.maximum(2 - distance, 0) ** 3 - 4 * np.maximum(1 - distance, 0) ** 3) / 6


@lru_cache(128)
def compute_pixel_basis(pixel_count: int, cell_count: int) -> np.ndarray:
    """Return the (pixel_count, cell_count + 3) float32 knot weights at the pixel centres."""
    positions = (np.arange(pixel_count) + 0.5) / pixel_count
    return evaluate_basis(positions, cell_count).astype(np.float32)


@lru_cache(128)
def compute_knot_projection(pixel_count: int, cell_count: int) -> np.ndarray:
    """Return the (cell_count + 3, pixel_count) float32 least-squares map from pixels to knots."""
    positions = (np.arange(pixel_count) + 0.5) / pixel_count
    return np.linalg.pinv(evaluate_basis(positions, cell_count)).astype(np.float32)


def compute_gram_matrix(weights: np.ndarray, cells: tuple[int, int]) -> np.ndarray:
    """Return Σ weight · Bᵢ Bⱼ over the (h, w) `weights`, in the layout of `to_banded_matrix`."""
    rows, columns = cells[0] + 3, cells[1] + 3
    y_products, x_products = map(_multiply_bases, weights.shape, cells, (0, -SUPPORT_OVERLAP))
    sums = y_products.T @ weights @ x_products
    band_indices, sum_indices = _compute_band_indices(rows, columns)
    band = np.zeros((SUPPORT_OVERLAP * (columns + 1) + 1, rows * columns))
    band.flat[band_indices] = sums.ravel()[sum_indices]
    return band


def to_banded_matrix(matrix: np.ndarray, column_count: int) -> np.ndarray:
    """Return the (offsets, k) lower band of a symmetric (k, k) `matrix`: [o, i] is [i + o, i].

    The k knots are in row-major order, `column_count` to a row.
    """
    offsets = range(SUPPORT_OVERLAP * (column_count + 1) + 1)
    return np.stack([np.pad(matrix.diagonal(-offset), (0, offset)) for offset in offsets])


@lru_cache(128)
def _multiply_bases(pixel_count: int, cell_count: int, min_offset: int) -> np.ndarray:
    """Return (pixel_count, offsets × knots): each knot's weight times each neighbour's.

    The neighbours' offsets run from `min_offset` to SUPPORT_OVERLAP.
    """
    weights = compute_pixel_basis(pixel_count, cell_count)
    padded = np.pad(weights, ((0, 0), (SUPPORT_OVERLAP, SUPPORT_OVERLAP)))
    offsets = range(min_offset, SUPPORT_OVERLAP + 1)
    return np.hstack(
        [weights * padded[:, SUPPORT_OVERLAP + offset :][:, : cell_count + 3] for offset in offsets]
    )


@lru_cache(32)
def _compute_band_indices(rows: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
    """Return flat indices into the banded matrix, and those of the product sums that go there."""
    dy, row, dx, column = np.mgrid[
        : SUPPORT_OVERLAP + 1, :rows, -SUPPORT_OVERLAP : SUPPORT_OVERLAP + 1, :columns
    ]
    offset = dy * columns + dx
    valid = (offset >= 0) & (column + dx >= 0) & (column + dx < columns)
    return ((offset * rows + row) * columns + column)[valid], np.flatnonzero(valid)


def compute_roughness_matrix(
    cells: tuple[int, int], extent: Extent, decay_length: float
) -> np.ndarray:
    """Return the (k, k) quadratic form of ∫ |∇²d|² + |∇d|² / decay_length², by finite differences.

    The first term is the thin-plate energy. The second makes the displacement d decay over
    `decay_length`.
    """
    spacing = (extent[1] / cells[0], extent[0] / cells[1])

    def make_axis_form(axis: int, order: int) -> np.ndarray:
        difference = np.diff(np.eye(cells[axis] + 3), order, axis=0) / spacing[axis] ** order
        return difference.T @ difference * spacing[axis]

    def make_term(y_order: int, x_order: int) -> np.ndarray:
        return np.kron(make_axis_form(0, y_order), make_axis_form(1, x_order))

    thin_plate = make_term(2, 0) + 2 * make_term(1, 1) + make_term(0, 2)
    return thin_plate + (make_term(1, 0) + make_term(0, 1)) / decay_length**2
