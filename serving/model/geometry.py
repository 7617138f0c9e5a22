"""Map points and images between a model's atlas and photographs."""

import warnings
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from catalog.calibration.calibrator import Calibrator
from catalog.images.frames import FrameSize
from catalog.preprocessing.inputs import ImageInput, load_photo
from catalog.registration.rectify import deform_to_shape
from catalog.registration.registrar import AtlasRegistrar, RegisteredPhoto
from catalog.runtime.errors import DoubtfulImage, UserError


@dataclass(frozen=True)
class AtlasGeometry:
    """The coordinate transforms of a model that has an atlas."""

    registrar: AtlasRegistrar
    calibrator: Calibrator
    frame: FrameSize
    """The ladder's input size. Atlas coordinates are pixels of this frame."""

    def to_atlas(self, image: ImageInput, points: ArrayLike) -> np.ndarray:
        """Map (m, 2) x, y `points` from the pixels of `image` to atlas coordinates."""
        registered_photo = self._register_image(image)
        cropped_points = _parse_points(points) - registered_photo.photo.crop_origin
        return self.registrar.map_to_atlas(registered_photo, cropped_points, self.frame)

    def from_atlas(self, image: ImageInput, points: ArrayLike) -> np.ndarray:
        """Map (m, 2) x, y `points` from atlas coordinates to the pixels of `image`."""
        registered_photo, points = self._register_image(image), _parse_points(points)
        cropped_points = self.registrar.map_from_atlas(registered_photo, points, self.frame)
        return cropped_points + registered_photo.photo.crop_origin

    def warp_to_shape(self, images: np.ndarray, shape: ArrayLike) -> np.ndarray:
        """Warp (n, h, w, 4) atlas `images` to the shape scores `shape`: (k,), (1, k) or (n, k)."""
        atlas, shapes = self.registrar.atlas, _to_finite_array(shape)
        if shapes.shape not in [(*n, atlas.shape_mode_count) for n in ((), (1,), (len(images),))]:
            raise UserError(
                f"A shape must be {atlas.shape_mode_count} finite numbers, as `model.shape` "
                "returns. Pass one shape, or one for each set of codes."
            )
        shapes = np.broadcast_to(shapes, (len(images), atlas.shape_mode_count))
        warped_images = [
            deform_to_shape(atlas, image, scores, self.registrar.box)
            for image, scores in zip(images, shapes, strict=True)
        ]
        return np.stack(warped_images) if warped_images else images

    def _register_image(self, image: ImageInput) -> RegisteredPhoto:
        result = self.registrar.register_photo(photo := self.calibrator(load_photo(image)))
        if result.registration.failed:
            message = f"The points of {photo.name} may be wrong: it registers to the atlas poorly."
            warnings.warn(message, DoubtfulImage, stacklevel=4)
        return result


def _to_finite_array(numbers: ArrayLike) -> np.ndarray:
    """Return `numbers` as finite floats, or else a 0-d array, which fails callers' shape checks."""
    try:
        array = np.asarray(numbers, float)
    except (TypeError, ValueError):
        return np.zeros(())
    return array if np.isfinite(array).all() else np.zeros(())


def _parse_points(points: ArrayLike) -> np.ndarray:
    array = _to_finite_array(points)
    if array.ndim != 2 or array.shape[1] != 2:
        raise UserError("points must be rows of two finite numbers, x and y, as in [[120, 85]].")
    return array
