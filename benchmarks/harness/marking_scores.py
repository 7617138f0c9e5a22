"""Score how well codes predict the satyrs' measured eyespots, and a decoder reconstructs them."""

import csv
from pathlib import Path

import numpy as np
from scipy import ndimage
from sklearn.linear_model import LinearRegression, RidgeCV
from sklearn.model_selection import KFold, cross_val_predict

from studies.statistics.detail import compute_detail_score

PENALTIES = np.logspace(-2, 4, 25)
FOLD_COUNT = 10


def read_eyespot_traits(table_path: Path, files: list[str]) -> dict[str, np.ndarray]:
    """Return the "taxon", "elongation" and "area" of each of `files`, with NaN where unmeasured.

    Elongation is log(summed length / summed width) of eyespots 3 to 5, and area is the log of the
    summed area of all six.
    """
    with table_path.open(newline="", encoding="utf-8") as file:
        rows_by_file = {row["file"]: row for row in csv.DictReader(file)}
    rows = [rows_by_file[Path(path).name] for path in files]

    def compute_log_sum(quantity: str, spots: range) -> np.ndarray:
        values = [[row[f"spot{spot}_{quantity}"] or "nan" for spot in spots] for row in rows]
        sums = np.array(values, float).sum(1)
        return np.log(np.where(sums > 0, sums, np.nan))

    return {
        "taxon": np.array([row["taxon"] for row in rows]),
        "elongation": compute_log_sum("length", range(3, 6))
        - compute_log_sum("width", range(3, 6)),
        "area": compute_log_sum("area", range(1, 7)),
    }


def compute_trait_r2(
    codes: np.ndarray,
    trait: np.ndarray,
    groups: np.ndarray,
    scored_mask: np.ndarray | None = None,
    seed: int = 0,
) -> tuple[float, float]:
    """Return the ten-fold ridge R² of an (n,) `trait` from (n, ...) `codes`: overall and in-group.

    The in-group R² adds the (n,) `groups` as a predictor, and scores only the residual variance.
    Rows whose trait is NaN are excluded. If the (n,) `scored_mask` is given, only those rows'
    errors count: pass the specimens held out from the encoder to rule out memorisation.
    """
    is_known = np.isfinite(trait)
    codes, trait = codes[is_known].reshape(is_known.sum(), -1).astype(float), trait[is_known]
    codes = (codes - codes.mean(0)) / (codes.std(0) + 1e-12)
    # The factor of 10 keeps the ridge penalty from shrinking the group means.
    group_indicators = 10.0 * (groups[is_known, None] == np.unique(groups[is_known]))
    is_scored = np.ones(len(trait), bool) if scored_mask is None else scored_mask[is_known]

    def compute_cv_mse(model: LinearRegression | RidgeCV, inputs: np.ndarray) -> float:
        folds = KFold(FOLD_COUNT, shuffle=True, random_state=seed)
        predictions = cross_val_predict(model, inputs, trait, cv=folds)
        return float(np.square(predictions - trait)[is_scored].mean())

    overall_mse = compute_cv_mse(RidgeCV(PENALTIES), codes)
    in_group_mse = compute_cv_mse(RidgeCV(PENALTIES), np.c_[codes, group_indicators])
    group_only_mse = compute_cv_mse(LinearRegression(), group_indicators)
    return 1 - overall_mse / float(trait[is_scored].var()), 1 - in_group_mse / group_only_mse


def compute_interior_detail_score(
    originals: np.ndarray, reconstructions: np.ndarray, alphas: np.ndarray
) -> float:
    """Return `compute_detail_score` after filling both backgrounds with the body's colours.

    The edge between the body and the white background affects pixels beyond the excluded margin,
    and is easy to reconstruct. This stricter score gives no credit for it.
    """
    return compute_detail_score(
        _fill_background(originals, alphas), _fill_background(reconstructions, alphas), alphas
    )


def _fill_background(images: np.ndarray, alphas: np.ndarray) -> np.ndarray:
    """Give each pixel outside the eroded body mask the colour of the nearest pixel inside it."""
    filled_images = np.empty_like(images)
    for index, alpha in enumerate(alphas):
        is_outside = ~ndimage.binary_erosion(alpha > 0.5, iterations=2)
        nearest_indices = ndimage.distance_transform_edt(
            is_outside, return_distances=False, return_indices=True
        )
        filled_images[index] = images[index][tuple(nearest_indices)]
    return filled_images
