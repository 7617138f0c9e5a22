"""Edit a served model's collection over HTTP."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from catalog.runtime.errors import UnreadableImageError, UserError, format_skipped_files
from eyespot.client.batching import split_into_batches
from eyespot.client.transport import HttpTransport, encode_image_base64, to_image_list
from serving.collection.results import EditResult

MAX_IDS_PER_REQUEST = 1000


class RemoteCollectionEditor:
    """The remote counterpart of `model.index`.

    Each request, of up to 64 images, is atomic and idempotent. After an error, repeat the call.
    """

    def __init__(self, transport: HttpTransport) -> None:
        self._transport = transport

    def add(
        self, images: Any, labels: Any = None, id_column: str | None = None, **own: Any
    ) -> EditResult:
        """Add images to the server's collection, as `model.index.add` does.

        Args:
            images: A directory or URL, or images as `encode` takes them.
            labels: The path or URL of a label table for a directory or URL.
            id_column: A column of ids. Each row is joined to the images whose names contain its id.
            **own: Either `ids_from`, the table's column of item ids, or `ids` and `columns`, with
                one entry per image.

        Returns:
            The item count, and what was added, replaced or relabelled.

        Raises:
            UserError: The arguments conflict, or a request fails.
        """
        return self._send_requests(
            "POST", self._build_request_bodies(images, labels, id_column, **own)
        )

    def upsert(
        self, images: Any, labels: Any = None, id_column: str | None = None, **own: Any
    ) -> EditResult:
        """Add images, fully replacing items with the same ids, as `model.index.upsert` does.

        Args:
            images: A directory or URL, or images as `encode` takes them.
            labels: The path or URL of a label table for a directory or URL.
            id_column: A column of ids. Each row is joined to the images whose names contain its id.
            **own: Either `ids_from`, or `ids` and `columns`, as for `client.index.add`.

        Returns:
            The item count, and what was added, replaced or relabelled.

        Raises:
            UserError: The arguments conflict, or a request fails.
        """
        return self._send_requests(
            "PUT", self._build_request_bodies(images, labels, id_column, **own)
        )

    def relabel(self, columns: Mapping[str, Mapping[str, object]]) -> EditResult:
        """Set column values of existing items, as `model.index.relabel` does.

        Args:
            columns: New values by item id, as in {id: {"site": "north"}}. None clears a value.

        Returns:
            The item count, and the number of items `relabelled`.

        Raises:
            UserError: An id is unknown, or a request fails.
        """
        items = ({"id": id, "columns": dict(values)} for id, values in columns.items())
        return self._send_requests(
            "PATCH", ({"items": batch} for batch in split_into_batches(items, MAX_IDS_PER_REQUEST))
        )

    def remove(self, ids: str | Iterable[str]) -> EditResult:
        """Remove items. Unknown ids are ignored, because a request may be a retry.

        Args:
            ids: One item id or several.

        Returns:
            The item count, and the ids that were actually `removed`.

        Raises:
            UserError: A request fails.
        """
        from serving.collection.write.arguments import list_ids

        id_list = [*map(str, list_ids(ids))]
        starts = range(0, len(id_list), MAX_IDS_PER_REQUEST)
        return self._send_requests(
            "DELETE", ({"ids": id_list[start : start + MAX_IDS_PER_REQUEST]} for start in starts)
        )

    def _send_requests(self, method: str, bodies: Iterable[dict]) -> EditResult:
        """Send each body to /v1/items with the HTTP `method`, and merge the responses."""
        responses = [self._transport(method, "items", body) for body in bodies]

        def concatenate_field(field: str) -> list[str]:
            return [value for response in responses for value in response[field]]

        _log_warnings(dict.fromkeys(concatenate_field("warnings")))
        return EditResult(
            (responses[-1] if responses else self._transport("GET", "model"))["items"],
            concatenate_field("added"),
            concatenate_field("removed"),
            sum(response["relabelled"] for response in responses),
            tuple(concatenate_field("replaced")),
            tuple(concatenate_field("ids")),
        )

    def _build_request_bodies(
        self,
        images: Any,
        labels: Any,
        id_column: str | None,
        ids_from: str | None = None,
        ids: Any = None,
        columns: Any = None,
    ) -> Iterable[dict]:
        from serving.collection.write.arguments import broadcast_arguments

        is_path = isinstance(images, str | os.PathLike)
        has_values = ids is not None or columns is not None
        if by_name := bool(labels or id_column or ids_from or (is_path and not has_values)):
            if has_values or not is_path:
                raise UserError(
                    "Pass a directory or URL with a table, or images with `ids` and `columns`."
                )
            bodies = self._read_source_items(images, labels, id_column, ids_from)
        else:
            image_list = to_image_list(images)
            bodies = (
                {"image": encode_image_base64(image), "id": id, "columns": dict(values)}
                | ({"file": Path(image).name} if isinstance(image, str | os.PathLike) else {})
                for image, id, values in zip(
                    image_list, *broadcast_arguments(len(image_list), ids, columns), strict=True
                )
            )
        return ({"items": batch, "by_name": by_name} for batch in split_into_batches(bodies))

    def _read_source_items(
        self, images: Any, table: Any, id_column: str | None, ids_from: str | None
    ) -> Iterator[dict]:
        """Yield one request item per readable image; log the files that are skipped.

        A label that comes from a subdirectory's name is sent as a column value.
        """
        import pyarrow as pa

        from catalog.labels.label_matrix import LabelColumn
        from catalog.labels.text import normalise_header
        from catalog.sources.factory import open_source
        from serving.collection.write.arguments import extract_ids, read_new_items

        model_info = self._transport("GET", "model")
        label_columns = [LabelColumn(**column) for column in model_info["label_columns"]]
        source, text_columns = open_source(images), [ids_from] if ids_from else []
        dataset = read_new_items(source, table, id_column, label_columns, False, None, text_columns)
        # Reread as text what the server stores as text; otherwise "1.10" would become "1.1".
        float_columns = (
            field.name for field in dataset.items.columns.schema if field.type == pa.float64()
        )
        shared_columns = (name for name in float_columns if name in model_info["columns"])
        if misread_columns := [name for name in shared_columns if self._is_text_column(name)]:
            dataset = read_new_items(
                source, table, id_column, label_columns, False, None, text_columns + misread_columns
            )
        items, labels = dataset.items, dataset.items.labels
        skipped: list[tuple[str, str]] = [*dataset.skipped]
        _log_warnings(dataset.warnings)
        rows = items.columns.to_pylist() or [{} for _ in range(len(items))]
        headings = {*map(normalise_header, items.columns.column_names)}
        for row, label in zip(*labels.present.nonzero(), strict=True):
            name = label_columns[labels.column_indices[label]].name
            if normalise_header(name) not in headings:
                rows[row].setdefault(name, labels.names[label])
        ids = extract_ids(items, ids_from) if ids_from else [None] * len(items)
        id_and_row = dict(zip(items.files, zip(ids, rows, strict=True), strict=True))
        for file, load_photo in source.iter_photos(items.files):
            try:
                image = encode_image_base64(load_photo().data)
            except UnreadableImageError as error:
                skipped.append((file, error.reason))
            else:
                id, row_values = id_and_row[file]
                yield {"image": image, "file": file, "id": id, "columns": row_values}
        _log_warnings([f"Skipped: {format_skipped_files(skipped)}."] if skipped else [])

    def _is_text_column(self, column: str) -> bool:
        """Return whether the server stores `column` as text, judging by one non-empty value."""
        page = self._transport("GET", f"items?{urlencode({'where': f'{column}!=', 'limit': 1})}")
        return any(isinstance(item["columns"][column], str) for item in page["items"])


def _log_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        logging.getLogger(__name__).warning("%s", warning)
