"""The inputs of a report: a model's collection and networks, as arrays and functions."""

import io
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import pyarrow as pa
from matplotlib.image import imread

from catalog.images.frames import choose_frame_size, fit_to_frame
from catalog.images.pixels import (
    composite_on_white,
    composite_uint8_on_white,
    ensure_alpha,
    uint8_to_float,
)
from catalog.labels.items import Items
from catalog.preprocessing.preprocessor import Preprocessor
from catalog.preprocessing.views import LADDER_VIEW
from studies.report.training_history import TrainingHistory
from studies.statistics.attribution import EncoderGradient
from studies.traits.palette import Palette

BASELINE_IMAGE_COUNT = 200


class AutoencoderProtocol(Protocol):
    """Converts between (n, h, w, 3) images and (n, 4, 10) codes. `alpha` adds a fourth channel."""

    def encode(self, images: np.ndarray) -> np.ndarray: ...

    def decode(self, codes: np.ndarray, alpha: bool = False) -> np.ndarray: ...


@dataclass(frozen=True)
class ReportLadder:
    """The ladder autoencoder and its codes for the collection."""

    networks: AutoencoderProtocol
    codes: np.ndarray
    """(n, 4, 10), in the order of the items."""
    compute_typicality: Callable[[], np.ndarray]
    """Returns the (n, 2) likelihood and rarity of the items."""
    code_effects: np.ndarray | None
    """(4, 10) effect of each code on the decoded image, as measured by the fit."""
    encoder_gradient: EncoderGradient | None
    write_codes: Callable[[Path], None]


@dataclass(frozen=True)
class ReplicateFit:
    """Another fit of the same images, with its (len(files), 4, 10) codes."""

    name: str
    files: Sequence[str]
    codes: np.ndarray


@dataclass(frozen=True)
class ReportGenerator:
    """The image generator: an InfoGAN, or else a sampler that blends specimens' codes."""

    generate_images: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
    """Maps noise, categories and continuous codes to (n, h, w, 3) images on white."""
    noise_size: int
    category_count: int
    continuous_count: int
    pretraining_summary: str
    """A sentence on whether pretraining on generated images was kept, or "" if not recorded."""
    is_gan: bool

    @property
    def is_pretraining_kept(self) -> bool:
        """Whether the final ladder was pretrained on generated images."""
        return "was kept" in self.pretraining_summary


@dataclass(frozen=True)
class ReportBackbone:
    """The model's pretrained feature extractor."""

    name: str
    extract_features: Callable[[np.ndarray], np.ndarray]
    """Maps (n, h, w, 3) uint8 images to (n, d) features."""


@dataclass(frozen=True)
class ClassDistances:
    """The pairwise distances between the image distributions of the labels."""

    labels: list[str]
    distances: np.ndarray
    """(labels, labels), from 0 to 2. NaN for a pair that the fit did not measure."""


@dataclass(frozen=True)
class ReportInputs:
    """Everything that a report reads from a model. A component that the model lacks is None."""

    name: str
    eyespot_version: str
    items: Items
    get_thumbnail: Callable[[int], bytes]
    """Returns the JPEG thumbnail of a row of `items`."""
    get_measure: Callable[[str], np.ndarray]
    """Returns every item's value of a preprocessing measure, such as "atlas_fit"."""
    preprocessor: Preprocessor
    ladder: ReportLadder | None
    generator: ReportGenerator | None
    backbone: ReportBackbone | None
    class_distances: ClassDistances | None
    training_history: TrainingHistory | None
    conditions: pa.Table
    """The items' imaging conditions. Has no columns if the fit recorded none."""
    traits: pa.Table
    """The items' traits from `eyespot measure`. Has no columns if none were measured."""
    palette: Palette | None

    def decode_thumbnail(self, row: int) -> np.ndarray:
        """Return the (h, w, 4) uint8 thumbnail of `row`. A model stores no full-size images."""
        # Thumbnails are already sRGB, and the general decoder would mostly be checking that.
        return ensure_alpha(imread(io.BytesIO(self.get_thumbnail(row)), "jpeg"))

    def load_tiles(self, rows: Iterable[int], size: int) -> np.ndarray:
        """Return (n, h, w, 3) uint8 images of about `size`² pixels, in the model's aspect ratio."""
        plan = self.preprocessor.plan
        height, width = plan.ladder_frame or next(iter(plan.views.values())).frame
        frame = choose_frame_size(size, width / height, 1)
        tiles = (fit_to_frame(self.decode_thumbnail(row), frame, plan.stretch) for row in rows)
        return np.stack([composite_uint8_on_white(tile) for tile in tiles])

    def load_ladder_images(self, rows: Iterable[int]) -> np.ndarray:
        """Return (n, h, w, 3) float32 images on white, at the ladder's input size."""
        views = np.stack(
            [self.preprocessor.render_view(LADDER_VIEW, self.decode_thumbnail(row)) for row in rows]
        )
        return composite_on_white(uint8_to_float(views))

    def compute_mean_image(self, rows: np.ndarray) -> np.ndarray:
        """Return the attribution baseline: the (h, w, 3) mean ladder image of the first `rows`."""
        return self.load_ladder_images(rows[:BASELINE_IMAGE_COUNT]).mean(0)
