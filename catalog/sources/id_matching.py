"""Match table rows that describe specimens to the images whose paths contain their ids."""

import re
from array import array
from collections.abc import Container, Iterator, Sequence
from itertools import combinations

import numpy as np

from catalog.labels.column import CategoricalColumn, find_first_indices
from catalog.labels.strings import StringArray
from catalog.labels.tables import FILE_COLUMN_NAMES, TextTable
from catalog.labels.text import normalise_header
from catalog.runtime.errors import UserError, format_list
from catalog.sources.conflict_resolution import (
    RowMatches,
    report_fuzzy_matches,
    resolve_row_matches,
)
from catalog.sources.name_variants import (
    get_normalised_stem,
    join_tokens,
    make_fuzzy_key,
    suggest_closest_pairs,
    tokenise_name,
)

NO_ID = -1
FILE_SAMPLE_SIZE, MAX_NAME_TOKENS = 200, 24
_ID_HEADER = re.compile(
    r"(?i)^(id|(specimen|individual|voucher|sample|catalog(ue)?)[\W_]*(id|no|number|code)?)\W*$"
)


def infer_id_column(table: TextTable, files: Sequence[str], warnings: list[str]) -> str:
    """Return the specimen id column of a table that has no file name column.

    It must be the only matching column with an id-like header, and its non-numeric values must
    match most of a sample of `files`. Otherwise raise UserError that lists the candidates.
    """
    sample = files[:: max(1, len(files) // FILE_SAMPLE_SIZE)]
    sample_keys = {key for file in sample for key in _iter_candidate_keys(file)}
    matches = {}
    for header, column in table.columns.items():
        ids = {
            key: text for text in column.categories if (key := make_fuzzy_key(text)) in sample_keys
        }
        if pairs := [(file, ids[key]) for file in sample for key in _find_keys(file, ids)]:
            matches[header] = pairs
    id_headers = [
        header
        for header in matches
        if _ID_HEADER.search(header) or normalise_header(header) in FILE_COLUMN_NAMES
    ]
    id_pairs = matches[id_headers[0]] if len(id_headers) == 1 else []
    if 2 * sum(not value.isdigit() for _, value in id_pairs) > len(sample):
        file, value = id_pairs[0]
        warnings.append(
            f"Using column {id_headers[0]!r} of {table.name} as ids within the file names, because "
            f"{value!r} is in {file!r}. Images with the same id stay in one split."
        )
        return id_headers[0]
    options = [
        f"--id-column {header!r} would match {pairs[0][0]!r} to {pairs[0][1]!r}"
        for header, pairs in sorted(matches.items(), key=lambda item: -len(set(item[1])))
    ]
    values = [value for column in table.columns.values() for value in column[:FILE_SAMPLE_SIZE]]
    suggestions = "; ".join(suggest_closest_pairs(files, values))
    raise UserError(
        f"No column of {table.name} matches any image name, such as {files[0]!r}. "
        f"Its columns are {format_list(table.columns, 10)}. "
        + (
            f"If its rows are specimens, {format_list(options, 3)}."
            if options
            else f"The closest matches are {suggestions}. " * bool(suggestions) + "Check the "
            "directory. If the rows are specimens whose id is in each file name, pass --id-column."
        )
    )


def match_rows_by_id(
    table: TextTable, column_name: str, files: StringArray, warnings: list[str]
) -> np.ndarray:
    """Return the (files,) index of the row whose id occurs as whole tokens in each path, or NO_ROW.

    Files without such a match fall back to fuzzy matching. Raise UserError if a path has two ids.
    """
    column = table.columns[column_name]
    ids = column.rename_categories(
        column.categories.map_python(lambda value: " ".join(tokenise_name(value)))
    )
    first_row = find_first_indices(ids.codes, len(ids.categories))
    is_numeric = np.fromiter(map(str.isdigit, ids.categories), bool)
    file_indices, positions, codes = _find_id_occurrences(files, ids.categories)
    is_accepted, suspect_files = np.ones(len(codes), bool), file_indices[:0]
    rejected_files = file_indices[:0]
    id_position = _infer_id_position(positions[is_numeric[codes]], codes[is_numeric[codes]])
    if id_position is not None:
        # In a name with an id at id_position, numbers at other positions are not ids.
        has_id_at_position = np.isin(file_indices, file_indices[positions == id_position])
        is_accepted = ~has_id_at_position | (positions == id_position) | ~is_numeric[codes]
        # Nor are they in a name whose number at id_position is an id that the table lacks.
        is_misplaced = ~has_id_at_position & is_numeric[codes]
        is_accepted[is_misplaced] = [
            not _has_number_at(name, id_position) for name in files.take(file_indices[is_misplaced])
        ]
        is_misplaced &= is_accepted
        regular_codes = np.unique(codes[positions == id_position])
        for position in np.unique(positions[is_misplaced]):
            is_candidate = is_misplaced & (positions == position)
            is_accepted[is_candidate] = _is_naming_scheme(codes[is_candidate], regular_codes)
        suspect_files = np.setdiff1d(file_indices[is_misplaced], file_indices[is_accepted])
        rejected_files = file_indices[~is_accepted]
    file_indices, codes = file_indices[is_accepted], codes[is_accepted]
    file_ids = np.full(len(files), NO_ID)
    file_ids[file_indices] = codes
    if len(ambiguous := file_indices[file_ids[file_indices] != codes]):
        conflicts = sorted(set(codes[file_indices == ambiguous[0]]), key=ids.categories.__getitem__)
        raise UserError(
            f"The name {files[ambiguous[0]]!r} contains more than one {column_name} of "
            f"{table.name}: {format_list(repr(column[first_row[code]]) for code in conflicts)}. "
            "Rename the file, or list file names in the table and omit --id-column."
        )
    if len(suspect_files):
        warnings.append(
            f"Not matched, because their number is at a position where other names have no "
            f"{column_name} ({len(suspect_files):,}): {format_list(files.take(suspect_files))}. "
            "Rename them like the others."
        )
    unmatched = np.setdiff1d(np.flatnonzero(file_ids == NO_ID), rejected_files)
    fuzzy_ids = _match_fuzzy_ids(files.take(unmatched), ids.categories)
    matches = RowMatches(np.flatnonzero(file_ids != NO_ID), first_row[file_ids[file_ids != NO_ID]])
    fuzzy_matches = RowMatches(
        unmatched[fuzzy_ids != NO_ID], first_row[fuzzy_ids[fuzzy_ids != NO_ID]]
    )
    ignored_text = f"punctuation, or letters after the {column_name}"
    report_fuzzy_matches(table, column_name, files, fuzzy_matches, ignored_text, warnings)
    hint = "To match them, list the file names in a column named file and omit --id-column."
    matches = matches.concat_matches(fuzzy_matches)
    return resolve_row_matches(
        table, column_name, files, matches, first_row[ids.codes], warnings, hint=hint
    )


def _find_id_occurrences(files: StringArray, ids: StringArray) -> np.ndarray:
    """Return (3, occurrences): the file index, token position and id index of each occurrence.

    Each of `ids` is tokens joined by spaces. Position 0 is the first token of the base name, and
    tokens of directories have negative positions.
    """
    code_by_id = {id_text: code for code, id_text in enumerate(ids) if id_text}
    lengths = sorted({id_text.count(" ") + 1 for id_text in code_by_id}, reverse=True)
    occurrences = array("i")
    for file_index, name in enumerate(files):
        name = re.sub(r" \(\d+\)(?=\.\w+$)", "", name)  # File managers name copies "a (2).jpg".
        tokens, name_start = tokenise_name(name), len(tokenise_name(name.rpartition("/")[0]))
        spans: list[tuple[int, int]] = []
        for start, stop in ((i, i + n) for n in lengths for i in range(len(tokens) - n + 1)):
            code = code_by_id.get(" ".join(tokens[start:stop]), NO_ID)
            # "A-1" inside "A-1-2" is part of the longer id.
            if code != NO_ID and not any(left <= start and stop <= right for left, right in spans):
                spans.append((start, stop))
                occurrences.extend((file_index, start - name_start, code))
    return np.asarray(occurrences).reshape(-1, 3).T


def _has_number_at(file: str, position: int) -> bool:
    """Return whether `file` has a numeric token at `position`, as in `_find_id_occurrences`."""
    tokens = tokenise_name(file)
    index = position + len(tokenise_name(file.rpartition("/")[0]))
    return 0 <= index < len(tokens) and tokens[index].isdigit()


def _is_naming_scheme(codes: np.ndarray, regular_codes: np.ndarray) -> bool:
    """Return whether the id indices `codes`, found at an unusual position, denote specimens.

    They do if few of them are among the distinct `regular_codes`, found at the usual position, or
    if they are over half as many. Otherwise they may number views or boxes.
    """
    codes = np.unique(codes)
    return bool(2 * len(codes) > len(regular_codes) or np.isin(codes, regular_codes).mean() < 0.5)


def _infer_id_position(positions: np.ndarray, codes: np.ndarray) -> int | None:
    """Return the token position with the most distinct numeric ids, or None if there is a tie.

    Other numbers in a name, such as that of a view or a box, take few distinct values.
    """
    position_per_id = np.unique(positions.astype(np.int64) * 2**32 + codes) // 2**32
    unique_positions, id_counts = np.unique(position_per_id, return_counts=True)
    best_positions = unique_positions[id_counts == id_counts.max(initial=0)]
    return int(best_positions[0]) if len(best_positions) == 1 else None


def _match_fuzzy_ids(files: StringArray, ids: StringArray) -> np.ndarray:
    """Return the (files,) index of each name's only id, or NO_ID if it has none or several.

    Punctuation is ignored, as are letters that follow an id's final digit.
    """
    file_ids = np.full(len(files), NO_ID)
    if not files:
        return file_ids
    keys = CategoricalColumn.from_values(ids.map_python(lambda id_text: join_tokens([id_text])))
    unambiguous_codes = np.where(
        keys.category_counts == 1, find_first_indices(keys.codes, len(keys.categories)), NO_ID
    )
    code_by_key = dict(zip(keys.categories, unambiguous_codes.tolist(), strict=True))
    for file_index, name in enumerate(files):
        name_keys = {*_find_keys(name, code_by_key)}
        if len(name_keys) == 1 and (code := code_by_key[name_keys.pop()]) != NO_ID:
            # A numeric id must start the name: in s_900_1b.jpg, 1 is not a specimen.
            is_spurious = ids[code].isdigit() and not get_normalised_stem(name).startswith(
                ids[code]
            )
            file_ids[file_index] = NO_ID if is_spurious else code
    return file_ids


def _find_keys(file: str, keys: Container[str]) -> list[str]:
    """Return the fuzzy `keys` in `file` that start at a token and end at a token or a number."""
    tokens, matched_keys, matched_stop = tokenise_name(file)[-MAX_NAME_TOKENS:], [], 0
    for start in range(len(tokens)):
        for stop in range(len(tokens), max(start, matched_stop), -1):
            if key := next(filter(keys.__contains__, _iter_key_variants(tokens[start:stop])), ""):
                matched_keys.append(key)
                matched_stop = stop
                break
    return matched_keys


def _iter_candidate_keys(file: str) -> Iterator[str]:
    """Yield every key that `_find_keys` could match in `file`."""
    tokens = tokenise_name(file)[-MAX_NAME_TOKENS:]
    for start, stop in combinations(range(len(tokens) + 1), 2):
        yield from _iter_key_variants(tokens[start:stop])


def _iter_key_variants(tokens: Sequence[str]) -> Iterator[str]:
    """Yield the key of `tokens`, then drop letters after its last digit, such as D in AB0001D."""
    key = join_tokens(tokens)
    suffix = re.search(r"(?<=\d)\D+$", tokens[-1])
    return (key[: len(key) - count] for count in range(1 + len(suffix[0] if suffix else "")))
