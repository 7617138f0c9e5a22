"""A four-band Laplacian pyramid (Burt and Adelson 1983)."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from catalog.images.pixels import LOG_OFFSET
from trainers.ladder.blocks.layers import GridSize

BLUR_SIGMAS, REFERENCE_IMAGE_SIZE = (1.5, 3.5, 9.0), 224
"""The σ in pixels of the Gaussians between levels, for images of REFERENCE_IMAGE_SIZE."""


def compute_log_colours(colours: Tensor) -> Tensor:
    """Return log colours, in which a marking has the same contrast on dark and pale backgrounds."""
    return (colours.clamp(min=0) + LOG_OFFSET).log()


def _compute_resize_matrix(source: int, target: int, sigma: float) -> Tensor:
    """Return (target, source) weights: Gaussian with `sigma` source pixels, or linear if 0."""
    positions = (torch.arange(target) + 0.5) * source / target - 0.5
    distances = (positions.clamp(0, source - 1)[:, None] - torch.arange(source)).abs()
    if sigma:
        # Truncate to exact zeros, because denormal numbers make the products very slow.
        weights = torch.where(distances < 4 * sigma, (-0.5 * (distances / sigma) ** 2).exp(), 0)
    else:
        weights = (1 - distances).clamp(min=0)
    return weights / weights.sum(1, keepdim=True)


class MatrixResize(nn.Module):
    """Resize and blur by two matrix products, which are fast and have exportable gradients."""

    def __init__(self, source_size: GridSize, target_size: GridSize, blur_sigma: float = 0) -> None:
        super().__init__()
        self.row_weights, self.column_weights = (
            nn.Buffer(_compute_resize_matrix(*lengths, blur_sigma), persistent=False)
            for lengths in zip(source_size, target_size, strict=True)
        )

    def forward(self, planes: Tensor) -> Tensor:
        return self.row_weights @ (planes.contiguous() @ self.column_weights.T)


class LaplacianPyramid(nn.Module):
    """Splits images of `image_size` into one frequency band per level, and merges the bands."""

    def __init__(self, image_size: GridSize) -> None:
        super().__init__()
        # A smaller image shows the same body, so σ shrinks, but sublinearly: no band can be finer
        # than a pixel.
        self.scale = ((image_size[0] * image_size[1]) ** 0.5 / REFERENCE_IMAGE_SIZE) ** 0.5
        sigmas = [0, *(max(0.6, sigma * self.scale) for sigma in BLUR_SIGMAS)]
        strides = [max(1, sigma / 0.8) for sigma in sigmas]
        self.grid_sizes = [
            (max(1, round(image_size[0] / stride)), max(1, round(image_size[1] / stride)))
            for stride in strides
        ]
        self.shrinks, self.grows = nn.ModuleList(), nn.ModuleList()
        for level, (fine, coarse) in enumerate(pairwise(self.grid_sizes)):
            sigma = max(0.5, (sigmas[level + 1] ** 2 - sigmas[level] ** 2) ** 0.5 / strides[level])
            self.shrinks.append(MatrixResize(fine, coarse, sigma))
            self.grows.append(MatrixResize(coarse, fine))

    def build_gaussian_pyramid(self, planes: Tensor) -> list[Tensor]:
        """Return (n, c, h, w) `planes` downsampled to each level's grid, finest first."""
        levels = [planes]
        for downsample in self.shrinks:
            levels.append(downsample(levels[-1]))
        return levels

    def split_bands(self, planes: Tensor) -> list[Tensor]:
        """Return each level's band of (n, c, h, w) `planes`, finest first."""
        levels = self.build_gaussian_pyramid(planes)
        pairs = zip(pairwise(levels), self.grows, strict=True)
        return [*(fine - upsample(coarse) for (fine, coarse), upsample in pairs), levels[-1]]

    def merge_bands(self, bands: Sequence[Tensor]) -> Tensor:
        """Return the (n, c, h, w) sum of the upsampled bands, which inverts `split_bands`."""
        planes = bands[-1]
        for band, upsample in zip(bands[-2::-1], self.grows[::-1], strict=True):
            planes = band + upsample(planes)
        return planes
