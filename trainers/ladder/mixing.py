"""Augment registered images by mixing the regions and frequency bands of two specimens."""

import torch
from torch import Tensor
from torch.nn import functional

from catalog.codes import LEVEL_COUNT
from trainers.ladder.blocks.pyramid import LaplacianPyramid

REGION_GRID_SIZE = 3
"""The number of regions vertically, and horizontally in each half of the image."""
LOGIT_SCALE = 6
"""Large enough that most pixels come entirely from one specimen, and few are a blend."""


def sample_mixing_logits(count: int, generator: torch.Generator) -> Tensor:
    """Return (count, LEVEL_COUNT, rows, columns) logits of the second specimen's weight.

    The logits are left-right symmetric, like a body.
    """
    half_logits = torch.randn(count, 1, REGION_GRID_SIZE, REGION_GRID_SIZE, generator=generator)
    level_offsets = torch.randn(count, LEVEL_COUNT, 1, 1, generator=generator) / 2
    return LOGIT_SCALE * (torch.cat([half_logits, half_logits.flip(-1)], -1) + level_offsets)


def mix_images(
    first: Tensor, second: Tensor, mixing_logits: Tensor, pyramid: LaplacianPyramid
) -> Tensor:
    """Blend (n, 4, h, w) `first` and `second`, alpha included, per band by `mixing_logits`."""
    differences = pyramid.split_bands(second - first)
    bands = [
        band * functional.interpolate(logits, band.shape[2:], mode="bilinear").sigmoid()
        for band, logits in zip(differences, mixing_logits.split(1, 1), strict=True)
    ]
    return (first + pyramid.merge_bands(bands)).clamp(0, 1)
