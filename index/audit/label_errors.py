"""Find labels that are inconsistent with the other images.

No image is scored by a predictor that has seen its label, or that of its specimen or duplicates.
There are two predictors: ridge regression fitted to the other folds, and the nearest neighbours in
other groups. A logistic model with label noise combines them.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse, special

from catalog.labels.splits import assign_folds
from index.audit.neighbours import find_cross_group_neighbours

FOLD_COUNT, NEIGHBOUR_COUNT = 10, 10
MIN_GROUP_COUNT = 3
"""Minimum number of specimens with a label for that label to be checked."""
RIDGE_PENALTIES = (0.3, 3, 30, 300)
"""Candidate ridge penalties, in units of √(row count) / (feature count)."""
PRIOR_ERROR_RATE = 0.05
"""Prior probability that an image is mislabelled."""
MIN_EXPLAINED_ENTROPY = 0.1
"""Minimum fraction of the labels' entropy that the images must explain."""
MAX_VALUES_PER_CHUNK = 2**19
VOTE_SMOOTHING = 0.05


class LabelErrorEstimates(NamedTuple):
    """Label error estimates for n images."""

    error_probability: np.ndarray
    """(n,) probability that the image is mislabelled."""
    label_index: np.ndarray
    """(n,) the likeliest other class in an exclusive column; otherwise the most doubtful tag."""


def select_checkable_labels(label_matrix: sparse.csr_array, groups: np.ndarray) -> np.ndarray:
    """Return a (labels,) mask of the labels that occur in at least `MIN_GROUP_COUNT` groups."""
    members = sparse.csr_array((np.ones(len(groups)), (groups, np.arange(len(groups)))))
    return ((members @ label_matrix) > 0).sum(0) >= MIN_GROUP_COUNT


