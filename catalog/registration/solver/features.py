"""The features of a view that a warp is fitted to: anatomy, outline, shading and markings."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import BaseModel

from catalog.registration.planes import blur_and_resize

FeatureKind = Literal["anatomy", "outline", "shading", "markings"]


class FeatureSpec(BaseModel, frozen=True):
    """One feature's kind, resolution and weight in the matching cost."""

    kind: FeatureKind
    shape: tuple[int, int]
    """The rows and columns at which the feature is compared. It is blurred to this resolution."""
    weight: float


@dataclass(frozen=True)
class FeatureMaps:
    """The maps, covering one view, from which all its features are computed."""

    outline: np.ndarray
    """(h, w) in 0..1: the specimen's mask."""
    lightness: np.ndarray
    """(h, w): the mean log of the channels, so a change of illumination is an additive offset."""
    anatomy: np.ndarray | None
    """(k, rows, columns): patch features projected onto directions that separate body parts."""

    def compute_planes(self, feature_spec: FeatureSpec) -> np.ndarray:
        """Return the (c, h, w) float32 planes of the feature that `feature_spec` describes."""
        pixel_size = self.outline.shape[1] / feature_spec.shape[1]
        if feature_spec.kind == "anatomy":
            assert self.anatomy is not None
            _, rows, columns = self.anatomy.shape
            return blur_and_resize(self.anatomy, 0.5, (2 * rows, 2 * columns))
        # Use twice the feature's resolution, so that interpolation loses little detail.
        shape = tuple(
            map(min, self.outline.shape, (2 * feature_spec.shape[0], 2 * feature_spec.shape[1]))
        )
        if feature_spec.kind == "outline":
            return blur_and_resize(self.outline[None], 0.8 * pixel_size, shape)

        def blur_within_mask(plane: np.ndarray, sigma: float) -> np.ndarray:
            """Return the local mean over the body only, so that the background leaves no halo."""
            total, coverage = blur_and_resize(np.stack([plane * self.outline, self.outline]), sigma)
            return total / (coverage + 1e-3)

        wide_sigma = pixel_size * (3 if feature_spec.kind == "markings" else 8)
        bandpass = (self.lightness - blur_within_mask(self.lightness, wide_sigma)) * self.outline
        bandpass = blur_and_resize(bandpass[None], 0.6 * pixel_size, shape)
        # Normalise the contrast, so that faded and vivid specimens have equal gradients.
        contrast = np.sqrt((bandpass**2).mean() / (self.outline.mean() + 1e-3)) + 0.01
        return np.tanh(bandpass / np.float32(2 * contrast))
