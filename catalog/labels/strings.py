"""A string array stored in Arrow memory, without a Python object per element."""

import operator
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, SupportsIndex, overload

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

STRING_BATCH_SIZE = 32_768
"""The number of strings processed, or converted to Python objects, at a time."""
NON_ASCII_PATTERN = "[^[:ascii:]]"


class StringArray(Sequence[str]):
    """A read-only sequence of strings that wraps Arrow data without copying it."""

    __slots__ = ("arrow",)

    def __init__(self, strings: "Iterable[str] | pa.Array | pa.ChunkedArray" = ()) -> None:
        if isinstance(strings, StringArray):
            strings = strings.arrow
        elif not isinstance(strings, pa.Array | pa.ChunkedArray):
            strings = pa.array(strings, pa.string())
        self.arrow: pa.ChunkedArray = (
            pa.chunked_array([strings]) if isinstance(strings, pa.Array) else strings
        )

    def __len__(self) -> int:
        return len(self.arrow)

    @overload
    def __getitem__(self, index: SupportsIndex) -> str: ...

    @overload
    def __getitem__(self, index: slice) -> "StringArray": ...

    def __getitem__(self, index: SupportsIndex | slice) -> "str | StringArray":
        if isinstance(index, slice):
            return StringArray(self.arrow[index])
        return self.arrow[operator.index(index)].as_py()

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(batch.to_pylist() for batch in self.iter_batches())

    def __contains__(self, value: object) -> bool:
        return self._find_index(value) >= 0

    def index(self, value: object, start: int = 0, stop: int | None = None) -> int:
        if (offset := self[start:stop]._find_index(value)) < 0:
            raise ValueError(f"{value!r} is not in the list")
        return offset + slice(start, stop).indices(len(self))[0]

    def take(self, rows: np.ndarray | Sequence[int]) -> "StringArray":
        """Return the strings at the indices `rows`. Negative indices count from the end."""
        rows = np.asarray(rows, np.int64)
        if len(rows) and rows.min() < 0:
            rows = np.where(rows < 0, rows + len(self), rows)
        if self.arrow.num_chunks > 1 and (rows[1:] > rows[:-1]).all():
            # Arrow's `take` would first copy all chunks into one array.
            mask = np.zeros(len(self), bool)
            mask[rows] = True
            return StringArray(self.arrow.filter(mask))
        return StringArray(self.arrow.take(rows))

    def filter(self, mask: np.ndarray) -> "StringArray":
        """Return the strings where the (n,) bool `mask` is True."""
        return self if mask.all() else StringArray(self.arrow.filter(mask))

    def find_indices_in(self, others: Iterable[str]) -> np.ndarray:
        """Return the (n,) int32 index of each string's first occurrence in `others`, or -1."""
        if not self:
            return np.zeros(0, np.int32)
        return pc.index_in(self.arrow, StringArray(others).arrow).fill_null(-1).to_numpy()

    def isin(self, others: Iterable[str]) -> np.ndarray:
        """Return (n,) bool, True for each string that occurs in `others`."""
        candidates = StringArray(others)
        if len(candidates) > 2 * len(self):
            # Arrow builds a hash table of all candidates, so reduce them first.
            candidates = candidates.filter(candidates.isin(self))
        return self.find_indices_in(candidates) >= 0

    def compute_dense_ranks(self) -> np.ndarray:
        """Return (n,) int64 counts of the distinct strings that sort before each string."""
        return np.asarray(pc.rank(self.arrow, tiebreaker="dense")).view(np.int64) - 1

    def iter_batches(self) -> Iterator[pa.Array]:
        """Yield batches of up to STRING_BATCH_SIZE strings; an empty array yields one batch."""
        for start in range(0, len(self) or 1, STRING_BATCH_SIZE):
            batch = self.arrow.slice(start, STRING_BATCH_SIZE).cast(pa.string())
            yield batch.chunk(0) if batch.num_chunks == 1 else batch.combine_chunks()

    def map_arrow(self, kernel: Callable[..., pa.Array], *options: object) -> "StringArray":
        """Apply the Arrow string-to-string `kernel`, with `options`, to every string."""
        return StringArray(
            pa.chunked_array([kernel(batch, *options) for batch in self.iter_batches()])
        )

    def map_to_numpy(self, kernel: Callable[..., pa.Array], *options: object) -> np.ndarray:
        """Return the (n,) numeric or boolean results of the Arrow `kernel` with `options`."""
        results = (kernel(batch, *options) for batch in self.iter_batches())
        return np.concatenate([result.to_numpy(zero_copy_only=False) for result in results])

    def map_python(self, transform: Callable[[str], str], only_matching: str = "") -> "StringArray":
        """Apply `transform` to the strings that contain the regular expression `only_matching`."""

        def transform_batch(batch: pa.Array) -> pa.Array:
            if not (mask := pc.match_substring_regex(batch, only_matching)).true_count:
                return batch
            replacements = pa.array([*map(transform, batch.filter(mask).to_pylist())], pa.string())
            return pc.replace_with_mask(batch, mask, replacements)

        return self.map_arrow(transform_batch)

    def contains_regex(self, pattern: str) -> np.ndarray:
        """Return (n,) bool, True for each string in which Arrow finds `pattern`."""
        return self.map_to_numpy(pc.match_substring_regex, pattern)

    def fullmatch_regex(self, pattern: str) -> np.ndarray:
        """Return (n,) bool, True for each string that matches `pattern` in full.

        Non-ASCII strings use Python's `re`, because Arrow's character classes cover only ASCII.
        """
        is_match = self.contains_regex(f"^(?:{pattern})$")
        is_non_ascii = ~self.map_to_numpy(pc.string_is_ascii)
        matches = map(re.compile(pattern).fullmatch, self.filter(is_non_ascii))
        is_match[is_non_ascii] = [*map(bool, matches)]
        return is_match

    def fold_case(self) -> "StringArray":
        """Return the strings with `str.casefold` applied."""
        return self.map_python(str.casefold, NON_ASCII_PATTERN).map_arrow(pc.ascii_lower)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, StringArray):
            return self.arrow.equals(other.arrow.cast(self.arrow.type))
        if isinstance(other, list):
            return len(self) == len(other) and all(map(operator.eq, self, other))
        return NotImplemented

    def __add__(self, other: Sequence[str]) -> "StringArray":
        appended = StringArray(other).arrow.cast(self.arrow.type)
        return StringArray(pa.chunked_array(self.arrow.chunks + appended.chunks, self.arrow.type))

    def __radd__(self, other: Sequence[str]) -> "StringArray":
        return StringArray(other) + self

    def __reduce__(self) -> tuple:
        # A pickled slice would include the entire buffers that it shares.
        chunks = [pa.concat_arrays([chunk]) for chunk in self.arrow.chunks]
        return StringArray, (pa.chunked_array(chunks, self.arrow.type),)

    def __arrow_array__(self, type: pa.DataType | None = None) -> pa.Array | pa.ChunkedArray:
        arrow = self.arrow.cast(type or self.arrow.type)
        return arrow.chunk(0) if arrow.num_chunks == 1 else arrow

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(list(self), dtype or str)

    def __repr__(self) -> str:
        suffix = f" and {len(self) - 10:,} more" if len(self) > 10 else ""
        return f"{list(self[:10])}{suffix}"

    def _find_index(self, value: object) -> int:
        try:
            return pc.index(self.arrow, value).as_py() if isinstance(value, str) else -1
        except UnicodeEncodeError:
            return -1  # `value` contains a lone surrogate, which Arrow cannot store.
