"""The paper's DCGAN, whose discriminator shares its convolutions with InfoGAN's Q head."""

import math

from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from trainers.gan.latents import Latents, concatenate_latents
from trainers.gan.settings import GanSettings
from trainers.images import Canvas, crop_and_fill_alpha


def _compute_widths(settings: GanSettings, canvas: Canvas) -> list[int]:
    """Return the channel count after each halving of the image, down to about 6 × 6."""
    halving_count = max(2, round(math.log2(math.sqrt(canvas.height * canvas.width) / 6)))
    return [settings.width * 2**halving for halving in range(halving_count)]


class DcganGenerator(nn.Module):
    def __init__(self, settings: GanSettings, canvas: Canvas) -> None:
        super().__init__()
        self.canvas, self.category_count = canvas, settings.categories
        widths = _compute_widths(settings, canvas)[::-1]
        self.grid_size = canvas.get_downsampled_size(len(widths))
        in_channels = settings.noise + settings.categories + settings.continuous
        self.spread = nn.Linear(in_channels, widths[0] * math.prod(self.grid_size), bias=False)
        self.layers = nn.Sequential()
        for width, next_width in zip(widths, [*widths[1:], 4], strict=True):
            self.layers += nn.Sequential(
                nn.BatchNorm2d(width),
                nn.ReLU(inplace=True),
                # Equivalent to a transposed convolution, but faster with few channels.
                nn.Conv2d(width, 4 * next_width, 3, padding=1),
                nn.PixelShuffle(2),
            )

    def forward(self, noise: Tensor, category: Tensor, continuous: Tensor) -> Tensor:
        """Return (n, 4, h, w) images in -0.05..1.05, so that pure white is reachable."""
        latents = Latents(noise, category, continuous)
        maps = self.spread(concatenate_latents(latents, self.category_count))
        maps = maps.unflatten(1, (*self.grid_size, -1)).permute(0, 3, 1, 2)
        return crop_and_fill_alpha(self.layers(maps).tanh() * 0.55 + 0.5, self.canvas)


class DcganDiscriminator(nn.Module):
    def __init__(self, settings: GanSettings, canvas: Canvas) -> None:
        super().__init__()
        self.head_sizes = [1, settings.categories, settings.continuous]
        widths = _compute_widths(settings, canvas)
        self.layers = nn.Sequential()
        for in_channels, width in zip([4, *widths[:-1]], widths, strict=True):
            self.layers.append(spectral_norm(nn.Conv2d(in_channels, width, 3, 2, 1)))
            self.layers.append(nn.LeakyReLU(0.2, inplace=True))
        grid_size = canvas.get_downsampled_size(len(widths))
        self.heads = nn.Linear(widths[-1] * math.prod(grid_size), sum(self.head_sizes))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return D's (n, 1) logit, Q's category logits and Q's estimate of the continuous codes."""
        outputs = self.heads(self.layers(images * 2 - 1).flatten(1)).float()
        realness, category, continuous = outputs.split(self.head_sizes, 1)
        return realness, category, continuous
