"""Embed vectors in two dimensions with t-SNE."""

import logging

import numpy as np
from openTSNE import TSNE
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestNeighbors

from catalog.runtime.resources import get_thread_count

PERPLEXITY, PCA_COMPONENT_COUNT = 30, 50
MIN_VECTORS = 4
FAST_TSNE_OPTIONS = {"early_exaggeration_iter": 100, "n_iter": 200, "theta": 0.8, "n_jobs": 1}
"""For interactive requests: fewer iterations, and one thread because the server is shared."""
LANDMARK_COUNT, NEIGHBOUR_COUNT, BATCH_SIZE = 2000, 8, 4096
CLUSTER_RADIUS = 3.0
"""The maximum distance between two landmarks of one cluster, in units of t-SNE's kernel."""


def compute_tsne(vectors: np.ndarray, seed: int, fast: bool = False) -> np.ndarray:
    """Return the (n, 2) t-SNE embedding of (n, d) vectors, initialised by PCA."""
    vector_count = len(vectors)
    if vector_count < MIN_VECTORS:
        return np.eye(vector_count, 2)
    if vectors.std(0).max() < 1e-6:
        return np.zeros((vector_count, 2))
    logging.getLogger("openTSNE").setLevel(logging.ERROR)
    default_options = {"early_exaggeration_iter": 125, "n_iter": 375, "n_jobs": get_thread_count()}
    tsne = TSNE(
        perplexity=min(PERPLEXITY, (vector_count - 1) / 3),
        neighbors="exact",
        random_state=seed,
        **(FAST_TSNE_OPTIONS if fast else default_options),
    )
    return np.array(tsne.fit(vectors))


def fit_pca(vectors: np.ndarray) -> PCA:
    """Fit up to PCA_COMPONENT_COUNT principal components to (n, d) vectors."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return PCA(min(PCA_COMPONENT_COUNT, *vectors.shape), random_state=0).fit(vectors)


def compute_landmark_tsne(
    vectors: np.ndarray, rows: np.ndarray, landmark_count: int = LANDMARK_COUNT
) -> np.ndarray:
    """Return a (rows, 2) embedding of `vectors[rows]`, in time linear in the number of rows.

    t-SNE embeds `landmark_count` of them, and the others are interpolated from their nearest
    landmarks. The sample is seeded and t-SNE uses one thread, so every process gets the same
    result.
    """
    order = np.random.default_rng(0).permutation(len(rows))
    landmarks, remaining = np.sort(order[:landmark_count]), np.sort(order[landmark_count:])
    sample = vectors[rows[landmarks]]
    project = fit_pca(sample).transform if sample.shape[1] > PCA_COMPONENT_COUNT else np.asarray
    sample, positions = project(sample), np.zeros((len(rows), 2))
    positions[landmarks] = anchors = compute_tsne(sample.astype(float), seed=0, fast=True)
    knn = NearestNeighbors(n_neighbors=NEIGHBOUR_COUNT, algorithm="brute").fit(sample)
    for start in range(0, len(remaining), BATCH_SIZE):
        batch = remaining[start : start + BATCH_SIZE]
        distances, neighbours = knn.kneighbors(project(vectors[rows[batch]]))
        positions[batch] = _interpolate_positions(anchors[neighbours], distances)
    return positions


def _interpolate_positions(anchors: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Return (n, 2) positions from the (n, k, 2) nearest landmarks and their (n, k) distances.

    An unweighted mean could fall between two clusters, so a landmark's weight decreases with its
    distance from the nearest landmark in the embedding.
    """
    separations = np.square(anchors - anchors[:, :1]).sum(-1) / CLUSTER_RADIUS**2
    weights = 1 / ((np.square(distances, dtype=float) + 1e-12) * (1 + separations))
    return (weights[..., None] * anchors).sum(1) / weights.sum(1, keepdims=True)
