"""Match table rows to images by file name."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from catalog.labels.column import CategoricalColumn, factorise_codes, find_first_indices
from catalog.labels.items import OBJECT_COLUMN
from catalog.labels.strings import StringArray
from catalog.labels.tables import FILE_COLUMN_NAMES, TextTable
from catalog.labels.text import normalise_header
from catalog.runtime.errors import UserError, format_list
from catalog.sources.conflict_resolution import (
    NO_ROW,
    RowMatches,
    report_fuzzy_matches,
    resolve_row_matches,
)
from catalog.sources.lookup import NO_FILE, look_up_files
from catalog.sources.name_variants import (
    get_normalised_stem,
    get_normalised_stems,
    make_fuzzy_key,
    normalise_path,
    strip_image_suffixes,
)

MAX_FUZZY_CANDIDATES = 50
VALUE_SAMPLE_SIZE = 1000
ANY_OBJECT = 0
"""A wildcard object number, which matches the row of a photograph's first object."""


def infer_file_column(table: TextTable, files: Sequence[str], warnings: list[str]) -> str | None:
    """Return the column of `table` that contains the names of `files`, or None.

    Raise UserError if the table has no header row or several columns qualify.
    """
    names = StringArray(files)
    exact_column = _find_file_column(table, names, warnings, get_normalised_stems)
    return exact_column or _find_file_column(table, names, warnings, _make_stem_keys)


def _make_stem_key(name: str) -> str:
    """Return the stem of `name` without punctuation. Plus and minus signs remain significant."""
    return make_fuzzy_key(
        re.sub(r"(?<![^\W_])-(?=\d)", "minus", get_normalised_stem(name)).replace("+", "plus")
    )


def _make_stem_keys(names: StringArray) -> StringArray:
    return names.map_python(_make_stem_key)


def _find_file_column(
    table: TextTable,
    files: StringArray,
    warnings: list[str],
    make_keys: Callable[[StringArray], StringArray],
) -> str | None:
    """Return the column that best matches `files` under `make_keys`, preferring standard names."""
    file_keys = make_keys(files)

    def filter_matching(values: StringArray) -> StringArray:
        keys = make_keys(values)
        return values.filter(keys.isin(file_keys) & keys.contains_regex("(?s)."))

    @cache
    def count_matches(header: str) -> tuple[int, int]:
        """Return the numbers of distinct matching values: (with an image extension, in total)."""
        values = filter_matching(table.columns[header].categories).fold_case()
        variants = values, strip_image_suffixes(values)
        lengths = (variant.map_to_numpy(pc.binary_length) for variant in variants)
        return int(np.not_equal(*lengths).sum()), len(values)

    preferred = [name for name in table.columns if normalise_header(name) in FILE_COLUMN_NAMES]
    preferred = [
        name
        for name in preferred
        if filter_matching(table.columns[name].categories[:VALUE_SAMPLE_SIZE])
        or count_matches(name)[1]
    ]
    preferred = [name for name in preferred if normalise_header(name) == "file"] or preferred
    best = (
        preferred[0] if len(preferred) == 1 else max(preferred or table.columns, key=count_matches)
    )
    if not preferred and filter_matching(StringArray([best])):
        raise UserError(
            f"{table.name} has no header row: it starts with the image {best!r}. "
            "Add a first row that names the columns, such as: file,species"
        )
    if not preferred and not count_matches(best)[1]:
        return None
    if len(preferred) == 1:
        return best
    # If files are named 1.jpg and 2.jpg, a column of row numbers matches them too.
    extension_count, match_count = count_matches(best)
    min_counts = 0.8 * extension_count, 0.8 * match_count
    headers = [name for name in preferred or table.columns if count_matches(name) >= min_counts]
    headers = [h for h in headers if not re.fullmatch(r"column \d+|Unnamed: \d+", h)] or headers
    columns = (table.columns[name] for name in headers)
    key_columns = (column.rename_categories(make_keys(column.categories)) for column in columns)
    if len(headers) > 1 and any(left != right for left, right in pairwise(key_columns)):
        raise UserError(
            f"Several columns of {table.name} could be the file names: "
            f"{format_list(map(repr, headers))}. Name the right one 'file', and rename the others."
        )
    best = max(headers, key=count_matches)
    warnings.append(f"Using column {best!r} of {table.name} as the file names.")
    return best


