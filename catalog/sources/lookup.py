"""Look up files by names that may differ in case, leading directories or extension."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from catalog.labels.strings import StringArray
from catalog.sources.name_variants import (
    get_parent_paths,
    get_path_tails,
    normalise_paths,
    strip_image_suffixes,
)

NO_FILE = -1
LOOKUP_BATCH_SIZE = 2**21
"""Inexact names per batch, which bounds the memory used for their variants."""


class FileMatches:
    """The file that each of some distinct names matches. Every array has one element per name."""

    def __init__(self, name_count: int) -> None:
        self.file_indices = np.full(name_count, NO_FILE, np.int32)
        self.same_extension = np.ones(name_count, bool)
        self.matching_depth = np.zeros(name_count, np.int32)
        """The number of directories that the name and the file have in common."""
        self.root_agreement = np.zeros(name_count, np.int8)
        """1 if the name also includes the image directory, -1 if a different one, or else 0."""
        self.ambiguous_matches: dict[int, np.ndarray] = {}
        """Name index to file indices, for at least the first name that matches several files."""

    @property
    def match_scores(self) -> np.ndarray:
        """Ranks the names of one file by `same_extension`, `matching_depth`, `root_agreement`."""
        scores = self.same_extension * np.int32(2**28) + self.matching_depth
        return scores * 4 + self.root_agreement + 1


def look_up_files(names: StringArray, files: StringArray, root_name: str) -> FileMatches:
    """Match distinct `names` to `files`. `root_name` is the image directory's normalised name."""
    matches, name_of_file = FileMatches(len(names)), files.find_indices_in(names)
    exact_files = np.flatnonzero(name_of_file >= 0).astype(np.int32)
    np.maximum.at(matches.file_indices, name_of_file[exact_files], exact_files)
    matches.matching_depth = _count_directories(names)
    if len(unmatched := np.flatnonzero(matches.file_indices == NO_FILE)):
        files = normalise_paths(files)
        file_keys = _get_prefilter_keys(files)
    for start in range(0, len(unmatched), LOOKUP_BATCH_SIZE):
        name_indices = unmatched[start : start + LOOKUP_BATCH_SIZE]
        batch = normalise_paths(names.take(name_indices))
        candidates = np.flatnonzero(file_keys.isin(_get_prefilter_keys(batch)))
        _match_inexact(matches, name_indices, batch, candidates, files.take(candidates), root_name)
    return matches


def _match_inexact(
    matches: FileMatches,
    name_indices: np.ndarray,
    names: StringArray,
    file_indices: np.ndarray,
    files: StringArray,
    root_name: str,
) -> None:
    """Fill in `matches` at `name_indices` by matching normalised `names` to normalised `files`.

    `file_indices` is parallel to `files`. Files at a name's own depth are tried first, then deeper
    files, then shallower ones. All three are then tried again without the names' extensions.
    """
    name_depths, file_depths = _count_directories(names), _count_directories(files)

    def match_tails(name_mask: np.ndarray, depth: int, file_mask: np.ndarray) -> np.ndarray:
        """Match paths on their last `depth` directories. Return the mask of newly matched names."""
        name_mask = name_mask & (matches.file_indices[name_indices] == NO_FILE)
        if not (name_mask.any() and file_mask.any()):
            return np.zeros(len(name_mask), bool)
        rows, name_tails = name_indices[name_mask], get_path_tails(names.filter(name_mask), depth)
        file_tails = get_path_tails(files.filter(file_mask), depth)
        result, ambiguous = _match_paths(name_tails, file_tails, file_indices[file_mask])
        matches.file_indices[rows] = result
        matches.ambiguous_matches |= {int(rows[i]): indices for i, indices in ambiguous.items()}
        matches.same_extension[rows], matches.matching_depth[rows] = same_extension, depth
        return name_mask & (matches.file_indices[name_indices] != NO_FILE)

    for same_extension in (True, False):
        names = names if same_extension else strip_image_suffixes(names)
        is_non_empty = names.map_to_numpy(pc.binary_length) > 0
        for depth in np.unique(name_depths).tolist():
            match_tails(name_depths == depth, depth, file_depths == depth)
            match_tails((name_depths == depth) & is_non_empty, depth, file_depths > depth)
        for depth in np.unique(file_depths)[::-1].tolist():
            is_match = match_tails(name_depths > depth, depth, file_depths == depth)
            roots = get_path_tails(names.filter(is_match), depth + 1)
            for _ in range(depth + 1):
                roots = get_parent_paths(roots)
            matches.root_agreement[name_indices[is_match]] = np.where(
                roots.isin([root_name]), 1, -1
            )


def _get_prefilter_keys(names: StringArray) -> StringArray:
    """Return each base name up to its first dot. A name can only match a file with the same key."""

    def take_first_part(batch: pa.Array) -> pa.Array:
        return pc.list_element(pc.split_pattern(batch, ".", max_splits=1), 0)

    return get_path_tails(names, 0).map_arrow(take_first_part)


def _count_directories(names: StringArray) -> np.ndarray:
    return names.map_to_numpy(pc.count_substring, "/")


def _match_paths(
    names: StringArray, files: StringArray, file_indices: np.ndarray
) -> tuple[np.ndarray, dict[int, np.ndarray]]:
    """Return for each name the index of a file equal to it with or without extension, or NO_FILE.

    Also return {name index: file indices} for the first name that matches several files, if any.
    """
    codes = (names + files + strip_image_suffixes(files)).find_indices_in(names)
    name_codes, path_codes, stem_codes = np.split(codes, [len(names), len(names) + len(files)])
    stem_codes = np.where(stem_codes == path_codes, -1, stem_codes)
    # The extra last element absorbs the files that match no name, whose code is -1.
    counts, file_by_code = np.zeros(len(names) + 1, np.int32), np.full(len(names) + 1, NO_FILE)
    for file_codes in (path_codes, stem_codes):
        np.add.at(counts, file_codes, np.int32(1))
        file_by_code[file_codes] = file_indices
    first_ambiguous = np.flatnonzero(counts[name_codes] > 1)[:1].tolist()
    ambiguous = {i: file_indices[(path_codes == i) | (stem_codes == i)] for i in first_ambiguous}
    return file_by_code[name_codes], ambiguous
