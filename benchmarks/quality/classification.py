"""Classify coco/test with WDVec, its published variants, and a cross-entropy head.

    python -m benchmarks.quality.classification data/coco

The default runs all of `fit_templates`. As in the paper, a variant is fitted once and calibrated on
validation images. No hyperparameter is selected on the test images.
"""

import csv
from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from torch.nn import functional

from benchmarks.harness import coco
from benchmarks.harness.results import RESULTS_DIRECTORY, write_results
from benchmarks.harness.templates import fit_coco_critics
from catalog.labels.splits import assign_folds
from catalog.runtime.progress import NullProgress
from index.templates import Critics, calibrate_probabilities, l2_normalise
from studies.statistics.scores import compute_classification_metrics
from trainers.wdvec.calibration import fit_calibration, fit_thresholds
from trainers.wdvec.method import fit_templates
from trainers.wdvec.settings import TemplateSettings

SEEDS, PENALTIES = (0, 1, 2), (30, 100, 300, 1000)
METRIC_NAMES = ("mAP", "F1", "precision", "recall", "calibration_error")
BASE_SETTINGS = {"environments": 16, "attributes": 40}
SGD_SETTINGS = BASE_SETTINGS | {"solver": "sgd", "steps": 600}
VARIANTS: list[dict] = [
    *(BASE_SETTINGS | {"environments": count} for count in (1, 4, 16, 64, 256)),
    *(BASE_SETTINGS | {"attributes": count} for count in (1, 4, 80)),
    BASE_SETTINGS | {"mask": "count"},
    BASE_SETTINGS | {"averaging": "non-weighted"},
    BASE_SETTINGS | {"mask": "count", "averaging": "non-weighted"},
    SGD_SETTINGS | {"penalty": 1e-6},
    SGD_SETTINGS,
    SGD_SETTINGS | {"averaging": "non-weighted"},
]


