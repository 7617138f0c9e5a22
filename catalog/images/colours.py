"""Convert between sRGB, linear RGB and CIELAB."""

import numpy as np
import pyvips


def srgb_to_lab(colours: np.ndarray) -> np.ndarray:
    """Convert (n, 3) uint8 sRGB to float32 CIELAB, where a distance of 2 is just noticeable."""
    image = pyvips.Image.new_from_array(colours[None], interpretation="srgb")
    return image.colourspace("lab").numpy().reshape(-1, 3)


def lab_to_srgb(lab: np.ndarray) -> np.ndarray:
    """Convert (n, 3) CIELAB to (n, 3) uint8 sRGB, clipped to the sRGB gamut."""
    image = pyvips.Image.new_from_array(lab[None].astype(np.float32), interpretation="lab")
    return image.colourspace("srgb").numpy().reshape(-1, 3)


def srgb_to_linear(encoded: np.ndarray) -> np.ndarray:
    """Convert sRGB values in 0..1 to linear light (IEC 61966-2-1)."""
    power_segment = ((np.maximum(encoded, 0.04045) + 0.055) / 1.055) ** 2.4
    return np.where(encoded > 0.04045, power_segment, encoded / 12.92)


def linear_to_srgb(linear: np.ndarray) -> np.ndarray:
    """Convert linear light to sRGB values in 0..1 (IEC 61966-2-1)."""
    power_segment = 1.055 * np.maximum(linear, 0.0031308) ** (1 / 2.4) - 0.055
    return np.where(linear > 0.0031308, power_segment, linear * 12.92)


SRGB_TO_LINEAR_TABLE = srgb_to_linear(np.arange(256) / 255).astype(np.float32)
"""The linear value of each 8-bit sRGB value."""
