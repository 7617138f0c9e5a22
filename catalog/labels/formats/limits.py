"""Size limits for label tables."""

from catalog.runtime.errors import UserError

MAX_BYTES = 2_000_000_000
MAX_ROWS = 20_000_000
MAX_COLUMNS = 25_000
MAX_CELLS = 200_000_000
MAX_IN_MEMORY_BYTES, MAX_IN_MEMORY_CELLS = 2**30, 50_000_000
"""The limits for workbooks and JSON, which are parsed entirely in memory."""


def check_table_size(
    table_name: str,
    byte_count: int = 0,
    row_count: int = 0,
    column_count: int = 0,
    in_memory: bool = False,
) -> None:
    """Raise UserError if a count exceeds its limit. `in_memory` selects the lower limits."""
    limits = (
        (byte_count, MAX_IN_MEMORY_BYTES if in_memory else MAX_BYTES, "bytes"),
        (row_count, MAX_ROWS, "rows"),
        (column_count, MAX_COLUMNS, "columns"),
        (row_count * column_count, MAX_IN_MEMORY_CELLS if in_memory else MAX_CELLS, "cells"),
    )
    for count, limit, unit in limits:
        if count > limit:
            raise UserError(
                f"{table_name} exceeds the limit of {limit:,} {unit}. Remove rows or columns"
                + (", or save it as CSV or Parquet." if in_memory else ".")
            )
