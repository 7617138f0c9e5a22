"""Convert images of any supported type into batches of network inputs."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import batched

import numpy as np

from catalog.images.pixels import composite_on_white, float_to_uint8
from catalog.preprocessing.inputs import (
    BATCH_SIZE,
    ImageInput,
    ImageInputs,
    format_quality_warning,
    load_photo,
    to_float_rgba,
    to_image_list,
)
from catalog.preprocessing.preprocessor import PreprocessedImage, Preprocessor
from catalog.preprocessing.views import LADDER_VIEW
from catalog.runtime.errors import DoubtfulImage, UserError


@dataclass(frozen=True)
class InputBuilder:
    """Preprocesses images in parallel, and renders the view that a network takes as input."""

    preprocessor: Preprocessor
    map_parallel: Callable[..., Iterator]
    """A multithreaded equivalent of the built-in `map`."""

    def iter_batches(self, view_name: str, images: ImageInputs) -> Iterator[np.ndarray]:
        """Yield `images` rendered in the view `view_name`, in batches of up to BATCH_SIZE."""
        inputs = self.map_parallel(partial(self._build_input, view_name), to_image_list(images))
        return map(np.stack, batched(inputs, BATCH_SIZE))

    def compute_shapes(self, images: ImageInputs) -> np.ndarray:
        """Return (n, k) shape scores. Raise UserError if an image is already a ladder input."""
        names, images = self.preprocessor.plan.shape_names, to_image_list(images)
        if any(map(self.is_ladder_input, images)):
            raise UserError("An image registered to the atlas has no shape. Pass the photograph.")
        results = self.map_parallel(self._preprocess_image, images)
        rows = [[result.measurements[name] for name in names] for result in results]
        return np.array(rows, np.float32).reshape(-1, len(names))

    def preprocess_images(self, images: ImageInputs) -> list[ImageInput]:
        """Return `images` in a form that later calls do not preprocess again."""
        return [*self.map_parallel(self._preprocess_unless_ladder_input, to_image_list(images))]

    def is_ladder_input(self, image: ImageInput) -> bool:
        """Return whether `image` is an array with the ladder's input height and width.

        Such an array is assumed to come from `prepare` or `decode`, and is not segmented again.
        """
        frame = self.preprocessor.plan.ladder_frame
        return isinstance(image, np.ndarray) and image.shape[:2] == frame

    def _preprocess_unless_ladder_input(self, image: ImageInput) -> ImageInput:
        return image if self.is_ladder_input(image) else self._preprocess_image(image)

    def _build_input(self, view: str, image: ImageInput) -> np.ndarray:
        if view == LADDER_VIEW and isinstance(image, np.ndarray) and self.is_ladder_input(image):
            return composite_on_white(to_float_rgba(image))
        pixels = self.preprocessor.render_view(view, self._preprocess_image(image).rgba)
        return self.preprocessor.plan.views[view].to_network_input(pixels)

    def _preprocess_image(self, image: ImageInput) -> PreprocessedImage:
        """Preprocess `image` and emit its quality warning, unless it is already preprocessed."""
        if isinstance(image, PreprocessedImage):
            return image
        if isinstance(image, np.ndarray) and self.is_ladder_input(image):
            return PreprocessedImage(float_to_uint8(to_float_rgba(image)), {})
        result = self.preprocessor(photo := load_photo(image))
        if result.quality_warning:
            warnings.warn(format_quality_warning(photo.name, result), DoubtfulImage, stacklevel=1)
        return result
