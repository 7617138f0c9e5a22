"""Concept fitting against closed forms and synthetic labels; concept search against brute force."""

import numpy as np
import pytest
from scipy.special import expit

from catalog.labels.label_matrix import LabelMatrix
from index import concepts, gallery
from index.concepts import Concept, fit_concept
from index.options import ResolvedQuery
from index.templates import l2_normalise

DIMENSION = 24


def make_labelled_features(prevalence, count=3000):
    """Return features in which a label shifts axis 0, and the label of each row."""
    rng = np.random.default_rng(0)
    has_label, features = rng.random(count) < prevalence, rng.standard_normal((count, DIMENSION))
    features[:, 0] += 8 * has_label
    return features.astype(np.float32) + 3, has_label


@pytest.mark.parametrize("prevalence", [0.02, 0.5])
def test_decision_threshold_suits_rare_and_common_labels(prevalence):
    features, has_label = make_labelled_features(prevalence)
    predicted = (
        fit_concept(features[has_label][:30], features).compute_probabilities(features) > 0.5
    )
    assert 2 * (predicted & has_label).sum() / (predicted.sum() + has_label.sum()) > 0.75


def test_critic_maximises_fisher_ratio(monkeypatch):
    for constant_name in ("RIDGE", "MIN_RIDGE"):
        monkeypatch.setattr(concepts, constant_name, 1e-9)
    features, has_label = make_labelled_features(0.1)
    features = features @ np.random.default_rng(1).standard_normal((DIMENSION, DIMENSION))
    # Least squares on a label's indicator has the direction of Fisher's discriminant.
    expected = np.linalg.lstsq(features - features.mean(0), has_label)[0]
    weights = fit_concept(features[has_label], features).weights
    assert l2_normalise(weights) @ l2_normalise(expected) > 0.9999


def test_text_prior_is_used_only_if_examples_agree():
    features, has_label = make_labelled_features(0.02)
    examples, axes = features[has_label][:3], np.eye(DIMENSION, dtype=np.float32)
    baseline = l2_normalise(fit_concept(examples, features).weights)
    with_correct_prior, with_wrong_prior = (
        l2_normalise(fit_concept(examples, features, Concept(axes[0], text_direction, 0)).weights)
        for text_direction in (axes[0], -axes[0])
    )
    assert with_correct_prior[0] > baseline[0] + 0.05
    np.testing.assert_allclose(with_wrong_prior, baseline, atol=1e-5)


@pytest.mark.parametrize("has_image", [False, True])
def test_approximate_search_matches_brute_force(has_image, monkeypatch):
    monkeypatch.setattr(gallery, "MAX_EXACT_SEARCH_VALUES", 0)
    rng, count = np.random.default_rng(0), 20_000
    items = l2_normalise(rng.standard_normal((count, DIMENSION), np.float32) + 1)
    index = gallery.Gallery({"features": items}, LabelMatrix.create_empty(count)).build_index(
        "features", 0.95
    )
    indexed_gallery = gallery.Gallery(
        {"features": items}, LabelMatrix.create_empty(count), load_index=lambda _: index
    )
    centre, allowed, recalls = items.mean(0), np.arange(count) % 3 > 0, []
    for query_vector in items[:30:3]:
        old, new = 10 * l2_normalise(rng.standard_normal((2, DIMENSION), np.float32))
        requested_concepts = {
            "old": (Concept(centre, old, -4), False),
            "new": (Concept(centre, new, -4), True),
        }
        scores = expit((items - centre) @ new - 4) * expit(4 - (items - centre) @ old)
        if has_image:
            scores = l2_normalise(items - centre) @ l2_normalise(query_vector - centre) + 2 * scores
        request = ResolvedQuery("features", {}, concepts=requested_concepts, has_image=has_image)
        rows = indexed_gallery.search({"features": query_vector[None]}, 10, allowed, request).rows
        recalls.append(np.isin(np.argsort(-np.where(allowed, scores, -9))[:10], rows).mean())
    assert np.mean(recalls) >= 0.95
