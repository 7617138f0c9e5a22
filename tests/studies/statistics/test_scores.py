"""Tests of evaluation metrics against scikit-learn and closed forms."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.metrics import average_precision_score, f1_score

from catalog.labels.label_matrix import LabelColumn, LabelMatrix
from studies.statistics.scores import (
    PixelPca,
    compute_calibration_error,
    compute_classification_metrics,
    compute_image_mse,
    compute_psnr,
)
from studies.statistics.typicality import TypicalityModel


def test_psnr_of_error_0_1_is_20_decibels():
    assert compute_psnr(
        compute_image_mse(np.zeros((2, 3, 3, 3)), np.full((2, 3, 3, 3), 0.1))
    ) == pytest.approx(20)


def test_pca_reconstructs_low_rank_images_exactly():
    rng = np.random.default_rng(0)
    images = (rng.random((80, 5)) @ rng.random((5, 108)) / 5).reshape(80, 6, 6, 3)
    np.testing.assert_allclose(
        PixelPca(images[:60]).reconstruct_images(images[60:]), images[60:], atol=1e-6
    )


def test_classification_metrics_ignore_unknown_labels():
    rng = np.random.default_rng(0)
    ground_truth, known_mask = rng.random((90, 3)) < 0.4, rng.random(90) < 0.7
    scores = (ground_truth + 2 * rng.random((90, 3))) / 3
    column = LabelColumn(name="tags", labels=("a", "b", "c"), exclusive=False)
    labels = LabelMatrix(
        (column,), sparse.csr_array(ground_truth & known_mask[:, None]), known_mask[:, None]
    )
    result = compute_classification_metrics(scores, labels)
    assert result["mAP"] == pytest.approx(
        average_precision_score(ground_truth[known_mask], scores[known_mask])
    )
    assert result["F1"] == pytest.approx(
        f1_score(ground_truth[known_mask], scores[known_mask] > 0.5, average="micro")
    )


def test_typicality_is_standardised_and_detects_outlier():
    rng = np.random.default_rng(0)
    codes = rng.standard_normal((600, 40)).astype(np.float32)
    typicality = TypicalityModel.fit_to_codes(codes[:500])
    training_scores, held_out_scores = (
        typicality.score_codes(codes[:500]),
        typicality.score_codes(codes[500:]),
    )
    np.testing.assert_allclose(
        [training_scores.mean(0), training_scores.std(0)], [[0, 0], [1, 1]], atol=1e-3
    )
    # A training image must be excluded from its own neighbours, or new images would score high.
    assert abs(held_out_scores[:, 1].mean()) < 0.3
    likelihood, rarity = typicality.score_codes(codes[:1] + 3)[0]
    assert likelihood < -5 < 5 < rarity


def test_calibration_error_equals_overconfidence():
    rng = np.random.default_rng(0)
    probabilities = rng.uniform(0, 0.8, 50_000)
    ground_truth = rng.random(len(probabilities)) < probabilities
    assert compute_calibration_error(probabilities, ground_truth) < 0.01
    assert compute_calibration_error(probabilities + 0.2, ground_truth) == pytest.approx(
        0.2, abs=0.01
    )
