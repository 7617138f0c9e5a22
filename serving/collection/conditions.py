"""Evaluate one filter condition on one column of a segment."""

import re
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from catalog.labels.strings import StringArray
from catalog.labels.tag_lists import TagLists, parse_tag_lists_per_value
from catalog.labels.type_inference import fold_label, fold_labels, parse_label_column
from catalog.runtime.errors import UserError

ANY_OF, NONE_OF, ALL_OF = "in", "not", "all"
COMPARISONS = {"<": pc.less, "<=": pc.less_equal, ">": pc.greater, ">=": pc.greater_equal}
DATE_PATTERN = r"^\d{4}-\d\d(-\d\d([T ].*)?)?$"
_ZONE_PATTERN = r"([T ]\d[\d:.]*) ?(?:Z|[+-]\d\d:?(?:\d\d)?)$"
"""Matches a time of day, as group 1, and its time zone."""
_FIRST_MOMENT = "0001-01-01 00:00:00.000000000"
NUMBER_PATTERN = r"^-?(\d+\.?\d*|\.\d+)([eE][-+]?\d\d?)?$"


def is_valid_date(text: str) -> bool:
    """Return whether `text`, which matches DATE_PATTERN, is a valid month, date or timestamp."""
    try:
        datetime.fromisoformat(f"{text}-01" if len(text) == len("2021-03") else text)
    except ValueError:
        return False
    return True


class SegmentColumn:
    """One segment's values of a column. Its parsed tag lists are cached across conditions."""

    def __init__(self, values: pa.ChunkedArray, live_mask: np.ndarray | None = None) -> None:
        self.values, self.live_mask = values, live_mask

    @cached_property
    def distinct_values(self) -> StringArray:
        return StringArray(self.values.unique().drop_null())

    @cached_property
    def tag_lists(self) -> TagLists:
        return parse_tag_lists_per_value(self.distinct_values)

    @cached_property
    def explicit_tag_lists(self) -> TagLists:
        """The values with | or brackets, which are the only lists in a non-label column."""
        is_list = self.distinct_values.contains_regex(r"\||^\[")
        return parse_tag_lists_per_value(self.distinct_values.filter(is_list))


@dataclass(frozen=True)
class FilterCondition:
    """A membership test or comparison on one column."""

    column: str
    data_type: pa.DataType
    operator: str
    """ANY_OF or NONE_OF `values`, or a key of COMPARISONS, to compare with `values[0]`."""
    values: tuple
    label_mode: Literal["", "classes", "lists"] = ""
    """Whether the model parses the column as one class or as a tag list; "" for neither."""
    known_labels: tuple[str, ...] = ()
    """The column's labels, if `label_mode` is "lists"."""

    def compute_mask(self, segment_column: SegmentColumn) -> np.ndarray:
        """Return an (n,) mask of the rows that satisfy the condition."""
        if self.operator in COMPARISONS:
            return self._compare_values(segment_column).fill_null(False).to_numpy()
        values = [*self.values]
        if pa.types.is_string(self.data_type):
            find_matches = self._match_classes if self.label_mode == "classes" else self._match_tags
            values += find_matches(segment_column, [*filter(None, values)])
        is_match = pc.is_in(segment_column.values, pa.array(values, self.data_type)).to_numpy()
        return is_match == (self.operator == ANY_OF)

    def _compare_values(self, column: SegmentColumn) -> pa.ChunkedArray:
        bound, values, compare = self.values[0], column.values, COMPARISONS[self.operator]
        if isinstance(bound, str):
            local_bound = re.sub(_ZONE_PATTERN, r"\1", bound).replace("T", " ")
            return compare(self._format_local_times(column, len(local_bound)), local_bound)
        if pa.types.is_string(self.data_type):
            hint = "a number. Relabel or remove that item"
            values = self._require_format(column, NUMBER_PATTERN, hint)
        is_integer = isinstance(bound, int)
        return compare(values if is_integer else values.cast(pa.float64(), safe=False), bound)

    def _format_local_times(self, column: SegmentColumn, length: int) -> pa.ChunkedArray:
        """Return the dates as `length` characters, in the bound's time zone if it has one.

        Truncation makes a day include all its hours. A shorter value is padded to its first moment.
        """
        bound = self.values[0]
        if re.search(_ZONE_PATTERN, bound):
            hint = f"{bound!r}. Omit the bound's time zone, or give every value one"
            dates = self._require_format(column, _ZONE_PATTERN, hint)
            dates = pc.replace_substring_regex(dates, " ([Z+-])", r"\1")
            try:
                instants = dates.cast(pa.timestamp("ns", "UTC")).cast(pa.timestamp("ns"))
            except pa.ArrowInvalid as error:
                raise UserError(
                    f"The column {self.column!r} has an invalid time: {error}"
                ) from None
            offset = pa.scalar(datetime.fromisoformat(bound).utcoffset(), pa.duration("ns"))
            dates = pc.add(instants, offset).cast(pa.string())
        else:
            dates = self._require_format(column, DATE_PATTERN, "a date. Write dates as 2021-03-31")
            if length > len("2021-03-31"):
                dates = pc.replace_substring_regex(dates, _ZONE_PATTERN, r"\1")
        dates = pc.replace_substring(pc.utf8_slice_codeunits(dates, 0, length), "T", " ")
        for width in pc.unique(pc.utf8_length(dates)).drop_null().to_pylist():
            if padding := _FIRST_MOMENT[width:length]:
                padded = pc.binary_join_element_wise(dates, padding, "")
                dates = pc.if_else(pc.equal(pc.utf8_length(dates), width), padded, dates)
        return dates

    def _require_format(self, column: SegmentColumn, pattern: str, hint: str) -> pa.ChunkedArray:
        """Return the values, null where they fail `pattern`. Raise UserError if a live row does."""
        is_valid = pc.match_substring_regex(column.values, pattern).fill_null(True)
        is_invalid = ~is_valid.to_numpy() & (True if column.live_mask is None else column.live_mask)
        if is_invalid.any():
            value = column.values[int(is_invalid.argmax())].as_py()
            raise UserError(
                f"The column {self.column!r} holds {value!r}, so it cannot be compared with {hint}."
            )
        return pc.if_else(is_valid, column.values, None)

    def _match_classes(self, column: SegmentColumn, values: list[str]) -> list[str]:
        """Return stored values in the same class as one of `values`: Male for male, yes for 1."""
        stored_values = [*filter(None, column.distinct_values)]
        classes = parse_label_column(self.column, stored_values + values).tags_by_value
        requested_classes = {classes[value] for value in values}
        return [value for value in stored_values if classes[value] in requested_classes]

    def _match_tags(self, column: SegmentColumn, values: list[str]) -> list[str]:
        """Return the stored tag lists that contain one of `values`.

        A label column ignores case and width, except between labels that differ only in those.
        """
        lists = column.tag_lists if self.label_mode else column.explicit_tag_lists
        tags = lists.tags.categories
        is_requested = tags.isin(values)
        if self.label_mode:
            matches_folded = fold_labels(tags).isin([*map(fold_label, values)])
            folded_labels = {fold_label(value) for value in values if value in self.known_labels}
            variants = [label for label in self.known_labels if fold_label(label) in folded_labels]
            is_requested = is_requested | (matches_folded & ~tags.isin(variants))
        value_indices = np.unique(lists.value_indices[is_requested[lists.tags.codes]])
        matches = lists.raw_values.take(value_indices)
        # A label that contains a comma is not a list.
        comma_labels = [label for label in self.known_labels if "," in label]
        return [*matches.filter(~matches.isin(comma_labels))]
