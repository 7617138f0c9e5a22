"""Apply edits of codes to one atlas region or to a specimen's original photograph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from catalog.images.codec import resample_planes
from catalog.images.pixels import LOG_OFFSET, float_to_uint8, uint8_to_float
from catalog.labels.text import normalise_text
from catalog.registration.planes import (
    Box,
    blur_and_resize,
    is_inside_extent,
    make_box_transform,
    make_pixel_grid,
    sample_bilinear,
    transform_points,
)
from catalog.runtime.errors import UserError, make_unknown_name_error
from studies.stimuli.model_protocol import ModelProtocol
from studies.stimuli.series import StimulusSeries
from studies.traits.measurement import MeasurementConfig, SpecimenMeasurement


@dataclass(frozen=True)
class OriginalPhoto:
    """A photograph and the measurement of the specimen in it."""

    name: str
    rgba: np.ndarray
    """(h, w, 4) uint8: the whole photograph."""
    measurement: SpecimenMeasurement
    """Its specimen's `window_origin` is in the pixel coordinates of `rgba`."""
    preprocess_photo: Callable[[np.ndarray], np.ndarray]
    """Maps an image like `rgba` to its segmented RGBA specimen, registered to any atlas."""

    def get_region_mask(self, region: str | None) -> np.ndarray:
        """Return the mask of `region` over the specimen's window, or of the body if it is None."""
        if region is None:
            return self.measurement.specimen.body_mask
        get_atlas_region(self.measurement.config, region)
        return self.measurement.region_masks[region]

    def compose_image(self, rgb: np.ndarray, on_photograph: bool) -> np.ndarray:
        """Return the photograph with `rgb` in its window, preprocessed unless `on_photograph`."""
        rgba = self.rgba.copy()
        rgba[self.measurement.specimen.photo_window][..., :3] = rgb
        return rgba if on_photograph else self.preprocess_photo(rgba)

    def compute_px_per_mm(self, on_photograph: bool) -> float | None:
        """Return the scale of `compose_image`'s result. On the atlas it preserves body area."""
        specimen = self.measurement.specimen
        if on_photograph or not specimen.px_per_mm:
            return specimen.px_per_mm
        atlas_area = (self.preprocess_photo(self.rgba)[..., 3] > 127).sum()
        return specimen.px_per_mm * float(atlas_area / specimen.body_area) ** 0.5


def get_atlas_region(config: MeasurementConfig, name: str) -> np.ndarray:
    """Return the (h, w) atlas mask of the region `name`. Raise UserError if it is unknown."""
    if not config.regions:
        raise UserError(
            "This model has no regions. Define them with `eyespot measure --regions` first."
        )
    if (name := normalise_text(name)) not in config.regions:
        raise make_unknown_name_error("region", name, config.regions)
    return config.regions[name]


def apply_local_edits(
    model: ModelProtocol,
    series: Sequence[StimulusSeries],
    base_codes: np.ndarray,
    box: Box,
    region_mask: np.ndarray | None,
    original: OriginalPhoto | None,
) -> list[StimulusSeries]:
    """Return `series` set to render only their change from the image of `base_codes`.

    The change is limited to the atlas mask `region_mask` and applied to the photograph `original`,
    if either is passed. `box` is the part of the atlas image that the model generates.
    """
    (base_image,) = model.decode(base_codes, alpha=True)
    weights = np.ones(base_image.shape[:2], np.float32)
    if region_mask is not None:
        points = transform_points(make_box_transform(box), make_pixel_grid(weights.shape, (1, 1)))
        coverage = sample_bilinear(region_mask[None].astype(np.float32), points, (1, 1))[0]
        weights = blur_and_resize(coverage, 0.7)

    def render_codes(codes: np.ndarray) -> np.ndarray:
        (image,) = model.decode(codes, alpha=True)
        if original is None:
            return float_to_uint8(base_image + weights[..., None] * (image - base_image))
        log_ratio = np.log((image[..., :3] + LOG_OFFSET) / (base_image[..., :3] + LOG_OFFSET))
        opacity = weights * np.minimum(image, base_image)[..., 3]
        return _apply_to_photograph(original, log_ratio * opacity[..., None], box)

    def edit_series(entry: StimulusSeries) -> StimulusSeries:
        codes = entry.codes
        assert codes is not None
        return replace(
            entry,
            render_step=lambda step: render_codes(codes[step]),
            on_photograph=original is not None,
        )

    return [*map(edit_series, series)]


def _apply_to_photograph(original: OriginalPhoto, log_ratio: np.ndarray, box: Box) -> np.ndarray:
    """Multiply the specimen's pixels by exp(`log_ratio`), which preserves their texture."""
    specimen = original.measurement.specimen
    atlas_to_box = np.linalg.inv(make_box_transform(box))
    points = transform_points(atlas_to_box, specimen.get_coarse_atlas_coordinates())
    planes = sample_bilinear(np.moveaxis(log_ratio, -1, 0), points, (1, 1))
    planes = np.moveaxis(planes * is_inside_extent(points, (1, 1)), 0, -1)
    log_gains = resample_planes(planes.astype(np.float32), *specimen.body_mask.shape)
    gains = np.exp(log_gains * uint8_to_float(specimen.alpha)[..., None])
    rgb = (uint8_to_float(specimen.rgb) + LOG_OFFSET) * gains - LOG_OFFSET
    return original.compose_image(float_to_uint8(rgb), True)
