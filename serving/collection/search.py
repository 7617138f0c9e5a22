"""Run a search request on each segment, and merge the hits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from catalog.codes import parse_codes
from catalog.runtime.errors import UserError
from index.gallery import SearchResult, compute_swap_shift
from index.options import ResolvedQuery
from index.vectors import ItemArrays, list_spaces
from serving.collection.collection import Collection
from serving.collection.filters import ItemFilter
from serving.collection.results import Hit
from serving.collection.segments import ItemLocation, Segment


@dataclass(frozen=True)
class EmbeddedQuery:
    """A query whose vectors are already computed."""

    arrays: ItemArrays
    excluded_digests: Sequence[str] = ()
    """The content digests of the query image. Items with one of them are never returned."""

    @classmethod
    def from_item(cls, collection: Collection, item_id: str) -> "EmbeddedQuery":
        """Use the stored vectors of `item_id`. Raise NotFoundError if there is no such item."""
        location = collection.get_location(item_id)
        return cls(location.arrays, [location.digest])

    @classmethod
    def from_codes(cls, codes: ArrayLike) -> "EmbeddedQuery":
        """Use one specimen's ladder codes. Raise UserError if `codes` has another shape."""
        if len(array := parse_codes(codes)) != 1:
            raise UserError(f"A query must have the codes of one specimen, not {len(array)}.")
        return cls({"codes": array})


@dataclass(frozen=True)
class SegmentSearchTask:
    """A search to run on one segment at a time. It is picklable, so that shards can run it."""

    query: EmbeddedQuery
    k: int
    request: ResolvedQuery
    item_filter: ItemFilter
    swap_shift: np.ndarray | None

    def __call__(self, segment: Segment, live_mask: np.ndarray | None) -> SearchResult:
        """Return the top `k` rows of `segment` that are live, not excluded and pass the filter."""
        mask = self.item_filter.compute_mask(segment, live_mask)
        for digest in self.query.excluded_digests:
            mask[segment.find_rows("digest", digest)] = False
        return segment.gallery.search(
            self.query.arrays, self.k, mask, self.request, self.swap_shift
        )


SearchBackend = Callable[[Collection, Sequence[Segment], SegmentSearchTask], list[SearchResult]]
"""Runs a task on each of the segments, and returns the results in the same order."""


def search_in_process(
    collection: Collection, segments: Sequence[Segment], task: SegmentSearchTask
) -> list[SearchResult]:
    """Run `task` on each of `segments` in this process. This is the default `SearchBackend`."""
    return [task(segment, collection.get_live_mask(segment)) for segment in segments]


def search_collection(
    collection: Collection,
    query: EmbeddedQuery,
    k: int,
    request: ResolvedQuery,
    item_filter: ItemFilter,
    backend: SearchBackend = search_in_process,
) -> list[Hit]:
    """Return the top `k` hits of all segments, with ties in serial order.

    A score depends only on the item and the query, so scores are comparable between segments.
    Raise UserError if `query` has no vectors for `request.space`.
    """
    if request.has_image and request.space not in list_spaces(query.arrays):
        raise UserError("Codes can search only the ladder and its levels. Set the space to one.")
    segments = [*filter(collection.count_live_rows, collection.segments)]
    galleries = ((segment.gallery, collection.get_live_mask(segment)) for segment in segments)
    task = SegmentSearchTask(query, k, request, item_filter, compute_swap_shift(request, galleries))
    candidates = [
        (ItemLocation(segment, int(row)), score, similarity, probabilities)
        for segment, result in zip(segments, backend(collection, segments, task), strict=True)
        for row, score, similarity, probabilities in zip(*result, strict=True)
    ]
    candidates.sort(key=lambda candidate: (-candidate[1], candidate[0].serial))
    labels = [label for column in segments[0].label_columns for label in column.labels]
    names = [labels[index] for index in request.requested_labels] + [*request.concepts]
    return [
        Hit(
            location.id,
            location.file,
            float(score),
            float(similarity),
            dict(zip(names, map(float, probabilities), strict=True)),
            collection.get_column_values(location),
        )
        for location, score, similarity, probabilities in candidates[:k]
    ]


def list_item_page(
    collection: Collection, item_filter: ItemFilter, after_serial: int, offset: int, limit: int
) -> tuple[list[ItemLocation], int]:
    """Return one page of the items that pass `item_filter`, and the total number that pass.

    The page has up to `limit` items in serial order, starting `offset` items after `after_serial`.
    """
    total_count, candidates, segments = 0, [], collection.segments
    for index, segment in enumerate(segments):
        mask = item_filter.compute_mask(segment, collection.get_live_mask(segment))
        total_count += int(np.count_nonzero(mask))
        start = segment.serials.searchsorted(after_serial, "right")
        rows = start + np.flatnonzero(mask[start:])[: offset + limit]
        candidates.append([segment.serials[rows], np.full(len(rows), index), rows])
    serials, segment_indices, rows = np.hstack(candidates)
    page = np.argsort(serials, kind="stable")[offset : offset + limit]
    return [ItemLocation(segments[segment_indices[i]], int(rows[i])) for i in page], total_count
