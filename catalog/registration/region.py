"""Restrict a model to a body region that is painted on the atlas image."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from catalog.images.codec import Photo
from catalog.registration.planes import (
    Box,
    make_box_transform,
    make_pixel_grid,
    sample_bilinear,
    transform_points,
)
from catalog.segmentation.mask_geometry import compute_bounding_window


@dataclass(frozen=True)
class AtlasRegion:
    """A body region, as a mask in atlas coordinates."""

    mask: np.ndarray
    """(h, w) bool, covering the full atlas image."""

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a mask image, in which pixels with red above 127 are inside the region."""
        return cls(Photo.from_path(path).decode_rgba()[..., 0] > 127)

    @cached_property
    def box(self) -> Box:
        """The region's bounding box, in fractions of the atlas image."""
        (rows, columns), (height, width) = compute_bounding_window(self.mask), self.mask.shape
        return columns.start / width, rows.start / height, columns.stop / width, rows.stop / height

    def mask_image(self, rgba: np.ndarray) -> np.ndarray:
        """Return `rgba`, an (h, w, 4) uint8 image of `box`, transparent outside the region."""
        grid = make_pixel_grid(rgba.shape[:2], (1, 1))
        points = transform_points(make_box_transform(self.box), grid)
        coverage = sample_bilinear(self.mask[None].astype(np.float32), points, (1, 1))[0]
        return np.dstack([rgba[..., :3], np.rint(rgba[..., 3] * coverage).astype(np.uint8)])
