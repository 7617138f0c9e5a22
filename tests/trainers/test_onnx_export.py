"""Tests that exported ONNX graphs accept input sizes other than those of their examples."""

import numpy as np
import pytest
import torch

from cluster.pipeline.parity import check_onnx_parity
from serving.model.inference.graph import OnnxGraph
from trainers.checkpoints import save_network
from trainers.gan.export import export_generator
from trainers.gan.networks import create_generator
from trainers.gan.settings import GanSettings
from trainers.images import Canvas
from trainers.ladder.networks import LadderAutoencoder
from trainers.ladder.postprocess.export import export_ladder, export_ladder_features
from trainers.ladder.postprocess.neighbour_sampler import export_neighbour_sampler
from trainers.ladder.postprocess.upsampler import LadderUpsampler
from trainers.ladder.settings import LadderSettings
from trainers.marks.network import MarkNetwork
from trainers.marks.train import export_mark_network


@pytest.mark.parametrize(
    ("ladder_settings", "gan_architecture"),
    [
        pytest.param({"blocks": "slim"}, "dcgan", marks=pytest.mark.long),
        pytest.param({"blocks": "paper"}, "dcgan", marks=pytest.mark.long),
        pytest.param({"linear_heads": True}, "dcgan", marks=pytest.mark.long),
        ({"linear_heads": True, "components": 40}, "projected"),
    ],
)
def test_exported_graphs_accept_other_batch_sizes(ladder_settings, gan_architecture, tmp_path):
    torch.manual_seed(0)
    canvas = Canvas(12, 20, is_opaque=True)
    gan_settings = GanSettings(architecture=gan_architecture, width=4, categories=3)
    settings = LadderSettings(**ladder_settings, widths=(4, 4, 4, 4))
    ladder = LadderAutoencoder(settings, canvas).eval().requires_grad_(False)
    for weights in ladder.parameters():
        weights.add_(torch.randn_like(weights) * 0.02)
    images, codes = torch.rand(12, 12, 20, 3).numpy(), torch.randn(12, 4, 10)
    save_network(checkpoint := tmp_path / "gan", "average", create_generator(gan_settings, canvas))
    paths = [tmp_path / f"{index}.onnx" for index in range(5)]
    export_ladder(ladder, images[:4], *paths[:2])
    export_ladder_features(ladder, (255 * images[:4]).astype(np.uint8), paths[2])
    export_neighbour_sampler(ladder.decoder, codes, paths[3])
    upsampler = LadderUpsampler(ladder.decoder, images, codes) if settings.linear_heads else None
    export_generator(checkpoint, gan_settings, canvas, paths[4], upsampler)
    assert max(map(check_onnx_parity, paths)) < 1e-4
    assert (
        OnnxGraph(paths[3]).input_names
        == OnnxGraph(paths[4]).input_names
        == ["noise", "category", "continuous"]
    )


def test_mark_graph_accepts_other_height_and_width(tmp_path):
    network, planes = MarkNetwork(5, 2).eval().requires_grad_(False), torch.rand(1, 5, 40, 24)
    export_mark_network(network, (np.zeros((5, 16, 32), np.float32),) * 3, tmp_path / "marks.onnx")
    actual = OnnxGraph(tmp_path / "marks.onnx")(planes.numpy())[0]
    np.testing.assert_allclose(actual, network(planes), atol=1e-5)
