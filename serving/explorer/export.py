"""Build the explorer's downloads: a CSV of selected items, and a generated image or its codes."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from catalog.codes import CODE_NAMES, parse_codes
from catalog.runtime.csv_writer import disambiguate_column_names, encode_csv_rows
from serving.collection.collection import Collection
from serving.explorer.schemas import CodesRequest, ImageExportRequest
from serving.model.model import Model
from studies.stimuli.series import StimulusSeries


def export_items_csv(collection: Collection, ids: Sequence[str]) -> bytes:
    """Return a CSV with one row per id: id, file, label table values, and codes if any."""
    rows, table = [*map(collection.get_row_index, ids)], collection.items.columns
    codes = collection.arrays.get("codes", np.zeros((len(collection), 0)))
    code_names = CODE_NAMES if codes.size else ()
    column_names = disambiguate_column_names(table.column_names, ["id", "file", *code_names])
    header = ["id", "file", *column_names, *code_names]
    files = [collection.items.files[row] for row in rows]
    records = zip(
        ids, files, *(column.take(rows).to_pylist() for column in table.columns), strict=True
    )
    lines = ([*record, *codes[row].ravel()] for record, row in zip(records, rows, strict=True))
    return encode_csv_rows([header, *lines])


def export_codes_csv(request: CodesRequest) -> bytes:
    """Return a one-row CSV in the format of `eyespot render --codes`."""
    return encode_csv_rows([CODE_NAMES, [*parse_codes(request.codes).ravel()]])


def export_image_png(model: Model, request: ImageExportRequest) -> bytes:
    """Return the PNG that `eyespot render` produces for `request.codes`."""
    # Imported lazily because matplotlib would slow replica startup.
    from studies.stimuli.render import Look, render

    series = StimulusSeries("export", parse_codes(request.codes))
    look = Look(request.width, request.background)
    with TemporaryDirectory() as directory:
        return render(model, [series], Path(directory, "export"), look)[0].read_bytes()
