"""Batch a file's rows, locate its header, and build normalised columns."""

import json
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, time
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from catalog.images.suffixes import IMAGE_SUFFIXES
from catalog.labels.column import CategoricalColumn
from catalog.labels.strings import StringArray
from catalog.labels.text import UNNORMALISED_PATTERN, normalise_header, normalise_text
from catalog.runtime.errors import UserError

HEADER_SEARCH_ROWS = 50
"""The number of leading non-empty rows that are searched for the header."""
VALUES_PER_BLOCK, MIN_BLOCK_ROWS = 2**18, 128
"""The target number of values per block. A wide table exceeds it to reach MIN_BLOCK_ROWS."""
_MISSING_MARKERS = {"NA", "na", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null"}
_MISSING_MARKERS |= {"\\N", "?", "-", "–", "—"}
_SPREADSHEET_ERROR_PATTERN = r"#[¡¿]?[A-ZÀ-ÞА-Я/0_]+[!?]|#N/?[ABDV]|#Н/Д|Err:\d{3}"
_WHITESPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))

NumberedRow = tuple[int, Sequence[str]]
"""A row's number as displayed to the user, and its values."""


class RowBlock(NamedTuple):
    """Consecutive rows of text, which may differ in length."""

    row_numbers: np.ndarray
    """(rows,) row numbers as displayed to the user."""
    row_lengths: np.ndarray
    """(rows,) number of values in each row."""
    flat_values: pa.Array
    """The values of all rows, in row-major order."""


def format_value(value: object) -> str:
    """Format `value` as CSV text: 1.0 as "1", a list as JSON, midnight as a date, None as ""."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    return "" if value is None else str(value)


def compute_block_row_count(column_count: int) -> int:
    """Return the number of rows per block for a table of `column_count` columns."""
    return max(MIN_BLOCK_ROWS, VALUES_PER_BLOCK // column_count)


def batch_rows(rows: Iterable[NumberedRow]) -> Iterator[RowBlock]:
    """Group `rows` into blocks of about VALUES_PER_BLOCK values. The last may be empty."""
    row_numbers: list[int] = []
    row_lengths: list[int] = []
    flat_values: list[str] = []

    def build_block() -> RowBlock:
        value_array = pa.array(flat_values, pa.string())
        return RowBlock(np.array(row_numbers, int), np.array(row_lengths, int), value_array)

    try:
        for row_number, values in rows:
            row_numbers.append(row_number)
            row_lengths.append(len(values))
            flat_values += values
            if len(flat_values) > VALUES_PER_BLOCK and len(row_numbers) >= MIN_BLOCK_ROWS:
                yield build_block()
                row_numbers, row_lengths, flat_values = [], [], []
    except UserError:
        yield build_block()  # Let the consumer report an error in an earlier row first.
        raise
    yield build_block()


class NonEmptyRows:
    """The rows of a block that have at least one non-blank value."""

    def __init__(self, block: RowBlock) -> None:
        has_text = pc.binary_length(pc.utf8_ltrim(block.flat_values, _WHITESPACE)).to_numpy() > 0
        self._cumulative_counts = np.append(0, np.cumsum(has_text))
        self.flat_values = pa.concat_arrays([block.flat_values, pa.array([""])])
        self.row_numbers, self.row_lengths = block.row_numbers, block.row_lengths
        self._starts = np.cumsum(block.row_lengths) - block.row_lengths
        self.filter_in_place(self.has_values_from(0))

    def filter_in_place(self, mask: np.ndarray) -> None:
        """Keep only the rows where the (rows,) bool `mask` is True."""
        self.row_numbers, self.row_lengths = self.row_numbers[mask], self.row_lengths[mask]
        self._starts = self._starts[mask]

    def has_values_from(self, column_index: int) -> np.ndarray:
        """Return (rows,) bool, True for rows with a non-blank value at or after `column_index`."""
        starts = self._starts + np.minimum(column_index, self.row_lengths)
        ends = self._starts + self.row_lengths
        return self._cumulative_counts[ends] > self._cumulative_counts[starts]

    def get_column(self, column_index: int) -> pa.Array:
        """Return each row's value at `column_index`, or "" if the row is shorter."""
        has_column = column_index < self.row_lengths
        indices = np.where(has_column, self._starts + column_index, len(self.flat_values) - 1)
        return self.flat_values.take(indices)

    def match_row(self, values: Sequence[str]) -> np.ndarray:
        """Return (rows,) bool, True for each row that equals `values`."""
        is_match = self.row_lengths == len(values)
        for index, value in enumerate(values):
            if not is_match.any():
                break
            is_match &= pc.equal(self.get_column(index), value).to_numpy(zero_copy_only=False)
        return is_match

    def get_first_rows(self, count: int) -> list[NumberedRow]:
        """Return up to `count` leading rows as Python lists, with their row numbers."""
        spans = zip(self.row_numbers[:count].tolist(), self._starts, self.row_lengths, strict=False)
        values = self.flat_values
        return [(number, values.slice(start, size).to_pylist()) for number, start, size in spans]


