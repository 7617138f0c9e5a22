"""Extract the specimen from a photograph at full resolution, with a model's segmentation."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from catalog.calibration.calibrator import CalibratedPhoto, Calibrator
from catalog.images.codec import resample_planes
from catalog.preprocessing.preprocessor import (
    MIN_SEGMENTATION_CONFIDENCE,
    SEGMENTATION_SIDE,
    Preprocessor,
)
from catalog.registration.register import Registration
from catalog.runtime.errors import UnreadableImageError
from catalog.segmentation.background import DEFAULT_SEGMENTER
from catalog.segmentation.segmenters import has_transparency
from studies.traits.specimen import AtlasGeometry, AtlasMapping, Specimen, compute_specimen_window


class SpecimenLocation(NamedTuple):
    """The result of segmenting a photograph, or of registering it to the atlas."""

    alpha: np.ndarray
    """(h, w) uint8 mask of the entire photograph, at reduced resolution."""
    registration: Registration | None
    confidence: float
    is_unreliable: bool


@dataclass(frozen=True)
class SpecimenExtractor:
    """Locates and crops specimens for trait measurement."""

    preprocessor: Preprocessor
    calibrator: Calibrator
    _location_cache: dict[str, SpecimenLocation] = field(default_factory=dict)

    @cached_property
    def atlas_geometry(self) -> AtlasGeometry | None:
        registrar = self.preprocessor.registrar
        return AtlasGeometry.from_atlas(registrar.value.atlas) if registrar else None

    def locate_specimen(
        self, photo: CalibratedPhoto, cache_result: bool = False
    ) -> SpecimenLocation:
        """Segment or register `photo`. With `cache_result`, later calls reuse the result."""
        location = self._location_cache.get(photo.digest) or self._compute_location(photo)
        if cache_result:
            self._location_cache[photo.digest] = location
        return location

    def extract_specimen(
        self, photo: CalibratedPhoto, location: SpecimenLocation, measure_scale: bool = True
    ) -> Specimen:
        """Crop `photo` to the specimen. Its alpha channel, if any, overrides `location.alpha`.

        Raise UnreadableImageError if the mask is empty.
        """
        rgba = photo.decode_rgba()
        has_alpha = has_transparency(rgba)
        if (mask := rgba[..., 3] if has_alpha else location.alpha).max() < 128:
            raise UnreadableImageError(photo.name, "no specimen was found in it")
        window = compute_specimen_window(mask, rgba.shape)
        rgb, alpha = np.ascontiguousarray(rgba[window][..., :3]), rgba[window][..., 3]
        if not has_alpha:
            alpha = resample_planes(location.alpha, *rgba.shape[:2])[window]
        corner, gains = np.array([window[1].start, window[0].start]), np.ones(3)
        registrar, atlas_mapping = self.preprocessor.registrar, None
        if (registration := location.registration) and self.atlas_geometry and registrar:
            atlas_mapping = AtlasMapping(
                self.atlas_geometry,
                lambda points: registration.map_to_atlas(points + corner),
                lambda atlas_points: registration.map_from_atlas(atlas_points) - corner,
            )
            if registrar.value.atlas.metadata.remove_light:
                gains = np.exp(-registration.log_gains)
        px_per_mm = self.calibrator.measure_px_per_mm(photo) if measure_scale else None
        origin = tuple((corner + photo.crop_origin).tolist())
        return Specimen(rgb, alpha, origin, atlas_mapping, px_per_mm, tuple(gains))

    def _compute_location(self, photo: CalibratedPhoto) -> SpecimenLocation:
        if self.preprocessor.registrar:
            result = self.preprocessor.registrar.value.register_photo(photo).registration
            return SpecimenLocation(result.alpha, result, result.score, result.failed)
        segmenter = self.preprocessor.segmenter or DEFAULT_SEGMENTER
        segmentation = segmenter(photo, photo.decode_rgba(SEGMENTATION_SIDE))
        is_unreliable = segmentation.confidence < MIN_SEGMENTATION_CONFIDENCE
        return SpecimenLocation(segmentation.alpha, None, segmentation.confidence, is_unreliable)
