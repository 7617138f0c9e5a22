"""Fit WDVec on a backbone's features: environments, critics, templates and calibration."""

from dataclasses import dataclass

import numpy as np

from catalog.labels.label_matrix import UNKNOWN, LabelMatrix
from catalog.labels.splits import assign_folds
from catalog.runtime.progress import Progress
from index.templates import Critics, Templates, calibrate_probabilities
from trainers.wdvec.calibration import fit_calibration, fit_thresholds
from trainers.wdvec.critics import compute_class_distances, fit_critics
from trainers.wdvec.environments import select_environments
from trainers.wdvec.settings import TemplateSettings
from trainers.wdvec.sgd import CriticJob

TARGET_HELD_OUT_COUNT = 5000


@dataclass(frozen=True)
class TemplateFitResult:
    """Calibrated templates, and their predictions for held-out images."""

    templates: Templates
    held_out_rows: np.ndarray
    """(m,) rows that were scored by critics fitted without them."""
    probabilities: np.ndarray
    """(m, classes) probabilities for `held_out_rows`."""


@dataclass(frozen=True)
class _HeldOutScores:
    """The critics' evidence for held-out rows, and the true labels of those rows."""

    rows: np.ndarray
    evidence: np.ndarray
    targets: np.ndarray


def fit_templates(
    features: np.ndarray,
    labels: LabelMatrix,
    rows: np.ndarray,
    groups: np.ndarray,
    settings: TemplateSettings,
    seed: int,
    progress: Progress,
) -> TemplateFitResult:
    """Fit and calibrate templates in closed form on `rows` of the (n, d) `features`.

    One validation split of a few hundred images lacks most rare classes, so folds are held out
    until there are TARGET_HELD_OUT_COUNT images for calibration. Images with the same value in the
    (n,) `groups` share a fold. The final critics are fitted on all `rows`.
    """
    environments = select_environments(labels, rows, settings, seed)
    fold_ids = assign_folds(groups[rows], settings.folds, seed)
    folds = np.unique(fold_ids)[: -(-TARGET_HELD_OUT_COUNT * settings.folds // len(rows))]
    holdouts = []
    for index, fold in enumerate(folds):
        progress.update("templates", index, len(folds) + 1)
        critics = fit_critics(features, labels, rows[fold_ids != fold], environments, settings)
        holdouts.append(_score_held_out(critics, features, labels, rows[fold_ids == fold], seed))
        del critics  # With thousands of labels, two sets at once would double the memory.
    critics = fit_critics(features, labels, rows, environments, settings)
    result = _calibrate_templates(critics, environments, holdouts, features, labels, rows, settings)
    progress.update("templates", len(folds) + 1, len(folds) + 1)
    return result


def build_sgd_templates(job: CriticJob, features: np.ndarray) -> TemplateFitResult:
    """Return the templates of the finished SGD `job`, calibrated on its validation rows."""
    critics, masks = job.load_critics(features), job.critic_masks
    holdouts = [_score_held_out(critics, features, masks.labels, job.validation_rows, job.seed)]
    return _calibrate_templates(
        critics,
        masks.environments,
        holdouts,
        features,
        masks.labels,
        job.training_rows,
        job.settings,
    )


def _score_held_out(
    critics: Critics, features: np.ndarray, labels: LabelMatrix, rows: np.ndarray, seed: int
) -> _HeldOutScores:
    rows = np.random.default_rng(seed).permutation(rows)[:TARGET_HELD_OUT_COUNT]
    # A class with no training images has no template, so it is excluded from calibration.
    targets = np.where(critics.templates.any(1), labels.take(rows).to_dense(), UNKNOWN)
    return _HeldOutScores(rows, critics.compute_evidence(features[rows]), targets)


def _calibrate_templates(
    critics: Critics,
    environments: np.ndarray,
    holdouts: list[_HeldOutScores],
    features: np.ndarray,
    labels: LabelMatrix,
    rows: np.ndarray,
    settings: TemplateSettings,
) -> TemplateFitResult:
    evidence = np.concatenate([scores.evidence for scores in holdouts])
    targets = np.concatenate([scores.targets for scores in holdouts])
    known_counts = labels.known[rows].sum(0)[labels.column_indices]
    frequency = (labels.present[rows].sum(0) + 0.01) / (known_counts + 1)
    calibration = fit_calibration(evidence, targets, frequency, labels)
    templates = Templates(
        critics,
        environments,
        critics.compute_gram_root(),
        calibration,
        fit_thresholds(evidence[..., 0], targets),
        *compute_class_distances(features, labels, rows, settings),
    )
    held_out_rows = np.concatenate([scores.rows for scores in holdouts])
    return TemplateFitResult(
        templates, held_out_rows, calibrate_probabilities(evidence, calibration, labels.columns)
    )
