"""Score images by their distance from their nearest neighbours."""

import numpy as np

from index.audit.neighbours import find_cross_group_neighbours

MAX_NEIGHBOURS, MIN_IMAGE_COUNT = 20, 20
NORMAL_MEDIAN_DEVIATION = 0.67449


def compute_outlier_scores(
    vectors: np.ndarray, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return (n,) robust z-scores of the distance to other `groups`, and (n,) nearest rows or -1.

    The distance is a mean over many neighbours, so that a small cluster of outliers is still
    detected.
    """
    cosines, rows = find_cross_group_neighbours(
        vectors, groups, min(MAX_NEIGHBOURS, len(vectors) // 5)
    )
    distances = np.ma.masked_invalid(np.sqrt((1 - cosines).clip(0))).mean(1)
    median = np.ma.median(distances)
    deviation = np.ma.median(np.abs(distances - median)) / NORMAL_MEDIAN_DEVIATION
    return np.ma.filled((distances - median) / (deviation + 1e-6), 0), rows[:, 0]