def estimate_label_errors(
    vectors: np.ndarray, label_matrix: sparse.csr_array, groups: np.ndarray, exclusive: bool
) -> LabelErrorEstimates | None:
    """Estimate errors in the (n, labels) bool `label_matrix` from (n, d) unit `vectors`.

    `groups` are (n,) specimen indices. Return None if the vectors explain less than
    `MIN_EXPLAINED_ENTROPY` of the labels' entropy.
    """
    label_matrix = label_matrix.astype(np.float32)
    count, chunk_size = len(vectors), max(64, MAX_VALUES_PER_CHUNK // label_matrix.shape[1])
    sample = np.sort(np.random.default_rng(0).permutation(count)[:chunk_size])
    ridge = _CrossValidatedRidge(vectors, label_matrix, groups, sample)
    votes = _compute_neighbour_votes(vectors, label_matrix, groups)
    priors = ((label_matrix.sum(0) + 0.5) / (count + 1)).astype(np.float32)

    def compute_terms(rows: np.ndarray) -> np.ndarray:
        """Return the (terms, rows, labels) inputs of the logistic model."""
        predicted, log_priors = ridge(rows), np.log(priors)
        log_votes = np.log(votes[rows].toarray() + VOTE_SMOOTHING * priors)
        terms = [predicted, predicted / np.sqrt(priors), log_votes, log_priors]
        return np.stack(np.broadcast_arrays(*terms, np.float32(1)))

    model = _evaluate_class_model if exclusive else _evaluate_tag_model
    sample_terms, observed = compute_terms(sample), label_matrix[sample].toarray()
    weights = _fit_term_weights(model, sample_terms, observed)
    prior_logits = np.broadcast_to(
        np.log(priors) if exclusive else special.logit(priors), observed.shape
    )
    loss = model(np.tensordot(weights, sample_terms, 1), observed).loss
    if loss > (1 - MIN_EXPLAINED_ENTROPY) * model(prior_logits, observed).loss:
        return None
    chunks = [
        model(np.tensordot(weights, compute_terms(rows), 1), label_matrix[rows].toarray()).estimates
        for rows in _split_into_chunks(np.arange(count), chunk_size)
    ]
    return LabelErrorEstimates(*map(np.concatenate, zip(*chunks, strict=True)))


class _CrossValidatedRidge:
    """Predicts each row's labels by a ridge regression fitted to the other folds."""

    def __init__(
        self,
        vectors: np.ndarray,
        label_matrix: sparse.csr_array,
        groups: np.ndarray,
        sample: np.ndarray,
    ) -> None:
        self._vectors, self._folds = vectors, assign_folds(groups, FOLD_COUNT, 0)
        fold_rows = (np.flatnonzero(self._folds == fold) for fold in range(FOLD_COUNT))
        sums = [self._compute_moments(rows, label_matrix) for rows in fold_rows]
        self._totals = [sum(parts) for parts in zip(*sums, strict=True)]
        observed = label_matrix[sample].toarray()
        fits = (
            [self._solve_without_fold(*fold_sums, penalty) for fold_sums in sums]
            for penalty in RIDGE_PENALTIES
        )
        self._weights = min(
            fits, key=lambda fit: np.square(self._predict_labels(fit, sample) - observed).sum()
        )

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return self._predict_labels(self._weights, rows)

    def _build_inputs(self, rows: np.ndarray) -> np.ndarray:
        return np.pad(self._vectors[rows], ((0, 0), (0, 1)), constant_values=1)

    def _compute_moments(
        self, rows: np.ndarray, label_matrix: sparse.csr_array
    ) -> tuple[np.ndarray, np.ndarray]:
        width = self._vectors.shape[1] + 1
        gram = np.zeros((width, width))
        products = np.zeros((width, label_matrix.shape[1]), np.float32)
        for block in _split_into_chunks(rows, 8192):
            inputs = self._build_inputs(block)
            gram += inputs.T @ inputs
            products += inputs.T @ label_matrix[block]
        return gram, products

    def _solve_without_fold(
        self, gram: np.ndarray, products: np.ndarray, penalty: float
    ) -> np.ndarray:
        """Solve for the weights from the totals minus one fold's `gram` and `products`."""
        ridge = penalty * len(self._vectors) ** 0.5 / len(gram)
        system = self._totals[0] - gram + np.diag([*[ridge] * (len(gram) - 1), 1e-6])
        return np.linalg.solve(system, self._totals[1] - products).astype(np.float32)

    def _predict_labels(self, weights: list[np.ndarray], rows: np.ndarray) -> np.ndarray:
        predicted = np.empty((len(rows), weights[0].shape[1]), np.float32)
        for fold, fold_weights in enumerate(weights):
            in_fold = self._folds[rows] == fold
            predicted[in_fold] = self._build_inputs(rows[in_fold]) @ fold_weights
        return predicted


def _compute_neighbour_votes(
    vectors: np.ndarray, label_matrix: sparse.csr_array, groups: np.ndarray
) -> sparse.csr_array:
    """Return (n, labels) label frequencies among neighbours in other groups, weighted by rank."""
    _, rows = find_cross_group_neighbours(vectors, groups, NEIGHBOUR_COUNT)
    weights = (rows >= 0) / np.arange(2, NEIGHBOUR_COUNT + 2, dtype=np.float32)
    weights /= np.maximum(weights.sum(1, keepdims=True), 1e-6)
    starts = np.arange(len(rows) + 1) * NEIGHBOUR_COUNT
    graph = sparse.csr_array((weights.ravel(), rows.clip(0).ravel(), starts), (len(rows),) * 2)
    return graph @ label_matrix


class _Evaluation(NamedTuple):
    loss: float
    gradient: np.ndarray
    """Gradient of `loss` with respect to the logits."""
    estimates: LabelErrorEstimates


def _evaluate_class_model(logits: np.ndarray, observed: np.ndarray) -> _Evaluation:
    """Evaluate the noise model in which a wrong label is uniform over the other classes."""
    p = special.softmax(logits, 1)
    p_label = (p * observed).sum(1, dtype=np.float64).clip(0, 1)
    p_correct = (1 - PRIOR_ERROR_RATE) * p_label
    p_error = PRIOR_ERROR_RATE * (1 - p_label) / (observed.shape[1] - 1)
    slope = (
        (1 - PRIOR_ERROR_RATE - PRIOR_ERROR_RATE / (observed.shape[1] - 1))
        * p_label
        / (p_correct + p_error)
    )
    estimates = LabelErrorEstimates(
        p_error / (p_correct + p_error), np.where(observed, -np.inf, logits).argmax(1)
    )
    return _Evaluation(
        -np.log(p_correct + p_error).sum(), slope[:, None] * (p - observed), estimates
    )


def _evaluate_tag_model(logits: np.ndarray, observed: np.ndarray) -> _Evaluation:
    """Evaluate the noise model in which missing and spurious tags are equally frequent."""
    p = special.expit(logits.clip(-15, 15))
    tags_per_image = max(1, observed.sum(1).mean())
    miss_rate = PRIOR_ERROR_RATE / tags_per_image
    false_rate = PRIOR_ERROR_RATE / max(1, observed.shape[1] - tags_per_image)
    p_correct = np.where(observed, (1 - miss_rate) * p, (1 - false_rate) * (1 - p))
    p_error = np.where(observed, false_rate * (1 - p), miss_rate * p)
    slope = (1 - 2 * observed) * (1 - miss_rate - false_rate) * p * (1 - p) / (p_correct + p_error)
    odds = p_error / p_correct
    estimates = LabelErrorEstimates(1 - 1 / (1 + odds.sum(1, dtype=np.float64)), odds.argmax(1))
    return _Evaluation(-np.log(p_correct + p_error).sum(dtype=np.float64), slope, estimates)


def _fit_term_weights(
    model: Callable[[np.ndarray, np.ndarray], _Evaluation], terms: np.ndarray, observed: np.ndarray
) -> np.ndarray:
    """Return the (terms,) maximum-likelihood weights, which are too few to memorise an image."""

    def compute_loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        fit = model(np.tensordot(weights.astype(np.float32), terms, 1), observed)
        gradient = np.tensordot(terms, fit.gradient.astype(np.float32), 2)
        return fit.loss + 0.01 * weights @ weights, gradient + 0.02 * weights

    start = np.array([2, 0, 0.5, 0, 0])
    result = optimize.minimize(
        compute_loss, start, jac=True, method="L-BFGS-B", options={"maxiter": 40}
    )
    return result.x.astype(np.float32)


def _split_into_chunks(rows: np.ndarray, size: int) -> Iterator[np.ndarray]:
    return (rows[start : start + size] for start in range(0, len(rows), size))
