"""Infer the type of a text column: classes, tag lists, booleans or numbers."""

import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from catalog.labels.column import CategoricalColumn, find_first_indices
from catalog.labels.strings import NON_ASCII_PATTERN, StringArray
from catalog.labels.tables import TextTable
from catalog.labels.tag_lists import BRACKETED_LIST_PATTERN, TagLists, parse_tag_lists
from catalog.labels.text import fold_width, normalise_header
from catalog.runtime.errors import UserError, format_list

_BOOLEAN_VALUES = dict.fromkeys(["1", "true", "yes", "y", "wahr", "vrai", "verdadero"], True)
_BOOLEAN_VALUES |= dict.fromkeys(["0", "false", "no", "n", "falsch", "faux", "falso"], False)
SEX_COLUMN_NAMES = {"sex", "gender"}
_LIST_COLUMN_NAMES = {"tags", "labels", "keywords", "categories", "classes"}
_LABEL_COLUMN_NAMES = {"tag", "label", "category", "supercategory", "class", "target"}
_LABEL_COLUMN_NAMES |= _LIST_COLUMN_NAMES
_NON_LABEL_NAME_PATTERN = re.compile(
    r"(^|[\W_])(id|specimen|individual|notes?|comments?|remarks?|date|url|path|file)$|^column \d+$",
    re.IGNORECASE,
)
_MEASUREMENT_PATTERN = r"[-+−<>~$€£( ]*\.?\d[\d\s.,:/'’%°)eET+-]*(\s\w{1,3}|[mcµk]?[mg]|Z)?"
_GENOTYPE_PATTERN = re.compile(r".|((.)\2[ /;]*)+")
_MAX_INTEGER_CLASSES = 10
_INTEGER_PATTERN = r"^[+-]?(0|[1-9][0-9]{0,17})$"


@dataclass(frozen=True)
class ParsedLabelColumn:
    """The interpretation of a label column. The kind "flags" means boolean."""

    kind: Literal["classes", "lists", "flags"]
    tag_lists: TagLists
    """The tags of each distinct raw value."""
    list_warnings: tuple[str, ...] = ()
    case_warnings: tuple[str, ...] = ()

    @cached_property
    def tags_by_value(self) -> dict[str, tuple[str, ...]]:
        """The tags of each non-empty raw value."""
        return self.tag_lists.to_dict()

    @property
    def is_positive_only(self) -> bool:
        """Whether the column is boolean, and has true values but no false ones."""
        return self.kind == "flags" and 0 < self.tag_lists.tag_counts.sum() == len(
            self.tags_by_value
        )


def parse_label_column(column_name: str, raw_values: Sequence[str]) -> ParsedLabelColumn:
    """Interpret `raw_values` as booleans, tag lists or classes, unifying case variants."""
    column = CategoricalColumn.from_values(raw_values)
    values = column.categories
    if all(map(is_boolean_text, filter(None, values))):
        indices = np.flatnonzero(
            [_BOOLEAN_VALUES.get(fold_label(value), False) for value in values]
        )
        tags = CategoricalColumn.from_values([column_name] * len(indices))
        return ParsedLabelColumn("flags", TagLists(values, tags, indices))
    warnings = []
    has_separator = values.contains_regex("[|;,]")
    is_bracketed = values.contains_regex(BRACKETED_LIST_PATTERN)
    index = int(has_separator.argmax())
    # Museums bracket uncertain transcriptions, so a few bracketed values do not imply lists.
    has_list_literals = values.filter(is_bracketed).contains_regex(r"""^\[[]'"]""").any()
    has_list_literals |= 2 * is_bracketed.sum() > len(values) - ("" in values)
    lists = parse_tag_lists(values) if has_list_literals or has_separator[index] else None
    if lists and (has_list_literals or _is_list_column(column_name, lists)):
        parsed = ParsedLabelColumn("lists", lists)
        if has_separator[index] and not is_bracketed[index]:
            warnings.append(
                f"Column {column_name!r} was read as lists, so {values[index]!r} is "
                f"{lists.tag_counts[index]} labels. If it is one class, remove its separator."
            )
    else:
        parsed = ParsedLabelColumn("classes", TagLists.from_single_tags(values))
        if has_separator[index]:
            warnings.append(
                f"Column {column_name!r} was read as classes, so {values[index]!r} is one "
                "label. If it is a list, separate its labels with |."
            )
    tags, case_warnings = _unify_tag_case(column_name, parsed.tag_lists, column.category_counts)
    return ParsedLabelColumn(
        parsed.kind, replace(parsed.tag_lists, tags=tags), tuple(warnings), case_warnings
    )


def is_boolean_text(value: str) -> bool:
    """Return whether `value` is a recognised spelling of true or false."""
    return fold_label(value) in _BOOLEAN_VALUES


