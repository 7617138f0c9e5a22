"""Validate the ids, column values and label table of an edit. The HTTP client uses this too."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Integral
from pathlib import Path

from catalog.labels.items import Items, SkippedFile
from catalog.labels.label_matrix import LabelColumn
from catalog.runtime.errors import UserError, format_list, make_unknown_name_error
from catalog.runtime.urls import PathOrUrl
from catalog.sources.dataset import LoadedItems, read_ground_truth, read_items_without_table
from catalog.sources.source import ImageSource

ItemIds = str | int | Sequence[str | int | None]
ColumnValues = Mapping[str, object]
"""By column name: text, a number, a bool, a list of tags, or None for a missing value."""
MAX_ID_LENGTH = 256
_INVALID_ID = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]|^\s|\s$|(^|/)\.{0,2}(/|$)|/thumbnail$")
"""An id must be usable as the end of a URL path."""


def parse_id(value: object) -> str:
    """Return `value` as a string. Raise UserError unless it is a string or an integer."""
    if isinstance(value, bool) or not isinstance(value, str | Integral):
        raise UserError(f"An id must be text or an integer, not {value!r:.80}.")
    return str(value)


def list_ids(ids: object) -> list:
    """Return one id or an iterable of ids as a list."""
    return [*ids] if isinstance(ids, Iterable) and not isinstance(ids, str) else [ids]


def _validate_ids(values: Iterable[object]) -> list[str]:
    """Return `values` as unnormalised strings. Raise UserError if one is invalid or repeated."""
    ids = [*map(parse_id, values)]
    for item_id in ids:
        if len(item_id) > MAX_ID_LENGTH or _INVALID_ID.search(item_id):
            raise UserError(
                f"{item_id!r:.300} cannot be an id. An id has 1 to {MAX_ID_LENGTH} characters, no "
                "control characters, no leading or trailing space, and no part between slashes "
                "that is empty, . or .., and does not end in /thumbnail."
            )
    if duplicates := [repr(item_id) for item_id, count in Counter(ids).items() if count > 1]:
        raise UserError(
            f"Several images have the id {format_list(duplicates)}. Ids must be unique."
        )
    return ids


def extract_ids(items: Items, column_name: str) -> list[str]:
    """Return the ids in the column `column_name`, where "file" means the file names.

    Raise UserError if the column is unknown, or an id is missing, invalid or repeated.
    """
    names = items.columns.column_names
    if column_name not in (*names, "file"):
        raise make_unknown_name_error("column", column_name, [*names, "file"])
    values = items.columns[column_name].to_pylist() if column_name in names else [*items.files]
    if files := [items.files[row] for row, value in enumerate(values) if value is None]:
        raise UserError(
            f"The column {column_name!r} has no id for {format_list(files)}. Every image needs one."
        )
    return _validate_ids(values)


def broadcast_arguments(
    image_count: int, ids: ItemIds | None, columns: ColumnValues | Sequence[ColumnValues] | None
) -> tuple[list[str | None], list[ColumnValues]]:
    """Return an optional id and a mapping of column values for each of `image_count` images.

    A single mapping in `columns` applies to every image. Raise UserError if the lengths differ.
    """
    id_list = [None] * image_count if ids is None else list_ids(ids)
    columns = {} if columns is None else columns
    rows = [columns] * image_count if isinstance(columns, Mapping) else [*columns]
    if not image_count == len(id_list) == len(rows):
        raise UserError(
            f"There are {image_count:,} images, {len(id_list):,} ids and {len(rows):,} sets of "
            "columns. Pass one id and one set of columns per image."
        )
    if invalid_rows := [row for row in rows if not isinstance(row, Mapping)]:
        raise UserError(f"An item's columns must map names to values, not {invalid_rows[0]!r:.80}.")
    valid_ids = iter(_validate_ids(item_id for item_id in id_list if item_id is not None))
    return [None if item_id is None else next(valid_ids) for item_id in id_list], rows


def read_new_items(
    images: Path | ImageSource,
    table: PathOrUrl | None,
    id_column: str | None,
    label_columns: Sequence[LabelColumn],
    require_labels: bool,
    files: list[str] | None = None,
    text_columns: Collection[str] = (),
) -> LoadedItems:
    """Read the items of `images`, with labels encoded in the model's `label_columns`.

    With a `table`, `files` replaces the listing of `images`. `text_columns` are not parsed as
    numbers. Raise UserError if `id_column` is given without a `table`.
    """
    if table:
        listing = (files, list[SkippedFile]()) if files else None
        return read_ground_truth(
            images, table, label_columns, id_column or "", listing, require_labels, text_columns
        )
    if id_column:
        raise UserError(f"The id column {id_column!r} needs a table. Pass one with --labels.")
    return read_items_without_table(images, label_columns, text_columns)
