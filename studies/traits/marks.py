"""Detect a specimen's marks with a trained network, and measure each mark."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import skimage
from pydantic import BaseModel
from scipy import ndimage

from catalog.images.codec import resample_planes
from catalog.images.pixels import LOG_OFFSET, uint8_to_float
from catalog.registration.planes import sample_bilinear
from catalog.segmentation.mask_geometry import Window
from studies.traits.sites import NO_SITE, match_sites
from studies.traits.specimen import Specimen

INPUT_SIZE_MULTIPLE = 8
"""The network's input height and width are multiples of this."""


class MarkKind(BaseModel, frozen=True):
    """A kind of mark, such as an eyespot, and the sites at which it recurs."""

    name: str
    least_share: float
    """The minimum area, as a fraction of the body. Smaller detections are discarded."""
    sites: list[tuple[float, float]] = []
    """Positions on the left side of the atlas, in units of the atlas image's height."""
    reach: float = 0
    """The maximum distance of a mark from its site."""


class MarkMetadata(BaseModel, frozen=True):
    """The parameters of a mark detector, other than its network and prior maps."""

    kinds: list[MarkKind]
    size: float
    """The network's input is scaled so that the body's area is size × size pixels."""
    lessons: str = ""
    """A fingerprint of the training annotations."""


@dataclass(frozen=True)
class Mark:
    """One detected or annotated mark."""

    kind: str
    window: Window
    mask: np.ndarray
    """A bool mask over `window`, which indexes the specimen's pixels."""
    centroid: np.ndarray
    """x and y, in the specimen's pixels."""
    length: float
    width: float
    major_axis: complex
    atlas_position: np.ndarray | None = None
    """x and y, as fractions of the atlas image's width and height."""
    side: str = ""
    site: int = NO_SITE

    @property
    def pixel_area(self) -> int:
        return int(self.mask.sum())


@dataclass(frozen=True)
class MarkDetector:
    """A callable that returns the marks of a specimen."""

    metadata: MarkMetadata
    prior_maps: np.ndarray
    """(2 × kinds, h, w) over the atlas image: each kind's annotations, at two blur sigmas."""
    network: Callable[[np.ndarray], np.ndarray]
    """Maps (1, c, h, w) `build_network_input` to (1, 2 × kinds, h, w) mask and core logits."""

    def __call__(self, specimen: Specimen) -> list[Mark]:
        shape = compute_input_shape(specimen, self.metadata.size)
        logits = self.network(build_network_input(specimen, shape, self.prior_maps)[None])[0]
        detections: list[Mark] = []
        for kind, pair in zip(self.metadata.kinds, logits.reshape(-1, 2, *shape), strict=True):
            mask, core = (resample_planes(plane, *specimen.body_mask.shape) for plane in pair)
            instance_map = _split_instances((mask > 0) & specimen.body_mask, core)
            min_area = kind.least_share * specimen.body_area
            marks = extract_marks(specimen, kind.name, instance_map)
            large_marks = [mark for mark in marks if mark.pixel_area >= min_area]
            detections += _assign_sites(specimen, kind, large_marks)
        return detections


def compute_input_shape(specimen: Specimen, body_size: float) -> tuple[int, ...]:
    """Return the network's input height and width, for a body area of `body_size`² pixels."""
    scale = body_size / specimen.body_area**0.5
    # Limit the scale, which would be unbounded for a very thin mask.
    scale = min(scale, 8 * body_size / max(specimen.body_mask.shape))
    return tuple(
        max(2, round(side * scale / INPUT_SIZE_MULTIPLE)) * INPUT_SIZE_MULTIPLE
        for side in specimen.body_mask.shape
    )


def build_network_input(
    specimen: Specimen, shape: tuple[int, ...], prior_maps: np.ndarray
) -> np.ndarray:
    """Return the (5 + len(prior_maps), *shape) float32 input of the mark network.

    Its channels are log RGB relative to the body's median, the body mask, the atlas's brightness
    and `prior_maps`. The last two are zero without an atlas.
    """
    body = uint8_to_float(resample_planes(specimen.alpha, *shape))
    colours = np.moveaxis(_normalise_colours(resample_planes(specimen.rgb, *shape), body), -1, 0)
    priors = np.zeros((1 + len(prior_maps), *shape), np.float32)
    if specimen.atlas:
        image = specimen.atlas.geometry.image
        coordinates = specimen.get_atlas_coordinates(shape)
        atlas_grey = _normalise_colours(image[..., :3], uint8_to_float(image[..., 3])).mean(-1)
        stacks = atlas_grey[None], prior_maps
        priors = np.concatenate([sample_bilinear(stack, coordinates, (1, 1)) for stack in stacks])
    return np.concatenate([colours * body, body[None], priors * body], dtype=np.float32)


