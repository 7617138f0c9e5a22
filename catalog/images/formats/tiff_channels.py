"""Interpret TIFF samples as colour, alpha or unused channels."""

import re
from typing import Any

import numpy as np
import pyvips
from PIL import Image

from catalog.images.formats.base import (
    UnsupportedImageError,
    array_to_vips,
    scale_to_full_range,
    unpremultiply_alpha,
)

WHITE_IS_ZERO, GREY, RGB, PALETTE, CMYK, YCBCR, LAB, ICC_LAB = 0, 1, 2, 3, 5, 6, 8, 9
PREMULTIPLIED, ALPHA = 1, 2
JPEG = 7
_CHANNELS = {WHITE_IS_ZERO: 1, GREY: 1, PALETTE: 1, RGB: 3, YCBCR: 3, LAB: 3, ICC_LAB: 3, CMYK: 4}


def convert_page_samples(
    samples: np.ndarray, page: Any, bits: int | None, shrink: int, warnings: set[str]
) -> pyvips.Image:
    """Convert the (h, w, c) `samples` of `page` to a libvips image, adding to `warnings`.

    `bits` is the number of significant bits in 16-bit samples, if declared. CIELAB without alpha is
    downscaled by the factor `shrink`.
    """
    photometric, channel_count = page.photometric, samples.shape[2]
    if _CHANNELS.get(photometric, channel_count + 1) > channel_count:
        raise UnsupportedImageError("its colours are not grey, RGB, CMYK or CIELAB; save it as RGB")
    colour_count = _CHANNELS[photometric]
    # A single extra sample with no declared type is conventionally alpha.
    extra_types = page.extrasamples or (ALPHA,) * (channel_count == colour_count + 1)
    extras = enumerate(extra_types, colour_count)
    alpha_indices = [index for index, code in extras if code in (PREMULTIPLIED, ALPHA)][:1]
    extra_indices = range(colour_count, channel_count)
    if unused := ", ".join(str(index + 1) for index in extra_indices if index not in alpha_indices):
        warnings.add(f"channels that are neither colour nor alpha are not used ({unused})")
    if photometric == PALETTE:
        # Some writers store 8-bit colours in the 16-bit colour map.
        lut = page.colormap.T >> (8 if page.colormap.max() > 255 else 0)
        image = array_to_vips(lut.astype(np.uint8)[samples[..., 0].astype(np.uint16)])
    else:
        colours = scale_to_full_range(samples[..., :colour_count], int(np.max(page.bitspersample)))
        if photometric == WHITE_IS_ZERO:
            if bits and bits < 16 and colours.max() < 2**bits:
                colours = 2**bits - 1 - colours
            else:
                colours = ~colours
        # The JPEG decoder has already converted YCbCr to RGB.
        if photometric == YCBCR and page.compression != JPEG:
            ycbcr = Image.frombytes("YCbCr", colours.shape[1::-1], colours.tobytes())
            colours = np.array(ycbcr.convert("RGB"))
        if photometric in (LAB, ICC_LAB):
            image = _convert_lab_to_srgb(colours, photometric, 1 if alpha_indices else shrink)
        else:
            image = array_to_vips(colours, colour_count)
    if not alpha_indices:
        return image
    alpha = scale_to_full_range(samples[..., alpha_indices], page.bitspersample)
    if image.format == "uchar" and alpha.itemsize > 1:
        alpha = (alpha >> 8).astype(np.uint8)
    image = image.bandjoin(array_to_vips(alpha))
    is_premultiplied = extra_types[alpha_indices[0] - colour_count] == PREMULTIPLIED
    return unpremultiply_alpha(image) if is_premultiplied else image


def _convert_lab_to_srgb(lab: np.ndarray, photometric: int, shrink: int) -> pyvips.Image:
    """Convert D50 `lab` to sRGB. CIELAB stores a and b signed; ICCLAB adds half their range."""
    max_value, unit = np.iinfo(lab.dtype).max, 256 ** (lab.itemsize - 1)
    lab = lab ^ np.array([0, 128 * unit, 128 * unit], lab.dtype) if photometric == LAB else lab
    gains = [100 / max_value, 1 / unit, 1 / unit]
    image = pyvips.Image.new_from_array(lab).linear(gains, [0, -128, -128])
    return image.shrink(shrink, shrink).copy(interpretation="lab").icc_export(output_profile="srgb")


def composite_channels(
    planes: np.ndarray, bits: int, file: Any, warnings: set[str]
) -> pyvips.Image:
    """Sum the (h, w, c) `planes`, of depth `bits`, into an RGB image, adding to `warnings`.

    Use the channel colours in the ImageJ or OME metadata of `file`, or else red, green and blue.
    """
    planes, channel_count = scale_to_full_range(planes, bits), planes.shape[2]
    luts = (file.imagej_metadata or {}).get("LUTs", [])
    ome_values = re.findall(r'<Channel [^<>]*Color="(-?\d+)"', file.ome_metadata or "")
    ome_colours = [[*(int(rgba) % 2**32).to_bytes(4)[:3]] for rgba in ome_values[:channel_count]]
    colours = [lut[:, -1] for lut in luts] or ome_colours
    tints = np.array(colours, np.float32) / 255
    if len(tints) == channel_count and np.ptp(tints, axis=0).any():
        warnings.add(f"its {channel_count} channels are composited in their declared colours")
    else:
        tints = np.eye(channel_count, 3, dtype=np.float32)
        suffix = f"; the other {channel_count - 3} are not used" if channel_count > 3 else ""
        warnings.add(f"its channels are read as red, green and blue{suffix}")
    return array_to_vips((planes @ tints).clip(0, np.iinfo(planes.dtype).max).astype(planes.dtype))
