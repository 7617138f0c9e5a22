"""Merge consecutive segments, to bound their number and erase deleted rows from disk.

Segments are immutable and tombstones refer to serials, so a merge can run while later edits are
published. Only publishing its result needs the writer lock.
"""

from collections.abc import Container, Sequence
from pathlib import Path

import numpy as np

from catalog.runtime.progress import Progress
from serving.collection.collection import Collection
from serving.collection.segments import MAX_SEGMENT_ROWS, write_segments

MERGE_GROWTH_FACTOR = 4
"""The minimum ratio of a merge's output to its largest input, so a row is merged up to 10 times."""
MAX_DELETED_FRACTION = 0.25
"""A large segment is rewritten when more than this fraction of it is deleted."""
SMALL_SEGMENT_ROWS = 1024
"""Segments with fewer rows merge quickly, so the writer merges them while it holds its lock."""


def choose_merge_range(
    sizes: Sequence[int], deleted_counts: Sequence[int], small_only: bool
) -> slice | None:
    """Return the range of segments to merge next, or None if no merge is due.

    `sizes` counts each segment's rows and tombstones. With `small_only` the range has only small
    segments; otherwise it starts and ends with large ones. The two kinds can merge concurrently.
    """
    candidates = []
    for first, size in enumerate(sizes):
        if (size < SMALL_SEGMENT_ROWS) != small_only:
            continue
        if deleted_counts[first] > MAX_DELETED_FRACTION * size and not small_only:
            return slice(first, first + 1)
        total_size, max_size = 0, 0
        for last in range(first, len(sizes)):
            total_size, max_size = total_size + sizes[last], max(max_size, sizes[last])
            is_small = sizes[last] < SMALL_SEGMENT_ROWS
            if total_size > MAX_SEGMENT_ROWS or (small_only and not is_small):
                break
            if total_size >= MERGE_GROWTH_FACTOR * max_size and is_small == small_only:
                candidates.append(slice(first, last + 1))
    return max(candidates, key=lambda candidate: candidate.stop - candidate.start, default=None)


def find_merge_range(collection: Collection, small_only: bool) -> slice | None:
    """Return the result of `choose_merge_range` for the segments of `collection`."""
    segments = collection.segments
    sizes = [max(1, len(segment) + len(segment.tombstones)) for segment in segments]
    deleted_counts = [len(segment) - collection.count_live_rows(segment) for segment in segments]
    return choose_merge_range(sizes, deleted_counts, small_only)


def find_uncompacted_range(collection: Collection) -> slice | None:
    """Return the first range that a full compaction would rewrite as one segment, or None.

    The range has several segments, or one segment with deleted rows or tombstones.
    """
    segments, start = collection.segments, 0
    while start < len(segments):
        totals = np.cumsum([*map(collection.count_live_rows, segments[start:])])
        stop = start + int(totals.searchsorted(max(MAX_SEGMENT_ROWS, totals[0]), "right"))
        if stop > start + 1 or totals[0] < len(segments[start]) or len(segments[start].tombstones):
            return slice(start, stop)
        start = stop
    return None


def find_removal_range(collection: Collection, small_only: bool = False) -> slice | None:
    """Return the range of the first segment that stores a removed item, or None."""
    for index, segment in enumerate(collection.segments):
        is_eligible = not small_only or len(segment) < SMALL_SEGMENT_ROWS
        if is_eligible and len(collection.find_removed_serials(span := slice(index, index + 1))):
            return span
    return None


def find_deleted_range(collection: Collection, segment_names: Container[str]) -> slice | None:
    """Return the range of the first of `segment_names` with a removed or replaced row, or None."""
    for index, segment in enumerate(collection.segments):
        is_eligible = segment.directory.name in segment_names
        if is_eligible and collection.count_live_rows(segment) < len(segment):
            return slice(index, index + 1)
    return None


def merge_segments(
    collection: Collection, segment_range: slice, directory: Path, progress: Progress
) -> list[Path]:
    """Write the replacement for `segment_range` in `directory`, and return its segment paths.

    It keeps the live rows, and the tombstones that delete rows of earlier segments. The list is
    empty if there are neither.
    """
    selection = collection.select_live_items(segment_range)
    deleted_serials = [
        earlier_segment.serials[earlier_segment.find_deleted_rows(segment)]
        for segment in collection.segments[segment_range]
        if len(segment.tombstones)
        for earlier_segment in collection.segments[: segment_range.start]
    ]
    tombstones = np.concatenate([np.zeros(0, np.int64), *deleted_serials])
    if not len(selection) and not len(tombstones):
        return []
    items, serials = collection.load_items(selection), collection.get_serials(selection)
    recall = collection.manifest.recall
    return write_segments(directory, items, selection, serials, tombstones, recall, progress)