def _normalise_colours(rgb: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Return log RGB relative to its median over the body."""
    log_rgb = np.log(uint8_to_float(rgb) + 2 * LOG_OFFSET)
    return 2 * (log_rgb - np.median(log_rgb[alpha >= alpha.max() / 2], 0))


def _split_instances(mask: np.ndarray, core_logits: np.ndarray) -> np.ndarray:
    """Return an (h, w) instance map, with touching marks split by a watershed from their cores."""
    cores, core_count = ndimage.label(mask & (core_logits > 0))
    sizes, (components, _) = np.bincount(cores.ravel()), ndimage.label(mask)
    core_components = np.zeros(core_count + 1, int)
    core_components[cores] = components
    largest = np.zeros(components.max() + 1)
    np.maximum.at(largest, core_components[1:], sizes[1:])
    # Discard cores under 5% of the largest core in the same connected component.
    cores[(sizes < 0.05 * largest[core_components])[cores]] = 0
    return skimage.segmentation.watershed(-core_logits, cores, mask=mask)


def extract_marks(specimen: Specimen, kind: str, instance_map: np.ndarray) -> Iterator[Mark]:
    """Yield a mark for each instance in the (h, w) `instance_map`, with its holes filled."""
    for label, window in enumerate(ndimage.find_objects(instance_map), 1):
        if window:
            mask = ndimage.binary_fill_holes(instance_map[window] == label)
            origin = window[1].start + 0.5, window[0].start + 0.5
            centroid = np.argwhere(mask).mean(0)[::-1] + origin
            yield Mark(kind, window, mask, centroid, *_fit_ellipse(mask))


def _fit_ellipse(mask: np.ndarray) -> tuple[float, float, complex]:
    """Return the length, width and major axis of the ellipse with `mask`'s area and proportions."""
    points = np.argwhere(mask)[:, ::-1]
    variances, axes = np.linalg.eigh(np.cov(points.T, bias=True) + np.eye(2) / 12)
    diameter, ratio = 2 * (len(points) / np.pi) ** 0.5, (variances[1] / variances[0]) ** 0.25
    return float(diameter * ratio), float(diameter / ratio), complex(*axes[:, 1])


def locate_marks_on_atlas(specimen: Specimen, marks: list[Mark]) -> list[Mark]:
    """Return `marks` with `atlas_position` and `side` set, if the specimen has an atlas."""
    if not (specimen.atlas and marks):
        return marks
    geometry = specimen.atlas.geometry
    positions = specimen.atlas.to_atlas(np.array([mark.centroid for mark in marks]))
    sides = ["left", "right"] if geometry.midline is not None else [""]
    return [
        replace(mark, atlas_position=position, side=sides[int(geometry.is_right_side(position))])
        for mark, position in zip(marks, positions, strict=True)
    ]


def group_marks_by_side(
    specimen: Specimen, marks: list[Mark]
) -> Iterator[tuple[list[Mark], np.ndarray]]:
    """Yield each side's marks and their (m, 2) positions in the coordinates of `MarkKind.sites`.

    `marks` must come from `locate_marks_on_atlas`.
    """
    assert specimen.atlas
    geometry = specimen.atlas.geometry
    for side in sorted({mark.side for mark in marks}):
        side_marks = [mark for mark in marks if mark.side == side]
        positions = np.array([mark.atlas_position for mark in side_marks])
        yield side_marks, geometry.mirror_to_left(positions.T).T * (geometry.aspect_ratio, 1)


def _assign_sites(specimen: Specimen, kind: MarkKind, marks: list[Mark]) -> list[Mark]:
    """Locate `marks` on the atlas, and number and sort them by the sites of `kind`, if any."""
    marks = locate_marks_on_atlas(specimen, marks)
    if not (specimen.atlas and kind.sites):
        return marks
    numbered_marks = [
        replace(mark, site=int(site))
        for side_marks, positions in group_marks_by_side(specimen, marks)
        for mark, site in zip(
            side_marks, match_sites(positions, np.array(kind.sites), kind.reach), strict=True
        )
    ]
    return sorted(numbered_marks, key=lambda mark: (mark.side, mark.site == NO_SITE, mark.site))
