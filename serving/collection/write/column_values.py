"""Convert column values passed as Python or JSON objects into typed columns and labels."""

import math
import re
from collections.abc import Container, Iterable, Mapping, Sequence
from numbers import Integral, Real

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from catalog.labels.column import CategoricalColumn
from catalog.labels.encoding import build_label_matrix, encode_label_column
from catalog.labels.items import TEST, Items, SplitArray
from catalog.labels.strings import StringArray
from catalog.labels.text import normalise_header, normalise_text
from catalog.labels.type_inference import join_space_separated_tags
from catalog.runtime.errors import UserError
from catalog.runtime.floats import widen_float
from serving.collection.collection import Collection
from serving.collection.records import cast_columns
from serving.collection.write.arguments import ColumnValues

MAX_COLUMN_COUNT, MAX_VALUE_LENGTH = 1000, 10_000
MAX_EXACT_INTEGER = 2**53
"""A float64 represents every integer up to this exactly."""
_IDENTIFIER_NAME_PATTERN = re.compile(r"(^|[\W_])(id|specimen|individual)$", re.IGNORECASE)
_NUMERIC_TEXT_PATTERN = r"^[-+−]?[\d.,]*\d([eE][-+]?\d+)?$"


def build_items(
    files: Sequence[str], rows: Sequence[ColumnValues], collection: Collection, warnings: list[str]
) -> Items:
    """Return test-split items for `files` and `rows`, encoded in the collection's label columns.

    `rows` come from `normalise_rows`. Append label warnings to `warnings`. Raise UserError for an
    invalid value or an exceeded limit.
    """
    names, types = dict.fromkeys(name for row in rows for name in row), collection.column_types
    _check_column_count(names, collection)
    label_columns, texts = collection.segments[0].label_columns, {}
    for name in (column.name for column in label_columns):
        texts[name] = [format_value(_normalise_value(name, row.get(name))) for row in rows]
    encodings = [encode_label_column(c, texts[c.name], warnings) for c in label_columns]
    columns = {n: _build_column(n, [row.get(n) for row in rows], types.get(n)) for n in names}
    check_table_limits(table := pa.table(columns), collection)
    labels = build_label_matrix(len(files), label_columns, encodings)
    split = SplitArray.create_full(len(files), TEST)
    return Items(StringArray(files), labels, table, np.arange(len(files)), split)


def check_table_limits(table: pa.Table, collection: Collection) -> None:
    """Raise UserError if adding `table` would exceed MAX_COLUMN_COUNT or MAX_VALUE_LENGTH.

    A fit's table has no such limits, so columns and values that `collection` holds are exempt.
    """
    _check_column_count(table.column_names, collection)
    for name in (field.name for field in table.schema if field.type == pa.string()):
        long_values = table[name].filter(pc.greater(pc.utf8_length(table[name]), MAX_VALUE_LENGTH))
        for segment in collection.segments if len(long_values) else ():
            stored = cast_columns(segment.column_table, len(segment), {name: pa.string()})[name]
            long_values = long_values.filter(pc.invert(pc.is_in(long_values, stored)))
        if len(long_values):
            raise UserError(
                f"A value of {name!r} has {len(long_values[0].as_py()):,} characters. "
                f"The limit is {MAX_VALUE_LENGTH:,}."
            )


def _check_column_count(names: Iterable[str], collection: Collection) -> None:
    existing_names = collection.column_types.keys()
    if len(existing_names | names) > max(MAX_COLUMN_COUNT, len(existing_names)):
        raise UserError(f"The edit exceeds the limit of {MAX_COLUMN_COUNT:,} columns. Use fewer.")


def normalise_rows(
    rows: Iterable[ColumnValues], collection: Collection, warnings: list[str]
) -> list[dict[str, object]]:
    """Return `rows` with normalised column names, and space-separated tags split as in a table."""
    results = [_normalise_column_names(row, collection) for row in rows]
    for column in collection.segments[0].label_columns:
        name = column.name
        text_rows = [row for row in results if isinstance(row.get(name), str)]
        if text_rows and not column.exclusive:
            texts = CategoricalColumn.from_values([normalise_text(str(r[name])) for r in text_rows])
            tags = [label.removeprefix(f"{name}=") for label in column.labels]
            texts = join_space_separated_tags(name, texts, warnings, tags)
            for row, text in zip(text_rows, texts, strict=True):
                row[name] = text
    return results


def _normalise_column_names(values: ColumnValues, collection: Collection) -> dict[str, object]:
    """Return `values` with normalised names, and with label columns spelled as in the model.

    Raise UserError if `values` is not a mapping, or a name is empty or repeated.
    """
    if not isinstance(values, Mapping):
        raise UserError(f"An item's columns must map names to values, not {values!r:.80}.")
    spellings = {normalise_header(c.name): c.name for c in collection.segments[0].label_columns}
    names, existing_names = [normalise_text(str(name)) for name in values], collection.column_types
    names = [n if n in existing_names else spellings.get(normalise_header(n), n) for n in names]
    if "" in names or len(set(names)) < len(names):
        raise UserError(f"Column names must be unique and not empty, but are {[*values]}.")
    return dict(zip(names, values.values(), strict=True))