def fold_label(value: str) -> str:
    """Return the key that all case and width variants of `value` share."""
    return fold_width(value).casefold()


def fold_labels(values: StringArray) -> StringArray:
    """Return `values` with `fold_label` applied to each."""
    return values.map_python(fold_width, NON_ASCII_PATTERN).fold_case()


def detect_label_column(column_name: str, column: CategoricalColumn) -> ParsedLabelColumn | None:
    """Parse a column that the user did not select, or return None if it does not look like labels.

    A label column is boolean, has a conventional name, or has a few recurring values that are not
    measurements.
    """
    if _NON_LABEL_NAME_PATTERN.search(column_name):
        return None
    parsed = parse_label_column(column_name, column)
    if not (values := parsed.tag_lists.tags.categories):
        return None
    if parsed.kind == "flags" or normalise_header(column_name) in _LABEL_COLUMN_NAMES:
        return parsed
    tag_count = column.category_counts @ parsed.tag_lists.tag_counts
    if len(values) < 2 or not (3 * len(values) <= tag_count or len(values) < min(tag_count, 11)):
        return None
    is_measurement = 2 * values.fullmatch_regex(_MEASUREMENT_PATTERN).sum() > len(values)
    return None if is_measurement or find_invalid_number(column) else parsed


def find_invalid_number(raw_values: Sequence[str]) -> str:
    """Return a value that prevents a column of measurements from being numeric, or "".

    It is a non-numeric outlier, or a number with an ambiguous separator. A column of a few integers
    and frequent words, such as the instars 1 to 5 and "adult", is categorical.
    """
    column = CategoricalColumn.from_values(raw_values)
    is_non_empty = np.arange(len(column.categories)) != column.empty_code
    values, counts = column.categories.filter(is_non_empty), column.category_counts[is_non_empty]
    normalised = values.map_python(_normalise_digits, NON_ASCII_PATTERN)
    masks = [_parse_decimals(normalised, *separators)[1] for separators in (".,", ",.")]
    has_separator = values.contains_regex("[.,]")
    if all(mask.all() for mask in masks):
        return min(values.filter(has_separator), default="")
    is_number = max(masks, key=counts.dot)
    non_numbers = values.filter(~is_number)
    if is_number.sum() < 2 or non_numbers.contains_regex(r"^[0-9]+$").any():
        return ""  # Zero-padded or very long digit strings are identifiers.
    is_continuous = has_separator[is_number].any() or is_number.sum() > _MAX_INTEGER_CLASSES
    max_count = (counts.sum() - 1) // 2 if is_continuous else max(1, counts.sum() // 10)
    return min(non_numbers, default="") if counts[~is_number].sum() <= max_count else ""


def check_numeric_text(column_name: str, raw_values: Sequence[str]) -> None:
    """Raise UserError if a text column holds measurements, which must not become classes."""
    if not _NON_LABEL_NAME_PATTERN.search(column_name) and (
        invalid := find_invalid_number(raw_values)
    ):
        raise UserError(
            f"Column {column_name!r} holds numbers, but {invalid!r} is not an unambiguous number. "
            "Write it as 1234.5, or leave it empty if it is unknown. If the values are classes, "
            "prefix each with a letter."
        )


def join_space_separated_tags(
    column_name: str, column: CategoricalColumn, warnings: list[str], labels: Collection[str] = ()
) -> CategoricalColumn:
    """Return `column` with "|" for each space, if spaces separate its tags.

    That requires a name such as "tags" and no other list syntax. The words must also recombine,
    unlike those of "red admiral", or all be among a trained model's `labels`.
    """
    values = column.categories
    if normalise_header(column_name) not in _LIST_COLUMN_NAMES:
        return column
    example = next(iter(values.filter(values.contains_regex(" "))), "")
    if not example or values.contains_regex(r"[|;,]|^\[").any() or any(" " in x for x in labels):
        return column
    joined = values.map_arrow(pc.replace_substring, " ", "|")
    lists = parse_tag_lists(joined)
    are_known = lists.tags.categories.fold_case().isin(StringArray(labels).fold_case()).all()
    if are_known or _has_recombining_tags(lists):
        warnings.append(f"Spaces in column {column_name!r} separate tags, as in {example!r}.")
        return column.rename_categories(joined)
    warnings.append(
        f"In column {column_name!r}, {example!r} is one label. If it is a list, separate its "
        "labels with |."
    )
    return column


