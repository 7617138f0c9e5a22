"""Warp invertibility, resampling, shape modes, atlas regions and spline matrices."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from catalog.registration.planes import blur_and_resize, make_pixel_grid
from catalog.registration.region import AtlasRegion
from catalog.registration.resampling import resample_lanczos
from catalog.registration.shape_model import compute_shape_scores, fit_shape_modes
from catalog.registration.solver import splines
from catalog.registration.warp import (
    Warp,
    fit_similarity_matrix,
    make_similarity_matrix,
    remove_folds,
)

EXTENT = (1.25, 0.8)


@given(st.integers(0, 1000), st.floats(0.01, 2))
def test_unfolded_warp_has_positive_jacobian_and_inverse(seed, strength):
    rng = np.random.default_rng(seed)
    displacement = remove_folds(blur_and_resize(rng.normal(0, strength, (2, 12, 18)), 1.5), EXTENT)
    warp = Warp(make_similarity_matrix(30 + 70j, 200 + 10j), displacement, EXTENT)
    x, y = warp(make_pixel_grid((60, 90), EXTENT).astype(float))
    (xv, xu), (yv, yu) = np.gradient(x), np.gradient(y)
    assert (xu * yv - xv * yu > 0).all()
    points = rng.random((2, 50)) * np.array(EXTENT)[:, None]
    np.testing.assert_allclose(warp.apply_inverse(warp(points)), points, atol=1e-4)


def test_similarity_matrix_is_recovered_from_warp():
    for mirrored in (False, True):
        matrix = make_similarity_matrix(-20 + 50j, 7 + 90j, mirrored)
        warp = Warp(matrix, np.zeros((2, 8, 10), np.float32), EXTENT)
        np.testing.assert_allclose(fit_similarity_matrix(warp, np.ones((8, 10))), matrix, atol=1e-4)


def test_identity_resampling_preserves_pixels():
    image = np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8)
    opaque = np.full((20, 30), 255, np.uint8)
    resampled = resample_lanczos(image, opaque, make_pixel_grid((20, 30), (1, 1)), np.ones(3))
    np.testing.assert_allclose(resampled, np.dstack([image, opaque]), atol=1)


def test_shape_score_distances_are_proportional_to_shape_distances():
    rng, weights = np.random.default_rng(0), np.full((4, 5), 1 / 20)
    residuals = np.tensordot(rng.normal(0, [3, 1, 0.2], (40, 3)), rng.normal(size=(3, 2, 4, 5)), 1)
    modes = fit_shape_modes(residuals, weights, 5)
    scores = np.stack([compute_shape_scores(residual, modes, weights) for residual in residuals])
    distances = np.linalg.norm((residuals[1:] - residuals[0]).reshape(39, -1), axis=1)
    ratios = np.linalg.norm(scores[1:] - scores[0], axis=1) / distances
    np.testing.assert_allclose(ratios, ratios[0], 1e-3)
    np.testing.assert_allclose([scores[:, 0].std(), *scores[:, 3:].std(0)], [1, 0, 0], atol=1e-4)


def test_region_has_bounding_box_and_masks_outside_pixels():
    mask = np.zeros((10, 20), bool)
    mask[5:, 10:15] = mask[8:, 15:] = True
    region = AtlasRegion(mask)
    alpha = region.mask_image(np.full((5, 10, 4), 255, np.uint8))[..., 3]
    assert region.box == (0.5, 0.5, 1, 1)
    np.testing.assert_array_equal(alpha == 255, mask[5:, 10:])


@pytest.mark.parametrize("cell_counts", [(2, 2), (3, 9), (8, 4)])
def test_banded_gram_matrix_matches_dense(cell_counts):
    weights = np.random.default_rng(0).random((20, 30))
    row_basis, column_basis = map(
        splines.compute_pixel_basis, weights.shape, cell_counts, strict=False
    )
    products = np.kron(row_basis, column_basis)
    dense_gram = products.T @ (weights.reshape(-1, 1) * products)
    banded_gram = splines.compute_gram_matrix(weights, cell_counts)
    np.testing.assert_allclose(
        banded_gram, splines.to_banded_matrix(dense_gram, cell_counts[1] + 3), atol=1e-5
    )
    assert not np.tril(dense_gram, -len(banded_gram)).any()
