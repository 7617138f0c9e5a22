"""Encode, classify and search through a server's HTTP API."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from functools import cached_property
from typing import Any
from urllib.parse import quote, urlencode

import numpy as np

from catalog.codes import CODES_PER_LEVEL, LEVEL_COUNT
from catalog.runtime.errors import DoubtfulImage, UserError
from eyespot.client.batching import MAX_REQUEST_IMAGES, split_into_batches
from eyespot.client.index_client import RemoteCollectionEditor
from eyespot.client.transport import HttpTransport, encode_image_base64, to_image_list
from serving.collection.results import Hit

MAX_HITS_PER_REQUEST, PAGE_SIZE = 10_000, 1000
_JSON_KEYS = {"with_labels": "with", "without_labels": "without"}


class Client:
    """A served model. Its methods take and return the same types as those of a loaded model."""

    def __init__(self, transport: HttpTransport, write_transport: HttpTransport) -> None:
        self._transport, self._write_transport = transport, write_transport

    def info(self) -> dict[str, Any]:
        """Fetch the current response of `GET /v1/model`.

        Returns:
            A dict with the item count, the columns, the server's limits and other metadata.
        """
        return self._transport("GET", "model")

    @property
    def labels(self) -> list[str]:
        return self.info()["labels"]

    @property
    def spaces(self) -> list[str]:
        return self.info()["spaces"]

    @cached_property
    def index(self) -> RemoteCollectionEditor:
        """The editor of the server's collection: `add`, `upsert`, `relabel` and `remove`."""
        return RemoteCollectionEditor(self._write_transport)

    def encode(self, images: Any) -> np.ndarray:
        """Encode images as latent codes.

        Args:
            images: One image or several: paths, file contents or arrays.

        Returns:
            An (n, 4, 10) float32 array, finest level first.

        Raises:
            UserError: An image is unreadable, or the request fails.
        """
        return self._fetch_array("encode", "codes", images).reshape(
            -1, LEVEL_COUNT, CODES_PER_LEVEL
        )

    def classify(self, images: Any) -> np.ndarray:
        """Compute each image's probability for every label.

        Args:
            images: One image or several: paths, file contents or arrays.

        Returns:
            An (n, len(labels)) float32 array. The row of a blank or out-of-distribution image is
            NaN, and a `DoubtfulImage` warning says why.

        Raises:
            UserError: An image is unreadable, or the request fails.
        """
        scores = self._fetch_array("classify", "probabilities", images)
        return scores if len(scores) else scores.reshape(0, len(self.labels))

    def embed(self, images: Any, space: str | None = None) -> np.ndarray:
        """Compute the vectors that `search` compares.

        Args:
            images: One image or several: paths, file contents or arrays.
            space: One of `client.spaces`, or None for the default.

        Returns:
            An (n, d) float32 array.

        Raises:
            UserError: An image is unreadable, `space` is unknown, or the request fails.
        """
        return self._fetch_array("embed", "vectors", images, space=space)

    def search(self, image: Any = None, k: int = 10, **options: Any) -> list[Hit]:
        """Search the server's collection.

        Args:
            image: The query image, if any.
            k: The number of hits.
            **options: The options of `model.search`. `item=ID` queries with a stored item instead
                of an image.

        Returns:
            Up to `k` hits, best first.

        Raises:
            UserError: The query is invalid, or the request fails.
        """
        return self._parse_hits(self._transport("POST", "search", _build_query(image, k, options)))

    def search_many(self, images: Any, k: int = 10, **options: Any) -> list[list[Hit]]:
        """Run `search` for each image with the same options, in batched requests.

        Args:
            images: The query images.
            k: The number of hits per image.
            **options: The options of `model.search`.

        Returns:
            A list of hits for each image.

        Raises:
            UserError: A query is invalid, or a request fails.
        """
        hits_per_query = max(1, k + options.get("offset", 0))
        batch_size = min(MAX_REQUEST_IMAGES, max(1, MAX_HITS_PER_REQUEST // hits_per_query))
        queries = (_build_query(image, k, options) for image in to_image_list(images))
        batches = split_into_batches(queries, batch_size)
        responses = (
            self._transport("POST", "search/batch", {"queries": batch}) for batch in batches
        )
        return [
            self._parse_hits(result) for response in responses for result in response["results"]
        ]

    def items(self, where: str | Sequence[str] = ()) -> Iterator[dict[str, Any]]:
        """Iterate over the collection's items in order, fetching one page at a time.

        Args:
            where: One filter expression or several, such as "year>=2019".

        Returns:
            An iterator of dicts with each item's id, file and columns.

        Raises:
            UserError: `where` is a mapping or is invalid, or a request fails.
        """
        if isinstance(where, Mapping):
            raise UserError('`where` must be a string such as "site=north", or a list of strings.')
        after = -1
        while after is not None:
            query = urlencode({"where": where, "after": after, "limit": PAGE_SIZE}, doseq=True)
            page = self._transport("GET", f"items?{query}")
            yield from page["items"]
            after = page["next"]

    def item(self, id: str) -> dict[str, Any]:
        """Fetch everything that is stored about one item.

        Args:
            id: The item's id.

        Returns:
            The response of `GET /v1/items/ID`, as a dict.

        Raises:
            UserError: `id` is unknown, or the request fails.
        """
        return self._transport("GET", f"items/{quote(str(id), safe='')}")

    def thumbnail(self, id: str) -> bytes:
        """Fetch an item's thumbnail.

        Args:
            id: The item's id.

        Returns:
            The bytes of a JPEG file.

        Raises:
            UserError: `id` is unknown, or the request fails.
        """
        return self._transport.request_bytes("GET", f"items/{quote(str(id), safe='')}/thumbnail")

    def _fetch_array(self, route: str, field: str, images: Any, **options: object) -> np.ndarray:
        """Post `images` to `route` in batches, and stack each response's `field` as float32."""
        rows = []
        entries = ({"image": encode_image_base64(image)} for image in to_image_list(images))
        for batch in split_into_batches(entries):
            body = {"images": [entry["image"] for entry in batch]} | options
            response = self._transport("POST", route, body)
            rows += _emit_warnings(response)[field]
        return np.array(rows, np.float32)

    @staticmethod
    def _parse_hits(response: dict) -> list[Hit]:
        """Parse hits whose JSON values are the fields of `Hit`, followed by the column values."""
        names = [field.name for field in fields(Hit)][:-1]
        rows = ([*hit.values()] for hit in _emit_warnings(response)["hits"])
        return [
            Hit(
                **dict(zip(names, row, strict=False)),
                columns=dict(zip(response["columns"], row[len(names) :], strict=True)),
            )
            for row in rows
        ]


def _build_query(image: Any, k: int, options: dict[str, Any]) -> dict:
    body: dict = {"k": k} | ({} if image is None else {"image": encode_image_base64(image)})
    for name, value in options.items():
        value = str(value) if name == "item" and value is not None else value
        is_single_label = name in _JSON_KEYS and isinstance(value, str)
        body[_JSON_KEYS.get(name, name)] = [value] if is_single_label else value
    return body


def _emit_warnings(response: dict) -> dict:
    """Emit the response's warnings as `DoubtfulImage`, and return the response."""
    for text in response["warnings"]:
        warnings.warn(text, DoubtfulImage, stacklevel=4)
    return response
