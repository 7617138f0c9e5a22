"""Infer the column that identifies specimens, and group the images that share its value."""

import re
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from catalog.labels.column import CategoricalColumn, find_first_indices
from catalog.labels.items import Items
from catalog.labels.splits import merge_groups
from catalog.labels.strings import StringArray
from catalog.labels.text import find_header, normalise_header
from catalog.labels.type_inference import fold_labels

ColumnGetter = Callable[[str], CategoricalColumn]
"""Maps a header to the column's text, with one value per image."""

MAX_IMAGES_PER_AMBIGUOUS_ID = 20
"""The largest mean group size at which an ambiguous header, such as `fish`, counts as an id."""
_ID_SUFFIX = "id|ids|identifier|identity|uuid|guid|no|nr|num|number|code|barcode|tag|name"
_SPECIMEN_NOUN = "specimen|individual|indiv|ind|voucher|exemplar|esp[eé]cimen|individuo?|individuum"
_ORGANISM_NOUN = (
    "organism|animal|subject|patient|fish|bird|insect|butterfly|moth|beetle|bee|fly|spider|snail"
    "|frog|toad|lizard|snake|turtle|mouse|rat|whale|plant"
)
_EXPLICIT_ID_HEADER = re.compile(
    rf"({_SPECIMEN_NOUN})(id|identifier|identity|uuid|guid|code|barcode|tag)|id({_SPECIMEN_NOUN})"
    rf"|({_ORGANISM_NOUN}|occurrence)(id|identifier|uuid|guid)"
    r"|(catalog|catalogue|cat|museum)(id|no|nr|num|number)|(pit|ear)tag(id|no|number)?"
)
_SPECIMEN_HEADER = re.compile(rf"({_SPECIMEN_NOUN}|spécimen)({_ID_SUFFIX})?")
_AMBIGUOUS_HEADER = re.compile(
    rf"({_ORGANISM_NOUN})({_ID_SUFFIX})?|(sample|accession|ring|band)(id|no|nr|number)|id|barcode"
)
_SCOPE_HEADER = re.compile(
    r"species|subspecies|genus|taxon|scientificname|sex|population|strain|institution(code)?"
    r"|museum|collection(code)?"
)
"""Properties that one specimen cannot change, within which its number may restart."""
_PLACEHOLDER_PATTERN = (
    r"[-?._/ ]*|n/?a|n\.[ad]\.?|nd|nan|null|none|unk|unknown|missing|unassigned|unidentified"
    r"|not (available|recorded|known)|no (id|voucher|tag)|tbd|-1|-9+"
)
_FLAG_PATTERN = r"[01ynft]|yes|no|true|false"


def infer_specimen_columns(headers: Sequence[str], get_column: ColumnGetter) -> list[str]:
    """Return the specimen id column followed by the columns that scope it, or [] if there is none.

    An ambiguous header is used only if no other qualifies. Among several, the one with the most
    repeated values wins, since a per-photograph id such as occurrenceID groups nothing.
    """
    names = {header: _normalise_id_header(header) for header in headers}
    for patterns in ((_EXPLICIT_ID_HEADER, _SPECIMEN_HEADER), (_AMBIGUOUS_HEADER,)):
        candidates = {
            header: ids
            for header, name in names.items()
            if any(pattern.fullmatch(name) for pattern in patterns)
            and _has_id_values(name, ids := _normalise_ids(get_column(header)))
        }
        if candidates:
            id_header = max(candidates, key=lambda header: count_repeats(candidates[header]))
            scope_headers = [
                header
                for header, name in names.items()
                if _SCOPE_HEADER.fullmatch(name)
                and _restarts_within(candidates[id_header], _normalise_ids(get_column(header)))
            ]
            return [id_header, *scope_headers]
    return []


def read_specimen_keys(headers: Sequence[str], get_column: ColumnGetter) -> CategoricalColumn:
    """Return one key per image from the id column `headers[0]` and its scope columns.

    The key is empty where the id is missing or a placeholder such as "unknown".
    """
    ids, *scopes = (_normalise_ids(get_column(header)) for header in headers)
    if not scopes:
        return ids
    rows = zip(ids, *scopes, strict=True)
    return CategoricalColumn.from_values("\t".join(row) if row[0] else "" for row in rows)


