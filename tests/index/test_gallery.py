"""Each search method, compared with its formula evaluated on full representations."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse

from catalog.labels.label_matrix import LabelColumn, LabelMatrix
from catalog.runtime.errors import UserError
from catalog.runtime.progress import NullProgress
from index.explanations import explain_labels
from index.gallery import Gallery
from index.options import EDIT_WEIGHT, METHODS, ResolvedQuery
from index.sim_comp import compose_representation
from index.templates import l2_normalise
from index.vectors import compute_feature_arrays
from trainers.wdvec.method import fit_templates
from trainers.wdvec.settings import TemplateSettings

ITEM_COUNT, CLASS_COUNT, OLD_LABEL, NEW_LABEL = 4000, 12, 0, 1
LABEL_NAMES = tuple("abcdefghijkl")
COLUMNS = (LabelColumn(name="tags", labels=LABEL_NAMES, exclusive=False),)


class SyntheticScenes:
    """Items whose features are the sum of their label directions plus noise."""

    def __init__(self):
        rng = np.random.default_rng(0)
        self.truth = rng.random((ITEM_COUNT, CLASS_COUNT)) < 0.2
        self.directions = rng.standard_normal((CLASS_COUNT, 24))
        noise = rng.standard_normal((ITEM_COUNT, 24))
        self.features = (self.truth @ self.directions + noise).astype(np.float32)
        labels = self.make_labels(np.ones(ITEM_COUNT, bool))
        settings, rows = TemplateSettings(environments=30, folds=2), np.arange(ITEM_COUNT)
        fit_result = fit_templates(
            self.features, labels, rows[:800], rows, settings, 0, NullProgress()
        )
        self.templates = fit_result.templates
        self.arrays = compute_feature_arrays(self.features, self.templates, COLUMNS)
        self.representations = self.templates.critics.representations(self.features)
        self.query_rows = np.flatnonzero(self.truth[:, OLD_LABEL] & ~self.truth[:, NEW_LABEL])[:15]

    def make_labels(self, is_known):
        return LabelMatrix(
            COLUMNS, sparse.csr_array(self.truth & is_known[:, None]), is_known[:, None]
        )

    def make_gallery(self, is_known=None, arrays=None, **overrides):
        labels = self.make_labels(np.zeros(ITEM_COUNT, bool) if is_known is None else is_known)
        return Gallery(arrays or self.arrays, labels, self.templates, **overrides)

    def search_swap(self, gallery, row, method, k=10, weight=None):
        request = ResolvedQuery(
            "templates", {OLD_LABEL: False, NEW_LABEL: True}, (OLD_LABEL, NEW_LABEL), method, weight
        )
        query = {name: array[[row]] for name, array in self.arrays.items()}
        return gallery.search(query, k, np.arange(ITEM_COUNT) != row, request)

    def compute_expected_scores(self, row, method):
        flat, templates = l2_normalise(self.representations.reshape(ITEM_COUNT, -1)), self.templates
        similarity, rows = flat @ flat[row], l2_normalise(self.representations)
        cosines = (rows * l2_normalise(templates.critics.templates)).sum(-1)
        if method == "nn":
            return similarity
        if method == "sim":
            has_label = cosines > templates.thresholds
            return similarity - 2 * (has_label[:, OLD_LABEL] | ~has_label[:, NEW_LABEL])
        if method == "default":
            probabilities = self.arrays["probabilities"]
            other_labels = probabilities[:, 2:] ** 1.5
            agreement = (
                2
                * other_labels
                @ other_labels[row]
                / (other_labels.sum(1) + other_labels[row].sum() + 0.1)
            )
            return (
                0.9 * agreement
                + 0.1 * similarity
                + EDIT_WEIGHT * probabilities[:, NEW_LABEL] * (1 - probabilities[:, OLD_LABEL])
            )
        q = {"comp-slight": 0.6, "comp-heavy": 1}[method]
        target = l2_normalise(
            compose_representation(
                self.representations[row], templates.environments, OLD_LABEL, NEW_LABEL, q
            )
        )
        is_relevant = cosines > 0.9 * templates.thresholds
        means = ((rows * target).sum(-1) * is_relevant).sum(1) / np.maximum(is_relevant.sum(1), 1)
        return np.where(is_relevant.any(1), means, -1)

    def compute_recall(self, gallery, method):
        hits = []
        for row in self.query_rows:
            scores = self.compute_expected_scores(row, method)
            scores[row] = -np.inf
            hits.append(
                scores[self.search_swap(gallery, row, method).rows] >= np.sort(scores)[-10] - 1e-5
            )
        return np.mean(hits)


@pytest.fixture(scope="module")
def scenes():
    return SyntheticScenes()


@pytest.mark.parametrize("method", METHODS)
def test_exact_search_matches_formula(scenes, method):
    assert scenes.compute_recall(scenes.make_gallery(), method) == 1


@pytest.mark.parametrize("method", ["sim", "comp-heavy"])
def test_missing_cosines_are_recomputed(scenes, method):
    arrays = {name: scenes.arrays[name] for name in ("templates", "probabilities")}
    assert scenes.compute_recall(scenes.make_gallery(arrays=arrays), method) == 1


def test_approximate_search_meets_recall_target(scenes, monkeypatch):
    monkeypatch.setattr("index.gallery.MAX_EXACT_SEARCH_VALUES", 0)
    indexes = {}
    gallery = scenes.make_gallery(load_index=indexes.pop)
    indexes |= {name: gallery.build_index(name, 0.95) for name in gallery.large_spaces}
    assert min(scenes.compute_recall(gallery, method) for method in METHODS) >= 0.95
    assert [*indexes] == ["features"]


@pytest.mark.parametrize("method", METHODS)
def test_known_matches_rank_before_unlabelled_items(scenes, method):
    is_known, row = np.arange(ITEM_COUNT) % 50 > 0, scenes.query_rows[0]
    is_match = scenes.truth[:, NEW_LABEL] & ~scenes.truth[:, OLD_LABEL]
    result = scenes.search_swap(scenes.make_gallery(is_known), row, method, k=10**6)
    known_rows, predicted_rows = np.split(result.rows, [(is_known & is_match).sum()])
    assert sorted(known_rows) == np.flatnonzero(is_known & is_match).tolist()
    assert sorted(predicted_rows) == sorted(set(np.flatnonzero(~is_known)) - {row})
    assert (np.diff(result.scores) <= 0).all()


def test_edit_weight_trades_precision_against_label_preservation(scenes):
    gallery, precision, preservation = scenes.make_gallery(), [], []
    for weight in (0, 0.3, 50):
        hits = np.stack(
            [
                scenes.search_swap(gallery, row, "default", 10, weight).rows
                for row in scenes.query_rows
            ]
        )
        precision.append((scenes.truth[hits, NEW_LABEL] & ~scenes.truth[hits, OLD_LABEL]).mean())
        preservation.append(
            (scenes.truth[hits, 2:] == scenes.truth[scenes.query_rows, None, 2:]).mean()
        )
    assert precision[0] < 0.3 and precision[2] > 0.95
    assert preservation[0] > preservation[1] > preservation[2]


def test_composition_swaps_two_rows_and_rewrites_only_their_environments(scenes):
    representation, environments = scenes.representations[0], scenes.templates.environments
    unchanged, half, heavy = compose_representation(
        representation, environments, OLD_LABEL, NEW_LABEL, np.array([0, 0.5, 1])
    )
    is_unaffected = ~environments[[OLD_LABEL, NEW_LABEL]].any(0)
    np.testing.assert_allclose(unchanged, representation, atol=1e-4)
    swapped = representation[[NEW_LABEL, OLD_LABEL, *range(2, CLASS_COUNT)]]
    np.testing.assert_allclose(heavy[:, is_unaffected], swapped[:, is_unaffected], atol=1e-4)
    np.testing.assert_allclose(
        half[:, is_unaffected], (representation + swapped)[:, is_unaffected] / 2, atol=1e-4
    )
    assert np.abs(heavy - swapped)[:, ~is_unaffected].max(0).min() > 0.01


def test_explanation_names_injected_label_direction(scenes):
    is_correct = []
    for other_label in range(1, CLASS_COUNT):
        class_mean = scenes.features[scenes.truth[:, 0]].mean(0)
        features = (class_mean + scenes.directions[other_label]).astype(np.float32)
        (explanation,) = explain_labels(
            scenes.templates, list(LABEL_NAMES), features, np.eye(CLASS_COUNT)[0]
        )
        assert str(explanation).startswith("a (p 1.00, cosine ")
        is_correct.append(next(iter(explanation.towards)) == LABEL_NAMES[other_label])
    assert sum(is_correct) >= 10


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"method": "comp-heavy", "swap": None}, "needs a swap"),
        ({"method": "sim", "space": "z1"}, "compares only templates"),
        ({"method": "sim", "edit_weight": 1}, "default method"),
        ({"edit_weight": float("nan")}, "0 to 1000"),
        ({"distance": "euclidean"}, "only cosine distance"),
        ({"space": "z1", "power": 3}, "needs the minkowski"),
        ({"space": "z1", "distance": "minkowski", "power": 0}, "0.5 to 16"),
    ],
)
def test_conflicting_options_are_rejected(overrides, message):
    with pytest.raises(UserError, match=message):
        replace(ResolvedQuery("templates", {0: False, 1: True}, (0, 1)), **overrides)
