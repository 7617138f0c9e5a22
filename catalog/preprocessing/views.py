"""Define input views: the frame size and channels in which a network receives every image."""

import math
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel

from catalog.images.frames import FrameSize, choose_frame_size, fit_to_frame
from catalog.images.pixels import composite_on_white, composite_uint8_on_white, uint8_to_float

LADDER_VIEW, BACKBONE_VIEW, GAN_VIEW = "ladder", "backbone", "gan"


class InputView(BaseModel, frozen=True):
    """The input format of one network."""

    frame: FrameSize
    alpha: bool
    """Whether the alpha channel is kept. If not, the image is composited on white."""

    @property
    def shape(self) -> tuple[int, int, int]:
        return *self.frame, 4 if self.alpha else 3

    def fit_image(self, image: np.ndarray, stretch: float) -> np.ndarray:
        """Resize any (h, w, 4) uint8 `image` to `shape`, stretching it by at most `stretch`."""
        rgba = fit_to_frame(image, self.frame, stretch)
        return rgba if self.alpha else composite_uint8_on_white(rgba)

    def to_network_input(self, pixels: np.ndarray) -> np.ndarray:
        """Convert (..., *shape) uint8 to float RGB on white if `alpha`, or return it unchanged."""
        return composite_on_white(uint8_to_float(pixels)) if self.alpha else pixels


@dataclass(frozen=True)
class ViewRequest:
    """A view whose frame is not yet fitted to a collection. Field names are part of a cache key."""

    size: int
    """The frame has about size × size pixels."""
    multiple: int
    """Each side of the frame is a multiple of this."""
    alpha: bool
    most_enlarged: float = math.inf
    """The maximum factor by which the photographs are upscaled."""
    frame: FrameSize | None = None
    """A fixed frame, which overrides the one fitted to the collection."""

    def resolve_view(self, aspect: float, resolution: float) -> InputView:
        """Return the view for images with width / height `aspect` and about resolution² pixels."""
        size = min(self.size, self.most_enlarged * resolution)
        frame = self.frame or choose_frame_size(size, aspect, self.multiple)
        return InputView(frame=frame, alpha=self.alpha)


def make_ladder_view_request(size: int, frame: FrameSize | None = None) -> ViewRequest:
    return ViewRequest(size, 4, alpha=True, frame=frame)


def make_backbone_view_request(size: int) -> ViewRequest:
    return ViewRequest(size, 16, alpha=False, most_enlarged=2)
