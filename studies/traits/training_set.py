"""Build the mark network's training set from a user's annotations."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from catalog.images.codec import resample_planes
from catalog.registration.planes import blur_and_resize, make_pixel_grid
from studies.traits.marks import (
    Mark,
    MarkKind,
    MarkMetadata,
    build_network_input,
    compute_input_shape,
    extract_marks,
    group_marks_by_side,
    locate_marks_on_atlas,
)
from studies.traits.sites import find_sites
from studies.traits.specimen import Specimen

TARGET_MARK_PIXELS, BODY_SIZE_RANGE = 20, (128, 448)
"""Inputs are scaled so that a median mark is this wide, within the range of body sizes."""
CORE_DEPTH_FRACTION = 0.4
"""A mark's core is the pixels beyond this fraction of the maximum distance from its edge."""
MIN_AREA_FRACTION = 0.15
"""The minimum area of a detection, as a fraction of the smallest annotated mark of its kind."""
PRIOR_MAP_SIDE, PRIOR_BLUR_SIGMAS = 128, (1.0, 4.0)


class AnnotatedSpecimen(NamedTuple):
    """A specimen and the marks that a user annotated on it."""

    specimen: Specimen
    marks: Mapping[str, list[Mark]]
    """Marks by kind. A missing kind was not annotated, and an empty list means it is absent."""


class MarkTrainingSet(NamedTuple):
    """The examples for training a mark network, and the other parameters of its detector."""

    metadata: MarkMetadata
    prior_maps: np.ndarray
    """The value of `MarkDetector.prior_maps`."""
    examples: list[tuple[np.ndarray, np.ndarray, np.ndarray]]
    """Each photograph's input, its (2 × kinds, h, w) targets, and their weights."""


def annotate_specimen(
    specimen: Specimen, instance_maps: Mapping[str, np.ndarray]
) -> AnnotatedSpecimen:
    """Extract the marks from each kind's (h, w) instance map, and locate them on the atlas."""
    marks = {
        name: [*extract_marks(specimen, name, labels)] for name, labels in instance_maps.items()
    }
    marks = {name: locate_marks_on_atlas(specimen, marks[name]) for name in marks}
    return AnnotatedSpecimen(specimen, marks)


def build_mark_training_set(samples: Sequence[AnnotatedSpecimen]) -> MarkTrainingSet:
    """Return one training example per specimen, with the fitted kinds of mark and prior maps."""
    names = sorted({name for sample in samples for name, marks in sample.marks.items() if marks})
    fractions = {
        name: [
            mark.pixel_area / sample.specimen.body_area
            for sample in samples
            for mark in sample.marks.get(name, [])
        ]
        for name in names
    }
    mark_fraction = min(map(np.median, fractions.values()))
    body_size = float(np.clip(TARGET_MARK_PIXELS / mark_fraction**0.5, *BODY_SIZE_RANGE))
    kinds = [
        _fit_mark_kind(name, samples, MIN_AREA_FRACTION * min(fractions[name])) for name in names
    ]
    maps = np.array([[_project_to_atlas(sample, name) for name in names] for sample in samples])
    has_kind = np.array([[name in sample.marks for name in names] for sample in samples])
    examples = []
    for index, sample in enumerate(samples):
        # Leave a photograph's annotations out of its own prior, or they would leak the targets.
        sources = has_kind & ((np.arange(len(samples)) != index)[:, None] | (has_kind.sum(0) == 1))
        shape = compute_input_shape(sample.specimen, body_size)
        targets, weights = zip(
            *(_build_targets(sample, name, shape) for name in names), strict=True
        )
        inputs = build_network_input(sample.specimen, shape, _compute_prior_maps(maps, sources))
        examples.append((inputs, np.concatenate(targets), np.repeat(weights, 2, 0)))
    metadata = MarkMetadata(kinds=kinds, size=body_size)
    return MarkTrainingSet(metadata, _compute_prior_maps(maps, has_kind), examples)


