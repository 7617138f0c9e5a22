"""Disentanglement and completeness (Eastwood and Williams 2018), also as in DHRL Table 2."""

import numpy as np
from scipy.stats import entropy
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Lasso
from sklearn.metrics import r2_score

LASSO_PENALTY = 0.02
SHUFFLE_COUNT = 5


def compute_concentration(importance: np.ndarray) -> float:
    """Return 1 − normalised entropy of the rows of `importance`, averaged by their sums."""
    rows = importance[importance.sum(1) > 0]
    if not len(rows) or rows.shape[1] < 2:
        return 0.0
    return float(np.average(1 - entropy(rows, base=rows.shape[1], axis=1), weights=rows.sum(1)))


def _score_importance(importance: np.ndarray) -> dict[str, float]:
    """Return the disentanglement and completeness of a (codes, factors) importance matrix."""
    return {
        "disentanglement": compute_concentration(importance),
        "completeness": compute_concentration(importance.T),
    }


def _fit_forest(codes: np.ndarray, factor: np.ndarray) -> tuple[np.ndarray, float]:
    """Return a random forest's code importances, and its R² on the held-out last fifth of rows."""
    split = len(codes) * 4 // 5
    forest = RandomForestRegressor(20, min_samples_leaf=3, random_state=0)
    forest.fit(codes[:split], factor[:split])
    return forest.feature_importances_, r2_score(factor[split:], forest.predict(codes[split:]))


def compute_dci(codes: np.ndarray, factors: np.ndarray) -> dict[str, float]:
    """Return the DCI scores of (n, d) codes for (n, f) factors. Informativeness is held-out R²."""
    importances, r2_scores = zip(*(_fit_forest(codes, factor) for factor in factors.T), strict=True)
    scores = _score_importance(np.stack(importances, 1))
    return scores | {"informativeness": float(np.mean(r2_scores))}


def compute_r2_by_level(codes: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Return the (f, levels) held-out R² of each factor from each level of (n, levels, codes)."""
    levels = codes.transpose(1, 0, 2)
    return np.array([[_fit_forest(level, factor)[1] for level in levels] for factor in factors.T])


def compute_class_disentanglement(
    codes: np.ndarray, classes: np.ndarray, seed: int = 0
) -> dict[str, float]:
    """Return Table 2's Lasso-based scores of (n, d) codes, with one factor per class in (n,).

    Noise also scores well, so the `shuffled_` keys give the same scores for permuted classes.
    """

    def standardise_columns(values: np.ndarray) -> np.ndarray:
        return (values - values.mean(0)) / np.maximum(values.std(0), 1e-12)

    def score_permutation(order: np.ndarray) -> dict[str, float]:
        weights = Lasso(LASSO_PENALTY).fit(inputs, indicators[order]).coef_
        return _score_importance(np.abs(np.atleast_2d(weights)).T)

    inputs = standardise_columns(codes.astype(np.float64))
    indicators = standardise_columns(classes[:, None] == np.unique(classes))
    rng = np.random.default_rng(seed)
    null_scores = [score_permutation(rng.permutation(len(classes))) for _ in range(SHUFFLE_COUNT)]
    scores = score_permutation(np.arange(len(classes)))
    return scores | {
        f"shuffled_{name}": float(np.mean([null[name] for null in null_scores])) for name in scores
    }
