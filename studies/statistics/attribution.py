"""Attribute codes to pixels, and pixels to codes, by integrated gradients (DHRL Eq. 12, 13)."""

from collections.abc import Callable

import numpy as np

from catalog.codes import CODES_PER_LEVEL, LEVEL_COUNT
from studies.statistics.scales import DecodeFunction

EncoderGradient = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps (n, h, w, 3) images and (n, levels, codes) weights to ∂(weights · codes) / ∂images."""
STEP_BATCH_SIZE = 32
ALL_CODES = slice(None)


def decode_code_extremes(
    decode: DecodeFunction,
    base_codes: np.ndarray,
    amplitudes: np.ndarray,
    code_slice: slice = ALL_CODES,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the images decoded with each selected code at −amplitude and at +amplitude.

    `base_codes` and `amplitudes` are (levels, codes). Each result is (selected codes, h, w, 3).
    Only one code varies along the path, so each pixel's integrated gradient is exactly the second
    image minus the first, and needs no Riemann sum.
    """
    mask = np.eye(base_codes.size, dtype=bool)[code_slice].reshape(-1, *base_codes.shape)
    low, high = np.where(mask, -amplitudes, base_codes), np.where(mask, amplitudes, base_codes)
    return decode(low), decode(high)


def compute_change_maps(extreme_images: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """Return (n, h, w) colour distances between the two results of `decode_code_extremes`."""
    return np.linalg.norm(extreme_images[1] - extreme_images[0], axis=-1)


def integrate_gradients(
    gradient: EncoderGradient,
    image: np.ndarray,
    baseline: np.ndarray,
    weights: np.ndarray,
    steps: int,
) -> np.ndarray:
    """Return each pixel's (h, w) contribution to the change in `weights · codes` from `baseline`.

    The integral uses the midpoint rule with `steps` intervals, which converges much faster than the
    right Riemann sum of Eq. 13.
    """
    change, total = image - baseline, np.zeros(image.shape)
    for start in range(0, steps, STEP_BATCH_SIZE):
        fractions = (np.arange(start, min(start + STEP_BATCH_SIZE, steps)) + 0.5) / steps
        path = (baseline + fractions[:, None, None, None] * change).astype(np.float32)
        total += gradient(path, np.repeat(weights[None], len(path), 0).astype(np.float32)).sum(0)
    return (total * change).sum(-1) / steps


def integrate_gradients_per_code(
    gradient: EncoderGradient,
    image: np.ndarray,
    baseline: np.ndarray,
    steps: int,
    code_slice: slice = ALL_CODES,
) -> np.ndarray:
    """Return (selected codes, h, w): `integrate_gradients` for each code in `code_slice`."""
    identity = np.eye(LEVEL_COUNT * CODES_PER_LEVEL)
    one_hot = identity[code_slice].reshape(-1, LEVEL_COUNT, CODES_PER_LEVEL)
    return np.stack([integrate_gradients(gradient, image, baseline, row, steps) for row in one_hot])


def standardise_maps(maps: np.ndarray) -> np.ndarray:
    """Standardise each of (..., h, w) `maps` by its own mean and standard deviation."""
    centred = maps - maps.mean((-2, -1), keepdims=True)
    return centred / np.maximum(centred.std((-2, -1), keepdims=True), 1e-9)