def infer_decimal_marks(table: TextTable, ignored_columns: Collection[str] = ()) -> str:
    """Return the decimal marks that the numeric columns of `table` use: ".", "," or ".,"."""
    if not table.is_delimited:
        return "."
    columns = [
        column.categories
        for name, column in table.columns.items()
        if name not in ignored_columns and normalise_header(name) not in _LIST_COLUMN_NAMES
    ]
    if not any(values.contains_regex(r"\d,\d").any() for values in columns):
        return "."
    marks = set()
    for values in columns:
        normalised = values.map_python(_normalise_digits, NON_ASCII_PATTERN)
        is_point, is_comma = (_parse_decimals(normalised, *pair)[1] for pair in (".,", ",."))
        if 2 * (is_point | is_comma).sum() > len(values) - ("" in values):
            # "1,234,567" also proves a decimal point, and "1.234.567" a decimal comma.
            evidence = {".": is_point & ~is_comma, ",": is_comma & ~is_point}
            marks |= {mark for mark, mask in evidence.items() if mask.any()}
    return "".join(sorted(marks, reverse=True)) or "."


def infer_typed_array(
    column_name: str,
    raw_values: Sequence[str],
    is_identifier: bool,
    warnings: list[str],
    decimal_marks: str = ".",
) -> pa.ChunkedArray:
    """Return `raw_values` as int64 or float64 if all are numeric, and otherwise as strings.

    Empty values become null. With `is_identifier`, the result is never float. Append to `warnings`
    if a mostly numeric column stays text. `decimal_marks`, from `infer_decimal_marks`, decides
    values such as 1.200.
    """
    column = CategoricalColumn.from_values(raw_values)
    is_non_empty = np.arange(len(column.categories)) != column.empty_code
    normalised = column.categories.map_python(_normalise_digits, NON_ASCII_PATTERN)
    if is_non_empty.any() and normalised.contains_regex(_INTEGER_PATTERN)[is_non_empty].all():
        return column.expand_to_rows(_cast_numbers(normalised, is_non_empty, pa.int64()))
    if is_non_empty.any() and not is_identifier:
        parses = [_parse_decimals(normalised, *separators) for separators in (".,", ",.")]
        valid_parses = [texts for texts, is_number in parses if is_number[is_non_empty].all()]
        ambiguous_pattern = "[.,]" if "," in decimal_marks else ","
        ambiguous = column.categories.filter(column.categories.contains_regex(ambiguous_pattern))
        if len(valid_parses) == 2 and ambiguous and decimal_marks == ",":
            warnings.append(
                f"In column {column_name!r}, {min(ambiguous)!r} was read with a decimal comma and "
                "a thousands point, like the table's other numbers."
            )
            del valid_parses[0]
        if len(valid_parses) == 2 and ambiguous:
            warnings.append(
                f"Column {column_name!r} was kept as text: the separator in {min(ambiguous)!r} may "
                "be a decimal or thousands separator. Write its numbers as 1234.5."
            )
        elif valid_parses:
            return column.expand_to_rows(_cast_numbers(valid_parses[0], is_non_empty, pa.float64()))
        else:
            is_invalid = min((is_non_empty & ~is_number for _, is_number in parses), key=np.sum)
            non_numbers = column.categories.filter(is_invalid)
            if 2 * len(non_numbers) < is_non_empty.sum() and not all(map(str.isdigit, non_numbers)):
                warnings.append(
                    f"Column {column_name!r} was kept as text: {min(non_numbers)!r} is not numeric."
                )
    return column.expand_to_rows(
        pc.if_else(is_non_empty, column.categories.arrow, None).cast(pa.string())
    )


def normalise_numeric_columns(table: TextTable, column_names: Sequence[str]) -> TextTable:
    """Return `table` with `column_names` in Python's number format, if one decimal mark fits."""
    raw_values = [value for name in column_names for value in table.columns[name]]
    values = infer_typed_array("", raw_values, False, [], infer_decimal_marks(table))
    values = values.cast(pa.string()).fill_null("")
    columns: dict[str, Sequence[str]] = dict(table.columns)
    row_count = len(table.row_numbers)
    for index, name in enumerate(column_names):
        columns[name] = StringArray(values[index * row_count : (index + 1) * row_count])
    return TextTable(table.name, columns, table.row_numbers)


def _normalise_digits(value: str) -> str:
    return unicodedata.normalize("NFKC", value).replace("−", "-")


def _parse_decimals(
    values: StringArray, decimal_mark: str, thousands_mark: str
) -> tuple[StringArray, np.ndarray]:
    """Return `values` in Python's number format, and (n,) bool for those that are valid numbers."""
    separators = f" '’{thousands_mark}"
    integer_part = rf"[+-]?[1-9][0-9]{{0,2}}([{separators}][0-9]{{3}})+"
    grouped_pattern = rf"^{integer_part}([^0-9{separators}][^{separators}]*)?$"
    values = values.map_python(lambda value: re.sub(f"[{separators}]", "", value), grouped_pattern)
    digits = rf"(0|[1-9][0-9]{{0,14}})([{decimal_mark}][0-9]*)?|[{decimal_mark}][0-9]+"
    is_number = values.contains_regex(rf"^[+-]?({digits})([eE][+-]?[0-9]{{1,2}})?$")
    return values.map_arrow(pc.replace_substring, decimal_mark, "."), is_number


