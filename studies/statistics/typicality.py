"""Score the likelihood and rarity of specimens as z-scores (DHRL Fig. 3)."""

from dataclasses import dataclass, field, replace

import numpy as np
from scipy.ndimage import uniform_filter

MAX_REFERENCES = 4096
NEIGHBOUR_COUNT, EUCLIDEAN_NEIGHBOUR_COUNT = 100, 5
SHRINKAGE, RIDGE_FRACTION = 0.05, 0.03
NORMAL_MEDIAN_DEVIATION = 0.67449
PATCH_FRACTION = 0.2
"""The side of a patch, as a fraction of the image size."""
ERROR_MARGIN = 1.0
"""Standard deviations by which reconstruction error must exceed the codes' rarity to count."""


def compute_reconstruction_errors(images: np.ndarray, reconstructions: np.ndarray) -> np.ndarray:
    """Return the (n,) log colour error of the worst patch of each of (n, h, w, 3) images.

    The encoder maps an unfamiliar form to ordinary codes, so such an outlier shows only in its
    reconstruction error. Averaging over a patch before squaring cancels errors at edges.
    """
    side = max(2, round(PATCH_FRACTION * np.sqrt(images.shape[1] * images.shape[2])))
    patches = uniform_filter(images - reconstructions, side, axes=(1, 2))
    return np.log(np.square(patches).sum(-1).max((1, 2)) + 1e-9).astype(np.float32)


@dataclass(frozen=True)
class TypicalityModel:
    """The reference distribution against which likelihood and rarity are scored."""

    references: np.ndarray
    """(m, d) training codes, fixed at the fit so that scores do not drift with the collection."""
    whitening: np.ndarray
    """(d, d)"""
    scale: np.ndarray
    """(2, 2): the means, then the standard deviations, of the references' two raw scores."""
    misfit_line: np.ndarray = field(default_factory=lambda: np.zeros(2))
    """The slope and offset from reconstruction error to distance. Zeros ignore the errors."""
    ridge: np.ndarray = field(default_factory=lambda: np.zeros(1))
    """Added to the neighbours' variances. Zero selects Euclidean distances instead."""

    @classmethod
    def fit_to_codes(
        cls,
        codes: np.ndarray,
        reconstruction_errors: np.ndarray | None = None,
        held_out: np.ndarray | None = None,
    ) -> "TypicalityModel":
        """Fit to (n, d) `codes` and, optionally, their (n,) `reconstruction_errors`.

        `held_out` is an (n,) mask of the images that the ladder was not trained on.
        """
        rows = np.random.default_rng(0).permutation(len(codes))[:MAX_REFERENCES]
        references = codes[rows]
        variances, axes = np.linalg.eigh(np.cov(references.T, bias=True))
        whitening = axes / np.sqrt(variances + SHRINKAGE * variances.mean() + 1e-9)
        ridge = np.array([RIDGE_FRACTION * variances.mean() + 1e-9], np.float64)
        model = cls(references, whitening, np.array([[0.0, 0.0], [1.0, 1.0]]), ridge=ridge)
        batches = np.array_split(references, len(rows) // 256 + 1)
        scores = np.concatenate([*map(model.score_codes, batches)])
        if reconstruction_errors is not None:
            # Training images have lower errors, which would make every new image look rare.
            has_test = held_out is not None and held_out.any()
            test_errors = reconstruction_errors[held_out] if has_test else reconstruction_errors
            deviations = [
                np.median(np.abs(errors - np.median(errors)))
                for errors in (reconstruction_errors, test_errors)
            ]
            robust_sd = float(max(deviations)) / NORMAL_MEDIAN_DEVIATION
            rarity = scores[:, 1]
            slope = rarity.std() / max(robust_sd, 0.05)
            offset = rarity.mean() - ERROR_MARGIN * rarity.std() - slope * np.median(test_errors)
            model = replace(model, misfit_line=np.array([slope, offset], np.float64))
            error_distances = np.polyval(model.misfit_line, reconstruction_errors[rows])
            scores[:, 1] = np.maximum(rarity, error_distances)
        return replace(model, scale=np.stack([scores.mean(0), scores.std(0) + 1e-9]))

    def score_codes(
        self, codes: np.ndarray, reconstruction_errors: np.ndarray | None = None
    ) -> np.ndarray:
        """Return (n, 2) z-scores: Gaussian log density, and distance from the nearest references.

        With (n,) `reconstruction_errors`, rarity is at least the distance that the error implies.
        """
        references = self.references.astype(np.float64)
        likelihood = -np.square((codes - references.mean(0)) @ self.whitening).sum(1) / 2
        squared = np.square(references).sum(1) - 2 * codes @ references.T
        squared += np.square(codes.astype(np.float64)).sum(1, keepdims=True)
        neighbour_count = NEIGHBOUR_COUNT if self.ridge.any() else EUCLIDEAN_NEIGHBOUR_COUNT
        neighbours = _find_neighbours(squared, neighbour_count)
        if self.ridge.any():
            rarity = _compute_local_distances(codes, references[neighbours], float(self.ridge[0]))
        else:
            rarity = np.sqrt(np.take_along_axis(squared, neighbours, 1).clip(0)).mean(1)
        if reconstruction_errors is not None:
            rarity = np.maximum(rarity, np.polyval(self.misfit_line, reconstruction_errors))
        scores = np.stack([likelihood, rarity], 1)
        return ((scores - self.scale[0]) / self.scale[1]).astype(np.float32)


def _find_neighbours(squared_distances: np.ndarray, count: int) -> np.ndarray:
    """Return the (n, ≤ count) column indices of each row's smallest `squared_distances`."""
    last = min(count, squared_distances.shape[1] - 1)
    indices = np.argpartition(squared_distances, last)[:, : last + 1]
    distances = np.take_along_axis(squared_distances, indices, 1)
    indices = np.take_along_axis(indices, distances.argsort(), 1)
    # Skip a training image's match with itself, which carries no information on rarity.
    has_self_match = distances.min(1, keepdims=True) < 1e-6
    return np.where(has_self_match, indices[:, 1:], indices[:, :-1]) if last else indices


def _compute_local_distances(codes: np.ndarray, neighbours: np.ndarray, ridge: float) -> np.ndarray:
    """Return the (n,) Mahalanobis distances of (n, d) codes from their (n, k, d) neighbours.

    An offset counts for less in the directions in which similar specimens vary.
    """
    centres = neighbours.mean(1)
    centred, offsets = neighbours - centres[:, None], (codes - centres)[..., None]
    scatters = centred.swapaxes(1, 2) @ centred
    covariances = scatters / centred.shape[1] + ridge * np.eye(codes.shape[1])
    return np.sqrt((offsets * np.linalg.solve(covariances, offsets)).sum((1, 2)))
