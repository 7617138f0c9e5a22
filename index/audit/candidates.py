"""Find duplicate candidates by matching windows of each image against other full images."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from index.audit.descriptors import GRID_SIZE, WINDOWS, compute_descriptors, compute_tangent_cosines
from index.audit.neighbours import build_ivf_index

GreyImageLoader = Callable[[int], np.ndarray]
"""Maps an image index to an (h, w) float32 greyscale image in 0..255."""
PROBE_COUNT, HITS_PER_WINDOW, CANDIDATES_PER_IMAGE = 6, 6, 12
"""Inverted lists probed per search, hits per window, and candidates retained per image."""
MIN_COSINE = 0.75
ROTATION_COUNT = 4


class DuplicateCandidate(NamedTuple):
    """A `window` of the source image, rotated and then mirrored, that may equal another image."""

    source_index: int
    quarter_turns: int
    is_mirrored: bool
    window: np.ndarray

    def load_oriented_source(self, load_image: GreyImageLoader) -> np.ndarray:
        rotated = np.rot90(load_image(self.source_index), self.quarter_turns)
        return rotated[:, ::-1] if self.is_mirrored else rotated


class CandidateIndex:
    """The best candidate sources of each image.

    All full images and their mirror images are indexed. Each image's queries are its `WINDOWS`,
    followed by the full image in the three other rotations.
    """

    def __init__(
        self, load_image: GreyImageLoader, image_count: int, report_progress: Callable[[int], None]
    ) -> None:
        descriptors = np.empty((image_count, 2, GRID_SIZE**2), np.float32)
        for index, grey in enumerate(map(load_image, range(image_count))):
            descriptors[index] = [
                compute_descriptors(image, full_window_only=True)[0]
                for image in (grey, grey[:, ::-1])
            ]
        self._descriptors = descriptors.reshape(2 * image_count, -1)
        self._index = build_ivf_index(self._descriptors, PROBE_COUNT)
        self._cosines = np.zeros((image_count, CANDIDATES_PER_IMAGE), np.float32)
        self._matches = np.zeros((image_count, CANDIDATES_PER_IMAGE, 3), np.int32)
        for source_index in range(image_count):
            self._match_windows(source_index, load_image(source_index))
            report_progress(source_index + 1)

    def get_candidates(self, crop_index: int) -> list[DuplicateCandidate]:
        """Return the windows of other images that image `crop_index` may be a copy of."""
        candidates = []
        is_filled = self._cosines[crop_index] > 0
        for source_index, query, mirrored in self._matches[crop_index, is_filled].tolist():
            turns = max(0, query - len(WINDOWS) + 1)
            rows, columns = WINDOWS[0 if turns else query]
            window = np.stack([rows, 1 - columns[::-1] if mirrored else columns])
            candidates.append(DuplicateCandidate(source_index, turns, bool(mirrored), window))
        return candidates

    def _match_windows(self, source_index: int, grey: np.ndarray) -> None:
        """Record `grey` as a candidate source of the images that match its windows."""
        rotations = (
            compute_descriptors(np.rot90(grey, turns), full_window_only=True)
            for turns in range(1, ROTATION_COUNT)
        )
        queries = np.vstack([compute_descriptors(grey), *rotations])
        cosines, hits = map(np.ravel, self._index.search(queries, HITS_PER_WINDOW))
        order = np.flatnonzero((cosines >= MIN_COSINE) & (hits // 2 != source_index))
        order = order[np.argsort(-cosines[order])]
        best = order[np.unique(hits[order], return_index=True)[1]]
        if len(upright := best[best < len(WINDOWS) * HITS_PER_WINDOW]):
            cosines[upright] = compute_tangent_cosines(
                grey, upright // HITS_PER_WINDOW, self._descriptors[hits[upright]]
            )
        # Specimens are nearly symmetric, so keep the best match in both orientations.
        for mirrored in (0, 1):
            selected = best[hits[best] % 2 == mirrored]
            crops = hits[selected] // 2
            weakest = self._cosines[crops].argmin(1)
            is_better = cosines[selected] > self._cosines[crops, weakest]
            selected, slots = selected[is_better], (crops[is_better], weakest[is_better])
            self._cosines[slots] = cosines[selected]
            self._matches[slots] = np.stack(
                np.broadcast_arrays(source_index, selected // HITS_PER_WINDOW, mirrored), 1
            )
