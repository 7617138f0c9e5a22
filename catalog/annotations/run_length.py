"""Decode COCO's run-length encoding (RLE).

pycocotools does not check that the runs fill the mask, and returns uninitialised memory otherwise.
"""

from collections.abc import Sequence

import numpy as np

from catalog.images.frames import FrameSize

_CHARACTER_OFFSET, _PAYLOAD_BITS, _MAX_VALUE_BITS = 48, 5, 35
_PAYLOAD_MASK, _SIGN_BIT, _CONTINUATION_BIT = 0x1F, 0x10, 0x20


def parse_integer(value: object) -> int:
    """Return the number or numeric string `value` as an int, or raise ValueError."""
    if not (number := float(str(value))).is_integer():
        raise ValueError(f"expected an integer, got {number}")
    return int(number)


def decode_rle(counts: str | Sequence[object], size: FrameSize) -> np.ndarray:
    """Return the bool mask of shape `size` with the column-major run lengths `counts`.

    A string is in COCO's compressed form. Raise ValueError unless the runs fill the mask exactly.
    """
    lengths = (
        _decompress_counts(counts) if isinstance(counts, str) else [*map(parse_integer, counts)]
    )
    if min(lengths, default=0) < 0:
        raise ValueError(f"it has the negative run length {min(lengths)}. Export it again")
    if sum(lengths) != size.height * size.width:
        raise ValueError(
            f"its run lengths do not sum to the image size: expected {size.height * size.width:,} "
            f"pixels, got {sum(lengths):,}. Export it again"
        )
    return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(size, order="F")


def _decompress_counts(text: str) -> list[int]:
    """Decode signed varints. From the fourth on, each is a delta from the run two before it."""
    lengths: list[int] = []
    value = shift = 0
    for offset, character in enumerate(text):
        code = ord(character) - _CHARACTER_OFFSET
        if not 0 <= code < 2 * _CONTINUATION_BIT or shift >= _MAX_VALUE_BITS:
            raise ValueError(
                f"its run-length string is corrupt at offset {offset}. Export it again"
            )
        value |= (code & _PAYLOAD_MASK) << shift
        shift += _PAYLOAD_BITS
        if not code & _CONTINUATION_BIT:
            if code & _SIGN_BIT:
                value -= 1 << shift
            lengths.append(value + (lengths[-2] if len(lengths) > 2 else 0))
            value = shift = 0
    if shift:
        raise ValueError("its run-length string is truncated. Export it again")
    return lengths
