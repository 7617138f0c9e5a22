"""Split request entries into batches that fit the server's per-request limits."""

from base64 import b64decode
from collections.abc import Iterable, Iterator

import numpy as np

from catalog.runtime.errors import UnreadableImageError
from eyespot.client.transport import encode_json

MAX_REQUEST_IMAGES, MAX_REQUEST_PIXELS = 64, 500_000_000
MAX_REQUEST_BYTES, MAX_REQUEST_VALUES = 32 * 2**20, 90_000
"""Below the server's limits, with a margin for the JSON that encloses the entries."""


def split_into_batches(
    entries: Iterable[dict], max_batch_size: int = MAX_REQUEST_IMAGES
) -> Iterator[list[dict]]:
    """Yield batches of up to `max_batch_size` entries, within the byte, value and pixel limits.

    An entry that exceeds a limit by itself is yielded alone, for the server to accept or reject.
    """
    limits = (max_batch_size, MAX_REQUEST_BYTES, MAX_REQUEST_VALUES, MAX_REQUEST_PIXELS)
    batch: list[dict] = []
    totals = np.zeros(len(limits), np.int64)
    for entry in entries:
        sizes = _measure_entry(entry)
        if batch and (totals + sizes > limits).any():
            yield batch
            batch, totals = [], np.zeros_like(totals)
        batch.append(entry)
        totals += sizes
    if batch:
        yield batch


def _measure_entry(entry: dict) -> tuple[int, int, int, int]:
    """Return the counts of entries, bytes, JSON values and pixels that `entry` adds to a batch."""
    image, metadata = entry.get("image", ""), encode_json(entry | {"image": ""})
    value_count = metadata.count(b",") + 1
    return 1, len(image) + len(metadata), value_count, _count_pixels(image) if image else 0


def _count_pixels(image_base64: str) -> int:
    """Return the pixel count in the image's header, or 0 if unreadable: the server reports that."""
    # Imported lazily because it loads the decoders.
    from catalog.images.codec import Photo

    try:
        photo = Photo.from_bytes(b64decode(image_base64), "image")
    except UnreadableImageError:
        return 0
    return photo.height * photo.width
