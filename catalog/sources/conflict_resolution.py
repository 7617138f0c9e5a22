"""Assign each image one matching table row, and report duplicate and unmatched rows."""

from typing import NamedTuple

import numpy as np

from catalog.labels.column import find_first_indices
from catalog.labels.strings import StringArray
from catalog.labels.tables import TextTable
from catalog.runtime.errors import UserError, format_list
from catalog.sources.name_variants import MAX_SUGGESTION_CANDIDATES, suggest_closest_pairs

NO_ROW = -1


class RowMatches(NamedTuple):
    """Parallel arrays of distinct file indices and the first table row that matches each file."""

    file_indices: np.ndarray
    row_indices: np.ndarray

    def concat_matches(self, other: "RowMatches") -> "RowMatches":
        return RowMatches(
            np.append(self.file_indices, other.file_indices),
            np.append(self.row_indices, other.row_indices),
        )


def report_fuzzy_matches(
    table: TextTable,
    column_name: str,
    files: StringArray,
    fuzzy_matches: RowMatches,
    ignored_text: str,
    warnings: list[str],
) -> None:
    """Append a warning with examples of `fuzzy_matches`. `ignored_text` says what was ignored."""
    if count := len(fuzzy_matches.file_indices):
        pairs = zip(fuzzy_matches.file_indices[:3], fuzzy_matches.row_indices, strict=False)
        examples = (f"{files[i]!r} to {table.columns[column_name][row]!r}" for i, row in pairs)
        warnings.append(
            f"Matched by ignoring {ignored_text} ({count:,}): {format_list(examples, 3, count)}."
        )


def resolve_row_matches(
    table: TextTable,
    column_name: str,
    files: StringArray,
    matches: RowMatches,
    first_duplicate_rows: np.ndarray,
    warnings: list[str],
    allow_partial: bool = False,
    hint: str = "Spell them identically.",
) -> np.ndarray:
    """Return the (files,) row index of each image, or NO_ROW, and warn of anything unmatched.

    `first_duplicate_rows` maps each row to the first row that matches the same images. With
    `allow_partial`, images without a row are not reported. `hint` follows suggested matches.
    Raise UserError if two rows for one image disagree, or if no row matches any image.
    """
    names = table.columns[column_name]
    row_indices = np.full(len(files), NO_ROW, np.int32)
    row_indices[matches.file_indices] = matches.row_indices
    match_of_row = find_first_indices(matches.row_indices, len(names))[first_duplicate_rows]
    is_matched = match_of_row < len(matches.row_indices)
    duplicates = np.flatnonzero(is_matched & (first_duplicate_rows != np.arange(len(names))))
    duplicates = duplicates[np.argsort(match_of_row[duplicates], kind="stable")]
    originals = first_duplicate_rows[duplicates]
    conflicts = [
        (differs.argmax(), column_index, header)
        for column_index, (header, values) in enumerate(table.columns.items())
        if header != column_name
        and (differs := values.codes[duplicates] != values.codes[originals]).any()
    ]
    if conflicts:
        index, _, header = min(conflicts)
        first_row, row, values = originals[index], duplicates[index], table.columns[header]
        raise UserError(
            f"Rows {table.row_numbers[first_row]} and {table.row_numbers[row]} of {table.name} "
            f"both match {files[matches.file_indices[match_of_row[row]]]!r}, but its {header} is "
            f"{values[first_row]!r} in one and {values[row]!r} in the other. Keep one row, and "
            "write multiple labels as a|b."
        )
    unmatched_files = files.filter(row_indices == NO_ROW)
    unmatched_rows = np.flatnonzero(~is_matched)
    candidates = names.categories.take(names.codes[unmatched_rows[:MAX_SUGGESTION_CANDIDATES]])
    suggestions = suggest_closest_pairs(unmatched_files, candidates)
    advice = f"The closest matches are {'; '.join(suggestions)}. {hint}" if suggestions else ""
    if not is_matched.any():
        raise UserError(
            f"No value of column {column_name!r} in {table.name}, such as "
            f"{next(filter(None, names.categories), '')!r}, matches an image, such as "
            f"{files[0]!r}. " + (advice or "Check the image directory and the column.")
        )
    row_names = [
        names[row] or f"row {table.row_numbers[row]}" for row in unmatched_rows[:5].tolist()
    ]
    unlabelled_count = 0 if allow_partial else len(unmatched_files)
    for summary, examples, count in [
        ("Duplicate rows, read once", [names[row] for row in duplicates[:5]], len(duplicates)),
        ("Rows with no image, ignored", row_names, len(unmatched_rows)),
        ("Images with no row, kept without labels", unmatched_files, unlabelled_count),
    ]:
        if count:
            warnings.append(f"{summary} ({count:,}): {format_list(examples, total_count=count)}.")
    if advice and not allow_partial:
        warnings.append(f"Some of those rows and images may belong together. {advice}")
    return row_indices
