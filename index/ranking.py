"""Rank items by similarity to a query image and by label constraints."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from catalog.labels.label_matrix import NO, UNKNOWN, YES
from index.options import FILTER_WEIGHT
from index.spaces import VectorSpace

COSINE_RANGE = 2.0
CANDIDATE_COUNT = 300


@dataclass(frozen=True)
class LabelConstraints:
    """The m labels that a query requires or excludes, and their values for n items."""

    is_required: np.ndarray
    """(m,) bool: True if the label is required, False if it is excluded."""
    ground_truth: np.ndarray
    """(n, m) YES, NO or UNKNOWN."""
    predicted: np.ndarray
    """Predicted probabilities, of which `label_indices` selects the (n, m) requested ones."""
    label_indices: list[int] | slice = field(default_factory=lambda: slice(None))

    def compute_probabilities(self, rows: np.ndarray | slice) -> np.ndarray:
        """Return (rows, m) label probabilities: 0 or 1 where the ground truth is known."""
        truth = self.ground_truth[rows]
        return np.where(truth == UNKNOWN, self.predicted[rows][:, self.label_indices], truth)

    def compute_match_probability(self, rows: np.ndarray | slice) -> np.ndarray:
        """Return the (rows,) probability of having all required labels and no excluded one."""
        probabilities = self.compute_probabilities(rows)
        return np.where(self.is_required, probabilities, 1 - probabilities).prod(1)

    def split_into_tiers(self, mask: np.ndarray) -> list[np.ndarray]:
        """Split `mask` into two (n,) masks: known matches, and unconfirmed possible matches."""
        confirmed, possible = mask.copy(), mask.copy()
        for is_required, ground_truth in zip(self.is_required, self.ground_truth.T, strict=True):
            confirmed &= ground_truth == (YES if is_required else NO)
            possible &= ground_truth != (NO if is_required else YES)
        return [confirmed, possible ^ confirmed]


class Ranker(Protocol):
    """A scoring method. Calling `score_rows` on all rows is its brute-force reference."""

    @property
    def score_range(self) -> float:
        """An upper bound on the difference between two scores."""

    def find_candidates(self, k: int, mask: np.ndarray) -> np.ndarray:
        """Return distinct rows in the (n,) `mask` that include its best `k`, or all if fewer."""

    def score_rows(self, rows: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True)
class NearestRanker:
    """Score by similarity alone. In the templates space this is the WDVec paper's NN."""

    space: VectorSpace
    query: np.ndarray
    score_range = COSINE_RANGE

    def find_candidates(self, k: int, mask: np.ndarray) -> np.ndarray:
        return self.space.find_candidates(self.query, k, mask)

    def score_rows(self, rows: np.ndarray) -> np.ndarray:
        return self.space.compute_similarities(self.query, rows)


@dataclass(frozen=True)
class PenalisedRanker:
    """Score = similarity − `weight` × P(item fails the label constraints)."""

    space: VectorSpace
    query: np.ndarray
    constraints: LabelConstraints
    weight: float = FILTER_WEIGHT

    @property
    def score_range(self) -> float:
        return COSINE_RANGE + self.weight

    def find_candidates(self, k: int, mask: np.ndarray) -> np.ndarray:
        count = max(k, CANDIDATE_COUNT)
        match = self.constraints.compute_match_probability(slice(None)) * mask
        # The nearest items may all lack a rare label, so also search among likelier matches.
        pools = [mask & (match >= ratio * match.max()) for ratio in (0, 0.5, 0.9)]
        nearest = [self.space.find_candidates(self.query, count, pool) for pool in pools]
        return np.unique(np.concatenate(nearest))

    def score_rows(self, rows: np.ndarray) -> np.ndarray:
        miss_probability = 1 - self.constraints.compute_match_probability(rows)
        return self.space.compute_similarities(self.query, rows) - self.weight * miss_probability


def rank_items(
    space: VectorSpace,
    query: np.ndarray,
    k: int,
    mask: np.ndarray,
    constraints: LabelConstraints | None = None,
    ranker: Ranker | None = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the rows, scores and similarities of the best `k` items in the (n,) `mask`.

    With any `ranker`, items known to fail `constraints` are omitted and known matches come first.
    """
    ranker = ranker or (
        PenalisedRanker(space, query, constraints) if constraints else NearestRanker(space, query)
    )
    tiers = constraints.split_into_tiers(mask) if constraints else [mask]
    rows, scores = select_top_k(ranker, k, tiers)
    return rows, scores, space.compute_similarities(query, rows)


def select_top_k(ranker: Ranker, k: int, tiers: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and scores of the best `k` items, taking the (n,) masks `tiers` in order.

    Each later tier's scores are lowered by `ranker.score_range`, so that scores stay sorted.
    """
    rows, scores = np.zeros(0, np.int64), np.zeros(0)
    for tier, pool in enumerate(tiers):
        if (remaining := min(k, len(pool)) - len(rows)) and pool.any():
            candidates = ranker.find_candidates(remaining, pool)
            new_scores = ranker.score_rows(candidates)
            best = np.argsort(-new_scores, kind="stable")[:remaining]
            rows = np.append(rows, candidates[best])
            scores = np.append(scores, new_scores[best].astype(float) - tier * ranker.score_range)
    return rows, scores
