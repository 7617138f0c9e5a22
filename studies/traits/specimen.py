"""A specimen in its photograph's pixels, and the mapping of those pixels to the atlas."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy

from catalog.images.codec import resample_planes
from catalog.registration.atlas import Atlas
from catalog.registration.planes import make_pixel_grid, sample_bilinear
from catalog.segmentation.mask_geometry import Window, compute_bounding_window

WINDOW_MARGIN, LATTICE_SIZE, MAX_COORDINATE_GRID_SIDE = 0.04, 96, 1024
MIN_SYMMETRY_IOU = 0.9
"""The intersection over union with its mirror image above which a body is symmetric."""
PointTransform = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class AtlasGeometry:
    """An atlas's image and midline. Coordinates are fractions of the image's width and height."""

    image: np.ndarray
    """(h, w, 4) uint8."""
    midline: float | None
    """The x coordinate of the axis of symmetry, or None if the body is not symmetric."""

    @classmethod
    def from_atlas(cls, atlas: Atlas) -> "AtlasGeometry":
        left, _, right, _ = atlas.metadata.box
        mask = atlas.matcher.mean_mask
        mirror_iou = np.minimum(mask, mask[:, ::-1]).sum() / np.maximum(mask, mask[:, ::-1]).sum()
        is_symmetric = not atlas.matcher.allow_mirroring and mirror_iou > MIN_SYMMETRY_IOU
        midline = (atlas.matcher.extent[0] / 2 - left) / (right - left)
        return cls(atlas.mean_image, midline if is_symmetric else None)

    @property
    def aspect_ratio(self) -> float:
        return self.image.shape[1] / self.image.shape[0]

    def mirror_points(self, points: np.ndarray) -> np.ndarray:
        """Reflect (2, ...) `points` about the midline."""
        assert self.midline is not None
        return np.stack([2 * self.midline - points[0], points[1]])

    def is_right_side(self, points: np.ndarray) -> np.ndarray:
        """Return a (...) mask of the (2, ...) `points` right of the midline, if there is one."""
        return points[0] > (np.inf if self.midline is None else self.midline)

    def mirror_to_left(self, points: np.ndarray) -> np.ndarray:
        """Return (2, ...) `points` with those right of the midline reflected to the left."""
        if self.midline is None:
            return points
        return np.where(self.is_right_side(points), self.mirror_points(points), points)


@dataclass(frozen=True)
class AtlasMapping:
    """The transforms between one specimen's pixels and atlas coordinates."""

    geometry: AtlasGeometry
    to_atlas: PointTransform
    """Maps (m, 2) x and y in the specimen's pixels to atlas coordinates."""
    from_atlas: PointTransform


@dataclass(frozen=True)
class Specimen:
    """A segmented specimen within a window of its photograph."""

    rgb: np.ndarray
    """(h, w, 3) uint8: a window of the photograph."""
    alpha: np.ndarray
    """(h, w) uint8."""
    window_origin: tuple[int, int] = (0, 0)
    """The window's left and top in the photograph."""
    atlas: AtlasMapping | None = None
    px_per_mm: float | None = None
    gains: tuple[float, ...] = (1, 1, 1)
    """The channel gains that normalise the photograph's illumination, if the model does so."""

    @cached_property
    def body_mask(self) -> np.ndarray:
        return self.alpha > 127

    @cached_property
    def body_area(self) -> int:
        return int(self.body_mask.sum())

    @property
    def photo_window(self) -> Window:
        (left, top), (height, width) = self.window_origin, self.alpha.shape
        return slice(top, top + height), slice(left, left + width)

    def get_atlas_coordinates(self, shape: tuple[int, ...] | None = None) -> np.ndarray:
        """Return the (2, *shape) atlas coordinates of the window, resized to `shape` if passed."""
        coordinates = resample_planes(self._coordinate_lattice, *(shape or self.alpha.shape))
        return np.moveaxis(coordinates, -1, 0)

    def get_coarse_atlas_coordinates(self) -> np.ndarray:
        """Return (2, h, w) atlas coordinates of the window, downscaled to a bounded size."""
        scale = min(1, MAX_COORDINATE_GRID_SIDE / max(self.alpha.shape))
        shape = tuple(max(1, round(side * scale)) for side in self.alpha.shape)
        return self.get_atlas_coordinates(shape)

    def project_atlas_mask(self, mask: np.ndarray) -> np.ndarray:
        """Return the (h, w) bool mask of the specimen's pixels that map into the atlas `mask`."""
        coordinates = self.get_coarse_atlas_coordinates()
        coverage = sample_bilinear(mask[None].astype(np.float32), coordinates, (1, 1))[0]
        return resample_planes(coverage, *self.alpha.shape) > 0.5

    @cached_property
    def _coordinate_lattice(self) -> np.ndarray:
        """(rows, columns, 2) atlas coordinates on a coarse grid over the window."""
        assert self.atlas
        height, width = self.alpha.shape
        shape = [
            max(4, round(LATTICE_SIZE * side / max(height, width))) for side in (height, width)
        ]
        points = make_pixel_grid(shape, (width, height)).reshape(2, -1).T
        return self.atlas.to_atlas(points).reshape(*shape, 2).astype(np.float32)


def compute_specimen_window(alpha: np.ndarray, shape: tuple[int, ...]) -> Window:
    """Return the bounding window of `alpha`, with a margin, within an image of `shape`."""
    return compute_bounding_window(alpha > 127, WINDOW_MARGIN, shape)


def compute_feret_diameter(mask: np.ndarray) -> float:
    """Return the maximum Feret (calliper) diameter of a non-empty `mask`, in pixels."""
    rows = np.flatnonzero(mask.any(1))
    ends = mask[rows].argmax(1), mask.shape[1] - 1 - mask[rows, ::-1].argmax(1)
    centres = np.concatenate([np.column_stack([end, rows]) for end in ends])
    # Use the midpoints of pixel edges, because pixel corners would lengthen every diagonal.
    points = (centres[:, None] + np.vstack([np.eye(2), -np.eye(2)]) / 2).reshape(-1, 2)
    hull = points[scipy.spatial.ConvexHull(points).vertices]
    return float(scipy.spatial.distance.pdist(hull).max())
