"""A dictionary-encoded text column, so that each distinct value is processed only once."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import SupportsIndex, overload

import numpy as np
import pyarrow as pa

from catalog.labels.strings import STRING_BATCH_SIZE, StringArray


@dataclass(frozen=True, eq=False)
class CategoricalColumn(Sequence[str]):
    """A sequence of strings stored as distinct `categories` and one integer code per row."""

    categories: StringArray
    """The distinct values, in order of first occurrence."""
    codes: np.ndarray
    """(n,) int32 index of each row's value in `categories`."""

    @classmethod
    def from_values(cls, values: Iterable[str]) -> "CategoricalColumn":
        """Dictionary-encode `values`. Return a CategoricalColumn unchanged."""
        if isinstance(values, CategoricalColumn):
            return values
        if not (strings := StringArray(values)):
            return cls(strings, np.zeros(0, np.int32))
        chunks = strings.arrow.dictionary_encode().chunks
        codes = np.concatenate([chunk.indices.to_numpy() for chunk in chunks])
        return cls(StringArray(chunks[-1].dictionary), codes)

    @classmethod
    def create_empty(cls, row_count: int) -> "CategoricalColumn":
        """Return a column of `row_count` empty strings."""
        return cls(StringArray([""]), np.zeros(row_count, np.int32))

    @classmethod
    def from_codes(cls, categories: StringArray, codes: np.ndarray) -> "CategoricalColumn":
        """Build a column from distinct `categories` in any order, dropping unused ones."""
        used_codes, codes = factorise_codes(codes, len(categories))
        return cls(categories.take(used_codes), codes)

    @cached_property
    def empty_code(self) -> int:
        """The code of the empty string, or `len(categories)` if no row is empty."""
        return self.categories.index("") if "" in self.categories else len(self.categories)

    @property
    def non_empty_mask(self) -> np.ndarray:
        """(n,) bool, True for each row whose value is not the empty string."""
        return self.codes != self.empty_code

    @property
    def category_counts(self) -> np.ndarray:
        """(categories,) number of rows with each value."""
        return np.bincount(self.codes, minlength=len(self.categories))

    def take(self, rows: np.ndarray) -> "CategoricalColumn":
        """Return the values at the indices `rows`. An index of -1 gives an empty string."""
        codes = np.append(self.codes, np.int32(self.empty_code))[rows]
        return CategoricalColumn.from_codes(self.categories + [""], codes)  # noqa: RUF005

    def rename_categories(self, categories: StringArray) -> "CategoricalColumn":
        """Return the column with its categories replaced by `categories`, merging duplicates."""
        merged = CategoricalColumn.from_values(categories)
        return CategoricalColumn(merged.categories, merged.codes[self.codes])

    def __len__(self) -> int:
        return len(self.codes)

    @overload
    def __getitem__(self, row: SupportsIndex) -> str: ...

    @overload
    def __getitem__(self, row: slice) -> "CategoricalColumn": ...

    def __getitem__(self, row: SupportsIndex | slice) -> "str | CategoricalColumn":
        if isinstance(row, slice):
            return CategoricalColumn.from_codes(self.categories, self.codes[row])
        return self.categories[self.codes[operator.index(row)]]

    def __iter__(self) -> Iterator[str]:
        starts = range(0, len(self), STRING_BATCH_SIZE)
        batches = (self.codes[start : start + STRING_BATCH_SIZE] for start in starts)
        return chain.from_iterable(map(self.categories.take, batches))

    def index(self, value: object, start: int = 0, stop: int | None = None) -> int:
        rows = np.flatnonzero(self.codes[start:stop] == self.categories.index(value))
        if not len(rows):
            raise ValueError(f"{value!r} is not in the column")
        return int(rows[0]) + slice(start, stop).indices(len(self))[0]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, CategoricalColumn):
            return NotImplemented
        return self.categories == other.categories and np.array_equal(self.codes, other.codes)

    def expand_to_rows(self, category_values: pa.Array | pa.ChunkedArray) -> pa.ChunkedArray:
        """Return each row's entry of `category_values`, which has one entry per category."""
        starts = range(0, len(self) or 1, 8 * STRING_BATCH_SIZE)
        if isinstance(category_values, pa.ChunkedArray):
            category_values = category_values.combine_chunks()
        batches = (self.codes[start : start + starts.step] for start in starts)
        return pa.chunked_array([*map(category_values.take, batches)])


def find_first_indices(codes: np.ndarray, code_count: int) -> np.ndarray:
    """Return the (code_count,) index of each code's first occurrence in `codes`, or n if absent."""
    first_indices = np.full(code_count, len(codes), np.int32)
    np.minimum.at(first_indices, codes, np.arange(len(codes), dtype=np.int32))
    return first_indices


def factorise_codes(codes: np.ndarray, code_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct `codes` in first-occurrence order, and each code's index among them."""
    is_first = np.zeros(len(codes) + 1, bool)
    is_first[find_first_indices(codes, code_count)] = True
    used_codes, new_codes = codes[is_first[:-1]], np.zeros(code_count, np.int32)
    new_codes[used_codes] = np.arange(len(used_codes), dtype=np.int32)
    return used_codes, new_codes[codes]
