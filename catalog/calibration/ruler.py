"""Detect a ruler's row of ticks and measure their spacing.

Points and vectors are complex numbers x + iy, in pixels.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
import scipy
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

TickDivision = Literal["tenths", "halves"]
"""Where longer ticks occur: every 5 and 10 ticks as for millimetres, or every 2 and 4."""

TILE_SIDE, PERIOD_RANGE = 48, (3.2, 10.0)
"""In pixels, at each level of the image pyramid."""
BLUR_SIGMA, SEED_COUNT, MIN_TICK_COUNT = 0.5, 8, 20
SAMPLES_PER_PERIOD, STRIP_HALF_WIDTH, STRIP_HALF_LENGTH = 8, 7, 150
"""How a strip along a ruler is sampled. Its half width and half length are in tick periods."""


class TickRow(NamedTuple):
    """A detected row of evenly spaced ticks."""

    ticks: np.ndarray
    """(m,) positions x + iy of the detected ticks."""
    period: float
    """The tick spacing, in pixels."""
    division: TickDivision


def find_ruler(grey: np.ndarray, division: TickDivision) -> TickRow | None:
    """Return the finest tick row with `division` in the (h, w) image `grey` in 0..1, or None.

    The division distinguishes a ruler's inches from its millimetres, and both from woven cloth.
    """
    rows: list[TickRow] = []
    scale = 1
    while min(grey.shape) >= TILE_SIDE:
        # Thin ticks have harmonics as strong as the fundamental, and would fall between samples.
        image = ndimage.gaussian_filter(grey, BLUR_SIGMA)
        for point, frequency in _iter_seeds(image):
            period = scale / abs(frequency)
            is_duplicate = any(
                abs(row.period / period - 1) < 0.1
                and np.abs(row.ticks - scale * point).min() < scale * TILE_SIDE
                for row in rows
            )
            if not is_duplicate and (row := _trace_tick_row(image, point, frequency)):
                rows.append(TickRow(scale * row.ticks, scale * row.period, row.division))
        height, width = (side // 2 for side in grey.shape)
        grey = grey[: 2 * height, : 2 * width].reshape(height, 2, width, 2).mean((1, 3))
        scale *= 2
    if not (rows := [row for row in rows if row.division == division]):
        return None
    max_period = 1.2 * min(row.period for row in rows)
    return max((row for row in rows if row.period < max_period), key=lambda row: len(row.ticks))


def _iter_seeds(grey: np.ndarray) -> Iterator[tuple[complex, complex]]:
    """Yield (centre, frequency in cycles per pixel) of the tiles with the purest spectral peak."""
    tiles = sliding_window_view(grey, (TILE_SIDE, TILE_SIDE))[:: TILE_SIDE // 2, :: TILE_SIDE // 2]
    taper = np.outer(*[np.hanning(TILE_SIDE)] * 2).astype(np.float32)
    bins = scipy.fft.rfftfreq(TILE_SIDE) + 1j * scipy.fft.fftfreq(TILE_SIDE)[:, None]
    in_band = (np.abs(bins) > 1 / PERIOD_RANGE[1]) & (np.abs(bins) < 1 / PERIOD_RANGE[0])
    spectra = (scipy.fft.rfft2((row - row.mean((1, 2), keepdims=True)) * taper) for row in tiles)
    powers = np.stack([np.abs(spectrum)[:, in_band] ** 2 for spectrum in spectra])
    peak_powers, frequencies = powers.max(-1), bins[in_band][powers.argmax(-1)]
    # Favour concentrated power: an edge is as strong, but at all frequencies along one axis.
    scores = peak_powers * (peak_powers / (powers.sum(-1) + 1e-9)) ** 3
    centres = (np.indices(scores.shape)[::-1] + 1) * (TILE_SIDE / 2)
    for _ in range(SEED_COUNT):
        if scores.flat[index := scores.argmax()] < 1e-3:
            return
        centre, frequency = centres.reshape(2, -1)[:, index], frequencies.flat[index]
        yield complex(*centre), complex(frequency)
        is_near = np.abs(centres - centre[:, None, None]).max(0) <= 4 * TILE_SIDE
        differences = np.minimum(abs(frequencies - frequency), abs(frequencies + frequency))
        scores[is_near & (differences < 1.5 / TILE_SIDE)] = 0


def _sample_strip(
    grey: np.ndarray, point: complex, step: complex, half_length: int = STRIP_HALF_LENGTH
) -> tuple[np.ndarray, np.ndarray]:
    """Sample a strip centred on `point` along `step`, the vector from one tick to the next.

    Return the (across, along) intensities minus their local mean, and their image positions.
    """
    along, across = (
        np.arange(-n * SAMPLES_PER_PERIOD, n * SAMPLES_PER_PERIOD + 1) / SAMPLES_PER_PERIOD
        for n in (half_length, STRIP_HALF_WIDTH)
    )
    positions = point + step * (along + 1j * across[::2, None])
    coordinates = [positions.imag - 0.5, positions.real - 0.5]
    samples = ndimage.map_coordinates(grey, coordinates, order=1, cval=np.nan)
    is_inside = np.isfinite(samples)
    samples[~is_inside] = 0
    sums = ndimage.uniform_filter1d(samples, SAMPLES_PER_PERIOD + 1)
    counts = ndimage.uniform_filter1d(is_inside * 1.0, SAMPLES_PER_PERIOD + 1)
    return (samples - sums / np.maximum(counts, 1e-6)) * is_inside, positions


def _trace_tick_row(grey: np.ndarray, point: complex, frequency: complex) -> TickRow | None:
    """Return the tick row near the seed `point`, or None if the pattern is not a ruler's."""
    step = 1 / frequency.conjugate()
    for half_length, max_slope in ((12, 0.12), (40, 0.03), (STRIP_HALF_LENGTH, 0.012)):
        point, step = _refine_line(grey, point, step, half_length, max_slope)
    strip, positions = _sample_strip(grey, point, step)
    centre = len(strip) // 2
    profile = strip[centre - 1 : centre + 2].mean(0)
    # Ticks are thinner than the gaps, so the skewness tells whether they are dark or light.
    is_central = np.abs(np.arange(len(profile)) - len(profile) // 2) < 20 * SAMPLES_PER_PERIOD
    sign = np.sign((profile[is_central] ** 3).sum())
    indices, offsets = _track_peaks(sign * profile)
    if len(offsets) < MIN_TICK_COUNT or len(offsets) < 0.8 * np.ptp(indices):
        return None
    period = np.polyfit(indices, offsets, 1)[0]
    # A cubic allows for both perspective and lens distortion in the spacing.
    if np.std(offsets - np.polyval(np.polyfit(indices, offsets, 3), indices)) > 0.12 * period:
        return None
    columns = offsets.round().astype(int)
    window = np.arange(-SAMPLES_PER_PERIOD // 2, SAMPLES_PER_PERIOD // 2 + 1)
    peaks = profile[(columns[:, None] + window).clip(0, len(profile) - 1)]
    if np.vdot(peaks[1:], peaks[:-1]) < 0.8 * np.vdot(peaks[2:], peaks[:-2]):
        return None  # Every second peak is a ripple between two ticks.
    contrast = ndimage.maximum_filter1d(sign * strip, 3)
    gap_contrast = sign * strip[:, (columns[:-1] + round(period / 2))]
    if np.quantile(gap_contrast, 0.2, axis=1).max() > 0.2 * np.median(contrast[centre, columns]):
        return None  # These are only the longer ticks of a finer row.
    is_tick = contrast[:, columns] > 0.35 * ndimage.median_filter(contrast[centre, columns], 5)
    lengths = sum(np.cumprod(half, 0).sum(0) for half in (is_tick[centre:], is_tick[centre::-1]))
    # Subtract a local baseline, because glare and the image border shorten runs of ticks.
    excess_lengths = (lengths - ndimage.percentile_filter(lengths, 35, 9)).clip(0)
    division = _classify_division(indices, excess_lengths)
    pixel_period = period * abs(step) / SAMPLES_PER_PERIOD
    return division and TickRow(positions[centre, columns], pixel_period, division)


def _refine_line(
    grey: np.ndarray, point: complex, step: complex, half_length: int, max_slope: float
) -> tuple[complex, complex]:
    """Return (point, step) of the nearby line along which the periodic signal is strongest."""
    strip, _ = _sample_strip(grey, point, step, half_length)
    along = np.arange(-half_length * SAMPLES_PER_PERIOD, half_length * SAMPLES_PER_PERIOD + 1)
    strip = strip * np.exp(-2j * np.pi * along / SAMPLES_PER_PERIOD)
    phasors = ndimage.uniform_filter(strip, (3, 4 * SAMPLES_PER_PERIOD))[:, ::SAMPLES_PER_PERIOD]
    periods, row_count = along[::SAMPLES_PER_PERIOD] / SAMPLES_PER_PERIOD, len(phasors)
    slopes, shifts = np.linspace(-max_slope, max_slope, 25), np.arange(row_count)
    rows = shifts[:, None, None] + slopes[:, None] * periods * SAMPLES_PER_PERIOD / 2
    rows = np.rint(rows).astype(int)
    lines = phasors[rows.clip(0, row_count - 1), np.arange(len(periods))] * (
        rows == rows % row_count
    )
    # Along a true row the phase advances uniformly, in proportion to the error in the period.
    correlations = (lines[..., 2:] * lines[..., :-2].conj()).sum(-1)
    shift, slope_index = np.unravel_index(np.abs(correlations).argmax(), correlations.shape)
    period_ratio = 1 / (1 + np.angle(correlations[shift, slope_index]) / (4 * np.pi))
    point = point + 2j * step * (shift - row_count // 2) / SAMPLES_PER_PERIOD
    return point, step * (1 + 1j * slopes[slope_index]) * period_ratio


def _track_peaks(profile: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Follow evenly spaced peaks outwards from the centre, across gaps of up to two ticks.

    Return their tick indices, which are 0 at the centre, and sub-sample offsets in `profile`.
    """
    is_central = np.abs(np.arange(len(profile)) - len(profile) // 2) < 8 * SAMPLES_PER_PERIOD
    min_height = 0.3 * np.quantile(profile[is_central], 0.9)
    peaks = scipy.signal.find_peaks(profile, min_height, distance=SAMPLES_PER_PERIOD // 2)[0]
    if len(peaks) < MIN_TICK_COUNT:
        return peaks[:0], peaks[:0]
    left, centre, right = profile[peaks - 1], profile[peaks], profile[peaks + 1]
    offsets = peaks + (left - right) / (2 * (left - 2 * centre + right) - 1e-12)
    ticks = {0: offsets[np.abs(offsets - len(profile) // 2).argmin()]}
    for direction in (1, -1):
        last_index = index = 0
        while abs((index := index + direction) - last_index) <= 3:
            ends = min(ticks), max(ticks)
            span = ticks[ends[1]] - ticks[ends[0]]
            period = span / np.ptp(ends) if len(ticks) > 5 else SAMPLES_PER_PERIOD
            errors = np.abs(offsets - ticks[last_index] - (index - last_index) * period)
            if errors.min() < 0.22 * period:
                ticks[last_index := index] = offsets[errors.argmin()]
    return np.array(sorted(ticks)), np.array([ticks[index] for index in sorted(ticks)])


def _classify_division(indices: np.ndarray, lengths: np.ndarray) -> TickDivision | None:
    """Return whether tick `lengths` repeat every 10 or every 8 `indices`, or None if unclear."""

    def compute_adjusted_r2(cycle_length: int) -> float:
        phases = np.unique(indices % cycle_length, return_inverse=True)[1]
        means = np.bincount(phases, lengths) / np.bincount(phases)
        residual_variance = np.square(lengths - means[phases]).sum() / (len(lengths) - len(means))
        return float(1 - residual_variance / (lengths.var(ddof=1) + 0.1))

    tenths_r2, halves_r2 = compute_adjusted_r2(10), compute_adjusted_r2(8)
    if lengths.std() < 0.5 or max(tenths_r2, halves_r2) < 0.4 or abs(tenths_r2 - halves_r2) < 0.1:
        return None
    return "tenths" if tenths_r2 > halves_r2 else "halves"
