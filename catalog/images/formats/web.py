"""Decode PNG, WebP, GIF and BMP."""

import io
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress

import imagecodecs
import numpy as np
import pyvips
from PIL.BmpImagePlugin import BmpImageFile

from catalog.images.formats.base import (
    FIRST_FRAME_WARNING,
    TRAILING_ZEROS_WARNING,
    ZERO_RUN_LENGTH,
    CorruptImageError,
    ImageDecoder,
    UnsupportedImageError,
    array_to_vips,
)
from catalog.images.formats.icc_profiles import (
    H273_UNSPECIFIED,
    SRGB_PRIMARIES,
    build_h273_profile,
    build_icc_profile,
    is_valid_gamut,
)
from catalog.images.formats.zero_fill import check_uncompressed_tail, check_webp_tail

_FAST_PATH_MAX_BYTES, _PNG_END = 2**16, b"IEND\xaeB`\x82"
_FAST_PATH_CHUNKS = {b"IHDR", b"IDAT", b"pHYs", b"sRGB", b"tIME"}
_UNSPECIFIED_CICP = H273_UNSPECIFIED, H273_UNSPECIFIED, 0, 1
_GIF_ICC_EXTENSION = b"\x21\xff\x0bICCRGBG1012"
_BMP_V5_HEADER_SIZE = 124
"""Only this header version can embed an ICC profile."""


class PngDecoder(ImageDecoder):
    """Decodes with libvips, or with imagecodecs if the file is small, plain 8-bit RGB or RGBA."""

    def read_header(self) -> None:
        self._has_fast_path = (
            len(self.data) < _FAST_PATH_MAX_BYTES
            and self.data[12:16] + self.data[24:26] in (b"IHDR\x08\x02", b"IHDR\x08\x06")
            and self.data.endswith(_PNG_END)
            and all(chunk_type in _FAST_PATH_CHUNKS for chunk_type, _ in self._iter_chunks())
        )
        if self._has_fast_path:
            self.width, self.height = struct.unpack_from(">II", self.data, 16)
        if not (self._has_fast_path and self.width and self.height):
            self.copy_vips_header(pyvips.Image.pngload_buffer(self.data))

    def try_fast_decode(self) -> np.ndarray | None:
        with suppress(imagecodecs.PngError):
            if self._has_fast_path:
                return imagecodecs.png_decode(self.data)
        return None

    def decode_image(self, shrink_factor: int) -> pyvips.Image:
        chunks = dict(self._iter_chunks())
        if b"acTL" in chunks:
            self.warnings.add(FIRST_FRAME_WARNING)
        if b"sBIT" in chunks:
            self.significant_bits = chunks[b"sBIT"][0]
        image = pyvips.Image.pngload_buffer(self.data, access="sequential", fail_on="truncated")
        primaries, transfer, _, is_full_range = chunks.get(b"cICP", _UNSPECIFIED_CICP)
        # The precedence is cICP, iCCP, sRGB, then cHRM with gAMA (PNG, third edition).
        if (primaries, transfer) != (H273_UNSPECIFIED, H273_UNSPECIFIED):
            self.icc_profile = build_h273_profile(primaries, transfer)
        elif not (self.icc_profile or b"sRGB" in chunks):
            self.icc_profile = self._build_chromaticity_profile(chunks)
        return image if is_full_range else _expand_narrow_range(image)

    def _build_chromaticity_profile(self, chunks: dict[bytes, memoryview]) -> bytes:
        """Return the ICC profile that the cHRM and gAMA `chunks` declare, or b"" for sRGB."""
        primaries: tuple[float, ...] = SRGB_PRIMARIES
        if chunk := chunks.get(b"cHRM"):
            declared = tuple(int.from_bytes(chunk[i : i + 4]) / 100_000 for i in range(0, 32, 4))
            if not is_valid_gamut(declared):
                self.integrity_warning = "its cHRM chunk is invalid, and is ignored"
            elif not np.allclose(declared, SRGB_PRIMARIES, atol=1e-3):
                primaries = declared
        gamma = 100_000 / max(1, int.from_bytes(chunks.get(b"gAMA", b"")))
        # Encoders write a gamma of about 2.2 to approximate the sRGB curve.
        is_srgb = primaries == SRGB_PRIMARIES and 2.1 <= gamma <= 2.3
        return build_icc_profile(primaries, gamma if 0.5 < gamma < 5 and not is_srgb else None)

    def _iter_chunks(self) -> Iterator[tuple[bytes, memoryview]]:
        """Yield each chunk's type and content, verifying the CRCs that libvips ignores."""
        view, start = memoryview(self.data), 8
        while start + 8 <= len(view):
            length, chunk_type = struct.unpack_from(">I4s", view, start)
            if chunk_type == b"IEND":
                return
            chunk, start = view[start + 4 : start + 8 + length], start + 12 + length
            has_valid_crc = zlib.crc32(chunk).to_bytes(4) == view[start - 4 : start]
            if not has_valid_crc and not chunk_type.endswith(b"Xt"):
                raise CorruptImageError
            yield chunk_type, chunk[4:]


