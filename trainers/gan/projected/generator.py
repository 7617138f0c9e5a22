"""A generator of gated convolutions, after FastGAN (Liu et al. 2021)."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainers.gan.latents import Latents, concatenate_latents
from trainers.gan.settings import GanSettings
from trainers.images import Canvas, crop_and_fill_alpha, crop_images

STYLE_SIZE, NEGATIVE_SLOPE = 256, 0.2
FIRST_NOISE_SCALE = 3.0
FIRST_GRID_SIDE, MAX_WIDTH_MULTIPLE = 5.5, 8
OUTPUT_MARGIN = 0.05
"""The output extends this far beyond 0..1, so that black and white need no infinite logit."""


class _UpsamplingBlock(nn.Module):
    """Doubles the resolution. The style vector scales each output channel."""

    def __init__(self, in_channels: int, out_channels: int, grid_size: tuple[int, int]) -> None:
        super().__init__()
        self.grid_size = grid_size
        self.convolution = nn.Conv2d(in_channels, 2 * out_channels, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(2 * out_channels)
        # In aligned images, each position has its own anatomy.
        self.position_bias = nn.Parameter(torch.zeros(1, 2 * out_channels, *grid_size))
        self.excitation = nn.Linear(STYLE_SIZE, out_channels)

    def forward(self, maps: Tensor, style: Tensor) -> Tensor:
        maps = crop_images(functional.interpolate(maps, scale_factor=2), *self.grid_size)
        maps = functional.glu(self.norm(self.convolution(maps)) + self.position_bias, 1)
        return maps * (2 * self.excitation(style).sigmoid())[..., None, None]


class GatedGenerator(nn.Module):
    """Generates the difference of an image's logits from those of the mean image."""

    def __init__(self, settings: GanSettings, canvas: Canvas) -> None:
        super().__init__()
        self.canvas, self.category_count = canvas, settings.categories
        side = math.sqrt(canvas.height * canvas.width)
        depths = range(max(2, round(math.log2(side / FIRST_GRID_SIDE))), 0, -1)
        widths = [settings.width * min(2 ** (depth - 1), MAX_WIDTH_MULTIPLE) for depth in depths]
        self.grid_size, *grid_sizes = map(canvas.get_downsampled_size, depths)
        # The anchors' noise is in descending order of variance, so the first values matter most.
        ranks = torch.arange(settings.noise) + 3
        self.noise_scales = nn.Buffer(FIRST_NOISE_SCALE * 3 / ranks, persistent=False)
        self.mapping = nn.Sequential(
            nn.Linear(settings.noise + settings.categories + settings.continuous, STYLE_SIZE),
            nn.LeakyReLU(NEGATIVE_SLOPE),
            nn.Linear(STYLE_SIZE, STYLE_SIZE),
            nn.LeakyReLU(NEGATIVE_SLOPE),
        )
        self.projection = nn.Linear(STYLE_SIZE, widths[0] * math.prod(self.grid_size))
        self.blocks = nn.ModuleList(
            _UpsamplingBlock(*channels, grid_size)
            for channels, grid_size in zip(pairwise(widths), grid_sizes, strict=True)
        )
        self.output = nn.Conv2d(widths[-1], 4 * 4, 3, padding=1, bias=False)
        # Equal initial weights for the four sub-pixels prevent a chequerboard pattern.
        self.output.weight.data = self.output.weight.data[:4].repeat_interleave(4, 0)
        self.mean_logits = nn.Buffer(torch.zeros(4, canvas.height, canvas.width))

    def set_mean_image(self, mean_image: Tensor) -> None:
        """Centre the output on the (4, h, w) `mean_image`."""
        values = (mean_image.clamp(0.03, 0.97) + OUTPUT_MARGIN) / (1 + 2 * OUTPUT_MARGIN)
        self.mean_logits.copy_(values.logit())

    def forward(self, noise: Tensor, category: Tensor, continuous: Tensor) -> Tensor:
        latents = Latents(noise * self.noise_scales, category, continuous)
        style = self.mapping(concatenate_latents(latents, self.category_count))
        maps = functional.leaky_relu(self.projection(style), NEGATIVE_SLOPE)
        maps = maps.unflatten(1, (*self.grid_size, -1)).permute(0, 3, 1, 2)
        for block in self.blocks:
            maps = block(maps, style)
        logits = functional.pixel_shuffle(self.output(maps), 2)
        logits = crop_images(logits, self.canvas.height, self.canvas.width) + self.mean_logits
        images = logits.sigmoid() * (1 + 2 * OUTPUT_MARGIN) - OUTPUT_MARGIN
        return crop_and_fill_alpha(images, self.canvas)
