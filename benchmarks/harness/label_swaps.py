"""Sample and score label swaps on COCO, and search with variants of COMP.

A swap is (query row, old label, new label). A correct hit has the new label and not the old.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from benchmarks.harness.filter_baseline import FilterThenRank
from catalog.labels.label_matrix import LabelMatrix
from index.gallery import Gallery
from index.options import ResolvedQuery
from index.ranking import COSINE_RANGE
from index.sim_comp import Q_HEAVY, RELEVANCE_THRESHOLD_RATIO, compose_representation
from index.templates import Templates, l2_normalise
from index.vectors import compute_feature_arrays

SWAP_COUNT, MIN_CATEGORY_IMAGES = 500, 10
Q_VALUES = np.linspace(0, 1, 21)


@dataclass(frozen=True)
class SwapExperiment:
    """A gallery of images held out from the training of `templates`, with swaps among them."""

    templates: Templates
    features: np.ndarray
    labels: LabelMatrix
    swap_count: int
    feature_mean: np.ndarray
    """The mean feature vector of the training images."""

    @cached_property
    def label_matrix(self) -> np.ndarray:
        """The (n, labels) boolean ground truth, with all supercategories set to False."""
        column = [column.name for column in self.labels.columns].index("category")
        return self.labels.present.toarray() & (self.labels.column_indices == column)

    @cached_property
    def swap_queries(self) -> list[tuple[int, int, int]]:
        """`swap_count` seeded swaps on images that have at least two categories."""
        rng, label_matrix = np.random.default_rng(0), self.label_matrix
        is_common = label_matrix.sum(0) >= MIN_CATEGORY_IMAGES
        swaps = []
        for row in rng.choice(np.flatnonzero(label_matrix.sum(1) >= 2), self.swap_count):
            old = rng.choice(np.flatnonzero(label_matrix[row]))
            new = rng.choice(np.flatnonzero(is_common & ~label_matrix[row]))
            swaps.append((row, int(old), int(new)))
        return swaps

    @cached_property
    def gallery_arrays(self) -> dict[str, np.ndarray]:
        return compute_feature_arrays(self.features, self.templates, self.labels.columns)

    def create_searcher(
        self, method: str, weight: float | None = None, use_known_labels: bool = False
    ) -> Callable:
        """Return a function from a swap to the row of its top hit, searching with `method`."""
        labels = replace(self.labels, known=self.labels.known & use_known_labels)
        gallery = Gallery(self.gallery_arrays, labels, self.templates)

        def find_top_hit(row: int, old: int, new: int) -> int:
            request = ResolvedQuery(
                "templates", {old: False, new: True}, (old, new), method, weight
            )
            query = {name: array[[row]] for name, array in self.gallery_arrays.items()}
            hits = gallery.search(query, 1, np.arange(len(self.label_matrix)) != row, request).rows
            # With known labels, a swap that no image satisfies has no hit: return any other row.
            return hits[0] if len(hits) else (row + 1) % len(self.label_matrix)

        return find_top_hit

    @cached_property
    def filter_baseline(self) -> FilterThenRank:
        spaces = {
            "templates": self.gallery_arrays["templates"],
            "features": l2_normalise(self.features),
            "centred features": l2_normalise(self.features - self.feature_mean),
        }
        return FilterThenRank(
            self.gallery_arrays["probabilities"], spaces, np.array(self.swap_queries)
        )

    def find_top_hits(self, searcher: Callable[[int, int, int], int]) -> np.ndarray:
        return np.array([searcher(*swap) for swap in self.swap_queries])

    def score_each_swap(self, hits: np.ndarray) -> dict[str, np.ndarray]:
        """Return the scores of `score_swap_hits` and the hit's template similarity to its query."""
        swaps, vectors = np.array(self.swap_queries), self.gallery_arrays["templates"]
        similarity = np.vecdot(vectors[swaps[:, 0]], vectors[hits])
        return score_swap_hits(self.label_matrix, swaps, hits) | {"similarity": similarity}

    def summarise_scores(self, hits: np.ndarray) -> dict:
        """Return the mean of each score, and the standard errors of precision and context."""
        scores = self.score_each_swap(hits)
        means = {name: values.mean(dtype=float) for name, values in scores.items()}
        return means | {
            f"{name}_error": compute_standard_error(scores[name])
            for name in ("precision", "context")
        }

    def compare_hits(self, candidate_hits: np.ndarray, baseline_hits: np.ndarray) -> dict:
        """Return the mean paired difference, candidate minus baseline, with its standard error."""
        candidate = self.score_each_swap(candidate_hits)
        baseline = self.score_each_swap(baseline_hits)
        comparison = {}
        for name in ("precision", "context"):
            differences = candidate[name] - baseline[name]
            comparison |= {
                f"{name}_lead": differences.mean(),
                f"{name}_lead_error": compute_standard_error(differences),
            }
        return comparison


