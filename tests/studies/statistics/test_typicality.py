"""Tests of the rarity score and its reconstruction error term."""

import numpy as np
import pytest
from safetensors.numpy import load, save
from scipy.spatial.distance import cdist

from studies.statistics.typicality import TypicalityModel, compute_reconstruction_errors


def test_local_error_outweighs_larger_diffuse_error():
    images = np.full((2, 40, 40, 3), 0.5)
    reconstructions = images.copy()
    reconstructions[0, 10:18, 10:18] = 0
    reconstructions[1] += np.random.default_rng(0).normal(0, 0.15, (40, 40, 3))
    patch_error, noise_error = compute_reconstruction_errors(images, reconstructions)
    assert patch_error == pytest.approx(np.log(3 * 0.5**2))
    assert noise_error < patch_error - 3


def test_reconstruction_error_is_calibrated_on_held_out_images():
    rng = np.random.default_rng(0)
    codes, held_out = rng.normal(size=(1200, 40)), np.arange(1200) >= 900
    errors = rng.normal(size=1200) + 3 * held_out
    typicality = TypicalityModel.fit_to_codes(codes[:1000], errors[:1000], held_out[:1000])
    typicality = TypicalityModel(
        **load(
            save({name: np.ascontiguousarray(array) for name, array in vars(typicality).items()})
        )
    )
    rarity = typicality.score_codes(codes, errors)[:, 1]
    np.testing.assert_allclose([rarity[:1000].mean(), rarity[:1000].std()], [0, 1], atol=1e-4)
    assert np.mean(rarity[1000:] > np.quantile(rarity[:1000], 0.95)) < 0.1
    assert typicality.score_codes(codes[:1], np.array([10.0]))[0, 1] > 4


def test_small_offset_from_data_subspace_is_rare():
    rng = np.random.default_rng(0)
    codes = rng.normal(size=(600, 9)) @ np.eye(9, 40)
    assert (
        TypicalityModel.fit_to_codes(codes).score_codes(codes[:20] + np.eye(40)[-1])[:, 1].min() > 3
    )


def test_model_without_errors_or_ridge_uses_euclidean_distances():
    codes = np.random.default_rng(0).normal(size=(60, 40))
    legacy_model = TypicalityModel(codes[:50], np.eye(40), np.array([[0.0, 0.0], [1.0, 1.0]]))
    distances = np.sort(cdist(codes, codes[:50]))
    expected = np.append(distances[:50, 1:6].mean(1), distances[50:, :5].mean(1))
    np.testing.assert_allclose(
        legacy_model.score_codes(codes, np.full(60, 9.0))[:, 1], expected, rtol=1e-5
    )
