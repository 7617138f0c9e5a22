"""Tests of the linear heads, the detail loss and image mixing."""

import numpy as np
import pytest
import torch

from trainers.ladder.blocks.linear import LinearDecoder, LinearEncoder, composite_log_planes
from trainers.ladder.blocks.pyramid import LaplacianPyramid
from trainers.ladder.losses import compute_detail_loss, compute_pixel_loss
from trainers.ladder.mixing import mix_images, sample_mixing_logits

FRAME = (64, 96)
Y, X = torch.meshgrid(torch.arange(64.0), torch.arange(96.0), indexing="ij")
SPOT, SHADE = (torch.hypot(Y - 30, X - 20) < 1.6).float(), torch.sin(X / 30)


def render_images(spot, shade, noise=0.0):
    logs = -1 - 1.5 * spot[:, None, None] * SPOT + 0.3 * shade[:, None, None] * SHADE + noise
    return torch.stack([logs.exp()] * 3 + [torch.ones_like(logs)], 1)


@pytest.fixture(scope="module")
def heads():
    generator = torch.Generator().manual_seed(0)
    spot, shade = torch.rand(2, 200, generator=generator)
    training_images = render_images(
        spot.round(), shade, 0.02 * torch.randn(200, *FRAME, generator=generator)
    )
    encoder, decoder = LinearEncoder(FRAME), LinearDecoder(FRAME)
    encoder.fit_components(training_images.split(32).__iter__)
    decoder.fit_least_squares(training_images.split(32).__iter__, encoder)
    return encoder, decoder.requires_grad_(False), training_images, spot.round(), shade


@pytest.mark.parametrize("frame", [FRAME, (8, 8), (12, 100)])
def test_pyramid_bands_merge_to_original(frame):
    planes, pyramid = torch.rand(2, 3, *frame), LaplacianPyramid(frame)
    torch.testing.assert_close(pyramid.merge_bands(pyramid.split_bands(planes)), planes)


def test_spot_maps_to_finest_level_and_shade_to_coarsest(heads):
    encoder, _, training_images, spot, shade = heads
    codes = encoder(training_images[:, :3]).numpy()
    np.testing.assert_allclose([codes.mean(0), codes.std(0) - 1], 0, atol=0.02)
    assert abs(np.corrcoef(codes[:, 0, 0], spot)[0, 1]) > 0.99
    assert abs(np.corrcoef(codes[:, 3, 0], shade)[0, 1]) > 0.99


def test_spot_is_reconstructed_only_where_present(heads):
    encoder, decoder, *_ = heads
    originals = render_images(torch.tensor([0.0, 1]), torch.tensor([0.5, 0.5]))
    reconstructions = composite_log_planes(decoder(encoder(originals[:, :3])))
    contrast = (reconstructions[:, 0, 38, 20] / reconstructions[:, 0, 30, 20]).log()
    assert abs(contrast[0]) < 0.1 and contrast[1] > 1.3


def test_identical_images_have_zero_codes():
    images, encoder = render_images(torch.ones(3), torch.ones(3)), LinearEncoder(FRAME)
    encoder.fit_components([images].__iter__)
    assert encoder(images[:, :3]).abs().max() < 1e-3


def test_detail_loss_penalises_missing_spot_more_than_wrong_shade():
    original, spotless, shaded = render_images(
        torch.tensor([1.0, 0, 1]), torch.tensor([0, 0, 0.5])
    ).split(1)
    pyramid = LaplacianPyramid(FRAME)
    assert compute_pixel_loss(spotless, original) < compute_pixel_loss(shaded, original)
    assert compute_detail_loss(spotless, original, pyramid) > 10 * compute_detail_loss(
        shaded, original, pyramid
    )


def test_mixed_image_takes_each_region_from_one_source():
    first, second = torch.full((1, 4, *FRAME), 0.2), torch.full((1, 4, *FRAME), 0.8)
    logits = torch.tensor([-30.0, -30, 30, 30]).expand(1, 4, 3, 4)
    mixed = mix_images(first, second, logits, LaplacianPyramid(FRAME))
    torch.testing.assert_close(mixed[..., :24], first[..., :24], atol=0.01, rtol=0)
    torch.testing.assert_close(mixed[..., -24:], second[..., -24:], atol=0.01, rtol=0)


def test_mixing_transfers_spot_without_shade():
    plain, spotted = render_images(torch.tensor([0.0, 1]), torch.tensor([0.0, 1])).split(1)
    logits = torch.tensor([30.0, 30, -30, -30]).view(1, 4, 1, 1).expand(1, 4, 3, 6)
    mixed = mix_images(plain, spotted, logits, LaplacianPyramid(FRAME))[0, 0]
    assert mixed[30, 20] < 0.5 * mixed[38, 20]
    assert abs(mixed[30, 47] - plain[0, 0, 30, 47]) < 0.01 < 0.1 < (spotted - plain)[0, 0, 30, 47]


def test_mixing_logits_are_symmetric_and_unbiased():
    logits = sample_mixing_logits(500, torch.Generator().manual_seed(0))
    assert torch.equal(logits, logits.flip(-1))
    assert logits.sigmoid().mean() == pytest.approx(0.5, abs=0.03)
