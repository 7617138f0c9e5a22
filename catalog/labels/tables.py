"""Read a label file of any supported format as named columns of normalised text."""

import re
import zipfile
from array import array
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from catalog.labels.column import CategoricalColumn
from catalog.labels.formats.coco import convert_coco_to_rows
from catalog.labels.formats.delimited import read_delimited_rows
from catalog.labels.formats.limits import check_table_size
from catalog.labels.formats.parquet import (
    convert_arrow_batches,
    read_parquet_blocks,
    select_text_columns,
)
from catalog.labels.formats.rows import (
    NonEmptyRows,
    NumberedRow,
    batch_rows,
    build_normalised_column,
    compute_block_row_count,
    format_value,
    split_header,
)
from catalog.labels.formats.workbooks import read_workbook_rows
from catalog.labels.json_records import (
    collect_column_names,
    is_annotation_export,
    parse_json_records,
)
from catalog.labels.strings import StringArray
from catalog.labels.text import (
    find_header,
    iter_text_blocks,
    normalise_header,
    normalise_text,
    replace_surrogates,
)
from catalog.runtime.errors import UserError, format_list, make_unknown_name_error

FILE_COLUMN_NAMES = {"file", "filename", "filepath", "path", "img", "photo", "photoid", "picture"}
FILE_COLUMN_NAMES |= {"image", "imageid", "imagename", "imagefile", "imagepath"}

_JSON_SUFFIXES, _XLS_SIGNATURE = {".json", ".jsonl", ".ndjson"}, bytes.fromhex("d0cf11e0a1b11ae1")
_ANNOTATION_HINT = "an annotation file", "--masks"
_WORKBOOK_SUFFIXES = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}


class TextTable:
    """A table of text columns, read from the file `name`."""

    def __init__(
        self,
        name: str,
        columns: Mapping[str, Sequence[str]],
        row_numbers: Sequence[int],
        is_delimited: bool = False,
    ) -> None:
        self.name = name
        self.columns = {
            key: CategoricalColumn.from_values(values) for key, values in columns.items()
        }
        """Columns by name. An empty value is "", and a list is encoded as JSON."""
        self.row_numbers = row_numbers
        """Each row's number in the file."""
        self.is_delimited = is_delimited
        """Whether the file is delimited text, whose number format depends on the locale."""

    def find_column_name(self, name: str) -> str | None:
        """Return the column name that matches `name`, ignoring case and separators, or None."""
        return find_header(self.columns, name)

    def require_column_name(self, name: str) -> str:
        """Return the column name that matches `name`. Raise UserError if there is none."""
        if column_name := self.find_column_name(name):
            return column_name
        raise make_unknown_name_error("column", name, self.columns)

    def take(self, rows: np.ndarray) -> "TextTable":
        """Return a table of the rows at the indices `rows`."""
        row_numbers = array("q", np.asarray(self.row_numbers, np.int64)[rows].tobytes())
        columns = {name: self.columns[name].take(rows) for name in self.columns}
        return TextTable(self.name, columns, row_numbers, self.is_delimited)


def read_table(path: Path, expected_columns: Collection[str], warnings: list[str]) -> TextTable:
    """Read the CSV, JSON, Parquet or workbook file at `path`, appending to `warnings`.

    `expected_columns` are column names from the user, which help to locate a header below title
    rows. Raise UserError if the file is missing, malformed, too large or not a table.
    """
    known_headers = {*FILE_COLUMN_NAMES, *map(normalise_header, expected_columns)} - {""}
    suffix, is_delimited = path.suffix.lower(), False
    try:
        if not path.is_file():
            raise UserError(f"There is no label file at {path}. Check the path.")
        check_table_size(path.name, byte_count=path.stat().st_size)
        with path.open("rb") as file:
            signature = file.read(8)
        if signature == _XLS_SIGNATURE or (
            signature[:2] == b"PK" and (suffix in _WORKBOOK_SUFFIXES or zipfile.is_zipfile(path))
        ):
            blocks = batch_rows(read_workbook_rows(path, known_headers, warnings))
        elif signature[:4] == b"PAR1" or suffix in {".parquet", ".pq"}:
            blocks = read_parquet_blocks(path, warnings)
        else:
            rows, is_delimited = _read_text_rows(path, known_headers, warnings)
            blocks = batch_rows(rows)
        header, data_blocks = split_header(path.name, blocks, known_headers, warnings)
        return _build_table(path.name, header, data_blocks, warnings, is_delimited)
    except (OSError, UnicodeError, pa.ArrowException, zipfile.BadZipFile) as error:
        raise UserError(f"Cannot read {path}: {error}. Save it again, or as CSV.") from None


def convert_arrow_table(name: str, table: pa.Table, warnings: list[str]) -> TextTable:
    """Convert the non-empty Arrow `table` to the text values that a Parquet file would give."""
    check_table_size(name, row_count=len(table), column_count=table.num_columns)
    if not (names := select_text_columns(table.schema, warnings)):
        return TextTable(name, {}, array("q"))
    batches = table.select(names).to_batches(compute_block_row_count(len(names)))
    return _build_table(name, names, map(NonEmptyRows, convert_arrow_batches(batches)), warnings)


