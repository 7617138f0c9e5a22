"""Apply colour correction to a photograph, measure its scale and split it into objects."""

import hashlib
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import BaseModel

from catalog.calibration.correction import apply_correction
from catalog.calibration.objects import ObjectRegion, find_objects
from catalog.calibration.scales import ScaleRule
from catalog.calibration.standards import ColourCorrection, ColourStandard
from catalog.images.codec import Photo, resample_planes, shrink_image
from catalog.labels.items import format_item_name
from catalog.runtime.fingerprints import compute_fingerprint
from catalog.segmentation.mask_geometry import refine_mask_edges
from catalog.segmentation.segmenters import has_transparency

UNCORRECTED_WARNING = "its colour standard is missing or clipped, so it is not corrected"


@dataclass(frozen=True)
class CalibratedPhoto(Photo):
    """A photograph, or one object cropped from it, that is corrected and masked when decoded."""

    original: Photo = field(kw_only=True)
    """The uncalibrated photograph, whose cached digest is reused."""
    parent: "CalibratedPhoto | None" = None
    """For an object, the photograph that it was cropped from."""
    object_region: ObjectRegion | None = None
    crop: np.ndarray | None = None
    """For an object, the uncorrected RGBA pixels of its window."""
    object_number: int | None = None
    """For an object, its number in reading order, from 1."""
    correction: ColourCorrection | None = None
    quality_warning: str = ""
    shared_cache: dict[str, Any] = field(default_factory=dict)
    """Slow measurements of the full photograph, shared by all its objects."""

    @cached_property
    def digest(self) -> str:
        """The photograph's content digest, which for an object also depends on its number."""
        if not self.object_region:
            return self.original.digest
        return hashlib.sha256(self.data + f"#{self.object_number}".encode()).hexdigest()[:32]

    def decode_rgba(self, max_side: int | None = None) -> np.ndarray:
        """Return colour-corrected (h, w, 4) uint8. An object's mask is applied to the alpha."""
        rgba = (
            shrink_image(self.crop, max_side or max(self.crop.shape))
            if self.crop is not None
            else super().decode_rgba(max_side)
        )
        rgb, alpha = rgba[..., :3], rgba[..., 3]
        if self.correction:
            rgb = apply_correction(rgb, np.array(self.correction.matrix))
        if self.object_region and has_transparency(rgba):
            mask = resample_planes(self.object_region.mask.astype(np.float32), *alpha.shape)
            alpha = alpha * (mask > 0.01)
        elif self.object_region:
            alpha = refine_mask_edges(self.object_region.mask, rgb)
        return np.dstack([rgb, alpha]) if self.correction or self.object_region else rgba


class Calibrator(BaseModel, frozen=True):
    """Calibration rules, with `corrections` and `scales` (pixels per mm) cached by photo digest.

    A photograph that is not in the cache is measured on demand.
    """

    standard: ColourStandard | None = None
    corrections: dict[str, ColourCorrection | None] = {}
    scale: ScaleRule | None = None
    scales: dict[str, float | None] = {}
    each_object: bool = False

    @classmethod
    def load(cls, path: Path | None) -> Self:
        """Read a calibrator from JSON. Without a `path`, return one that changes nothing."""
        return cls.model_validate_json(path.read_bytes()) if path else cls()

    @property
    def settings_fingerprint(self) -> str:
        """A fingerprint of the rules that determine a photograph's correction and scale."""
        return compute_fingerprint(self.standard, self.scale)

    def extract_objects(self, photo: Photo) -> list[CalibratedPhoto]:
        """Return one item per object if `each_object`, or else only the calibrated photograph.

        Raise UnreadableImageError if object detection fails.
        """
        parent = self._attach_correction(photo)
        if parent.object_region or not self.each_object:
            return [parent]
        # The correction omits clipped patches, which are not objects either.
        correction, standard = parent.correction, self.standard
        patch_positions = [
            (x, y)
            for places in (correction and correction.places, standard and standard.places)
            for x, y in places or ()
            if 0 <= x < parent.width and 0 <= y < parent.height
        ]
        rgba = Photo.decode_rgba(parent)
        return [
            replace(
                parent,
                name=format_item_name(photo.name, number),
                height=rows.stop - rows.start,
                width=columns.stop - columns.start,
                crop_origin=(columns.start, rows.start),
                parent=parent,
                object_region=region,
                crop=rgba[rows, columns].copy(),
                object_number=number,
            )
            for number, region in enumerate(find_objects(parent, patch_positions), 1)
            for rows, columns in [region.window]
        ]

    def __call__(self, photo: Photo) -> CalibratedPhoto:
        """Return a single item: the largest object, with a warning if there are several."""
        if len(objects := self.extract_objects(photo)) == 1:
            return objects[0]
        largest = max(
            objects, key=lambda item: item.object_region.mask.sum() if item.object_region else 0
        )
        warning = f"it is the largest of the photograph's {len(objects)} objects"
        return replace(largest, quality_warning=warning)

    def _attach_correction(self, photo: Photo) -> CalibratedPhoto:
        """Wrap `photo` with its cached or newly estimated colour correction."""
        if isinstance(photo, CalibratedPhoto):
            return photo
        attributes = {item.name: getattr(photo, item.name) for item in fields(Photo)}
        result = CalibratedPhoto(**attributes, original=photo)
        if self.standard:
            correction = (
                self.corrections[photo.digest]
                if photo.digest in self.corrections
                else self.standard.estimate_correction(photo)
            )
            warning = "" if correction else UNCORRECTED_WARNING
            result = replace(result, correction=correction, quality_warning=warning)
        return result

    def measure_px_per_mm(self, photo: CalibratedPhoto) -> float | None:
        """Return pixels per millimetre, or None if the scale is unknown.

        This is a separate call because ruler detection takes a second and encoding needs no scale.
        """
        parent = photo.parent or photo
        if self.scale is None or parent.digest in self.scales:
            return self.scales.get(parent.digest)
        if "scale" not in parent.shared_cache:
            parent.shared_cache["scale"] = self.scale.measure_px_per_mm(parent)
        return parent.shared_cache["scale"]
