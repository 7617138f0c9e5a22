"""Read an image source and its labels as `Items`, without decoding any image."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from pydantic import field_serializer

from catalog.labels.column import CategoricalColumn
from catalog.labels.encoding import build_label_matrix, encode_label_column, encode_labels
from catalog.labels.items import TRAIN, Items, SkippedFile, SplitArray
from catalog.labels.label_matrix import LabelColumn, LabelMatrix
from catalog.labels.specimens import count_repeats, infer_specimen_columns, read_specimen_keys
from catalog.labels.splits import SPLIT_HEADER_PATTERN
from catalog.labels.strings import StringArray
from catalog.labels.tables import convert_arrow_table, read_table
from catalog.labels.text import normalise_header
from catalog.labels.type_inference import (
    infer_decimal_marks,
    infer_typed_array,
    join_space_separated_tags,
)
from catalog.runtime.errors import UserError, format_list
from catalog.runtime.settings import Settings
from catalog.runtime.urls import PathOrUrl, redact_urls
from catalog.sources.conflict_resolution import NO_ROW
from catalog.sources.factory import fetch_table_file, open_source
from catalog.sources.join import (
    JoinedTable,
    build_items,
    join_table,
    list_split_headers,
    read_table_splits,
    select_label_columns,
)
from catalog.sources.path_labels import (
    DIRECTORY_LABEL_COLUMN,
    build_items_from_paths,
    match_directory_labels,
)
from catalog.sources.source import ImageSource, ensure_source

_HUGGING_FACE_LABEL_FILES = "metadata.jsonl", "metadata.csv", "metadata.parquet"
SHARD_TABLE_NAME = "the shards' table"
FileSelection = tuple[Sequence[str], list[SkippedFile]]
"""The files of a source to use, and those that were skipped."""


class LabelSettings(Settings):
    """Where the labels come from, and the role of each table column."""

    table: str = ""
    """A CSV, TSV, xlsx, Parquet, JSONL or COCO file or URL. Replaces subdirectory or sidecar
    labels."""
    columns: tuple[str, ...] = ()
    """The label columns. If empty, columns that look like classes are used."""
    group_column: str = ""
    """Images with the same value in this column stay in one split. If empty, a specimen id column
    is used, if there is one."""
    group_duplicates: bool = True
    """Count detected duplicates and repeated photographs as one specimen in splits and tests."""
    id_column: str = ""
    """Matches a row to every image whose name contains this column's value, and groups them."""
    batch_column: str = ""
    """A known batch, such as the museum or the day. Not a label; statistics adjust for it."""

    @field_serializer("table")
    def _redact_table_url(self, table: str) -> str:
        """Remove credentials, since settings are stored and logged in their serialised form."""
        return redact_urls(table)


@dataclass(frozen=True)
class LoadedItems:
    """The items of a source, with the skipped files and the warnings from reading it."""

    items: Items
    skipped: list[SkippedFile]
    warnings: list[str]
    """Messages for the user about everything that was inferred or ignored."""


def read_items(
    images: PathOrUrl | ImageSource,
    settings: LabelSettings,
    selection: FileSelection | None = None,
    object_numbers: Sequence[int] = (),
) -> LoadedItems:
    """Read the items to train on, with labels from a table, from shards or from subdirectories.

    `selection` restricts the source to those files. With `object_numbers`, it lists a file once
    per object, parallel to the numbers. Raise UserError if a column in `settings` is missing or
    a requested label column is empty.
    """
    source, files, skipped, warnings = _list_source(images, selection)
    id_column = settings.id_column
    role_columns = filter(None, [settings.group_column, id_column, settings.batch_column])
    requested = [*settings.columns, *role_columns]
    if not settings.table and source.table is None:
        if requested:
            raise UserError(f"Column {requested[0]!r} requires a table. Pass one with --labels.")
        for name in _HUGGING_FACE_LABEL_FILES:
            if source.is_local and Path(source.name, name).is_file():
                warnings.append(f"{name} is not read. To use its labels, pass it with --labels.")
        return LoadedItems(build_items_from_paths(files, warnings), skipped, warnings)
    joined = _read_and_join(
        source, files, settings.table, requested, id_column, warnings, object_numbers
    )
    group = joined.table.require_column_name(settings.group_column) if settings.group_column else ""
    batch = joined.table.require_column_name(settings.batch_column) if settings.batch_column else ""
    for name, values in joined.table.columns.items():
        joined.table.columns[name] = join_space_separated_tags(name, values, warnings)
    specimen_columns = (
        [] if group else _infer_repeated_specimens(joined, settings.columns, warnings)
    )
    reserved_columns = {group, batch, *specimen_columns[:1]}
    label_columns = select_label_columns(joined, settings.columns, reserved_columns, warnings)
    columns = {name: (joined.get_column(name), column) for name, column in label_columns.items()}
    labels = encode_labels(len(files), columns, warnings)
    empty_columns = sorted(label_columns.keys() - {column.name for column in labels.columns})
    if empty_columns and settings.columns:
        raise UserError(f"Column {empty_columns[0]!r} is empty for every image. Choose another.")
    if empty_columns:
        warnings.append(f"Empty for every image, so not labels: {format_list(empty_columns)}.")
    if not (settings.table or labels.columns):
        labels = build_items_from_paths(files, warnings).labels
    items = build_items(files, joined, labels, group, warnings, specimen_columns=specimen_columns)
    return LoadedItems(items, skipped, warnings)


