"""Find duplicate images, including resized, recompressed, cropped, mirrored and rotated ones.

FAISS retrieves candidate pairs, which are verified by alignment. Only pixels are used: a model's
embeddings cluster the individuals of a species, and cannot distinguish them from duplicates.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from catalog.runtime.progress import Progress, make_progress_callback
from index.audit.candidates import CandidateIndex, DuplicateCandidate, GreyImageLoader
from index.audit.verification import (
    align_windows,
    compute_colour_difference,
    compute_mismatch,
    resize_for_alignment,
    suppress_outline,
)

MismatchFunction = Callable[[int, DuplicateCandidate], float]
RgbImageLoader = Callable[[int], np.ndarray]
"""Maps an image index to an (h, w, 3) float32 image in 0..255."""
PROGRESS_TASK = "duplicates"
MIN_CORRELATION, MAX_REJECTIONS = 0.8, 2
"""Candidates are verified in descending correlation until either limit is reached."""
NEGATIVE_RANK, THRESHOLD_SAMPLE_SIZE, NEGATIVE_QUANTILE = 3, 200, 0.05
"""An image's hard negative is its candidate of this rank; earlier ones may be its duplicates."""
THRESHOLD_RATIO, MIN_THRESHOLD, MIN_THRESHOLD_SEGMENTED = 0.2, 0.025, 0.015
MAX_COLOUR_DIFFERENCE = 30.0
"""In 0..255. Recompressed copies stay below 10, and relit ones below about 25."""


class DuplicatePair(NamedTuple):
    """Two images, of which `crop_index` shows all or part of `source_index`."""

    crop_index: int
    source_index: int
    mismatch: float
    area_fraction: float
    """Fraction of the source's area that the crop shows; above 1 if the crop shows more."""
    is_reoriented: bool
    """Whether the crop is rotated or mirrored."""


def find_duplicates(
    load_image: GreyImageLoader,
    load_rgb: RgbImageLoader,
    image_count: int,
    is_segmented: bool,
    progress: Progress,
) -> list[DuplicatePair]:
    """Return each duplicate pair once, with a bounded number of pairs per image."""
    load_grey = lru_cache(1024)(
        lambda index: suppress_outline(load_image(index)) if is_segmented else load_image(index)
    )
    load_small = lru_cache(8192)(lambda index: resize_for_alignment(load_grey(index)))
    candidate_index = CandidateIndex(
        load_grey, image_count, make_progress_callback(progress, PROGRESS_TASK, 2 * image_count)
    )

    def rank_candidates(crop: int) -> list[tuple[float, DuplicateCandidate]]:
        return _rank_candidates(load_small, crop, candidate_index.get_candidates(crop))

    def get_mismatch(crop: int, candidate: DuplicateCandidate) -> float:
        source = candidate.load_oriented_source(load_grey)
        return compute_mismatch(source, load_grey(crop), candidate.window, is_segmented)

    def has_same_colours(crop: int, candidate: DuplicateCandidate) -> bool:
        source = candidate.load_oriented_source(load_rgb)
        difference = compute_colour_difference(source, load_rgb(crop), candidate.window)
        return difference <= MAX_COLOUR_DIFFERENCE

    sample = np.random.default_rng(0).permutation(image_count)[:THRESHOLD_SAMPLE_SIZE].tolist()
    negatives = [_measure_negative(get_mismatch, crop, rank_candidates(crop)) for crop in sample]
    threshold = _estimate_threshold(negatives, is_segmented)
    pairs: dict[frozenset[int], DuplicatePair] = {}
    for crop in range(image_count):
        ranking = rank_candidates(crop)
        for pair in _verify_candidates(get_mismatch, has_same_colours, crop, ranking, threshold):
            key = frozenset(pair[:2])
            pairs[key] = min(pairs.get(key, pair), pair, key=lambda match: match.mismatch)
        progress.update(PROGRESS_TASK, image_count + crop + 1, 2 * image_count)
    return [*pairs.values()]


def _estimate_threshold(negatives: list[float], is_segmented: bool) -> float:
    """Return the maximum mismatch of a duplicate, as a fraction of the closest hard negatives'.

    The threshold is therefore strict for specimens of one species and lenient for street scenes. A
    small collection gives little evidence about negatives, so its threshold is reduced.
    """
    confidence = len(negatives) / THRESHOLD_SAMPLE_SIZE
    minimum = MIN_THRESHOLD_SEGMENTED if is_segmented else MIN_THRESHOLD
    quantile = float(np.quantile(negatives, NEGATIVE_QUANTILE))
    return max(minimum, THRESHOLD_RATIO * confidence * quantile)


def _rank_candidates(
    load_small: GreyImageLoader, crop: int, candidates: list[DuplicateCandidate]
) -> list[tuple[float, DuplicateCandidate]]:
    """Refine the candidates' windows. Return (correlation, candidate) pairs, highest first."""
    if not candidates:
        return []
    sources = np.stack([candidate.load_oriented_source(load_small) for candidate in candidates])
    windows = np.stack([candidate.window for candidate in candidates])
    for size in (10, 22):
        windows, correlations = align_windows(sources, load_small(crop), windows, (size, size), 2)
    order = np.argsort(-correlations)
    return [(correlations[i], candidates[i]._replace(window=windows[i])) for i in order]


def _measure_negative(
    measure_mismatch: MismatchFunction, crop: int, ranking: list[tuple[float, DuplicateCandidate]]
) -> float:
    """Return the mismatch of image `crop` with its hard negative, or 1 if it has none."""
    return measure_mismatch(crop, ranking[NEGATIVE_RANK][1]) if len(ranking) > NEGATIVE_RANK else 1


def _verify_candidates(
    measure_mismatch: MismatchFunction,
    has_same_colours: Callable[[int, DuplicateCandidate], bool],
    crop: int,
    ranking: list[tuple[float, DuplicateCandidate]],
    threshold: float,
) -> Iterator[DuplicatePair]:
    rejection_count = 0
    for correlation, candidate in ranking:
        if correlation < MIN_CORRELATION or rejection_count == MAX_REJECTIONS:
            return
        if (mismatch := measure_mismatch(crop, candidate)) > threshold:
            rejection_count += 1
        elif has_same_colours(crop, candidate):
            area = np.diff(candidate.window).prod()
            is_reoriented = candidate.quarter_turns or candidate.is_mirrored
            yield DuplicatePair(
                crop, candidate.source_index, mismatch, float(area), bool(is_reoriented)
            )
