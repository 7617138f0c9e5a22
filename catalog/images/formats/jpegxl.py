"""JPEG XL, decoded by libjxl through imagecodecs."""

import imagecodecs
import numpy as np
import pyvips
from imagecodecs import JPEGXL

from catalog.images.formats.base import (
    FIRST_FRAME_WARNING,
    ImageDecoder,
    UnsupportedImageError,
    array_to_vips,
    scale_to_full_range,
)
from catalog.images.formats.icc_profiles import get_transfer_gamma
from catalog.images.formats.isobmff import iter_boxes

MAX_EXIF_BYTES = 2**22


class JpegXlDecoder(ImageDecoder):
    """Decodes the first frame of an integer JPEG XL image."""

    significant_bits = 16

    def read_header(self) -> None:
        header = imagecodecs.jpegxl_info(self.data, keeporientation=True)
        if header["dtype"].kind == "f":
            raise UnsupportedImageError("its samples are floating-point; save it as 8- or 16-bit")
        if header["extrachannels"] not in ((), (JPEGXL.CHANNEL.ALPHA,)):
            raise UnsupportedImageError("it has channels besides colour and alpha; save it as TIFF")
        self.height, self.width = header["shape"][header["frames"] > 1 :][:2]
        self.orientation, self._bit_depth = header["orientation"], header["bitspersample"]
        self.exif = _read_exif_box(self.data)
        if header["animation"]:
            self.warnings.add(FIRST_FRAME_WARNING)
        has_srgb_curve = not (get_transfer_gamma(header["transfer"]) or header["gamma"])
        has_srgb_primaries = header["whitepoint"] == JPEGXL.WHITE_POINT.D65 and (
            header["colorspace"] == JPEGXL.COLOR_SPACE.GRAY
            or header["primaries"] == JPEGXL.PRIMARIES.SRGB
        )
        if not (has_srgb_curve and has_srgb_primaries):
            self.icc_profile = header["iccprofile"] or b""

    def decode_image(self, shrink_factor: int) -> pyvips.Image:
        planes = imagecodecs.jpegxl_decode(self.data, index=0, keeporientation=True, numthreads=1)
        return array_to_vips(
            scale_to_full_range(np.minimum(planes, 2**self._bit_depth - 1), self._bit_depth)
        )


def _read_exif_box(data: bytes) -> bytes:
    """Return the container's EXIF block, or b"" if there is none or `data` is a raw codestream."""
    exif = b""
    for box_type, content in () if data[0] else iter_boxes(data):
        if box_type == b"Exif":
            exif = bytes(content[4:])
        elif box_type == b"brob" and content[:4] == b"Exif":
            exif = bytes(imagecodecs.brotli_decode(bytes(content[4:]), out=MAX_EXIF_BYTES))[4:]
    return exif
