"""Tests of code ordering, neighbour sampling, step cost and the published ladder blocks."""

import numpy as np
import pytest
import torch
from torch import nn

from cluster.presets.loader import load_run_config
from trainers.costs import measure_step_cost
from trainers.images import Canvas
from trainers.ladder.blocks.paper import SqueezeExcite
from trainers.ladder.job import select_best_trial
from trainers.ladder.networks import LadderAutoencoder
from trainers.ladder.postprocess.axis_order import order_codes
from trainers.ladder.postprocess.locality import compute_local_gram_matrices, diagonalise_jointly
from trainers.ladder.postprocess.neighbour_sampler import NeighbourSampler
from trainers.ladder.settings import LadderSettings
from trainers.log import TrainingLog


class LinearFakeDecoder(nn.Module):
    """Decodes each level to ten separate pixels, with known `strengths` along random `axes`."""

    strengths = torch.linspace(0.1, 0.01, 10)

    def __init__(self):
        super().__init__()
        self.axes = torch.linalg.qr(torch.randn(4, 10, 10)).Q

    def forward(self, codes):
        pixels = (codes[:, :, None] @ self.axes).flatten(1) * self.strengths.repeat(4)
        return nn.functional.pad(pixels, (0, 24)).view(-1, 1, 8, 8).expand(-1, 4, -1, -1)


def test_ordering_recovers_axes_and_preserves_images_and_distances():
    torch.manual_seed(0)
    ladder = LadderAutoencoder(LadderSettings(widths=(16, 16, 16, 16)), Canvas(8, 8, False)).eval()
    ladder.requires_grad_(False).decoder.descent = fake_decoder = LinearFakeDecoder()
    images = np.random.default_rng(0).random((64, 8, 8, 3), np.float32)
    inputs = torch.from_numpy(images).permute(0, 3, 1, 2), torch.zeros(64, 4, 10)
    codes, reconstructions = ladder(*inputs)
    assert (np.diff(order_codes(ladder, images)) <= 0).all()
    rotated_codes, new_reconstructions = ladder(*inputs)
    torch.testing.assert_close(new_reconstructions, reconstructions)
    torch.testing.assert_close(torch.pdist(rotated_codes[:, 0]), torch.pdist(codes[:, 0]))
    assert ((ladder.encoder.turn.axes.mT @ fake_decoder.axes).abs().amax(2) > 0.999).all()


@pytest.mark.parametrize("sign", [1, -1])
def test_increasing_a_local_code_lightens_the_image(sign):
    torch.manual_seed(0)
    ladder = LadderAutoencoder(LadderSettings(widths=(16, 16, 16, 16)), Canvas(8, 8, True)).eval()
    ladder.requires_grad_(False).decoder.descent = fake_decoder = LinearFakeDecoder()
    fake_decoder.axes *= sign
    order_codes(
        ladder, np.random.default_rng(0).random((8, 8, 8, 3), np.float32), use_local_axes=True
    )
    changes = ladder.decoder(torch.eye(40).view(40, 4, 10)) - ladder.decoder(torch.zeros(1, 4, 10))
    assert ((changes[:, :3] ** 3).sum((1, 2, 3)) > 0).all()


def test_local_axes_separate_regions_of_equal_variance():
    """All regions have equal variance, so PCA cannot identify their axes."""
    regions = torch.zeros(10, 3, 20, 100)
    for index in range(10):
        regions[index, :, 5:15, 5 * index : 5 * index + 3] = 1
    rotation = torch.linalg.qr(torch.randn(10, 10, generator=torch.Generator().manual_seed(0))).Q
    jacobian = torch.einsum("kj,jchw->kchw", rotation, regions + regions.flip(-1))
    axes = diagonalise_jointly(compute_local_gram_matrices(jacobian, is_symmetric=True).numpy())
    np.testing.assert_allclose(np.abs(axes.T @ rotation.numpy()).max(1), 1, atol=1e-3)


def test_neighbour_sampler_preserves_clusters_and_their_frequencies():
    generator = torch.Generator().manual_seed(0)
    codes = (
        torch.randn(100, 4, 10, generator=generator) / 50 + (torch.arange(100) < 20)[:, None, None]
    )
    sampler = NeighbourSampler(lambda batch: 1 - batch[..., None].expand(-1, 4, 10, 1) / 2, codes)
    samples = sampler(
        torch.randn(100, 10, generator=generator), torch.arange(100), torch.zeros(100, 0)
    )
    darkness = (samples[..., 3] * (1 - samples[..., 0])).mean((1, 2))
    assert ((darkness - 0.5).abs() < 0.02).sum() == 20 and (darkness < 0.02).sum() == 80


def test_step_cost_of_linear_layer():
    with torch.device("meta"):
        layer, inputs = nn.Linear(5, 7, bias=False), torch.empty(3, 5)
    cost = measure_step_cost(layer, lambda: layer(inputs))
    assert (cost.flops, cost.weight_bytes, cost.activation_bytes) == (
        2 * 2 * 3 * 5 * 7,
        4 * 35,
        4 * 15,
    )


def test_best_trial_has_highest_final_psnr(tmp_path):
    logs = TrainingLog(tmp_path / "early"), TrainingLog(tmp_path / "late")
    for log, scores in zip(logs, ([25, 20], [10, 21]), strict=True):
        log.directory.mkdir()
        for step, score in enumerate(scores):
            log.append_entry(step, {"validation_psnr": score})
    assert select_best_trial(logs) == logs[1]


def test_paper_blocks_have_published_channel_counts():
    with torch.device("meta"):
        ladder = LadderAutoencoder(
            load_run_config("paper", None, {}).ladder, Canvas(256, 256, False)
        )
    encoder, decoder = (
        [layer.out_channels for layer in network.modules() if isinstance(layer, nn.Conv2d)]
        for network in (ladder.encoder, ladder.decoder.descent.blocks[::-1])
    )
    assert (
        encoder == [n * k // 2 for n in (16, 64, 256, 1024) for k in (1, 2, 2, 4)] == decoder[::-1]
    )
    assert sum(isinstance(layer, SqueezeExcite) for layer in ladder.modules()) == 4
