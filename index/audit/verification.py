"""Verify a duplicate by aligning it with a window of its source and comparing fine detail.

Individuals of one species share an outline and a pattern. Only copies of one photograph also share
scratches and the exact position of every edge.
"""

from functools import lru_cache

import numpy as np
from scipy import ndimage

from index.audit.descriptors import compute_cell_centres, compute_sampling_weights

ALIGNMENT_SIZE = 64
"""Side in pixels of the images used for coarse alignment."""
FULL_WINDOW = np.array([[0, 1], [0, 1]], np.float32)
GRID_INSET, SAMPLING_SIGMA = 1.5, 0.6
MIN_WINDOW_EXTENT = 0.3
MAX_GRID_SIZE, PIXELS_PER_CELL = 112, 1.25
FINE_SIGMA, COARSE_SIGMA, CONTRAST_SIGMA = 1.0, 2.5, 3.0
"""In grid cells. Detail is the fine minus the coarse blur; the third blur normalises contrast."""
NOISE_LEVEL = 5.0
"""Grey levels of detail that compression may add or remove."""
TRIMMED_FRACTION = 0.2
"""Fraction of a segmented image's detail to ignore: copies are masked and warped differently."""
WHITE_THRESHOLD, BORDER_WIDTH = 245, 3
COLOUR_GRID_SHAPE, COLOUR_QUANTILE, TONE_CURVE_DEGREE = (16, 16), 0.95, 2
MAX_GREY_CHROMA = 2.0
MAX_SATURATION_GAIN, MAX_CHANNEL_GAIN = 1.5, 1.25
"""Bounds on the changes of saturation and of white balance that count as relighting."""


def suppress_outline(grey: np.ndarray) -> np.ndarray:
    """Replace a white background by extrapolating the specimen, as duplicates' masks differ."""
    inside = ndimage.minimum_filter(
        ndimage.binary_fill_holes(grey < WHITE_THRESHOLD), 2 * BORDER_WIDTH + 1, mode="constant"
    )
    if not inside.any():
        return grey
    mask = inside.astype(np.float32)
    faded = (_blur_image(grey * mask, BORDER_WIDTH) + 0.01 * grey[inside].mean()) / (
        _blur_image(mask, BORDER_WIDTH) + 0.01
    )
    return np.where(inside, grey, faded)


def resize_for_alignment(grey: np.ndarray) -> np.ndarray:
    return _build_resize_matrix(grey.shape[0]) @ grey @ _build_resize_matrix(grey.shape[1]).T


