"""Split list-valued table entries into tags."""

import ast
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from catalog.labels.column import CategoricalColumn
from catalog.labels.strings import StringArray
from catalog.labels.text import UNNORMALISED_PATTERN, normalise_text

BRACKETED_LIST_PATTERN = r"(?s)^\[.*\]$"


@dataclass(frozen=True)
class TagLists:
    """Distinct raw values, and the tags that each one lists."""

    raw_values: StringArray
    tags: CategoricalColumn
    """The tags of all raw values, concatenated in order."""
    value_indices: np.ndarray
    """(tags,) index in `raw_values` of each tag's value."""

    @classmethod
    def from_single_tags(cls, raw_values: StringArray) -> "TagLists":
        """Treat each non-empty value as one tag."""
        is_non_empty = raw_values.map_to_numpy(pc.binary_length) > 0
        value_indices = np.flatnonzero(is_non_empty)
        codes = np.arange(len(value_indices), dtype=np.int32)
        tags = CategoricalColumn(raw_values.filter(is_non_empty), codes)
        return cls(raw_values, tags, value_indices)

    @property
    def tag_counts(self) -> np.ndarray:
        """(raw_values,) number of tags in each value."""
        return np.bincount(self.value_indices, minlength=len(self.raw_values))

    def keep_unsplit(self, unsplit_mask: np.ndarray) -> "TagLists":
        """Return the lists with each value where `unsplit_mask` is True as a single tag."""
        is_retained, indices = (~unsplit_mask[self.value_indices], np.flatnonzero(unsplit_mask))
        value_indices = np.append(self.value_indices[is_retained], indices)
        tags = CategoricalColumn.from_values(self.tags.categories + self.raw_values.take(indices))
        new_codes = len(self.tags.categories) + np.arange(len(indices))
        codes = np.append(self.tags.codes[is_retained], new_codes)
        order = np.argsort(value_indices, kind="stable")
        return TagLists(self.raw_values, tags.take(codes[order]), value_indices[order])

    def to_dict(self) -> dict[str, tuple[str, ...]]:
        """Return the tags of each non-empty raw value."""
        tags, sizes = iter(self.tags), zip(self.raw_values, self.tag_counts.tolist(), strict=True)
        return {value: tuple(islice(tags, size)) for value, size in sizes if value}


def parse_tag_lists(raw_values: StringArray) -> TagLists:
    """Split `raw_values` at the column's highest-priority separator: "|", then ";", then ",".

    A tag may therefore contain a lower-priority separator.
    """
    is_unbracketed = ~raw_values.contains_regex(BRACKETED_LIST_PATTERN)
    separators = (
        symbol for symbol in "|;" if raw_values.contains_regex(f"[{symbol}]")[is_unbracketed].any()
    )
    lists = _split_values(raw_values, next(separators, ","))
    categories, codes = lists.tags.categories, lists.tags.codes
    if not categories.contains_regex(r"[;,[]").any():
        return lists
    # Hand-typed columns mix "a;b" and "a, b", so split a tag again if all its parts are tags.
    subtags = _split_values(categories, ";,")
    subtag_codes = subtags.tags.categories.find_indices_in(categories)[subtags.tags.codes]
    unknown_counts = np.bincount(subtags.value_indices[subtag_codes < 0], minlength=len(categories))
    is_split = (unknown_counts == 0)[codes] & is_unbracketed[lists.value_indices]
    offsets = np.cumsum(subtags.tag_counts) - subtags.tag_counts
    # Replace each tag by a run of `subtag_codes`, or by its own code, which is appended to them.
    counts = np.where(is_split, subtags.tag_counts[codes], 1)
    starts = np.where(is_split, offsets[codes], len(subtag_codes) + codes)
    indices = np.repeat(starts - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())
    codes = np.append(subtag_codes, np.arange(len(categories), dtype=np.int32))[indices]
    tags = CategoricalColumn.from_codes(categories, codes)
    return TagLists(raw_values, tags, np.repeat(lists.value_indices, counts))


def parse_tag_lists_per_value(raw_values: StringArray) -> TagLists:
    """Split each value at its own highest-priority separator, for values from several tables."""

    def normalise_separators(batch: pa.Array) -> pa.Array:
        for separator in ";,":
            has_separator = pc.match_substring_regex(batch, rf"{BRACKETED_LIST_PATTERN}|\|")
            batch = pc.if_else(has_separator, batch, pc.replace_substring(batch, separator, "|"))
        return batch

    lists = _split_values(raw_values.map_arrow(normalise_separators), "|")
    return replace(lists, raw_values=raw_values)


def _split_values(raw_values: StringArray, separators: str) -> TagLists:
    """Split `raw_values` at either of one or two `separators`, and parse bracketed lists."""
    tag_chunks, tag_counts = [], []
    for batch in raw_values.iter_batches():
        unified = pc.replace_substring(batch, separators[-1], separators[0])
        lists = pc.split_pattern(unified, separators[0])
        if (is_bracketed := pc.match_substring_regex(batch, BRACKETED_LIST_PATTERN)).true_count:
            texts = pc.if_else(is_bracketed, batch, "").tolist()
            literals = [_parse_bracketed_list(text) if text else [] for text in texts]
            lists = pc.if_else(is_bracketed, pa.array(literals, lists.type), lists)
        tag_chunks.append(lists.flatten())
        tag_counts.append(lists.value_lengths().to_numpy())
    tags = CategoricalColumn.from_values(StringArray(pa.chunked_array(tag_chunks)))
    tags = tags.rename_categories(tags.categories.map_python(normalise_text, UNNORMALISED_PATTERN))
    value_indices = np.arange(len(raw_values), dtype=np.int32).repeat(np.concatenate(tag_counts))
    mask = tags.non_empty_mask
    tags = CategoricalColumn.from_codes(tags.categories, tags.codes[mask])
    return TagLists(raw_values, tags, value_indices[mask])


def _parse_bracketed_list(value: str) -> list[str]:
    """Return the normalised elements of `value`, a list in square brackets."""
    elements: Iterable[object]
    try:
        # NumPy prints a list without commas, which Python would parse as one concatenated string.
        elements = ast.literal_eval(value.replace("' '", "', '"))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        elements = (element.strip(" '\"") for element in re.split("[|;,]", value[1:-1]))
    return [normalise_text(str(element)) for element in elements if element is not None]
