"""Draw a specimen's measurements over its photograph, for visual checking."""

import numpy as np
from scipy import ndimage

from catalog.images.codec import resample_planes
from catalog.images.contact_sheet import rasterise_text
from studies.traits.measurement import SpecimenMeasurement

OVERLAY_WIDTH = 760
OUTLINE_COLOUR, REGION_COLOUR = (255, 255, 255), (0, 90, 255)
MARK_COLOURS = ((255, 0, 255), (0, 255, 255), (0, 255, 0), (255, 255, 0))
BACKGROUND_GREY = 224


def render_trait_overlay(measurement: SpecimenMeasurement) -> np.ndarray:
    """Return (h, OVERLAY_WIDTH, 3) uint8: the outlined photograph beside its colour classes."""
    specimen = measurement.specimen
    scale = OVERLAY_WIDTH / 2 / max(specimen.body_mask.shape)
    shape = [max(1, round(side * scale)) for side in specimen.body_mask.shape]

    def resize_mask(mask: np.ndarray) -> np.ndarray:
        return resample_planes(mask * np.uint8(255), *shape) > 127

    def draw_outline(mask: np.ndarray, colour: tuple[int, ...]) -> None:
        image[ndimage.binary_dilation(mask) & ~mask] = colour

    image, body_mask = resample_planes(specimen.rgb, *shape).copy(), resize_mask(specimen.body_mask)
    image[~body_mask] //= 2
    draw_outline(body_mask, OUTLINE_COLOUR)
    for region in measurement.region_masks.values():
        draw_outline(resize_mask(region), REGION_COLOUR)
    colours = {
        kind.name: MARK_COLOURS[index % len(MARK_COLOURS)]
        for index, kind in enumerate(measurement.config.mark_kinds)
    }
    for mark in measurement.detected_marks:
        mark_mask = np.zeros_like(specimen.body_mask)
        mark_mask[mark.window] = mark.mask
        draw_outline(resize_mask(mark_mask), colours[mark.kind])
    class_image = np.full_like(image, BACKGROUND_GREY)
    if palette := measurement.config.palette:
        class_rgb = palette.class_colours[measurement.colour_pattern.class_map]
        class_image[body_mask] = resample_planes(class_rgb, *shape)[body_mask]
    for mark in (mark for mark in measurement.detected_marks if mark.site):
        x, y = (mark.centroid * scale + (mark.length * scale / 2 + 3, -6)).clip(0).astype(int)
        text_mask = rasterise_text(str(mark.site)) > 100
        patch = image[y : y + len(text_mask), x : x + text_mask.shape[1]]
        patch[text_mask[: len(patch), : patch.shape[1]]] = OUTLINE_COLOUR
    panels = np.hstack([image, class_image])
    padding = (0, 0), (0, OVERLAY_WIDTH - panels.shape[1]), (0, 0)
    return np.pad(panels, padding, constant_values=255)
