"""Evaluate text search, text edits, few-shot labels and classification with CLIP and SigLIP.

    python -m benchmarks.quality.text_search data/coco [text] [swaps] [labels] [classification]

Each part writes a separate table. The gallery is unlabelled COCO images. Every hyperparameter,
including the baselines', is selected on held-out training images, in rows marked "validation".
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score

from benchmarks.harness import coco
from benchmarks.harness.clip_features import (
    CATEGORY_COUNT,
    CachedTextEncoder,
    TextSearchExperiment,
    build_validation_experiment,
)
from benchmarks.harness.label_swaps import (
    MIN_CATEGORY_IMAGES,
    SWAP_COUNT,
    compute_standard_error,
    find_best_other_row,
    score_swap_hits,
)
from benchmarks.harness.results import write_results
from benchmarks.harness.templates import fit_coco_templates
from index.concepts import fit_concept
from index.gallery import Gallery
from index.options import TEXT_EDIT_WEIGHT, ResolvedQuery
from index.vectors import list_spaces
from serving.model.labels.text_encoder import PROMPT_TEMPLATE
from studies.statistics.scores import compute_classification_metrics
from trainers.backbones.registry import CLIP, SIGLIP
from trainers.wdvec.settings import TemplateSettings

BACKBONES = {CLIP: "fp32", SIGLIP: "int8"}
PROMPTS = (["{}"], [PROMPT_TEMPLATE], ["{}", PROMPT_TEMPLATE])
WEIGHTS = sorted({0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 1, 1.2, TEXT_EDIT_WEIGHT})
STEP_SIZES = (1, 1.5, 2, 2.25, 2.5, 2.75, 3, 4, 6, 10)
"""The values of s in the vector arithmetic baseline: image + s × (new text - old text)."""
EXAMPLE_COUNTS, PENALTIES, REPEAT_COUNT = (2, 5, 20), (0.1, 1, 10), 1
NEGATIVE_COUNT = 1000
TEMPLATE_OVERRIDES = ({}, {"normalise": True}, {"normalise": True, "ridge": 0.6})
Rows = Iterator[dict]


def evaluate_text_search(validation: TextSearchExperiment, test: TextSearchExperiment) -> Rows:
    """Yield precision at 10, averaged over the categories with MIN_CATEGORY_IMAGES images."""

    def compute_precisions(
        experiment: TextSearchExperiment, hits: Sequence[np.ndarray]
    ) -> np.ndarray:
        label_matrix = experiment.get_label_matrix(experiment.search_split)
        precisions = np.array([label_matrix[rows, label].mean() for label, rows in enumerate(hits)])
        return precisions[label_matrix.sum(0) >= MIN_CATEGORY_IMAGES]

    def score_zero_shot(experiment: TextSearchExperiment, prompts: Sequence[str]) -> np.ndarray:
        cosines = (
            experiment.embed_prompts(prompts)
            @ experiment.get_image_embeddings(experiment.search_split).T
        )
        return compute_precisions(experiment, np.argsort(-cosines)[:, :10])

    prompts = max(PROMPTS, key=lambda candidate: score_zero_shot(validation, candidate).mean())
    for split_name, experiment in (("validation", validation), ("test", test)):
        gallery = experiment.build_gallery()
        all_rows = np.ones(len(experiment.search_split.features), bool)
        queries = (
            ResolvedQuery("features", {}, concepts={"": (concept, True)}, has_image=False)
            for concept in experiment.category_concepts
        )
        precision = compute_precisions(
            experiment, [gallery.search({}, 10, all_rows, query).rows for query in queries]
        )
        baseline = score_zero_shot(experiment, prompts)
        yield {
            "images": split_name,
            "categories": len(precision),
            "precision_at_10": precision.mean(),
            "bare": baseline.mean(),
            "bare_prompts": " + ".join(prompts),
            "lead_error": compute_standard_error(precision - baseline),
        }


def _sample_unseen_swaps(
    label_matrix: np.ndarray, unseen_mask: np.ndarray, count: int
) -> np.ndarray:
    """Return (count, 3) swaps like `SwapExperiment.swap_queries`, among unseen categories only."""
    rng, is_common = np.random.default_rng(0), label_matrix.sum(0) >= MIN_CATEGORY_IMAGES
    rows = rng.choice(
        np.flatnonzero((label_matrix.sum(1) >= 2) & (label_matrix & unseen_mask).any(1)), count
    )
    mask_pairs = (
        (has_label & unseen_mask, is_common & unseen_mask & ~has_label)
        for has_label in label_matrix[rows]
    )
    return np.c_[rows, [[rng.choice(np.flatnonzero(mask)) for mask in pair] for pair in mask_pairs]]


def _search_text_swap(
    experiment: TextSearchExperiment, gallery: Gallery, weight: float, swap: np.ndarray
) -> int:
    row, old, new = swap
    concepts = {
        "old": (experiment.category_concepts[old], False),
        "new": (experiment.category_concepts[new], True),
    }
    request = ResolvedQuery(
        list_spaces(gallery.arrays)[-1], {}, edit_weight=weight, concepts=concepts
    )
    query = {name: array[[row]] for name, array in gallery.arrays.items()}
    other_rows = np.arange(len(experiment.search_split.features)) != row
    return gallery.search(query, 1, other_rows, request).rows[0]


def _score_swap_methods(
    experiment: TextSearchExperiment, train_on_half: bool, weights: Sequence[float]
) -> dict[tuple, dict]:
    """Return the per-swap scores of each (method, setting).

    With `train_on_half`, two fits train on alternate categories. Otherwise no labels are used.
    """
    label_matrix = experiment.get_label_matrix(experiment.search_split)
    embeddings = experiment.get_image_embeddings(experiment.search_split)
    text_vectors, scores = experiment.embed_prompts([PROMPT_TEMPLATE]), {}
    category_sets = (
        [np.arange(offset, CATEGORY_COUNT, 2) for offset in (0, 1)] if train_on_half else [None]
    )
    for trained_categories in category_sets:
        gallery = experiment.build_gallery(trained_categories)
        unseen_mask = ~np.isin(np.arange(CATEGORY_COUNT), trained_categories)
        swaps = _sample_unseen_swaps(
            label_matrix, unseen_mask, SWAP_COUNT if train_on_half else 2 * SWAP_COUNT
        )
        searchers: dict[tuple, Callable] = {
            ("default", weight): partial(_search_text_swap, experiment, gallery, weight)
            for weight in weights
        }
        for step in STEP_SIZES:
            searchers["vector arithmetic", step] = lambda swap, step=step: find_best_other_row(
                embeddings
                @ (embeddings[swap[0]] + step * (text_vectors[swap[2]] - text_vectors[swap[1]])),
                swap[0],
            )
        for key, searcher in searchers.items():
            hits = np.array([*map(searcher, swaps)])
            scores.setdefault(key, []).append(score_swap_hits(label_matrix, swaps, hits))
    metric_names = ("precision", "context")
    return {
        key: {name: np.concatenate([part[name] for part in parts]) for name in metric_names}
        for key, parts in scores.items()
    }


def evaluate_text_swaps(validation: TextSearchExperiment, test: TextSearchExperiment) -> Rows:
    """Yield swap scores, selecting the step size nearest the default's validation precision."""
    for fit_name, train_on_half in (("half of the categories", True), ("no labels", False)):
        validation_scores = _score_swap_methods(validation, train_on_half, WEIGHTS)
        precision = {key: scores["precision"].mean() for key, scores in validation_scores.items()}
        target_precision = precision["default", TEXT_EDIT_WEIGHT]
        step = min(
            STEP_SIZES,
            key=lambda size: abs(precision["vector arithmetic", size] - target_precision),
        )
        selected_keys = {("default", TEXT_EDIT_WEIGHT), ("vector arithmetic", step)}
        for split_name, curves in (
            ("validation", validation_scores),
            ("test", _score_swap_methods(test, train_on_half, WEIGHTS)),
        ):
            for key, outcomes in curves.items():
                row = {
                    "images": split_name,
                    "fitted_with": fit_name,
                    "method": key[0],
                    "setting": key[1],
                }
                row |= {"chosen": key in selected_keys} | {
                    name: values.mean() for name, values in outcomes.items()
                }
                yield row | {
                    f"{name}_error": compute_standard_error(values)
                    for name, values in outcomes.items()
                }


