"""Parse `where` filters, and apply them to the columns and traits of a segment's items."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from catalog.labels.label_matrix import LabelColumn
from catalog.labels.text import normalise_header, normalise_text
from catalog.labels.type_inference import SEX_COLUMN_NAMES
from catalog.runtime.errors import UserError, format_list, make_unknown_name_error
from catalog.runtime.floats import widen_float
from serving.collection.collection import Collection
from serving.collection.conditions import (
    ALL_OF,
    ANY_OF,
    COMPARISONS,
    DATE_PATTERN,
    NONE_OF,
    NUMBER_PATTERN,
    FilterCondition,
    SegmentColumn,
    is_valid_date,
)
from serving.collection.filter_values import check_filter_values
from serving.collection.records import cast_columns
from serving.collection.segments import Segment

Where = str | Sequence[str] | Mapping[str, object]
"""Expressions such as COLUMN=VALUE and COLUMN>NUMBER, or a mapping from each column to a value, a
list of values, or a mapping from OPERATORS to values."""
OPERATORS = (ANY_OF, NONE_OF, ALL_OF, *COMPARISONS)
_VALUE_CONTAINERS = list, tuple, set, range, np.ndarray
_ALIASES = {"=": ANY_OF, "==": ANY_OF, "!=": NONE_OF}
_ALIASES |= {"lt": "<", "lte": "<=", "gt": ">", "gte": ">="}
_OPERATOR_PATTERN = r"\s*(==?|!=|[<>]=?(?![<>=]))\s*"
MAX_CONDITION_COUNT = 256
CONDITION_CACHE_SIZE = 64
"""The number of condition masks in each segment's LRU cache, at one bit per item."""


@dataclass(frozen=True)
class ItemFilter:
    """A conjunction of conditions. It is picklable, so that shards can apply it."""

    conditions: tuple[FilterCondition, ...] = ()
    traits: pa.Table | None = None
    """The `digest` column and the trait columns that `conditions` use; None if they use none."""

    @classmethod
    def from_where(cls, where: Where, collection: Collection, traits: pa.Table) -> "ItemFilter":
        """Parse `where`. A column of `collection` hides a trait of the same name."""
        types = {name: dtype or pa.string() for name, dtype in collection.column_types.items()}
        trait_types = {field.name: field.type for field in traits.schema if field.name != "digest"}
        label_columns = collection.segments[0].label_columns
        conditions = parse_conditions(where, trait_types | types, label_columns)
        check_filter_values(conditions, collection)
        trait_names = {condition.column for condition in conditions} - types.keys()
        return cls(conditions, traits.select(["digest", *trait_names]) if trait_names else None)

    def compute_mask(self, segment: Segment, live_mask: np.ndarray | None) -> np.ndarray:
        """Return a new (n,) mask of the live rows of `segment` that satisfy every condition."""
        mask = np.ones(len(segment), bool) if live_mask is None else live_mask.copy()
        column_cache: dict[str, SegmentColumn] = {}
        for condition in self.conditions:
            mask &= self._evaluate_condition(condition, segment, live_mask, column_cache)
        return mask

    def _evaluate_condition(
        self,
        condition: FilterCondition,
        segment: Segment,
        live_mask: np.ndarray | None,
        column_cache: dict[str, SegmentColumn],
    ) -> np.ndarray:
        name, mask_cache = condition.column, segment.filter_cache
        if self.traits and name in self.traits.column_names[1:]:
            digests = self.traits["digest"].combine_chunks()
            rows = pc.index_in(segment.item_data.entries["digest"], digests)
            return condition.compute_mask(SegmentColumn(self.traits[name].take(rows), live_mask))
        if (bitmap := mask_cache.pop(condition, None)) is None:
            if name not in column_cache:
                table = cast_columns(
                    segment.column_table, len(segment), {name: condition.data_type}
                )
                column_cache[name] = SegmentColumn(table[name], live_mask)
            bitmap = np.packbits(condition.compute_mask(column_cache[name]))
        mask_cache[condition] = bitmap
        for evicted_condition in [*mask_cache][:-CONDITION_CACHE_SIZE]:
            mask_cache.pop(evicted_condition, None)
        return np.unpackbits(bitmap, count=len(segment)).view(bool)


