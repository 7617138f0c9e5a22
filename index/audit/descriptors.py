"""Compute DCT descriptors of axis-aligned windows of greyscale images, by matrix products."""

from functools import lru_cache

import numpy as np
from scipy.fft import dct

GRID_SIZE = 8
"""A descriptor is the discrete cosine transform (DCT) of GRID_SIZE × GRID_SIZE local means."""
WINDOW_STEP, WINDOW_STEP_COUNT = 0.1, 4
"""A window omits up to WINDOW_STEP_COUNT × WINDOW_STEP of the image's height and of its width."""
SPANS = np.array(
    [
        (a * WINDOW_STEP, 1 - b * WINDOW_STEP)
        for a in range(WINDOW_STEP_COUNT + 1)
        for b in range(WINDOW_STEP_COUNT + 1 - a)
    ],
    np.float32,
)
_LOG_ASPECT_RATIOS = np.abs(np.log(np.diff(SPANS) / np.diff(SPANS).T))
_SPAN_PAIRS = np.argwhere(_LOG_ASPECT_RATIOS < 0.3)
WINDOWS = SPANS[_SPAN_PAIRS]
"""(windows, 2, 2) start and end of rows and of columns, in 0..1. The full image is first."""
TANGENT_REGULARISATION = 0.0005
"""Penalises window shifts that are too large for the tangent approximation."""
_WHITENING = (np.hypot(*np.indices((GRID_SIZE, GRID_SIZE))) ** 0.7).astype(np.float32).ravel()
"""Downweights the low frequencies that many images share, and removes the mean."""


def compute_cell_centres(cell_count: int, inset: float) -> np.ndarray:
    """Return (cell_count,) cell centres in 0..1, with a margin of `inset` cells at each end."""
    return (np.arange(cell_count, dtype=np.float32) + 0.5 + inset) / (cell_count + 2 * inset)


def compute_sampling_weights(
    spans: np.ndarray, positions: np.ndarray, length: int, sigma: float
) -> np.ndarray:
    """Return (..., len(positions), length) Gaussian weights that sample an axis of `length` pixels.

    `positions` are fractions of each of the (..., 2) `spans`, and `sigma` is in cells.
    """
    start, extent = spans[..., :1] * length, np.diff(spans) * length
    centres = (start + extent * positions - 0.5).clip(0, length - 1)
    width = np.maximum(sigma * extent * (positions[1] - positions[0]), 0.5)[..., None]
    offsets = (np.arange(length, dtype=np.float32) - centres[..., None]) / width
    # The floor keeps out denormal numbers, which make the products very slow.
    gaussians = np.exp(np.maximum(-0.5 * offsets * offsets, -30))
    return gaussians / gaussians.sum(-1, keepdims=True)


def compute_descriptors(grey: np.ndarray, full_window_only: bool = False) -> np.ndarray:
    """Return (windows, GRID_SIZE²) unit vectors, robust to scale, lighting and compression."""
    y_basis, x_basis = (
        _compute_dct_bases(size)[0, : 1 if full_window_only else None] for size in grey.shape
    )
    descriptors = _transform_windows(grey, y_basis, x_basis)
    return descriptors / (np.linalg.norm(descriptors, axis=1, keepdims=True) + 1e-2)


def compute_tangent_cosines(
    grey: np.ndarray, window_indices: np.ndarray, descriptors: np.ndarray
) -> np.ndarray:
    """Return (n,) cosines of `descriptors` with the indexed windows, after the best small shift.

    This is the tangent distance (Simard et al. 1993). Without it, a similar image that aligns with
    the window grid would outscore a true source that lies between two windows.
    """
    y_basis, x_basis = map(_compute_dct_bases, grey.shape)
    orders = [(0, 0), (1, 0), (2, 0), (0, 1), (0, 2)]
    basis = np.stack(
        [
            _transform_windows(grey, y_basis[y_order], x_basis[x_order])
            for y_order, x_order in orders
        ],
        1,
    )
    basis /= np.linalg.norm(basis[:, :1], axis=2, keepdims=True) + 1e-2
    gram = basis @ basis.mT + np.diag(np.array([1e-6, *[TANGENT_REGULARISATION] * 4], np.float32))
    projections = basis[window_indices] @ descriptors[..., None]
    return np.sqrt(
        (projections * (np.linalg.inv(gram)[window_indices] @ projections)).sum((1, 2)).clip(0)
    )


def _transform_windows(grey: np.ndarray, y_basis: np.ndarray, x_basis: np.ndarray) -> np.ndarray:
    count, (height, width) = len(y_basis), grey.shape
    coefficients = y_basis.reshape(-1, height) @ grey @ x_basis.reshape(-1, width).T
    rows, columns = _SPAN_PAIRS[: count**2].T
    descriptors = coefficients.reshape(count, GRID_SIZE, count, GRID_SIZE)[rows, :, columns]
    return descriptors.reshape(len(rows), -1) * _WHITENING


@lru_cache(512)
def _compute_dct_bases(length: int) -> np.ndarray:
    """Return (3, spans, GRID_SIZE, length): DCT bases and their tangents in span start and end."""

    def compute_basis(*shifts: float) -> np.ndarray:
        means = compute_sampling_weights(
            SPANS + np.array(shifts, np.float32), compute_cell_centres(GRID_SIZE, 1), length, 0.8
        )
        return dct(means, axis=1, norm="ortho")

    delta = WINDOW_STEP / 4
    return np.stack(
        [
            compute_basis(0, 0),
            compute_basis(delta, 0) - compute_basis(-delta, 0),
            compute_basis(0, delta) - compute_basis(0, -delta),
        ]
    )
