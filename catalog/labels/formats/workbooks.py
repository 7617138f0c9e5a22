"""Read the label table from an Excel or OpenDocument workbook."""

import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from catalog.labels.formats.limits import check_table_size
from catalog.labels.formats.rows import HEADER_SEARCH_ROWS, NumberedRow, format_value
from catalog.labels.text import normalise_header
from catalog.runtime.errors import UserError, format_list

UNCALCULATED_MARKER = "#UNCALCULATED!"
_ERROR_TO_TEXT_SUBSTITUTIONS = {
    rb'(<(?:\w+:)?c [^<>]*\bt=)"e"': rb'\1"str"',
    # Libraries that write workbooks store formulas without computing their results.
    rb'<c (r="\w+")(?![^<>]*t="str")[^<>]*><f[^<>]*>[^<>]*</f>(?:<v ?/>|<v></v>)?</c>': (
        rb'<c \1 t="str"><v>%b</v></c>' % UNCALCULATED_MARKER.encode()
    ),
    # In ods, the error is stored as the cell's text.
    rb' office:string-value=""': b"",
}
_ODS_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
# zipfile raises RuntimeError for encryption and unknown versions, and ValueError for bad offsets.
_ZIP_ERRORS = zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError
CellIndex = tuple[int, int]


def read_workbook_rows(
    path: Path, known_headers: set[str], warnings: list[str]
) -> Iterator[NumberedRow]:
    """Yield the numbered rows of one visible sheet of `path`, appending to `warnings`.

    Prefer a sheet that contains one of `known_headers`, then one with several rows and columns.
    Raise UserError if the workbook is damaged or too large.
    """
    try:
        yield from _iter_sheet_rows(path, known_headers, warnings)
    except (CalamineError, ElementTree.ParseError, *_ZIP_ERRORS) as error:
        raise UserError(f"Cannot read {path}: {error}. Save it again, or as CSV.") from None


def _iter_sheet_rows(
    path: Path, known_headers: set[str], warnings: list[str]
) -> Iterator[NumberedRow]:
    check_table_size(path.name, byte_count=path.stat().st_size, in_memory=True)
    data, ods_content = path.read_bytes(), b""
    if data.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            uncompressed_size = sum(member.file_size for member in archive.infolist())
            check_table_size(path.name, byte_count=uncompressed_size, in_memory=True)
            if "content.xml" in archive.namelist():
                ods_content = archive.read("content.xml")
            data = _convert_errors_to_text(archive)
    is_ods = bool(ods_content)
    with CalamineWorkbook.from_filelike(io.BytesIO(data)) as workbook:
        metadata = workbook.sheets_metadata
        names = [sheet.name for sheet in metadata if sheet.visible == SheetVisibleEnum.Visible]
        # calamine cannot read the merged ranges of an ods file, and raises if they are requested.
        sheets = [workbook.get_sheet_by_name(name, load_merged_cells=not is_ods) for name in names]
        sheets = [sheet for sheet in sheets if sheet.height]
    if not sheets:
        return
    sheet = max(
        sheets,
        key=lambda sheet: (
            any(
                normalise_header(str(cell)) in known_headers
                for row in sheet.to_python(nrows=HEADER_SEARCH_ROWS)
                for cell in row
            ),
            sheet.height > 1 and sheet.width > 1,
        ),
    )
    if others := [repr(other.name) for other in sheets if other is not sheet]:
        warnings.append(f"Read sheet {sheet.name!r} of {path.name}; ignored {format_list(others)}.")
    check_table_size(
        path.name, row_count=sheet.total_height, column_count=sheet.total_width, in_memory=True
    )
    rows = sheet.to_python(skip_empty_area=False)
    if any(UNCALCULATED_MARKER in row for row in rows):
        warnings.append(
            f"{path.name} has formulas with no result. Open it in a spreadsheet and save it."
        )
    # The value of a vertically merged cell applies to each of its rows.
    ranges = _iter_ods_merges(ods_content, sheet.name) if is_ods else sheet.merged_cell_ranges
    for (top, left), (bottom, _) in ranges or ():
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    yield from ((number, list(map(format_value, row))) for number, row in enumerate(rows, 1))


def _iter_ods_merges(content: bytes, sheet_name: str) -> Iterator[tuple[CellIndex, CellIndex]]:
    """Yield the top and bottom cell of each vertically merged range in the sheet `sheet_name`."""
    if not re.search(rb'number-rows-spanned="(?!1")', content):
        return
    is_selected, row_index = False, 0
    for event, element in ElementTree.iterparse(io.BytesIO(content), ("start", "end")):
        if event == "start" and element.tag == f"{_ODS_TABLE}table":
            is_selected = element.get(f"{_ODS_TABLE}name") == sheet_name
        elif event == "end" and element.tag == f"{_ODS_TABLE}table-row":
            column_index = 0
            for cell in element if is_selected else ():
                if (span := _get_ods_count(cell, "rows-spanned")) > 1:
                    yield (row_index, column_index), (row_index + span - 1, column_index)
                column_index += _get_ods_count(cell, "columns-repeated")
            row_index += is_selected * _get_ods_count(element, "rows-repeated")
            element.clear()


def _get_ods_count(element: ElementTree.Element, name: str) -> int:
    return max(1, int(element.get(f"{_ODS_TABLE}number-{name}", 1)))


def _convert_errors_to_text(archive: zipfile.ZipFile) -> bytes:
    """Return `archive` with formula errors stored as text, which calamine would read as empty."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as output_archive:
        for name in archive.namelist():
            content = archive.read(name)
            if re.fullmatch(r"xl/worksheets/[^/]*\.xml|content\.xml", name):
                for pattern, replacement in _ERROR_TO_TEXT_SUBSTITUTIONS.items():
                    content = re.sub(pattern, replacement, content)
            output_archive.writestr(name, content)
    return buffer.getvalue()