def align_windows(
    sources: np.ndarray,
    crop: np.ndarray,
    windows: np.ndarray,
    grid_shape: tuple[int, int],
    step_count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Align (n, 2, 2) `windows` of (n, h, w) `sources` to `crop`.

    Take `step_count` Gauss–Newton steps (Lucas and Kanade 1981), using the gradients of `crop`
    sampled on a grid of `grid_shape`. Return the refined windows and their (n,) correlations.
    """
    target = _standardise_images(_sample_windows(crop, FULL_WINDOW, grid_shape))
    grid = [compute_cell_centres(count, GRID_INSET) for count in grid_shape]
    dy, dx = (np.gradient(target, grid[axis][1] - grid[axis][0], axis=axis) for axis in (0, 1))
    y, x = grid[0][:, None], grid[1]
    jacobian = np.stack([dy * (1 - y), dy * y, dx * (1 - x), dx * x, target])
    jacobian = jacobian.reshape(5, -1)
    jacobian -= jacobian.mean(1, keepdims=True)
    inverse = np.linalg.solve(jacobian @ jacobian.T + 1e-4 * np.eye(5, dtype=np.float32), jacobian)[
        :4
    ]
    for _ in range(step_count):
        samples = _standardise_images(_sample_windows(sources, windows, grid_shape)).reshape(
            len(sources), -1
        )
        shifts = (samples @ inverse.T).reshape(-1, 2, 2).clip(-0.1, 0.1)
        windows = windows - 1.2 * shifts * np.diff(windows)
        windows[..., 1] = np.maximum(windows[..., 1], windows[..., 0] + MIN_WINDOW_EXTENT)
    return windows, (
        _standardise_images(_sample_windows(sources, windows, grid_shape)) * target
    ).sum((1, 2))


def compute_mismatch(
    source: np.ndarray, crop: np.ndarray, window: np.ndarray, is_segmented: bool
) -> float:
    """Return the fraction of detail that differs between `crop` and a window of `source`.

    The (2, 2) `window` is refined first. The result is 0 for identical images and about 1 for
    unrelated ones.
    """
    pixels = np.minimum(crop.shape, np.diff(window)[:, 0] * source.shape)
    rows, columns = (pixels / PIXELS_PER_CELL).clip(8, MAX_GRID_SIZE).astype(int).tolist()
    (window,), _ = align_windows(source[None], crop, window[None], (rows // 2, columns // 2), 2)
    source_detail = _extract_detail(_sample_windows(source, window, (rows, columns)))
    crop_detail = _extract_detail(_sample_windows(crop, FULL_WINDOW, (rows, columns)))
    if min(np.abs(source_detail).max(), np.abs(crop_detail).max()) < 1:
        return 1.0
    crop_detail *= np.linalg.norm(source_detail) / np.linalg.norm(crop_detail)
    energy = source_detail * source_detail + crop_detail * crop_detail
    # Normalise local contrast, or the outline, as the strongest edge, would dominate.
    weights = 1 / (_blur_image(energy / 2, CONTRAST_SIGMA) + NOISE_LEVEL**2)
    errors = np.square(source_detail - crop_detail)
    if is_segmented:
        local_errors = _blur_image(errors, 2 * CONTRAST_SIGMA) / (
            _blur_image(energy, 2 * CONTRAST_SIGMA) + NOISE_LEVEL
        )
        cutoff = np.quantile(
            local_errors, 1 - TRIMMED_FRACTION, weights=energy * weights, method="inverted_cdf"
        )
        weights *= local_errors <= cutoff
    return float((errors * weights).sum() / (energy * weights).sum())


def compute_colour_difference(source: np.ndarray, crop: np.ndarray, window: np.ndarray) -> float:
    """Return the chroma difference, in 0..255, that relighting does not explain.

    `source` and `crop` are (h, w, 3) RGB, and `window` is the (2, 2) part of `source` that `crop`
    shows. The result is the COLOUR_QUANTILE over the cells of a grid, or 0 if either is greyscale.
    """
    expected, actual = (
        _sample_windows(np.moveaxis(image, -1, 0), bounds, COLOUR_GRID_SHAPE).reshape(3, -1)
        for image, bounds in ((source, window), (crop, FULL_WINDOW))
    )
    if min(np.ptp(cells, axis=0).max() for cells in (expected, actual)) < MAX_GREY_CHROMA:
        return 0.0
    # Relighting is a tone curve that the channels share, followed by a gain for each channel.
    powers = np.vander(expected.ravel() / 255, TONE_CURVE_DEGREE + 1)
    expected = (powers @ np.linalg.lstsq(powers, actual.ravel())[0]).reshape(3, -1).clip(0)
    gains = np.median((actual + 1) / (expected + 1), axis=1, keepdims=True)
    expected *= gains.clip(1 / MAX_CHANNEL_GAIN, MAX_CHANNEL_GAIN)
    expected, actual = expected - expected.mean(0), actual - actual.mean(0)
    saturation_gain = (expected * actual).sum() / (np.square(expected).sum() + 1e-3)
    expected *= np.clip(saturation_gain, 1 / MAX_SATURATION_GAIN, MAX_SATURATION_GAIN)
    return float(np.quantile(np.linalg.norm(expected - actual, axis=0), COLOUR_QUANTILE))


def _sample_windows(
    grey: np.ndarray, windows: np.ndarray, grid_shape: tuple[int, int]
) -> np.ndarray:
    y_weights, x_weights = (
        compute_sampling_weights(
            windows[..., axis, :], compute_cell_centres(count, GRID_INSET), length, SAMPLING_SIGMA
        )
        for axis, (count, length) in enumerate(zip(grid_shape, grey.shape[-2:], strict=True))
    )
    return y_weights @ grey @ x_weights.mT


def _standardise_images(images: np.ndarray) -> np.ndarray:
    images = images - images.mean((-2, -1), keepdims=True)
    return images / np.sqrt(np.square(images).sum((-2, -1), keepdims=True) + 1e-3)


def _extract_detail(grey: np.ndarray) -> np.ndarray:
    smooth = _blur_image(grey, FINE_SIGMA)
    return smooth - _blur_image(smooth, COARSE_SIGMA)


def _blur_image(grey: np.ndarray, sigma: float) -> np.ndarray:
    return (
        _build_blur_matrix(grey.shape[0], sigma) @ grey @ _build_blur_matrix(grey.shape[1], sigma).T
    )


@lru_cache(512)
def _build_blur_matrix(length: int, sigma: float) -> np.ndarray:
    return compute_sampling_weights(
        FULL_WINDOW[0], compute_cell_centres(max(2, length), 0), length, sigma
    )[:length]


@lru_cache(512)
def _build_resize_matrix(length: int) -> np.ndarray:
    return compute_sampling_weights(
        FULL_WINDOW[0], compute_cell_centres(ALIGNMENT_SIZE, 0), length, 0.4
    )
