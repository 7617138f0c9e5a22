"""Masks stored as images: binary, multi-part, or in an alpha channel."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from catalog.annotations.shapes import ImageAnnotation, check_aspect_ratio, resize_mask_to_photo
from catalog.images.codec import Photo
from catalog.images.frames import FrameSize
from catalog.images.pixels import get_border_pixels
from catalog.runtime.errors import UnreadableImageError, UserError

MAX_PART_COUNT, VOID_LABEL = 32, 255


class _DecodedMask(NamedTuple):
    mask: np.ndarray
    """(h, w) bool."""
    is_inverted: bool
    """Whether the background was not the darkest colour."""
    decoder_warnings: list[str]


@dataclass(frozen=True)
class RasterAnnotation(ImageAnnotation):
    """A mask stored as the image file at `path`."""

    @property
    def states_image_size(self) -> bool:
        return True

    def _rasterise_frame(
        self, photo: Photo, background_labels: frozenset[str]
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Yield one unnamed (h, w) bool mask at the size of `photo`."""
        mask = self._decoded_mask.mask
        check_aspect_ratio(self.path, FrameSize(*mask.shape), photo)
        yield "", resize_mask_to_photo(mask, photo)

    def get_warnings(self) -> list[str]:
        _, is_inverted, decoder_warnings = self._decoded_mask
        warnings = [f"The mask {self.path.name}: {warning}." for warning in decoder_warnings]
        return warnings + [f"{self.path.name} is read as dark on a light background."] * is_inverted

    @cached_property
    def _decoded_mask(self) -> _DecodedMask:
        try:
            # A conversion to 8-bit sRGB would turn a 16-bit 0/1 mask black.
            planes = (image := Photo.from_path(self.path)).decode_samples()
        except UnreadableImageError as error:
            raise UserError(f"Cannot use the mask {self.path}: {error.reason}.") from None
        indices = image.decode_palette_indices()
        if indices is not None and _has_void_label(np.unique(indices)):
            # As in Pascal VOC, the indices are the labels and the palette is only for display.
            planes = indices[..., None]
        alpha = planes[..., -1]
        if planes.shape[2] in (2, 4) and (alpha <= alpha.max() / 2).mean() > 0.005:
            return _DecodedMask(alpha > alpha.max() / 2, False, image.warnings)
        result = _extract_foreground(planes[..., : 3 if planes.shape[2] > 2 else 1])
        if result is None:
            raise UserError(
                f"The mask {self.path} has continuous tones, like a photograph. Paint the specimen "
                "white and the background black, or erase the background and save it as PNG."
            )
        return _DecodedMask(*result, image.warnings)


def _extract_foreground(planes: np.ndarray) -> tuple[np.ndarray, bool] | None:
    """Return the (h, w) bool foreground of (h, w, 1 or 3) `planes`, and whether it is inverted.

    Return None if `planes` has continuous tones, as a photograph does.
    """
    border = get_border_pixels(planes).astype(np.float32)
    darkest = planes[np.unravel_index(planes.sum(-1).argmin(), planes.shape[:2])]
    border_median, value_range = np.median(border, 0), float(planes.max()) - float(planes.min())
    has_uniform_border = (np.abs(border - border_median).max(1) <= 0.2 * value_range).mean() > 0.75
    background = border_median if has_uniform_border else darkest.astype(np.float32)
    is_inverted = bool(np.abs(background - darkest).max() > 0.2 * value_range)
    contrast = np.abs(planes - background).max(-1)
    levels = np.unique(contrast)
    if len(levels) < 3:
        return contrast > 0, is_inverted
    if _has_void_label(levels):
        is_uniform = _find_uniform_pixels(contrast)
        if is_uniform[(contrast > 0) & (contrast < VOID_LABEL)].mean() > 0.3:
            # Numbered parts with a void border. Assign each void pixel to the nearest label.
            nearest = ndimage.distance_transform_edt(contrast == VOID_LABEL, None, False, True)
            return contrast[tuple(nearest)] > 0, False
    # A part is a level that fills an area, unlike antialiased edges and JPEG ringing.
    has_contrast = contrast > (0.1 * levels[-1] if len(levels) > MAX_PART_COUNT else 0)
    is_flat = _find_uniform_pixels(contrast)
    levels, counts = np.unique(contrast[has_contrast & is_flat], return_counts=True)
    part_levels = levels[counts > 0.01 * has_contrast.sum()].tolist() or [contrast.max()]
    mask, is_intermediate = contrast > part_levels[0] / 2, contrast > 0.2 * part_levels[0]
    for level in part_levels:
        is_intermediate &= np.abs(contrast - level) > 0.2 * part_levels[0]
    is_mask = is_intermediate.mean() <= max(0.02, 0.5 * min(mask.mean(), 1 - mask.mean()))
    return (mask, is_inverted) if is_mask and len(part_levels) <= MAX_PART_COUNT else None


def _has_void_label(levels: np.ndarray) -> bool:
    """Return whether the sorted distinct `levels` are part numbers followed by VOID_LABEL."""
    has_few_levels = 2 < len(levels) <= MAX_PART_COUNT
    return bool(has_few_levels and levels[-1] == VOID_LABEL and levels[-2] <= MAX_PART_COUNT)


def _find_uniform_pixels(contrast: np.ndarray) -> np.ndarray:
    return ndimage.morphological_gradient(contrast, 3) == 0
