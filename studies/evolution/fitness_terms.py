"""Fitness terms, which map (n, h, w, 4) images with straight alpha to (n,) values in 0..1."""

from collections.abc import Callable

import numpy as np
from scipy import special
from scipy.spatial.distance import cdist
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import GroupKFold, cross_val_predict

from catalog.images.colours import srgb_to_lab
from catalog.images.pixels import composite_on_white, float_to_uint8
from studies.traits.palette import Palette

BODY_ALPHA_THRESHOLD, FOLD_COUNT = 0.5, 5
CHANNEL_BIN_COUNT = 32
"""The number of values per channel in the contrast table."""
BACKGROUND_SAMPLE_SIZE, NEAREST_FRACTION, MAX_CONTRAST = 1000, 0.1, 100.0


def compute_colour_fraction(
    images: np.ndarray, low: np.ndarray, high: np.ndarray, include_background: bool = False
) -> np.ndarray:
    """Return the fraction of the body whose RGB lies between the (3,) `low` and `high`.

    With `include_background`, return the fraction of the whole image composited on white.
    """
    colours = composite_on_white(images) if include_background else images
    in_range = np.ones(images.shape[:3], bool)
    for channel in range(3):
        values = np.ascontiguousarray(colours[..., channel])
        in_range &= (values >= low[channel]) & (values <= high[channel])
    return in_range.mean((1, 2)) if include_background else _average_over_body(in_range, images)


def compute_class_fraction(images: np.ndarray, palette: Palette, class_index: int) -> np.ndarray:
    """Return the fraction of the body that `palette` assigns to `class_index`."""
    class_maps = palette.classify_pixels(float_to_uint8(images[..., :3]))
    return _average_over_body(class_maps == class_index, images)


def fit_trait_predictor(
    codes: np.ndarray, trait_values: np.ndarray, groups: np.ndarray
) -> tuple[Callable[[np.ndarray], np.ndarray], float]:
    """Fit a ridge regression of `trait_values` on `codes`, cross-validated by `groups`.

    Return a function from codes to the trait's normal quantile in 0..1, and the held-out R².
    """
    features = codes.reshape(len(codes), -1)
    z_scores = (trait_values - trait_values.mean()) / trait_values.std()
    ridge = RidgeCV(np.logspace(-2, 4, 13))
    folds = groups if len(set(groups)) >= FOLD_COUNT else np.arange(len(groups))
    predictions = cross_val_predict(
        ridge, features, z_scores, groups=folds, cv=GroupKFold(FOLD_COUNT)
    )
    ridge.fit(features, z_scores)

    def predict_quantile(new_codes: np.ndarray) -> np.ndarray:
        return special.ndtr(ridge.predict(new_codes.reshape(len(new_codes), -1)))

    return predict_quantile, max(0, 1 - float(np.square(predictions - z_scores).mean()))


def build_contrast_table(background: np.ndarray) -> np.ndarray:
    """Return a (CHANNEL_BIN_COUNT,) * 3 table of each RGB colour's contrast, in 0..1.

    Contrast is the mean CIELAB distance to the nearest tenth of the (m, 3) uint8 `background`
    pixels. A colour that covers a tenth of the background scores 0, however varied the remainder
    is.
    """
    sample_rows = np.random.default_rng(0).integers(len(background), size=BACKGROUND_SAMPLE_SIZE)
    background_lab = srgb_to_lab(background[sample_rows])
    k = round(NEAREST_FRACTION * BACKGROUND_SAMPLE_SIZE)
    levels = np.linspace(0, 255, CHANNEL_BIN_COUNT).round().astype(np.uint8)
    cube_lab = srgb_to_lab(levels[np.indices((CHANNEL_BIN_COUNT,) * 3).reshape(3, -1).T])
    distances = [
        np.partition(cdist(chunk, background_lab), k)[:, :k].mean(1)
        for chunk in np.split(cube_lab, CHANNEL_BIN_COUNT)
    ]
    contrast = np.minimum(np.array(distances, np.float32) / MAX_CONTRAST, 1)
    return contrast.reshape((CHANNEL_BIN_COUNT,) * 3)


def compute_background_contrast(images: np.ndarray, contrast_table: np.ndarray) -> np.ndarray:
    """Return the mean over the body of a table from `build_contrast_table`."""
    bins = (images * (CHANNEL_BIN_COUNT - 1) + 0.5).astype(np.uint8)
    return _average_over_body(contrast_table[bins[..., 0], bins[..., 1], bins[..., 2]], images)


def compute_pixel_similarity(images: np.ndarray, target: np.ndarray, variance: float) -> np.ndarray:
    """Return the `likeness:` term, variance / (variance + mean squared error from `target`).

    It is 1 at the (h, w, 3) `target` on white, and ½ where the error equals `variance`.
    """
    return variance / (variance + np.square(composite_on_white(images) - target).mean((1, 2, 3)))


def _average_over_body(values: np.ndarray, images: np.ndarray) -> np.ndarray:
    body_mask = images[..., 3] >= BODY_ALPHA_THRESHOLD
    return (values * body_mask).sum((1, 2)) / np.maximum(body_mask.sum((1, 2)), 1)
