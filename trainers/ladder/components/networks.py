"""An encoder and a decoder whose convolutional blocks correct MLPs on principal components."""

import torch
from torch import Tensor, nn

from catalog.codes import CODES_PER_LEVEL, LEVEL_COUNT
from trainers.images import Canvas, crop_and_fill_alpha
from trainers.ladder.blocks.layers import (
    CodeRotation,
    create_constant,
    create_conv_block,
    disable_autocast,
)
from trainers.ladder.components.basis import ComponentProjection, ComponentSynthesis
from trainers.ladder.encoder import LadderEncoder
from trainers.ladder.settings import LadderSettings

CODE_COUNT = LEVEL_COUNT * CODES_PER_LEVEL
HIDDEN_FEATURES, INITIAL_MLP_GAIN, INITIAL_BLOCK_GAIN = 256, 0.1, 0.03


class ResidualMlp(nn.Module):
    """A linear map plus two hidden layers. It is trained before the blocks, and then frozen."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features, bias=False)
        self.hidden = nn.Sequential(
            nn.Linear(in_features, HIDDEN_FEATURES),
            nn.SiLU(),
            nn.Linear(HIDDEN_FEATURES, HIDDEN_FEATURES),
            nn.SiLU(),
        )
        self.output = nn.Linear(HIDDEN_FEATURES, out_features)
        self.output.weight.data *= INITIAL_MLP_GAIN
        self.output.bias.data.zero_()
        self.requires_grad_(False)

    def forward(self, inputs: Tensor, dropout_mask: Tensor | float = 1) -> Tensor:
        return self.linear(inputs) + self.output(self.hidden(inputs) * dropout_mask)


class BlockGain(nn.Module):
    """Scales the blocks' residual. In evaluation mode it is zero unless `is_enabled` is 1."""

    def __init__(self, initial_gain: Tensor) -> None:
        super().__init__()
        self.gain, self.is_enabled = nn.Parameter(initial_gain), nn.Buffer(torch.ones(()))

    def forward(self, residual: Tensor) -> Tensor:
        return residual * (self.gain if self.training else self.gain * self.is_enabled)


class ComponentEncoder(LadderEncoder):
    """An MLP on the image's coefficients, plus a residual from each level's block."""

    def __init__(self, settings: LadderSettings, canvas: Canvas) -> None:
        super().__init__(settings, canvas)
        self.projection = ComponentProjection(canvas, settings.components)
        self.coefficient_scales = create_constant(settings.components, value=1)
        self.mlp = ResidualMlp(settings.components, CODE_COUNT)
        self.gain = BlockGain(torch.zeros(LEVEL_COUNT, 1))

    def compute_feature_maps(self, images: Tensor) -> list[Tensor]:
        offsets = images - self.projection.mean + 0.5
        return super().compute_feature_maps(offsets.contiguous(memory_format=torch.channels_last))

    def compute_codes(self, images: Tensor, feature_maps: list[Tensor]) -> Tensor:
        with disable_autocast(images):
            codes = self.mlp(self.projection(images) / self.coefficient_scales)
        residual = self.gain(self.compute_unrotated_codes(feature_maps))
        return self.turn(codes.unflatten(1, (LEVEL_COUNT, CODES_PER_LEVEL)) + residual)


class _Refiner(nn.Module):
    """A two-level U-Net from (n, 4, h, w) images to a residual of the same shape.

    Its nonlinearities are local, so it can sharpen one marking and erase the trace of another.
    """

    def __init__(self, widths: tuple[int, ...], canvas: Canvas) -> None:
        super().__init__()
        fine_width, coarse_width = widths[:2]
        self.stem = create_conv_block(4, fine_width, 0, kernel_size=2, stride=2)
        grid_size = canvas.get_downsampled_size(1)
        self.position_bias = nn.Parameter(torch.zeros(1, fine_width, *grid_size))
        self.coarse = nn.Sequential(
            create_conv_block(fine_width, coarse_width, 0, stride=2),
            nn.Conv2d(coarse_width, 4 * fine_width, 1),
            nn.PixelShuffle(2),
        )
        self.fine = nn.Sequential(
            create_conv_block(fine_width, fine_width, 0),
            nn.Conv2d(fine_width, 4 * 4, 1),
            nn.PixelShuffle(2),
        )

    def forward(self, images: Tensor) -> Tensor:
        offsets = (images - 0.5).contiguous(memory_format=torch.channels_last)
        maps = self.stem(offsets) + self.position_bias
        return self.fine(maps + self.coarse(maps))


class ComponentDecoder(nn.Module):
    """An MLP from the codes to an image's coefficients, and convolutions that refine the image."""

    def __init__(self, settings: LadderSettings, canvas: Canvas) -> None:
        super().__init__()
        self.canvas, self.turn = canvas, CodeRotation()
        self.mlp = ResidualMlp(CODE_COUNT, settings.components)
        self.coefficient_scales = create_constant(settings.components, value=1)
        self.synthesis = ComponentSynthesis(canvas, settings.components)
        self.refiner = _Refiner(settings.widths, canvas)
        self.gain = BlockGain(torch.full((4, 1, 1), INITIAL_BLOCK_GAIN))

    def forward(self, codes: Tensor) -> Tensor:
        with disable_autocast(codes):
            coefficients = self.mlp(self.turn(codes).flatten(1)) * self.coefficient_scales
            images = self.synthesis(coefficients)
        return crop_and_fill_alpha(images + self.gain(self.refiner(images)), self.canvas)
