"""Upsample a small image by regressing its codes and decoding them with the ladder."""

import numpy as np
import torch
from torch import Tensor, nn

from catalog.codes import CODES_PER_LEVEL, LEVEL_COUNT
from trainers.images import convert_to_rgba

RIDGE_PENALTY = 0.5
"""Relative to an image's mean energy. It is high because GAN images are out of distribution."""


class LadderUpsampler(nn.Module):
    """Maps (n, h, w, 4) RGBA images to RGBA images at the ladder's size."""

    @torch.no_grad()
    def __init__(self, decoder: nn.Module, small_images: np.ndarray, codes: Tensor) -> None:
        """Fit ridge regression from (n, h, w, 3) `small_images` on white to their `codes`."""
        super().__init__()
        rows, codes = torch.from_numpy(small_images).flatten(1), codes.flatten(1)
        self.decoder = decoder
        self.mean_image, self.mean_codes = nn.Buffer(rows.mean(0)), nn.Buffer(codes.mean(0))
        rows = rows - self.mean_image
        gram = rows @ rows.T
        gram.diagonal().add_(RIDGE_PENALTY * gram.diagonal().mean() + 1e-6)
        self.weights = nn.Buffer(rows.T @ torch.linalg.solve(gram, codes - self.mean_codes))

    def forward(self, rgba: Tensor) -> Tensor:
        on_white = 1 - rgba[..., 3:] * (1 - rgba[..., :3])
        codes = (on_white.flatten(1) - self.mean_image) @ self.weights + self.mean_codes
        return convert_to_rgba(self.decoder(codes.unflatten(1, (LEVEL_COUNT, CODES_PER_LEVEL))))
