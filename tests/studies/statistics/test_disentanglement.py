"""Tests of disentanglement metrics on codes constructed from known factors."""

import numpy as np
import pytest
from scipy.linalg import hadamard

from studies.statistics.disentanglement import (
    compute_class_disentanglement,
    compute_concentration,
    compute_dci,
    compute_r2_by_level,
)


def test_concentration_matches_hand_computed_value():
    # Row 0 has weight 2 and normalised entropy 0; row 1 has weight 4 and normalised entropy 0.5.
    assert compute_concentration(
        np.array([[2.0, 0, 0, 0], [2, 2, 0, 0], [0, 0, 0, 0]])
    ) == pytest.approx((2 * 1 + 4 * 0.5) / 6)


def test_dci_distinguishes_aligned_from_rotated_codes():
    factors = np.random.default_rng(0).random((400, 4))
    aligned = compute_dci(np.exp(factors[:, ::-1]), factors)
    rotated = compute_dci(factors @ hadamard(4), factors)
    assert min(aligned.values()) > 0.95
    assert rotated["disentanglement"] < 0.5 < rotated["informativeness"]


def test_r2_is_high_only_for_level_containing_factor():
    codes = np.random.default_rng(0).random((300, 4, 3))
    r2 = compute_r2_by_level(codes, codes[:, [2, 0], 1])
    assert ((r2 > 0.9) == [[0, 0, 1, 0], [1, 0, 0, 0]]).all()


def test_class_disentanglement_exceeds_shuffled_only_for_informative_codes():
    rng = np.random.default_rng(0)
    classes, noise = rng.integers(10, size=600), rng.standard_normal((600, 10))
    informative, baseline = (
        compute_class_disentanglement(np.eye(10)[classes] + noise / 20, classes),
        compute_class_disentanglement(noise, classes),
    )
    assert informative["disentanglement"] > informative["shuffled_disentanglement"] + 0.3
    assert baseline["disentanglement"] == pytest.approx(
        baseline["shuffled_disentanglement"], abs=0.15
    )