def _infer_repeated_specimens(
    joined: JoinedTable, label_names: Sequence[str], warnings: list[str]
) -> list[str]:
    """Return the inferred specimen columns, or [] if they group no images.

    A column in `label_names` is not used, because its classes must occur in every split.
    """
    label_headers = {joined.table.find_column_name(name) for name in label_names}
    headers = [header for header in joined.table.columns if header not in label_headers]
    columns = infer_specimen_columns(headers, joined.get_column)
    if columns[:1] in ([], [joined.key_column]) or not count_repeats(
        read_specimen_keys(columns, joined.get_column)
    ):
        return []
    warnings.append(
        f"Images with the same {' and '.join(map(repr, columns))} count as one specimen in splits "
        "and tests. Override this with --group-column."
    )
    return columns


def read_ground_truth(
    images: PathOrUrl | ImageSource,
    table: PathOrUrl | None,
    columns: Sequence[LabelColumn],
    id_column: str = "",
    selection: FileSelection | None = None,
    require_labels: bool = True,
    text_columns: Collection[str] = (),
) -> LoadedItems:
    """Read labels from `table`, or else from the source, encoded as a trained model's `columns`.

    `text_columns` are never parsed as fractional numbers. With `require_labels`, raise UserError
    if the table has none of `columns`.
    """
    source, files, skipped, warnings = _list_source(images, selection)
    names = [column.name for column in columns]
    use_directories = not table and DIRECTORY_LABEL_COLUMN in names
    if use_directories and source.table is None and not id_column:
        items = build_items_from_paths(files, [])
        items = replace(items, labels=_encode_directory_labels(files, columns, warnings))
        return LoadedItems(items, skipped, warnings)
    joined = _read_and_join(source, files, table, [*names, id_column], id_column, warnings)
    headers = [joined.table.find_column_name(name) for name in names]
    for column, header in zip(columns, headers, strict=True):
        if header and not column.exclusive:
            tags = [label.removeprefix(f"{column.name}=") for label in column.labels]
            values = joined.table.columns[header]
            joined.table.columns[header] = join_space_separated_tags(header, values, warnings, tags)
    if use_directories and not any(headers):
        labels = _encode_directory_labels(files, columns, warnings)
    elif require_labels and names and not any(headers):
        raise UserError(
            f"{joined.table.name} has none of the model's label columns ({format_list(names, 10)})"
            f"; it has {format_list(joined.table.columns, 10)}. Rename its columns to match."
        )
    else:
        labels = _encode_table_labels(joined, columns, headers, warnings)
    items = build_items(
        files, joined, labels, "", warnings, [*text_columns, *filter(None, headers)]
    )
    return LoadedItems(items, skipped, warnings)


def _encode_table_labels(
    joined: JoinedTable,
    columns: Sequence[LabelColumn],
    headers: list[str | None],
    warnings: list[str],
) -> LabelMatrix:
    """Encode the table's column `headers[i]` as `columns[i]`. None gives unknown labels."""
    image_count, pairs = len(joined.row_indices), list(zip(columns, headers, strict=True))
    if missing_columns := [column.name for column, header in pairs if not header]:
        warnings.append(
            f"{joined.table.name} lacks these columns, so their labels are unknown: "
            f"{format_list(missing_columns)}."
        )
    encoded_columns = [
        encode_label_column(
            column,
            joined.get_column(header) if header else CategoricalColumn.create_empty(image_count),
            warnings,
        )
        for column, header in pairs
    ]
    return build_label_matrix(image_count, columns, encoded_columns)


