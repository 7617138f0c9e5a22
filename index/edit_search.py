"""Rank items for the default edit query, trading requested labels against image similarity."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from catalog.labels.label_matrix import UNKNOWN, YES, LabelMatrix
from index.ann import TUNING_QUERY_COUNT
from index.ranking import CANDIDATE_COUNT, COSINE_RANGE, LabelConstraints
from index.spaces import VectorSpace

COSINE_WEIGHT = 0.1
"""Weight of the template cosine in similarity. The remainder is agreement on unrequested labels."""
AGREEMENT_SMOOTHING = 0.1
"""Added to the agreement's denominator, so that two images without labels score 0."""
OTHER_COLUMN_WEIGHT = 0.25
"""Weight of other columns when a tag is requested: they are often coarser copies of the tags."""
VECTOR_SCALE = 0.25
"""Scale of the template vector in a profile, so that quantisation favours the label scores."""
LINEARISATION_FRACTION = 0.25
"""Fraction of the maximum agreement at which the score is linearised for candidate retrieval."""
MIN_PLAUSIBLE_RATIO, TOP_PREDICTION_COUNT = 0.25, 100


def _sharpen_probabilities(probabilities: np.ndarray) -> np.ndarray:
    """Raise to the power 1.5, so that many small probabilities do not sum to a label."""
    return probabilities * np.sqrt(probabilities)


class LabelStatus:
    """For one label: its (n,) ground truth, the items that may have it, and the top predictions."""

    def __init__(self, ground_truth: np.ndarray, predicted: np.ndarray) -> None:
        self.ground_truth = ground_truth
        predictions = np.where(ground_truth == UNKNOWN, predicted, -1)
        self.plausible_mask = (ground_truth == YES) | (
            predictions >= MIN_PLAUSIBLE_RATIO * predictions.max(initial=0)
        )
        count = min(TOP_PREDICTION_COUNT, len(ground_truth))
        self.top_predicted_rows = np.argpartition(predictions, -count)[-count:].copy()


@dataclass(frozen=True)
class LabelProfiles:
    """Lazy (n, labels + d) array of each item's label scores and scaled template vector."""

    labels: LabelMatrix
    probabilities: np.ndarray
    template_vectors: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        count, dimension = self.template_vectors.shape
        return count, self.probabilities.shape[1] + dimension

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        return np.hstack(
            [self.compute_label_scores(rows), VECTOR_SCALE * self.template_vectors[rows]]
        )

    def compute_label_scores(self, rows: np.ndarray | slice) -> np.ndarray:
        """Return (rows, labels) scores: 0 or 1 where known, else the sharpened probability."""
        predicted = _sharpen_probabilities(self.probabilities[rows])
        if not self.labels.known[rows].any():
            return predicted
        ground_truth = self.labels.take(rows).to_dense()
        return np.where(ground_truth == UNKNOWN, predicted, ground_truth)


