"""Inject label noise, and score its detection by cleanlab."""

import warnings

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import StandardScaler

NOISE_FRACTION = 0.05
INVERSE_PENALTIES = (1e-3, 1e-2, 1e-1)


def flip_labels(label_matrix: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Replace one label in NOISE_FRACTION of the rows of an (n, labels) boolean matrix.

    Return the noisy matrix and the indices of the changed rows.
    """
    rng, noisy_labels = np.random.default_rng(seed), label_matrix.copy()
    rows = rng.choice(
        np.flatnonzero(label_matrix.any(1)),
        round(NOISE_FRACTION * len(label_matrix)),
        replace=False,
    )
    for row in rows:
        old_label, new_label = (
            rng.choice(np.flatnonzero(mask)) for mask in (label_matrix[row], ~label_matrix[row])
        )
        noisy_labels[row, [old_label, new_label]] = False, True
    return noisy_labels, rows


def compute_cleanlab_scores(
    features: np.ndarray, label_matrix: np.ndarray, groups: np.ndarray, exclusive: bool
) -> dict[str, np.ndarray]:
    """Return (n,) label error scores for each of cleanlab's ranking methods. Higher is worse.

    The probabilities come from five-fold logistic regression, with the penalty that minimises the
    out-of-fold log loss.
    """
    from cleanlab import multilabel_classification, rank

    inputs = StandardScaler().fit_transform(features)
    labels = label_matrix.argmax(1) if exclusive else label_matrix

    def predict_out_of_fold(inverse_penalty: float) -> np.ndarray:
        model = LogisticRegression(alpha=1 / inverse_penalty, max_iter=200, tol=1e-3)
        with warnings.catch_warnings(action="ignore"):
            return cross_val_predict(
                model if exclusive else OneVsRestClassifier(model),
                inputs,
                labels,
                groups=groups,
                cv=GroupKFold(5),
                method="predict_proba",
            )

    def compute_log_loss(probabilities: np.ndarray) -> float:
        return (
            log_loss(labels, probabilities)
            if exclusive
            else log_loss(label_matrix.ravel(), probabilities.ravel())
        )

    probabilities = min(map(predict_out_of_fold, INVERSE_PENALTIES), key=compute_log_loss)
    targets = labels if exclusive else [np.flatnonzero(row).tolist() for row in label_matrix]
    if exclusive:
        methods = ("self_confidence", "normalized_margin")
        return {
            method: 1 - rank.get_label_quality_scores(targets, probabilities, method=method)
            for method in methods
        }
    score_multilabel = multilabel_classification.rank.get_label_quality_scores
    softmin = score_multilabel(targets, probabilities, aggregator_kwargs={"method": "softmin"})
    return {"self_confidence": 1 - score_multilabel(targets, probabilities), "softmin": 1 - softmin}


def compute_top_k_recall(scores: np.ndarray, flipped_rows: np.ndarray) -> float:
    """Return the recall of `flipped_rows` in the top len(flipped_rows) scores, excluding NaN."""
    top_rows = np.argsort(-scores)[: len(flipped_rows)]
    return float(np.isin(flipped_rows, top_rows[~np.isnan(scores[top_rows])]).mean())