def parse_conditions(
    where: Where, column_types: Mapping[str, pa.DataType], label_columns: Sequence[LabelColumn]
) -> tuple[FilterCondition, ...]:
    """Return the conditions of `where`, which must all hold. Equalities on one column are ORed.

    Raise UserError for an unknown column or operator, a mistyped value or too many conditions.
    """
    terms = (
        _parse_dict(where) if isinstance(where, Mapping) else _parse_text(where, [*column_types])
    )
    columns_by_name = {column.name: column for column in label_columns}
    conditions = []
    for name, operator, values in terms:
        if name not in column_types:
            raise make_unknown_name_error("column", name, column_types)
        dtype = column_types[name]
        if operator in COMPARISONS:
            bounds = [_parse_bound(value, name, dtype) for value in values]
            conditions += [FilterCondition(name, dtype, operator, (bound,)) for bound in bounds]
            continue
        operands = tuple(_cast_value(value, name, dtype) for value in values)
        is_label = name in columns_by_name or normalise_header(name) in SEX_COLUMN_NAMES
        mode: Literal["", "classes", "lists"] = "classes" if is_label else ""
        labels: tuple[str, ...] = ()
        if (
            (column := columns_by_name.get(name))
            and not column.exclusive
            and len(column.labels) > 1
        ):
            mode, labels = "lists", tuple(label.removeprefix(f"{name}=") for label in column.labels)
        clauses = (
            [(ANY_OF, (v,)) for v in operands] if operator == ALL_OF else [(operator, operands)]
        )
        conditions += [FilterCondition(name, dtype, *clause, mode, labels) for clause in clauses]
    if len(conditions) > MAX_CONDITION_COUNT:
        raise UserError(
            f"A filter may have up to {MAX_CONDITION_COUNT} conditions, not {len(conditions):,}."
        )
    return tuple(conditions)


def _parse_dict(where: Mapping[str, object]) -> Iterator[tuple[str, str, list]]:
    """Yield (column name, operator, values) for each term of `where`."""
    for name, spec in where.items():
        operands = (spec or {ALL_OF: []}) if isinstance(spec, Mapping) else {ANY_OF: spec}
        for key, value in operands.items():
            if (operator := _ALIASES.get(key, key)) not in OPERATORS:
                choices = format_list(OPERATORS, 9)
                raise UserError(f"Unknown filter operator {key!r}. Choose from {choices}.")
            values = [*value] if isinstance(value, _VALUE_CONTAINERS) else [value]
            if not values and operator not in (ANY_OF, NONE_OF):
                raise UserError(f"The filter on {name!r} has no value. Add one, or remove it.")
            yield normalise_text(str(name)), operator, values


def _parse_text(where: str | Sequence[str], names: list[str]) -> Iterator[tuple[str, str, list]]:
    """Return (column name, operator, values) terms, with values grouped by column and operator."""
    terms: dict[tuple[str, str], list] = {}
    for text in map(normalise_text, [where] if isinstance(where, str) else where):
        # Known column `names` are tried first, because a name may contain an operator.
        prefixes = map(re.escape, sorted(filter(text.startswith, names), key=len, reverse=True))
        name_pattern = "|".join([*prefixes, ".*?"])
        if not (match := re.fullmatch(f"({name_pattern}){_OPERATOR_PATTERN}(.*)", text)):
            raise UserError(f"Write the filter {text!r} as COLUMN=VALUE, or as COLUMN>NUMBER.")
        terms.setdefault((match[1], _ALIASES.get(match[2], match[2])), []).append(match[3])
    return ((*key, values) for key, values in terms.items())


def _parse_bound(value: object, name: str, dtype: pa.DataType) -> object:
    """Return `value` as a date string or number to compare with the column `name`."""
    is_text = pa.types.is_string(dtype)
    if is_text and re.match(DATE_PATTERN, text := normalise_text(str(value))):
        if not is_valid_date(text):
            raise UserError(f"{text!r} is not a valid date. Write dates as 2021-03-31.")
        return text
    if value in (None, "") or (is_text and not re.match(NUMBER_PATTERN, str(value))):
        raise UserError(
            f"{name!r} cannot be compared with {value!r}. Compare a numeric column with a "
            "number, or a date column with a date such as 2021-03-31."
        )
    # A float cannot distinguish integers over 2⁵³, such as timestamps in nanoseconds.
    is_integer = pa.types.is_integer(dtype) and re.fullmatch(r"-?[0-9]+", str(value))
    return _cast_value(value, name, dtype if is_integer else pa.float64())


def _cast_value(value: object, name: str, dtype: pa.DataType) -> object:
    """Cast `value` to the `dtype` of the column `name`. None and "" mean a missing value."""
    value = normalise_text(value) if isinstance(value, str) else value
    value = widen_float(value) if isinstance(value, np.floating) else value
    if value is None or (isinstance(value, str) and not value):
        return None
    if isinstance(value, str) and not pa.types.is_string(dtype):
        value = {"true": 1, "false": 0}.get(value.lower(), value)
    try:
        result = pa.scalar(value).cast(dtype).as_py()
    except (pa.ArrowException, OverflowError, UnicodeError):
        type_name = "integers" if pa.types.is_integer(dtype) else "numbers"
        type_name = "text" if pa.types.is_string(dtype) else type_name
        raise UserError(f"The column {name!r} holds {type_name}, not {value!r}.") from None
    if any(isinstance(number, float) and not math.isfinite(number) for number in (value, result)):
        raise UserError(
            f"The filter on {name!r} needs a finite number, not {value!r}. To match missing "
            f"values, write '{name}='."
        )
    return result
