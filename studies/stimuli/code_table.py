"""Read a table of codes."""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from catalog.codes import CODE_NAMES, CODES_PER_LEVEL, LEVEL_COUNT
from catalog.labels.tables import TextTable, read_table
from catalog.labels.type_inference import infer_typed_array
from catalog.runtime.errors import UserError, format_list
from catalog.runtime.progress import Progress
from studies.stimuli.model_protocol import check_image_count


def read_codes(path: Path, progress: Progress) -> tuple[np.ndarray, dict[str, list[str]]]:
    """Return a table's (n, levels, codes) float32 codes, and its other columns as text.

    Raise UserError if the file or a code column is missing, if it has no rows or too many, or if a
    code is not a number.
    """
    if not path.is_file():
        raise UserError(f"There is no table of codes at {path}. Check the path.")
    # Parquet metadata has the row count, so an oversized table is rejected before it is read.
    with suppress(pa.ArrowException, OSError):
        check_image_count(pq.read_metadata(path).num_rows)
    warnings: list[str] = []
    table = read_table(path, CODE_NAMES, warnings)
    if any(
        re.fullmatch("(?i)(grand )?totals?:?|sum", cells[-1]) for cells in table.columns.values()
    ):
        warnings.append(f"Row {table.row_numbers[-1]} of {path.name} is a total, and is skipped.")
        cells = {header: column[:-1] for header, column in table.columns.items()}
        table = TextTable(table.name, cells, table.row_numbers[:-1])
    for warning in warnings:
        progress.log_message(warning)
    if missing := [name for name in CODE_NAMES if not table.find_column_name(name)]:
        raise UserError(
            f"{path.name} has no column {format_list(missing, 3)}. It needs {CODE_NAMES[0]} to "
            f"{CODE_NAMES[-1]}, as `eyespot encode` writes them."
        )
    if not table.row_numbers:
        raise UserError(f"{path.name} has no rows. Add one row per image.")
    check_image_count(len(table.row_numbers))
    headers = [table.require_column_name(name) for name in CODE_NAMES]
    # Parse all codes as one column, so that one decimal separator applies to the whole table.
    code_cells = [cell for header in headers for cell in table.columns[header]]
    values = infer_typed_array("", code_cells, False, [])
    if pa.types.is_string(values.type) or values.null_count:
        raise _make_non_numeric_error(table, headers)
    codes = values.to_numpy().reshape(len(headers), -1).T.reshape(-1, LEVEL_COUNT, CODES_PER_LEVEL)
    metadata = {name: list(cells) for name, cells in table.columns.items() if name not in headers}
    return codes.astype(np.float32), metadata


def _is_numeric(cells: Sequence[str]) -> bool:
    """Return whether all `cells` are numbers, with a point or a comma as decimal separator."""
    parsed = infer_typed_array("", [cell.replace(",", ".") for cell in cells], False, [])
    return not (parsed.null_count or pa.types.is_string(parsed.type))


def _make_non_numeric_error(table: TextTable, headers: list[str]) -> UserError:
    """Return an error for the first non-numeric value, or else the first ambiguous comma."""
    invalid_headers = [header for header in headers if not _is_numeric(table.columns[header])]
    row_number, header, cell = next(
        (row_number, header, cell)
        for header in invalid_headers or headers
        for row_number, cell in zip(table.row_numbers, table.columns[header], strict=True)
        if (
            not _is_numeric([cell])
            if invalid_headers
            else "," in unicodedata.normalize("NFKC", cell)
        )
    )
    return UserError(
        f"In row {row_number} of {table.name}, {header} is {repr(cell) if cell else 'empty'}. "
        "Write every code as a number such as -1.25."
    )
