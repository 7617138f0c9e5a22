"""Correct a mask from brush strokes, and train a classifier on it at interactive speed.

A logistic regression on patch features gives a coarse mask. Colour histograms of the photograph
inside and outside that mask then refine it.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage, special
from sklearn.linear_model import LogisticRegression

from catalog.images.codec import Photo, resample_planes
from catalog.images.pixels import uint8_to_float
from catalog.runtime.errors import UnreadableImageError
from catalog.segmentation.background import DEFAULT_SEGMENTER
from catalog.segmentation.mask_geometry import refine_mask_edges, select_seeded_components
from catalog.segmentation.segmenters import Segmentation, extract_specimen_mask, has_transparency

EDITING_SIDE, PATCH_GRID_SIDE, COLOUR_BIN_COUNT, REFINEMENT_ROUNDS = 384, 24, 12, 4
STROKE_WEIGHT = 30
"""The sample weight of a patch under a stroke, relative to one labelled by the current mask."""
PatchFeatureFunction = Callable[[np.ndarray], np.ndarray]
"""Maps (h, w, 3) uint8 to (rows, columns, d) patch features of about unit variance."""


class Stroke(NamedTuple):
    """A brush stroke that labels pixels as specimen or as background."""

    is_specimen: bool
    points: Sequence[tuple[float, float]]
    """x and y, as fractions of the photograph's width and height."""
    width: float
    """The brush diameter, as a fraction of the photograph's longer side."""


@dataclass(frozen=True)
class EditablePhoto:
    """A photograph at up to EDITING_SIDE pixels, and its segmentation before any correction."""

    rgb: np.ndarray
    initial_segmentation: Segmentation
    has_alpha: bool

    @classmethod
    def from_photo(cls, photo: Photo) -> Self:
        """Decode and segment `photo`. If no specimen is detected, the mask is empty."""
        rgba = photo.decode_rgba(EDITING_SIDE)
        segmentation = Segmentation(np.zeros(rgba.shape[:2], np.uint8), 0.0)
        with suppress(UnreadableImageError):
            segmentation = DEFAULT_SEGMENTER(photo, rgba)
        return cls(np.ascontiguousarray(rgba[..., :3]), segmentation, has_transparency(rgba))

    def compute_patch_features(self, extract_features: PatchFeatureFunction | None) -> np.ndarray:
        """Return (rows, columns, d) float16: any network features, colour and the initial mask."""
        embedding = (
            extract_features(self.rgb)
            if extract_features
            else np.zeros((PATCH_GRID_SIDE, PATCH_GRID_SIDE, 0))
        )
        colours = resample_planes(
            uint8_to_float(np.dstack([self.rgb, self.initial_segmentation.alpha])),
            *embedding.shape[:2],
        )
        return np.dstack([embedding, (colours - 0.5) * (4 if extract_features else 40)]).astype(
            np.float16
        )


PatchExample = tuple[np.ndarray, np.ndarray]
"""A photograph's patch features, and its (h, w) bool mask."""


