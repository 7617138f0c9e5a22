"""The baseline for label swaps: filter by class probability, then rank by cosine similarity."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

THRESHOLDS = (0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
OLD_CLASS_THRESHOLDS = (0.1, 0.25, 0.5, 0.75)


@dataclass(frozen=True)
class ProbabilityFilter:
    """A rule that selects candidate images for a swap from their class probabilities.

    The kind "each class" thresholds P(new) and P(old) separately. "suits" thresholds the joint
    probability P(new) × (1 - P(old)). The third kind thresholds its ratio to the maximum.
    """

    kind: str
    threshold: float
    max_old_probability: float | None = None

    def compute_pass_mask(
        self, old_probabilities: np.ndarray, new_probabilities: np.ndarray
    ) -> np.ndarray:
        """Return a (swaps, images) mask. If no image passes for a swap, the most probable does."""
        joint = new_probabilities * (1 - old_probabilities)
        max_joint = joint.max(1, keepdims=True)
        if self.max_old_probability is not None:
            pass_mask = (new_probabilities >= self.threshold) & (
                old_probabilities < self.max_old_probability
            )
        elif self.kind == "suits":
            pass_mask = joint >= self.threshold
        else:
            pass_mask = joint >= self.threshold * max_joint
        return np.where(pass_mask.any(1, keepdims=True), pass_mask, joint == max_joint)


DEFAULT_FILTER = ProbabilityFilter("each class", 0.5, 0.5)


def iter_candidate_filters() -> Iterator[ProbabilityFilter]:
    """Yield the grid of filters to tune on validation images."""
    for threshold, max_old_probability in product(THRESHOLDS, OLD_CLASS_THRESHOLDS):
        yield ProbabilityFilter("each class", threshold, max_old_probability)
    for kind, threshold in product(("suits", "suits, as a share of the likeliest"), THRESHOLDS):
        yield ProbabilityFilter(kind, threshold)


class FilterThenRank:
    """Batched search for swaps whose query images are in the gallery."""

    def __init__(
        self, probabilities: np.ndarray, spaces: dict[str, np.ndarray], swaps: np.ndarray
    ) -> None:
        """Precompute each swap's probabilities and cosine similarities.

        `spaces` maps names to (images, d) unit vectors. `swaps` is (n, 3): the query row, the old
        label and the new label.
        """
        rows, old_labels, new_labels = swaps.T
        self._old_probabilities = probabilities.T[old_labels]
        self._new_probabilities = probabilities.T[new_labels]
        # Exclude each query from its own results.
        query_indices = np.arange(len(rows)), rows
        self._old_probabilities[query_indices] = 1
        self._new_probabilities[query_indices] = 0
        self._cosines = {name: vectors[rows] @ vectors.T for name, vectors in spaces.items()}

    def find_top_hits(self, probability_filter: ProbabilityFilter) -> dict[str, np.ndarray]:
        """Return the (n,) rows of the top hits in each space."""
        pass_mask = probability_filter.compute_pass_mask(
            self._old_probabilities, self._new_probabilities
        )
        return {
            name: np.where(pass_mask, cosines, -np.inf).argmax(1)
            for name, cosines in self._cosines.items()
        }
