"""Find validation and test images that duplicate an image in another split."""

import numpy as np
import scipy

from catalog.images.pixels import composite_on_white, float_to_uint8, uint8_to_float
from catalog.labels.items import TEST, TRAIN, VALIDATION

SIGNATURE_SIDE = 16
# Limits on the RMS difference between signatures, in grey levels and relative to their contrast.
# Both must hold: the second separates small specimens on a large background, which differ little.
_MAX_DISTANCE = 8.0
_MAX_RELATIVE_DISTANCE = 0.1
_CANDIDATE_COUNT = 4
_COMPONENT_COUNT = 16


def compute_image_signature(pixels: np.ndarray) -> np.ndarray:
    """Downsample (h, w, 4) uint8 to (16, 16, 3) uint8, which is robust to resizing and resaving."""
    planes = composite_on_white(uint8_to_float(pixels)).transpose(2, 0, 1)
    signature = _make_box_filter(planes.shape[1]) @ planes @ _make_box_filter(planes.shape[2]).T
    return float_to_uint8(signature.transpose(1, 2, 0))


def _make_box_filter(length: int) -> np.ndarray:
    """Return (SIGNATURE_SIDE, length) weights that average `length` pixels into equal bins."""
    edges = np.linspace(0, length, SIGNATURE_SIDE + 1, dtype=np.float32)[:, None]
    coverage = np.clip(edges - np.arange(length, dtype=np.float32), 0, 1)
    return np.diff(coverage, axis=0) * (SIGNATURE_SIDE / length)


def find_cross_split_duplicates(signatures: np.ndarray, split: np.ndarray) -> list[tuple[int, int]]:
    """Return sorted (held-out row, row of its closest duplicate) pairs.

    Validation rows are compared with training rows, and test rows with both. A k-d tree over the
    leading principal components proposes candidates. Projection can only shorten distances, so
    the search can stop at the threshold, which keeps the time near n log n.
    """
    if len(set(split.tolist())) < 2:
        return []
    vectors = signatures.reshape(len(split), -1)
    sample = vectors[:: max(1, len(vectors) // 256)].astype(np.float32)
    axes = np.linalg.svd(sample - sample.mean(0), full_matrices=False)[2][:_COMPONENT_COUNT].T
    points = np.vstack([vectors[i : i + 4096] @ axes for i in range(0, len(vectors), 4096)])
    radius = 1.5 * _MAX_DISTANCE * vectors.shape[1] ** 0.5
    pairs = []
    for query_split, reference_splits in [(VALIDATION, [TRAIN]), (TEST, [TRAIN, VALIDATION])]:
        queries = np.flatnonzero(split == query_split)
        references = np.flatnonzero(np.isin(split, reference_splits))
        if not len(queries) or not len(references):
            continue
        _, neighbours = scipy.spatial.KDTree(points[references]).query(
            points[queries], _CANDIDATE_COUNT, eps=1, distance_upper_bound=radius
        )
        for row, candidates in zip(queries, neighbours, strict=True):
            if len(rows := references[candidates[candidates < len(references)]]):
                signature = signatures[row].astype(np.float32)
                distances = np.sqrt(np.square(signatures[rows] - signature).mean((1, 2, 3)))
                contrast = np.sqrt(signature.var((0, 1)).mean())
                if distances.min() <= min(_MAX_DISTANCE, _MAX_RELATIVE_DISTANCE * contrast):
                    pairs.append((int(row), int(rows[distances.argmin()])))
    return sorted(pairs)
