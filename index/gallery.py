"""Search a set of items: manage its vector spaces and indexes, and select a ranker per query."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np

from catalog.labels.label_matrix import LabelMatrix
from catalog.runtime.devices import Device
from index import options
from index.ann import CHUNK_ROWS, AnnIndex, VectorSource, build_tuned_index
from index.concept_search import ConceptRanker, ImageSimilarity, LabelProbabilityRanker
from index.edit_search import (
    EditQuery,
    EditRanker,
    LabelProfiles,
    LabelStatus,
    sample_tuning_queries,
)
from index.options import ResolvedQuery
from index.ranking import (
    LabelConstraints,
    NearestRanker,
    PenalisedRanker,
    Ranker,
    rank_items,
    select_top_k,
)
from index.sim_comp import (
    Q_HEAVY,
    Q_SLIGHT,
    CompRanker,
    ItemRepresentations,
    SimRanker,
    compose_representation,
)
from index.spaces import VectorSpace
from index.templates import Templates, l2_normalise
from index.vectors import CODE_SPACES, FEATURE_SPACE, ItemArrays, get_space_vectors, list_spaces

PROFILE_SPACE = "profiles"
MAX_EXACT_SEARCH_VALUES = 20_000_000
"""A space with at most this many values (items × dimensions) is searched exactly, in about 5 ms."""
EDIT_BUDGET_FACTOR = 2
"""Edits request rare label combinations, whose hits span more lists than the tuning queries'."""
SPACE_CACHE_SIZE, LABEL_CACHE_SIZE = 16, 256


class SearchResult(NamedTuple):
    """The hits of one query, best first."""

    rows: np.ndarray
    scores: np.ndarray
    similarities: np.ndarray
    probabilities: np.ndarray
    """(rows, requested labels and concepts)"""


