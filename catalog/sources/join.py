"""Join a table to the images, and derive their labels, groups and splits from it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from catalog.labels.column import CategoricalColumn, factorise_codes
from catalog.labels.items import Items
from catalog.labels.label_matrix import LabelMatrix
from catalog.labels.specimens import merge_groups_by_key, read_specimen_keys
from catalog.labels.splits import (
    UNASSIGNED_SPLIT,
    assign_group_splits,
    encode_splits,
    list_split_columns,
    parse_split_name,
)
from catalog.labels.strings import StringArray
from catalog.labels.tables import TextTable
from catalog.labels.type_inference import (
    ParsedLabelColumn,
    detect_label_column,
    infer_decimal_marks,
    infer_typed_array,
    parse_label_column,
)
from catalog.runtime.errors import UserError, format_list
from catalog.sources.conflict_resolution import NO_ROW
from catalog.sources.id_matching import infer_id_column, match_rows_by_id
from catalog.sources.name_matching import (
    infer_file_column,
    match_rows_by_name,
    match_rows_by_object,
)
from catalog.sources.path_labels import infer_splits_from_paths

MAX_CASE_CHECK_CATEGORIES = 50
WEBDATASET_CLASS_COLUMN = "cls"
_POSITIVE_ONLY_MESSAGE = (
    "Column {!r} cannot be a label, because it has no negative examples. An empty value means "
    "unknown; write 0 for no."
)
_FOOTER_PATTERN = r"(?is:|((grand |sub)?totals?|sum|mean|average|count)\b.*)"


@dataclass(frozen=True)
class JoinedTable:
    """A table, and the row of it that describes each image."""

    table: TextTable
    key_column: str
    """The column of file names, or of specimen ids if `is_joined_by_id`."""
    is_joined_by_id: bool
    row_indices: np.ndarray
    """(images,) row index, or NO_ROW."""
    shard_splits: np.ndarray | None = None
    """(images,) split codes that the shards declare, if `table` is a file with no split."""

    def get_column(self, column_name: str) -> CategoricalColumn:
        """Return one value per image. The index NO_ROW (-1) gives an empty value."""
        return self.table.columns[column_name].take(self.row_indices)


def join_table(
    table: TextTable,
    files: StringArray,
    directory: Path,
    id_column: str,
    warnings: list[str],
    object_numbers: Sequence[int] = (),
) -> JoinedTable:
    """Match the rows of `table` to `files`, which are relative to `directory`.

    The key is `id_column`, or else an inferred file name column, or else an inferred id column.
    `object_numbers`, if any, is parallel to `files`. Footer rows of `table` are cleared in place.
    """
    file_column = None if id_column else infer_file_column(table, files, warnings)
    key_column = file_column or (
        table.require_column_name(id_column)
        if id_column
        else infer_id_column(table, files, warnings)
    )

    def match_rows(table: TextTable, files: StringArray) -> np.ndarray:
        if not file_column:
            return match_rows_by_id(table, key_column, files, warnings)
        return match_rows_by_name(table, key_column, files, directory, warnings)

    rows = (
        match_rows_by_object(table, files, object_numbers, match_rows)
        if len(object_numbers)
        else match_rows(table, files)
    )
    # A totals row would make a binary column look like counts.
    keys = table.columns[key_column]
    is_footer = keys.categories.fullmatch_regex(_FOOTER_PATTERN)[keys.codes]
    is_footer[rows[rows != NO_ROW]] = False
    if is_footer.any():
        data_rows = np.where(is_footer, NO_ROW, np.arange(len(keys)))
        for header in table.columns:
            table.columns[header] = table.columns[header].take(data_rows)
    return JoinedTable(table, key_column, not file_column, rows)


def select_label_columns(
    joined: JoinedTable,
    requested_columns: Sequence[str],
    reserved_columns: set[str],
    warnings: list[str],
) -> dict[str, ParsedLabelColumn]:
    """Parse `requested_columns`, or else detect the label columns outside `reserved_columns`.

    The whole table is used, so that a column's type does not depend on which images are present.
    """
    table = joined.table
    if requested_columns:
        headers = map(table.require_column_name, requested_columns)
        columns = {header: parse_label_column(header, table.columns[header]) for header in headers}
        if names := [header for header, column in columns.items() if column.is_positive_only]:
            raise UserError(_POSITIVE_ONLY_MESSAGE.format(names[0]))
        return columns
    reserved_columns = reserved_columns | {joined.key_column, *list_split_headers(table)}
    label_columns, other_columns = {}, []
    for header, values in table.columns.items():
        if header not in reserved_columns:
            is_class_sidecar = header.rpartition(".")[2] == WEBDATASET_CLASS_COLUMN
            parser = parse_label_column if is_class_sidecar else detect_label_column
            label_column = parser(header, values)
            if label_column and label_column.is_positive_only:
                warnings.append(_POSITIVE_ONLY_MESSAGE.format(header))
            if label_column and not label_column.is_positive_only:
                label_columns[header] = label_column
            else:
                other_columns.append(header)
    warnings.append(
        f"Columns of {table.name} used as labels: {format_list(label_columns, 20) or 'none'}. "
        + (f"Kept, but not as labels: {format_list(other_columns, 20)}. " if other_columns else "")
        + "Override this with --label-column."
    )
    return label_columns


def build_items(
    files: StringArray,
    joined: JoinedTable,
    labels: LabelMatrix,
    group_column: str,
    warnings: list[str],
    text_columns: Collection[str] = (),
    specimen_columns: Sequence[str] = (),
) -> Items:
    """Combine `files` and `labels` with the table's typed columns, groups and splits.

    The key, group and label columns and `text_columns` are never parsed as fractional numbers.
    Images with equal values in `specimen_columns`, an id column and its scopes, share a group.
    """
    groups = _assign_groups(files, joined, group_column)
    if specimen_columns:
        groups = merge_groups_by_key(
            groups, read_specimen_keys(specimen_columns, joined.get_column)
        )
    declared_splits = _read_splits(files, joined, warnings)
    split = assign_group_splits(declared_splits, groups)
    is_moved = (declared_splits != split.codes) & (declared_splits != UNASSIGNED_SPLIT)
    if moved_files := files.filter(is_moved):
        warnings.append(
            "Some groups had images in two splits. To prevent leakage, these images moved to their "
            f"group's test or validation split ({len(moved_files):,}): {format_list(moved_files)}."
        )
    role_columns = {joined.key_column, group_column, *(column.name for column in labels.columns)}
    role_columns.update(specimen_columns[:1])
    columns, decimal_marks = {}, infer_decimal_marks(joined.table, role_columns)
    case_warnings: list[str] = []
    for header in joined.table.columns:
        if joined.is_joined_by_id or header != joined.key_column:
            values = joined.get_column(header)
            is_categorical = header in role_columns or header in text_columns
            columns[header] = infer_typed_array(
                header, values, is_categorical, warnings, decimal_marks
            )
            # A report may test any column with few categories, not only the label columns.
            if header not in role_columns and len(values.categories) <= MAX_CASE_CHECK_CATEGORIES:
                case_warnings += parse_label_column(header, values).case_warnings
    warnings += case_warnings
    return Items(files, labels, pa.table(columns), groups, split)


def _assign_groups(files: StringArray, joined: JoinedTable, header: str) -> np.ndarray:
    """Return (files,) group ids.

    An image's key is its case-folded value in the column `header`, or else its row if the table
    is joined by id, or else its file name.
    """
    values = joined.get_column(header) if header else CategoricalColumn.create_empty(len(files))
    by_row = ~values.non_empty_mask & (joined.row_indices != NO_ROW) & joined.is_joined_by_id
    by_name = ~values.non_empty_mask & ~by_row
    values, names = values.rename_categories(values.categories.fold_case()), files.filter(by_name)
    keys, name_offset = values.codes.copy(), len(values.categories) + len(joined.table.row_numbers)
    keys[by_row] = len(values.categories) + joined.row_indices[by_row]
    # A group's value may be the file name of another image, which then joins that group.
    group_codes = names.find_indices_in(values.categories)
    keys[by_name] = np.where(
        group_codes >= 0, group_codes, name_offset + names.compute_dense_ranks()
    )
    return factorise_codes(keys, name_offset + len(names))[1].astype(np.int64)


def list_split_headers(table: TextTable) -> list[str]:
    """Return the names of the columns of `table` that declare splits."""
    return list_split_columns({name: column.categories for name, column in table.columns.items()})


def read_table_splits(joined: JoinedTable, warnings: list[str]) -> np.ndarray:
    """Return (files,) codes from the table's split column, or UNASSIGNED_SPLIT.

    Raise UserError if a value is not a split, or if several split columns disagree.
    """
    table, splits = joined.table, np.full(len(joined.row_indices), UNASSIGNED_SPLIT, np.int8)
    for index, header in enumerate(headers := list_split_headers(table)):
        values = table.columns[header]
        if invalid := next((v for v in values.categories if v and not parse_split_name(v)), ""):
            raise UserError(
                f"Row {table.row_numbers[values.index(invalid)]} of {table.name} has the split "
                f"{invalid!r}. Write train, validation or test, or rename the column."
            )
        column = joined.get_column(header)
        codes = encode_splits(map(parse_split_name, column.categories))[column.codes]
        if index and (codes != splits).any():
            raise UserError(
                f"The columns {headers[0]!r} and {header!r} of {table.name} give different splits. "
                "Name only the one to use 'split'."
            )
        splits = codes
    if headers and not table.find_column_name("split"):
        warnings.append(f"Using column {headers[0]!r} of {table.name} as the split.")
    return splits


def _read_splits(files: StringArray, joined: JoinedTable, warnings: list[str]) -> np.ndarray:
    """Return (files,) split codes from the table, the shards or the paths, or UNASSIGNED_SPLIT."""
    splits = joined.shard_splits
    if splits is None:
        splits = read_table_splits(joined, warnings)
    path_splits = infer_splits_from_paths(files)
    if (path_splits[splits == UNASSIGNED_SPLIT] != UNASSIGNED_SPLIT).any():
        warnings.append("Where the table gives no split, train and test directories decide it.")
    return np.where(splits == UNASSIGNED_SPLIT, path_splits, splits)
