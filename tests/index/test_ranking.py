"""Ranking, compared with brute force."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from catalog.labels.label_matrix import NO, UNKNOWN, YES
from index.ranking import LabelConstraints, rank_items
from index.spaces import VectorSpace
from index.templates import l2_normalise


@given(st.integers(0, 1000), st.integers(1, 80), st.booleans())
def test_unconstrained_search_matches_brute_force(seed, k, cosine):
    rng = np.random.default_rng(seed)
    vectors = rng.standard_normal((61, 7), np.float32)
    vectors = l2_normalise(vectors) if cosine else vectors
    allowed = rng.random(61) < 0.8
    rows, scores, _ = rank_items(VectorSpace(vectors, cosine), vectors[0], k, allowed)
    order = np.linalg.norm(vectors - vectors[0], axis=1).argsort()
    assert rows.tolist() == [row for row in order if allowed[row]][:k]
    assert (np.diff(scores) <= 0).all()


def test_rare_label_far_from_query_is_found():
    vectors = np.arange(5000, dtype=np.float32)[:, None]
    known_labels = np.full((5000, 1), UNKNOWN)
    known_labels[[4000, 4999]] = YES
    predicted = np.full((5000, 1), 1e-5)
    predicted[4500] = 0.99
    constraints = LabelConstraints(np.array([True]), known_labels, predicted)
    space = VectorSpace(vectors, False)
    rows = rank_items(space, vectors[0] - 5, 3, np.ones(5000, bool), constraints)[0]
    assert rows.tolist() == [4000, 4999, 4500]


def test_known_labels_override_and_outrank_predictions():
    vectors = np.arange(5, dtype=np.float32)[:, None]
    known_labels = np.array(
        [[YES, YES], [NO, NO], [UNKNOWN, UNKNOWN], [UNKNOWN, UNKNOWN], [YES, NO]]
    )
    predicted = np.array([[1, 0], [1, 0], [0.1, 0.9], [0.9, 0.1], [0, 1]])
    constraints = LabelConstraints(np.array([True, False]), known_labels, predicted)
    rows = rank_items(VectorSpace(vectors, False), vectors[0], 5, np.ones(5, bool), constraints)[0]
    assert rows.tolist() == [4, 3, 2]
    assert constraints.compute_probabilities(rows).tolist() == [[1, 0], [0.9, 0.1], [0.1, 0.9]]