def count_repeats(keys: CategoricalColumn) -> int:
    """Return the number of rows whose non-empty key also occurs in an earlier row."""
    return int(keys.non_empty_mask.sum()) - len(keys.categories) + ("" in keys.categories)


def merge_groups_by_key(groups: np.ndarray, keys: CategoricalColumn) -> np.ndarray:
    """Return (n,) `groups`, merged wherever two rows have the same non-empty key."""
    rows = np.flatnonzero(keys.non_empty_mask)
    first_rows = find_first_indices(keys.codes, len(keys.categories))[keys.codes[rows]]
    return merge_groups(groups, np.column_stack([rows, first_rows]))


def group_specimens(items: Items, column: str = "") -> tuple[np.ndarray, str]:
    """Return (n,) specimen ids for stored `items`, and the header of the id column or "".

    `items.groups` lacks items and columns added after the fit, so it is merged by `column`, or
    else by the inferred id column, unless the two are crossed so that a single group would remain.
    """
    if not (headers := select_specimen_columns(items.columns, column)):
        return items.groups, ""
    keys = read_specimen_keys(headers, partial(read_text_column, items.columns))
    groups = merge_groups_by_key(items.groups, keys)
    is_collapsed = not groups.any() and len(np.unique(keys.codes[keys.non_empty_mask])) > 1
    return (items.groups, "") if is_collapsed else (groups, headers[0])


def select_specimen_columns(table: pa.Table, column: str = "") -> list[str]:
    """Return the header of `table` that matches `column`, or else the inferred specimen columns."""
    if column and (header := find_header(table.column_names, column)):
        return [header]
    return infer_specimen_columns(table.column_names, partial(read_text_column, table))


def read_text_column(table: pa.Table, header: str) -> CategoricalColumn:
    """Return the column `header` of `table` as text, with "" for nulls."""
    values = pc.fill_null(table[header].cast(pa.string()), "")
    return CategoricalColumn.from_values(StringArray(values))


def _normalise_id_header(header: str) -> str:
    """Normalise `header` without a namespace such as `dwc:` or a shard's `json.` prefix."""
    name = re.sub(r"^(\w+:|json\.)(?=\w)", "", header)
    return re.sub(r"[\W_º]", "", normalise_header(name))


def _normalise_ids(column: CategoricalColumn) -> CategoricalColumn:
    """Return `column` with case and width folded, and with placeholders replaced by ""."""
    values = fold_labels(column.categories)
    is_placeholder = values.fullmatch_regex(_PLACEHOLDER_PATTERN)
    return column.rename_categories(StringArray(pc.if_else(is_placeholder, "", values.arrow)))


def _has_id_values(header_name: str, ids: CategoricalColumn) -> bool:
    """Return whether `ids` are identifiers, as opposed to flags, classes or measurements."""
    values = ids.categories.filter(np.arange(len(ids.categories)) != ids.empty_code)
    if values.fullmatch_regex(_FLAG_PATTERN).all():
        return False
    if _EXPLICIT_ID_HEADER.fullmatch(header_name):
        return True
    image_count = int(ids.non_empty_mask.sum())
    has_digits = 2 * values.contains_regex("[0-9]").sum() > len(values)
    # Classes, such as "pinned" and "spread", have fewer values than images per value.
    has_many_values = len(values) ** 2 >= image_count
    if _SPECIMEN_HEADER.fullmatch(header_name):
        return has_digits or has_many_values
    return (
        has_digits
        and count_repeats(ids) > 0
        and has_many_values
        and image_count <= MAX_IMAGES_PER_AMBIGUOUS_ID * len(values)
        and not values.fullmatch_regex(r"-?[0-9]*[.,][0-9]+").any()
    )


def _restarts_within(ids: CategoricalColumn, scopes: CategoricalColumn) -> bool:
    """Return whether over half of the repeated `ids` occur with several values of `scopes`.

    Fewer conflicts are treated as errors in the table, which must not separate a specimen's images.
    """
    is_known = ids.non_empty_mask & scopes.non_empty_mask
    codes, scope_count = ids.codes[is_known].astype(np.int64), len(scopes.categories)
    scope_counts = np.bincount(
        np.unique(codes * scope_count + scopes.codes[is_known]) // scope_count
    )
    return bool(2 * (scope_counts > 1).sum() > (np.bincount(codes) > 1).sum())
