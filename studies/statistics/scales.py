"""Measure the size and spatial frequency of each level's and code's effect on the image."""

from collections.abc import Callable

import numpy as np

from catalog.codes import CODES_PER_LEVEL, LEVEL_COUNT

DecodeFunction = Callable[[np.ndarray], np.ndarray]
DEAD_CODE_THRESHOLD = 0.002


def compute_mean_frequency(difference_images: np.ndarray) -> float:
    """Return the power-weighted mean frequency of (n, h, w, c) images, in cycles per pixel."""
    power = np.square(np.abs(np.fft.fft2(difference_images, axes=(1, 2)))).sum((0, 3))
    frequency = np.hypot(np.fft.fftfreq(len(power))[:, None], np.fft.fftfreq(power.shape[1]))
    return float((power * frequency).sum() / max(power.sum(), 1e-30))


def measure_level_effects(
    decode: DecodeFunction, codes: np.ndarray, donor_codes: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Replace one level of (n, levels, codes) at a time, and measure the change in the images.

    Replacements come from `donor_codes`, by default a permutation of `codes`. Return each level's
    mean frequency and its fraction of the total squared change, finest level first.
    """
    if donor_codes is None:
        donor_codes = np.random.default_rng(0).permutation(codes)
    images, frequencies, energy = decode(codes), np.zeros(LEVEL_COUNT), np.zeros(LEVEL_COUNT)
    for level in range(LEVEL_COUNT):
        mixed_codes = codes.copy()
        mixed_codes[:, level] = donor_codes[:, level]
        changes = decode(mixed_codes) - images
        frequencies[level] = compute_mean_frequency(changes)
        energy[level] = np.square(changes).sum()
    return frequencies, energy / max(energy.sum(), 1e-30)


def measure_code_effects(decode: DecodeFunction, codes: np.ndarray) -> np.ndarray:
    """Return the (levels, codes) mean squared pixel change from swapping in one donor code."""
    images, donor_codes = decode(codes), np.random.default_rng(0).permutation(codes)
    effects = np.zeros((LEVEL_COUNT, CODES_PER_LEVEL))
    for level, code in np.ndindex(LEVEL_COUNT, CODES_PER_LEVEL):
        mixed_codes = codes.copy()
        mixed_codes[:, level, code] = donor_codes[:, level, code]
        effects[level, code] = np.square(decode(mixed_codes) - images).mean()
    return effects


def find_dead_codes(effects: np.ndarray) -> np.ndarray:
    """Return a (levels, codes) mask of effects at most DEAD_CODE_THRESHOLD of the total."""
    return np.asarray(effects) <= DEAD_CODE_THRESHOLD * np.sum(effects)