def _score_few_shot(
    experiment: TextSearchExperiment, example_count: int, penalties: Sequence[float]
) -> dict[tuple, list]:
    """Return each method's (average precision, F1) for the categories with enough examples.

    Logistic regression uses the same NEGATIVE_COUNT training images as negatives as the critic.
    """
    train_vectors, search_vectors = map(
        experiment.get_image_embeddings, (experiment.train_split, experiment.search_split)
    )
    train_labels = experiment.get_label_matrix(experiment.train_split)
    label_matrix = experiment.get_label_matrix(experiment.search_split)
    negatives = train_vectors[:NEGATIVE_COUNT]
    text_vectors = experiment.embed_prompts([PROMPT_TEMPLATE])
    rng, scores = np.random.default_rng(0), {}
    usable_labels = np.flatnonzero(
        (train_labels.sum(0) >= max(EXAMPLE_COUNTS)) & (label_matrix.sum(0) >= MIN_CATEGORY_IMAGES)
    )
    for label in usable_labels.repeat(REPEAT_COUNT if example_count else 1):
        text_concept = experiment.category_concepts[label]
        log_odds = {
            ("name", 0): text_concept.compute_log_odds(search_vectors),
            ("zero-shot", 0): search_vectors @ text_vectors[label],
        }
        if example_count:
            examples = train_vectors[
                rng.choice(np.flatnonzero(train_labels[:, label]), example_count, False)
            ]
            log_odds = {
                (method, 0): fit_concept(examples, negatives, name).compute_log_odds(search_vectors)
                for method, name in (("examples", None), ("examples and name", text_concept))
            }
            is_positive = np.arange(example_count + len(negatives)) < example_count
            for penalty in penalties:
                head = LogisticRegression(alpha=penalty, class_weight="balanced")
                head.fit(np.vstack([examples, negatives]), is_positive)
                log_odds["logistic regression", penalty] = head.decision_function(search_vectors)
        for key, predictions in log_odds.items():
            has_label = label_matrix[:, label]
            metrics = (
                average_precision_score(has_label, predictions),
                f1_score(has_label, predictions > 0),
            )
            scores.setdefault(key, []).append(metrics)
    return scores


