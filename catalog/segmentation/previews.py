"""Preview the least confident segmentations, so that the user knows which mask to draw next."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from scipy import ndimage

from catalog.images.codec import Photo, encode_image, shrink_image
from catalog.images.contact_sheet import TILE_SIZE, render_contact_sheet
from catalog.images.pixels import float_to_uint8, uint8_to_float
from catalog.runtime.atomic import write_bytes
from catalog.segmentation.segmenters import Segmentation, Segmenter

_OUTLINE_COLOUR, _BACKGROUND_TINT = (255, 0, 255, 255), (110, 165, 255, 135)
NOT_FOUND_CONFIDENCE = -1.0


def render_mask_overlay(mask: np.ndarray) -> np.ndarray:
    """Return an (h, w, 4) uint8 overlay that outlines `mask` and tints the background blue."""
    overlay = np.where(mask[..., None], np.uint8(0), np.array(_BACKGROUND_TINT, np.uint8))
    overlay[ndimage.binary_dilation(mask) & ~mask] = _OUTLINE_COLOUR
    return overlay


def render_outlined_image(rgb: np.ndarray, alpha: np.ndarray, side: int) -> np.ndarray:
    """Return `rgb` with the overlay of the mask `alpha`, shrunk to at most `side` pixels."""
    overlay = uint8_to_float(
        render_mask_overlay(shrink_image(alpha[..., None], side)[..., 0] > 127)
    )
    image = uint8_to_float(shrink_image(rgb, side))
    return float_to_uint8(image + overlay[..., 3:] * (overlay[..., :3] - image))


class MaskPreview(NamedTuple):
    """A thumbnail of one segmentation, with its confidence."""

    confidence: float
    jpeg: bytes
    """A JPEG thumbnail of the photograph, with the mask outlined."""

    @classmethod
    def from_segmentation(cls, rgba: np.ndarray, segmentation: Segmentation | None) -> Self:
        """Render the preview. `segmentation` is None if no specimen was detected."""
        image = (
            render_outlined_image(rgba[..., :3], segmentation.alpha, TILE_SIZE)
            if segmentation
            else shrink_image(rgba[..., :3], TILE_SIZE)
        )
        return cls(
            segmentation.confidence if segmentation else NOT_FOUND_CONFIDENCE,
            encode_image(image, ".jpg"),
        )


SegmentationCallback = Callable[[np.ndarray, Segmentation | None], None]
"""Receives an image and its segmentation, or None if segmentation failed."""


def attach_segmentation_callback(
    segmenter: Segmenter, on_segmentation: SegmentationCallback
) -> Segmenter:
    """Wrap `segmenter` to call `on_segmentation` for every image, even if it raises an error."""

    def segment_photo(photo: Photo, rgba: np.ndarray, /) -> Segmentation:
        segmentation = None
        try:
            segmentation = segmenter(photo, rgba)
        finally:
            on_segmentation(rgba, segmentation)
        return segmentation

    return segment_photo


@dataclass
class MaskContactSheet:
    """A contact sheet of the lowest-confidence segmentations added to it.

    `most` is its capacity, `count` the number of previews added, and `least` the retained
    (confidence, name, JPEG) entries. These field names are stored in remarks.json.
    """

    most: int = 120
    count: int = 0
    least: list[tuple[float, str, bytes]] = field(default_factory=list)

    def add_preview(self, name: str, preview: MaskPreview) -> None:
        self.merge_sheet(
            MaskContactSheet(count=1, least=[(preview.confidence, name, preview.jpeg)])
        )

    def merge_sheet(self, other: "MaskContactSheet") -> None:
        """Add the previews of `other`, and keep only those with the lowest confidence."""
        self.count += other.count
        self.least = sorted(self.least + other.least)[: self.most]

    def write_image(self, path: Path) -> None:
        """Write the sheet to `path`, in the format of its suffix."""
        captions = [
            f"{name}\n{'no specimen' if confidence < 0 else f'certainty {confidence:.2f}'}"
            for confidence, name, _ in self.least
        ]
        images = [Photo.from_bytes(jpeg, name).decode_rgba() for _, name, jpeg in self.least]
        title = f"{len(captions):,} of {self.count:,} masks, least certain first"
        write_bytes(path, encode_image(render_contact_sheet(images, captions, title), path.suffix))
