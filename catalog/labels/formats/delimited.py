"""Read CSV and other delimited text as a stream of rows."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from catalog.labels.formats.limits import check_table_size
from catalog.labels.formats.rows import HEADER_SEARCH_ROWS, NumberedRow
from catalog.labels.text import TEXT_BLOCK_SIZE, normalise_header
from catalog.runtime.errors import UserError


def read_delimited_rows(
    path: Path, first_block: str, remaining_blocks: Iterable[str], known_headers: set[str]
) -> Iterator[NumberedRow]:
    """Yield the numbered rows of `path`, whose text is `first_block` then `remaining_blocks`.

    Choose the delimiter that reveals one of `known_headers`, or else gives the most consistent row
    length. Raise UserError if the table is too large or its quoting is malformed.
    """
    sample = [line[:100_000] for line in first_block[:1_000_000].splitlines() if line.strip()]

    def score_delimiter(delimiter: str) -> tuple[bool, int, int]:
        lines = sample[:HEADER_SEARCH_ROWS]
        rows = [next(csv.reader([line], delimiter=delimiter)) for line in lines]
        rows = [row for row in rows if len(row) > 1]
        width, count = (Counter(map(len, rows)).most_common(1) or [(0, 0)])[0]
        has_header = any(normalise_header(value) in known_headers for row in rows for value in row)
        return has_header, count, width

    # csv.Sniffer and CleverCSV ignore the header, so a title row or list values mislead them.
    delimiter = max(",\t;|", key=score_delimiter)
    row_count = _count_lines(path) - HEADER_SEARCH_ROWS
    check_table_size(path.name, row_count=row_count, column_count=score_delimiter(delimiter)[2])
    # Parse strictly, or an unclosed quote would consume all later rows. Strict parsing rejects
    # harmless spaces after a closing quote, so remove them first.
    blocks = (
        re.sub(rf'" +(?=[{delimiter}\r\n]|\Z)', '"', text)
        for text in chain([first_block], remaining_blocks)
    )
    lines = chain.from_iterable(io.StringIO(text, newline="") for text in blocks)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = 1
    try:
        for row in reader:
            yield line_number, row
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"Cannot read row {line_number} of {path.name} ({error}). Check it for an unmatched "
            "quotation mark."
        ) from None


def _count_lines(path: Path) -> int:
    """Count line terminators without parsing, so that an oversized table is rejected early."""
    counts = np.zeros(2, np.int64)
    with path.open("rb") as file:
        for block in iter(partial(file.read, TEXT_BLOCK_SIZE), b""):
            counts += block.count(b"\r"), block.count(b"\n")
    return int(counts.max())
