"""Search a collection by image, text or labels, excluding each query image's own item."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched

import numpy as np

from catalog.preprocessing.inputs import (
    BATCH_SIZE,
    ImageInput,
    ImageInputs,
    load_photo,
    to_image_list,
)
from catalog.preprocessing.preprocessor import PreprocessedImage
from catalog.runtime.errors import FreeWords, UserError, format_list
from index.options import (
    DEFAULT_METHOD,
    DISTANCES,
    METHODS,
    TEXT_EDIT_WEIGHT,
    ResolvedQuery,
    parse_choice,
)
from index.vectors import get_space_vectors
from serving.collection.collection import Collection
from serving.collection.filters import ItemFilter, Where
from serving.collection.results import Hit
from serving.collection.search import EmbeddedQuery, SearchBackend, search_collection
from serving.model.labels.vocabulary import Vocabulary
from serving.model.pipeline import InferencePipeline
from serving.model.traits import TraitStore

CODE_TOLERANCE = 1e-4
"""Codes that differ by less than this in every dimension come from the same image."""


@dataclass(frozen=True, kw_only=True)
class SearchOptions:
    """The parameters of a search from Python, the command line or HTTP. See `Model.search`."""

    k: int = 10
    offset: int = 0
    where: Where = ()
    text: str | None = None
    space: str | None = None
    with_labels: Sequence[str] = ()
    without_labels: Sequence[str] = ()
    swap: tuple[str, str] | None = None
    method: str = DEFAULT_METHOD
    edit_weight: float | None = None
    distance: str | None = None
    power: float | None = None


@dataclass(frozen=True)
class ImageSearcher:
    """Searches one version of a collection with one snapshot of the labels."""

    collection: Collection
    backend: SearchBackend
    inference: InferencePipeline
    vocabulary: Vocabulary
    trait_store: TraitStore

    def find_hits(
        self,
        image: ImageInput | EmbeddedQuery | None,
        options: SearchOptions,
        warning_messages: list[str] | None = None,
    ) -> list[Hit]:
        """Return the hits for `image`, or for the text and labels alone if it is None.

        Warnings are appended to `warning_messages` if it is given, and otherwise emitted.
        """
        request = self._build_request(options, image is not None, warning_messages)
        query = EmbeddedQuery({}) if image is None else image
        return self._run_request([query], request, options)[0]

    def find_hits_per_image(
        self, images: ImageInputs, options: SearchOptions, warning_messages: list[str] | None = None
    ) -> list[list[Hit]]:
        """Return the result of `find_hits` for each of `images`, with batched inference."""
        queries = to_image_list(images)
        request = self._build_request(options, True, warning_messages)
        return self._run_request(queries, request, options)

    def embed_images(self, images: ImageInputs, space: str | None) -> np.ndarray:
        """Return the (n, d) vectors of `images` in `space`."""
        space = self.resolve_space(space)
        batches = [
            get_space_vectors(space, self.inference.compute_space_arrays(batch, space))
            for batch in batched(to_image_list(images), BATCH_SIZE)
        ]
        empty = get_space_vectors(space, self.collection.get_any_item().arrays)[:0]
        return np.concatenate([empty, *batches])

    def resolve_space(self, space: str | None) -> str:
        """Validate and return `space`. None selects the default space for an image query."""
        return self._build_request(SearchOptions(space=space), True, None).space

    def build_filter(self, where: Where) -> ItemFilter:
        """Parse `where` against the collection's columns and measured traits."""
        if not where:
            return ItemFilter()
        return ItemFilter.from_where(where, self.collection, self.trait_store.load_measurements())

    def _build_request(
        self, options: SearchOptions, has_image: bool, warning_messages: list[str] | None
    ) -> ResolvedQuery:
        """Resolve the label names and defaults in `options`, and validate the combination."""
        query = self.vocabulary.parse_query(
            options.text, options.with_labels, options.without_labels, options.swap
        )
        method = parse_choice("method", options.method, METHODS)
        distance = options.distance and parse_choice("distance", options.distance, DISTANCES)
        space, spaces = options.space, self.collection.spaces
        if not space and (query.labels or method != DEFAULT_METHOD):
            space = "templates"
        if not space and (query.concepts or not has_image):
            space = spaces[-1]
        space = space or ("ladder" if "ladder" in spaces else spaces[-1])
        # For "templates", require_templates below raises a more specific error.
        if space not in (*spaces, "templates"):
            raise UserError(
                f"This model has no space {space!r}. Choose from {format_list(spaces, 9)}."
            )
        if query.has_swap and not has_image:
            raise UserError("A swap needs a query image. Pass one, or use with and without labels.")
        edit_weight = options.edit_weight
        if query.has_swap and query.concepts and edit_weight is None:
            edit_weight = TEXT_EDIT_WEIGHT
        request = ResolvedQuery(
            space=space,
            requested_labels=query.labels,
            swap=query.swap,
            method=method,
            edit_weight=edit_weight,
            distance=distance,
            power=options.power,
            concepts=query.concepts,
            has_image=has_image,
        )
        for message in query.warnings:
            if warning_messages is None:
                warnings.warn(message, FreeWords, stacklevel=4)
            else:
                warning_messages.append(message)
        if space == "templates":
            self.inference.require_templates()
        return request

    def _run_request(
        self,
        images: Sequence[ImageInput | EmbeddedQuery],
        request: ResolvedQuery,
        options: SearchOptions,
    ) -> list[list[Hit]]:
        item_filter = self.build_filter(options.where)
        if options.k < 1:
            raise UserError(f"k is the number of hits, so it must be at least 1, not {options.k}.")
        if options.offset < 0:
            raise UserError(f"offset must be at least 0, not {options.offset}.")
        run_query = partial(
            search_collection,
            self.collection,
            k=options.offset + options.k,
            request=request,
            item_filter=item_filter,
            backend=self.backend,
        )
        pages = []
        for batch in batched(images, BATCH_SIZE):
            for image, query in zip(batch, self._embed_queries(batch, request.space), strict=True):
                hits = run_query(query)
                while isinstance(image, np.ndarray) and (digests := self._find_copies(image, hits)):
                    query = replace(query, excluded_digests=[*query.excluded_digests, *digests])
                    hits = run_query(query)
                pages.append(hits[options.offset :])
        return pages

    def _embed_queries(
        self, queries: Sequence[ImageInput | EmbeddedQuery], space: str
    ) -> Iterator[EmbeddedQuery]:
        calibrator = self.inference.preprocessor.calibrator
        images = [
            query
            if isinstance(query, np.ndarray | PreprocessedImage)
            else calibrator(load_photo(query))
            for query in queries
            if not isinstance(query, EmbeddedQuery)
        ]
        arrays = self.inference.compute_space_arrays(images, space) if images else {}
        indexed_images = enumerate(images)
        for query in queries:
            if not isinstance(query, EmbeddedQuery):
                row, image = next(indexed_images)
                row_arrays = {name: array[row : row + 1] for name, array in arrays.items()}
                digests = [] if isinstance(image, np.ndarray) else [image.digest]
                query = EmbeddedQuery(row_arrays, digests)
            yield query

    def _find_copies(self, image: np.ndarray, hits: list[Hit]) -> list[str]:
        """Return the digests of the `hits` that show `image`, matched by codes or thumbnail.

        An array has no file digest to compare.
        """
        locations = [self.collection.get_location(hit.id) for hit in hits]
        if self.inference.input_builder.is_ladder_input(image):
            codes = self.inference.encode_images([image])
            return [
                location.digest
                for location in locations
                if np.abs(location.arrays["codes"] - codes).max() < CODE_TOLERANCE
            ]
        preprocessor = self.inference.preprocessor
        thumbnail = preprocessor.make_thumbnail(preprocessor(load_photo(image)).rgba)
        return [location.digest for location in locations if location.thumbnail == thumbnail]
