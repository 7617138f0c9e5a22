"""Detect an image's format from its leading bytes, regardless of its file name."""

import re
from collections.abc import Callable
from typing import NamedTuple

from catalog.images.formats.base import ImageDecoder
from catalog.images.formats.heif import AvifDecoder, HeicDecoder
from catalog.images.formats.jpeg import JpegDecoder
from catalog.images.formats.jpegxl import JpegXlDecoder
from catalog.images.formats.raw import RawDecoder
from catalog.images.formats.tiff import create_tiff_or_raw_decoder
from catalog.images.formats.web import BmpDecoder, GifDecoder, PngDecoder, WebPDecoder

SIGNATURE_LENGTH = 64
"""The number of leading bytes needed to detect a format."""


class ImageFormat(NamedTuple):
    """A format's name, the regular expression for its leading bytes, and its decoder factory."""

    name: str
    signature: bytes
    create_decoder: Callable[[bytes], ImageDecoder]


_RAW_MAGIC = rb"II\*\0....CR|....ftypcrx |FUJIFILMCCD|IIR[OS]|MMOR|IIU\0|II.{4}HEAPCCDR|\0MRM|FOVb"
_FORMATS = (
    ImageFormat("JPEG", rb"\xff\xd8\xff", JpegDecoder),
    ImageFormat("PNG", rb"\x89PNG", PngDecoder),
    ImageFormat("camera raw", _RAW_MAGIC + rb"|(II\*\0|MM\0\*)....(IIII|MMMM).?Raw", RawDecoder),
    ImageFormat("TIFF", rb"II[*+]\0|MM\0[*+]", create_tiff_or_raw_decoder),
    ImageFormat("WebP", rb"RIFF....WEBP", WebPDecoder),
    ImageFormat("AVIF", rb"....ftyp(....)*?avi[fs]", AvifDecoder),
    ImageFormat("HEIC", rb"....ftyp(....)*?he[iv][cxms]", HeicDecoder),
    ImageFormat("JPEG XL", rb"\xff\x0a|\0\0\0\x0cJXL ", JpegXlDecoder),
    ImageFormat("GIF", rb"GIF8[79]a", GifDecoder),
    ImageFormat("BMP", rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0", BmpDecoder),
)


def detect_format(data: bytes) -> ImageFormat | None:
    """Return the format whose signature matches the start of `data`, or None."""
    header = data[:SIGNATURE_LENGTH]
    return next((entry for entry in _FORMATS if re.match(entry.signature, header, re.DOTALL)), None)
