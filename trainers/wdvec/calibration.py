"""Calibrate each class's evidence to a probability, on images held out from its critics."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from catalog.labels.label_matrix import NO, UNKNOWN, YES, LabelMatrix

# Gaussian priors, which matter only with few images. The shared weights multiply the cosine, the
# projection on the template, the log class frequency and a constant.
SHARED_PRIOR_MEAN = (1.0, 3.0, 0.5, 0.0)
SHARED_PRIOR_STD = 3.0
CLASS_PRIOR_STD = 0.7
HARD_NEGATIVE_COUNT = 400


def fit_calibration(
    evidence: np.ndarray,
    label_matrix: np.ndarray,
    class_frequencies: np.ndarray,
    labels: LabelMatrix,
) -> np.ndarray:
    """Return (classes, 3) weights for `index.templates.calibrate_probabilities`.

    `evidence` is (n, classes, 2), `label_matrix` is (n, classes) and `class_frequencies` is
    (classes,) in 0..1. Classes share their weights up to a small deviation each, which regularises
    rare classes. Each exclusive column is fitted separately, and all other classes together.
    """
    column_indices = labels.column_indices
    is_exclusive = np.array([column.exclusive for column in labels.columns])[column_indices]
    group_ids = np.where(is_exclusive, column_indices, -1)
    calibration = np.zeros((len(column_indices), 3), np.float32)
    for group_id in np.unique(group_ids):
        mask = group_ids == group_id
        arrays = (evidence[:, mask], label_matrix[:, mask], np.log(class_frequencies[mask]))
        scores, targets, log_prior = (torch.from_numpy(array).float() for array in arrays)
        calibration[mask] = _fit_class_group(scores, targets, log_prior, group_id >= 0).numpy()
    return calibration


def fit_thresholds(cosines: np.ndarray, label_matrix: np.ndarray) -> np.ndarray:
    """Return the (classes,) thresholds t_c on (n, classes) `cosines` with the best F1.

    Only known cells of `label_matrix` count. A class without both a positive and a negative gets
    the median of the other thresholds.
    """
    thresholds = np.full(label_matrix.shape[1], np.nan, np.float32)
    for label, (scores, cells) in enumerate(zip(cosines.T, label_matrix.T, strict=True)):
        scores, is_positive = scores[cells != UNKNOWN], cells[cells != UNKNOWN] == YES
        if is_positive.any() and not is_positive.all():
            order = np.argsort(-scores)
            sorted_scores = np.append(scores[order].astype(np.float64), -1.0)
            f1 = np.cumsum(is_positive[order]) / (
                np.arange(1, len(is_positive) + 1) + is_positive.sum()
            )
            best = np.argmax(f1 * (sorted_scores[:-1] > sorted_scores[1:]))
            thresholds[label] = sorted_scores[best : best + 2].mean()
    valid = thresholds[~np.isnan(thresholds)]
    return np.nan_to_num(thresholds, nan=float(np.median(valid)) if len(valid) else 0)


def _subsample_negatives(lengths: Tensor, targets: Tensor) -> Tensor:
    """Return (n, classes) sample weights that subsample the negatives. Most weights are 0.

    Every positive and each class's HARD_NEGATIVE_COUNT highest-scoring negatives have weight 1. The
    other negatives are sampled at a regular stride, with the stride as their weight.
    """
    order = lengths.where(targets == NO, -torch.inf).argsort(dim=0, descending=True)
    stride, ranks = max(1, len(order) // HARD_NEGATIVE_COUNT), torch.arange(len(order))
    is_sampled = (ranks - HARD_NEGATIVE_COUNT) % stride == stride // 2
    rank_weights = torch.where(ranks < HARD_NEGATIVE_COUNT, 1.0, stride * is_sampled)
    counts = torch.empty_like(lengths).scatter_(0, order, rank_weights[:, None].expand_as(order))
    return counts.where(targets == NO, targets == YES)


def _fit_class_group(
    evidence: Tensor, targets: Tensor, log_frequency: Tensor, is_exclusive: bool
) -> Tensor:
    """Return (classes, 3) MAP weights of a softmax if `is_exclusive`, or else of sigmoids."""
    shared = torch.zeros(4, requires_grad=True)
    deviations = torch.zeros(targets.shape[1], 3, requires_grad=True)
    classes = torch.arange(targets.shape[1])
    if not is_exclusive:
        counts = _subsample_negatives(evidence[..., 1], targets)
        _, classes = cells = counts.nonzero(as_tuple=True)
        evidence, targets, counts = evidence[cells], targets[cells], counts[cells]
    cosines, lengths = (column.contiguous() for column in evidence.unbind(-1))

    def compute_weights() -> Tensor:
        cosine, length, prior, constant = (
            torch.tensor(SHARED_PRIOR_MEAN) + shared * SHARED_PRIOR_STD
        )
        base_weights = torch.broadcast_tensors(cosine, length, prior * log_frequency + constant)
        return torch.stack(base_weights, 1) + deviations * CLASS_PRIOR_STD

    def compute_loss() -> Tensor:
        cosine, length, offset = (
            column.index_select(0, classes) for column in compute_weights().unbind(1)
        )
        logits = cosines * cosine + lengths * length + offset
        if is_exclusive:
            data_loss = -logits.log_softmax(1)[targets == YES].sum()
        else:
            data_loss = functional.binary_cross_entropy_with_logits(
                logits, targets, counts, reduction="sum"
            )
        loss = data_loss + (shared.square().sum() + deviations.square().sum()) / 2
        optimiser.zero_grad()
        loss.backward()
        return loss.detach()

    optimiser = torch.optim.LBFGS([shared, deviations], max_iter=200, line_search_fn="strong_wolfe")
    optimiser.step(compute_loss)
    return compute_weights().detach()
