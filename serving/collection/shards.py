"""Distribute the search of large segments across shard processes, each with its own indexes.

Shards do not track versions. Each request names its segments and their live rows, so all results
come from the one version that the caller has open.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from threading import Lock
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from catalog.runtime.errors import UnavailableError, UserError
from catalog.runtime.fingerprints import compute_fingerprint
from index.gallery import SearchResult
from index.templates import Templates
from serving.collection.collection import Collection
from serving.collection.manifest import get_manifest_mtime
from serving.collection.search import SegmentSearchTask
from serving.collection.segments import Segment

MIN_SHARDED_ROWS = 1024
"""Smaller segments are soon merged, so the caller searches them itself."""
SEGMENT_IDLE_SECONDS = 60


class SegmentRef(NamedTuple):
    """Identifies a segment and its live rows to another process."""

    directory: Path
    """Relative to the model directory, if it is inside it."""
    checksum: str
    live_bitmap: np.ndarray | None
    """The live mask packed to one bit per row; None if every row is live."""


class ShardRequest(NamedTuple):
    """A search task and the segments on which one shard should run it."""

    model_directory: Path
    templates_file: str
    """The name of the templates file in the model directory; "" if there is none."""
    segment_refs: list[SegmentRef]
    task: SegmentSearchTask


ShardResponse = list[SearchResult] | UserError
"""An error is returned instead of raised, so that the transport does not wrap it."""


@dataclass(frozen=True)
class ShardedBackend:
    """A `SearchBackend` that sends large segments to shards and searches small ones locally."""

    shards: Sequence[Callable[[ShardRequest], Callable[[], ShardResponse]]]
    """Each sends a request and returns a function that blocks until the response arrives."""
    model_directory: Path
    templates_file: str

    def __call__(
        self, collection: Collection, segments: Sequence[Segment], task: SegmentSearchTask
    ) -> list[SearchResult]:
        assignments, pending_requests = assign_segments(segments, len(self.shards)), []
        for send_request, shard_segments in zip(self.shards, assignments, strict=True):
            if refs := [self._build_ref(collection, segment) for segment in shard_segments]:
                request = ShardRequest(self.model_directory, self.templates_file, refs, task)
                pending_requests.append((shard_segments, send_request(request)))
        small_segments = (segment for segment in segments if len(segment) < MIN_SHARDED_ROWS)
        results = {s: task(s, collection.get_live_mask(s)) for s in small_segments}
        for shard_segments, wait_for_response in pending_requests:
            if isinstance(response := wait_for_response(), UserError):
                raise response
            results |= zip(shard_segments, response, strict=True)
        return [results[segment] for segment in segments]

    def _build_ref(self, collection: Collection, segment: Segment) -> SegmentRef:
        directory, live_mask = segment.directory, collection.get_live_mask(segment)
        if directory.is_relative_to(self.model_directory):
            directory = directory.relative_to(self.model_directory)
        live_bitmap = None if live_mask is None else np.packbits(live_mask)
        return SegmentRef(directory, _compute_checksum(segment), live_bitmap)


def _compute_checksum(segment: Segment) -> str:
    return compute_fingerprint(segment.manifest.checksums)


def assign_segments(segments: Sequence[Segment], shard_count: int) -> list[list[Segment]]:
    """Assign `segments` greedily to `shard_count` shards by row count, omitting small ones.

    Appending a segment leaves earlier assignments unchanged.
    """
    assignments: list[list[Segment]] = [[] for _ in range(shard_count)]
    for segment in segments:
        if len(segment) >= MIN_SHARDED_ROWS:
            min(assignments, key=lambda shard: sum(map(len, shard))).append(segment)
    return assignments


class Shard:
    """Answers shard requests. A request closes segments unused for SEGMENT_IDLE_SECONDS."""

    def __init__(self, locate_model: Callable[[], Path]) -> None:
        """`locate_model` returns a local model directory, used if a request's does not exist."""
        self._locate_model, self._lock = locate_model, Lock()
        self._cache: dict[tuple, tuple[Segment, float]] = {}
        """Each open segment, with the time of its last use."""
        self._templates: WeakValueDictionary[tuple, Templates] = WeakValueDictionary()

    def __call__(self, request: ShardRequest) -> ShardResponse:
        results = []
        try:
            for segment, ref in zip(self._get_segments(request), request.segment_refs, strict=True):
                if (mask := ref.live_bitmap) is not None:
                    mask = np.unpackbits(mask, count=len(segment)).view(bool)
                results.append(request.task(segment, mask))
        except UserError as error:
            return error
        return results

    def _get_segments(self, request: ShardRequest) -> list[Segment]:
        keys = [(request.model_directory, r.directory, r.checksum) for r in request.segment_refs]
        with self._lock:
            for key in (key for key in keys if key not in self._cache):
                self._cache[key] = self._open_segment(request, *key[1:]), time.monotonic()
            now = time.monotonic()
            self._cache |= {key: (self._cache[key][0], now) for key in keys}
            self._cache = {
                k: v for k, v in self._cache.items() if now - v[1] < SEGMENT_IDLE_SECONDS
            }
            return [self._cache[key][0] for key in keys]

    def _open_segment(self, request: ShardRequest, directory: Path, checksum: str) -> Segment:
        """Open a segment. Raise UnavailableError if it is missing or does not match `checksum`."""
        root = request.model_directory if request.model_directory.exists() else self._locate_model()
        try:
            key = root, get_manifest_mtime(root)
            if (templates := self._templates.get(key)) is None and request.templates_file:
                templates = self._templates[key] = Templates.load(root / request.templates_file)
            segment = Segment(root / directory, templates)
        except (UserError, OSError) as error:
            if root.exists() and not (root / directory).exists():
                raise UnavailableError(
                    "A segment was merged during the search. Try again."
                ) from None
            raise UnavailableError(f"A shard cannot open its segment: {error}") from None
        if _compute_checksum(segment) != checksum:
            raise UnavailableError("The model is being replaced. Try again in a moment.")
        return segment
