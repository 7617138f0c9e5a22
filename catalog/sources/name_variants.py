"""Normalise file names and specimen ids, so that different spellings compare equal."""

import re
from collections.abc import Sequence
from difflib import get_close_matches
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc

from catalog.images.suffixes import IMAGE_SUFFIXES, UNSUPPORTED_SUFFIX_REASONS
from catalog.labels.strings import StringArray
from catalog.labels.text import UNNORMALISED_PATTERN, normalise_text

MAX_SUGGESTION_CANDIDATES = 5000
_SUFFIXES = sorted({*IMAGE_SUFFIXES, *UNSUPPORTED_SUFFIX_REASONS})


def normalise_path(name: str) -> str:
    """Return `name` case-folded, with forward slashes and no leading ./. A URL is unquoted."""
    name = unquote(name) if "://" in name else name
    return normalise_text(name).casefold().replace("\\", "/").replace("//", "/").removeprefix("./")


def strip_image_suffix(name: str) -> str:
    """Remove an image extension from a normalised name. Any other dot is part of the name."""
    stem, dot, suffix = name.rpartition(".")
    is_image = suffix in IMAGE_SUFFIXES or suffix in UNSUPPORTED_SUFFIX_REASONS
    return stem if dot and is_image else name


def get_normalised_stem(name: str) -> str:
    """Return the normalised base name, without directories or an image extension."""
    return strip_image_suffix(normalise_path(name).rpartition("/")[2])


def normalise_paths(names: StringArray) -> StringArray:
    """Apply `normalise_path` to an array. Names that need only lower-casing stay in Arrow."""
    pattern = rf"{UNNORMALISED_PATTERN}|\\|//|^\./"
    return names.map_python(normalise_path, pattern).map_arrow(pc.ascii_lower)


def strip_image_suffixes(names: StringArray) -> StringArray:
    """Apply `strip_image_suffix` to an array."""

    def strip_batch(batch: pa.Array) -> pa.Array:
        stem, suffix = _split_last(batch, ".")
        is_image = pc.and_(pc.match_substring(batch, "."), pc.is_in(suffix, pa.array(_SUFFIXES)))
        return pc.if_else(is_image, stem, batch)

    return names.map_arrow(strip_batch)


def get_normalised_stems(names: StringArray) -> StringArray:
    """Apply `get_normalised_stem` to an array."""
    return strip_image_suffixes(get_path_tails(normalise_paths(names), 0))


def get_parent_paths(names: StringArray) -> StringArray:
    """Return the text before each name's last slash, or "" if it has none."""
    return names.map_arrow(lambda batch: _split_last(batch, "/")[0])


def get_path_tails(names: StringArray, depth: int) -> StringArray:
    """Keep the base name and innermost `depth` directories. Each name must have that many."""

    def trim_batch(batch: pa.Array) -> pa.Array:
        absolute_paths = pc.binary_join_element_wise("", batch, "/")
        parts = pc.split_pattern(absolute_paths, "/", max_splits=depth + 1, reverse=True)
        return pc.binary_join(pc.list_slice(parts, 1), "/")

    return names.map_arrow(trim_batch)


def _split_last(batch: pa.Array, separator: str) -> tuple[pa.Array, pa.Array]:
    """Return the text before and after the last `separator`, like `str.rpartition`."""
    strings = pc.binary_join_element_wise("", batch, separator)
    strings = pc.if_else(pc.match_substring(batch, separator), batch, strings)
    parts = pc.split_pattern(strings, separator, max_splits=1, reverse=True)
    return pc.list_element(parts, 0), pc.list_element(parts, 1)


def tokenise_name(name: str) -> tuple[str, ...]:
    """Return the alphanumeric runs of the normalised path, without an image extension."""
    return tuple(re.findall(r"[^\W_]+", strip_image_suffix(normalise_path(name))))


def join_tokens(tokens: Sequence[str]) -> str:
    """Concatenate `tokens`, keeping a space only between digits.

    X.y_TX_17 and Xy_TX17 therefore give the same result, but 1_12 and 11_2 do not.
    """
    return re.sub(r"(?<!\d) | (?!\d)", "", " ".join(tokens))


def make_fuzzy_key(name: str) -> str:
    """Return the letters and numbers of `name`, for comparisons that ignore punctuation."""
    return join_tokens(tokenise_name(name))


def suggest_closest_pairs(files: Sequence[str], values: Sequence[str]) -> list[str]:
    """Return "'file' and 'value'" for each of the first three files that resembles a value."""
    value_by_stem = {
        get_normalised_stem(value): value
        for value in values[:MAX_SUGGESTION_CANDIDATES]
        if 0 < len(value) < 256
    }
    return [
        f"{file!r} and {value_by_stem[stem]!r}"
        for file in files[:3]
        for stem in get_close_matches(get_normalised_stem(file), value_by_stem, n=1)
    ]