def _fit_mark_kind(
    name: str, samples: Sequence[AnnotatedSpecimen], min_fraction: float
) -> MarkKind:
    """Return the kind `name`, with sites clustered from its annotations if there is an atlas."""
    sides, widths = [], []
    for specimen, marks in samples:
        if specimen.atlas:
            image = specimen.atlas.geometry.image
            body_area = (image[..., 3] > 127).sum() / len(image) ** 2
            kind_marks = marks.get(name, [])
            sides += [positions for _, positions in group_marks_by_side(specimen, kind_marks)]
            widths += [(body_area * m.pixel_area / specimen.body_area) ** 0.5 for m in kind_marks]
    if not sides:
        return MarkKind(name=name, least_share=min_fraction)
    max_distance = 1.2 * float(np.median(widths))
    sites = find_sites(sides, max_distance).tolist()
    return MarkKind(name=name, least_share=min_fraction, sites=sites, reach=max_distance)


def _rasterise_marks(specimen: Specimen, marks: list[Mark]) -> np.ndarray:
    """Return (h, w, 2) float32: the union of the marks' masks, and the union of their cores."""
    planes = np.zeros((*specimen.body_mask.shape, 2), np.float32)
    for mark in marks:
        depth = ndimage.distance_transform_edt(np.pad(mark.mask, 1))[1:-1, 1:-1]
        planes[mark.window] += np.dstack([mark.mask, depth > CORE_DEPTH_FRACTION * depth.max()])
    return planes.clip(0, 1)


def _build_targets(
    sample: AnnotatedSpecimen, name: str, shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (2, *shape) targets of the kind `name`, and their loss weights of `shape`."""
    specimen, marks = sample.specimen, sample.marks.get(name, [])
    planes = resample_planes(_rasterise_marks(specimen, marks), *shape)
    targets = np.moveaxis(planes, -1, 0).clip(0, 1)
    weights = np.full(shape, name in sample.marks, np.float32)
    # If only one side of a symmetric body is annotated, the other side is unlabelled.
    if specimen.atlas and len(sides := {mark.side for mark in marks}) == 1:
        is_right = specimen.atlas.geometry.is_right_side(specimen.get_atlas_coordinates(shape))
        weights *= is_right == ("right" in sides)
    return targets, weights


def _project_to_atlas(sample: AnnotatedSpecimen, name: str) -> np.ndarray:
    """Return the (h, w) float32 atlas mask of the kind `name`, merged over both sides."""
    if not (atlas := sample.specimen.atlas):
        return np.zeros((2, 2), np.float32)
    geometry = atlas.geometry
    ratios = 1 / geometry.aspect_ratio, geometry.aspect_ratio
    shape = [max(2, round(PRIOR_MAP_SIDE * min(1, ratio))) for ratio in ratios]
    grid = make_pixel_grid(shape, (1, 1)).reshape(2, -1)
    mask = _rasterise_marks(sample.specimen, sample.marks.get(name, []))[..., 0]
    grids = [grid] if geometry.midline is None else [grid, geometry.mirror_points(grid)]
    projections = [
        ndimage.map_coordinates(mask, atlas.from_atlas(points.T).T[::-1] - 0.5, order=1)
        for points in grids
    ]
    return np.max(projections, 0).reshape(shape)


def _compute_prior_maps(maps: np.ndarray, include: np.ndarray) -> np.ndarray:
    """Return (2 × kinds, h, w) priors from the (n, kinds, h, w) `maps` in (n, kinds) `include`."""
    means = (maps * include[..., None, None]).sum(0) / np.maximum(include.sum(0), 1)[:, None, None]
    blurred = np.stack([blur_and_resize(means, sigma) for sigma in PRIOR_BLUR_SIGMAS], 1)
    blurred = blurred.reshape(-1, *maps.shape[2:])
    return np.sqrt(blurred / np.maximum(blurred.max((1, 2), keepdims=True), 1e-6))
