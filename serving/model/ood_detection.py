"""Detect photographs that are out of distribution (OOD) for a model.

A label column's probabilities sum to 1 for any image, so they cannot detect this.
"""

import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import Literal, Protocol

import numpy as np

from catalog.images.codec import Photo
from catalog.images.pixels import float_to_uint8
from catalog.preprocessing.inputs import (
    BATCH_SIZE,
    ImageInput,
    ImageInputs,
    format_quality_warning,
    load_photo,
    to_float_rgba,
    to_image_list,
)
from catalog.preprocessing.preprocessor import PreprocessedImage
from catalog.runtime.errors import DoubtfulImage
from serving.collection.collection import Collection
from serving.model.pipeline import InferencePipeline

Verdict = Literal["like", "unlike", "blank"]
"""In distribution, out of distribution, or without a visible specimen."""
NamedImage = tuple[str, PreprocessedImage]
"""A photograph's name and its preprocessed image."""
MAX_RARITY = 4.0
GRID_SIZE, CELL_SIDE = 32, 4
"""Edge detection uses about GRID_SIZE cells per side, each the mean of CELL_SIDE² samples."""
MIN_EDGE_CONTRAST = 8
"""Between adjacent cells, in 0..255. Sensor noise and uneven illumination stay below it."""


class ReferenceModel(Protocol):
    """The members of `Model` that detection uses."""

    inference: InferencePipeline
    collection: Collection
    has_ladder: bool


@dataclass(frozen=True)
class OodResult:
    """The verdicts for a batch of photographs, with the intermediate results for reuse."""

    images: list[PreprocessedImage]
    network_inputs: Sequence[ImageInput]
    """`images`, except that an array from `prepare` or `decode` is kept unchanged."""
    verdicts: list[Verdict]
    image_warnings: list[str]
    """For each photograph, a warning that names it, or ""."""
    codes: np.ndarray
    """(n, 4, 10), or empty without a ladder."""
    typicality: np.ndarray
    """(n, 2) likelihood and rarity, or empty without a ladder."""

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(filter(None, self.image_warnings))

    @property
    def is_withheld(self) -> np.ndarray:
        """(n,) bool, True for the images that get no label scores."""
        return np.array([verdict != "like" for verdict in self.verdicts], bool)

    @property
    def classification_warnings(self) -> list[str]:
        """`warnings`, each extended if the image's label scores are withheld."""
        return [
            f"{warning} Its label scores are withheld." if is_withheld else warning
            for warning, is_withheld in zip(self.image_warnings, self.is_withheld, strict=True)
            if warning
        ]


def detect_ood(model: ReferenceModel, photos: Sequence[Photo]) -> OodResult:
    """Preprocess `photos` in parallel and return their verdicts."""
    images = model.inference.input_builder.map_parallel(partial(preprocess_photo, model), photos)
    return detect_ood_preprocessed(model, [*images])


def iter_ood_results(model: ReferenceModel, images: ImageInputs) -> Iterator[OodResult]:
    """Yield the verdicts for each batch of `images`; emit `classification_warnings`."""
    builder, image_list = model.inference.input_builder, to_image_list(images)

    def preprocess_input(index: int) -> tuple[NamedImage, ImageInput]:
        image, name = image_list[index], f"images[{index}]"
        if isinstance(image, PreprocessedImage):
            return (name, image), image
        if isinstance(image, np.ndarray) and builder.is_ladder_input(image):
            return (name, PreprocessedImage(float_to_uint8(to_float_rgba(image)), {})), image
        photo_name, preprocessed = preprocess_photo(model, load_photo(image))
        has_name = isinstance(image, str | os.PathLike | Photo)
        return (photo_name if has_name else name, preprocessed), preprocessed

    for batch in batched(
        builder.map_parallel(preprocess_input, range(len(image_list))), BATCH_SIZE
    ):
        named_images, network_inputs = zip(*batch, strict=True)
        result = detect_ood_preprocessed(model, named_images, network_inputs)
        for warning in result.classification_warnings:
            warnings.warn(warning, DoubtfulImage, stacklevel=1)
        yield result


