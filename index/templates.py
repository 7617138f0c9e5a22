"""Compute WDVec's representations, class templates and calibrated probabilities (§3.4)."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from catalog.labels.label_matrix import LabelColumn
from catalog.runtime.atomic import write_arrays

# Bounds the (n, classes, environments) block that is held at once.
MAX_VALUES_PER_CHUNK = 2**24


@dataclass(frozen=True)
class Critics:
    """The affine map from a backbone's d features to the representation D(s)."""

    mean: np.ndarray
    """(d,)"""
    basis: np.ndarray
    """(d, k)"""
    affine: np.ndarray
    """(classes, environments, k + 1)"""
    templates: np.ndarray
    """(classes, environments): T of Eq. 3."""
    scale: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))
    """(d,) if not empty, centred features are divided by their norm under this scaling."""

    @property
    def environment_templates(self) -> np.ndarray:
        """(environments, classes) distance of each class from each environment (§3.4)."""
        return self.templates.T

    def project_features(self, features: np.ndarray) -> np.ndarray:
        """Project (n, d) `features` to (n, k + 1) critic inputs, whose last column is 1."""
        return compute_critic_inputs(features, self.mean, self.basis, self.scale)

    def representations(self, features: np.ndarray) -> np.ndarray:
        """Return the (n, classes, environments) D(s) of Eq. 4 for (n, d) `features`."""
        flat = self.project_features(features) @ self.affine.reshape(-1, self.affine.shape[-1]).T
        return flat.reshape(len(features), *self.templates.shape)

    def compute_evidence(self, features: np.ndarray) -> np.ndarray:
        """Return (n, classes, 2): each row's cosine with its template, and its length along it.

        The length is 1 at the class mean, and still ranks images where the cosine saturates.
        """
        return compute_class_evidence(self.project_features(features), self.affine, self.templates)

    def compute_gram_root(self) -> np.ndarray:
        """Return (k + 1, k + 1) R such that `inputs @ R` has the inner products of flat D(s)."""
        gram = np.zeros((self.affine.shape[-1],) * 2)
        flat = self.affine.reshape(-1, len(gram))
        for rows in np.array_split(flat, 1 + flat.size // MAX_VALUES_PER_CHUNK):
            gram += rows.T @ rows
        values, axes = np.linalg.eigh(gram)
        return (axes * np.sqrt(np.maximum(values, 0))).astype(np.float32)


@dataclass(frozen=True)
class Templates:
    """Trained critics with their calibration, thresholds and class distances."""

    critics: Critics
    environments: np.ndarray
    """(classes + 1, environments) bool membership. The last row is "none of the labels"."""
    root: np.ndarray
    """(k + 1, k + 1) result of `Critics.compute_gram_root`."""
    calibration: np.ndarray
    """(classes, 3) logistic weights of the cosine and the length, and an offset."""
    thresholds: np.ndarray
    """(classes,) t_c: the paper assigns a label if its row's cosine exceeds this."""
    compared: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """(m,) indices of the classes whose pairwise `distances` were measured."""
    distances: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), np.float32))
    """(m, m)"""

    def class_distances(self) -> np.ndarray:
        """Return (classes, classes) Fisher distances in 0..2 (Table A5); NaN if not measured."""
        table = np.full((len(self.calibration),) * 2, np.nan, np.float32)
        table[np.ix_(self.compared, self.compared)] = self.distances
        return table

    def compute_vectors(self, features: np.ndarray) -> np.ndarray:
        """Return (n, k + 1) unit vectors whose inner products are cosines between full D(s)."""
        return l2_normalise(self.critics.project_features(features) @ self.root)

    def compute_probabilities(
        self, features: np.ndarray, columns: Sequence[LabelColumn]
    ) -> np.ndarray:
        """Return (n, classes) calibrated probabilities for (n, d) `features`."""
        return calibrate_probabilities(
            self.critics.compute_evidence(features), self.calibration, columns
        )

    def save(self, path: Path) -> None:
        arrays = vars(self) | vars(self.critics)
        del arrays["critics"]
        write_arrays(path, arrays)

    @classmethod
    def load(cls, path: Path) -> "Templates":
        arrays = load_file(path)
        names = [attribute.name for attribute in fields(Critics) if attribute.name in arrays]
        critics = Critics(**{name: arrays.pop(name) for name in names})
        if "thresholds" not in arrays:
            # Older files lack thresholds: use the cosine at even odds, with length = cosine.
            cosine, length, offset = arrays["calibration"].T
            arrays["thresholds"] = np.clip(-offset / np.maximum(cosine + length, 1e-6), -1, 1)
        return cls(critics, **arrays)


def compute_critic_inputs(
    features: np.ndarray, mean: np.ndarray, basis: np.ndarray, scale: np.ndarray
) -> np.ndarray:
    """Return (n, k + 1) inputs for (n, d) `features`. See `Critics` for the other arguments."""
    centred = features - mean
    if len(scale):
        centred /= np.maximum(np.linalg.norm(centred * scale, axis=1, keepdims=True), 1e-6)
    return np.pad(centred @ basis, ((0, 0), (0, 1)), constant_values=1)


def compute_class_evidence(
    inputs: np.ndarray, affine: np.ndarray, templates: np.ndarray
) -> np.ndarray:
    """Compute `Critics.compute_evidence` from (n, k + 1) `inputs`, for any subset of classes."""
    evidence = np.empty((len(inputs), len(templates), 2), np.float32)
    lengths = np.maximum(np.linalg.norm(templates, axis=-1), 1e-12)
    # Chunk by class, not by image, so that thousands of critics are read from memory once.
    block = max(1, MAX_VALUES_PER_CHUNK // max(1, len(inputs) * templates.shape[1]))
    for start in range(0, len(templates), block):
        classes = slice(start, start + block)
        flat = inputs @ affine[classes].reshape(-1, affine.shape[-1]).T
        rows = flat.reshape(len(inputs), *templates[classes].shape)
        projections = np.vecdot(rows, templates[classes]) / lengths[classes]
        cosines = projections / np.maximum(np.sqrt(np.vecdot(rows, rows)), 1e-12)
        evidence[:, classes] = np.stack([cosines, projections / lengths[classes]], -1)
    return evidence


def l2_normalise(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def calibrate_probabilities(
    evidence: np.ndarray, calibration: np.ndarray, columns: Sequence[LabelColumn]
) -> np.ndarray:
    """Convert (n, classes, 2) `evidence` to probabilities. An exclusive column's sum to 1."""
    logits = (evidence * calibration[:, :2]).sum(-1) + calibration[:, 2]
    log_probabilities, start = -np.logaddexp(0, -logits), 0
    for column in columns:
        span = slice(start, start := start + len(column.labels))
        if column.exclusive:
            total = np.logaddexp.reduce(logits[:, span], axis=1, keepdims=True)
            log_probabilities[:, span] = logits[:, span] - total
    return np.exp(log_probabilities).astype(np.float32)