def match_rows_by_name(
    table: TextTable,
    column_name: str,
    files: Sequence[str],
    directory: Path,
    warnings: list[str],
    allow_partial: bool = False,
) -> np.ndarray:
    """Return the (files,) index of the row that names each file most exactly, or NO_ROW.

    `files` are relative to `directory`. With `allow_partial`, images without a row are expected
    and not reported. Raise UserError if a name matches several files.
    """
    column, files = table.columns[column_name], StringArray(files)
    lookup = look_up_files(column.categories, files, normalise_path(directory.resolve().name))
    if lookup.ambiguous_matches:
        code, candidates = min(lookup.ambiguous_matches.items())
        row_number = table.row_numbers[int((column.codes == code).argmax())]
        raise UserError(
            f"{column.categories[code]!r} in row {row_number} of {table.name} matches more than "
            f"one file: {format_list(files.take(candidates))}. Include its directory and extension."
        )
    file_of_row, scores = lookup.file_indices[column.codes], lookup.match_scores[column.codes]
    rows = np.flatnonzero(file_of_row != NO_FILE).astype(np.int32)
    matched_files, file_codes = factorise_codes(file_of_row[rows], len(files))
    best_scores = np.zeros(len(matched_files), scores.dtype)
    np.maximum.at(best_scores, file_codes, scores[rows])
    is_best = scores[rows] == best_scores[file_codes]
    rows, file_codes = rows[is_best], file_codes[is_best]
    first_rows = rows[find_first_indices(file_codes, len(matched_files))]
    first_duplicate_rows = np.arange(len(column), dtype=np.int32)
    first_duplicate_rows[rows] = first_rows[file_codes]
    # If any row includes the image directory, as in test/a.jpg, train/b.jpg must not match b.jpg.
    root_agreement = lookup.root_agreement[column.codes[first_rows]]
    is_accepted = (root_agreement >= 0) | (not (root_agreement > 0).any())
    matches = RowMatches(matched_files[is_accepted], first_rows[is_accepted])
    extension_differs = ~lookup.same_extension[column.codes[matches.row_indices]]
    if names := files.take(matches.file_indices[extension_differs]):
        warnings.append(f"Matched to a row with a different extension: {format_list(names)}.")
    unmatched_rows = np.flatnonzero(file_of_row == NO_FILE)
    fuzzy_matches = _match_fuzzy_names(column, unmatched_rows, files, matches.file_indices)
    report_fuzzy_matches(table, column_name, files, fuzzy_matches, "punctuation", warnings)
    hint = f"If the rows are specimens whose id is in each name, pass --id-column {column_name!r}."
    hint = "Spell them identically." if allow_partial else hint
    matches = matches.concat_matches(fuzzy_matches)
    return resolve_row_matches(
        table, column_name, files, matches, first_duplicate_rows, warnings, allow_partial, hint
    )


def _match_fuzzy_names(
    column: CategoricalColumn, rows: np.ndarray, files: StringArray, matched_files: np.ndarray
) -> RowMatches:
    """Match unmatched `rows` to files outside `matched_files`, ignoring punctuation.

    A match must be one-to-one among all rows and files with the same key and directories.
    """
    is_free = np.ones(len(files), bool)
    is_free[matched_files] = False
    file_indices = np.full(len(rows), NO_FILE)
    if not len(rows) or not is_free.any():
        return RowMatches(file_indices[:0], rows[:0])
    keys = CategoricalColumn.from_values(
        _make_stem_keys(column.categories.take(column.codes[rows]))
    )
    free_keys = _make_stem_keys(files.filter(is_free))
    has_candidate = keys.categories.isin(free_keys)[keys.codes] & keys.non_empty_mask
    if has_candidate.any():
        row_keys = _make_stem_keys(column.categories).find_indices_in(keys.categories)[column.codes]
        get_rows = _build_inverted_index(row_keys)
        get_files = _build_inverted_index(_make_stem_keys(files).find_indices_in(keys.categories))
    for i in np.flatnonzero(has_candidate):
        key_rows, key_files = get_rows(keys.codes[i]), get_files(keys.codes[i])
        if max(len(key_rows), len(key_files)) <= MAX_FUZZY_CANDIDATES:
            hits = [j for j in key_files if _have_same_directories(column[rows[i]], files[j])]
            if len(hits) == 1 and is_free[hits[0]]:
                count = sum(_have_same_directories(column[row], files[hits[0]]) for row in key_rows)
                file_indices[i] = hits[0] if count == 1 else NO_FILE
    return RowMatches(file_indices[file_indices != NO_FILE], rows[file_indices != NO_FILE])


def _build_inverted_index(codes: np.ndarray) -> Callable[[int], np.ndarray]:
    """Return a function from a code to its indices in `codes`, where -1 means no code."""
    order, offsets = np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes + 1))
    return lambda code: order[offsets[code] : offsets[code + 1]]


def _have_same_directories(*names: str) -> bool:
    """Compare the directories of two paths, innermost first, as far as both have any."""
    parents = (reversed(normalise_path(name).split("/")[:-1]) for name in names)
    return all(_make_stem_key(a) == _make_stem_key(b) for a, b in zip(*parents, strict=False))


def match_rows_by_object(
    table: TextTable,
    files: StringArray,
    object_numbers: Sequence[int],
    match_rows: Callable[[TextTable, StringArray], np.ndarray],
) -> np.ndarray:
    """Return the (files,) row index of each object, or NO_ROW.

    `files` repeats a photograph once per object, parallel to `object_numbers`. Its objects share
    one row unless the table has an object column, whose values must be integers.
    """
    if not (header := table.find_column_name(OBJECT_COLUMN)):
        unique_files = StringArray(files.arrow.unique().sort())
        return match_rows(table, unique_files)[files.find_indices_in(unique_files)]
    rows, column = np.full(len(files), NO_ROW), table.columns[header]
    for value in column.categories:
        if not (value.isdecimal() and len(value) < 9):
            raise UserError(f"{table.name} has the object {value!r}. Objects are numbered from 1.")
    row_objects = np.fromiter(map(int, column.categories), int)[column.codes]
    file_objects = np.asarray(object_numbers)
    for number in np.unique(row_objects)[::-1]:
        object_rows = np.flatnonzero(row_objects == number)
        if not len(file_indices := np.flatnonzero(np.isin(file_objects, [number, ANY_OBJECT]))):
            continue
        matches = match_rows(table.take(object_rows), files.take(file_indices))
        rows[file_indices] = np.where(matches == NO_ROW, rows[file_indices], object_rows[matches])
    return rows
