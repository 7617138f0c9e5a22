"""Limit the pixels that a replica generates at once, as a small request can demand many."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock
from typing import Annotated

from fastapi import Depends, Request

from catalog.runtime.errors import UnavailableError, UserError
from serving.model.model import Model

MAX_GENERATED_PIXELS = 2**22
"""Total over all requests in progress: 64 images of 256 × 256."""


class PixelLimiter:
    def __init__(self) -> None:
        self._reserved_pixels, self._lock = 0, Lock()

    @contextmanager
    def reserve_pixels(self, model: Model, image_count: int) -> Iterator[None]:
        """Reserve capacity for `image_count` images for the duration of the `with` block.

        Raise UserError if several images alone exceed the limit, or UnavailableError if they exceed
        it together with other requests.
        """
        height, width = model.manifest.preparation.ladder_frame or (0, 0)
        pixel_count = image_count * height * width
        if image_count > 1 and pixel_count > MAX_GENERATED_PIXELS:
            max_count = max(1, MAX_GENERATED_PIXELS // (height * width))
            raise UserError(
                f"count={image_count} exceeds the limit of {max_count} images per request "
                f"at {height}×{width} pixels."
            )
        with self._lock:
            if self._reserved_pixels and self._reserved_pixels + pixel_count > MAX_GENERATED_PIXELS:
                raise UnavailableError("Image generation is at capacity. Try again in a moment.")
            self._reserved_pixels += pixel_count
        try:
            yield
        finally:
            with self._lock:
                self._reserved_pixels -= pixel_count


async def _get_pixel_limiter(request: Request) -> PixelLimiter:
    return request.app.state.pixel_limiter


PixelLimiterDependency = Annotated[PixelLimiter, Depends(_get_pixel_limiter)]
