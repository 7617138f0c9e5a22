"""The items of a collection: one row per image, with its labels, columns, group and split."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, SupportsIndex, overload

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from catalog.labels.label_matrix import LabelMatrix
from catalog.labels.strings import StringArray

TRAIN, VALIDATION, TEST = "train", "validation", "test"
SPLITS = (TRAIN, VALIDATION, TEST)
"""Ordered from least to most held out."""
OBJECT_COLUMN = "object"
"""The column that numbers the objects of a photograph when each object is an item."""


def format_item_name(file: str, object_number: int | None) -> str:
    """Return `file`, followed by `object_number` if there is one."""
    return f"{file}, object {object_number}" if object_number else file


class SkippedFile(NamedTuple):
    """A file that was not used, and the reason."""

    file: str
    reason: str


class SplitArray:
    """An array of split names, stored as one byte per image."""

    __slots__ = ("codes",)

    def __init__(self, split: "SplitArray | np.ndarray | Sequence[str]") -> None:
        """Accept split names, or their indices in SPLITS. Raise ValueError for any other value."""
        codes = split.codes if isinstance(split, SplitArray) else np.asarray(split)
        if codes.dtype.kind not in "iu":
            codes = np.select([codes == name for name in SPLITS], range(len(SPLITS)), -1)
        if len(codes) and not 0 <= codes.min() <= codes.max() < len(SPLITS):
            raise ValueError(f"Each split must be one of {SPLITS}.")
        self.codes: np.ndarray = codes.astype(np.uint8, copy=False)

    @classmethod
    def create_full(cls, row_count: int, split_name: str) -> "SplitArray":
        """Return `row_count` copies of `split_name`."""
        return cls(np.full(row_count, SPLITS.index(split_name), np.uint8))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def __len__(self) -> int:
        return len(self.codes)

    @overload
    def __getitem__(self, rows: SupportsIndex) -> str: ...

    @overload
    def __getitem__(self, rows: slice | np.ndarray | list[int]) -> "SplitArray": ...

    def __getitem__(self, rows: Any) -> "str | SplitArray":
        codes = self.codes[rows]
        return SplitArray(codes) if codes.ndim else SPLITS[codes]

    def __iter__(self) -> Iterator[str]:
        return map(SPLITS.__getitem__, self.codes.tobytes())

    def tolist(self) -> list[str]:
        return list(self)

    def isin(self, names: Sequence[str]) -> np.ndarray:
        """Return (n,) bool, True for each image whose split is in `names`."""
        return np.array([name in names for name in SPLITS])[self.codes]

    def __eq__(self, other: object) -> np.ndarray:
        if isinstance(other, SplitArray):
            return self.codes == other.codes
        return self.isin([other]) if isinstance(other, str) else np.asarray(self) == other

    def __ne__(self, other: object) -> np.ndarray:
        return ~(self == other)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """Return the names. Stored run fingerprints depend on this exact dtype."""
        return np.array(SPLITS, dtype or "U10")[self.codes]

    def __arrow_array__(self, type: pa.DataType | None = None) -> pa.Array:
        return pa.array(SPLITS, type).take(self.codes)

    def __repr__(self) -> str:
        return f"SplitArray({self[:10].tolist()}{', …' * (len(self) > 10)})"


@dataclass(frozen=True)
class Items:
    """Per-image metadata, in parallel arrays of n rows."""

    files: StringArray
    """POSIX paths relative to the image directory. A path repeats only for multiple objects."""
    labels: LabelMatrix
    columns: pa.Table
    """The label table's columns except the file name; no columns if there is no table."""
    groups: np.ndarray
    """(n,) int group ids. Images of one specimen share an id; every other image has a unique id."""
    split: SplitArray

    def __post_init__(self) -> None:
        object.__setattr__(self, "files", StringArray(self.files))
        object.__setattr__(self, "split", SplitArray(self.split))

    def __len__(self) -> int:
        return len(self.files)

    def take(self, rows: np.ndarray) -> "Items":
        """Return the items at the indices `rows`."""
        if len(rows) == len(self) and np.array_equal(rows, np.arange(len(self))):
            return self
        return replace(
            self,
            files=self.files.take(rows),
            labels=self.labels.take(rows),
            columns=self.columns.take(rows) if self.columns.num_columns else self.columns,
            groups=self.groups[rows],
            split=self.split[rows],
        )

    def with_object_numbers(self, object_numbers: Sequence[int | None]) -> "Items":
        """Return the items with `object_numbers` as the first column, replacing OBJECT_COLUMN."""
        names = [name for name in self.columns.column_names if name != OBJECT_COLUMN]
        columns = {OBJECT_COLUMN: pa.array(object_numbers, pa.int64())}
        columns |= {name: self.columns[name] for name in names}
        return replace(self, columns=pa.table(columns))

    def with_columns(self, extra_columns: pa.Table) -> "Items":
        """Return the items with `extra_columns` appended, except those whose names exist."""
        columns = dict(zip(self.columns.column_names, self.columns.columns, strict=True))
        new_names = [name for name in extra_columns.column_names if name not in columns]
        new_columns = {name: extra_columns[name] for name in new_names}
        return replace(self, columns=pa.table(columns | new_columns)) if new_columns else self

    def get_split_rows(self, *splits: str) -> np.ndarray:
        """Return the indices of the items in any of `splits`."""
        return np.flatnonzero(self.split.isin(splits))

    def concat_items(self, other: "Items") -> "Items":
        """Append `other`, which must have the same labels.

        Its group ids are offset to stay distinct. The result has the union of both sets of columns.
        """
        labels = LabelMatrix(
            self.labels.columns,
            sparse.vstack([self.labels.present, other.labels.present], format="csr"),
            np.vstack([self.labels.known, other.labels.known]),
        )
        names = dict.fromkeys([*self.columns.column_names, *other.columns.column_names])
        columns = {
            name: _concat_arrays(self._get_column(name), other._get_column(name)) for name in names
        }
        return Items(
            self.files + other.files,
            labels,
            pa.table(columns),
            np.append(self.groups, other.groups + self.groups.max(initial=-1) + 1),
            SplitArray(np.append(self.split.codes, other.split.codes)),
        )

    def overlay_values(self, other: "Items") -> "Items":
        """Return the items updated with the non-null values and known labels of `other`.

        `other` must have the same rows and columns.
        """
        columns = zip(self.columns.column_names, other.columns, self.columns, strict=True)
        table = pa.table({name: pc.coalesce(new, old) for name, new, old in columns})
        return replace(self, labels=self.labels.overlay_labels(other.labels), columns=table)

    def compute_changed_mask(self, other: "Items") -> np.ndarray:
        """Return (n,) bool, True where a value or label differs from the same row of `other`."""
        is_changed = (self.labels.present != other.labels.present).sum(1) > 0
        is_changed |= (self.labels.known != other.labels.known).any(1)
        for old, new in zip(self.columns, other.columns, strict=True):
            unequal = pc.coalesce(pc.not_equal(old, new), pc.xor(old.is_null(), new.is_null()))
            is_changed |= unequal.to_numpy()
        return is_changed

    def _get_column(self, name: str) -> pa.Array:
        """Return the column `name`, or nulls if it does not exist."""
        if name in self.columns.column_names:
            return self.columns[name].combine_chunks()
        return pa.nulls(len(self))


def _concat_arrays(*arrays: pa.Array) -> pa.Array:
    """Concatenate `arrays`, promoting mixed types to string if any is string, or else to float."""
    data_types = {array.type for array in arrays if array.null_count < len(array)}
    if len(data_types) > 1:
        data_types = {pa.string() if pa.string() in data_types else pa.float64()}
    data_type = data_types.pop() if data_types else pa.string()
    return pa.concat_arrays([array.cast(data_type, safe=False) for array in arrays])
