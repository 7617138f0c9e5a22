"""Run a model's preprocessing and networks on images. Holds no collection or added labels."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from safetensors.numpy import load_file

from catalog.codes import CODES_PER_LEVEL, LEVEL_COUNT, parse_codes
from catalog.images.frames import FrameSize
from catalog.images.pixels import composite_on_white
from catalog.labels.label_matrix import LabelColumn
from catalog.preprocessing.inputs import ImageInput, ImageInputs, load_photo, to_image_list
from catalog.preprocessing.preprocessor import decode_and_segment
from catalog.preprocessing.views import LADDER_VIEW
from catalog.runtime.devices import Device
from catalog.runtime.errors import UserError
from catalog.runtime.resources import get_memory_limit, map_threaded
from index.explanations import LabelExplanation, explain_labels
from index.templates import Templates
from index.vectors import CODE_SPACES, LADDER_SPACES, SHAPE_SPACE, compute_feature_arrays
from serving.collection.manifest import check_label_count
from serving.model.geometry import AtlasGeometry
from serving.model.inference.batching import InferencePool, Network
from serving.model.inference.networks import NetworkRegistry, run_image_network
from serving.model.labels.text_encoder import TextEncoder
from serving.model.labels.vocabulary import Vocabulary
from serving.model.manifest import (
    BACKBONE_GRAPH,
    DECODER_GRAPH,
    ENCODER_GRAPH,
    GENERATOR_GRAPH,
    TEMPLATES_FILE,
    TEXT_GRAPH,
    TYPICALITY_FILE,
    ModelManifest,
)
from serving.model.segmenter import load_preprocessor
from serving.model.views import InputBuilder
from studies.statistics.typicality import TypicalityModel, compute_reconstruction_errors

CLASSIFIER = "classifier"
"""The backbone and critics as one network, so that each batch reads the critics only once."""
BYTES_PER_GENERATED_PIXEL = 48
"""Three float32 RGBA copies: per batch, concatenated, and composited on white."""


class InferencePipeline:
    """The parts of a model that are fixed by its fit. Copies of a `Model` share one instance."""

    def __init__(
        self, directory: Path, manifest: ModelManifest, device: Device, pool: InferencePool | None
    ) -> None:
        self.manifest = manifest
        self.preprocessor = load_preprocessor(directory, manifest.preparation, device)
        self.input_builder = InputBuilder(self.preprocessor, pool.map if pool else map_threaded)
        has_labels = any(column.labels for column in manifest.columns)
        self.templates = Templates.load(directory / TEMPLATES_FILE) if has_labels else None
        self.networks = NetworkRegistry(directory, manifest.graphs, device, pool)
        if self.templates:
            check_label_count(directory, manifest.columns, len(self.templates.calibration))
            backbone = self.networks.graphs[BACKBONE_GRAPH]
            classifier = partial(_classify_pixels, backbone, self.templates, manifest.columns)
            view_name = self.networks.view_names[BACKBONE_GRAPH]
            self.networks.add_network(CLASSIFIER, classifier, view_name)
        text_graph = self.networks.graphs.get(TEXT_GRAPH)
        self.text_encoder = TextEncoder(directory, text_graph) if text_graph else None
        if ENCODER_GRAPH in self.networks:
            self._typicality = TypicalityModel(**load_file(directory / TYPICALITY_FILE))

    def require_ladder(self) -> tuple[int, int]:
        """Return the ladder's input height and width. Raise UserError if there is no ladder."""
        if self.manifest.preparation.ladder_frame is None:
            raise UserError("This model has no codes: it was fitted with ladder.enabled=false.")
        return self.manifest.preparation.ladder_frame

    def require_atlas(self) -> AtlasGeometry:
        """Return the atlas geometry. Raise UserError if there is no atlas."""
        if self.preprocessor.registrar is None:
            reason = self.manifest.no_atlas_because
            raise UserError(f"This model has no atlas, and so no shapes or landmarks: {reason}.")
        frame = FrameSize(*self.require_ladder())
        return AtlasGeometry(self.preprocessor.registrar.value, self.preprocessor.calibrator, frame)

    def require_templates(self) -> Templates:
        """Return the WDVec templates. Raise UserError if the model was fitted without labels."""
        if self.templates is None:
            raise UserError(self.manifest.no_labels_message)
        return self.templates

    def run_network(self, name: str, images: ImageInputs) -> Iterator[np.ndarray]:
        """Yield the first output of the network `name` for each batch of `images`."""
        view = self.networks.view_names[name]
        assert view
        batches = self.input_builder.iter_batches(view, images)
        return (self.networks[name](batch)[0] for batch in batches)

    def segment_images(self, images: ImageInputs) -> list[tuple[np.ndarray, float]]:
        """Return an (h, w, 4) uint8 segmented image and a confidence for each of `images`."""
        photos = map(self.preprocessor.calibrator, map(load_photo, to_image_list(images)))
        if self.preprocessor.registrar:
            register_photo = self.require_atlas().registrar.register_photo
            results = self.input_builder.map_parallel(register_photo, photos)
            return [(result.segmented_image, result.confidence) for result in results]
        if self.preprocessor.segmenter is None:
            raise UserError("This model has no segmenter. Fit it again with --masks.")
        segmenter, max_side = self.preprocessor.segmenter, self.manifest.preparation.decoded
        segment_photo = partial(decode_and_segment, segmenter=segmenter, side=max_side)
        return [*self.input_builder.map_parallel(segment_photo, photos)]

    def encode_images(self, images: ImageInputs) -> np.ndarray:
        """Return (n, 4, 10) codes."""
        self.require_ladder()
        batches = self.run_network(ENCODER_GRAPH, images)
        return np.concatenate([np.zeros((0, LEVEL_COUNT, CODES_PER_LEVEL), np.float32), *batches])

    def encode_with_errors(self, images: ImageInputs) -> tuple[np.ndarray, np.ndarray]:
        """Return (n, 4, 10) codes and (n,) reconstruction errors."""
        codes, errors = [self.encode_images([])], [np.zeros(0, np.float32)]
        for batch in self.input_builder.iter_batches(LADDER_VIEW, images):
            codes.append(self.networks[ENCODER_GRAPH](batch)[0])
            errors.append(compute_reconstruction_errors(batch, self.decode_codes(codes[-1])))
        return np.concatenate(codes), np.concatenate(errors)

    def decode_codes(
        self, codes: ArrayLike, alpha: bool = False, shape: ArrayLike | None = None
    ) -> np.ndarray:
        """Return (n, h, w, 3 or 4) images, warped from the atlas to `shape` if it is given."""
        if shape is None:
            rgba = self._render_rgba(DECODER_GRAPH, parse_codes(codes))
        else:
            rgba = self.require_atlas().warp_to_shape(self.decode_codes(codes, alpha=True), shape)
        return rgba if alpha else composite_on_white(rgba)

    def generate_images(self, count: int, seed: int, alpha: bool) -> np.ndarray:
        """Return (count, h, w, 3 or 4) samples of the generator."""
        sizes = self.manifest.generator
        if sizes is None:
            raise UserError("This model has no GAN. Decode codes instead, or fit with it enabled.")
        pixel_count = math.prod(self.require_ladder())
        max_count = get_memory_limit() // BYTES_PER_GENERATED_PIXEL // pixel_count
        if not 0 <= count <= max_count:
            raise UserError(
                f"count={count:,} is outside the 0 to {max_count:,} images that fit in memory. "
                "For more images, repeat the call with another seed."
            )
        rng = np.random.default_rng(seed)
        rgba = self._render_rgba(
            GENERATOR_GRAPH,
            rng.standard_normal((count, sizes.noise), np.float32),
            rng.integers(sizes.categories, size=count),
            rng.uniform(-1, 1, (count, sizes.continuous)).astype(np.float32),
        )
        return rgba if alpha else composite_on_white(rgba)

    def score_typicality(self, codes: ArrayLike, errors: np.ndarray | None) -> np.ndarray:
        """Return (n, 2) likelihood and rarity from `codes` and (n,) reconstruction `errors`."""
        self.require_ladder()
        flat_codes = parse_codes(codes).reshape(-1, LEVEL_COUNT * CODES_PER_LEVEL)
        if errors is not None and np.shape(errors) != flat_codes.shape[:1]:
            raise UserError(
                f"misfits has shape {np.shape(errors)}, expected {flat_codes.shape[:1]}: "
                "one misfit for each image, as `describe` returns."
            )
        scores = [
            self._typicality.score_codes(flat_codes[rows], None if errors is None else errors[rows])
            for rows in np.array_split(np.arange(len(flat_codes)), len(flat_codes) // 256 + 1)
        ]
        return np.concatenate(scores)

    def classify_images(self, images: ImageInputs, vocabulary: Vocabulary) -> np.ndarray:
        """Return (n, len(vocabulary.labels)) probabilities."""
        batches: Iterator[np.ndarray]
        if vocabulary.added_concepts:
            arrays = map(self._compute_feature_arrays, self.run_network(BACKBONE_GRAPH, images))
            batches = map(vocabulary.compute_probabilities, arrays)
        else:
            self.require_templates()
            batches = self.run_network(CLASSIFIER, images)
        return np.concatenate([np.zeros((0, len(vocabulary.labels)), np.float32), *batches])

    def classify_and_explain(
        self, images: ImageInputs, vocabulary: Vocabulary
    ) -> Iterator[tuple[np.ndarray, list[LabelExplanation]]]:
        """Yield each image's probabilities and its deviations from its top labels' templates."""
        templates, names = self.require_templates(), [*vocabulary.fitted_labels]
        for batch in self.run_network(BACKBONE_GRAPH, images):
            probabilities = vocabulary.compute_probabilities(self._compute_feature_arrays(batch))
            for features, scores in zip(batch, probabilities, strict=True):
                yield scores, explain_labels(templates, names, features, scores[: len(names)])

    def compute_space_arrays(
        self, images: Sequence[ImageInput], space: str
    ) -> dict[str, np.ndarray]:
        """Return the arrays needed to search `space`, with one row per image."""
        if space in LADDER_SPACES:
            return {"codes": self.encode_images(images)}
        if space == SHAPE_SPACE:
            self.require_atlas()
            return {SHAPE_SPACE: self.input_builder.compute_shapes(images)}
        batches = self.run_network(BACKBONE_GRAPH, self.input_builder.preprocess_images(images))
        return self._compute_feature_arrays(np.concatenate([*batches]))

    def compute_item_arrays(
        self, images: Sequence[ImageInput], spaces: Sequence[str]
    ) -> dict[str, np.ndarray]:
        """Return every array that a collection with these `spaces` stores for `images`."""
        arrays, images = {}, self.input_builder.preprocess_images(images)
        if ENCODER_GRAPH in self.networks:
            arrays["codes"], arrays["misfits"] = self.encode_with_errors(images)
        if SHAPE_SPACE in spaces:
            arrays |= self.compute_space_arrays(images, SHAPE_SPACE)
        if spaces[-1] not in CODE_SPACES:
            arrays |= self.compute_space_arrays(images, spaces[-1])
        return arrays

    def _compute_feature_arrays(self, features: np.ndarray) -> dict[str, np.ndarray]:
        width = self.text_encoder.embedding_size if self.text_encoder else None
        return compute_feature_arrays(features, self.templates, self.manifest.columns, width)

    def _render_rgba(self, network_name: str, *inputs: np.ndarray) -> np.ndarray:
        empty = np.zeros((0, *self.require_ladder(), 4), np.float32)
        return run_image_network(self.networks[network_name], *inputs) if len(inputs[0]) else empty


def _classify_pixels(
    backbone: Network, templates: Templates, columns: Sequence[LabelColumn], pixels: np.ndarray
) -> list[np.ndarray]:
    return [templates.compute_probabilities(backbone(pixels)[0], columns)]
