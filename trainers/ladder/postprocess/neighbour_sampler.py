"""Generate specimens without a GAN, by sampling around the codes of similar real specimens."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from catalog.codes import CODES_PER_LEVEL, LEVEL_COUNT
from trainers.images import convert_to_rgba
from trainers.onnx_export import export_onnx

NEIGHBOUR_COUNT = 10


class NeighbourSampler(nn.Module):
    """Decodes a Gaussian sample with the mean and covariance of a specimen's nearest neighbours.

    Each form is therefore as frequent as in the collection, and dissimilar forms are not mixed.
    """

    def __init__(self, decoder: nn.Module, codes: Tensor) -> None:
        """`codes` are the (n, LEVEL_COUNT, CODES_PER_LEVEL) codes of real specimens."""
        super().__init__()
        points, count = codes.flatten(1), min(NEIGHBOUR_COUNT, len(codes))
        neighbours = points[torch.cdist(points, points).topk(count, largest=False).indices]
        self.decoder, self.means = decoder, nn.Buffer(neighbours.mean(1))
        self.spreads = nn.Buffer((neighbours - self.means[:, None]) / max(count - 1, 1) ** 0.5)

    def forward(self, noise: Tensor, category: Tensor, continuous: Tensor) -> Tensor:
        """Return (n, h, w, 4) RGBA. `category` is the specimen's index; `continuous` is unused."""
        codes = self.means[category] + (noise[:, None] @ self.spreads[category])[:, 0]
        return convert_to_rgba(self.decoder(codes.unflatten(1, (LEVEL_COUNT, CODES_PER_LEVEL))))


def export_neighbour_sampler(decoder: nn.Module, codes: Tensor, path: Path) -> None:
    """Write a `NeighbourSampler` to `path`, with the inputs and outputs of a GAN's graph."""
    sampler, rng = NeighbourSampler(decoder, codes), np.random.default_rng(0)
    inputs: dict[str, np.ndarray] = {
        "noise": rng.standard_normal((4, sampler.spreads.shape[1]), np.float32),
        "category": rng.integers(len(codes), size=4),
        "continuous": np.zeros((4, 0), np.float32),
    }
    export_onnx(sampler, inputs, ["rgba"], path)