def _expand_narrow_range(image: pyvips.Image) -> pyvips.Image:
    """Scale the colour channels from 16..235, or 256 times that at 16 bits, to the full range."""
    unit, max_value = (256, 65535) if image.format == "ushort" else (1, 255)
    colours = image[:-1] if image.hasalpha() else image
    colours = ((colours - 16 * unit) * (max_value / (219 * unit))).rint().cast(image.format)
    return colours.bandjoin(image[-1]) if image.hasalpha() else colours


class WebPDecoder(ImageDecoder):
    """Decodes the first frame of a WebP file with libvips."""

    def read_header(self) -> None:
        if 8 + int.from_bytes(self.data[4:8], "little") > len(self.data):
            raise CorruptImageError
        self.copy_vips_header(self._open_image())

    def decode_image(self, shrink_factor: int) -> pyvips.Image:
        check_webp_tail(self.data)
        if self.data.endswith(bytes(max(ZERO_RUN_LENGTH, len(self.data) // 10))):
            self.integrity_warning = TRAILING_ZEROS_WARNING
        return self._open_image()

    def _open_image(self) -> pyvips.Image:
        return pyvips.Image.webpload_buffer(self.data, fail_on="truncated")


class GifDecoder(ImageDecoder):
    """Decodes the first frame of a GIF file with libvips."""

    def read_header(self) -> None:
        if self.data.endswith(b"\0\0") and not self.data.rstrip(b"\0").endswith(b"\0;"):
            raise CorruptImageError
        self.copy_vips_header(self.decode_image(1))
        # libvips does not expose this application extension.
        if (start := self.data.find(_GIF_ICC_EXTENSION)) >= 0:
            stream = io.BytesIO(self.data)
            stream.seek(start + len(_GIF_ICC_EXTENSION))
            sub_blocks = iter(lambda: stream.read(int.from_bytes(stream.read(1))), b"")
            self.icc_profile = b"".join(sub_blocks)

    def decode_image(self, shrink_factor: int) -> pyvips.Image:
        return pyvips.Image.gifload_buffer(self.data, fail_on="warning")


class BmpDecoder(ImageDecoder):
    """Decodes BMP with Pillow."""

    def read_header(self) -> None:
        try:
            self.width, self.height = BmpImageFile(io.BytesIO(self.data)).size
        except OSError as error:
            if "Unsupported" in str(error):
                raise UnsupportedImageError(
                    "it is corrupt, or an unsupported BMP variant; save it as PNG"
                ) from None
            raise
        if self.data[14] == _BMP_V5_HEADER_SIZE and self.data[70:74] == b"DEBM":
            start, length = struct.unpack_from("<II", self.data, 126)
            self.icc_profile = self.data[14 + start :][:length]

    def decode_image(self, shrink_factor: int) -> pyvips.Image:
        image = BmpImageFile(io.BytesIO(self.data))
        codec, _, offset, arguments = image.tile[0]
        if codec == "raw" and isinstance(arguments, tuple):
            check_uncompressed_tail(self.data, offset, self.height, arguments[1])
        return array_to_vips(np.array(image.convert("RGBA" if "A" in image.mode else "RGB")))