class Gallery:
    """Searchable items. Data derived for a space or a label is cached on first use."""

    def __init__(
        self,
        arrays: ItemArrays,
        labels: LabelMatrix,
        templates: Templates | None = None,
        load_index: Callable[[str], AnnIndex | None] = lambda name: None,
        device: Device = "cpu",
    ) -> None:
        """`load_index` returns the saved `build_index` result for a space name, or None."""
        self.arrays, self.labels, self.device = arrays, labels, device
        self._templates, self._load_index = templates, load_index
        # Avoid a reference cycle: Ray Serve freezes the garbage collector, so it would leak.
        proxy = weakref.proxy(self)
        self.get_space = lru_cache(SPACE_CACHE_SIZE)(partial(Gallery._build_space, proxy))
        self._get_label_status = lru_cache(LABEL_CACHE_SIZE)(
            partial(Gallery._build_label_status, proxy)
        )

    @property
    def large_spaces(self) -> list[str]:
        """Names of the spaces that are large enough to need an approximate index."""
        names = list_spaces(self.arrays)
        if "templates" in self.arrays:
            names.append(PROFILE_SPACE)
        return [
            name
            for name in names
            if np.prod(self._get_vectors(name).shape) > MAX_EXACT_SEARCH_VALUES
        ]

    def build_index(self, space_name: str, target_recall: float) -> AnnIndex:
        """Build an approximate index of `space_name`, tuned to `target_recall`."""
        if space_name != PROFILE_SPACE:
            # On unit vectors L2 ranks as the cosine does, and survives quantisation far better.
            # Features need the inner product, because text queries lie far from all images.
            return build_tuned_index(
                self._get_vectors(space_name), space_name == FEATURE_SPACE, target_recall, None
            )
        index = build_tuned_index(
            self._profiles, True, target_recall, sample_tuning_queries(self._profiles)
        )
        return replace(index, scan_budget=EDIT_BUDGET_FACTOR * index.scan_budget)

    def search(
        self,
        query: ItemArrays,
        k: int,
        mask: np.ndarray,
        request: ResolvedQuery,
        swap_shift: np.ndarray | None = None,
    ) -> SearchResult:
        """Return the best `k` items in the (n,) bool `mask` for one image's `query` arrays.

        When searching several galleries, pass their joint `compute_swap_shift` as `swap_shift`.
        """
        constraints = self.build_constraints(request.requested_labels)
        if request.concepts:
            return self._search_concepts(query, k, mask, request, constraints)
        if constraints and not request.has_image:
            tiers = constraints.split_into_tiers(mask)
            rows, scores = select_top_k(LabelProbabilityRanker(constraints), k, tiers)
            match = constraints.compute_match_probability(rows)
            return SearchResult(rows, scores, match, constraints.compute_probabilities(rows))
        nearest = self.build_nearest_ranker(query, request)
        ranker = self.build_ranker(query, request, constraints, swap_shift)
        ranking = rank_items(nearest.space, nearest.query, k, mask, constraints, ranker)
        rows = ranking[0]
        probabilities = (
            constraints.compute_probabilities(rows) if constraints else np.zeros((len(rows), 0))
        )
        return SearchResult(*ranking, probabilities)

    def _search_concepts(
        self,
        query: ItemArrays,
        k: int,
        mask: np.ndarray,
        request: ResolvedQuery,
        constraints: LabelConstraints | None,
    ) -> SearchResult:
        ranker = self.build_concept_ranker(query, request, constraints)
        pool = np.logical_or(*constraints.split_into_tiers(mask)) if constraints else mask
        rows, scores = select_top_k(ranker, k, [pool])
        similarity = (
            self.build_nearest_ranker(query, request).score_rows
            if request.has_image
            else ranker.compute_match_probability
        )
        return SearchResult(rows, scores, similarity(rows), ranker.compute_probabilities(rows))

    def build_concept_ranker(
        self, query: ItemArrays, request: ResolvedQuery, constraints: LabelConstraints | None
    ) -> ConceptRanker:
        """Return the ranker for a `request` that includes text or added labels."""
        features, concepts = self.get_space(FEATURE_SPACE, True, 2), [*request.concepts.values()]
        similarity: ImageSimilarity | NearestRanker | None = None
        if request.space in CODE_SPACES:
            similarity = self.build_nearest_ranker(query, request)
        elif request.has_image:
            agreement = None
            if request.space == "templates":
                query_arrays = query["probabilities"][0], query["templates"][0]
                edit_query = EditQuery(*query_arrays, request.requested_labels, self.labels, 0)
                agreement = partial(self._compute_agreement, edit_query)
            similarity = ImageSimilarity(
                features, query[FEATURE_SPACE][0], concepts[0][0].centre, agreement
            )
        return ConceptRanker(features, concepts, constraints, similarity, request.label_weight)

    def _compute_agreement(self, edit_query: EditQuery, rows: np.ndarray) -> np.ndarray:
        return edit_query.compute_similarity(
            self._profiles.compute_label_scores(rows), self._profiles.template_vectors[rows]
        )

    def build_nearest_ranker(self, query: ItemArrays, request: ResolvedQuery) -> NearestRanker:
        """Return a ranker by similarity to `query` in `request.space`, ignoring labels."""
        vector = get_space_vectors(request.space, query)[0]
        space = self.get_space(request.space, request.uses_cosine, request.minkowski_order)
        return NearestRanker(space, l2_normalise(vector) if request.uses_cosine else vector)

    def build_constraints(self, requested_labels: dict[int, bool]) -> LabelConstraints | None:
        """Return constraints for {label index: is required}, or None if that is empty."""
        if not requested_labels:
            return None
        ground_truth = np.stack(
            [self._get_label_status(label).ground_truth for label in requested_labels]
        ).T
        is_required = np.array([*requested_labels.values()])
        predicted = self.arrays["probabilities"]
        return LabelConstraints(is_required, ground_truth, predicted, [*requested_labels])

    def build_ranker(
        self,
        query: ItemArrays,
        request: ResolvedQuery,
        constraints: LabelConstraints | None,
        swap_shift: np.ndarray | None = None,
    ) -> Ranker:
        """Return the ranker for the method and space of a `request` without concepts."""
        nearest = self.build_nearest_ranker(query, request)
        requested = request.requested_labels
        weight = request.label_weight
        if constraints is None or request.method == options.NN:
            return nearest
        if request.method == options.SIM:
            return SimRanker(nearest, self.representations, requested, constraints)
        if request.swap and request.method != options.DEFAULT_METHOD:
            q = Q_SLIGHT if request.method == options.COMP_SLIGHT else Q_HEAVY
            original = self.representations.expand_vector(nearest.query)
            environments = self.representations.templates.environments
            composed = compose_representation(original, environments, *request.swap, q)
            return CompRanker(self.representations, l2_normalise(composed))
        if request.space == "templates":
            edit_query = EditQuery(
                query["probabilities"][0], nearest.query, requested, self.labels, weight
            )
            required = [self._get_label_status(label) for label in requested if requested[label]]
            space = self.get_space(PROFILE_SPACE, True, 2)
            return EditRanker(space, self._profiles, edit_query, constraints, required)
        vector = nearest.query
        if request.swap:
            vector = vector + (
                compute_swap_shift(request, [(self, None)]) if swap_shift is None else swap_shift
            )
        vector = l2_normalise(vector) if request.uses_cosine else vector
        return PenalisedRanker(nearest.space, vector, constraints, weight)

    def sum_label_vectors(self, request: ResolvedQuery, mask: np.ndarray | None) -> np.ndarray:
        """Return (2, d + 1) probability-weighted vector sums for the swap's old and new label.

        The last column is the sum of the weights. `mask` selects items; None selects all.
        """
        assert request.swap
        constraints = self.build_constraints(dict.fromkeys(request.swap, True))
        vectors = self._get_vectors(request.space)
        assert constraints
        sums = np.zeros((2, vectors.shape[1] + 1))
        for start in range(0, vectors.shape[0], CHUNK_ROWS):
            rows = slice(start, start + CHUNK_ROWS)
            weights = constraints.compute_probabilities(rows).T * (
                1 if mask is None else mask[rows]
            )
            sums[:, :-1] += weights @ (
                l2_normalise(vectors[rows]) if request.uses_cosine else vectors[rows]
            )
            sums[:, -1] += weights.sum(1)
        return sums

    @cached_property
    def representations(self) -> ItemRepresentations:
        assert self._templates
        return ItemRepresentations(
            self._templates,
            self.arrays["templates"],
            self.arrays.get("cosines"),
            device=self.device,
        )

    @cached_property
    def _profiles(self) -> LabelProfiles:
        return LabelProfiles(self.labels, self.arrays["probabilities"], self.arrays["templates"])

    def _get_vectors(self, name: str) -> VectorSource:
        return self._profiles if name == PROFILE_SPACE else get_space_vectors(name, self.arrays)

    def _build_space(self, name: str, cosine: bool, power: float) -> VectorSpace:
        """Build a vector space. Only a space's default distance has an approximate index."""
        vectors = self._get_vectors(name)
        if name in CODE_SPACES and (cosine or power != 2):
            return VectorSpace(
                l2_normalise(vectors[:]) if cosine else vectors, cosine, power, device=self.device
            )
        ann_index = self._load_index(name) if name in self.large_spaces else None
        return VectorSpace(vectors, cosine, power, ann_index, device=self.device)

    def _build_label_status(self, label: int) -> LabelStatus:
        return LabelStatus(
            self.labels.to_dense([label])[:, 0], self.arrays["probabilities"][:, label]
        )


def compute_swap_shift(
    request: ResolvedQuery, galleries: Iterable[tuple[Gallery, np.ndarray | None]]
) -> np.ndarray | None:
    """Return the (d,) mean vector of the swap's new label minus that of its old label.

    Each gallery is paired with an (n,) item mask, or None for all items. Return None if there is no
    swap, or in the templates space, where a swap does not shift the query.
    """
    if not request.swap or request.space == "templates":
        return None
    sums = np.sum([gallery.sum_label_vectors(request, mask) for gallery, mask in galleries], 0)
    old, new = sums[:, :-1] / np.maximum(sums[:, -1:], 1e-6)
    return (new - old).astype(np.float32)
