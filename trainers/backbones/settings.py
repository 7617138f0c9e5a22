"""Settings of the pretrained network that extracts image features."""

from typing import Literal

from pydantic import Field

from catalog.runtime.settings import Settings
from trainers.backbones.registry import RESNET

LADDER_BACKBONE = "ladder"


class BackboneSettings(Settings):
    name: str = RESNET
    """A hub name or local directory. facebook/dinov2-small is more accurate and about three times
    as slow; `ladder` uses the ladder encoder's features and downloads nothing."""
    size: int = Field(224, ge=32, le=1024)
    """Input images have about size × size pixels, and at most twice their original width and
    height. Raise it for small objects; time grows with its square."""
    precision: Literal["fp32", "int8"] = "fp32"
    """`int8` is faster and a quarter of the size, for both fitting and queries."""
