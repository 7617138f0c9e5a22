"""The result of scanning one shard, common to all shard formats."""

from typing import NamedTuple

import pyarrow as pa

from catalog.labels.items import SkippedFile

ENTRY_SCHEMA = pa.schema([("file", pa.string()), ("offset", pa.int64()), ("size", pa.int32())])


class ShardScan(NamedTuple):
    """The location and labels of every image in a shard."""

    entries: pa.Table
    """One row per image, with ENTRY_SCHEMA. File names are unique."""
    labels: dict[str, pa.Array]
    """Columns parallel to `entries`."""
    skipped: list[SkippedFile]
    warnings: list[str]
    max_sequential_images: int = 1
    """The longest run of images that can only be read sequentially from its start."""


def sanitise_member_path(path: str) -> str:
    """Return `path` as a relative path without . or .., so that it cannot escape a directory."""
    return "/".join(part for part in path.split("/") if part not in ("", ".", ".."))
