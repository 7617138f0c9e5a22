"""Fit and apply a colour correction in linear sRGB, from patches with known reference colours."""

import numpy as np
import skimage

from catalog.images.colours import SRGB_TO_LINEAR_TABLE, linear_to_srgb
from catalog.images.pixels import float_to_uint8

_RGB_TO_XYZ = np.array(
    [[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]]
)
"""For linear sRGB (IEC 61966-2-1)."""
TERM_COUNT = 7
"""Root-polynomial terms: R, G, B, √RG, √GB, √BR and 1 (Finlayson et al. 2015)."""
MIN_PATCHES_FOR_FLARE, MIN_PATCHES_FOR_CHANNEL_MIXING = 3, 10
RIDGE_STRENGTH = 4.0
"""The penalty in ΔE for a coefficient that deviates by 1 from the gain-only solution."""
COLOUR_CAST_PRIOR = 0.2
"""The fraction by which one channel's gain is expected to differ from the others'."""
CHUNK_PIXEL_COUNT = 2**18


def fit_correction(measured_colours: np.ndarray, reference_colours: np.ndarray) -> np.ndarray:
    """Return the (TERM_COUNT, 3) matrix that maps (m, 3) linear measured colours to the reference.

    The model grows with m: per-channel gains, then gains and flare offsets, then all terms.
    """
    gains = np.zeros((TERM_COUNT, 3))
    gains[:3] = np.diag(reference_colours.sum(0) / np.maximum(measured_colours.sum(0), 1e-4))
    if len(measured_colours) < MIN_PATCHES_FOR_FLARE:
        return gains
    if len(measured_colours) < MIN_PATCHES_FOR_CHANNEL_MIXING:
        return _fit_gain_and_flare(measured_colours, reference_colours)
    terms, metric = _expand_terms(measured_colours), _compute_cie94_jacobians(reference_colours)
    design = np.einsum("mec,mt->metc", metric, terms).reshape(-1, gains.size)
    errors = np.einsum("mec,mc->me", metric, reference_colours - terms @ gains).ravel()
    normal_matrix = design.T @ design + RIDGE_STRENGTH**2 * np.eye(gains.size)
    return gains + np.linalg.solve(normal_matrix, design.T @ errors).reshape(gains.shape)


def _fit_gain_and_flare(measured: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Fit a line per channel. The slope of a low-variance channel shrinks to the common slope."""
    x, y = measured - measured.mean(0), reference - reference.mean(0)
    sum_xx, sum_xy = np.square(x).sum(0) + 1e-9, (x * y).sum(0)
    common_slope = np.linalg.norm(reference) / max(float(np.linalg.norm(measured)), 1e-4)
    noise_variance = np.square(y - x * sum_xy / sum_xx).sum() / (3 * (len(measured) - 2))
    prior_weight = noise_variance / (COLOUR_CAST_PRIOR * common_slope) ** 2 + 1e-6
    slopes = (sum_xy + prior_weight * common_slope) / (sum_xx + prior_weight)
    correction = np.zeros((TERM_COUNT, 3))
    correction[:3] = np.diag(slopes)
    # Dark patches get more weight: flare dominates there, and errors are most visible.
    correction[-1] = np.average(reference - slopes * measured, 0, 1 / (reference + 0.02) ** 2)
    return correction


def compute_leave_one_out_error(
    measured_colours: np.ndarray, reference_colours: np.ndarray
) -> float | None:
    """Return the median ΔE00 of a patch corrected by a fit to the others, or None for one patch."""
    if len(measured_colours) < 2:
        return None
    predictions = [
        _expand_terms(measured_colours[[i]])
        @ fit_correction(np.delete(measured_colours, i, 0), np.delete(reference_colours, i, 0))
        for i in range(len(measured_colours))
    ]
    return float(np.median(compute_delta_e(np.concatenate(predictions), reference_colours)))


def compute_delta_e(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (m,) ΔE00 between two (m, 3) arrays of linear sRGB colours."""
    return skimage.color.deltaE_ciede2000(_linear_to_lab(first), _linear_to_lab(second))


def apply_correction(rgb: np.ndarray, correction: np.ndarray) -> np.ndarray:
    """Apply a matrix from `fit_correction` to (..., 3) uint8 sRGB, keeping shape and dtype."""
    pixels, matrix = rgb.reshape(-1, 3), correction.astype(np.float32)
    chunks = [
        float_to_uint8(linear_to_srgb(_expand_terms(SRGB_TO_LINEAR_TABLE[chunk]) @ matrix))
        for chunk in np.array_split(pixels, len(pixels) // CHUNK_PIXEL_COUNT + 1)
    ]
    return np.concatenate(chunks).reshape(rgb.shape)


def _expand_terms(rgb: np.ndarray) -> np.ndarray:
    """Return the (m, TERM_COUNT) root-polynomial terms of (m, 3) linear colours."""
    return np.hstack([rgb, np.sqrt(rgb * rgb[:, [1, 2, 0]]), np.ones_like(rgb[:, :1])])


def _linear_to_lab(rgb: np.ndarray) -> np.ndarray:
    return skimage.color.xyz2lab(rgb @ _RGB_TO_XYZ.T)


def _compute_cie94_jacobians(colours: np.ndarray) -> np.ndarray:
    """Return (m, 3, 3) derivatives of CIE94 lightness, chroma and hue by linear R, G and B."""
    epsilon = 1e-4
    samples = _linear_to_lab(colours[:, None] + epsilon * np.vstack([np.zeros(3), np.eye(3)]))
    lab, lab_slopes = samples[:, 0], (samples[:, 1:] - samples[:, :1]) / epsilon
    ab = lab[:, 1:2] + 1j * lab[:, 2:]
    # Rotate the a*b* slopes so that the real axis is chroma and the imaginary axis is hue.
    slopes = (lab_slopes[..., 1] + 1j * lab_slopes[..., 2]) * np.exp(-1j * np.angle(ab))
    chroma_slopes = slopes.real / (1 + 0.045 * np.abs(ab))
    hue_slopes = slopes.imag / (1 + 0.015 * np.abs(ab))
    return np.stack((lab_slopes[..., 0], chroma_slopes, hue_slopes), 1)
