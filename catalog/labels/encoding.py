"""Encode the raw values of label columns as a label matrix."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from catalog.labels.column import CategoricalColumn
from catalog.labels.label_matrix import LabelColumn, LabelMatrix
from catalog.labels.tag_lists import TagLists, parse_tag_lists
from catalog.labels.text import fold_width
from catalog.labels.type_inference import (
    ParsedLabelColumn,
    fold_label,
    is_boolean_text,
    parse_label_column,
)
from catalog.runtime.errors import UserError, format_list

MAX_LABELS = 10_000


class _EncodedColumn(NamedTuple):
    raw_values: CategoricalColumn
    """One value per image."""
    value_indices: np.ndarray
    label_indices: np.ndarray
    """Entry i assigns the column's label `label_indices[i]` to the category `value_indices[i]`."""


def encode_labels(
    row_count: int,
    parsed_columns: Mapping[str, tuple[Sequence[str], ParsedLabelColumn]],
    warnings: list[str],
) -> LabelMatrix:
    """Return the labels of `row_count` images, one label per distinct tag of each column.

    `parsed_columns` maps a column name to its raw values and their interpretation. A value that
    occurs in several columns is named COLUMN=VALUE. Append to `warnings`. Raise UserError if label
    names collide or their number exceeds MAX_LABELS.
    """
    raw_columns, tag_lists = {}, {}
    for name, (raw_values, parsed) in parsed_columns.items():
        raw_columns[name] = CategoricalColumn.from_values(raw_values)
        tag_lists[name] = _select_tag_lists(raw_columns[name], parsed)
    values: dict[str, Sequence[str]] = {
        name: [name]
        if parsed.kind == "flags" and raw_columns[name].non_empty_mask.any()
        else tag_lists[name].tags.categories
        for name, (_, parsed) in parsed_columns.items()
    }
    if (label_count := sum(map(len, values.values()))) > MAX_LABELS:
        largest_column = max(values, key=lambda name: len(values[name]))
        raise UserError(
            f"{label_count:,} labels exceed the limit of {MAX_LABELS:,}; {largest_column!r} has "
            f"{len(values[largest_column]):,}. Select fewer columns with --label-column."
        )
    values = {name: sorted(column) for name, column in values.items()}
    value_counts = Counter(value for column in values.values() for value in column)
    columns, encoded_columns = [], []
    for name, (_, parsed) in parsed_columns.items():
        if not values[name]:
            continue
        warnings.extend(parsed.list_warnings + parsed.case_warnings)
        is_boolean = parsed.kind == "flags"
        label_names = tuple(
            tag if is_boolean or value_counts[tag] == 1 else f"{name}={tag}" for tag in values[name]
        )
        exclusive = parsed.kind == "classes"
        columns.append(LabelColumn(name=name, labels=label_names, exclusive=exclusive))
        tags, value_indices = tag_lists[name].tags, tag_lists[name].value_indices
        label_indices = tags.categories.find_indices_in(values[name])[tags.codes]
        encoded_columns.append(_EncodedColumn(raw_columns[name], value_indices, label_indices))
        if exclusive and len(values[name]) == 1:
            warnings.append(
                f"Column {name!r} has only the value {values[name][0]!r}, so it will be predicted "
                "for every image. An empty value means unknown; for yes and no, write 1 and 0."
            )
    labels = build_label_matrix(row_count, columns, encoded_columns)
    if duplicates := [name for name, count in Counter(labels.names).items() if count > 1]:
        raise UserError(f"Two columns both define the label {duplicates[0]!r}. Rename one.")
    return labels


def _select_tag_lists(raw_values: CategoricalColumn, parsed: ParsedLabelColumn) -> TagLists:
    """Return the tag lists in `parsed` of only the categories of `raw_values`."""
    lists = parsed.tag_lists
    value_indices = lists.raw_values.find_indices_in(raw_values.categories)[lists.value_indices]
    order = np.flatnonzero(value_indices >= 0)
    order = order[np.argsort(value_indices[order], kind="stable")]
    return TagLists(raw_values.categories, lists.tags.take(order), value_indices[order])


def encode_label_column(
    column: LabelColumn, raw_values: Sequence[str], warnings: list[str]
) -> _EncodedColumn:
    """Encode `raw_values` with the existing labels of `column`, ignoring case and width.

    Unknown values are reported in `warnings`. Raise UserError if `column` is boolean and a value
    is not.
    """
    values = [label.removeprefix(f"{column.name}=") for label in column.labels]
    key_functions = fold_label, fold_width, str
    lookup = {key(value): index for key in key_functions for index, value in enumerate(values)}
    raw_values = CategoricalColumn.from_values(raw_values)
    lists = TagLists.from_single_tags(raw_values.categories)
    if column.labels == (column.name,) and not column.exclusive:
        if invalid := next((tag for tag in lists.tags.categories if not is_boolean_text(tag)), ""):
            raise UserError(f"Column {column.name!r} must contain 0 or 1, not {invalid!r}.")
        lists = parse_label_column(column.name, raw_values).tag_lists
    elif not column.exclusive:
        is_label = raw_values.categories.isin(list(lookup))
        lists = parse_tag_lists(raw_values.categories).keep_unsplit(is_label)
    tags = lists.tags
    matches = (
        lookup.get(tag, lookup.get(fold_width(tag), lookup.get(fold_label(tag), -1)))
        for tag in tags.categories
    )
    label_indices = np.fromiter(matches, int)
    if unknown_values := sorted(tags.categories.filter(label_indices < 0)):
        warnings.append(
            f"These values of {column.name!r} are unknown to the model, and match none of its "
            f"labels: {format_list(map(repr, unknown_values))}."
        )
    is_known = (label_indices >= 0)[tags.codes]
    return _EncodedColumn(
        raw_values, lists.value_indices[is_known], label_indices[tags.codes[is_known]]
    )


def build_label_matrix(
    row_count: int, columns: Sequence[LabelColumn], encoded_columns: list[_EncodedColumn]
) -> LabelMatrix:
    """Combine `encoded_columns`, one for each of `columns`, into a matrix of `row_count` rows."""
    if not columns:
        return LabelMatrix.create_empty(row_count)
    blocks = []
    for column, (raw_values, rows, labels) in zip(columns, encoded_columns, strict=True):
        # Build one row per distinct value, then index those rows by each image's code.
        entries = (np.ones(len(rows), bool), (rows.astype(np.int32), labels.astype(np.int32)))
        shape = len(raw_values.categories), len(column.labels)
        blocks.append(sparse.csr_array(entries, shape=shape)[raw_values.codes])
    present = sparse.hstack(blocks, format="csr")
    if present.nnz:
        # Stored run fingerprints were computed from int64 indices.
        present.indptr = present.indptr.astype(np.int64)
        present.indices = present.indices.astype(np.int64)
    known = np.column_stack([encoded.raw_values.non_empty_mask for encoded in encoded_columns])
    return LabelMatrix(tuple(columns), present, known)