def _cast_numbers(numbers: StringArray, mask: np.ndarray, dtype: pa.DataType) -> pa.ChunkedArray:
    return pc.if_else(mask, numbers.map_arrow(pc.ascii_ltrim, "+").arrow, None).cast(dtype)


def _is_list_column(column_name: str, lists: TagLists) -> bool:
    """Return whether the separators in a column delimit tags, rather than parts of one name.

    Tags recombine in varying positions, whereas the parts of "Smith, 1900" or "Austin, Texas" do
    not.
    """
    has_list_name = normalise_header(column_name) in _LIST_COLUMN_NAMES
    if has_list_name or lists.raw_values.contains_regex("[|]").any():
        return True
    return _has_recombining_tags(lists)


def _has_recombining_tags(lists: TagLists) -> bool:
    """Return whether most multi-tag values have a tag that also occurs alone or reordered."""
    tags, rows, sizes = lists.tags, lists.value_indices, lists.tag_counts
    is_multi_tag, ends = sizes > 1, np.cumsum(sizes)
    if tags.take(ends[is_multi_tag] - 1).categories.fullmatch_regex(r"(1[789]|20)\d\d\)?").any():
        return False
    has_semicolons = lists.raw_values.contains_regex(";").any()
    list_positions = np.where(is_multi_tag[rows], np.arange(len(tags)) - (ends - sizes)[rows], -1)
    positions = rows if has_semicolons else list_positions
    first_positions = positions[find_first_indices(tags.codes, len(tags.categories))]
    position_differs = positions != first_positions[tags.codes]
    # With commas, "Paris" and "Paris, Texas" prove nothing: two tags must vary in position.
    is_variable = np.bincount(tags.codes[position_differs], minlength=len(tags.categories)) > 0
    variable_counts = np.bincount(rows[is_variable[tags.codes]], minlength=len(sizes))
    is_majority = 2 * np.count_nonzero(variable_counts[is_multi_tag]) >= is_multi_tag.sum()
    return bool(is_majority and is_variable.sum() >= (1 if has_semicolons else 2))


def _unify_tag_case(
    column_name: str, lists: TagLists, value_counts: np.ndarray
) -> tuple[CategoricalColumn, tuple[str, ...]]:
    """Return the tags with case and width variants replaced by the commonest, and warnings.

    `value_counts` is the number of rows with each raw value. Genotypes such as Aa and AA stay
    distinct.
    """
    tags, values = lists.tags, lists.tags.categories
    if (folded := fold_labels(values)) == values:
        return tags, ()
    folded_tags = CategoricalColumn.from_values(folded)
    variant_codes = np.flatnonzero(folded_tags.category_counts[folded_tags.codes] > 1)
    if not len(variant_codes):
        return tags, ()
    tag_counts = np.bincount(tags.codes, value_counts[lists.value_indices])[variant_codes].tolist()
    codes = dict(zip(values.take(variant_codes), variant_codes.tolist(), strict=True))
    ranked_tags = [tag for _, tag in sorted(zip(tag_counts, codes, strict=True))]

    def map_to_commonest(get_key: Callable[[str], str]) -> dict[str, str]:
        commonest = {get_key(tag): tag for tag in ranked_tags}
        return {tag: commonest[get_key(tag)] for tag in codes if commonest[get_key(tag)] != tag}

    variants = map_to_commonest(fold_label)
    has_sex_codes = {"f", "m"} <= set(folded_tags.categories[:5]) <= set("fmju")
    is_sex = normalise_header(column_name) in SEX_COLUMN_NAMES or has_sex_codes
    genotypes = {tag for tag in variants if _GENOTYPE_PATTERN.fullmatch(fold_label(tag))}
    replacements = map_to_commonest(fold_width) | {
        tag: variants[tag] for tag in variants if is_sex or tag not in genotypes
    }
    warnings = []
    if replacements:
        changes = format_list(f"{old!r} as {new!r}" for old, new in replacements.items())
        warnings.append(f"In column {column_name!r}, read {changes}.")
    if pairs := [f"{tag!r} and {variants[tag]!r}" for tag in variants if tag not in replacements]:
        warnings.append(
            f"Warning: in column {column_name!r}, {format_list(pairs)} differ only in case. They "
            "are treated as distinct genotypes. If they are the same value, use one spelling."
        )
    code_map = np.arange(len(values), dtype=np.int32)
    code_map[[codes[tag] for tag in replacements]] = [codes[tag] for tag in replacements.values()]
    return CategoricalColumn.from_codes(values, code_map[tags.codes]), tuple(warnings)