@dataclass(frozen=True)
class PatchClassifier:
    """A logistic regression that classifies patches as specimen or background."""

    weights: np.ndarray
    bias: float

    @classmethod
    def fit_examples(
        cls, examples: Sequence[PatchExample], pixel_weights: np.ndarray | None = None
    ) -> Self:
        """Train on `examples`. The (h, w) `pixel_weights` apply to the last example only."""
        features = np.concatenate([grid.reshape(-1, grid.shape[2]) for grid, _ in examples])
        coverage = np.concatenate([_pool_patches(mask, patches) for patches, mask in examples])
        weights = np.ones(len(coverage), np.float32)
        if pixel_weights is not None:
            patches, mask = examples[-1]
            patch_weights = _pool_patches(pixel_weights, patches)
            coverage[-len(patch_weights) :] = (
                _pool_patches(pixel_weights * mask, patches) / patch_weights
            )
            weights[-len(patch_weights) :] = patch_weights
        # A boundary patch belongs to both classes, weighted by its coverage.
        labels = np.repeat([True, False], len(coverage))
        weights = np.concatenate([weights * coverage, weights * (1 - coverage)])
        rows = np.flatnonzero(weights > 0.02)
        if len(set(labels[rows])) < 2:
            return cls(np.zeros(features.shape[1], np.float32), -4.0)
        model = LogisticRegression(alpha=100, max_iter=300, tol=1e-3)
        model.fit(features[rows % len(coverage)].astype(np.float32), labels[rows], weights[rows])
        return cls(model.coef_[0].astype(np.float32), float(model.intercept_[0]))

    def predict_probability(self, rgb: np.ndarray, patches: np.ndarray) -> np.ndarray:
        """Return the (h, w) probability that each pixel of `rgb` is specimen."""
        logits = resample_planes(
            patches.astype(np.float32) @ self.weights + self.bias, *rgb.shape[:2]
        )
        probability = special.expit(logits).ravel()
        bins = np.ravel_multi_index(
            (rgb.reshape(-1, 3).astype(int) * COLOUR_BIN_COUNT >> 8).T, (COLOUR_BIN_COUNT,) * 3
        )
        positive, negative = (
            np.bincount(bins, weights**2, COLOUR_BIN_COUNT**3) + 1
            for weights in (probability, 1 - probability)
        )
        log_odds = np.log(positive / negative).clip(-3, 3)[bins].reshape(logits.shape)
        return special.expit(logits + ndimage.gaussian_filter(log_odds, 1)).astype(np.float32)

    def segment_image(self, rgb: np.ndarray, patches: np.ndarray) -> Segmentation:
        """Return the binary mask of the main specimen in `rgb`, with its confidence."""
        mask, confidence = extract_specimen_mask(self.predict_probability(rgb, patches))
        return Segmentation(np.uint8(255) * (mask > 0), confidence)


def _pool_patches(plane: np.ndarray, patches: np.ndarray) -> np.ndarray:
    """Return the mean of an (h, w) `plane` over each patch, flattened."""
    image = Image.fromarray(plane.astype(np.float32))
    return np.array(image.resize(patches.shape[1::-1], Image.Resampling.BOX)).ravel()


def correct_mask(
    rgb: np.ndarray,
    patches: np.ndarray,
    mask: np.ndarray,
    strokes: Sequence[Stroke],
    other_examples: Sequence[PatchExample] = (),
) -> np.ndarray:
    """Return the (h, w) bool `mask`, corrected by `strokes`.

    Pixels under a stroke take its label, and the correction extends to connected pixels with
    similar features. `other_examples` are extra training data from other photographs.
    """
    foreground, background = _rasterise_strokes(strokes, mask.shape)
    result = (mask | foreground) & ~background
    weights = _compute_pixel_weights(mask, foreground, background)
    # Each round trains on the previous round's result, so corrected pixels lose their old labels.
    for _ in range(REFINEMENT_ROUNDS):
        classifier = PatchClassifier.fit_examples([*other_examples, (patches, result)], weights)
        predicted = refine_mask_edges(classifier.predict_probability(rgb, patches) > 0.5, rgb) > 127
        added = select_seeded_components((predicted | foreground) & ~mask & ~background, foreground)
        erased = select_seeded_components(
            (~predicted | background) & mask & ~foreground, background
        )
        result = (mask | added) & ~erased
    # Remove the small fragments that remain around erased regions.
    components, _ = ndimage.label(result)
    areas = np.bincount(components.ravel(), result.ravel())
    return select_seeded_components(result, foreground | (areas > 0.05 * areas.max())[components])


def _compute_pixel_weights(
    mask: np.ndarray, foreground: np.ndarray, background: np.ndarray
) -> np.ndarray:
    """Return (h, w) sample weights, reduced near strokes that contradict `mask`."""
    conflicts = (foreground & ~mask) | (background & mask)
    distance = ndimage.distance_transform_edt(~conflicts) if conflicts.any() else np.inf
    weights = np.clip(distance / (0.3 * max(mask.shape)), 0.1, 1) ** 2
    return np.where(foreground | background, STROKE_WEIGHT, weights)


def _rasterise_strokes(
    strokes: Sequence[Stroke], shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the specimen and background masks of `strokes`. Later strokes cover earlier ones."""
    draw = ImageDraw.Draw(canvas := Image.new("L", (shape[1], shape[0])))
    for is_specimen, unit_points, width in strokes:
        points = [(x * shape[1], y * shape[0]) for x, y in unit_points]
        radius, fill = max(1, width * max(shape) / 2), 1 if is_specimen else 2
        draw.line(points, fill, round(2 * radius))
        for point in points:
            draw.circle(point, radius, fill)
    return np.array(canvas) == 1, np.array(canvas) == 2