def split_header(
    table_name: str, blocks: Iterable[RowBlock], known_headers: set[str], warnings: list[str]
) -> tuple[Sequence[str], Iterator[NonEmptyRows]]:
    """Return the header, and the blocks of rows below it without blank or repeated header rows.

    `known_headers` are normalised column names that identify the header. Raise UserError if there
    are no data rows or, during iteration, if a row is longer than the header.
    """
    remaining, sampled_blocks = map(NonEmptyRows, blocks), []
    sample_rows: list[NumberedRow] = []
    while len(sample_rows) < HEADER_SEARCH_ROWS and (rows := next(remaining, None)):
        if first_rows := rows.get_first_rows(HEADER_SEARCH_ROWS - len(sample_rows)):
            sampled_blocks.append(rows)
            sample_rows += first_rows
    if len(sample_rows) < 2:
        raise UserError(f"{table_name} has no rows. It needs a header, then one row per image.")
    header_index = _find_header_index([values for _, values in sample_rows], known_headers)
    header_number, header = sample_rows[header_index]
    if header_index:
        warnings.append(
            f"Used row {header_number} of {table_name} as the header, and ignored earlier rows."
        )

    def select_data_rows(rows: NonEmptyRows) -> NonEmptyRows:
        rows.filter_in_place((rows.row_numbers > header_number) & ~rows.match_row(header))
        if (is_too_long := rows.has_values_from(len(header))).any():
            raise UserError(
                f"Row {rows.row_numbers[is_too_long][0]} of {table_name} has "
                f"{rows.row_lengths[is_too_long][0]} values, but the header has {len(header)}. "
                "Quote any value that contains the delimiter, or add a column name."
            )
        return rows

    return header, map(select_data_rows, chain(sampled_blocks, remaining))


def _find_header_index(rows: list[Sequence[str]], known_headers: set[str]) -> int:
    """Return the index of the header in `rows`, skipping title rows.

    A title row is narrower than the table, and contains none of `known_headers`.
    """
    counts = [sum(bool(value.strip()) for value in row) for row in rows]
    wide_rows = [index for index, count in enumerate(counts[:-1]) if 2 * count > max(counts)]
    candidates = [
        index
        for index, row in enumerate(rows[:-1])
        if counts[index] >= min(2, max(counts))
        and any(normalise_header(value) in known_headers for value in row)
        and not any(
            text.strip().lower().rpartition(".")[2] in IMAGE_SUFFIXES for text in row if "." in text
        )
        and counts[index] + 1 >= max(counts[: index + 1])
    ]
    wide_candidates = [index for index in candidates if index in wide_rows]
    return (wide_candidates or candidates or wide_rows or [0])[0]


def build_normalised_column(
    chunks: list[pa.DictionaryArray], missing_markers: set[str]
) -> CategoricalColumn:
    """Merge `chunks` into one column of normalised text.

    Markers such as "NA" become empty strings, and are added to `missing_markers`.
    """
    starts = np.cumsum([0, *(len(chunk.dictionary) for chunk in chunks)]).tolist()
    codes = [chunk.indices.to_numpy() + start for chunk, start in zip(chunks, starts, strict=False)]
    values = StringArray(pa.chunked_array([chunk.dictionary for chunk in chunks]))
    values = values.map_python(normalise_text, UNNORMALISED_PATTERN)
    is_missing = values.isin([*_MISSING_MARKERS - ({"-"} if "+" in values else set())])
    is_missing |= values.fullmatch_regex(_SPREADSHEET_ERROR_PATTERN)
    if is_missing.any():
        missing_markers.update(values.filter(is_missing))
        values = StringArray(pc.if_else(is_missing, "", values.arrow))
    # pandas writes integers as 1.0 in any column that has a missing value.
    batches = map(StringArray, values.iter_batches())
    if all(batch.fullmatch_regex(r"(-?\d+(\.0)?)?").all() for batch in batches):
        values = values.map_arrow(pc.replace_substring, ".0", "")
    merged = CategoricalColumn.from_values(values)
    return CategoricalColumn(merged.categories, merged.codes[np.concatenate(codes)])
