"""Find every item's nearest neighbours with an inverted-file index, avoiding all-pairs search."""

from typing import TYPE_CHECKING

import numpy as np

from index.ann import CHUNK_ROWS, TRAINING_SAMPLES_PER_LIST, choose_list_count
from index.faiss_process import get_faiss_backend
from index.templates import l2_normalise

if TYPE_CHECKING:
    from index.faiss_backend import IvfFlatIndex

PROBE_COUNT, MAX_SAME_GROUP_HITS = 16, 256
MAX_COMPONENTS, PCA_SAMPLE_SIZE = 384, 8192


def build_ivf_index(vectors: np.ndarray, probe_count: int) -> "IvfFlatIndex":
    """Index (n, d) `vectors` by inner product. A search probes `probe_count` of about √n lists."""
    return get_faiss_backend().IvfFlatIndex(
        vectors, choose_list_count(len(vectors)), TRAINING_SAMPLES_PER_LIST, probe_count
    )


def find_cross_group_neighbours(
    vectors: np.ndarray, groups: np.ndarray, k: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return (n, k) cosines and rows of each unit vector's nearest neighbours in other `groups`.

    Missing neighbours have cosine NaN and row -1.
    """
    index = build_ivf_index(vectors, PROBE_COUNT)
    cosines, rows = np.full((len(vectors), k), np.nan, np.float32), np.full((len(vectors), k), -1)
    sizes = np.bincount(groups)[groups]
    for start in range(0, len(vectors), CHUNK_ROWS):
        block = slice(start, start + CHUNK_ROWS)
        hit_cosines, hits = index.search(
            vectors[block], k + min(int(sizes[block].max()), MAX_SAME_GROUP_HITS)
        )
        is_excluded = (hits < 0) | (groups[hits] == groups[block, None])
        order = np.argsort(is_excluded, axis=1, kind="stable")[:, :k]
        cosines[block] = np.take_along_axis(np.where(is_excluded, np.nan, hit_cosines), order, 1)
        rows[block] = np.take_along_axis(np.where(is_excluded, -1, hits), order, 1)
    return cosines, rows


def reduce_dimensions(vectors: np.ndarray) -> np.ndarray:
    """Return (n, at most MAX_COMPONENTS) unit vectors of partially whitened principal components.

    Without whitening, a few high-variance directions, such as the background, would dominate.
    """
    count = len(vectors)
    sample = np.asarray(
        vectors[np.sort(np.random.default_rng(0).permutation(count)[:PCA_SAMPLE_SIZE])]
    )
    mean = sample.mean(0)
    variances, axes = np.linalg.eigh((sample - mean).T @ (sample - mean))
    variances, axes = variances[-MAX_COMPONENTS:].clip(0), axes[:, -MAX_COMPONENTS:]
    axes = axes / (variances + variances.mean() + 1e-9) ** 0.25
    blocks = (vectors[start : start + CHUNK_ROWS] for start in range(0, count, CHUNK_ROWS))
    return np.vstack([l2_normalise((block - mean) @ axes) for block in blocks], dtype=np.float32)