def split_validation_rows(train: coco.CocoSplit, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the training rows and the validation rows, which are a quarter of the groups."""
    folds = assign_folds(train.items.groups, 4, seed)
    return np.flatnonzero(folds > 0), np.flatnonzero(folds == 0)


def score_probabilities(probabilities: np.ndarray, test: coco.CocoSplit) -> dict:
    scores = compute_classification_metrics(probabilities, test.items.labels)
    return {name: scores[name] for name in METRIC_NAMES}


def fit_logistic_head(inputs: np.ndarray, label_matrix: np.ndarray, penalty: float) -> Callable:
    """Fit multi-label logistic regression by L-BFGS. Return a function from inputs to logits."""
    features, targets = torch.from_numpy(inputs), torch.from_numpy(label_matrix).float()
    weights = torch.zeros(inputs.shape[1], label_matrix.shape[1], requires_grad=True)
    biases = torch.logit((targets.sum(0) + 0.5) / (len(targets) + 1)).requires_grad_()
    optimiser = torch.optim.LBFGS(
        [weights, biases], max_iter=80, history_size=10, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> torch.Tensor:
        optimiser.zero_grad()
        logits = features @ weights + biases
        loss = functional.binary_cross_entropy_with_logits(logits, targets, reduction="sum")
        (loss := loss + penalty / 2 * weights.square().sum()).backward()
        return loss.detach()

    optimiser.step(compute_loss)
    return lambda rows: rows @ weights.detach().numpy() + biases.detach().numpy()


def evaluate_cross_entropy_head(
    train_split: coco.CocoSplit, test_split: coco.CocoSplit, seed: int, normalise: bool = False
) -> dict:
    """Return the test metrics of a linear head that is trained on all of `train_split`.

    Its L2 penalty and Platt scaling are first selected on validation rows.
    """
    labels, variances = train_split.items.labels, train_split.features.var(0)
    mean, scale = train_split.features.mean(0), np.sqrt(variances + 0.05 * np.median(variances))
    inputs, test_inputs = ((split.features - mean) / scale for split in (train_split, test_split))
    if normalise:
        inputs, test_inputs = (
            l2_normalise(values) * len(scale) ** 0.5 for values in (inputs, test_inputs)
        )
    label_matrix = labels.present.toarray()
    train_rows, validation_rows = split_validation_rows(train_split, seed)
    trials: list[tuple[float, float, np.ndarray]] = []
    for penalty in PENALTIES:
        logits = fit_logistic_head(inputs[train_rows], label_matrix[train_rows], penalty)(
            inputs[validation_rows]
        )
        trials.append(
            (
                compute_classification_metrics(expit(logits), labels.take(validation_rows))["mAP"],
                penalty,
                logits,
            )
        )
        if len(trials) > 1 and trials[-1][0] < trials[-2][0]:
            break
    _, penalty, logits = max(trials, key=lambda trial: trial[0])
    platt = LogisticRegression().fit(logits.reshape(-1, 1), label_matrix[validation_rows].ravel())
    logits = fit_logistic_head(inputs, label_matrix, penalty)(test_inputs)
    return score_probabilities(
        expit(logits * platt.coef_[0, 0] + platt.intercept_[0]), test_split
    ) | {"L2": penalty}


def compute_paper_metrics(critics: Critics, thresholds: np.ndarray, test: coco.CocoSplit) -> dict:
    """Return the F1 of the paper's cosine thresholds, and the norm of its Tables A3 and A4."""
    predictions = critics.compute_evidence(test.features)[..., 0] > thresholds
    norms = np.linalg.norm(critics.representations(test.features[:100]), 2, axis=(1, 2))
    return {
        "F1_by_threshold": score_probabilities(predictions.astype(float), test)["F1"],
        "spectral_norm": float(norms.mean()),
    }


def evaluate_default(
    train: coco.CocoSplit, test: coco.CocoSplit, seed: int, normalise: bool = False
) -> dict:
    items, settings = train.items, TemplateSettings(normalise=normalise)
    templates = fit_templates(
        train.features,
        items.labels,
        np.arange(len(items)),
        items.groups,
        settings,
        seed,
        NullProgress(),
    ).templates
    scores = score_probabilities(
        templates.compute_probabilities(test.features, items.labels.columns), test
    )
    return scores | compute_paper_metrics(templates.critics, templates.thresholds, test)


def evaluate_variant(
    overrides: dict, train: coco.CocoSplit, test: coco.CocoSplit, seed: int
) -> dict:
    """Return the test metrics of critics that are fitted with `overrides` as their settings."""
    labels, (train_rows, validation_rows) = train.items.labels, split_validation_rows(train, seed)
    critics = fit_coco_critics(train, train_rows, TemplateSettings(**overrides), seed)
    evidence = critics.compute_evidence(train.features[validation_rows])
    label_matrix = labels.take(validation_rows).to_dense()
    frequency = (labels.present[train_rows].sum(0) + 0.01) / len(train_rows)
    calibration = fit_calibration(evidence, label_matrix, frequency, labels)
    scores = score_probabilities(
        calibrate_probabilities(
            critics.compute_evidence(test.features), calibration, labels.columns
        ),
        test,
    )
    return scores | compute_paper_metrics(
        critics, fit_thresholds(evidence[..., 0], label_matrix), test
    )


def main() -> None:
    parser = coco.create_parser(__doc__)
    parser.add_argument("--slow-seeds", type=int, default=1, help="for SGD and n_e = 256; up to 3")
    parser.add_argument(
        "--resume", action="store_true", help="compute only the missing result rows"
    )
    arguments = parser.parse_args()
    table: list[dict] = []
    if arguments.resume:
        with (RESULTS_DIRECTORY / "classification.csv").open(encoding="utf-8-sig") as file:
            table = [
                {key: value for key, value in row.items() if key != "hardware"}
                for row in csv.DictReader(file)
            ]
    completed = {(row["backbone"], row["method"]) for row in table}
    for name, precision in [(coco.DINO, "int8"), (coco.RESNET, "fp32")]:
        load_splits = cache(
            partial(coco.load_split_features, arguments.data, arguments.cache, name, precision)
        )
        methods: dict[str, Callable] = {
            "default": evaluate_default,
            "cross-entropy head": evaluate_cross_entropy_head,
        }
        for method, evaluate in [*methods.items()] if name == coco.DINO else []:
            methods[f"{method}, normalised"] = partial(evaluate, normalise=True)
        for overrides in VARIANTS if name == coco.RESNET else []:
            description = " ".join(f"{key}={value}" for key, value in overrides.items())
            methods[description] = partial(evaluate_variant, overrides)
        for method, evaluate in methods.items():
            if (f"{name} {precision}", method) in completed:
                continue
            is_slow = "sgd" in method or "=256" in method
            seeds = SEEDS[: arguments.slow_seeds] if is_slow else SEEDS
            results = [evaluate(*load_splits(), seed) for seed in seeds]
            row = {"backbone": f"{name} {precision}", "method": method, "seeds": len(seeds)}
            row |= {key: float(np.mean([result[key] for result in results])) for key in results[0]}
            for key in ("mAP", "F1") if len(seeds) > 1 else ():
                row[f"{key}_deviation"] = (
                    f"{np.std([result[key] for result in results], ddof=1):.4f}"
                )
            table.append(row | {"calibration_error": f"{row['calibration_error']:.4f}"})
            write_results("classification", table)


if __name__ == "__main__":
    main()
