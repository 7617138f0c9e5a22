"""Encode a sample image in the file formats that cameras and laboratories use."""

import io
from pathlib import Path

import imagecodecs
import numpy as np
import pyvips
import tifffile
from PIL import Image
from scipy import ndimage

from catalog.images.codec import Photo
from catalog.images.colours import srgb_to_linear
from catalog.images.pixels import composite_uint8_on_white

SAMPLE_FILES_DIRECTORY = Path(__file__).parent / "catalog" / "images" / "saved"
_NOISE = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(64, 96, 3)), (6, 6, 0))
SAMPLE_RGB = np.uint8(30 + 200 * (_NOISE - _NOISE.min()) / np.ptp(_NOISE))
SAMPLE_RGB_16BIT = SAMPLE_RGB.astype(np.uint16) * 257
XYZ_TO_SRGB = 32406, -15372, -4986, -9689, 18758, 415, 557, -2040, 10570


def decode_rgb(data):
    return composite_uint8_on_white(Photo.from_bytes(data, "x").decode_rgba()).astype(int)


def encode_with_pillow(image_format, pixels=SAMPLE_RGB, mode=None, **options):
    image = Image.fromarray(pixels).convert(mode, palette=Image.Palette.ADAPTIVE)
    image.save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def encode_with_vips(suffix, pixels=SAMPLE_RGB, colour_space="srgb"):
    image = pyvips.Image.new_from_array(pixels, interpretation="srgb")
    return image.colourspace(colour_space).write_to_buffer(suffix)


def encode_tiff(pixels=SAMPLE_RGB, **options):
    tifffile.imwrite(file := io.BytesIO(), pixels, **options)
    return file.getvalue()


def encode_multipage_tiff(*page_specs):
    """Encode one page per pair of an array and its `TiffWriter.write` options."""
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        for pixels, options in page_specs:
            writer.write(pixels, **options)
    return file.getvalue()


def encode_dng(pixels=SAMPLE_RGB, exposure=1.0, orientation=1, crop=None, **options):
    """Encode a DNG with sRGB primaries: a small preview, then the Bayer mosaic in a SubIFD."""
    linear_rgb = srgb_to_linear(pixels / 255) * exposure
    rows, columns = np.indices(pixels.shape[:2])
    mosaic = np.uint16(np.rint(256 + 16000 * linear_rgb[rows, columns, rows % 2 + columns % 2]))
    camera_tags = [
        (50706, "B", 4, (1, 4, 0, 0)),
        (50708, "s", 0, "Test sensor"),
        (50721, "2i", 9, [part for numerator in XYZ_TO_SRGB for part in (numerator, 10000)]),
        (50728, "2I", 3, (1, 1) * 3),
        (274, "H", 1, orientation),
    ]
    sensor_tags = [(33421, "H", 2, (2, 2)), (33422, "B", 4, (0, 1, 1, 2))]
    sensor_tags += [(50714, "H", 1, 256), (50717, "H", 1, 16256)]
    sensor_tags += [(50719, "H", 2, crop[:2]), (50720, "H", 2, crop[2:])] if crop else []
    return encode_multipage_tiff(
        (pixels[::8, ::8], {"subfiletype": 1, "subifds": 1, "extratags": camera_tags}),
        (mosaic, {"photometric": "cfa", "extratags": sensor_tags, **options}),
    )


def encode_all_formats():
    """Return the encoded sample image by file name, one file per format."""
    return {
        "a.jpg": encode_with_pillow("JPEG", quality=95),
        "b.png": encode_with_pillow("PNG"),
        "c.tif": encode_tiff(compression="zstd"),
        "d.webp": encode_with_pillow("WEBP", lossless=True),
        "e.heic": (SAMPLE_FILES_DIRECTORY / "plain.heic").read_bytes(),
        "f.avif": encode_with_pillow("AVIF", quality=90),
        "g.jxl": imagecodecs.jpegxl_encode(SAMPLE_RGB),
        "h.bmp": encode_with_pillow("BMP"),
        "i.gif": encode_with_pillow("GIF"),
        "j.dng": encode_dng(),
    }
