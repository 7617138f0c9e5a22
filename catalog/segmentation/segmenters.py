"""The segmenter protocol, and the segmenters that use a network or user-drawn masks."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from pydantic import BaseModel
from scipy import ndimage, special

from catalog.images.codec import Photo, resize_image
from catalog.images.pixels import uint8_to_float
from catalog.runtime.errors import UnreadableImageError
from catalog.segmentation.mask_geometry import (
    EIGHT_CONNECTED,
    Window,
    compute_bounding_window,
    fill_holes,
    refine_mask_edges,
    select_largest_component,
)
from catalog.segmentation.padding import locate_photograph

SEGMENTER_CONFIG_FILE, SEGMENTER_GRAPH_FILE = "cutter.json", "segmenter.onnx"
USER_MASKS_DIRECTORY = "drawn"


class SegmenterConfig(BaseModel, frozen=True):
    """The contents of SEGMENTER_CONFIG_FILE in a segmenter's directory."""

    size: int | None = None
    """The side of the network's input, or None for plain-background segmentation."""
    drawn: tuple[str, ...] = ()
    """The digests of the photographs that have a mask in USER_MASKS_DIRECTORY."""


@dataclass(frozen=True)
class Segmentation:
    """A specimen's mask and its confidence."""

    alpha: np.ndarray
    """(h, w) uint8."""
    confidence: float
    """In 0..1. It ranks the results of one segmenter, and is not a probability."""


class Segmenter(Protocol):
    def __call__(self, photo: Photo, rgba: np.ndarray, /) -> Segmentation:
        """Segment `rgba`, which is `photo` decoded at any size. Must be thread-safe.

        Raises UnreadableImageError if no specimen is detected.
        """


def has_transparency(rgba: np.ndarray) -> bool:
    """Return whether the alpha of `rgba` is a mask, not stray pixels, round corners or padding."""
    is_transparent = rgba[..., 3] < 128
    return bool(is_transparent.mean() > 0.02) and not _is_letterbox(is_transparent)


def _is_letterbox(is_transparent: np.ndarray) -> bool:
    """Return whether a non-empty (h, w) mask is two bars of equal width on opposite sides."""
    for lines in (is_transparent, is_transparent.T):
        content = np.flatnonzero(~lines[:, 0])
        if len(content) and not lines[content[0] : content[-1] + 1].any():
            is_centred = abs(content[0] + content[-1] + 1 - len(lines)) <= 2
            if is_centred and np.delete(lines, content, 0).all():
                return True
    return False


@dataclass(frozen=True)
class MaskLookupSegmenter:
    """Uses a user-drawn mask if there is one, else the image's alpha channel, else `fallback`."""

    mask_paths: dict[str, Path]
    """Mask files by the digest of their photograph."""
    fallback: Segmenter

    def __call__(self, photo: Photo, rgba: np.ndarray) -> Segmentation:
        if photo.digest in self.mask_paths:
            mask_file = Photo.from_path(self.mask_paths[photo.digest])
            mask = mask_file.decode_rgba(max(rgba.shape[:2]))[..., :1]
            return Segmentation(resize_image(mask, *rgba.shape[:2])[..., 0].copy(), 1.0)
        if not has_transparency(rgba):
            return self.fallback(photo, rgba)
        if rgba[..., 3].max() < 128:
            raise UnreadableImageError(photo.name, "it is fully transparent; export it again")
        return Segmentation(rgba[..., 3].copy(), 1.0)


@dataclass(frozen=True)
class NeuralSegmenter:
    """Segments with a trained network, and refines the mask's edges with a guided filter."""

    network: Callable[[np.ndarray], np.ndarray]
    """(1, size, size, 3) float32 in 0..1 to logits, (1, size, size)."""
    size: int

    def __call__(self, photo: Photo, rgba: np.ndarray) -> Segmentation:
        content_window = locate_photograph(rgba[..., :3])
        rgb = rgba[content_window][..., :3]
        window: Window = (slice(None), slice(None))
        mask, confidence = self._predict_mask(rgb)
        if not mask.any():
            raise UnreadableImageError(photo.name, "no specimen was found in it; draw its mask")
        # A small specimen covers few patches, so run the network again on a crop around it.
        crop = compute_bounding_window(mask > 0.5, margin=0.15, shape=rgb.shape)
        if rgb[crop].size < 0.6 * rgb.size:
            crop_mask, crop_confidence = self._predict_mask(rgb[crop])
            if crop_mask.any():
                window, mask, confidence = crop, crop_mask, (confidence + crop_confidence) / 2
            else:
                confidence = 0.0
        alpha = np.zeros(rgba.shape[:2], np.uint8)
        alpha[content_window][window] = refine_mask_edges(mask, rgb[window])
        if alpha.max() < 128:
            raise UnreadableImageError(photo.name, "its mask is too small to use; draw its mask")
        return Segmentation(alpha, confidence)

    def _predict_mask(self, rgb: np.ndarray) -> tuple[np.ndarray, float]:
        logits = self.network(uint8_to_float(resize_image(rgb, self.size, self.size))[None])[0]
        return extract_specimen_mask(special.expit(logits))


def extract_specimen_mask(probability: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the main specimen's (h, w) float32 mask, small holes filled, and its confidence."""
    foreground = probability > 0.5
    if not foreground.any():
        return np.zeros_like(probability), 0.0
    specimen = select_largest_component(foreground, foreground)
    # Keep a confident part that is attached by an uncertain one, such as a wasp's abdomen.
    components, count = ndimage.label(
        select_largest_component(probability > 0.25, specimen) & foreground, EIGHT_CONNECTED
    )
    is_confident = ndimage.mean(probability, components, np.arange(1, count + 1)) > 0.9
    specimen |= np.r_[False, is_confident][components]
    holes, _ = ndimage.label(fill_holes(specimen) & ~specimen)
    is_small = np.bincount(holes.ravel()) < 0.03 * specimen.sum()
    specimen |= is_small[holes] & (holes > 0)
    confidence = (specimen & (probability > 0.85)).sum() / (specimen | (probability > 0.15)).sum()
    return specimen.astype(np.float32), float(confidence)
