"""Report duplicates, and leaks: duplicates or specimens that occur in two splits."""

import hashlib
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import simplejpeg

from catalog.labels.items import SPLITS, TEST, TRAIN, VALIDATION, Items
from catalog.labels.specimens import read_specimen_keys, read_text_column, select_specimen_columns
from catalog.labels.splits import list_split_columns, parse_split_name
from catalog.labels.strings import StringArray
from catalog.labels.text import find_header
from catalog.runtime.errors import UserError, make_unknown_name_error
from catalog.runtime.progress import Progress
from index.audit.duplicates import DuplicatePair, find_duplicates
from index.audit.findings import DUPLICATE, LEAK, AuditFinding

MAX_CROP_AREA_FRACTION = 0.93
"""A duplicate that shows less than this fraction of its source is reported as a crop."""


def read_declared_splits(items: Items) -> np.ndarray:
    """Return (n,) indices into `SPLITS`, as declared by the label table or directory names.

    Validation images that the fit sampled itself, and items added later, count as training images.
    """
    splits = items.split.codes.copy()
    for row in items.get_split_rows(VALIDATION, TEST):
        split_names = map(parse_split_name, items.files[row].split("/")[:-1])
        splits[row] = SPLITS.index(next(filter(None, split_names), TRAIN))
    distinct_values = {
        field.name: StringArray(items.columns[field.name].unique().drop_null())
        for field in items.columns.schema
        if pa.types.is_string(field.type)
    }
    for header in list_split_columns(distinct_values):
        for value in distinct_values[header]:
            if name := parse_split_name(value):
                rows = pc.equal(items.columns[header], value).fill_null(False).to_numpy()
                splits[rows] = SPLITS.index(name)
    return splits


def assign_specimen_groups(items: Items, column: str | None) -> tuple[np.ndarray, str]:
    """Return (n,) specimen indices, and the name of the column that defined them or "".

    `column` defaults to the inferred specimen id column. Raise UserError if it is unknown.
    """
    table = items.columns
    if column and not find_header(table.column_names, column):
        if not table.column_names:
            raise UserError("--group-column needs a table, and this model was fitted without one.")
        raise make_unknown_name_error("column", column, table.column_names)
    if not (headers := select_specimen_columns(table, column or "")):
        return np.unique(items.groups, return_inverse=True)[1], ""
    keys = read_specimen_keys(headers, partial(read_text_column, table))
    specimens = np.where(keys.non_empty_mask, keys.codes, -1 - items.groups)
    return np.unique(specimens, return_inverse=True)[1], headers[0]


def find_group_representatives(groups: np.ndarray, splits: np.ndarray) -> np.ndarray:
    """Return (n,) the first row of each row's group within the group's earliest split."""
    order = np.lexsort((splits, groups))
    return order[np.unique(groups[order], return_index=True)[1]][groups]


def find_specimen_leaks(specimens: np.ndarray, splits: np.ndarray) -> Iterator[AuditFinding]:
    """Yield a finding for each image in a later split than another image of its specimen."""
    first = find_group_representatives(specimens, splits)
    for row in np.flatnonzero(splits != splits[first]).tolist():
        reason = f"One specimen, in {SPLITS[splits[row]]} and in {SPLITS[splits[first[row]]]}."
        yield AuditFinding(row, LEAK, 1.0, reason, int(first[row]))


def find_duplicate_findings(
    get_thumbnail: Callable[[int], bytes],
    splits: np.ndarray,
    is_segmented: bool,
    progress: Progress,
) -> Iterator[AuditFinding]:
    """Yield a duplicate or leak finding for each pair of matching JPEG thumbnails.

    Byte-identical thumbnails are paired with one representative, and only that one is searched.
    """
    rows = range(len(splits))
    digests = b"".join(hashlib.sha256(get_thumbnail(row)).digest()[:16] for row in rows)
    first = find_group_representatives(
        np.unique(np.frombuffer(digests, "V16"), return_inverse=True)[1], splits
    )
    for row in np.flatnonzero(first != rows).tolist():
        yield _build_pair_finding(DuplicatePair(row, int(first[row]), 0, 1, False), splits)
    distinct = np.flatnonzero(first == rows).tolist()

    def load_grey(index: int) -> np.ndarray:
        jpeg = get_thumbnail(distinct[index])
        return simplejpeg.decode_jpeg(jpeg, "GRAY")[..., 0].astype(np.float32)

    def load_rgb(index: int) -> np.ndarray:
        return simplejpeg.decode_jpeg(get_thumbnail(distinct[index])).astype(np.float32)

    for duplicate in find_duplicates(load_grey, load_rgb, len(distinct), is_segmented, progress):
        crop, source = distinct[duplicate.crop_index], distinct[duplicate.source_index]
        yield _build_pair_finding(duplicate._replace(crop_index=crop, source_index=source), splits)


def _build_pair_finding(duplicate: DuplicatePair, splits: np.ndarray) -> AuditFinding:
    """Build a finding. Its suspect is the image in the later split, else the crop, else the later.

    Splits are ordered as in `SPLITS`, and images by row.
    """
    fraction = min(duplicate.area_fraction, 1 / duplicate.area_fraction)
    if fraction < MAX_CROP_AREA_FRACTION:
        pair = duplicate[:2] if duplicate.area_fraction < 1 else duplicate[1::-1]
        reason = f"One shows {fraction:.0%} of the other"
    else:
        pair = (max(duplicate[:2]), min(duplicate[:2]))
        reason = "The same image twice, or two images of one subject"
    row, other = sorted(pair, key=lambda row: -int(splits[row]))
    reason += ", rotated or mirrored" * duplicate.is_reoriented
    if splits[row] == splits[other]:
        return AuditFinding(row, DUPLICATE, 1 - duplicate.mismatch, f"{reason}.", other)
    location = f"The first is in {SPLITS[splits[row]]} and the other in {SPLITS[splits[other]]}."
    return AuditFinding(row, LEAK, 1 - duplicate.mismatch, f"{reason}. {location}", other)
