"""Decode a photograph, register it to the atlas, and resample it into atlas coordinates."""

from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from catalog.images.codec import Photo
from catalog.images.frames import FrameSize
from catalog.registration.atlas import Atlas
from catalog.registration.planes import UNIT_BOX, Box, make_box_transform, transform_points
from catalog.registration.rectify import rectify_image
from catalog.registration.region import AtlasRegion
from catalog.registration.register import Registration, register_image
from catalog.registration.solver.views import PatchFeatureExtractor
from catalog.runtime.blas import limit_blas_threads
from catalog.runtime.errors import UnreadableImageError
from catalog.segmentation.background import (
    DEFAULT_SEGMENTER,
    estimate_coarse_mask,
    segment_plain_background,
)
from catalog.segmentation.segmenters import Segmenter, has_transparency

REGISTRATION_SIDE, MAX_DECODE_SIDE = 640, 4096


class InitialSegmentation(NamedTuple):
    """A decoded photograph whose alpha channel is the mask that registration starts from."""

    rgba: np.ndarray
    """(h, w, 4) uint8, at most REGISTRATION_SIDE pixels on its long side."""
    confidence: float | None
    """The confidence of a trusted mask, or None if registration may refine the mask."""


@limit_blas_threads()
def compute_initial_segmentation(
    photo: Photo, segmenter: Segmenter | None, coarse: bool
) -> InitialSegmentation:
    """Segment `photo` by `segmenter`, else by its alpha channel, else by its plain background.

    `coarse` selects a faster background segmentation, which suffices for an atlas that refines
    masks from patch features. If background segmentation finds no specimen, the mask is all 0.
    """
    rgba = photo.decode_rgba(REGISTRATION_SIDE)
    if segmenter or has_transparency(rgba):
        result = (segmenter or DEFAULT_SEGMENTER)(photo, rgba)
        return InitialSegmentation(np.dstack([rgba[..., :3], result.alpha]), result.confidence)
    alpha = np.zeros(rgba.shape[:2], np.uint8)
    with suppress(UnreadableImageError):
        alpha = (
            estimate_coarse_mask(rgba) if coarse else segment_plain_background(photo, rgba).alpha
        )
    return InitialSegmentation(np.dstack([rgba[..., :3], alpha]), None)


@dataclass(frozen=True)
class RegisteredPhoto:
    """A photograph with its initial mask and its registration."""

    photo: Photo
    initial_segmentation: InitialSegmentation
    registration: Registration
    """In the pixels of the full-resolution photograph."""

    @property
    def segmented_image(self) -> np.ndarray:
        """(h, w, 4) uint8 with the refined mask as alpha, at the resolution of registration."""
        return np.dstack([self.initial_segmentation.rgba[..., :3], self.registration.alpha])

    @property
    def confidence(self) -> float:
        """The mask's confidence if it is trusted, otherwise the registration score."""
        confidence = self.initial_segmentation.confidence
        return self.registration.score if confidence is None else confidence


@dataclass(frozen=True)
class AtlasRegistrar:
    """Registers photographs to an atlas and rectifies them. Thread-safe."""

    atlas: Atlas
    extract_features: PatchFeatureExtractor | None
    segmenter: Segmenter | None = None
    region: AtlasRegion | None = None

    @property
    def box(self) -> Box:
        """The part of the atlas image that rectified images show."""
        return self.region.box if self.region else UNIT_BOX

    @property
    def resolution(self) -> tuple[float, float]:
        """The height and width of `box`, in pixels of a typical photograph."""
        (left, top, right, bottom), aspect = self.box, self.atlas.aspect_ratio
        height = self.atlas.metadata.resolution / max(aspect, 1)
        return height * (bottom - top), height * aspect * (right - left)

    @limit_blas_threads()
    def register_photo(self, photo: Photo) -> RegisteredPhoto:
        """Segment `photo` and register it to the atlas."""
        initial = compute_initial_segmentation(
            photo, self.segmenter, self.atlas.matcher.mask_head is not None
        )
        result = register_image(
            self.atlas,
            initial.rgba,
            self.extract_features,
            mask_trusted=initial.confidence is not None,
        )
        return RegisteredPhoto(photo, initial, result.scale_by(photo.width / initial.rgba.shape[1]))

    @limit_blas_threads()
    def rectify_photo(self, registered: RegisteredPhoto, frame: FrameSize) -> np.ndarray:
        """Return the (*frame, 4) uint8 rectified image, decoded at up to twice that resolution."""
        photo, pixels = registered.photo, registered.initial_segmentation.rgba
        corners = self.map_from_atlas(registered, np.array([[0, 0], [frame.width, 0]]), frame)
        scale = 2 * frame.width / max(float(np.linalg.norm(corners[1] - corners[0])), 1)
        side = min(round(min(scale, 1) * max(photo.height, photo.width)), MAX_DECODE_SIDE)
        if side > max(pixels.shape[:2]):
            pixels = photo.decode_rgba(side)
        image = rectify_image(self.atlas, registered.registration, pixels, *frame, self.box)
        return self.region.mask_image(image) if self.region else image

    def map_from_atlas(
        self, registered: RegisteredPhoto, points: np.ndarray, frame: FrameSize
    ) -> np.ndarray:
        """Map (m, 2) `points` from the pixels of a rectified image to those of the photograph."""
        unit_points = transform_points(make_box_transform(self.box), (points / frame[::-1]).T)
        return registered.registration.map_from_atlas(unit_points.T)

    def map_to_atlas(
        self, registered: RegisteredPhoto, points: np.ndarray, frame: FrameSize
    ) -> np.ndarray:
        """Map (m, 2) `points` from the pixels of the photograph to those of a rectified image."""
        unit_points = registered.registration.map_to_atlas(points)
        to_box = np.linalg.inv(make_box_transform(self.box))
        return transform_points(to_box, unit_points.T).T * frame[::-1]