@dataclass(frozen=True)
class EditQuery:
    """A query image's label probabilities and template vector, with the requested labels."""

    probabilities: np.ndarray
    vector: np.ndarray
    requested_labels: dict[int, bool]
    """Maps a label index to True if the label is required, or False if it is excluded."""
    labels: LabelMatrix
    weight: float

    @cached_property
    def label_scores(self) -> np.ndarray:
        return _sharpen_probabilities(self.probabilities)

    @cached_property
    def context_weights(self) -> np.ndarray:
        """(labels,) weights in the agreement: 0 if requested, or excluded by a required class."""
        columns, column_indices = self.labels.columns, self.labels.column_indices
        requested_columns = column_indices[[*self.requested_labels]]
        has_tags = any(
            len(columns[index].labels) > 1 and not columns[index].exclusive
            for index in requested_columns
        )
        weights = np.full(len(column_indices), OTHER_COLUMN_WEIGHT if has_tags else 1, np.float32)
        weights[np.isin(column_indices, requested_columns)] = 1
        for label, is_required in self.requested_labels.items():
            excludes_column = is_required and columns[column_indices[label]].exclusive
            weights[column_indices == column_indices[label] if excludes_column else label] = 0
        return weights

    def compute_similarity(self, item_label_scores: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """Return (n,) similarities to the query: label agreement plus the weighted cosine."""
        return self.compute_agreement(item_label_scores) + COSINE_WEIGHT * (vectors @ self.vector)

    def compute_agreement(self, item_label_scores: np.ndarray) -> np.ndarray:
        """Return the (n,) weighted expected F1 between items' context labels and the query's."""
        query_scores = self.label_scores * self.context_weights
        denominator = (
            item_label_scores @ self.context_weights + query_scores.sum() + AGREEMENT_SMOOTHING
        )
        return (1 - COSINE_WEIGHT) * (2 * (item_label_scores @ query_scores) / denominator)

    @cached_property
    def max_agreement(self) -> tuple[float, float]:
        """The highest agreement that any item could reach, and its denominator."""
        query_scores = self.label_scores * self.context_weights
        order = np.argsort(-self.label_scores)
        totals = self.context_weights[order].cumsum() + query_scores.sum() + AGREEMENT_SMOOTHING
        agreements = 2 * query_scores[order].cumsum() / totals
        return agreements.max(), totals[agreements.argmax()]

    def compute_search_direction(self, required_scale: float, excluded_scale: float) -> np.ndarray:
        """Return a vector whose inner product with a profile approximates the score.

        `required_scale` and `excluded_scale` multiply the weights of required and excluded labels.
        With both at 1, the approximation holds for items that satisfy the constraints.
        """
        agreement, total = self.max_agreement
        gains = 2 * self.label_scores - LINEARISATION_FRACTION * agreement
        direction = (1 - COSINE_WEIGHT) * self.context_weights * gains / total
        for label, is_required in self.requested_labels.items():
            direction[label] = self.weight * (required_scale if is_required else -excluded_scale)
        return np.hstack([direction, COSINE_WEIGHT / VECTOR_SCALE * self.vector], dtype=np.float32)


@dataclass(frozen=True)
class EditRanker:
    """Score = similarity − `query.weight` × P(item fails the label constraints).

    Both terms are expectations, so the first hit maximises the expected weighted sum.
    """

    space: VectorSpace
    profiles: LabelProfiles
    query: EditQuery
    constraints: LabelConstraints
    required_labels: list[LabelStatus]

    @property
    def score_range(self) -> float:
        return COSINE_RANGE + self.query.weight

    def find_candidates(self, k: int, mask: np.ndarray) -> np.ndarray:
        """Return the best `k` rows in `mask`. Search plausible items first, then all if needed."""
        query, count = self.query, k if self.space.ann_index else 2 * k + CANDIDATE_COUNT
        plausible, rows = mask.copy(), np.zeros(0, np.int64)
        for status in self.required_labels:
            plausible &= status.plausible_mask
            # An approximate index barely represents a rare label, so add its top predictions.
            rows = np.union1d(rows, status.top_predicted_rows[mask[status.top_predicted_rows]])
        max_similarity = (1 - COSINE_WEIGHT) * query.max_agreement[0] + COSINE_WEIGHT
        sufficient_score = max_similarity - (1 - MIN_PLAUSIBLE_RATIO) * query.weight
        # Failing a second label costs nothing more, so such items get their own direction.
        for scales, pool in [((1, 1), plausible), ((0.5, 0), mask)]:
            direction = query.compute_search_direction(*scales)
            candidates = self.space.find_candidates(direction, count, pool)
            rows = np.append(candidates, np.setdiff1d(rows, candidates, True))
            rows, scores = self._score_contenders(rows, k)
            best = np.argsort(-scores, kind="stable")[:k]
            rows = rows[best]
            if len(rows) == k and scores[best[-1]] >= sufficient_score:
                break
        return rows

    def _score_contenders(self, rows: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the sorted `rows` that could reach the top `k`, and their scores.

        A row that misses the top `k` even with a cosine of 1 is dropped without reading its vector.
        """
        if len(rows := np.sort(rows)) <= k:
            return rows, self.score_rows(rows)
        agreement = self.query.compute_agreement(self.profiles.compute_label_scores(rows))
        penalty = self.query.weight * (1 - self.constraints.compute_match_probability(rows))

        def compute_scores(indices: np.ndarray) -> np.ndarray:
            cosines = self.profiles.template_vectors[rows[indices]] @ self.query.vector
            return agreement[indices] + COSINE_WEIGHT * cosines - penalty[indices]

        label_scores = agreement - penalty
        min_score = compute_scores(np.argpartition(label_scores, -k)[-k:]).min()
        contenders = np.flatnonzero(label_scores + COSINE_WEIGHT >= min_score - 1e-6)
        return rows[contenders], compute_scores(contenders)

    def score_rows(self, rows: np.ndarray) -> np.ndarray:
        similarity = self.query.compute_similarity(
            self.profiles.compute_label_scores(rows), self.profiles.template_vectors[rows]
        )
        miss_probability = 1 - self.constraints.compute_match_probability(rows)
        return similarity - self.query.weight * miss_probability


def sample_tuning_queries(profiles: LabelProfiles) -> np.ndarray:
    """Return search directions for index tuning: random items without their likeliest label."""
    queries = []
    for row in np.random.default_rng(0).integers(profiles.shape[0], size=TUNING_QUERY_COUNT):
        probabilities, vector = profiles.probabilities[row], profiles.template_vectors[row]
        query = EditQuery(
            probabilities, vector, {int(probabilities.argmax()): False}, profiles.labels, 0
        )
        queries.append(query.compute_search_direction(0, 0))
    return np.stack(queries)