def read_metadata_columns(
    images: Path | ImageSource,
    files: Sequence[str],
    table: PathOrUrl | None,
    warnings: list[str],
    object_numbers: Sequence[int] = (),
) -> pa.Table:
    """Return the typed columns of `table`, or else of the shards, with one row per file."""
    source = ensure_source(images)
    joined = _read_and_join(source, StringArray(files), table, [], "", warnings, object_numbers)
    names = (name for name in joined.table.columns if name != joined.key_column)
    marks = infer_decimal_marks(joined.table, [joined.key_column])
    return pa.table(
        {
            name: infer_typed_array(name, joined.get_column(name), False, warnings, marks)
            for name in names
        }
    )


def read_items_without_table(
    images: PathOrUrl | ImageSource,
    columns: Sequence[LabelColumn],
    text_columns: Collection[str] = (),
) -> LoadedItems:
    """Read items with only the source's labels, encoded as a trained model's `columns`.

    A subdirectory counts as a label only if the model was trained with that label.
    """
    if (source := open_source(images)).table is not None:
        return read_ground_truth(
            source, None, columns, require_labels=False, text_columns=text_columns
        )
    _, files, skipped, warnings = _list_source(source, None)
    labels = _encode_directory_labels(files, columns, warnings)
    split = SplitArray.create_full(len(files), TRAIN)
    items = Items(files, labels, pa.table({}), np.arange(len(files)), split)
    return LoadedItems(items, skipped, warnings)


def _encode_directory_labels(
    files: StringArray, columns: Sequence[LabelColumn], warnings: list[str]
) -> LabelMatrix:
    """Encode subdirectory names as the directory label column. Other `columns` are unknown."""
    encoded_columns = []
    for column in columns:
        label_names = set(column.labels if column.name == DIRECTORY_LABEL_COLUMN else ())
        values = match_directory_labels(files, label_names)
        if classes := sorted(filter(None, values.categories)):
            warnings.append(f"Subdirectories used as labels: {format_list(classes, 20)}.")
        encoded_columns.append(encode_label_column(column, values, warnings))
    return build_label_matrix(len(files), columns, encoded_columns)


def _list_source(
    images: PathOrUrl | ImageSource, selection: FileSelection | None
) -> tuple[ImageSource, StringArray, list[SkippedFile], list[str]]:
    """Return (source, files, skipped, warnings). A `selection` avoids listing a directory again."""
    source = (
        ensure_source(images) if selection and isinstance(images, Path) else open_source(images)
    )
    files, skipped = selection or (source.files, [*source.skipped])
    return source, StringArray(files), skipped, [*source.warnings]


def _read_and_join(
    source: ImageSource,
    files: StringArray,
    table_location: PathOrUrl | None,
    expected_columns: list[str],
    id_column: str,
    warnings: list[str],
    object_numbers: Sequence[int] = (),
) -> JoinedTable:
    """Join `files` to the table at `table_location`, or else to the labels in the shards."""
    if table_location:
        with fetch_table_file(table_location) as path:
            table = read_table(path, expected_columns, warnings)
        if source.table is not None:
            warnings.append(f"Labels in the shards are ignored, because {table.name} is used.")
        joined = join_table(table, files, source.directory, id_column, warnings, object_numbers)
        if list_split_headers(table):
            return joined
        return replace(joined, shard_splits=_read_shard_splits(source, files, warnings))
    if source.table is None:
        raise UserError(f"{source.name} contains no labels. Pass a table with --labels.")
    names, file_header = source.table.column_names, "file"
    while file_header in names:
        file_header += "_"
    headers = [file_header if name == "file" else name for name in names]
    table = convert_arrow_table(SHARD_TABLE_NAME, source.table.rename_columns(headers), warnings)
    if id_column:
        return join_table(table, files, source.directory, id_column, warnings, object_numbers)
    # Row numbers start at 1 and omit blank rows. Index 0 stands for a file not in the source.
    rows = np.full(len(source) + 1, NO_ROW, np.int32)
    rows[np.asarray(table.row_numbers)] = np.arange(len(table.row_numbers), dtype=np.int32)
    file_rows = rows[1:] if files == source.files else rows[files.find_indices_in(source.files) + 1]
    return JoinedTable(table, "file", False, file_rows)


def _read_shard_splits(
    source: ImageSource, files: StringArray, warnings: list[str]
) -> np.ndarray | None:
    """Return the (files,) split codes in the shards, or None if they have no split column."""
    if source.table is None:
        return None
    headers = source.table.column_names
    if not (names := [h for h in headers if SPLIT_HEADER_PATTERN.fullmatch(normalise_header(h))]):
        return None
    source = replace(source, table=source.table.select(names))
    return read_table_splits(_read_and_join(source, files, None, [], "", []), warnings)
