"""Settings of the InfoGAN."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from catalog.runtime.settings import Settings


class GanSettings(Settings):
    enabled: bool | Literal["auto"] = "auto"
    """`auto` trains the InfoGAN only to find categories where there are no labels, without
    pretraining the ladder. True is DHRL as published, and is implied by any pretraining setting.
    With false, the model has no generator and no InfoGAN categories."""
    architecture: Literal["projected", "dcgan"] = "projected"
    """`projected` learns from a few hundred images: its generator starts by reconstructing them,
    and its discriminators also see a pretrained network's features. The paper uses `dcgan`."""
    feature_network: str = "auto"
    """The pretrained network whose features the `projected` discriminators see, as a hub name, a
    local directory or `none`. `auto` is EfficientNet-Lite0 if backbone.name is a hub name, and
    otherwise the guide network, which needs no download."""
    size: int = Field(0, ge=0, le=512)
    """Generated images have about size × size pixels. 0 uses ladder.size, capped at 48 if
    gan.enabled is `auto`. Smaller images cost far less; the ladder upsamples them, and is not
    pretrained on them."""
    steps: int = Field(300, ge=1)
    """Training steps, each of which updates the discriminator and then the generator. Raise it if
    generated images are blurred or the report shows low coverage. `projected` first spends half as
    many steps, up to 1,000, on reconstruction, during which no progress is shown."""
    batch: int = Field(32, ge=2)
    """Real images per step, over all workers. Lower it to save memory; raise it on a GPU."""
    width: int = Field(16, ge=4)
    """Channels at the finest resolution, doubled at each downsampling. Raise it for more detail and
    variety; time grows with its square."""
    learning_rate: PositiveFloat = 1e-3
    """Adam's learning rate, doubled for the `projected` discriminators. Lower it if the GAN
    collapses to one image."""
    categories: int = Field(0, ge=0, le=1000)
    """Number of values of the categorical code: set it to the expected number of groups. 0 uses the
    number of known classes, or else 10."""
    continuous: int = Field(2, ge=1)
    """Number of continuous codes. Raise it to find more continuous traits within categories."""
    noise: int = Field(100, ge=1)
    """Noise dimensions, which model the variation that the codes do not. Rarely needs changing."""
    information_weight: NonNegativeFloat = 1.0
    """λ of Eq. 1, the weight of the mutual information loss. Raise it if the categories all look
    alike; 0 gives a plain GAN."""
    augment: bool = True
    """Augment the discriminator's inputs with translation, with cutout for `dcgan`, and with
    mirroring if the collection is symmetric. Keep it on below tens of thousands of images, to
    prevent memorisation."""
    generated: int = Field(4000, ge=2)
    """Images generated for pretraining the ladder. Raise it with ladder.pretrain_steps; each uses 4
    bytes per pixel on disk."""

    @property
    def is_projected(self) -> bool:
        return self.architecture == "projected"
