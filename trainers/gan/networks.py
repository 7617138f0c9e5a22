"""Create the networks of the architecture that gan.architecture selects."""

from torch import nn

from trainers.gan.dcgan import DcganDiscriminator, DcganGenerator
from trainers.gan.projected.discriminators import PixelDiscriminator
from trainers.gan.projected.generator import GatedGenerator
from trainers.gan.settings import GanSettings
from trainers.images import Canvas


def create_generator(settings: GanSettings, canvas: Canvas) -> nn.Module:
    """Return a network from the fields of `Latents` to (n, 4, h, w) images in -0.05..1.05."""
    return (GatedGenerator if settings.is_projected else DcganGenerator)(settings, canvas)


def create_discriminator(settings: GanSettings, canvas: Canvas) -> nn.Module:
    """Return a network from (n, 4, h, w) images to D's logits and Q's two predictions."""
    return (PixelDiscriminator if settings.is_projected else DcganDiscriminator)(settings, canvas)
