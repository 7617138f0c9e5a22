"""Decode JPEG strictly, because by default libjpeg only warns of corruption and conceals it."""

import re
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pyvips
import simplejpeg

from catalog.images.formats.base import (
    TRAILING_ZEROS_WARNING,
    ZERO_RUN_LENGTH,
    CorruptImageError,
    ImageDecoder,
    UnsupportedImageError,
    array_to_vips,
)

EOI_MARKER, SOS_MARKER, DHT_MARKER = b"\xff\xd9", b"\xff\xda", b"\xff\xc4"
MAX_TRAILING_BYTES = 16
"""The padding that an encoder may leave between the image data and the end marker."""
_COLOUR_SPACES = {1: "GRAY", 3: "RGB", 4: "CMYK"}
_BENIGN_ERROR_PATTERN = re.compile("Invalid SOS|unknown JFIF|Unknown Adobe|subsampling")
_EXTRA_BYTES_PATTERN = re.compile(r"(\d+) extraneous bytes before marker 0x(..)")
_MARKER_PATTERN = re.compile(rb"\xff[^\0\xff\xd0-\xd8]")


class JpegDecoder(ImageDecoder):
    """Decodes with TurboJPEG, and falls back to libvips after a known benign error."""

    def read_header(self) -> None:
        self.copy_vips_header(header := pyvips.Image.jpegload_buffer(self.data))
        self.channel_count, self.is_progressive = header.bands, bool(header.get("jpeg-multiscan"))

    def try_fast_decode(self) -> np.ndarray | None:
        with suppress(ValueError):
            if self.channel_count == 3 and not _has_zero_run(self.data):
                return simplejpeg.decode_jpeg(self.data, "RGB")
        return None

    def decode_image(self, shrink_factor: int) -> pyvips.Image:
        if not self.is_progressive and _has_zero_run(self.data):
            raise CorruptImageError
        try:
            return self._decode_strictly(self.data, shrink_factor)
        except ValueError:
            repaired_data = self._repair_end_marker()
        try:
            return self._decode_strictly(repaired_data, shrink_factor)
        except ValueError as error:
            if self.data.endswith(b"\0") and "premature" in str(error):
                # With optimised Huffman tables, a uniform background also encodes as zeros.
                self.integrity_warning = TRAILING_ZEROS_WARNING
                return self._decode_strictly(self.data + EOI_MARKER, shrink_factor)
            self._check_decoder_error(str(error))
        # libvips can continue past one warning and still report the next; TurboJPEG cannot.
        fail_on = "truncated" if self.integrity_warning else "warning"
        return pyvips.Image.jpegload_buffer(repaired_data, shrink=shrink_factor, fail_on=fail_on)

    def _decode_strictly(self, data: bytes, factor: int) -> pyvips.Image:
        """Decode `data` with TurboJPEG, which raises ValueError on any libjpeg warning."""
        height, width = (-(-side // factor) for side in (self.height, self.width))
        planes = simplejpeg.decode_jpeg(
            data, _COLOUR_SPACES[self.channel_count], min_height=height, min_width=width
        )
        if planes.shape[:2] == (height, width):
            # Drop the partial pixel at each edge, to match the inputs of trained models.
            planes = planes[: max(1, self.height // factor), : max(1, self.width // factor)]
        # CMYK is stored inverted, following Adobe's convention.
        return array_to_vips(
            255 - planes if self.channel_count == 4 else planes, self.channel_count
        )

    def _repair_end_marker(self) -> bytes:
        """Return `data` with trailing zeros removed and an end marker appended.

        If the zeros replaced image data, decoding the result fails. Raise CorruptImageError if a
        progressive file lacks scans.
        """
        if self.is_progressive and _count_coefficients(self.data) < 64 * self.channel_count:
            raise CorruptImageError
        body = self.data.removesuffix(EOI_MARKER)
        if body.endswith(b"\0\0"):
            body = body.rstrip(b"\0")
            body += b"\0" * body.endswith(b"\xff")
        return body + EOI_MARKER

    def _check_decoder_error(self, message: str) -> None:
        """Raise unless intact files are known to cause the libjpeg error `message`."""
        if "precision" in message:
            raise UnsupportedImageError("it is a JPEG of more than 8 bits; save it as TIFF")
        if extra_bytes := _EXTRA_BYTES_PATTERN.search(message):
            is_trailing = extra_bytes[2] == "d9" and int(extra_bytes[1]) <= MAX_TRAILING_BYTES
            if not is_trailing and "extraneous" not in _get_header_error(self.data):
                raise UnsupportedImageError(
                    f"it is corrupt ({extra_bytes[1]} extra bytes); if it looks intact, resave it"
                )
        elif not _BENIGN_ERROR_PATTERN.search(message):
            raise CorruptImageError
        if "subsampling" not in message:
            self.integrity_warning = "it violates the JPEG standard and may be corrupt; check it"


def _iter_segments(data: bytes) -> Iterator[tuple[bytes, bytes, int]]:
    """Yield the marker, content and end offset of each segment of the first image."""
    end = 2
    while (marker := _MARKER_PATTERN.search(data, end)) and marker[0] != EOI_MARKER:
        start = marker.end() + 2
        end = max(start, marker.end() + int.from_bytes(data[marker.end() : start]))
        yield marker[0], data[start:end], end


def _has_zero_run(data: bytes) -> bool:
    """Return whether the scan data contains a run of zero bytes that indicates corruption.

    Zeros decode to the first Huffman code repeatedly, which is plausible only if that code is
    end-of-block.
    """
    zeros_end_block = True
    for marker, content, end in _iter_segments(data):
        while marker == DHT_MARKER and content:
            zeros_end_block &= content[0] < 16 or content[17] == 0
            content = content[17 + sum(content[1:17]) :]
        if marker == SOS_MARKER:
            run_start = -1 if zeros_end_block else data.find(bytes(2 * ZERO_RUN_LENGTH), end)
            if run_start < 0 or EOI_MARKER in data[end:run_start]:
                return False
            return not data[run_start:].lstrip(b"\0").startswith(EOI_MARKER)
    return False


def _count_coefficients(data: bytes) -> int:
    """Count the coefficients that the scans of a progressive JPEG encode to full precision."""
    scans = [content for marker, content, _ in _iter_segments(data) if marker == SOS_MARKER]
    return sum(scan[0] * (scan[-2] - scan[-3] + 1) for scan in scans if scan[-1] % 16 == 0)


def _get_header_error(data: bytes) -> str:
    try:
        simplejpeg.decode_jpeg_header(data)
    except ValueError as error:
        return str(error)
    return ""


def check_jpeg_segment(tables: bytes | None, segment: bytes) -> None:
    """Raise CorruptImageError if the JPEG strip or tile `segment` of a TIFF is corrupt.

    `tables` is the TIFF's JPEGTables tag, if it stores the tables separately.
    """
    data = tables.removesuffix(EOI_MARKER) + segment[2:] if tables else segment
    try:
        mode = simplejpeg.decode_jpeg_header(data)[2]
        simplejpeg.decode_jpeg(data, "CMYK" if "K" in mode else "RGB", min_height=1, min_width=1)
    except ValueError as error:
        if re.search("Corrupt|Premature", str(error)):
            raise CorruptImageError from None
