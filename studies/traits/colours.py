"""Measure colour traits: each class's area fraction and mean colour, adjacency and asymmetry."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np
import scipy
import skimage

from catalog.images.codec import resize_image
from catalog.images.colours import SRGB_TO_LINEAR_TABLE, linear_to_srgb
from catalog.registration.planes import is_inside_extent
from studies.traits.palette import Palette
from studies.traits.specimen import Specimen

TRANSECT_COUNT = 100
"""Transects are sqrt(body area) / TRANSECT_COUNT apart, whatever the resolution."""
NamedTrait = tuple[str, float]


def compute_mean_lab(rgb: np.ndarray) -> np.ndarray:
    """Return the (3,) CIELAB of the linear-light mean of (n, 3) uint8 `rgb`, or NaN if n is 0."""
    if not len(rgb):
        return np.full(3, np.nan)
    sums = [np.bincount(channel, minlength=256) @ SRGB_TO_LINEAR_TABLE for channel in rgb.T]
    return skimage.color.rgb2lab(linear_to_srgb(np.array(sums) / len(rgb)))


@dataclass(frozen=True)
class ColourPattern:
    """A specimen's pixels classified by a palette."""

    specimen: Specimen
    palette: Palette

    @cached_property
    def class_map(self) -> np.ndarray:
        """(h, w) uint8: the palette class of every pixel."""
        return self.palette.classify_pixels(self.specimen.rgb, self.specimen.gains)

    @cached_property
    def _class_grid(self) -> np.ndarray:
        """The palette class at each point of the transect grid, from the local mean colour."""
        specimen = self.specimen
        step = max(1, specimen.body_area**0.5 / TRANSECT_COUNT)
        shape = [max(1, round(side / step)) for side in specimen.body_mask.shape]
        rgba = resize_image(np.dstack([specimen.rgb, specimen.alpha]), *shape)
        return self.palette.classify_pixels(rgba[..., :3], specimen.gains)

    def measure_colour_traits(self, region_mask: np.ndarray) -> Iterator[NamedTrait]:
        """Yield the name and value of each colour trait within the (h, w) `region_mask`."""
        names = self.palette.class_names
        fractions, lab = self.compute_class_statistics(region_mask)
        for name, fraction, colour in zip(names, fractions, lab, strict=True):
            yield f"{name}_share", fraction
            yield from zip((f"{name}_{axis}" for axis in "lab"), colour, strict=True)
        yield from self._measure_boundaries(self._resize_to_grid(region_mask), np.nan_to_num(lab))
        if self.specimen.atlas and self.specimen.atlas.geometry.midline is not None:
            yield "asymmetry", self._measure_asymmetry(self._resize_to_grid(region_mask))

    def compute_class_statistics(self, region_mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return (classes,) area fractions and (classes, 3) mean CIELAB within `region_mask`."""
        classes, rgb = self.class_map[region_mask], self.specimen.rgb[region_mask]
        masks = [classes == index for index in range(len(self.palette.class_names))]
        fractions = np.array([mask.sum() for mask in masks]) / (len(classes) or np.nan)
        return fractions, np.array([compute_mean_lab(rgb[mask]) for mask in masks])

    def _resize_to_grid(self, mask: np.ndarray) -> np.ndarray:
        return resize_image(mask[..., None] * np.uint8(255), *self._class_grid.shape)[..., 0] > 191

    def _measure_boundaries(self, grid_mask: np.ndarray, lab: np.ndarray) -> Iterator[NamedTrait]:
        """Yield adjacency (Endler 2012) and boundary strength (Endler et al. 2018)."""
        names, grid = self.palette.class_names, self._class_grid
        transitions = np.zeros((len(names),) * 2)
        for source, target in ((np.s_[1:], np.s_[:-1]), (np.s_[:, 1:], np.s_[:, :-1])):
            is_inside = grid_mask[source] & grid_mask[target]
            np.add.at(transitions, (grid[source][is_inside], grid[target][is_inside]), 1)
        changes = np.triu(transitions + transitions.T, 1)
        fractions = changes / (changes.sum() or np.nan)
        for (row, first), (column, second) in combinations(enumerate(names), 2):
            yield f"{first}_{second}_adjacency", fractions[row, column]
        yield "boundary_density", changes.sum() / (transitions.sum() or np.nan)
        yield "boundary_contrast", (fractions * scipy.spatial.distance.cdist(lab, lab)).sum()

    def _measure_asymmetry(self, grid_mask: np.ndarray) -> float:
        """Return the fraction of grid points whose class differs from their mirror point's."""
        specimen, grid = self.specimen, self._class_grid
        assert specimen.atlas
        coordinates = specimen.get_atlas_coordinates(grid.shape)[:, grid_mask]
        mirrored = specimen.atlas.geometry.mirror_points(coordinates)
        points = specimen.atlas.from_atlas(mirrored.T).T / np.c_[specimen.body_mask.shape[::-1]].T
        is_inside = is_inside_extent(points, (0.999, 0.999))
        opposite = tuple((points[::-1, is_inside] * np.c_[grid.shape].T).astype(int))
        is_on_body = self._resize_to_grid(specimen.body_mask)[opposite]
        mismatches = (grid[grid_mask][is_inside] != grid[opposite])[is_on_body]
        return float(mismatches.mean()) if len(mismatches) else np.nan
