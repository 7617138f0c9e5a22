"""Score how well reconstructions preserve fine markings."""

import numpy as np
from scipy import ndimage

REFERENCE_WIDTH = 256
"""The image width at which the sigmas and EDGE_MARGIN are in pixels."""
FINE_SIGMA, COARSE_SIGMA, EDGE_MARGIN = 0.6, 5.0, 5.0
LOG_OFFSET = 0.03


def extract_detail_band(images: np.ndarray) -> np.ndarray:
    """Return the (n, h, w) band-passed log brightness of (n, h, w, 3) images in 0..1."""
    brightness = np.log(images.astype(np.float32) + LOG_OFFSET).mean(-1)
    fine, coarse = (
        ndimage.gaussian_filter(brightness, sigma * images.shape[2] / REFERENCE_WIDTH, axes=(1, 2))
        for sigma in (FINE_SIGMA, COARSE_SIGMA)
    )
    return fine - coarse


def compute_interior_mask(alphas: np.ndarray) -> np.ndarray:
    """Return (n, h, w) body masks eroded by EDGE_MARGIN, from (n, h, w) `alphas` in 0..1."""
    depths = [ndimage.distance_transform_edt(np.pad(alpha > 0.5, 1)) for alpha in alphas]
    return np.stack(depths)[:, 1:-1, 1:-1] > EDGE_MARGIN * alphas.shape[2] / REFERENCE_WIDTH


def compute_detail_score(
    originals: np.ndarray, reconstructions: np.ndarray, alphas: np.ndarray
) -> float:
    """Return 1 − Σ error² / Σ band² for the detail band in the body's interior.

    The images are (n, h, w, 3) and `alphas` is (n, h, w), all in 0..1.
    """
    interior = compute_interior_mask(alphas)
    expected = extract_detail_band(originals)[interior]
    actual = extract_detail_band(reconstructions)[interior]
    return float(1 - np.square(actual - expected).sum() / (np.square(expected).sum() + 1e-9))
