"""Implement the WDVec paper's SIM and COMP retrieval (§3.5, §4.3) on compact vectors."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from catalog.labels.label_matrix import UNKNOWN
from index.ranking import CANDIDATE_COUNT, COSINE_RANGE, LabelConstraints, NearestRanker
from index.spaces import VectorSpace
from index.templates import Templates, l2_normalise

Q_SLIGHT, Q_HEAVY = 0.6, 1.0
CHI_OLD, CHI_NEW = 0.2, 0.07
RELEVANCE_THRESHOLD_RATIO = 0.9
"""COMP compares the classes whose cosine exceeds this fraction of their threshold."""
RERANK_FRACTION = 0.01
CLASS_CACHE_SIZE = 128


def compose_representation(
    representation: np.ndarray,
    environments: np.ndarray,
    old_label: int,
    new_label: int,
    q: float | np.ndarray,
) -> np.ndarray:
    """Return (classes, environments) D(s) with `old_label` replaced by `new_label` (§3.5).

    An array `q` adds a leading axis. `environments` is (attributes, environments) bool. The paper
    does not fix the signs of singular vectors, although its minimum and maximum depend on them;
    here each row of V has a positive sum.
    """
    u, singular, v = np.linalg.svd(representation, full_matrices=False)
    signs = np.where(v.sum(1) < 0, np.float32(-1), np.float32(1))
    u, v = u * signs, v * signs[:, None]
    u_edited, v_edited = u.copy(), v.copy()
    u_edited[[old_label, new_label]] = u[[new_label, old_label]]
    sizes = environments.sum(0)
    spread = np.ptp(v, axis=1)[:, None] * sizes / sizes.max()
    for label, start, chi in [(old_label, v.min(1), CHI_OLD), (new_label, v.mean(1), CHI_NEW)]:
        v_edited[:, environments[label]] = (start[:, None] + chi * spread)[:, environments[label]]
    blend = np.asarray(q, np.float32)[..., None, None]
    return ((u + blend * (u_edited - u)) * singular) @ (v + blend * (v_edited - v))


class ItemRepresentations:
    """Recovers the rows of items' D(s) from their compact vectors, up to one scale per item."""

    def __init__(
        self,
        templates: Templates,
        vectors: np.ndarray,
        cosines: np.ndarray | None,
        device: str = "cpu",
    ) -> None:
        self._device = device
        self.templates, self.vectors, self._cosines = templates, vectors, cosines
        # The root's columns are orthogonal, so this is the transpose of its pseudo-inverse.
        self._inverse = templates.root / np.maximum(np.square(templates.root).sum(0), 1e-20)
        self._get_projection = lru_cache(CLASS_CACHE_SIZE)(self._compute_projection)
        self.get_threshold_mask = lru_cache(CLASS_CACHE_SIZE)(self._compute_threshold_mask)

    def expand_vector(self, vector: np.ndarray) -> np.ndarray:
        """Return the (classes, environments) D(s) of a compact `vector`."""
        return self.templates.critics.affine @ (self._inverse @ vector)

    def compute_class_directions(self, label: int, vectors: np.ndarray) -> np.ndarray:
        """Return the (n, environments) unit-length row of D(s) for `label`, for each vector."""
        return l2_normalise(vectors @ self._get_projection(label))

    @cached_property
    def cosines(self) -> np.ndarray:
        """(n, classes) cosines of rows with their templates, computed if they are not stored."""
        if self._cosines is not None:
            return self._cosines
        templates = enumerate(l2_normalise(self.templates.critics.templates))
        return np.stack(
            [self.compute_class_directions(c, self.vectors) @ row for c, row in templates], 1
        )

    def compute_relevance_weights(self, rows: np.ndarray | slice) -> np.ndarray:
        """Return the (rows, classes) weight of each class in COMP's mean cosine."""
        relevant = self.cosines[rows] > RELEVANCE_THRESHOLD_RATIO * self.templates.thresholds
        return relevant / np.maximum(relevant.sum(1, keepdims=True, dtype=np.float32), 1)

    @cached_property
    def relevance_space(self) -> VectorSpace:
        return VectorSpace(
            self.compute_relevance_weights(slice(None)), uses_cosine=True, device=self._device
        )

    def _compute_projection(self, label: int) -> np.ndarray:
        return (self.templates.critics.affine[label] @ self._inverse).T

    def _compute_threshold_mask(self, label: int) -> np.ndarray:
        """Return an (n,) mask of the items whose cosine exceeds the threshold of `label`."""
        return self.cosines[:, label] > self.templates.thresholds[label]


class SimRanker:
    """SIM: rank the nearest items that pass the label thresholds first, then the others."""

    score_range = 2 * COSINE_RANGE

    def __init__(
        self,
        nearest_ranker: NearestRanker,
        representations: ItemRepresentations,
        requested_labels: dict[int, bool],
        constraints: LabelConstraints,
    ) -> None:
        self._nearest, self._passing = nearest_ranker, np.ones(len(representations.vectors), bool)
        known_labels = constraints.ground_truth.T != UNKNOWN
        for (label, is_required), is_known in zip(
            requested_labels.items(), known_labels, strict=True
        ):
            self._passing &= (representations.get_threshold_mask(label) == is_required) | is_known

    def find_candidates(self, k: int, mask: np.ndarray) -> np.ndarray:
        rows = self._nearest.find_candidates(k, mask & self._passing)
        if len(rows) >= k:
            return rows
        return np.append(rows, self._nearest.find_candidates(k - len(rows), mask & ~self._passing))

    def score_rows(self, rows: np.ndarray) -> np.ndarray:
        return self._nearest.score_rows(rows) - COSINE_RANGE * ~self._passing[rows]


@dataclass(frozen=True)
class CompRanker:
    """COMP: score by mean cosine with a composed D(s), over each item's relevant classes."""

    representations: ItemRepresentations
    target: np.ndarray
    """(classes, environments) composed representation, with rows of unit length."""
    score_range = COSINE_RANGE

    def find_candidates(self, k: int, mask: np.ndarray) -> np.ndarray:
        """Retrieve candidates by approximating each relevant row with its class template."""
        templates = l2_normalise(self.representations.templates.critics.templates)
        cosines = np.vecdot(self.target, templates)
        count = k + max(4 * CANDIDATE_COUNT, int(RERANK_FRACTION * len(mask)))
        # The weights sum to 1, so adding 1 preserves the order and ranks classless items last.
        rows = self.representations.relevance_space.find_candidates(cosines + 1, count, mask)
        return np.sort(rows)

    def score_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return (rows,) mean cosines, or -1 for an item with no relevant class."""
        weights = self.representations.compute_relevance_weights(rows).T
        vectors = self.representations.vectors[rows]
        means = np.zeros(len(rows))
        for label in np.flatnonzero(weights.any(1)).tolist():
            members = np.flatnonzero(weights[label])
            directions = self.representations.compute_class_directions(label, vectors[members])
            means[members] += weights[label, members] * (directions @ self.target[label])
        return np.where(weights.any(0), means, -1)
