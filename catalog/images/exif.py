"""Read the camera, date and colour space from EXIF metadata."""

import re
import struct
import warnings
from contextlib import suppress
from typing import NamedTuple

from PIL import ExifTags, Image

_ADOBE_RGB, _UNCALIBRATED = 2, 0xFFFF


class ExifMetadata(NamedTuple):
    """The camera's make, model and serial number, the date as YYYY-MM-DD, and the colour space."""

    camera: str | None = None
    date: str | None = None
    is_adobe_rgb: bool = False


def read_exif(block: bytes) -> ExifMetadata:
    """Parse the EXIF `block`. Return default values if it is empty or corrupt."""
    # Corrupt metadata must not make the image unreadable.
    with (
        suppress(SyntaxError, OSError, ValueError, LookupError, TypeError, struct.error),
        warnings.catch_warnings(action="ignore"),
    ):
        if block:
            (exif := Image.Exif()).load(block)
            ifd, tags = exif.get_ifd(ExifTags.IFD.Exif), ExifTags.Base
            fields = (exif.get(tags.Make), exif.get(tags.Model), ifd.get(tags.BodySerialNumber))
            tokens = re.findall(r"[!-~]+", " ".join(str(field) for field in fields if field))
            date = re.match(r"([12]\d{3})\D(\d\d)\D(\d\d)", str(ifd.get(tags.DateTimeOriginal)))
            camera = " ".join(dict.fromkeys(tokens))[:100] or None
            return ExifMetadata(camera, date and "-".join(date.groups()), _is_adobe_rgb(exif))
    return ExifMetadata()


def _is_adobe_rgb(exif: Image.Exif) -> bool:
    """Detect Adobe RGB: "uncalibrated" with index R03 in DCF, or colour space 2 for some makers."""
    ifd = exif.get_ifd(ExifTags.IFD.Exif)
    colour_space = ifd.get(ExifTags.Base.ColorSpace, _UNCALIBRATED)
    if colour_space != _UNCALIBRATED:
        return colour_space == _ADOBE_RGB
    interop_ifd = exif.get_ifd(ExifTags.IFD.Interop) if ExifTags.IFD.Interop in ifd else {}
    green_primary = exif.get(ExifTags.Base.PrimaryChromaticities, ())[2:4]
    is_r03 = "R03" in str(interop_ifd.get(ExifTags.Interop.InteropIndex))
    return is_r03 or [round(float(value), 2) for value in green_primary] == [0.21, 0.71]
