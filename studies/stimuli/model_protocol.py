"""The model interface that stimuli and evolution depend on, and limits on its use."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from catalog.labels.items import Items
from catalog.runtime.errors import UserError
from studies.traits.palette import Palette

MAX_STIMULUS_IMAGES = 100_000


class CollectionProtocol(Protocol):
    """The items of a model's collection and their arrays."""

    @property
    def items(self) -> Items: ...

    @property
    def arrays(self) -> Mapping[str, np.ndarray]:
        """`codes` and `probabilities`, with one row per item."""


class ModelProtocol(Protocol):
    """The subset of `Model` that stimuli and evolution call."""

    @property
    def version(self) -> str: ...

    @property
    def device(self) -> str:
        """The device that runs the networks: "cpu" or "cuda"."""

    @property
    def collection(self) -> CollectionProtocol: ...

    @property
    def items_with_traits(self) -> Items: ...

    @property
    def palette(self) -> Palette | None: ...

    @property
    def recolouring_notice(self) -> str: ...

    def require_ladder(self) -> tuple[int, int]: ...

    def get_label_index(self, name: str) -> int: ...

    def prepare(self, images: Any) -> np.ndarray: ...

    def encode(self, images: Any) -> np.ndarray: ...

    def decode(self, codes: np.ndarray, alpha: bool = False) -> np.ndarray: ...

    def classify(self, images: Any) -> np.ndarray: ...

    def compute_label_scores(self, images: Any) -> np.ndarray: ...


def get_collection_codes(model: ModelProtocol) -> np.ndarray:
    """Return the (n, levels, codes) codes of the model's collection. The model needs a ladder."""
    model.require_ladder()
    return np.asarray(model.collection.arrays["codes"])


def get_decode_batch_size(model: ModelProtocol) -> int:
    """Return a batch size for `decode` that keeps memory independent of the image size."""
    height, width = model.require_ladder()
    return max(1, 2**17 // (height * width))


def check_image_count(image_count: int) -> None:
    """Raise UserError if `image_count` exceeds MAX_STIMULUS_IMAGES."""
    if image_count > MAX_STIMULUS_IMAGES:
        raise UserError(
            f"{image_count:,} images exceed the limit of {MAX_STIMULUS_IMAGES:,}. Request fewer."
        )
