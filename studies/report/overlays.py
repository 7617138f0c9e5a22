"""Overlay attribution maps on the image that they explain."""

import numpy as np

from studies.report.figures.image_grid import ColourScale

SATURATION_Z_SCORE = 5
"""The z-score at which a map's colour saturates."""
ATTRIBUTION_SCALES = {
    "acts": ColourScale("acts (standard score)", "Oranges", 0, SATURATION_Z_SCORE),
    "evidence": ColourScale(
        "evidence (standard score)", "RdBu_r", -SATURATION_Z_SCORE, SATURATION_Z_SCORE
    ),
}


def overlay_attribution(image: np.ndarray, kind: str, z_scores: np.ndarray) -> np.ndarray:
    """Return (n, h, w, 3) overlays of (n, h, w) `z_scores` on a pale grey copy of `image`.

    `kind` is "acts" for decoder maps or "evidence" for encoder maps.
    """
    return ATTRIBUTION_SCALES[kind](z_scores) * (0.8 + 0.2 * image.mean(-1, keepdims=True))