def format_value(value: object) -> str:
    """Return `value` as it would appear in a CSV file: "" for None, and "2" for 2.0."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None else str(value)


def _normalise_value(name: str, value: object) -> str | int | float | None:
    """Return `value` as a scalar for the column `name`. Raise UserError if it is unsupported."""
    if value is None or isinstance(value, str):
        return normalise_text(value or "") or None
    if isinstance(value, bool | np.bool_):
        return int(value)
    if isinstance(value, Integral) and abs(int(value)) < 2**63:
        return int(value)
    if isinstance(value, Real) and not isinstance(value, Integral) and not math.isinf(value):
        number = widen_float(value) if isinstance(value, np.floating) else float(value)
        return None if math.isnan(number) else number
    if isinstance(value, list | tuple) and all(isinstance(tag, str | int) for tag in value):
        tags = [normalise_text(str(tag)) for tag in value]
        # Only the bracketed syntax can express an empty list, or a tag that contains a separator.
        needs_brackets = not tags or any(separator in tag for tag in tags for separator in "|;,[")
        return repr(tags) if needs_brackets else "|".join(tags)
    raise UserError(
        f"The column {name!r} cannot hold {value!r:.80}. Use text, a finite number of up to 18 "
        "digits, true or false, a list of tags, or None (null in JSON)."
    )


def _build_column(name: str, values: list[object], dtype: pa.DataType | None) -> pa.Array:
    """Return `values` as an array compatible with the column's existing `dtype`, if it has one.

    Text is rejected for a numeric column, so that one bad value cannot convert it all to text.
    """
    scalars = [_normalise_value(name, value) for value in values]
    texts = [value for value in scalars if isinstance(value, str)]
    if dtype == pa.string() or (texts and dtype is None):
        return pa.array([format_value(value) or None for value in scalars], pa.string())
    if texts:
        raise _make_text_value_error(name, texts[0])
    floats = [value for value in scalars if isinstance(value, float)]
    are_integral = all(value.is_integer() and abs(value) <= MAX_EXACT_INTEGER for value in floats)
    if not floats or (dtype == pa.int64() and are_integral):
        return pa.array([None if value is None else int(value) for value in scalars], pa.int64())
    if any(isinstance(value, int) and abs(value) > MAX_EXACT_INTEGER for value in scalars):
        raise _make_precision_error(name)
    return pa.array([None if value is None else float(value) for value in scalars], pa.float64())


def check_numeric_columns(
    table: pa.Table, collection: Collection, categorical_columns: Container[str | None]
) -> None:
    """Raise UserError if `table` has text in a column that is numeric in `collection`.

    `categorical_columns` and columns named like identifiers are exempt: they hold no quantities.
    """
    for name, column in zip(table.column_names, table.columns, strict=True):
        is_numeric = collection.column_types.get(name) not in (None, pa.string())
        is_exempt = name in categorical_columns or _IDENTIFIER_NAME_PATTERN.search(name)
        if not is_numeric or is_exempt or column.type != pa.string():
            continue
        if values := StringArray(column.unique().drop_null()):
            non_numbers = values.filter(~values.contains_regex(_NUMERIC_TEXT_PATTERN))
            raise _make_text_value_error(name, (non_numbers or values)[0])


def check_column_types(table: pa.Table, collection: Collection) -> list[str]:
    """Return a warning for each numeric column of `collection` that `table` converts to text.

    Raise UserError if promoting a column to floats would round an integer.
    """
    warnings = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        types = {column.type, collection.column_types.get(name) or column.type}
        if column.null_count == len(column) or len(types) == 1:
            continue
        if column.type == pa.string():
            warnings.append(f"The column {name!r} held numbers, and is now converted to text.")
        elif pa.string() not in types:
            tables = (table, *(segment.column_table for segment in collection.segments))
            for array in (t[name] for t in tables if name in t.column_names):
                is_integer = array.type == pa.int64()
                if is_integer and (pc.max(pc.abs(array)).as_py() or 0) > MAX_EXACT_INTEGER:
                    raise _make_precision_error(name)
    return warnings


def _make_text_value_error(name: str, value: str) -> UserError:
    return UserError(
        f"The column {name!r} holds numbers, but {value!r:.80} is text. Correct the value, leave "
        "it empty, or use another column name."
    )


def _make_precision_error(name: str) -> UserError:
    return UserError(
        f"The column {name!r} cannot mix fractions with integers over 2⁵³, which would be "
        "rounded. Use two columns."
    )
