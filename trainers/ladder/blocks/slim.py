"""The ladder's blocks optimised for a CPU.

A CPU is fast with many channels on a small grid, and slow with few channels on a large one. Images
are therefore encoded and decoded in 4 × 4 patches, and the levels use grids of at most a few
hundred cells.
"""

import math
from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor, nn

from catalog.codes import CODES_PER_LEVEL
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

PATCH_SIZE = 4
MAX_GRID_CELLS = 300


def compute_grid_sizes(canvas: Canvas) -> tuple[int, list[GridSize]]:
    """Return the number of extra halvings of a large image before z1, and each level's grid."""
    patch_count = math.prod(canvas.get_downsampled_size(2))
    halvings = max(0, math.ceil(math.log(patch_count / MAX_GRID_CELLS, 4)))
    return halvings, [canvas.get_downsampled_size(halvings + depth) for depth in (2, 3, 4, 4)]


def _create_upsampler(in_channels: int, out_channels: int, factor: int = 2) -> nn.Module:
    """Return a sub-pixel convolution, the fastest equivalent of a transposed convolution."""
    return nn.Sequential(
        nn.Conv2d(in_channels, factor**2 * out_channels, 1), nn.PixelShuffle(factor)
    )


def create_encoder_levels(
    widths: tuple[int, ...], canvas: Canvas
) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Return each level's (G of Eq. 2, μ of Eq. 3), finest first."""
    halvings, grids = compute_grid_sizes(canvas)
    downsamplers = [
        create_conv_block(widths[0], widths[0], NEGATIVE_SLOPE, stride=2) for _ in range(halvings)
    ]
    blocks = [
        nn.Sequential(
            create_conv_block(3, widths[0], NEGATIVE_SLOPE, PATCH_SIZE, PATCH_SIZE), *downsamplers
        ),
        *(create_conv_block(*pair, NEGATIVE_SLOPE, stride=2) for pair in pairwise(widths[:3])),
        create_conv_block(widths[2], widths[3], NEGATIVE_SLOPE, kernel_size=1),
    ]
    return zip(blocks, map(CodeHead, widths, grids), strict=True)


class DecoderBlocks(nn.Module):
    """Eq. 4, from (n, LEVEL_COUNT, CODES_PER_LEVEL) to four channels at least the canvas's size."""

    def __init__(self, widths: tuple[int, ...], canvas: Canvas) -> None:
        super().__init__()
        (halvings, grids), z1_width = compute_grid_sizes(canvas), widths[0]
        # z4 needs no grid: it is concatenated with z3 as a vector.
        self.top = nn.Sequential(nn.Linear(CODES_PER_LEVEL, widths[3]), nn.ReLU())
        self.coarse = nn.Sequential(
            CodeGrid(widths[3] + CODES_PER_LEVEL, widths[2], grids[2], hidden_features=widths[3]),
            create_conv_block(widths[2], widths[2], 0, kernel_size=1),
        )
        self.rises, self.spreads, self.blocks = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for level, upsampled_width in enumerate((-(-2 * z1_width // 3), widths[1])):
            self.rises.append(_create_upsampler(widths[level + 1], upsampled_width))
            self.spreads.append(CodeGrid(CODES_PER_LEVEL, CODE_CHANNELS, grids[level]))
            self.blocks.append(create_conv_block(upsampled_width + CODE_CHANNELS, widths[level], 0))
        self.paint = nn.Sequential()
        for _ in range(halvings):
            self.paint += nn.Sequential(
                _create_upsampler(z1_width, z1_width // 2),
                create_conv_block(z1_width // 2, z1_width, 0),
            )
        self.paint += nn.Sequential(
            nn.Conv2d(z1_width, 2 * z1_width, 1),
            nn.ReLU(inplace=True),
            _create_upsampler(2 * z1_width, 4, PATCH_SIZE),
        )

    def forward(self, codes: Tensor) -> Tensor:
        maps = self.coarse(torch.cat([self.top(codes[:, 3]), codes[:, 2]], 1))
        for level in (1, 0):
            code_maps = self.spreads[level](codes[:, level])
            maps = self.blocks[level](concatenate_feature_maps(self.rises[level](maps), code_maps))
        return self.paint(maps)
