"""Settings of the ladder autoencoder."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator

from catalog.codes import CODES_PER_LEVEL, LEVEL_COUNT
from catalog.runtime.settings import Settings

PAPER_BANDWIDTHS = (
    *(1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1),
    *(1.0, 5.0, 10.0, 15.0, 20.0, 25.0, 30.0, 35.0),
    *(1e2, 1e3, 1e4, 1e5, 1e6),
)

ARCHITECTURE_SETTINGS = ("size", "blocks", "widths", "linear_heads", "components")
"""The settings that determine the shapes of the weights."""


class LadderSettings(Settings):
    enabled: bool = True
    """False disables DHRL, including the GAN. Use it for scenes and product photographs."""
    init: str = ""
    """A run or model directory whose ladder initialises training. Its image size and blocks are
    reused."""
    size: int = Field(48, ge=16, le=512)
    """Images have about size × size pixels, in the collection's aspect ratio. Raise it to resolve
    smaller markings; time and memory grow with its square."""
    blocks: Literal["slim", "paper"] = "slim"
    """`slim` is optimised for a CPU. `paper` has four convolutions per level, with spectral norm
    and squeeze-and-excitation, and needs a GPU."""
    widths: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt] = (48, 64, 96, 128)
    """Channels of the four levels, finest first. Raise them, with the steps, for a large and varied
    collection; time grows with their square."""
    linear_heads: bool = False
    """Start from principal components, to which the blocks add a residual. They reconstruct
    markings cheaply, but only for images registered to an atlas."""
    components: int = Field(0, ge=0, le=1024)
    """With `linear_heads`, the number of whole-image components, at least 40, that an MLP encodes
    into the codes. Raise it for closer reconstructions and a larger model. With 0, each level has
    ten components of one frequency band instead, which best preserves small markings."""
    solver: Literal["auto", "closed", "sgd"] = "auto"
    """`closed` fits the linear heads of each frequency band in closed form, with `components=0` on
    an atlas, and trains nothing; it has no effect where `linear_heads` is false. `sgd` trains for
    `steps`. `auto` is `closed` on an atlas of specimens that share small markings, unless you set
    `steps` or `init`, and `sgd` otherwise."""
    pretrain_steps: int = Field(300, ge=0)
    """Pretraining steps on generated images. Raise it if pretraining wins its trial by a wide
    margin; 0 disables pretraining."""
    trial_steps: int = Field(150, ge=0)
    """Steps on real images after which the ladders with and without pretraining are compared. Raise
    it for a more reliable comparison; 0 skips both trials and always uses pretraining."""
    steps: int = Field(2500, ge=1)
    """Training steps on real images. Raise it if validation PSNR is still rising at the end."""
    batch: int = Field(32, ge=2)
    """Images per step, over all workers. Lower it to save memory, but the MMD and guide losses
    compare images within a batch, and weaken below about 16."""
    learning_rate: PositiveFloat = 3e-3
    """The peak learning rate, between a warm-up and a linear decay. Lower it if training repeatedly
    rolls back to a checkpoint."""
    optimiser: Literal["muon", "adam"] = "muon"
    """`muon` updates weight matrices with Muon at twice the learning rate and other parameters with
    Adam, and needs fewer steps. The paper uses `adam`."""
    pixel_weight: NonNegativeFloat = 4e3
    """β of Eq. 8, the weight of the squared error averaged over pixels, channels and images. Raise
    it for closer reconstructions of similar specimens, at the expense of the other losses."""
    detail_weight: NonNegativeFloat = 0.0
    """The weight of the squared error of fine markings' contrast inside the body. Raise it if small
    markings matter more than broad colour, which `pixel_weight` favours."""
    perceptual_weight: NonNegativeFloat = 0.0
    """α of Eq. 8, the weight of the squared Gram matrix differences, summed within a layer and
    averaged over layers. Above 0 it favours correct texture over correct position; a GPU is
    recommended."""
    perceptual_network: str = "timm/vgg16.tv_in1k"
    """The perceptual loss's convolutional network, as a hub name or local directory, loaded only if
    α is above 0. A smaller network is faster, and needs a different α."""
    mmd_weight: NonNegativeFloat = 4.0
    """λ of Eq. 11, the weight of the MMD summed over kernels and levels. Raise it if random codes
    decode to implausible specimens; lower it for closer reconstructions."""
    bandwidths: tuple[PositiveFloat, ...] = Field(PAPER_BANDWIDTHS, min_length=1)
    """σ² of each MMD kernel. The values from 1 to 35 matter most; tune them with a sweep."""
    scale_weight: NonNegativeFloat = 1e3
    """The weight of the penalty on a level's changes outside its spatial frequency band. Raise it
    if the report's levels are not ordered from fine to coarse. The paper has no such loss."""
    code_noise: NonNegativeFloat = 0.0
    """The standard deviation of z around μ in training: 1 in Eq. 3, 0 in the authors' code. Raise
    it for smoother interpolation between specimens, and blurrier reconstructions."""
    salt_and_pepper: float = Field(0.0, ge=0, lt=1)
    """The fraction of the encoder's input pixels set to black or white in training. Raise it if the
    photographs have dust or highlights that the codes should ignore."""
    mirror: bool = True
    """Also train on mirror images, if the collection is left-right symmetric. Turn it off to study
    a consistent difference between the sides."""
    augment_below: int = Field(3500, ge=0)
    """With fewer training images than this, they are warped and recoloured, more strongly the fewer
    there are. Raise it if validation PSNR falls while the loss improves; 0 disables it."""
    recombined: float = Field(0.0, ge=0, le=1)
    """The fraction of training images mixed with regions and frequency bands of a second specimen.
    Use it only with an atlas. Raise it if validation PSNR falls while the loss improves."""
    guide_weight: NonNegativeFloat = 8.0
    """The weight of the guide loss, which matches each image's neighbours by code to its neighbours
    in a pretrained network. Raise it for codes that separate classes, at some cost in PSNR; 0
    disables it."""
    guide: str = ""
    """The guide loss's network, as a hub name or local directory, if not the backbone. It also
    evaluates the GAN. With backbone.name=ladder, none is used."""

    @field_validator("components")
    @classmethod
    def _check_component_count(cls, count: int) -> int:
        if 0 < count < LEVEL_COUNT * CODES_PER_LEVEL:
            raise ValueError(f"it must be 0, or at least {LEVEL_COUNT * CODES_PER_LEVEL}")
        return count

    @property
    def is_closed_form(self) -> bool:
        return self.solver == "closed" and self.linear_heads

    @property
    def uses_components(self) -> bool:
        return self.linear_heads and self.components > 0

    @property
    def uses_pixel_band_loss(self) -> bool:
        """Whether `scale_weight` applies to decoded images, instead of to their coefficients."""
        return self.scale_weight > 0 and not self.uses_components

    @property
    def finetune_steps(self) -> int:
        """The step count. The closed form runs one, so that the loop validates and saves it."""
        return 1 if self.is_closed_form else self.steps
