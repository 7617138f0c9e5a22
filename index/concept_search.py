"""Rank items by concepts (text or added labels), or by labels alone without a query image."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, log_expit

from index.concepts import Concept
from index.ranking import LabelConstraints, NearestRanker
from index.spaces import VectorSpace
from index.templates import l2_normalise

LABEL_AGREEMENT_WEIGHT = 0.5
"""Weight of label agreement in image similarity. The remainder is the mean-centred cosine."""
EXTRA_CANDIDATE_COUNT = 100
"""Candidates retrieved beyond k for each search direction."""
SIGMOID_SLOPES = (0.02, 0.06, 0.2)
"""Derivatives of probability with respect to log-odds, up to nearly the maximum of 0.25."""
MIN_MATCH_RATIO, MIN_PROBABILITY = 0.25, 1e-30


@dataclass(frozen=True)
class ImageSimilarity:
    """Similarity to a query image, from backbone features and, optionally, trained labels."""

    space: VectorSpace
    query_features: np.ndarray
    centre: np.ndarray
    label_agreement: Callable[[np.ndarray], np.ndarray] | None

    @property
    def search_direction(self) -> np.ndarray:
        """The approximate (d,) gradient of `score_rows` with respect to an item's features."""
        centred = self.query_features - self.centre
        cosine_weight = 1 - LABEL_AGREEMENT_WEIGHT * bool(self.label_agreement)
        return cosine_weight * centred / max(centred @ centred, 1e-12)

    def score_rows(self, rows: np.ndarray) -> np.ndarray:
        query = l2_normalise(self.query_features - self.centre)
        cosines = l2_normalise(self.space.vectors[rows] - self.centre) @ query
        if not self.label_agreement:
            return cosines
        weight = LABEL_AGREEMENT_WEIGHT
        return (1 - weight) * cosines + weight * self.label_agreement(rows)


@dataclass(frozen=True)
class ConceptRanker:
    """Score = similarity − `weight` × P(item fails the concepts or label constraints).

    Without `image_similarity`, the score is the log-odds of matching them.
    """

    space: VectorSpace
    """The space of backbone features."""
    concepts: Sequence[tuple[Concept, bool]]
    """(concept, flag) pairs: True if the concept is required, False if it is excluded."""
    constraints: LabelConstraints | None
    image_similarity: ImageSimilarity | NearestRanker | None
    weight: float
    score_range = 0.0
    """Concepts have no ground truth, so all items are in one tier and need no offset."""

    def compute_probabilities(self, rows: np.ndarray) -> np.ndarray:
        """Return (rows, labels + concepts) probabilities of each requested label and concept."""
        labels = [self.constraints.compute_probabilities(rows)] if self.constraints else []
        return np.hstack([*labels, expit(self._compute_log_odds(rows))])

    def compute_match_probability(self, rows: np.ndarray) -> np.ndarray:
        """Return the (rows,) probability of satisfying all concepts and label constraints."""
        return np.exp(self._compute_log_match(rows))

    def score_rows(self, rows: np.ndarray) -> np.ndarray:
        log_match = self._compute_log_match(rows)
        miss_probability = -np.expm1(log_match)
        if self.image_similarity:
            return self.image_similarity.score_rows(rows) - self.weight * miss_probability
        return log_match - np.log(miss_probability.clip(MIN_PROBABILITY))

    def find_candidates(self, k: int, mask: np.ndarray) -> np.ndarray:
        """Search along several directions, because the score is nonlinear in the features."""
        pools = [mask]
        if self.constraints:
            match = self.constraints.compute_match_probability(slice(None)) * mask
            pools.append(mask & (match >= MIN_MATCH_RATIO * match.max()))
        count = k + EXTRA_CANDIDATE_COUNT
        directions = [
            l2_normalise(vector).astype(np.float32) for vector in self._generate_directions()
        ]
        candidates = [
            self.space.find_candidates(direction, count, pool)
            for direction in directions
            for pool in pools
        ]
        if isinstance(self.image_similarity, NearestRanker):
            candidates += [self.image_similarity.find_candidates(count, pool) for pool in pools]
            # The other space ignores concepts, so also search it among likely matches only.
            likely_mask = np.zeros_like(mask)
            likely_mask[self.space.find_candidates(directions[0], 10 * count, pools[-1])] = True
            candidates.append(self.image_similarity.find_candidates(count, likely_mask))
        return np.unique(np.concatenate(candidates))

    def _generate_directions(self) -> Iterator[np.ndarray]:
        zero = np.zeros(1)
        required, excluded = (
            sum((concept.weights for concept, flag in self.concepts if flag == is_required), zero)
            for is_required in (True, False)
        )
        # Exclusions get half weight: most items already lack an excluded concept.
        yield (combined := required - excluded / 2)
        if required.any() and excluded.any():
            yield required
        if isinstance(self.image_similarity, ImageSimilarity):
            for slope in SIGMOID_SLOPES:
                yield self.image_similarity.search_direction + slope * self.weight * combined

    def _compute_log_odds(self, rows: np.ndarray) -> np.ndarray:
        features = self.space.vectors[rows]
        return np.stack([concept.compute_log_odds(features) for concept, _ in self.concepts], 1)

    def _compute_log_match(self, rows: np.ndarray) -> np.ndarray:
        signs = [1 if is_required else -1 for _, is_required in self.concepts]
        log_match = log_expit(self._compute_log_odds(rows) * signs).sum(1)
        if not self.constraints:
            return log_match
        label_match = self.constraints.compute_match_probability(rows)
        return log_match + np.log(label_match.clip(MIN_PROBABILITY))


@dataclass(frozen=True)
class LabelProbabilityRanker:
    """Score by predicted match probability, which also orders items that are known to match."""

    constraints: LabelConstraints
    score_range = 1.0

    def find_candidates(self, k: int, mask: np.ndarray) -> np.ndarray:
        """Return the exact top `k` and ties, from stored probabilities without reading vectors."""
        rows = np.flatnonzero(mask)
        if len(rows) <= k:
            return rows
        scores = self.score_rows(rows)
        return rows[scores >= np.partition(scores, -k)[-k]]

    def score_rows(self, rows: np.ndarray) -> np.ndarray:
        constraints, probabilities = self.constraints, np.ones(len(rows))
        labels = np.arange(constraints.predicted.shape[1])[constraints.label_indices]
        for label, is_required in zip(labels, constraints.is_required, strict=True):
            predicted = constraints.predicted[:, label][rows]
            probabilities *= predicted if is_required else 1 - predicted
        return probabilities