def evaluate_few_shot_labels(validation: TextSearchExperiment, test: TextSearchExperiment) -> Rows:
    """Yield mAP and F1 for labels that are added from a name, from examples, or from both."""
    for count in (0, *EXAMPLE_COUNTS):
        validation_scores = _score_few_shot(validation, count, PENALTIES) if count else {}
        penalty_scores = {
            key[1]: np.mean(scores, 0)[0] for key, scores in validation_scores.items() if key[1]
        }
        for (method, penalty), scores in _score_few_shot(
            test, count, sorted(penalty_scores, key=penalty_scores.get)[-1:]
        ).items():
            (precision, f1), row = np.mean(scores, 0), {"examples": count, "method": method}
            row |= {"penalty": penalty or None, "trials": len(scores), "mAP": precision}
            # Zero-shot cosine similarity has no decision threshold, so it has no F1.
            yield row | {"F1": None if method == "zero-shot" else f1}


def evaluate_classification(validation: TextSearchExperiment, test: TextSearchExperiment) -> Rows:
    """Yield metrics on all 91 labels: default WDVec, tuned WDVec, and a cross-entropy head."""
    from benchmarks.quality.classification import METRIC_NAMES, evaluate_cross_entropy_head

    def score_templates(experiment: TextSearchExperiment, overrides: dict) -> dict:
        templates = fit_coco_templates(
            experiment.train_split, settings=TemplateSettings(**overrides)
        )
        labels = experiment.search_split.items.labels
        return compute_classification_metrics(
            templates.compute_probabilities(experiment.search_split.features, labels.columns),
            labels,
        )

    best_overrides = max(
        TEMPLATE_OVERRIDES, key=lambda overrides: score_templates(validation, overrides)["mAP"]
    )
    for method, overrides, metrics in (
        ("WDVec", {}, score_templates(test, {})),
        ("WDVec, chosen", best_overrides, score_templates(test, best_overrides)),
        (
            "cross-entropy head",
            {},
            evaluate_cross_entropy_head(test.train_split, test.search_split, 0),
        ),
    ):
        row = {
            "method": method,
            "settings": " ".join(f"{key}={value}" for key, value in overrides.items()),
        }
        yield row | {name: metrics[name] for name in METRIC_NAMES[:2]}


PARTS = {
    "text": evaluate_text_search,
    "swaps": evaluate_text_swaps,
    "labels": evaluate_few_shot_labels,
    "classification": evaluate_classification,
}


def main() -> None:
    parser = coco.create_parser(__doc__)
    parser.add_argument("parts", nargs="*", default=[*PARTS])
    arguments = parser.parse_args()
    load_splits = partial(coco.load_split_features, arguments.data, arguments.cache)
    for part in arguments.parts:
        table: list[dict] = []
        for name, precision in BACKBONES.items():
            train, test = load_splits(name, precision)
            text_encoder = CachedTextEncoder(name, precision, arguments.cache)
            validation = build_validation_experiment(
                text_encoder, train, min(len(test.items), len(train.items) // 2)
            )
            common_columns = {"backbone": f"{name} {precision}", "trained_on": len(train.items)}
            table += [
                common_columns | row
                for row in PARTS[part](validation, TextSearchExperiment(text_encoder, train, test))
            ]
        write_results(f"words-{part}", table)


if __name__ == "__main__":
    main()
