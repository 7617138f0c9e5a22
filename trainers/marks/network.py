"""A small U-Net (Ronneberger et al. 2015) that classifies each pixel as mark or not."""

import torch
from torch import Tensor, nn
from torch.nn import functional

CHANNEL_WIDTHS = (12, 24, 40, 48)


def _make_conv_block(input_channels: int, output_channels: int) -> nn.Sequential:
    convolution = nn.Conv2d(input_channels, output_channels, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(output_channels), nn.ReLU())


class MarkNetwork(nn.Module):
    """Maps (n, c, h, w) inputs to (n, k, h, w) logits. h and w must be multiples of 8."""

    def __init__(self, input_channels: int, output_channels: int) -> None:
        super().__init__()
        self.down = nn.ModuleList(
            nn.Sequential(_make_conv_block(input_width, width), _make_conv_block(width, width))
            for input_width, width in zip(
                (input_channels, *CHANNEL_WIDTHS), CHANNEL_WIDTHS, strict=False
            )
        )
        self.up = nn.ModuleList(
            _make_conv_block(coarse + fine, fine)
            for coarse, fine in zip(CHANNEL_WIDTHS[::-1], CHANNEL_WIDTHS[-2::-1], strict=False)
        )
        self.head = nn.Conv2d(CHANNEL_WIDTHS[0], output_channels, 1)
        assert self.head.bias is not None
        nn.init.constant_(self.head.bias, -2)

    def forward(self, planes: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for block in self.down:
            planes = block(functional.avg_pool2d(planes, 2) if skips else planes)
            skips.append(planes)
        for layer, skip in zip(self.up, skips[-2::-1], strict=True):
            planes = layer(torch.cat([functional.interpolate(planes, scale_factor=2.0), skip], 1))
        return self.head(planes)
