"""Tests of landmark t-SNE, which embeds a sample and interpolates the other vectors."""

import numpy as np
import pytest
from scipy.spatial import KDTree

from studies.statistics.embedding import compute_landmark_tsne


@pytest.mark.parametrize("width", [10, 80])
def test_non_landmark_vectors_are_embedded_in_their_cluster(width):
    rng = np.random.default_rng(0)
    clusters = rng.integers(5, size=6000)
    vectors = 6 * np.eye(5, width)[clusters] + rng.normal(size=(6000, width)) / 2
    rows = np.arange(1, 6000, 2)
    positions = compute_landmark_tsne(vectors.astype(np.float32), rows, landmark_count=150)
    distances, nearest = KDTree(positions).query(positions, [2])
    assert (clusters[rows][nearest[:, 0]] == clusters[rows]).mean() > 0.99
    assert distances.min() > 0
    np.testing.assert_array_equal(
        positions, compute_landmark_tsne(vectors.astype(np.float32), rows, 150)
    )


@pytest.mark.parametrize("width", [10, 80])
@pytest.mark.parametrize(("count", "spread"), [(1, 1), (2, 1), (3, 1), (4, 1), (9, 1), (40, 0)])
def test_few_or_identical_vectors_get_finite_positions(count, spread, width):
    vectors = spread * np.random.default_rng(0).normal(size=(count, width))
    positions = compute_landmark_tsne(vectors, np.arange(count), landmark_count=20)
    assert positions.shape == (count, 2)
    assert np.isfinite(positions).all()
    assert len(np.unique(positions, axis=0)) == (count if spread else 1)
