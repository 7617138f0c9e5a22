"""Whiten frozen features, to precondition the critics' solvers."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from index.templates import compute_critic_inputs
from trainers.wdvec.settings import TemplateSettings

CHUNK_SIZE = 8192


def iter_row_chunks(rows: np.ndarray, chunk_size: int | None = None) -> Iterator[np.ndarray]:
    """Yield `rows` in chunks of `chunk_size` (default CHUNK_SIZE), to bound memory use."""
    chunk_size = chunk_size or CHUNK_SIZE
    return (rows[start : start + chunk_size] for start in range(0, len(rows), chunk_size))


@dataclass(frozen=True)
class Whitening:
    """An affine map after which the features' second moment plus the ridge is the identity.

    It preconditions both solvers: every critic's linear system is then close to the identity.
    """

    mean: np.ndarray
    """(d,) feature means."""
    basis: np.ndarray
    """(d, k) scaled principal axes."""
    ridge: np.ndarray
    """(k + 1,) the ridge's diagonal in whitened coordinates; the last entry is the constant's."""
    scale: np.ndarray
    """(d,) feature scales with which each image's norm is measured, or empty to not normalise."""

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """Map (n, d) `features` to (n, k + 1) critic inputs, ending in the constant 1."""
        return compute_critic_inputs(features, self.mean, self.basis, self.scale)


def fit_whitening(features: np.ndarray, rows: np.ndarray, settings: TemplateSettings) -> Whitening:
    """Fit the whitening to `rows` of (n, d) `features`, with k at most `settings.components`."""
    feature_count = features.shape[1]
    mean, scatter = np.zeros(feature_count), np.zeros((feature_count, feature_count))
    for chunk in iter_row_chunks(rows):
        block = features[chunk].astype(float)
        mean += block.sum(0) / len(rows)
        scatter += block.T @ block / len(rows)
    covariance = scatter - np.outer(mean, mean)
    # Standardise, because layers differ in scale. The floor keeps nearly constant features small.
    feature_variances = covariance.diagonal().clip(0)
    scale = (feature_variances + 0.05 * np.median(feature_variances) + 1e-10) ** -0.5
    variances, axes = np.linalg.eigh(covariance * np.outer(scale, scale))
    component_count = min(settings.components, feature_count, len(rows))
    variances = variances[-component_count:].clip(0) + settings.ridge
    basis = axes[:, -component_count:] * scale[:, None] / np.sqrt(variances)
    ridge = np.append(settings.ridge / variances, 0)
    # Scale so that normalising leaves an image of average norm unchanged.
    average_norm = np.sqrt(feature_variances @ scale**2 + 1e-12)
    scale = scale / average_norm if settings.normalise else np.zeros(0)
    return Whitening(*(array.astype(np.float32) for array in (mean, basis, ridge, scale)))


def compute_whitening_projection(
    features: np.ndarray, rows: np.ndarray, settings: TemplateSettings
) -> np.ndarray:
    """Return the (d, k) whitening basis for standardised features, to initialise SGD.

    A random initial projection needs far more steps.
    """
    deviations = features[rows[:: -(-len(rows) // CHUNK_SIZE)]].std(0)
    return fit_whitening(features, rows, settings).basis * deviations[:, None]
