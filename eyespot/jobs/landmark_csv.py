"""Read and write landmark tables with the columns file, x1, y1, x2, y2, …"""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from catalog.labels.tables import read_table
from catalog.labels.text import normalise_text
from catalog.labels.tps import parse_point
from catalog.runtime.csv_writer import write_csv


def write_landmark_csv(path: Path, points_by_file: Mapping[str, ArrayLike]) -> None:
    """Write one row for each file. Every file has the same number of (x, y) points."""
    point_count = np.size(next(iter(points_by_file.values()))) // 2
    columns = [f"{axis}{number}" for number in range(1, point_count + 1) for axis in "xy"]
    rows = ([file, *np.ravel(points).tolist()] for file, points in points_by_file.items())
    write_csv(path, ["file", *columns], rows)


def read_landmark_csv(path: Path, file: str | None = None) -> list[tuple[float, float]]:
    """Return the (x, y) points of `file`, or of the first row. Missing points are omitted."""
    columns = dict(read_table(path, ["x1"], []).columns)
    files = columns.pop("file", ())
    rows = [0]
    if file is not None:
        # write_csv prefixes an apostrophe to a name that looks like a spreadsheet formula.
        rows = [
            row
            for row, name in enumerate(files)
            if name in (normalise_text(file), f"'{normalise_text(file)}")
        ]
    values = [column[row] for row in rows for column in columns.values()]
    points = (parse_point(pair, path.name) for pair in zip(values[::2], values[1::2], strict=False))
    return [point for point in points if math.isfinite(point[0])]