def score_swap_hits(
    label_matrix: np.ndarray, swaps: np.ndarray, hits: np.ndarray
) -> dict[str, np.ndarray]:
    """Return (n,) scores for the top `hits` of (n, 3) `swaps`.

    "precision" is 1 if the hit has the new label and not the old. "context" is the F1 between the
    other labels of the hit and of the query. "has_old" is whether the hit has the old label.
    """
    rows, old, new = swaps.T
    query_labels, hit_labels, indices = label_matrix[rows], label_matrix[hits], np.arange(len(rows))
    is_correct = hit_labels[indices, new] & ~hit_labels[indices, old]
    has_old = hit_labels[indices, old]
    for labels in (query_labels, hit_labels):
        labels[indices, old] = labels[indices, new] = False
    context = 2 * (query_labels & hit_labels).sum(1) / (query_labels.sum(1) + hit_labels.sum(1))
    return {"precision": is_correct.astype(float), "context": context, "has_old": has_old}


def compute_standard_error(values: np.ndarray) -> float:
    """Return the standard error of the mean of `values`."""
    return values.std() / len(values) ** 0.5


def find_best_other_row(scores: np.ndarray, row: int) -> np.ndarray:
    """Return the argmax of `scores` along the last axis, excluding index `row`."""
    return np.where(np.arange(scores.shape[-1]) == row, -np.inf, scores).argmax(-1)


class CompVariants:
    """Brute-force COMP search: as published, in alternative interpretations, and for every q."""

    def __init__(self, experiment: SwapExperiment) -> None:
        self.experiment, templates = experiment, experiment.templates
        self.representations = templates.critics.representations(experiment.features)
        self.unit_representations = l2_normalise(self.representations)
        self.templates = l2_normalise(templates.critics.templates)
        is_relevant = (
            experiment.gallery_arrays["cosines"] > RELEVANCE_THRESHOLD_RATIO * templates.thresholds
        )
        weights = is_relevant / np.maximum(is_relevant.sum(1, keepdims=True, dtype=np.float32), 1)
        self.weighted_representations = (self.unit_representations * weights[..., None]).reshape(
            len(weights), -1
        )

    def compose_query(self, row: int, old: int, new: int, q: float | np.ndarray) -> np.ndarray:
        """Return the row-normalised COMP representation of a swap at strength `q`."""
        return l2_normalise(
            compose_representation(
                self.representations[row], self.experiment.templates.environments, old, new, q
            )
        )

    def search_as_published(self, row: int, old: int, new: int, q: float) -> int:
        """Return the top hit of COMP as the paper defines it."""
        return find_best_other_row(
            self.weighted_representations @ self.compose_query(row, old, new, q).ravel(), row
        )

    def search_swapped_rows(self, row: int, old: int, new: int) -> int:
        """Return the top hit after swapping the old and new rows of the query representation."""
        target = self.unit_representations[row].copy()
        target[[old, new]] = target[[new, old]]
        return find_best_other_row(self.weighted_representations @ target.ravel(), row)

    def search_ideal_rows(self, row: int, old: int, new: int, constrained: bool = False) -> int:
        """Return the top hit for an ideal composition, which is an upper bound on COMP.

        The new label's row is its template, and the old label's row is its negated template. With
        `constrained`, images classified as having the new label rank first.
        """
        target = self.unit_representations[row].copy()
        target[new], target[old] = self.templates[new], -self.templates[old]
        has_new = (
            self.experiment.gallery_arrays["cosines"][:, new]
            > self.experiment.templates.thresholds[new]
        )
        scores = self.weighted_representations @ target.ravel()
        return find_best_other_row(
            np.where(has_new, scores + COSINE_RANGE, scores) if constrained else scores, row
        )

    def search_query_classes(self, row: int, old: int, new: int) -> int:
        """Return the top hit, averaging over the query's relevant classes, not the candidate's."""
        target = self.compose_query(row, old, new, Q_HEAVY)
        cosines = np.vecdot(target, self.templates)
        is_relevant = cosines > RELEVANCE_THRESHOLD_RATIO * self.experiment.templates.thresholds
        is_relevant[[old, new]] = True
        return find_best_other_row(
            np.vecdot(self.unit_representations[:, is_relevant], target[is_relevant]).mean(1), row
        )

    def measure_flip_thresholds(self) -> list[dict]:
        """Return statistics of the minimum q at which the new class wins, over swaps that flip."""
        min_q_values: dict[str, list[float]] = {"the composed rows": [], "the first hit": []}
        for row, old, new in self.experiment.swap_queries:
            targets = self.compose_query(row, old, new, Q_VALUES)
            cosines = np.vecdot(targets, self.templates)
            hits = find_best_other_row(
                targets.reshape(len(targets), -1) @ self.weighted_representations.T, row
            )
            hit_labels = self.experiment.label_matrix[hits]
            flip_masks = cosines[:, new] > cosines[:, old], hit_labels[:, new] & ~hit_labels[:, old]
            for q_values, is_flipped in zip(min_q_values.values(), flip_masks, strict=True):
                if is_flipped.any() and not is_flipped[0]:
                    q_values.append(Q_VALUES[is_flipped][0])
        return [
            {
                "method": f"q that flips {name}",
                "q": np.mean(q_values),
                "q_deviation": np.std(q_values),
                "flipped": len(q_values) / self.experiment.swap_count,
            }
            for name, q_values in min_q_values.items()
        ]
