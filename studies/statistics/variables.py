"""Represent table columns as numeric or categorical variables."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest
from pathlib import Path

import numpy as np
import pyarrow as pa

from catalog.labels.column import find_first_indices
from catalog.labels.items import OBJECT_COLUMN, Items
from catalog.labels.specimens import group_specimens
from catalog.labels.splits import merge_groups
from catalog.labels.text import normalise_header
from catalog.labels.type_inference import check_numeric_text, parse_label_column
from catalog.runtime.errors import UserError, format_list, make_unknown_name_error
from catalog.sources.dataset import LabelSettings, read_items

NO_GROUP = -1
MAX_REPORTED_LABELS, MAX_REPORTED_TAGS = 8, 4
"""The numbers of label variables and of tags that are analysed by default."""
_NOMINAL_NAME_PATTERN = re.compile(
    r"(tank|cage|pen|plate|tray|drawer|batch|block|plot|transect|site|locality|population|pop|"
    r"family|brood|nest|colony|line|strain|genotype|group|treatment|replicate|cluster|clade|class|"
    r"category|type|morph|species|subspecies|taxon|habitat|observer|camera|museum)"
    r"[\W_]*(id|code|no\.?|nr\.?|number)?|(.*[\W_])?(id|code)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Variable:
    """A numeric or categorical column with one value per image."""

    name: str
    values: np.ndarray
    """(n,) float: a numeric value or a class index, and NaN where it is missing."""
    classes: tuple[str, ...] = ()
    """The class names. Empty for a numeric variable."""

    @property
    def known_mask(self) -> np.ndarray:
        return np.isfinite(self.values)

    @property
    def class_counts(self) -> np.ndarray:
        """(classes,) the number of images in each class."""
        return np.bincount(self.values[self.known_mask].astype(int), minlength=len(self.classes))

    @property
    def has_variation(self) -> bool:
        return len(np.unique(self.values[self.known_mask])) > 1

    def get_largest_classes(self, max_count: int) -> np.ndarray:
        """Return the sorted indices of the `max_count` largest non-empty classes."""
        indices = np.sort(np.argsort(-self.class_counts, kind="stable")[:max_count])
        return indices[self.class_counts[indices] > 0]

    def select_rows(self, rows: np.ndarray) -> "Variable":
        return replace(self, values=self.values[rows])

    def convert_numbered_classes(self) -> "Variable":
        """Return integers as classes if the name, such as "tank" or "host_id", implies no order."""
        numbers, indices = np.unique(self.values[self.known_mask], return_inverse=True)
        if self.classes or (numbers % 1).any() or not _NOMINAL_NAME_PATTERN.fullmatch(self.name):
            return self
        values = np.full(len(self.values), np.nan)
        values[self.known_mask] = indices
        return Variable(self.name, values, tuple(f"{number:.0f}" for number in numbers))

    def build_design_matrix(self) -> np.ndarray:
        """Return (n, q): the numeric values, or an indicator column for each class that occurs."""
        if not self.classes:
            return self.values[:, None]
        return (self.values[:, None] == np.flatnonzero(self.class_counts)).astype(float)

    def build_indicator(self, class_index: int) -> "Variable":
        """Return a numeric variable that is 1 for `class_index` and 0 for the other classes."""
        values = np.where(self.known_mask, self.values == class_index, np.nan)
        return Variable(f"{self.name}: {self.classes[class_index]}", values)

    def list_values(self) -> list[str | float | None]:
        """Return each image's class name or numeric value, or None where it is missing."""
        return [
            None if np.isnan(value) else self.classes[int(value)] if self.classes else value
            for value in self.values.tolist()
        ]


