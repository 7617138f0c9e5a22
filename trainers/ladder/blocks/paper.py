"""The ladder's blocks as published (§4.2.2, §4.2.3), with four convolutions per level."""

import math
from collections.abc import Iterator
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.parametrizations import spectral_norm

from catalog.codes import CODES_PER_LEVEL, LEVEL_COUNT
from trainers.images import Canvas
from trainers.ladder.blocks.layers import (
    CODE_CHANNELS,
    NEGATIVE_SLOPE,
    CodeGrid,
    CodeHead,
    GridSize,
    concatenate_feature_maps,
    create_conv_block,
)

# Codes are read from and written to a grid of at most this many cells, so that the linear layers do
# not grow with the image size.
MAX_GRID_CELLS = 160


def _compute_pooling(size: GridSize) -> tuple[int, GridSize]:
    """Return the pooling factor that reduces `size` to MAX_GRID_CELLS, and the pooled size."""
    factor = 2 ** max(0, math.ceil(math.log(size[0] * size[1] / MAX_GRID_CELLS, 4)))
    return factor, (-(-size[0] // factor), -(-size[1] // factor))


def _list_channels(width: int) -> tuple[int, ...]:
    """Return the output channel counts of a level's four convolutions."""
    return -(-width // 2), width, width, 2 * width


class SqueezeExcite(nn.Module):
    """Squeeze-and-excitation: scale each channel by a gate computed from the channel means."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        width = max(1, channels // 16)
        self.gate = nn.Sequential(
            nn.Linear(channels, width), nn.ReLU(), nn.Linear(width, channels), nn.Sigmoid()
        )

    def forward(self, feature_maps: Tensor) -> Tensor:
        return feature_maps * self.gate(feature_maps.mean((2, 3)))[..., None, None]


def create_encoder_levels(
    widths: tuple[int, ...], canvas: Canvas
) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Yield each level's (G of Eq. 2, μ of Eq. 3), finest first."""
    in_channels = 3
    for level, width in enumerate(widths):
        pairs = pairwise((in_channels, *_list_channels(width)))
        layers = [create_conv_block(*pair, NEGATIVE_SLOPE) for pair in pairs]
        for layer in layers:
            spectral_norm(layer[0])
        in_channels = 2 * width
        factor, grid = _compute_pooling(canvas.get_downsampled_size(level + 1))
        yield (
            nn.Sequential(*layers, nn.AvgPool2d(2, ceil_mode=True), SqueezeExcite(in_channels)),
            nn.Sequential(nn.AvgPool2d(factor, ceil_mode=True), CodeHead(in_channels, grid)),
        )


class DecoderBlocks(nn.Module):
    """Eq. 4, from (n, LEVEL_COUNT, CODES_PER_LEVEL) to four channels at least the canvas's size."""

    def __init__(self, widths: tuple[int, ...], canvas: Canvas) -> None:
        super().__init__()
        self.grid_sizes = [canvas.get_downsampled_size(level + 1) for level in range(LEVEL_COUNT)]
        self.spreads, self.blocks = nn.ModuleList(), nn.ModuleList()
        for size, width, next_width in zip(self.grid_sizes, widths, (*widths[1:], 0), strict=True):
            channels = CODE_CHANNELS if next_width else width
            self.spreads.append(CodeGrid(CODES_PER_LEVEL, channels, _compute_pooling(size)[1]))
            pairs = pairwise(
                (_list_channels(next_width)[0] + channels, *_list_channels(width)[::-1])
            )
            layers = (create_conv_block(*pair, 0) for pair in pairs)
            self.blocks.append(nn.Sequential(*layers, nn.Upsample(scale_factor=2)))
        self.paint = nn.Conv2d(_list_channels(widths[0])[0], 4, 3, padding=1)

    def forward(self, codes: Tensor) -> Tensor:
        maps = None
        for level, size in reversed(list(enumerate(self.grid_sizes))):
            code_maps = self.spreads[level](codes[:, level])
            code_maps = functional.interpolate(code_maps, scale_factor=_compute_pooling(size)[0])
            code_maps = code_maps[..., : size[0], : size[1]]
            maps = code_maps if maps is None else concatenate_feature_maps(maps, code_maps)
            maps = self.blocks[level](maps)
        return self.paint(maps)
