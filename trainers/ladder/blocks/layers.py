"""Layers shared by the ladder's architectures."""

import math
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from catalog.codes import CODES_PER_LEVEL, LEVEL_COUNT

NEGATIVE_SLOPE = 0.2
CODE_CHANNELS = 8
GridSize = tuple[int, int]


def create_conv_block(
    in_channels: int,
    out_channels: int,
    negative_slope: float,
    kernel_size: int = 3,
    stride: int = 1,
) -> nn.Sequential:
    """Return a convolution, batch norm and (leaky) ReLU, unpadded if `kernel_size == stride`."""
    padding = 0 if kernel_size == stride else kernel_size // 2
    activation = (
        nn.LeakyReLU(negative_slope, inplace=True) if negative_slope else nn.ReLU(inplace=True)
    )
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), activation)


class CodeHead(nn.Module):
    """μ of Eq. 3, scaled so that its effective learning rate does not grow with the input size."""

    def __init__(
        self, channels: int, grid_size: GridSize, code_count: int = CODES_PER_LEVEL
    ) -> None:
        super().__init__()
        self.linear = nn.Linear(channels * math.prod(grid_size), code_count)
        self.scale = min(1.0, 16 / math.sqrt(self.linear.in_features))
        self.linear.weight.data /= self.scale

    def forward(self, feature_maps: Tensor) -> Tensor:
        # Flatten in channels-last order, which is the memory order.
        return self.linear(feature_maps.permute(0, 2, 3, 1).flatten(1)) * self.scale


class CodeGrid(nn.Sequential):
    """V of Eq. 4: an MLP from (n, in_features) to (n, channels, *grid_size)."""

    def __init__(
        self, in_features: int, channels: int, grid_size: GridSize, hidden_features: int = 64
    ) -> None:
        super().__init__(
            nn.Linear(in_features, hidden_features),
            nn.ReLU(),
            nn.Linear(hidden_features, channels * math.prod(grid_size)),
            nn.Unflatten(1, (*grid_size, channels)),
        )

    def forward(self, codes: Tensor) -> Tensor:
        return super().forward(codes).permute(0, 3, 1, 2)


def concatenate_feature_maps(upsampled_maps: Tensor, code_maps: Tensor) -> Tensor:
    """Concatenate as in Eq. 4, cropping the extra row or column from upsampling an odd size."""
    height, width = code_maps.shape[2:]
    return torch.cat([upsampled_maps[..., :height, :width], code_maps], 1)


class CodeRotation(nn.Module):
    """Rotates each level's codes by `axes`, which `order_codes` sets after training."""

    def __init__(self) -> None:
        super().__init__()
        self.axes = nn.Buffer(torch.eye(CODES_PER_LEVEL).repeat(LEVEL_COUNT, 1, 1))

    def forward(self, codes: Tensor) -> Tensor:
        return (codes[..., None] * self.axes).sum(2)


def create_constant(*shape: int, value: float = 0) -> nn.Parameter:
    """Return a frozen parameter, which, unlike a buffer, DDP does not broadcast at every step."""
    return nn.Parameter(torch.full(shape, value, dtype=torch.float32), requires_grad=False)


def disable_autocast(inputs: Tensor) -> AbstractContextManager:
    """Disable autocast: bf16 would round away the small differences that linear heads need."""
    device_type = inputs.device.type
    is_enabled = not inputs.is_meta and torch.is_autocast_enabled(device_type)
    return torch.autocast(device_type, enabled=False) if is_enabled else nullcontext()
