"""Principal components of registered images, stored compactly.

Each 4 × 4 patch is first reduced to PATCH_COMPONENT_COUNT values by one PCA for all positions,
which halves the size of the whole-image components and discards little but colour noise.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainers.images import Canvas
from trainers.ladder.blocks.layers import create_constant
from trainers.ladder.blocks.linear import BatchFactory
from trainers.ladder.blocks.pyramid import MatrixResize
from trainers.pca import decompose_gram_matrix

PATCH_SIZE, PATCH_COMPONENT_COUNT = 4, 24
MIN_RELATIVE_DEVIATION = 1e-3


def _split_patches(images: Tensor) -> Tensor:
    """Convert (n, c, h, w) images to (n, h / 4, w / 4, c × 16)."""
    return functional.pixel_unshuffle(images, PATCH_SIZE).permute(0, 2, 3, 1)


def _get_feature_count(canvas: Canvas) -> int:
    return PATCH_COMPONENT_COUNT * math.prod(canvas.get_downsampled_size(2))


class ComponentProjection(nn.Module):
    """Maps (n, 3, h, w) images on white to (n, component_count) coefficients."""

    def __init__(self, canvas: Canvas, component_count: int) -> None:
        super().__init__()
        self.mean = create_constant(3, canvas.height, canvas.width)
        self.patch_axes = create_constant(3 * PATCH_SIZE**2, PATCH_COMPONENT_COUNT)
        self.axes = create_constant(_get_feature_count(canvas), component_count)

    def project_patches(self, images: Tensor) -> Tensor:
        return (_split_patches(images - self.mean) @ self.patch_axes).flatten(1)

    def forward(self, images: Tensor) -> Tensor:
        return self.project_patches(images) @ self.axes


class ComponentSynthesis(nn.Module):
    """Maps (n, component_count) coefficients to (n, 4, h, w) images on white, with alpha."""

    def __init__(self, canvas: Canvas, component_count: int) -> None:
        super().__init__()
        self.patch_grid, self.alpha_grid = map(canvas.get_downsampled_size, (2, 1))
        self.mean = create_constant(4, canvas.height, canvas.width)
        self.patch_images = create_constant(PATCH_COMPONENT_COUNT, 3 * PATCH_SIZE**2)
        self.components = create_constant(component_count, _get_feature_count(canvas))
        self.alpha_components = create_constant(component_count, math.prod(self.alpha_grid))
        self.upsample = MatrixResize(self.alpha_grid, (canvas.height, canvas.width))

    def forward(self, coefficients: Tensor) -> Tensor:
        patches = (coefficients @ self.components).unflatten(1, (*self.patch_grid, -1))
        colours = (patches @ self.patch_images).permute(0, 3, 1, 2).contiguous()
        alpha = (coefficients @ self.alpha_components).unflatten(1, (1, *self.alpha_grid))
        offsets = functional.pixel_shuffle(colours, PATCH_SIZE), self.upsample(alpha)
        return self.mean + torch.cat(offsets, 1)


@torch.no_grad()
def fit_components(
    projection: ComponentProjection, synthesis: ComponentSynthesis, iter_batches: BatchFactory
) -> Tensor:
    """Fit both maps on the CPU, and return the standard deviation of each coefficient.

    The components are orthonormal in RGB. Alpha is regressed on them, at half the resolution.
    """
    sums, counts = zip(*((batch.sum(0), len(batch)) for batch in iter_batches()), strict=True)
    mean = torch.stack(sums).sum(0) / sum(counts)
    synthesis.mean.copy_(mean)
    projection.mean.copy_(mean[:3])

    covariance, alpha_rows = torch.zeros(3 * PATCH_SIZE**2, 3 * PATCH_SIZE**2), []
    for batch in iter_batches():
        colours, alpha = (batch - mean).split(3, 1)
        patches = _split_patches(colours).flatten(0, 2)
        covariance += patches.T @ patches
        alpha_rows.append(functional.avg_pool2d(alpha, 2).flatten(1))
    _, patch_axes = decompose_gram_matrix(
        covariance, torch.eye(len(covariance)), PATCH_COMPONENT_COUNT
    )
    projection.patch_axes.copy_(patch_axes)
    synthesis.patch_images.copy_(patch_axes.T)

    rows = torch.cat([projection.project_patches(batch[:, :3]) for batch in iter_batches()])
    eigenvalues, scores = decompose_gram_matrix(rows, rows, len(synthesis.components))
    # Beyond the rank, both the eigenvalues and the scores are zero.
    regression = (scores / eigenvalues.clamp(min=1e-10).sqrt()).T
    synthesis.components.copy_(regression @ rows)
    synthesis.alpha_components.copy_(regression @ torch.cat(alpha_rows))
    projection.axes.copy_(synthesis.components.T)
    deviations = (eigenvalues / len(rows)).sqrt()
    return deviations.clamp(min=MIN_RELATIVE_DEVIATION * deviations[0].item() + 1e-6)
