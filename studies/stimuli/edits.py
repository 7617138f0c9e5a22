"""Edit codes by optimal transport from one group of specimens to another."""

from dataclasses import dataclass

import numpy as np

RIDGE_FRACTION = 0.1
"""The fraction of the mean variance added in every direction, to bound the transport's scaling."""
POOLED_PRIOR_COUNT = 5
"""The weight, in specimens, of the pooled covariance in each group's covariance."""


@dataclass(frozen=True)
class TransportEdit:
    """Optimal transport between Gaussians: z ↦ target_mean + (z − source_mean) transport_matrix.

    Adding the difference of the means is not enough. Banded specimens vary in the band's position
    and plain ones do not, so the variance in that direction must be scaled too.
    """

    source_mean: np.ndarray
    """(d,)"""
    target_mean: np.ndarray
    """(d,)"""
    transport_matrix: np.ndarray
    """(d, d), symmetric."""

    @classmethod
    def fit_transport(cls, source_codes: np.ndarray, target_codes: np.ndarray) -> "TransportEdit":
        """Fit the edit from (a, ...) `source_codes` to (b, ...) `target_codes`, with a, b ≥ 1."""
        groups = [
            codes.reshape(len(codes), -1).astype(np.float64)
            for codes in (source_codes, target_codes)
        ]
        scatters = [len(group) * np.cov(group.T, bias=True) for group in groups]
        pooled = (scatters[0] + scatters[1]) / (len(source_codes) + len(target_codes))
        ridge = (RIDGE_FRACTION * pooled.diagonal().mean() + 1e-9) * np.eye(len(pooled))
        source, target = (
            (scatter + POOLED_PRIOR_COUNT * pooled) / (len(group) + POOLED_PRIOR_COUNT) + ridge
            for scatter, group in zip(scatters, groups, strict=True)
        )
        root, inverse_root = _compute_matrix_power(source, 0.5), _compute_matrix_power(source, -0.5)
        matrix = inverse_root @ _compute_matrix_power(root @ target @ root, 0.5) @ inverse_root
        return cls(groups[0].mean(0), groups[1].mean(0), matrix)

    def __call__(self, codes: np.ndarray, strength: float = 1.0) -> np.ndarray:
        """Return `codes` moved by the fraction `strength` of the transport, in the same shape."""
        source = codes.reshape(-1, len(self.source_mean))
        target = self.target_mean + (source - self.source_mean) @ self.transport_matrix
        return (source + strength * (target - source)).reshape(codes.shape).astype(np.float32)


def _compute_matrix_power(covariance: np.ndarray, exponent: float) -> np.ndarray:
    variances, axes = np.linalg.eigh(covariance)
    return (axes * variances**exponent) @ axes.T
