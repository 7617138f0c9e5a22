"""The ladder autoencoder: its decoder (Eq. 4), and the variants with linear heads.

Attribute names are stored state-dict keys: `turn` is the code rotation, `descent` the decoder
blocks, and `ground` the mean image.
"""

import math

import torch
from torch import Tensor, nn

from catalog.codes import LEVEL_COUNT
from trainers.images import Canvas, crop_and_fill_alpha, crop_images
from trainers.ladder.blocks import linear
from trainers.ladder.blocks.layers import CodeRotation, disable_autocast
from trainers.ladder.blocks.pyramid import MatrixResize
from trainers.ladder.components.networks import ComponentDecoder, ComponentEncoder
from trainers.ladder.encoder import BLOCK_MODULES, LadderEncoder
from trainers.ladder.settings import LadderSettings

MAX_SLIM_BLOCK_PIXELS = 4800


class LadderDecoder(nn.Module):
    """Convolutional blocks whose output is added to a learned mean image."""

    def __init__(self, settings: LadderSettings, canvas: Canvas) -> None:
        super().__init__()
        self.canvas, self.turn = canvas, CodeRotation()
        self.descent = BLOCK_MODULES[settings.blocks].DecoderBlocks(settings.widths, canvas)
        # Initialised to the mean image, so that the blocks model only the residual.
        self.ground = nn.Parameter(torch.full((1, 4, canvas.height, canvas.width), 0.5))

    def forward(self, codes: Tensor) -> Tensor:
        """Decode (n, LEVEL_COUNT, CODES_PER_LEVEL) codes to unclamped (n, 4, h, w) images."""
        residual = self.descent(self.turn(codes))
        residual = crop_images(residual, self.canvas.height, self.canvas.width)
        return crop_and_fill_alpha(self.ground.add(residual, alpha=0.25), self.canvas)


def _get_block_canvas(settings: LadderSettings, canvas: Canvas) -> Canvas:
    """Return the smaller canvas of the blocks, when the linear heads model the finest detail."""
    max_pixels = MAX_SLIM_BLOCK_PIXELS if settings.blocks == "slim" else math.inf
    scale = min(1, (max_pixels / (canvas.height * canvas.width)) ** 0.5)
    height, width = (4 * max(2, round(side * scale / 4)) for side in (canvas.height, canvas.width))
    return Canvas(height, width, canvas.is_opaque)


class LinearHeadEncoder(LadderEncoder):
    """Linear heads plus a residual from the blocks, whose gain is initialised to zero."""

    def __init__(self, settings: LadderSettings, canvas: Canvas) -> None:
        super().__init__(settings, block_canvas := _get_block_canvas(settings, canvas))
        image_size = canvas.height, canvas.width
        block_size = block_canvas.height, block_canvas.width
        self.linear = linear.LinearEncoder(image_size)
        self.shrink = MatrixResize(image_size, block_size, 0.4 * image_size[1] / block_size[1])
        self.gain = nn.Parameter(torch.zeros(LEVEL_COUNT, 1))

    def compute_feature_maps(self, images: Tensor) -> list[Tensor]:
        images = self.shrink(images).contiguous(memory_format=torch.channels_last)
        return super().compute_feature_maps(images)

    def compute_codes(self, images: Tensor, feature_maps: list[Tensor]) -> Tensor:
        with disable_autocast(images):
            linear_codes = self.linear(images)
        return self.turn(linear_codes + self.gain * self.compute_unrotated_codes(feature_maps))


class LinearHeadDecoder(nn.Module):
    """Linear heads plus a residual from the blocks, whose gain is initialised to zero."""

    def __init__(self, settings: LadderSettings, canvas: Canvas) -> None:
        super().__init__()
        block_canvas = _get_block_canvas(settings, canvas)
        self.canvas, self.block_canvas, self.turn = canvas, block_canvas, CodeRotation()
        image_size = canvas.height, canvas.width
        block_size = block_canvas.height, block_canvas.width
        self.descent = BLOCK_MODULES[settings.blocks].DecoderBlocks(settings.widths, block_canvas)
        self.linear = linear.LinearDecoder(image_size)
        self.grow = MatrixResize(block_size, image_size)
        self.gain = nn.Parameter(torch.zeros(4, 1, 1))

    def forward(self, codes: Tensor) -> Tensor:
        codes = self.turn(codes)
        height, width = self.block_canvas.height, self.block_canvas.width
        residual = crop_images(self.descent(codes), height, width) * self.gain
        with disable_autocast(codes):
            planes = self.linear(codes) + self.grow(residual.float())
        return crop_and_fill_alpha(linear.composite_log_planes(planes), self.canvas)


class LadderAutoencoder(nn.Module):
    """The encoder and decoder that `settings.linear_heads` and `settings.components` select."""

    def __init__(self, settings: LadderSettings, canvas: Canvas) -> None:
        super().__init__()
        self.encoder: LadderEncoder
        self.decoder: LadderDecoder | LinearHeadDecoder | ComponentDecoder
        if settings.uses_components:
            self.encoder = ComponentEncoder(settings, canvas)
            self.decoder = ComponentDecoder(settings, canvas)
        elif settings.linear_heads:
            self.encoder = LinearHeadEncoder(settings, canvas)
            self.decoder = LinearHeadDecoder(settings, canvas)
        else:
            self.encoder = LadderEncoder(settings, canvas)
            self.decoder = LadderDecoder(settings, canvas)

    @torch.no_grad()
    def initialise_from_data(self, examples: Tensor, iter_batches: linear.BatchFactory) -> None:
        """Set the mean image from (n, 4, h, w) `examples`, or fit the band heads."""
        if isinstance(self.decoder, LadderDecoder):
            self.decoder.ground.copy_(examples.mean(0))
        elif isinstance(self.decoder, LinearHeadDecoder):
            assert isinstance(self.encoder, LinearHeadEncoder)
            self.encoder.linear.fit_components(iter_batches)
            self.decoder.linear.fit_least_squares(iter_batches, self.encoder.linear)

    def forward(
        self, images: Tensor, noise: Tensor, swapped_levels: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the codes of (n, 3, h, w) `images`, and their (n, 4, h, w) reconstructions.

        `noise`, (n, LEVEL_COUNT, CODES_PER_LEVEL), is added to the decoder's input. If the
        (LEVEL_COUNT, 1) bool `swapped_levels` is given, n / 2 more reconstructions are appended:
        the first image of each pair, with those levels' codes from the second.
        """
        codes = self.encoder(images)
        z = codes + noise
        if swapped_levels is not None:
            z = torch.cat([z, torch.where(swapped_levels, z[1::2], z[:-1:2])])
        return codes, self.decoder(z)
