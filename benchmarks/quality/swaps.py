"""Score every search method on COCO queries that replace one class of an image with another.

    python -m benchmarks.quality.swaps data/coco

The gallery is unlabelled. Precision is the fraction of top hits that have the new class and not the
old. Context is the F1 between their other categories and the query's. Validation rows use as many
held-out training images as there are test images. They were used to select the default weight, and
they select the baseline's filter, thresholds and ranking space.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from benchmarks.harness import coco
from benchmarks.harness.filter_baseline import (
    DEFAULT_FILTER,
    ProbabilityFilter,
    iter_candidate_filters,
)
from benchmarks.harness.label_swaps import (
    SWAP_COUNT,
    CompVariants,
    SwapExperiment,
    find_best_other_row,
)
from benchmarks.harness.results import write_results
from benchmarks.harness.templates import fit_coco_templates
from catalog.labels.label_matrix import LabelMatrix
from index import options
from index.options import EDIT_WEIGHT
from index.sim_comp import Q_HEAVY, Q_SLIGHT
from index.templates import l2_normalise

VALIDATION_SWAP_COUNT = 2000
WEIGHTS = sorted({0, 0.4, 0.6, 0.7, 0.75, 0.8, 0.85, 1, 2, EDIT_WEIGHT})
TARGET_PRECISIONS = (0.6, 0.7, 0.8, 0.85)
"""The validation precisions, besides the default method's, at which to tune the filter."""


def create_arithmetic_searcher(
    vectors: np.ndarray, train_vectors: np.ndarray, labels: LabelMatrix
) -> Callable:
    """Return a searcher that subtracts the old class's training mean and adds the new class's."""
    means = labels.present.T @ train_vectors / np.maximum(labels.present.sum(0), 1)[:, None]
    unit_vectors = l2_normalise(vectors)
    return lambda row, old, new: find_best_other_row(
        unit_vectors @ (vectors[row] - means[old] + means[new]), row
    )


def evaluate_edit_weights(
    experiment: SwapExperiment, weights: Sequence[float] = WEIGHTS
) -> list[dict]:
    return [
        {"method": "default" if weight == EDIT_WEIGHT else "other weight", "edit_weight": weight}
        | experiment.summarise_scores(
            experiment.find_top_hits(experiment.create_searcher(options.DEFAULT_METHOD, weight))
        )
        for weight in weights
    ]


def evaluate_baselines(experiment: SwapExperiment, train: coco.CocoSplit) -> list[dict]:
    rng = np.random.default_rng(0)
    variants = CompVariants(experiment)
    label_matrix = experiment.label_matrix
    create_arithmetic = partial(create_arithmetic_searcher, labels=train.items.labels)
    searchers = {
        method: experiment.create_searcher(method) for method in (options.NN, options.SIM)
    } | {
        options.COMP_SLIGHT: partial(variants.search_as_published, q=Q_SLIGHT),
        options.COMP_HEAVY: partial(variants.search_as_published, q=Q_HEAVY),
        "comp-heavy, V unchanged": variants.search_swapped_rows,
        "comp-heavy, over the query's classes": variants.search_query_classes,
        "comp, ideal rows": variants.search_ideal_rows,
        "comp, ideal rows, new class required": partial(
            variants.search_ideal_rows, constrained=True
        ),
        "class-mean arithmetic, templates": create_arithmetic(
            experiment.gallery_arrays["templates"],
            experiment.templates.compute_vectors(train.features),
        ),
        "class-mean arithmetic, features": create_arithmetic(experiment.features, train.features),
        "random valid hit": lambda row, old, new: np.argmax(
            rng.random(len(label_matrix)) * (label_matrix[:, new] & ~label_matrix[:, old])
        ),
        "default, labels known": experiment.create_searcher(
            options.DEFAULT_METHOD, use_known_labels=True
        ),
    }
    rows = [
        {"method": name} | experiment.summarise_scores(experiment.find_top_hits(searcher))
        for name, searcher in searchers.items()
    ]
    return rows + variants.measure_flip_thresholds()


def tune_filters(validation: SwapExperiment) -> dict[str, tuple[ProbabilityFilter, str]]:
    """Return, for each target precision, the (filter, space) that reaches it with best context."""
    scores = {
        (candidate, space): validation.summarise_scores(hits)
        for candidate in iter_candidate_filters()
        for space, hits in validation.filter_baseline.find_top_hits(candidate).items()
    }

    def select_best(
        candidates: list[tuple[ProbabilityFilter, str]],
    ) -> tuple[ProbabilityFilter, str]:
        return max(candidates, key=lambda key: scores[key]["context"])

    default_scores = validation.summarise_scores(
        validation.find_top_hits(validation.create_searcher(options.DEFAULT_METHOD))
    )
    targets = {"the default's precision": default_scores["precision"]}
    targets |= {f"precision {value}": value for value in TARGET_PRECISIONS}
    filters = {"even odds": select_best([key for key in scores if key[0] == DEFAULT_FILTER])}
    for name, precision in targets.items():
        if feasible := [key for key, score in scores.items() if score["precision"] >= precision]:
            filters[name] = select_best(feasible)
    return filters


def evaluate_filters(
    experiment: SwapExperiment, filters: dict[str, tuple[ProbabilityFilter, str]]
) -> list[dict]:
    """Return a row for each filter. The `_lead` columns are the default method minus the filter."""
    default_hits = experiment.find_top_hits(experiment.create_searcher(options.DEFAULT_METHOD))
    rows = []
    for name, (rule, space) in filters.items():
        hits = experiment.filter_baseline.find_top_hits(rule)[space]
        row = {"method": f"filter then rank, at {name}", "ranked_by": space, "filter": rule.kind}
        row |= {"threshold": rule.threshold, "old_below": rule.max_old_probability}
        rows.append(
            row | experiment.summarise_scores(hits) | experiment.compare_hits(default_hits, hits)
        )
    return rows


def build_validation_experiment(train: coco.CocoSplit, size: int) -> SwapExperiment:
    order = np.random.default_rng(0).permutation(len(train.items))
    validation_rows, train_rows = map(np.sort, np.split(order, [size]))
    features, labels = train.features, train.items.labels.take(validation_rows)
    feature_mean = features[train_rows].mean(0)
    return SwapExperiment(
        fit_coco_templates(train, train_rows),
        features[validation_rows],
        labels,
        VALIDATION_SWAP_COUNT,
        feature_mean,
    )


def main() -> None:
    arguments, rows = coco.create_parser(__doc__).parse_args(), []
    for name, precision in [(coco.DINO, "int8"), (coco.RESNET, "fp32")]:
        train, test = coco.load_split_features(arguments.data, arguments.cache, name, precision)
        validation = build_validation_experiment(train, len(test.items))
        filters = tune_filters(validation)
        weights = [weight for weight in WEIGHTS if 0.7 < weight < 1]
        results = evaluate_edit_weights(validation, weights) + evaluate_filters(validation, filters)
        rows += [{"backbone": name, "images": "validation"} | row for row in results]
        feature_mean = train.features.mean(0)
        experiment = SwapExperiment(
            fit_coco_templates(train), test.features, test.items.labels, SWAP_COUNT, feature_mean
        )
        results = (
            evaluate_edit_weights(experiment)
            + evaluate_filters(experiment, filters)
            + evaluate_baselines(experiment, train)
        )
        rows += [{"backbone": name, "images": "test"} | row for row in results]
        write_results("swaps", rows)


if __name__ == "__main__":
    main()
