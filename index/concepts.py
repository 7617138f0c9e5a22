"""Fit a linear critic on stored features for an untrained label, from text or example images."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

TEXT_PRIOR_LOG_ODDS = -4.2
"""Log-odds that the mean image matches a text. Each standard deviation above it adds 1."""
RIDGE, MIN_RIDGE = 40, 1
"""Ridge penalty relative to unit-variance features; `RIDGE` is divided by the example count."""
DEFAULT_EXAMPLE_MARGIN = 2.0
"""Standard deviations above the mean image that are assumed for a class with one example."""
CLASS_LOG_ODDS_GAP = 6
"""Difference in log-odds between a label's typical image and the mean of the other images."""
MAX_PREVALENCE = 0.9


@dataclass(frozen=True)
class Concept:
    """A linear classifier: the log-odds of features x are (x − centre) · weights + offset."""

    centre: np.ndarray
    """(d,) mean image features."""
    weights: np.ndarray
    """(d,)"""
    offset: float

    def compute_log_odds(self, features: np.ndarray) -> np.ndarray:
        """Return (n,) log-odds for (n, d) `features`."""
        return (features @ self.weights).astype(float) + (self.offset - self.centre @ self.weights)

    def compute_probabilities(self, features: np.ndarray) -> np.ndarray:
        return expit(self.compute_log_odds(features))


@dataclass(frozen=True)
class TextCalibration:
    """Statistics of image and word embeddings that convert text–image cosines to log-odds."""

    centre: np.ndarray
    """(w,) mean image embedding."""
    any_word: np.ndarray
    """(w,) mean word embedding. It is subtracted, as images near it would match every text."""
    deviation: np.ndarray
    """Scalar standard deviation of the inner products of centred images and centred words."""

    @classmethod
    def fit(cls, image_embeddings: np.ndarray, word_embeddings: np.ndarray) -> "TextCalibration":
        """Fit to (n, w) `image_embeddings` and (m, w) `word_embeddings` of generic words."""
        centre, mean_word = image_embeddings.mean(0), word_embeddings.mean(0)
        deviation = ((image_embeddings - centre) @ (word_embeddings - mean_word).T).std()
        return cls(centre, mean_word, np.array(max(deviation, 1e-4), np.float32))

    def build_concept(self, embedding: np.ndarray) -> Concept:
        """Return the concept of a text, given its (w,) `embedding`."""
        return Concept(
            self.centre, (embedding - self.any_word) / self.deviation, TEXT_PRIOR_LOG_ODDS
        )


def fit_concept(
    examples: np.ndarray, environment: np.ndarray, text_concept: Concept | None = None
) -> Concept:
    """Fit the Fisher critic (Eq. 2) between (k, d) `examples` and an (m, d) `environment` sample.

    Means are weighted by sample size, so the few examples do not enter the constraint's second
    moment. The critic and `text_concept` are then weighted by the margin of the examples over the
    environment under each. The critic's margin is estimated by leave-one-out.
    """
    centre, count = environment.mean(0), len(examples)
    background, positives = environment - centre, examples - centre
    moment = background.T @ background / len(background)
    variances = moment.diagonal() + 0.05 * np.median(moment.diagonal()) + 1e-12
    critics = np.linalg.solve(
        moment + np.diag(max(RIDGE / count, MIN_RIDGE) * variances), positives.T
    ).T

    def standardise_critics(directions: np.ndarray) -> np.ndarray:
        deviation = np.vecdot(directions @ moment, directions).clip(1e-20) ** 0.5
        return directions / deviation[..., None]

    weights = standardise_critics(critics.sum(0))
    loo_critics = standardise_critics(critics.sum(0) - critics)
    margins = np.vecdot(loo_critics, positives) if count > 1 else np.array([DEFAULT_EXAMPLE_MARGIN])
    if text_concept:
        text_weights = standardise_critics(text_concept.weights)
        # A text that is meaningless to the encoder has a chance margin of about 1/√k.
        text_scale = max((positives @ text_weights).mean() - count**-0.5, 0) / max(
            margins.mean(), 1
        )
        weights = weights + text_scale * text_weights
        margins = margins + text_scale * (positives @ text_weights)
    slope, threshold = _fit_calibration(margins, background @ weights)
    return Concept(centre, (slope * weights).astype(np.float32), -slope * threshold)


def _fit_calibration(examples: np.ndarray, environment: np.ndarray) -> tuple[float, float]:
    """Return the log-odds slope and the score at even odds, from the two samples' critic scores.

    Half of a label's images score above its median example, which estimates its prevalence.
    """
    prevalence = 2 * np.mean(environment >= np.median(examples))
    prevalence = np.clip(prevalence, 1 / (len(environment) + 1), MAX_PREVALENCE)
    threshold = np.quantile(environment, 1 - prevalence)
    margin = np.median(examples) - environment[environment <= threshold].mean()
    return float(CLASS_LOG_ODDS_GAP / max(margin, environment.std(), 1e-6)), float(threshold)
