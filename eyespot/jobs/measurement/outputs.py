"""Write the outputs of `eyespot measure`: trait and mark tables, and a sheet of overlays."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from catalog.images.codec import Photo, encode_image
from catalog.images.contact_sheet import render_contact_sheet
from catalog.labels.items import format_item_name
from catalog.runtime.atomic import find_unused_path, write_bytes
from catalog.runtime.csv_writer import write_csv
from catalog.runtime.progress import Progress
from eyespot.jobs.measurement.output_paths import (
    MARKS_SUFFIX,
    OVERLAYS_SUFFIX,
    PALETTE_SUFFIX,
    get_sibling_path,
)
from serving.model.code_table import get_key_columns
from serving.model.model import Model
from studies.traits.measurement import (
    MARK_ATLAS_COLUMNS,
    MARK_COLUMNS,
    MARK_COLUMNS_IN_MM,
    MeasurementConfig,
)
from studies.traits.overlays import OVERLAY_WIDTH
from studies.traits.palette import FITTED_ORIGIN_PREFIX, Palette

MAX_OVERLAY_COUNT = 48


class MeasurementRow(NamedTuple):
    """The measurements of one specimen, and the path of its temporary overlay image."""

    file: str
    object_number: int | None
    digest: str
    certainty: float
    is_doubtful: bool
    px_per_mm: float | None
    colour_residual: float | None
    traits: dict[str, float]
    marks: list[dict[str, object]]
    overlay_path: Path


def build_trait_table(model: Model, rows: Sequence[MeasurementRow]) -> pa.Table:
    """Return the key, trait and quality columns of `rows`. Missing traits are null."""
    keys = ([row.file for row in rows], [row.object_number for row in rows])
    columns: dict[str, object] = dict(zip(get_key_columns(model), keys, strict=False))
    for name in max(rows, key=lambda row: len(row.traits)).traits:
        values = np.array([row.traits.get(name, np.nan) for row in rows], float)
        columns[name] = pa.array(values, mask=np.isnan(values))
    for name in ("px_per_mm", "colour_residual"):
        if any(column := [getattr(row, name) for row in rows]):
            columns[name] = column
    columns["certainty"] = [row.certainty for row in rows]
    return pa.table(columns | {"doubtful": [int(row.is_doubtful) for row in rows]})


def write_measurements(
    model: Model,
    rows: Sequence[MeasurementRow],
    table: pa.Table,
    config: MeasurementConfig,
    output_path: Path,
) -> None:
    """Write `table` to `output_path`, with the overlays and marks beside it."""

    def format_value(value: object) -> object:
        return f"{value:.7g}" if isinstance(value, float) else value

    trait_rows = ([*map(format_value, row.values())] for row in table.to_pylist())
    write_csv(output_path, table.column_names, trait_rows)
    marks_path = get_sibling_path(output_path, MARKS_SUFFIX)
    if config.mark_detector:
        names = [*MARK_COLUMNS, *MARK_COLUMNS_IN_MM * ("px_per_mm" in table.column_names)]
        names += MARK_ATLAS_COLUMNS * bool(model.preprocessor.registrar)
        keys = get_key_columns(model)
        mark_rows = (
            [*row[: len(keys)], *map(format_value, map(mark.get, names))]
            for row in rows
            for mark in row.marks
        )
        write_csv(marks_path, [*keys, *names], mark_rows)
    elif _is_mark_table(marks_path):
        marks_path.unlink()  # It belongs to the table that was just overwritten.
    sheet = encode_image(_render_overlay_sheet(rows, table, model.recolouring_notice))
    write_bytes(get_sibling_path(output_path, OVERLAYS_SUFFIX), sheet)


def write_fitted_palette(
    palette: Palette | None, previous: Palette | None, output_path: Path, progress: Progress
) -> None:
    """Write `palette` beside the table `output_path`, unless it was read from a file.

    An existing file that holds neither it nor the model's `previous` palette is renamed first.
    """
    if not (palette and palette.origin.startswith(FITTED_ORIGIN_PREFIX)):
        return
    path = get_sibling_path(output_path, PALETTE_SUFFIX)
    known_contents = [entry.encode_csv() for entry in (palette, previous) if entry]
    if path.is_file() and path.read_bytes() not in known_contents:
        backup_path = path.rename(find_unused_path(path.with_suffix(""), path.suffix))
        progress.log_message(
            f"{path.name} differed from the model's palette, and is kept as {backup_path.name}. To "
            "measure with it, pass it as --palette."
        )
    palette.write_csv_file(path)


def _is_mark_table(path: Path) -> bool:
    """Return whether `path` is a file with the header of a mark table."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return ",".join(MARK_COLUMNS).encode() in file.readline()


def _render_overlay_sheet(
    rows: Sequence[MeasurementRow], table: pa.Table, subtitle: str
) -> np.ndarray:
    """Return a contact sheet: half unreliable or extreme specimens, half evenly spaced ones.

    Measurement errors tend to appear as unreliable rows or as extreme shares and counts.
    """
    names = [name for name in table.column_names if name.endswith(("_share", "_count"))]
    columns = [table[name].to_numpy() for name in [*names, "certainty"]]
    values = np.nan_to_num(np.column_stack(columns))
    outlier_scores = (np.abs(values - np.median(values, 0)) / (values.std(0) + 1e-9)).max(1)
    is_unreliable = np.array([row.is_doubtful for row in rows])
    ranking = np.argsort(-outlier_scores - 100 * is_unreliable, kind="stable")
    half_count = MAX_OVERLAY_COUNT // 2
    remaining = np.sort(ranking[half_count:])
    stride = max(1, len(remaining) // half_count)
    indices = [*ranking[:half_count], *remaining[::stride]][:MAX_OVERLAY_COUNT]
    title = (
        f"{len(indices)} of {len(rows):,}, the most unusual first. Left: the outline in white, "
        f"regions in blue, and marks with their sites. Right: the palette's classes.\n{subtitle}"
    )
    overlays = [Photo.from_path(rows[row].overlay_path).decode_rgba() for row in indices]
    captions = [format_item_name(rows[row].file, rows[row].object_number) for row in indices]
    return render_contact_sheet(overlays, captions, title, column_count=3, tile_width=OVERLAY_WIDTH)
