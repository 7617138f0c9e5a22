"""The user settings of atlas training and registration."""

from typing import Literal

from pydantic import Field

from catalog.runtime.settings import Settings

WarpFreedom = Literal["affine", "coarse", "fine"]


class AtlasSettings(Settings):
    enabled: bool = True
    """Train an atlas (a common body map) and register every specimen to it. A collection with no
    common body plan gets no atlas. With false, the codes also keep backgrounds and positions."""
    backbone: str = "auto"
    """The network whose patch features locate body parts, as a hub name or local directory, or
    `none` to use only outlines and pixels. `auto` is DINOv2-small, unless backbone.name needs no
    download."""
    landmarks: str = ""
    """A TPS or CSV file, or a directory of STEM.txt files, with landmarks for some photographs."""
    region: str = ""
    """A mask painted on the atlas image. The model then sees only that region of the body."""
    freedom: Literal["auto"] | WarpFreedom = "auto"
    """How much a warp may deform. `coarse` aligns the outline, body parts and thin lines; `fine`
    also aligns individual spots. `auto` is `fine` only if the specimens share their markings."""
    remove_light: Literal["auto"] | bool = "auto"
    """With true, recolour each specimen to the collection's mean colour. This removes colour casts
    and exposure, but also real differences in overall colour. `auto` and false never recolour."""
    sample: int = Field(96, ge=8)
    """The number of photographs that the atlas is trained on."""
    shapes: int = Field(12, ge=1, le=64)
    """The number of principal components that describe a specimen's shape."""