def _read_text_rows(
    path: Path, known_headers: set[str], warnings: list[str]
) -> tuple[Iterator[NumberedRow], bool]:
    """Return the rows of `path`, and whether it is delimited text rather than JSON.

    Raise UserError for landmark, tree and annotation files.
    """
    blocks = _iter_unfenced_blocks(path)
    first_block = next(blocks)
    prefix = first_block[:1000].lstrip()
    if re.match(r"(?i)LM3?\s*=", prefix):
        raise _make_not_table_error(
            path, "a TPS file of landmarks", "`fit --landmarks` or `landmarks --from`"
        )
    is_newick = re.match(r"(\[[^]]*\]\s*)?\(", prefix) and re.search(
        r"\)[^;\n]*;\s*$", "".join(deque(_iter_unfenced_blocks(path), 2))[-1000:]
    )
    if is_newick or prefix.upper().startswith("#NEXUS"):
        raise _make_not_table_error(path, "a tree", "`report --tree`")
    if re.match(r"(?s)(<\?xml.*?>)?\s*<annotations>", prefix):
        raise _make_not_table_error(path, *_ANNOTATION_HINT)
    if path.suffix.lower() in _JSON_SUFFIXES or re.match(r'\[?\s*\{\s*"', prefix):
        check_table_size(path.name, byte_count=path.stat().st_size, in_memory=True)
        rows = _read_json_rows("".join([first_block, *blocks]), path, known_headers, warnings)
        return (
            (row_number, [*map(replace_surrogates, values)]) for row_number, values in rows
        ), False
    return read_delimited_rows(path, first_block, blocks, known_headers), True


def _iter_unfenced_blocks(path: Path) -> Iterator[str]:
    """Yield the text blocks of `path` without Markdown code fences, preserving line numbers."""
    blocks = iter_text_blocks(path)
    is_fenced = (first_block := next(blocks, "")).lstrip().startswith("```")
    for text in chain([first_block], blocks):
        yield re.sub(r"(?m)^[ ]*```\w*", "", text) if is_fenced else text


def _read_json_rows(
    text: str, path: Path, known_headers: set[str], warnings: list[str]
) -> Iterator[NumberedRow]:
    records = parse_json_records(text, path.name)
    if len(records) == 1 and is_annotation_export(records[0]):
        raise _make_not_table_error(path, *_ANNOTATION_HINT)
    if len(records) == 1 and not known_headers & set(map(normalise_header, records[0])):
        return enumerate(convert_coco_to_rows(records[0], path.name))
    names = collect_column_names(records, warnings)
    check_table_size(path.name, row_count=len(records), column_count=len(names), in_memory=True)
    rows = ([format_value(record.get(name)) for name in names] for record in records)
    return enumerate(chain([names], rows))


def _make_not_table_error(path: Path, description: str, option: str) -> UserError:
    return UserError(f"{path.name} is {description}, not a table. Pass it with {option}.")


def _build_table(
    name: str,
    header: Sequence[str],
    blocks: Iterable[NonEmptyRows],
    warnings: list[str],
    is_delimited: bool = False,
) -> TextTable:
    """Assemble the table `name` from its `header` and the `blocks` of rows below it."""
    check_table_size(name, column_count=len(header))
    last_named_index = max((index for index, text in enumerate(header) if text.strip()), default=-1)
    column_chunks: list[list[pa.DictionaryArray]] = [[] for _ in header]
    row_numbers, short_rows, byte_count = array("q"), [], 0
    for rows in blocks:
        row_numbers.frombytes(rows.row_numbers.astype(np.int64).tobytes())
        byte_count += pc.sum(pc.binary_length(rows.flat_values)).as_py()
        check_table_size(name, byte_count, len(row_numbers), len(header))
        short_rows.append(rows.row_numbers[rows.row_lengths <= last_named_index])
        for index, chunks in enumerate(column_chunks):
            chunks.append(rows.get_column(index).dictionary_encode())
    if short_numbers := StringArray(pa.array(np.concatenate(short_rows)).cast(pa.string())):
        warnings.append(f"Padded short rows with empty values: {format_list(short_numbers)}.")
    columns: dict[str, CategoricalColumn] = {}
    missing_markers: set[str] = set()
    for index, column_name in enumerate(map(normalise_text, header)):
        values = build_normalised_column(column_chunks.pop(0), missing_markers)
        if column_name or values.non_empty_mask.any():
            column_name = column_name or f"column {index + 1}"
            if columns.setdefault(column_name, values) != values:
                raise UserError(f"{name} has two columns named {column_name!r}. Rename one.")
    if missing_markers:
        warnings.append(f"Read {format_list(map(repr, sorted(missing_markers)))} as empty values.")
    return TextTable(name, columns, row_numbers, is_delimited)