@dataclass(frozen=True)
class VariableSet:
    """The variables of a collection's images. A later table overrides an earlier one."""

    tables: Sequence[Items]

    @classmethod
    def read_tables(
        cls, items: Items, settings: LabelSettings, warnings: list[str]
    ) -> "VariableSet":
        """Return the columns of `items`, and those of `settings.table` if it is set."""
        if not settings.table:
            if settings.columns or settings.id_column:
                raise UserError("--label-column and --id-column require a table. Pass --labels.")
            return cls([items])
        files, objects = build_join_keys(items, warnings)
        # The batch column may belong to the collection and be absent from this table.
        settings = settings.model_copy(update={"batch_column": ""})
        dataset = read_items(Path(settings.table).parent, settings, (files, []), objects)
        warnings += dataset.warnings
        return cls([items, dataset.items])

    @cached_property
    def column_names(self) -> list[str]:
        names = [
            name
            for items in reversed(self.tables)
            for name in (*self._list_label_columns(items), *items.columns.column_names)
        ]
        return list(dict.fromkeys(names))

    def find_variable(self, name: str, is_identifier: bool = False) -> Variable:
        """Return the column `name`, or the label `name` as a no/yes variable.

        An exact match is preferred, then one that ignores case and spacing. Raise UserError if
        there is none, if the column has several labels per image, or if it is numeric except for
        invalid values. With `is_identifier`, as for groups and batches, such a column is classes.
        """
        for normalise in (str, normalise_header):
            for items in reversed(self.tables):
                for candidate in (*self._list_label_columns(items), *items.columns.column_names):
                    if normalise(candidate) == normalise(name):
                        return _read_column(items, candidate, is_identifier)
                for index, candidate in enumerate(items.labels.names):
                    if normalise(candidate) == normalise(name):
                        return _read_label(items, index)
        raise make_unknown_name_error("column", name, self.column_names)

    def list_label_variables(self, max_tags: int) -> list[Variable]:
        """Return the exclusive label columns and `max_tags` commonest tags, unless constant."""
        variables: dict[str, Variable] = {}
        for items in reversed(self.tables):
            labels = items.labels
            exclusive = np.array([column.exclusive for column in labels.columns], bool)
            tags = np.flatnonzero(~exclusive[labels.column_indices])
            tags = tags[np.argsort(-labels.present.sum(0)[tags], kind="stable")][:max_tags]
            columns = [
                _read_column(items, column.name) for column in labels.columns if column.exclusive
            ]
            for variable in (*columns, *(_read_label(items, tag) for tag in tags.tolist())):
                variables.setdefault(variable.name, variable)
        return [variable for variable in variables.values() if variable.has_variation]

    def list_numeric_variables(self) -> list[Variable]:
        """Return the non-constant float columns. Integer columns are too often identifiers."""
        names = [
            field.name
            for items in reversed(self.tables)
            for field in items.columns.schema
            if pa.types.is_floating(field.type)
        ]
        variables = (self.find_variable(name, is_identifier=True) for name in dict.fromkeys(names))
        return [
            variable for variable in variables if not variable.classes and variable.has_variation
        ]

    def list_categorical_variables(self) -> list[Variable]:
        """Return the categorical columns, except those with several labels per image."""
        variables = []
        for name in self.column_names:
            with suppress(UserError):
                variables.append(self.find_variable(name, is_identifier=True))
        return [variable for variable in variables if variable.classes]

    def compute_specimen_indices(
        self, fit_column: str, group_column: str
    ) -> tuple[np.ndarray, str]:
        """Return (n,) specimen indices from all tables, and the id column's header or "".

        `fit_column` is the fit's group or id column. `group_column` is the one with which the later
        tables were read; it is a second grouping, so their groups are then not specimens.
        """
        specimens, header = group_specimens(self.tables[0], fit_column)
        for items in self.tables[1:]:
            rows = np.arange(len(items))
            groups, table_header = group_specimens(
                replace(items, groups=rows) if group_column else items
            )
            first_rows = find_first_indices(groups, groups.max() + 1)[groups]
            specimens = merge_groups(specimens, np.column_stack([rows, first_rows]))
            header = header or table_header
        return specimens, header

    def compute_group_indices(self, column: str) -> np.ndarray:
        """Return (n,) group indices from `column`, with NO_GROUP where its value is missing.

        Raise UserError if `column` is unknown or empty.
        """
        variable = self.find_variable(column, is_identifier=True)
        if not variable.known_mask.any():
            raise UserError(f"Column {column!r} is empty for these images. Choose another.")
        indices = np.unique(variable.values, return_inverse=True)[1]
        return np.where(variable.known_mask, indices, NO_GROUP)

    @staticmethod
    def _list_label_columns(items: Items) -> list[str]:
        return [column.name for column in items.labels.columns]


def build_join_keys(items: Items, warnings: list[str]) -> tuple[list[str], list[int]]:
    """Return the file names that join a table to `items`, and their object numbers, if any."""
    has_objects = items.columns.column_names[:1] == [OBJECT_COLUMN] and pa.types.is_integer(
        items.columns[0].type
    )
    objects = items.columns[OBJECT_COLUMN].fill_null(0).to_pylist() if has_objects else []
    keys = [*zip_longest(items.files, objects)]
    # Images added from different directories may share a name. They then match no row.
    counts = Counter(keys)
    if duplicates := dict.fromkeys(file for (file, _), count in counts.items() if count > 1):
        warnings.append(
            f"Several images have these names, so they match no row: {format_list(duplicates)}."
        )
    names = [
        key[0] if counts[key] == 1 else f"(repeated name, item {row})"
        for row, key in enumerate(keys, 1)
    ]
    return names, objects


def _read_label(items: Items, label_index: int) -> Variable:
    truth = items.labels.to_dense([label_index])[:, 0]
    values = np.where(truth < 0, np.nan, truth)
    return Variable(items.labels.names[label_index], values, ("no", "yes"))


def _read_column(items: Items, name: str, is_identifier: bool = False) -> Variable:
    """Return the label column or metadata column `name` of `items` as a variable."""
    labels = items.labels
    for index, column in enumerate(labels.columns):
        if column.name != name:
            continue
        label_indices = np.flatnonzero(labels.column_indices == index)
        if column.exclusive:
            values = labels.present[:, label_indices] @ np.arange(len(label_indices), dtype=float)
            return Variable(name, np.where(labels.known[:, index], values, np.nan), column.labels)
        if len(label_indices) == 1:
            return replace(_read_label(items, label_indices[0]), name=name)
        raise UserError(
            f"Column {name!r} can have several labels per image. Name one of them: "
            f"{format_list(column.labels)}."
        )
    cells = items.columns[name]
    if not pa.types.is_string(cells.type):
        return Variable(name, cells.cast(pa.float64(), safe=False).to_numpy())
    texts = [cell or "" for cell in cells.to_pylist()]
    parsed = parse_label_column(name, texts)
    if parsed.kind == "flags":
        class_names = {cell: "yes" if tags else "no" for cell, tags in parsed.tags_by_value.items()}
    else:
        if not is_identifier:
            check_numeric_text(name, texts)
        class_names = {cell: ", ".join(tags) for cell, tags in parsed.tags_by_value.items()}
    classes = {text: index for index, text in enumerate(sorted(set(class_names.values())))}
    values = np.array([classes[class_names[text]] if text else np.nan for text in texts], float)
    return Variable(name, values, tuple(classes))
