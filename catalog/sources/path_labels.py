"""Infer splits and class labels from the directories that contain the images."""

import re
from collections.abc import Container, Iterator

import numpy as np
import pyarrow as pa

from catalog.labels.column import CategoricalColumn, factorise_codes
from catalog.labels.encoding import MAX_LABELS, encode_labels
from catalog.labels.items import SPLITS, TRAIN, Items, SplitArray
from catalog.labels.label_matrix import LabelMatrix
from catalog.labels.splits import UNASSIGNED_SPLIT, encode_splits, parse_split_name
from catalog.labels.strings import StringArray
from catalog.labels.tag_lists import TagLists
from catalog.labels.text import normalise_text
from catalog.labels.type_inference import ParsedLabelColumn
from catalog.runtime.errors import format_list
from catalog.sources.name_variants import get_parent_paths

DIRECTORY_LABEL_COLUMN = "folder"
"""The name of the label column that is derived from subdirectories."""
_SPLIT_PARTITION_PATTERN = r"(?i)(^|/)split="


def infer_splits_from_paths(files: StringArray) -> np.ndarray:
    """Return (files,) split codes from directory names, or UNASSIGNED_SPLIT.

    Without a train directory, names such as test/ are not treated as splits. A Hive partition
    such as split=test/ always is, and takes precedence.
    """
    parents = CategoricalColumn.from_values(get_parent_paths(files))
    splits = parents.categories.map_python(lambda path: _find_split_directory(path)[1])
    if parents.categories.filter(~splits.isin([""])).contains_regex(_SPLIT_PARTITION_PATTERN).any():
        return encode_splits(splits)[parents.codes]
    # With no subdirectories and no sibling split, train/ is a class name, as in car/ and train/.
    train_paths = parents.categories.filter(splits.isin([TRAIN]))
    has_subdirectories = any(not parse_split_name(path.rpartition("/")[2]) for path in train_paths)
    if train_paths and (has_subdirectories or len(set(splits) - {""}) > 1):
        return encode_splits(splits)[parents.codes]
    return np.full(len(files), UNASSIGNED_SPLIT, np.int8)


def _find_split_directory(path: str) -> tuple[str, str]:
    """Return the component of `path` that denotes a split, and that split, or two empty strings."""
    parts = sorted(path.split("/"), key=lambda part: not re.match(_SPLIT_PARTITION_PATTERN, part))
    splits = (parse_split_name(re.sub(_SPLIT_PARTITION_PATTERN, "", part)) for part in parts)
    return next((pair for pair in zip(parts, splits, strict=True) if pair[1]), ("", ""))


def build_items_from_paths(files: StringArray, warnings: list[str]) -> Items:
    """Label `files` by the first directory level at which they differ, ignoring split names."""
    splits = infer_splits_from_paths(files)
    if has_splits := bool(len(known_splits := splits[splits != UNASSIGNED_SPLIT])):
        codes = factorise_codes(known_splits, len(SPLITS))[0]
        counts = format_list(f"{(known_splits == code).sum():,} {SPLITS[code]}" for code in codes)
        warnings.append(f"Splits inferred from directories: {counts}.")

    def get_class_parts(directory: str) -> list[str]:
        parts = [normalise_text(part) for part in directory.split("/") if part]
        if has_splits and (split_directory := _find_split_directory("/".join(parts))[0]):
            parts.remove(split_directory)
        return parts

    parents = CategoricalColumn.from_values(get_parent_paths(files))
    depth = _find_first_difference(filter(None, map(get_class_parts, parents.categories)))
    values = parents.rename_categories(
        parents.categories.map_python(
            lambda path: "".join(get_class_parts(path)[depth : depth + 1])
        )
    )
    classes = TagLists.from_single_tags(values.categories)
    labels = LabelMatrix.create_empty(len(files))
    if len(classes.tags) > MAX_LABELS:
        warnings.append(f"Subdirectories are not labels: they exceed the limit of {MAX_LABELS:,}.")
    elif len(classes.tags) > 1:
        columns = {DIRECTORY_LABEL_COLUMN: (values, ParsedLabelColumn("classes", classes))}
        labels = encode_labels(len(files), columns, warnings)
        warnings.append(f"Subdirectories used as labels: {format_list(sorted(classes.tags), 20)}.")
    return Items(
        files, labels, pa.table({}), files.compute_dense_ranks(), SplitArray(np.maximum(splits, 0))
    )


def match_directory_labels(files: StringArray, label_names: Container[str]) -> CategoricalColumn:
    """Return each file's outermost directory name that is in `label_names`, or ""."""

    def find_label(directory: str) -> str:
        return next(filter(label_names.__contains__, map(normalise_text, directory.split("/"))), "")

    parents = CategoricalColumn.from_values(get_parent_paths(files))
    return parents.rename_categories(parents.categories.map_python(find_label))


def _find_first_difference(paths: Iterator[list[str]]) -> int:
    """Return the first depth that all `paths` reach and at which some differ, or else 0."""
    first_path = next(paths, [])
    min_length = prefix_length = len(first_path)
    for parts in paths:
        min_length = min(min_length, len(parts))
        while parts[:prefix_length] != first_path[:prefix_length]:
            prefix_length -= 1
    return prefix_length if prefix_length < min_length else 0
