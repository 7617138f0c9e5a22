"""Patch discriminators on an image's pixels and on a pretrained network's feature maps."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from trainers.backbones.interface import Backbone
from trainers.gan.settings import GanSettings
from trainers.images import Canvas

MAX_LOGIT_GRID_SIDE = 7.5
GROUP_COUNT = 3
"""A discriminator has up to this many groups of gan.width channels."""


def _create_strided_layers(
    shape: Sequence[int], first_width: int, max_width: int, is_normalised: bool
) -> tuple[nn.Sequential, tuple[int, int, int]]:
    """Return convolutions from maps of `shape`, (c, h, w), to a small grid, and their shape."""
    channels, height, width = shape
    halving_count = math.ceil(math.log2(math.sqrt(height * width) / MAX_LOGIT_GRID_SIDE))
    layers = nn.Sequential()
    for index, stride in enumerate([2] * halving_count or [1]):
        out_channels = min(first_width * 2**index, max_width)
        layers.append(spectral_norm(nn.Conv2d(channels, out_channels, 3, stride, 1)))
        if is_normalised:
            layers.append(nn.GroupNorm(GROUP_COUNT, out_channels))
        layers.append(nn.LeakyReLU(0.2, inplace=True))
        channels, height, width = out_channels, -(-height // stride), -(-width // stride)
    return layers, (channels, height, width)


class PixelDiscriminator(nn.Module):
    """The only discriminator that sees alpha. InfoGAN's Q head shares its convolutions."""

    def __init__(self, settings: GanSettings, canvas: Canvas) -> None:
        super().__init__()
        self.code_sizes = [settings.categories, settings.continuous]
        self.layers, shape = _create_strided_layers(
            (4, canvas.height, canvas.width), settings.width, GROUP_COUNT * settings.width, False
        )
        self.output = spectral_norm(nn.Conv2d(shape[0], 1, 3, padding=1))
        self.code_head = nn.Linear(math.prod(shape), sum(self.code_sizes))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return D's (n, patches) logits, Q's category logits and Q's continuous codes."""
        hidden = self.layers((images * 2 - 1).contiguous(memory_format=torch.channels_last))
        category, continuous = self.code_head(hidden.flatten(1)).float().split(self.code_sizes, 1)
        return self.output(hidden).flatten(1).float(), category, continuous


class FeatureProjector(nn.Module):
    """Returns three intermediate stages of a frozen backbone, with standardised channels.

    Without standardisation, a discriminator would use only the channels with the largest values.
    """

    def __init__(self, backbone: Backbone, examples: Tensor) -> None:
        """Compute the channel statistics from (n, 4, h, w) real `examples`."""
        super().__init__()
        self.backbone, self.shapes = backbone, []
        self.means, self.scales = nn.ParameterList(), nn.ParameterList()
        for maps in self._extract_stages(examples):
            deviations = maps.std((0, 2, 3), keepdim=True, correction=0)
            self.means.append(maps.mean((0, 2, 3), keepdim=True))
            self.scales.append(1 / (deviations + 0.1 * maps.std() + 1e-6))
            self.shapes.append(maps.shape[1:])
        self.requires_grad_(False)

    def _extract_stages(self, images: Tensor) -> list[Tensor]:
        images = images[:, :3].contiguous(memory_format=torch.channels_last)
        stages = self.backbone(images)[-4:-1]
        return [
            self.backbone.reshape_to_grid(stage, images).permute(0, 3, 1, 2) for stage in stages
        ]

    def forward(self, images: Tensor) -> list[Tensor]:
        stages = zip(self._extract_stages(images), self.means, self.scales, strict=True)
        return [(maps - mean) * scale for maps, mean, scale in stages]


class _FeatureDiscriminator(nn.Module):
    """A patch discriminator that also sees each batch's variance, which exposes mode collapse."""

    def __init__(self, shape: Sequence[int], width: int) -> None:
        super().__init__()
        self.layers, _ = _create_strided_layers(shape, width, width, True)
        self.output = spectral_norm(nn.Conv2d(width + 1, 1, 3, padding=1))

    def forward(self, maps: Tensor, batch_count: int) -> Tensor:
        batches = self.layers(maps).unflatten(0, (batch_count, -1))
        deviations = (batches.var(1, keepdim=True) + 1e-6).sqrt().mean(2, keepdim=True)
        hidden = torch.cat([batches, deviations.expand_as(batches[:, :, :1])], 2)
        return self.output(hidden.flatten(0, 1)).flatten(1).float()


class FeatureDiscriminators(nn.ModuleList):
    """One patch discriminator for each output of a `FeatureProjector`."""

    def __init__(self, settings: GanSettings, shapes: Sequence[Sequence[int]]) -> None:
        width = GROUP_COUNT * settings.width
        super().__init__(_FeatureDiscriminator(shape, width) for shape in shapes)

    def forward(self, stages: list[Tensor], batch_count: int) -> list[Tensor]:
        """Return each stage's (n, patches) logits, for `batch_count` concatenated batches."""
        return [head(maps, batch_count) for head, maps in zip(self, stages, strict=True)]
