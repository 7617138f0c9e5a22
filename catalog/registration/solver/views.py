"""Extract a view: an upright crop around the specimen, at the atlas's working resolution."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from catalog.images.pixels import LOG_OFFSET, float_to_uint8, get_border_pixels
from catalog.registration.planes import Extent, is_inside_extent, make_pixel_grid, transform_points
from catalog.registration.resampling import resample_bilinear

PatchFeatureExtractor = Callable[[np.ndarray], np.ndarray]
"""Maps an (h, w, 3) uint8 image to (rows, columns, dims) float32 patch features."""

TRANSPARENT_FILL_GREY = 0.85
"""The grey level of the background behind an image with a trusted mask."""


@dataclass(frozen=True)
class SpecimenView:
    """A crop of a photograph around the specimen, and the transform that produced it."""

    matrix: np.ndarray
    """(3, 3): a similarity from the view, which has the canvas's extent, to the photograph."""
    rgb: np.ndarray
    """(3, h, w) float32 in 0..1."""
    alpha: np.ndarray
    """(h, w) float32 in 0..1."""
    valid_mask: np.ndarray
    """(h, w) bool: the pixels that lie inside the photograph."""

    @property
    def lightness(self) -> np.ndarray:
        """(h, w): the mean log of the colour channels."""
        return np.log(self.rgb + LOG_OFFSET).mean(0)

    def compute_patch_features(self, extract_features: PatchFeatureExtractor) -> np.ndarray:
        """Return the view's (rows, columns, dims) patch features, after normalising exposure."""
        white = np.quantile(self.rgb[:, ::4, ::4], 0.98, axis=(1, 2))
        # Limit each channel's gain, because a coloured background can make one channel dim.
        white = np.maximum(white, max(0.6 * white.max(), 0.2))
        image = float_to_uint8(np.moveaxis(self.rgb, 0, -1) * (0.9 / white))
        return np.asarray(extract_features(np.ascontiguousarray(image)), np.float32)


def extract_view(
    rgba: np.ndarray, matrix: np.ndarray, shape: tuple[int, ...], extent: Extent, mask_trusted: bool
) -> SpecimenView:
    """Resample (h, w, 4) uint8 `rgba` into a view of `shape`, through the (3, 3) `matrix`.

    With `mask_trusted`, the background is replaced by TRANSPARENT_FILL_GREY.
    """
    height, width = rgba.shape[:2]
    points = transform_points(matrix, make_pixel_grid(shape, extent))
    inside = is_inside_extent(points, (width, height))
    step = np.sqrt(abs(np.linalg.det(matrix))) * extent[0] / shape[1]
    planes = np.moveaxis(resample_bilinear(rgba, points, step, mask_trusted), -1, 0)
    planes = np.ascontiguousarray(planes, np.float32) / 255
    if mask_trusted:
        planes[:3] += (1 - planes[3]) * TRANSPARENT_FILL_GREY
    # Pad with the median border colour, because replicating the border would leave streaks.
    border = get_border_pixels(rgba)[:, :3]
    fill_colour = np.full(3, TRANSPARENT_FILL_GREY) if mask_trusted else np.median(border, 0) / 255
    rgb = np.where(inside, planes[:3], fill_colour.astype(np.float32)[:, None, None])
    return SpecimenView(matrix, rgb, planes[3] * inside, inside)


def compute_centroid_and_radius(alpha: np.ndarray, extent: Extent) -> tuple[complex, float]:
    """Return the centroid (x + iy) and RMS radius of an (h, w) mask that covers `extent`."""
    x, y = make_pixel_grid(alpha.shape, extent)
    mass = alpha + 1e-9
    centre = complex(np.average(x + 1j * y, weights=mass))
    radius = np.sqrt(np.average(np.abs(x + 1j * y - centre) ** 2, weights=mass))
    return centre, max(float(radius), extent[0] / alpha.shape[1])
