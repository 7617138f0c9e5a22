"""Parse ISO base media files (ISO/IEC 14496-12), the container of HEIC, AVIF, CR3 and JPEG XL."""

import io
from collections.abc import Iterator

from catalog.images.formats.base import CorruptImageError


def iter_boxes(data: bytes | memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """Yield each box's type and content, stopping at any vendor data that follows the boxes."""
    view = memoryview(data)
    while len(view) >= 8 and (box_type := bytes(view[4:8])).replace(b" ", b"").isalnum():
        size, start = int.from_bytes(view[:4]) or len(view), 8
        if size == 1:
            size, start = int.from_bytes(view[8:16]), 16
        if not start <= size <= len(view):
            raise CorruptImageError
        yield box_type, view[start:size]
        view = view[size:]


def iter_item_extents(meta: dict[bytes, memoryview], item_type: bytes) -> Iterator[slice]:
    """Yield the byte ranges of the items of `item_type`, given the children of the `meta` box."""
    item_ids = set()
    for _, entry in iter_boxes(meta[b"iinf"][8 if meta[b"iinf"][0] else 6 :]):
        id_end = 8 if entry[0] > 2 else 6
        if entry[id_end + 2 : id_end + 6] == item_type:
            item_ids.add(int.from_bytes(entry[4:id_end]))
    stream = io.BytesIO(meta[b"iloc"])

    def read_uint(size: int) -> int:
        if len(field := stream.read(size)) < size:
            raise CorruptImageError
        return int.from_bytes(field)

    version = read_uint(4) >> 24
    offset_size, length_size = divmod(read_uint(1), 16)
    base_size, index_size = divmod(read_uint(1), 16)
    id_size = 4 if version == 2 else 2
    for _ in range(read_uint(id_size)):
        item_id, method, _, base = map(read_uint, (id_size, 2 * bool(version), 2, base_size))
        for _ in range(read_uint(2) * bool(length_size)):
            read_uint(index_size * bool(version))
            start, length = base + read_uint(offset_size), read_uint(length_size)
            if item_id in item_ids and not method:
                yield slice(start, start + length)
