"""Detect the zeros with which an interrupted copy ends, in formats that have no checksum."""

import struct
from contextlib import suppress

import imagecodecs
import numpy as np

from catalog.images.formats.base import ZERO_RUN_LENGTH, CorruptImageError

MIN_STEP_BYTES, MIN_MEAN_VALUE = 6, 16


def check_uncompressed_tail(data: bytes, offset: int, row_count: int, row_bytes: int) -> None:
    """Raise CorruptImageError if the rows at `offset` in `data` change to zeros within a row.

    The previous row must be full. A black bar starts with a row, and a black background does not
    follow a full row, so both are accepted.
    """
    if not data.endswith(bytes(row_bytes)) or offset + row_count * row_bytes > len(data):
        return
    row, column = divmod(len(data.rstrip(b"\0")) - offset, row_bytes)
    if not (0 < row < row_count - 1 and 0 < column <= row_bytes - MIN_STEP_BYTES):
        return
    start = offset + (row - 1) * row_bytes
    previous, partial = np.frombuffer(data, np.uint8, 2 * row_bytes, start).reshape(2, -1)
    spans = previous[:MIN_STEP_BYTES], previous[column:], previous[-MIN_STEP_BYTES:]
    is_previous_full = min(span.mean() for span in spans) > MIN_MEAN_VALUE
    # A mask has two values, and the ringing at the edge of a bar fades instead of stopping.
    is_continued = partial[:column].mean() > previous[:column].mean() / 2
    if is_previous_full and is_continued and len(np.unique(previous)) > 2:
        raise CorruptImageError


def check_webp_tail(data: bytes) -> None:
    """Raise CorruptImageError if the bitstream in `data` ends in zeros that are never decoded.

    A uniform background also encodes as zeros, but then the decoder needs all of them.
    """
    start = 12
    while start <= int.from_bytes(data[4:8], "little"):
        chunk_type, length = struct.unpack_from("<4sI", data, start)
        end = start + 8 + length
        if chunk_type in (b"VP8 ", b"VP8L"):
            if data.endswith(bytes(ZERO_RUN_LENGTH), start, end):
                bitstream = data[start + 8 : end - ZERO_RUN_LENGTH // 2]
                chunk = struct.pack("<4sI", chunk_type, len(bitstream)) + bitstream
                chunk += bytes(length % 2)
                with suppress(imagecodecs.WebpError):
                    imagecodecs.webp_decode(
                        struct.pack("<4sI4s", b"RIFF", len(chunk) + 4, b"WEBP") + chunk
                    )
                    raise CorruptImageError
            return
        if not any(chunk_type):
            raise CorruptImageError
        start = end + length % 2
