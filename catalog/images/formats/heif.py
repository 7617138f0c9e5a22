"""Decode HEIC and AVIF, which store a video frame in a HEIF container.

libheif applies the file's orientation itself.
"""

import io
import re
import struct
from typing import Any

import numpy as np
import pyvips

from catalog.images.formats.base import (
    TRAILING_ZEROS_WARNING,
    ZERO_RUN_LENGTH,
    CorruptImageError,
    ImageDecoder,
    array_to_vips,
    unpremultiply_alpha,
)
from catalog.images.formats.icc_profiles import build_h273_profile
from catalog.images.formats.isobmff import iter_boxes, iter_item_extents


class HeicDecoder(ImageDecoder):
    """Decodes HEIC with pi_heif."""

    significant_bits = 16

    def read_header(self) -> None:
        self.hevc_extents = [*iter_item_extents(_parse_meta_box(self.data), b"hvc1")]
        file = self._open_file()
        self.width, self.height = file.size
        self.exif = file.info.get("exif") or b""
        nclx = file.info.get("nclx_profile", {})
        self.icc_profile = file.info.get("icc_profile") or build_h273_profile(
            nclx.get("color_primaries", 1), nclx.get("transfer_characteristics", 1)
        )
        if len(file) > 1:
            self.warnings.add("only its primary image is used")
        if file.info.get("depth_images") or file.info.get("aux"):
            self.warnings.add("its depth, matte or HDR gain map is not used")

    def decode_image(self, shrink_factor: int) -> pyvips.Image:
        # Valid HEVC never has three consecutive zero bytes, and its decoder conceals missing data.
        for bitstream in map(self.data.__getitem__, self.hevc_extents):
            if bytes(ZERO_RUN_LENGTH) in bitstream:
                raise CorruptImageError
            if bitstream.endswith(b"\0"):
                self.integrity_warning = TRAILING_ZEROS_WARNING
        file = self._open_file()
        image = array_to_vips(np.array(file)[:, : self.width])
        return unpremultiply_alpha(image) if file.premultiplied_alpha else image

    def _open_file(self) -> Any:
        import pi_heif

        return pi_heif.open_heif(io.BytesIO(self.data), convert_hdr_to_8bit=False)


class AvifDecoder(ImageDecoder):
    """Decodes AVIF with libvips."""

    significant_bits = 16

    def read_header(self) -> None:
        meta = _parse_meta_box(self.data)
        properties = bytes(meta.get(b"iprp", b""))
        self.is_premultiplied = b"prem" in dict(iter_boxes(meta.get(b"iref", b"")[4:]))
        self.copy_vips_header(pyvips.Image.heifload_buffer(self.data))
        self.orientation = 1
        if not self.icc_profile and (nclx := re.search(rb"colrnclx(....)", properties, re.DOTALL)):
            self.icc_profile = build_h273_profile(*struct.unpack(">HH", nclx[1]))

    def decode_image(self, shrink_factor: int) -> pyvips.Image:
        image = pyvips.Image.heifload_buffer(self.data, fail_on="truncated")
        return unpremultiply_alpha(image) if self.is_premultiplied else image


def _parse_meta_box(data: bytes) -> dict[bytes, memoryview]:
    """Return the children of the top-level `meta` box, by box type."""
    return dict(iter_boxes(dict(iter_boxes(data))[b"meta"][4:]))
