"""Define the calibration settings."""

from typing import Literal

from catalog.runtime.settings import Settings


class CalibrationSettings(Settings):
    """How photographs are colour-corrected, scaled and split into objects."""

    standard: str = ""
    """`colorchecker`, which is detected automatically, or a table of reference patch colours."""
    patches: str = ""
    """Landmarks on the standard's patches in each photograph, unless its table has x and y."""
    scale: str = ""
    """Pixels per millimetre, a column of such values, FILE.tps:UNIT, or ruler:TICK (ruler:1mm)."""
    objects: Literal["largest", "each"] = "largest"
    """`each` makes every object on a plain background an item, as for detached wings."""
