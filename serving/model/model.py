"""The public interface of a trained model: a facade over inference, labels and search."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from catalog.images.codec import Photo
from catalog.labels.items import Items
from catalog.preprocessing.inputs import ImageInput, ImageInputs, load_photo, to_image_list
from catalog.preprocessing.preprocessor import Preprocessor
from catalog.preprocessing.views import LADDER_VIEW
from catalog.runtime.devices import Device
from catalog.runtime.errors import UserError
from catalog.runtime.paths import expand_user
from catalog.runtime.progress import NullProgress
from index.explanations import LabelExplanation
from index.options import DEFAULT_METHOD
from index.vectors import FEATURE_SPACE
from serving.collection.collection import Collection
from serving.collection.editor import CollectionEditor
from serving.collection.export import export_vectors
from serving.collection.filters import Where
from serving.collection.location import CollectionLocation
from serving.collection.manifest import get_manifest_mtime, verify_manifest
from serving.collection.results import Hit
from serving.collection.search import EmbeddedQuery, SearchBackend, search_in_process
from serving.collection.versions import COLLECTION_DIRECTORY
from serving.collection.write.writer import CollectionWriter
from serving.model.inference.batching import InferencePool
from serving.model.labels.few_shot import fit_label, validate_label_name
from serving.model.labels.registry import LabelRegistry
from serving.model.labels.store import AddedLabel, LabelStore
from serving.model.labels.vocabulary import Vocabulary
from serving.model.manifest import ENCODER_GRAPH, ModelManifest, find_model_directory
from serving.model.ood_detection import OodResult, iter_ood_results
from serving.model.pipeline import InferencePipeline
from serving.model.search import ImageSearcher, SearchOptions
from serving.model.traits import TRAITS_DIRECTORY, TraitStore, align_traits
from studies.traits.palette import Palette

if TYPE_CHECKING:
    from studies.statistics.code_descriptions import CodeDescription


class Model:
    """A trained model that runs without torch or Ray.

    Edits replace `collection` and `label_registry` and never mutate them, so a server can refresh
    a shallow copy while the original answers requests.
    """

    def __init__(
        self,
        run: str | Path,
        collection: str | Path | None = None,
        read_only: bool = False,
        device: Device = "auto",
        pool: InferencePool | None = None,
    ) -> None:
        """Open the run or model directory `run`. Edits are written to `collection` if given."""
        self.directory = directory = find_model_directory(expand_user(run))
        self._manifest_mtime = get_manifest_mtime(directory)
        self.manifest = manifest = verify_manifest(directory, ModelManifest)
        self.version = hashlib.sha256(repr(manifest.checksums).encode()).hexdigest()[:12]
        self.pool = pool
        self.inference = inference = InferencePipeline(directory, manifest, device, pool)
        self.device = inference.networks.device
        self.has_ladder = ENCODER_GRAPH in inference.networks

        external_path = expand_user(collection) / self.version if collection else None
        self.collection_location = CollectionLocation(
            directory / COLLECTION_DIRECTORY, external_path, read_only
        )
        self.collection_location.validate_external_directory()
        self._open_collection = partial(Collection, templates=inference.templates, device=device)
        self.collection = self._open_collection(self.collection_location.active_directory)
        self.search_backend: SearchBackend = search_in_process
        self.trait_store = TraitStore(directory / TRAITS_DIRECTORY)

        label_store = LabelStore(self.collection_location, manifest.features_version)
        label_store.warn_if_incompatible()
        names = [label for column in manifest.columns for label in column.labels]
        vocabulary = Vocabulary(names, {}, inference.text_encoder, manifest.no_labels_message)
        self.label_registry = LabelRegistry(label_store, vocabulary).load_latest()
        CollectionWriter(self, NullProgress()).update_from_model_table()

    # Inference

    def prepare(self, images: ImageInputs) -> np.ndarray:
        """Preprocess images into the ladder's inputs.

        Args:
            images: One image or a sequence of images.

        Returns:
            (n, h, w, 3) float32 in 0..1, on a white background.

        Raises:
            UserError: If the model has no ladder or an image is unreadable.
        """
        empty = np.zeros((0, *self.require_ladder(), 3), np.float32)
        batches = self.inference.input_builder.iter_batches(LADDER_VIEW, images)
        return np.concatenate([empty, *batches])

    def segment(self, images: ImageInputs) -> list[tuple[np.ndarray, float]]:
        """Segment the specimen in each image from its background.

        Args:
            images: One image or a sequence of images.

        Returns:
            For each image, (h, w, 4) uint8 RGBA at the decoded size, and the mask's confidence.

        Raises:
            UserError: If the model has no segmenter or an image is unreadable.
        """
        return self.inference.segment_images(images)

    def objects(self, image: ImageInput) -> list[Photo]:
        """Split a photograph into its separate objects.

        Args:
            image: One image.

        Returns:
            The objects in reading order, as images that the other methods accept.

        Raises:
            UserError: If the image is unreadable.
        """
        return [*self.preprocessor.calibrator.extract_objects(load_photo(image))]

    def encode(self, images: ImageInputs) -> np.ndarray:
        """Encode images as latent codes.

        Args:
            images: One image or a sequence of images.

        Returns:
            (n, 4, 10) float32 codes, finest level first.

        Raises:
            UserError: If the model has no ladder or an image is unreadable.
        """
        return self.inference.encode_images(images)

    def decode(
        self, codes: ArrayLike, alpha: bool = False, shape: ArrayLike | None = None
    ) -> np.ndarray:
        """Decode latent codes into images.

        Args:
            codes: (n, 4, 10) codes, as `encode` returns.
            alpha: Whether to return RGBA instead of RGB on a white background.
            shape: (k,) or (n, k) scores from `model.shape` to warp the images to. By default the
                images are in the atlas frame, if the model has an atlas.

        Returns:
            (n, h, w, 3) float32 in 0..1, or (n, h, w, 4) with `alpha`.

        Raises:
            UserError: If the model has no ladder, if `codes` or `shape` is malformed, or if `shape`
                is given and the model has no atlas.
        """
        return self.inference.decode_codes(codes, alpha, shape)

    def generate(self, count: int, seed: int = 0, alpha: bool = False) -> np.ndarray:
        """Generate new images: InfoGAN samples, or blends of similar specimens.

        Args:
            count: The number of images.
            seed: The random seed.
            alpha: Whether to return RGBA instead of RGB on a white background.

        Returns:
            (count, h, w, 3) float32 in 0..1, or (count, h, w, 4) with `alpha`.

        Raises:
            UserError: If the model has no generator, or `count` is negative or exceeds the
                available memory.
        """
        return self.inference.generate_images(count, seed, alpha)

    def describe(self, images: ImageInputs) -> tuple[np.ndarray, np.ndarray]:
        """Encode images and measure their reconstruction errors, the inputs of `typicality`.

        Args:
            images: One image or a sequence of images.

        Returns:
            (n, 4, 10) codes and (n,) reconstruction errors.

        Raises:
            UserError: If the model has no ladder or an image is unreadable.
        """
        return self.inference.encode_with_errors(images)

    def typicality(self, codes: ArrayLike, misfits: np.ndarray | None = None) -> np.ndarray:
        """Score how typical specimens are of the training images.

        Args:
            codes: (n, 4, 10) codes.
            misfits: (n,) reconstruction errors from `describe`. Without them, only the codes are
                scored.

        Returns:
            (n, 2) likelihood and rarity, as z-scores relative to the training images.

        Raises:
            UserError: If the model has no ladder or an argument has the wrong shape.
        """
        return self.inference.score_typicality(codes, misfits)

    def shape(self, images: ImageInputs) -> np.ndarray:
        """Measure the shape of each specimen from its warp to the atlas.

        Args:
            images: One photograph or a sequence of photographs.

        Returns:
            (n, k) principal components of the warps, excluding position, rotation and size.

        Raises:
            UserError: If the model has no atlas, or an image is unreadable or is an output of
                `prepare` or `decode`.
        """
        self.inference.require_atlas()
        return self.inference.input_builder.compute_shapes(images)

    def to_atlas(self, image: ImageInput, points: ArrayLike) -> np.ndarray:
        """Map points from a photograph to the atlas.

        Args:
            image: One photograph.
            points: (m, 2) x and y in the photograph's pixels.

        Returns:
            (m, 2) x and y in the pixels of `prepare`'s output.

        Raises:
            UserError: If the model has no atlas or `points` is malformed.
        """
        return self.inference.require_atlas().to_atlas(image, points)

    def from_atlas(self, image: ImageInput, points: ArrayLike) -> np.ndarray:
        """Map points from the atlas to a photograph. This is the inverse of `to_atlas`.

        Args:
            image: One photograph.
            points: (m, 2) x and y in the pixels of `prepare`'s output.

        Returns:
            (m, 2) x and y in the photograph's pixels.

        Raises:
            UserError: If the model has no atlas or `points` is malformed.
        """
        return self.inference.require_atlas().from_atlas(image, points)

    def meanings(self) -> "list[CodeDescription]":
        """Describe the effect of each of the 40 codes.

        Returns:
            For each code, what it changes, where, and the column that it is most correlated with.

        Raises:
            UserError: If the model has no ladder.
        """
        # Imported here because scipy.stats would slow the start of every replica.
        from studies.statistics.code_descriptions import describe_codes
        from studies.statistics.variables import VariableSet

        self.require_ladder()
        codes, variables = self.collection.arrays["codes"], VariableSet([self.collection.items])
        decode_rgba = partial(self.decode, alpha=True)
        return describe_codes(decode_rgba, codes, variables, self.manifest.effects)

    def run(self, network: str, images: ImageInputs) -> Iterator[np.ndarray]:
        """Yield the first output of the graph file `network` for each batch of `images`."""
        return self.inference.run_network(network, images)

    # Labels

    @property
    def labels(self) -> list[str]:
        """The fitted labels, followed by the added ones."""
        return self.label_registry.vocabulary.labels

    @property
    def added_labels(self) -> dict[str, AddedLabel]:
        """The labels that `add_label` added, by name, each with the source it was fitted from."""
        return self.label_registry.added_labels

    def classify(self, images: ImageInputs) -> np.ndarray:
        """Predict the probability of every label.

        Args:
            images: One image or a sequence of images.

        Returns:
            (n, len(labels)) float32 probabilities, in the order of `model.labels`. The row of a
            blank or out-of-distribution image is NaN, and a `DoubtfulImage` warning says why.

        Raises:
            UserError: If the model has no labels or an image is unreadable.
        """
        empty = self.compute_label_scores([])
        return np.concatenate([empty, *map(self.classify_batch, iter_ood_results(self, images))])

    def classify_batch(self, batch: OodResult) -> np.ndarray:
        """Return `classify`'s result for images whose verdicts are already computed."""
        scores = self.compute_label_scores(batch.network_inputs)
        scores[batch.is_withheld] = np.nan
        return scores

    def compute_label_scores(self, images: ImageInputs) -> np.ndarray:
        """Return (n, len(labels)) probabilities without the out-of-distribution check.

        Use it only where every image needs a score, as in a metric or a fitness function.
        """
        return self.inference.classify_images(images, self.label_registry.vocabulary)

    def explain(self, images: ImageInputs) -> list[list[LabelExplanation]]:
        """Explain each image's most probable labels.

        Args:
            images: One image or a sequence of images.

        Returns:
            For each image, its most probable labels and its deviations from their templates.
            The list is empty for an image whose scores `classify` withholds.

        Raises:
            UserError: If the model was fitted without labels or an image is unreadable.
        """
        self.inference.require_templates()
        batches = map(self.explain_batch, iter_ood_results(self, images))
        return [explanations for batch in batches for _, explanations in batch]

    def explain_batch(self, batch: OodResult) -> list[tuple[np.ndarray, list[LabelExplanation]]]:
        """Return each image's row of `classify` and its result of `explain`."""
        vocabulary = self.label_registry.vocabulary
        results = self.inference.classify_and_explain(batch.network_inputs, vocabulary)
        return [
            (np.full_like(scores, np.nan), []) if is_withheld else (scores, explanations)
            for (scores, explanations), is_withheld in zip(results, batch.is_withheld, strict=True)
        ]

    def add_label(
        self,
        name: str,
        images: ImageInputs = (),
        *,
        items: Sequence[str] = (),
        text: str | None = None,
    ) -> None:
        """Add or replace a label without a new fit.

        A model with a text encoder needs no examples.

        Args:
            name: The label's name.
            images: Example images that have the label.
            items: The ids of items in the collection that have the label.
            text: A description for the text encoder. The default is `name`.

        Raises:
            UserError: If the model is read-only or stores no backbone features, if `name` is a
                fitted label, or if there is no text encoder and the call has `text` or no examples.
        """
        self.collection_location.require_writable()
        vocabulary = self.label_registry.vocabulary
        name = validate_label_name(name, vocabulary)
        ids = [items] if isinstance(items, str) else [*map(str, items)]
        embed_batch = partial(self.embed, space=FEATURE_SPACE)
        examples = to_image_list(images)
        label = fit_label(name, examples, ids, text, vocabulary, self.collection, embed_batch)
        self._require_current_fit()
        self.label_registry = self.label_registry.save_label(name, label)

    def remove_label(self, name: str) -> None:
        """Remove a label that `add_label` added.

        Args:
            name: The label's name.

        Raises:
            UserError: If no added label has this name, or the model is read-only.
        """
        self._require_current_fit()
        self.label_registry = self.label_registry.delete_label(str(name))

    # Search

    @property
    def searcher(self) -> ImageSearcher:
        """A searcher of the currently loaded collection and labels."""
        vocabulary = self.label_registry.vocabulary
        return ImageSearcher(
            self.collection, self.search_backend, self.inference, vocabulary, self.trait_store
        )

    @property
    def spaces(self) -> list[str]:
        """The valid values of `space` in `search`, `embed` and `export`."""
        return self.collection.spaces

    def search(
        self,
        image: ImageInput | EmbeddedQuery | None = None,
        k: int = 10,
        *,
        text: str | None = None,
        space: str | None = None,
        with_labels: Sequence[str] = (),
        without_labels: Sequence[str] = (),
        swap: tuple[str, str] | None = None,
        method: str = DEFAULT_METHOD,
        edit_weight: float | None = None,
        distance: str | None = None,
        power: float | None = None,
        where: Where = (),
        offset: int = 0,
        notes: list[str] | None = None,
    ) -> list[Hit]:
        """Search the collection by image, text or labels.

        Args:
            image: The query image, which is never among the hits. `text` and labels need no image.
            k: The maximum number of hits.
            text: Free text to match. This needs a model with a text encoder.
            space: The vectors to compare, one of `spaces`. The default depends on the query:
                "ladder" for an image alone, and "templates" with labels or a `method`.
            with_labels: Labels that the hits should have. A model with a text encoder treats an
                unknown label as free text, here and in the next two arguments, with a warning.
            without_labels: Labels that the hits should not have.
            swap: (old label, new label), to find `image` with one replaced by the other.
            method: The ranking method: "default", "nn", "sim", "comp-slight" or "comp-heavy".
            edit_weight: The weight of matching the labels, relative to resembling `image`. The
                default is 0.8 for a swap (0.85 with free text) and otherwise 2.
            distance: "euclidean" (the default), "cosine" or "minkowski", for codes and shapes.
            power: The order of the Minkowski distance, from 0.5 to 16. The default is 1.
            where: A filter on columns and traits, as in {"site": "north", "year": 2019} or
                "orange_share>0.05".
            offset: The number of hits to skip, for pagination.
            notes: A list to which warnings are appended. By default they are emitted as `FreeWords`
                warnings.

        Returns:
            Up to `k` hits, best first.

        Raises:
            UserError: If a label, space or column is unknown, or the options are invalid or
                incompatible.
        """
        options = SearchOptions(
            k=k,
            offset=offset,
            where=where,
            text=text,
            space=space,
            with_labels=with_labels,
            without_labels=without_labels,
            swap=swap,
            method=method,
            edit_weight=edit_weight,
            distance=distance,
            power=power,
        )
        return self.searcher.find_hits(image, options, notes)

    def search_many(
        self,
        images: ImageInputs,
        k: int = 10,
        *,
        where: Where = (),
        offset: int = 0,
        **options: Any,
    ) -> list[list[Hit]]:
        """Run `search` for several images with the same options, using batched inference.

        Args:
            images: The query images.
            k: The maximum number of hits per image.
            where: A filter on columns and traits, as in `search`.
            offset: The number of hits to skip for each image.
            **options: Any other keyword arguments of `search`.

        Returns:
            One list of hits per image.

        Raises:
            UserError: As in `search`.
        """
        warning_messages = options.pop("notes", None)
        search_options = SearchOptions(k=k, offset=offset, where=where, **options)
        return self.searcher.find_hits_per_image(images, search_options, warning_messages)

    def embed(self, images: ImageInputs, space: str | None = None) -> np.ndarray:
        """Compute the vectors that `search` compares and `export` writes.

        Args:
            images: One image or a sequence of images.
            space: One of `spaces`. The default is "ladder", or the last space if there is no
                ladder.

        Returns:
            (n, d) vectors.

        Raises:
            UserError: If `space` is unknown or an image is unreadable.
        """
        return self.searcher.embed_images(images, space)

    def export(self, out: str | Path, space: str | None = None) -> None:
        """Write every item's file, id, vector and columns to a Parquet file.

        Args:
            out: The path of the file to write.
            space: One of `spaces`. The default is "ladder", or the last space if there is no
                ladder.

        Raises:
            UserError: If `space` is unknown, or `out` is a URL or a directory.
        """
        export_vectors(self.collection, self.searcher.resolve_space(space), out, self.version)

    # Collection

    @property
    def index(self) -> CollectionEditor:
        """The collection editor. Its methods update both the files and this model."""
        return CollectionEditor(self)

    @property
    def traits(self) -> pa.Table:
        """The traits stored by `eyespot measure`, one row per item; empty if it has not run."""
        return align_traits(self.collection, self.trait_store.load_measurements())

    def refresh(self) -> bool:
        """Load the latest collection and added labels from disk.

        Returns:
            False if a new fit has replaced the model, which must then be loaded again; otherwise
            True.
        """
        collection = self.collection
        if self.is_stale:
            collection = self._open_collection(
                self.collection_location.active_directory, previous=collection
            )
        # Checked after opening, since a fit may replace the directory in between.
        if self.is_replaced:
            return False
        self.collection = collection
        if self.label_registry.is_stale:
            self.label_registry = self.label_registry.load_latest()
        return True

    @property
    def is_replaced(self) -> bool:
        """Whether the model directory was deleted or overwritten by another fit."""
        return get_manifest_mtime(self.directory) != self._manifest_mtime

    @property
    def is_stale(self) -> bool:
        """Whether `refresh` would load a newer collection or different labels."""
        return not self.is_replaced and (
            self.collection_location.find_latest_version_directory()
            != self.collection.version_directory
            or self.label_registry.is_stale
        )

    def _require_current_fit(self) -> None:
        if self.is_replaced:
            raise UserError(
                f"A fit has replaced {self.directory} since it was opened. Open it again."
            )

    # Members of the protocols in `studies` and `serving.collection`

    @property
    def preprocessor(self) -> Preprocessor:
        return self.inference.preprocessor

    @property
    def recolouring_notice(self) -> str:
        return self.preprocessor.recolouring_notice

    @property
    def items_with_traits(self) -> Items:
        return self.collection.items.with_columns(self.traits)

    @property
    def palette(self) -> Palette | None:
        """The palette that `eyespot measure` last used."""
        return self.trait_store.load_palette()

    def require_ladder(self) -> tuple[int, int]:
        """Return the ladder's input height and width. Raise UserError if there is no ladder."""
        return self.inference.require_ladder()

    def get_label_index(self, name: str) -> int:
        """Return the index of the fitted label `name` in `labels`, or raise UserError."""
        return self.label_registry.vocabulary.get_label_index(name)

    def compute_item_arrays(self, images: Sequence[ImageInput]) -> dict[str, np.ndarray]:
        """Return every array that the collection stores for `images`."""
        return self.inference.compute_item_arrays(images, self.spaces)
