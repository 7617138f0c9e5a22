"""Tests of integrated gradients against autograd and the completeness axiom."""

import numpy as np
import pytest
import torch
from torch import nn

from serving.model.inference.graph import OnnxGraph
from studies.statistics.attribution import decode_code_extremes, integrate_gradients
from trainers.images import Canvas
from trainers.ladder.networks import LadderAutoencoder
from trainers.ladder.postprocess.gradients import export_gradient
from trainers.ladder.settings import LadderSettings


@pytest.fixture(scope="module")
def encoder():
    """A network with every layer type whose gradient is rewritten, at non-divisible sizes."""
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv2d(3, 6, 3, stride=2, padding=1),
        nn.BatchNorm2d(6),
        nn.LeakyReLU(0.2),
        nn.AvgPool2d(2, ceil_mode=True),
        nn.Conv2d(6, 6, 2, stride=2, groups=2),
        nn.Sigmoid(),
        nn.Flatten(),
        nn.Linear(12, 40),
        nn.Unflatten(1, (4, 10)),
    )
    network(torch.rand(8, 3, 10, 17) * 3)
    return network.eval().requires_grad_(False)


def test_gradient_graph_matches_autograd_and_attributions_are_complete(encoder, tmp_path):
    rng = np.random.default_rng(0)
    images = rng.random((2, 10, 17, 3), np.float32)
    weights = rng.standard_normal((2, 4, 10), np.float32)
    export_gradient(encoder, images, tmp_path / "gradient.onnx")
    graph = OnnxGraph(tmp_path / "gradient.onnx", batch_size=1)
    pixels = torch.from_numpy(images).requires_grad_()
    codes = encoder(pixels.permute(0, 3, 1, 2))
    (expected,) = torch.autograd.grad(codes, pixels, torch.from_numpy(weights))
    np.testing.assert_allclose(graph(images, weights)[0], expected, atol=1e-7)
    attributions = integrate_gradients(
        lambda *inputs: graph(*inputs)[0], *images, weights[0], steps=300
    )
    change = ((codes[0] - codes[1]).detach().numpy() * weights[0]).sum()
    assert attributions.sum() == pytest.approx(change, rel=0.01)


@pytest.mark.parametrize(
    "overrides",
    [pytest.param({"blocks": "paper"}, marks=pytest.mark.long), {"components": 40}],
    ids=str,
)
def test_ladder_with_linear_heads_exports_gradient(overrides, tmp_path):
    torch.manual_seed(0)
    settings = LadderSettings(**overrides, linear_heads=True, widths=(4,) * 4)
    encoder = (
        LadderAutoencoder(settings, Canvas(20, 28, False)).encoder.eval().requires_grad_(False)
    )
    for weights in encoder.parameters():
        weights.add_(torch.randn_like(weights) * 0.02)
    pixels, weights = torch.rand(2, 20, 28, 3, requires_grad=True), torch.randn(2, 4, 10)
    inputs = pixels.detach().numpy(), weights.numpy()
    export_gradient(encoder, inputs[0], tmp_path / "gradient.onnx")
    (expected,) = torch.autograd.grad(encoder(pixels.permute(0, 3, 1, 2)), pixels, weights)
    actual = OnnxGraph(tmp_path / "gradient.onnx", batch_size=1)(*inputs)[0]
    np.testing.assert_allclose(actual, expected, atol=1e-4 * float(expected.abs().max()))


def test_code_extremes_match_riemann_sum_of_300_gradients():
    torch.manual_seed(0)
    decoder = nn.Sequential(nn.Flatten(), nn.Linear(40, 16), nn.Tanh(), nn.Linear(16, 12))
    decoder.requires_grad_(False)
    start, limits = torch.randn(4, 10), torch.rand(4, 10) + 2
    low, high = decode_code_extremes(
        lambda z: decoder(torch.tensor(z)).numpy(), start.numpy(), limits.numpy()
    )
    path, direction = start.repeat(300, 1, 1), torch.zeros(300, 4, 10)
    path[:, 2, 7] = limits[2, 7] * (2 * torch.arange(1, 301) / 300 - 1)
    direction[:, 2, 7] = 2 * limits[2, 7] / 300
    riemann_sum = torch.autograd.functional.jvp(decoder, path, direction)[1].sum(0)
    np.testing.assert_allclose(high[27] - low[27], riemann_sum, atol=2e-3)
