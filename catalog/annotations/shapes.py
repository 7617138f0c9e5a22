"""Vector annotations of one image, and their rasterisation."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from pycocotools import mask as coco_mask

from catalog.annotations.run_length import decode_rle
from catalog.images.codec import Photo, resample_planes
from catalog.images.formats.base import MAX_PIXELS
from catalog.images.frames import FrameSize
from catalog.images.orientation import (
    AMBIGUOUS_FRAME_HINT,
    infer_mask_frame,
    is_reoriented,
    orient_pixels,
)
from catalog.runtime.errors import UserError

MAX_VERTEX_COUNT = 100_000
OUT_OF_BOUNDS_TOLERANCE = 0.1
"""How far a vertex may lie outside its image, as a fraction of the image's size."""
RESERVED_BACKGROUND_LABELS = frozenset({"_background_", "__background__"})
MASK_BACKGROUND_LABELS = RESERVED_BACKGROUND_LABELS | {"background", "bg", "hole"}
"""In a specimen mask. The additional labels are valid names of regions and marks."""


class AnnotationShape(NamedTuple):
    """One annotated region."""

    name: str
    """Empty if the shape is unnamed."""
    rasterise: Callable[[FrameSize], np.ndarray]
    """Returns a bool mask of the whole frame, at any scale. Raises ValueError if it is invalid."""