def preprocess_photo(model: ReferenceModel, photo: Photo) -> NamedImage:
    """Return the name of `photo` and its calibrated, preprocessed image."""
    preprocessor = model.inference.preprocessor
    return photo.name, preprocessor.preprocess_object(preprocessor.calibrator(photo))


def detect_ood_preprocessed(
    model: ReferenceModel,
    named_images: Sequence[NamedImage],
    network_inputs: Sequence[ImageInput] = (),
) -> OodResult:
    """Return the verdicts for results of `preprocess_photo`, the default `network_inputs`."""
    names, images = [name for name, _ in named_images], [image for _, image in named_images]
    inference, network_inputs = model.inference, network_inputs or images
    codes, typicality, rarities = np.zeros(0), np.zeros(0), np.zeros(len(images))
    if model.has_ladder and images:
        codes, reconstruction_errors = inference.encode_with_errors(network_inputs)
        typicality = inference.score_typicality(codes, reconstruction_errors)
        rarities = typicality[:, 1].copy()
        # The collection's own rarest items exceed MAX_RARITY without being out of distribution.
        for index in np.flatnonzero(rarities > MAX_RARITY):
            if (digest := images[index].digest) and model.collection.find_rows_by_digest(digest):
                rarities[index] = MAX_RARITY
    registrar = inference.preprocessor.registrar
    min_atlas_fit = registrar.value.atlas.metadata.least_score if registrar else 0.0
    results = [*map(partial(_assess_image, min_atlas_fit=min_atlas_fit), names, images, rarities)]
    verdicts, messages = [verdict for verdict, _ in results], [message for _, message in results]
    return OodResult(images, network_inputs, verdicts, messages, codes, typicality)


def _assess_image(
    name: str, image: PreprocessedImage, rarity: float, min_atlas_fit: float
) -> tuple[Verdict, str]:
    """Return the verdict for `image`, and a warning or ""."""
    if _is_blank(image):
        return "blank", f"No specimen was found in {name}: the image has no visible edges."
    # Rarity alone is not enough: once warped to the atlas, an unrelated image may get normal codes.
    atlas_fit = image.measurements.get("atlas_fit", min_atlas_fit)
    if not image.segmentation_failed and atlas_fit >= min_atlas_fit and rarity <= MAX_RARITY:
        return "like", format_quality_warning(name, image)
    reason = f"its rarity is {rarity:.1f}, and specimens seldom exceed {MAX_RARITY:g}"
    detail = "; ".join(filter(None, [reason if rarity > MAX_RARITY else "", image.quality_warning]))
    return "unlike", f"{name} is unlike the collection, so the result may be wrong: {detail}."


def _is_blank(image: PreprocessedImage) -> bool:
    """Return whether `image` has no edge. The mask outline counts, unless segmentation failed."""
    # Subsampled, because resizing would add a tenth to the time of a classification.
    stride = max(1, max(image.rgba.shape[:2]) // (GRID_SIZE * CELL_SIDE))
    samples = image.rgba[::stride, ::stride]
    # Fast path: nearly every image has an edge in its middle row of cells.
    if _has_edge(samples[len(samples) // CELL_SIDE // 2 * CELL_SIDE :][:CELL_SIDE]):
        return False
    mask = samples[..., 3] > 127
    has_outline = mask.any() and not (mask.all() or image.segmentation_failed)
    return not (has_outline or _has_edge(samples))


def _has_edge(rgba: np.ndarray) -> bool:
    """Return whether two adjacent opaque cells differ by MIN_EDGE_CONTRAST in any channel."""
    row_count, column_count = (side // CELL_SIDE for side in rgba.shape[:2])
    colours = np.where(rgba[..., 3:] > 127, rgba[..., :3], np.float32("nan"))
    colours = colours[: row_count * CELL_SIDE, : column_count * CELL_SIDE]
    cells = colours.reshape(row_count, CELL_SIDE, column_count, CELL_SIDE, 3).mean(1).mean(2)
    return any((np.abs(np.diff(cells, axis=axis)) >= MIN_EDGE_CONTRAST).any() for axis in (0, 1))
