"""Tests of the losses and augmentations against independently computed values."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from scipy.special import softmax
from scipy.stats import entropy
from sklearn.metrics.pairwise import rbf_kernel

from trainers.gan.augmentation import apply_cutout, translate_images
from trainers.gan.latents import Latents, compute_information_loss
from trainers.gan.metrics import compute_precision_and_coverage
from trainers.images import convert_to_rgba, is_symmetric
from trainers.ladder.augmentation import RANDOM_VALUES_PER_IMAGE, warp_and_recolour
from trainers.ladder.bands import (
    BAND_CENTRES,
    BAND_PENALTY_WEIGHTS,
    compute_band_costs,
    compute_out_of_band_loss,
)
from trainers.ladder.losses import (
    add_salt_and_pepper,
    compute_mmd,
    compute_neighbour_loss,
    compute_pixel_loss,
)
from trainers.ladder.perceptual import compute_gram_loss
from trainers.ladder.settings import PAPER_BANDWIDTHS

RNG = np.random.default_rng(0)
CODES, PRIOR_SAMPLES = RNG.standard_normal((2, 12, 4, 10)).astype(np.float32)
IMAGES = torch.from_numpy(RNG.random((3, 3, 24, 48), np.float32))


def test_mmd_matches_equation_9_with_19_kernels():
    def compute_mean_kernel(a, b):
        a, b = a.astype(float), b.astype(float)
        return sum(rbf_kernel(a, b, gamma=0.5 / bandwidth).mean() for bandwidth in PAPER_BANDWIDTHS)

    levels = zip(CODES.swapaxes(0, 1) * 2, PRIOR_SAMPLES.swapaxes(0, 1), strict=True)
    expected = [
        compute_mean_kernel(q, q) + compute_mean_kernel(p, p) - 2 * compute_mean_kernel(p, q)
        for q, p in levels
    ]
    actual = compute_mmd(
        torch.tensor(CODES * 2), torch.tensor(PRIOR_SAMPLES), torch.tensor(PAPER_BANDWIDTHS)
    )
    assert len(PAPER_BANDWIDTHS) == 19
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_mmd_gradient_matches_finite_differences():
    codes, prior = (torch.tensor(array[:4]).double() for array in (CODES, PRIOR_SAMPLES))
    bandwidths = torch.tensor(PAPER_BANDWIDTHS).double()
    assert torch.autograd.gradcheck(
        lambda z: compute_mmd(z, prior, bandwidths), codes.requires_grad_()
    )


def test_pixel_loss_ignores_error_removed_by_clipping():
    predictions, targets = torch.tensor([[1.5, -0.2, 1.5, 0.5], [1.0, 0.0, 0.5, 1.0]])
    assert compute_pixel_loss(predictions, targets).item() == pytest.approx((1 + 0.25) / 4)


def make_wave(cycles):
    return torch.cos(torch.arange(64) * cycles * torch.pi / 32).expand(1, 3, 8, 64)


def test_out_of_band_loss_scales_with_squared_octave_distance():
    costs = compute_band_costs(torch.cat([make_wave(8), -make_wave(8)]))
    actual = [
        [compute_out_of_band_loss(make_wave(cycles), level_costs).item() for level_costs in costs]
        for cycles in (4, 16)
    ]
    octaves = np.log2(np.array([[4], [16]]) / 8 / np.array(BAND_CENTRES))
    octaves[1, 0] = octaves[0, 3] = 0
    np.testing.assert_allclose(
        actual, 0.5 * octaves.clip(-2, 2) ** 2 * BAND_PENALTY_WEIGHTS, atol=1e-4
    )


def test_precision_detects_bad_samples_and_coverage_detects_missing_modes():
    generator = torch.Generator().manual_seed(0)
    real, generated = (
        torch.randn(2, 200, 2, generator=generator) + torch.arange(200)[:, None] % 2 * 50
    )
    scores = [
        compute_precision_and_coverage(real, item)
        for item in (generated, generated[::2], generated - 50)
    ]
    actual = [[item["precision"], item["coverage"]] for item in scores]
    np.testing.assert_allclose(actual, [[1, 1], [1, 0.5], [0.5, 0.5]], atol=0.07)


def test_neighbour_loss_matches_kl_divergence_with_duplicate_image():
    def compute_neighbour_probabilities(points, temperature):
        squared = cdist(points, points, "sqeuclidean") / points.shape[1]
        return softmax(-squared[~np.eye(12, dtype=bool)].reshape(12, 11) / temperature, axis=1)

    features = PRIOR_SAMPLES[:, 0]
    codes = torch.tensor(CODES[[0, 0, *range(2, 12)]], requires_grad=True)
    distributions = (
        compute_neighbour_probabilities(features, 0.15),
        compute_neighbour_probabilities(codes.detach().reshape(12, -1), 0.3),
    )
    loss = compute_neighbour_loss(codes, torch.tensor(features))
    loss.backward()
    assert loss.item() == pytest.approx(entropy(*distributions, axis=1).mean(), rel=1e-4)
    assert codes.grad.isfinite().all()


def test_information_loss_of_uninformative_prediction():
    latents = Latents(torch.zeros(2, 0), torch.tensor([1, 3]), torch.ones(2, 2))
    loss = compute_information_loss(torch.zeros(2, 5), torch.zeros(2, 2), latents)
    assert loss.item() == pytest.approx(np.log(5) + 1)


def test_salt_and_pepper_replaces_given_fraction_of_pixels():
    random_values = torch.linspace(0, 0.9999, 1000).view(1, 1, 10, 100)
    noisy = add_salt_and_pepper(torch.full((1, 3, 10, 100), 0.5), random_values, 0.1)
    assert [(noisy == value).all(1).sum().item() for value in (0, 1, 0.5)] == [50, 50, 900]


def test_diff_augment_translates_cuts_out_and_propagates_gradients():
    images = IMAGES.clone().requires_grad_()
    augmented = apply_cutout(
        translate_images(images, torch.tensor([[0.5, 1.0]] * 3)), torch.zeros(3, 2)
    )
    assert torch.equal(augmented[..., 4:, :-3], images[..., 4:, 3:])
    assert (augmented[..., :4, :8] == 0.5).all()
    augmented.sum().backward()
    assert images.grad.sum() == 9 * (24 * 48 - 4 * 8)


def test_rgba_conversion_preserves_composite_on_white():
    rgba = convert_to_rgba(torch.cat([IMAGES, IMAGES[:, :1]], 1))
    torch.testing.assert_close(1 - rgba[..., 3:] * (1 - rgba[..., :3]), IMAGES.permute(0, 2, 3, 1))


def test_is_symmetric_detects_mirror_symmetry():
    noise = torch.tensor(np.random.default_rng(0).standard_normal((100, 3, 8, 16)))
    assert is_symmetric(noise + torch.linspace(-3, 3, 16).abs())
    assert not is_symmetric(noise + torch.linspace(-3, 3, 16))


def test_gram_loss_matches_equation_7():
    real, reconstructed = ([IMAGES, IMAGES[:, :2, ::2] * scale] for scale in (1, 2))
    maps = real[1].numpy()
    gram = np.einsum("nacd,nbcd->nab", maps, maps) / (12 * 48)
    assert compute_gram_loss(real, reconstructed).item() == pytest.approx(
        np.square(3 * gram).sum() / 3 / 2, rel=1e-5
    )


def test_augmentation_changes_specimen_and_keeps_background_white():
    images = torch.cat([IMAGES, torch.ones(3, 1, 24, 48)], 1)
    images[..., :24] = torch.tensor([1.0, 1, 1, 0]).view(4, 1, 1)
    random_values = torch.ones(3, RANDOM_VALUES_PER_IMAGE) * torch.tensor([[0.0], [1], [-1]])
    augmented = warp_and_recolour(images, random_values)
    torch.testing.assert_close(augmented[0], images[0])
    torch.testing.assert_close(augmented[..., :16], images[..., :16])
    assert (augmented[1:, :3, :, 32:] - images[1:, :3, :, 32:]).abs().mean() > 0.1