@dataclass(frozen=True)
class ImageAnnotation:
    """The shapes that the file at `path` defines for one image."""

    path: Path
    image_name: str
    """The image's name as written in the annotation file."""
    shapes: Sequence[AnnotationShape] = ()
    frame: FrameSize | None = None
    """The image's size, if the annotation file states it."""

    def list_foreground_names(self) -> list[str]:
        """Return the name of each shape that does not have a reserved background label."""
        return [
            name for name, _ in self.shapes if name.casefold() not in RESERVED_BACKGROUND_LABELS
        ]

    def rasterise_shapes(
        self, photo: Photo, background_labels: frozenset[str] = RESERVED_BACKGROUND_LABELS
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each foreground shape's name and its (h, w) bool mask at the size of `photo`.

        A shape named in `background_labels` is subtracted from the shapes that precede or enclose
        it, except those that it encloses. Raise UserError if a shape does not fit `photo`, or if
        it is unclear whether the coordinates follow the photograph's EXIF orientation.
        """
        if is_reoriented(photo) and self._uses_stored_frame(photo, background_labels):
            return self._rasterise_stored_frame(photo, background_labels)
        return self._rasterise_frame(photo, background_labels)

    @property
    def states_image_size(self) -> bool:
        """Whether the format records a size. Tools that write those usually apply EXIF rotation."""
        return self.frame is not None

    def _uses_stored_frame(self, photo: Photo, background_labels: frozenset[str]) -> bool:
        """Return whether the shapes were drawn on `photo` without its EXIF orientation."""
        masks = {}
        for is_stored, rasterise in enumerate(
            [self._rasterise_frame, self._rasterise_stored_frame]
        ):
            with suppress(UserError):  # The shapes do not fit this frame.
                masks[is_stored] = _merge_masks(rasterise(photo, background_labels), photo)
        if len(masks) < 2:
            return any(masks)
        frame = infer_mask_frame(photo, [*masks.values()])
        if not (frame or self.states_image_size):
            raise UserError(
                f"{photo.name} has an EXIF orientation, and the shapes in {self.path} fit it about "
                f"equally well with and without that rotation. {AMBIGUOUS_FRAME_HINT}"
            )
        return frame == "stored"

    def _rasterise_stored_frame(
        self, photo: Photo, background_labels: frozenset[str]
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Rasterise at the stored size of `photo`, then apply its EXIF orientation to each mask."""
        stored_photo = replace(photo, height=photo.decoder.height, width=photo.decoder.width)
        for name, mask in self._rasterise_frame(stored_photo, background_labels):
            yield name, orient_pixels(mask, photo.decoder.orientation)

    def _rasterise_frame(
        self, photo: Photo, background_labels: frozenset[str]
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the results of `rasterise_shapes`, taking the coordinates as they are."""
        frame = self.frame or FrameSize(photo.height, photo.width)
        check_aspect_ratio(self.path, frame, photo)

        def rasterise_shape(shape: AnnotationShape) -> np.ndarray:
            try:
                return resize_mask_to_photo(shape.rasterise(frame), photo)
            except ValueError as error:
                raise UserError(
                    f"Cannot apply a shape in {self.path} to {photo.name}: {error}."
                ) from None

        # Stored as RLE, so that memory does not grow by one full frame per background shape.
        backgrounds = {
            index: _encode_rle(rasterise_shape(shape))
            for index, shape in enumerate(self.shapes)
            if shape.name.casefold() in background_labels
        }
        for index, shape in enumerate(self.shapes):
            if index not in backgrounds:
                yield shape.name, _subtract_backgrounds(rasterise_shape(shape), index, backgrounds)

    def get_warnings(self) -> list[str]:
        """Return warnings about how the annotation file was interpreted."""
        return []

    def rasterise_mask(self, photo: Photo) -> np.ndarray:
        """Return the union of the foreground as (h, w) uint8: 255 inside and 0 outside.

        Raise UserError if the mask is almost empty or almost full.
        """
        mask = _merge_masks(self.rasterise_shapes(photo, MASK_BACKGROUND_LABELS), photo)
        if not 1e-4 < mask.mean() < 0.995:
            raise UserError(
                f"The mask {self.path} is empty or full, or nearly so. Outline the specimen, or "
                "paint it white and the background black."
            )
        return mask.astype(np.uint8) * 255


def _merge_masks(named_masks: Iterator[tuple[str, np.ndarray]], photo: Photo) -> np.ndarray:
    """Return the (h, w) bool union of `named_masks`, which have the size of `photo`."""
    union = np.zeros((photo.height, photo.width), bool)
    for _, mask in named_masks:
        union |= mask
    return union


def _subtract_backgrounds(mask: np.ndarray, index: int, backgrounds: dict[int, dict]) -> np.ndarray:
    """Return the bool `mask` of the shape at `index`, minus the `backgrounds` that occlude it.

    `backgrounds` maps a shape's index in the drawing order to its RLE.
    """
    if not backgrounds:
        return mask
    rle = _encode_rle(mask)
    for background_index, background in backgrounds.items():
        overlap = coco_mask.area(coco_mask.merge([rle, background], intersect=True))
        is_enclosed = overlap == coco_mask.area(background)
        if 0 < overlap < coco_mask.area(rle) and (is_enclosed or background_index > index):
            mask = mask & ~_decode_rle(background)
    return mask


def _is_scaled_frame(frame: FrameSize, reference: FrameSize) -> bool:
    """Return whether `frame` is a valid image size with the aspect ratio of `reference`."""
    if min(frame) <= 0 or frame.height * frame.width > MAX_PIXELS:
        return False
    scale = max(frame) / max(reference)
    return bool(np.abs(np.multiply(reference, scale) - frame).max() <= max(1.5, scale))


def check_aspect_ratio(path: Path, frame: FrameSize, photo: Photo) -> None:
    """Raise UserError unless `frame`, the size of the mask at `path`, is `photo`'s size scaled."""
    if not _is_scaled_frame(frame, FrameSize(photo.height, photo.width)):
        raise UserError(
            f"The mask {path} is {frame.width} × {frame.height}, but {photo.name} is {photo.width} "
            f"× {photo.height}. Annotate the uncropped photograph in the same orientation."
        )


def resize_mask_to_photo(mask: np.ndarray, photo: Photo) -> np.ndarray:
    """Return the bool `mask` resampled to the size of `photo`."""
    return resample_planes(mask.astype(np.uint8) * 255, photo.height, photo.width) > 127


def _fill_ring_with_coco(ring: np.ndarray, frame: FrameSize) -> np.ndarray:
    return _decode_rle(coco_mask.frPyObjects([ring.ravel().tolist()], *frame)[0])


def make_polygon_shape(
    name: str,
    *rings: ArrayLike,
    holes: bool = False,
    fill_ring: Callable[[np.ndarray, FrameSize], np.ndarray] = _fill_ring_with_coco,
) -> AnnotationShape:
    """Return the union of `rings`, each a sequence of (x, y) vertices that `fill_ring` fills.

    With `holes`, subtract a ring that lies inside another. Raise ValueError if there are more than
    MAX_VERTEX_COUNT vertices.
    """
    vertices = [np.asarray(ring, float).reshape(-1, 2) for ring in rings]
    if sum(map(len, vertices)) > MAX_VERTEX_COUNT:
        raise ValueError(f"a polygon exceeds the limit of {MAX_VERTEX_COUNT:,} vertices")

    def rasterise_shape(frame: FrameSize) -> np.ndarray:
        mask = np.zeros(frame, bool)
        for ring in (ring for ring in vertices if len(ring) > 2):
            if not (np.abs(ring / frame[::-1] - 0.5) <= 0.5 + OUT_OF_BOUNDS_TOLERANCE).all():
                raise ValueError("it lies outside the image. Annotate this exact photograph")
            ring_mask = fill_ring(ring, frame)
            mask = mask ^ ring_mask if holes else mask | ring_mask
        return mask

    return AnnotationShape(name, rasterise_shape)


def make_box_shape(
    name: str, left: float, top: float, right: float, bottom: float, *, rotation: float = 0
) -> AnnotationShape:
    """Return a rectangle, rotated clockwise about its centre by `rotation` radians."""
    corner = complex(right - left, bottom - top) / 2
    vertices = np.array([corner, -corner.conjugate(), -corner, corner.conjugate()])
    return _make_rotated_polygon(name, complex(left, top) + corner, vertices, rotation)


def make_ellipse_shape(
    name: str, x: float, y: float, radius_x: float, radius_y: float, *, rotation: float = 0
) -> AnnotationShape:
    """Return an ellipse centred on (`x`, `y`), rotated clockwise by `rotation` radians."""
    angles = np.linspace(0, 2 * np.pi, 90, endpoint=False)
    vertices = radius_x * np.cos(angles) + 1j * radius_y * np.sin(angles)
    return _make_rotated_polygon(name, complex(x, y), vertices, rotation)


def _make_rotated_polygon(
    name: str, centre: complex, vertices: np.ndarray, rotation: float
) -> AnnotationShape:
    """Return the polygon whose `vertices` are complex offsets x + iy from `centre`."""
    points = centre + vertices * np.exp(1j * rotation)
    return make_polygon_shape(name, np.column_stack([points.real, points.imag]))


def make_rle_shape(name: str, counts: str | list[object], size: FrameSize) -> AnnotationShape:
    """Return a shape from COCO's run lengths `counts` of the whole image, scaled to `size`."""

    def rasterise_shape(frame: FrameSize) -> np.ndarray:
        if not _is_scaled_frame(size, frame):
            raise ValueError(
                f"its run-length size is {size.width} × {size.height}, but the image is "
                f"{frame.width} × {frame.height}. Export it again"
            )
        return decode_rle(counts, size)

    return AnnotationShape(name, rasterise_shape)


def make_bitmap_shape(
    name: str, load_mask: Callable[[], np.ndarray], size: FrameSize, left: int, top: int
) -> AnnotationShape:
    """Return a shape from the `size` mask that `load_mask` returns, offset by (`left`, `top`)."""

    def rasterise_shape(frame: FrameSize) -> np.ndarray:
        margins = frame.height - size.height - top, frame.width - size.width - left
        if min(left, top, *size) < 0 or min(margins) < -1:
            raise ValueError("it lies outside the image. Annotate this exact photograph")
        padded_mask = np.pad(load_mask(), [(top, max(margins[0], 0)), (left, max(margins[1], 0))])
        return padded_mask[: frame.height, : frame.width]

    return AnnotationShape(name, rasterise_shape)


def _encode_rle(mask: np.ndarray) -> dict:
    return dict(coco_mask.encode(np.asfortranarray(mask, np.uint8)))


def _decode_rle(rle: dict) -> np.ndarray:
    return coco_mask.decode(rle).astype(bool)
