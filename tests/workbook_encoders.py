"""Encode rows as the members of xlsx and ods workbooks."""

import io
import zipfile

import openpyxl


def encode_zip(members):
    """Return a zip archive of `members`, a mapping from names to bytes or text."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def build_xlsx_members(rows, merged_range):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    workbook.active.merge_cells(merged_range)
    workbook.save(buffer := io.BytesIO())
    with zipfile.ZipFile(buffer) as archive:
        # The document properties contain the current time.
        return {name: archive.read(name) for name in archive.namelist() if "docProps" not in name}


def format_ods_cell(value):
    """Return the XML of a cell. A `value` that is already an element is returned unchanged."""
    if not isinstance(value, str):
        attributes = f'office:value-type="float" office:value="{value}"'
    elif value.startswith("<"):
        return value
    elif value.startswith("#"):
        # LibreOffice stores a formula error as the text of a cell with an empty string value.
        attributes = 'office:value-type="string" office:string-value=""'
    else:
        attributes = 'office:value-type="string"'
    return f"<table:table-cell {attributes}><text:p>{value}</text:p></table:table-cell>"


def build_ods_members(rows):
    namespaces = " ".join(
        f'xmlns:{prefix}="urn:oasis:names:tc:opendocument:xmlns:{prefix}:1.0"'
        for prefix in ("office", "table", "text", "manifest")
    )
    rows_xml = "".join(
        f"<table:table-row>{''.join(map(format_ods_cell, row))}</table:table-row>" for row in rows
    )
    return {
        "mimetype": b"application/vnd.oasis.opendocument.spreadsheet",
        "META-INF/manifest.xml": f"<manifest:manifest {namespaces}/>".encode(),
        "content.xml": (
            f"<office:document-content {namespaces}><office:body><office:spreadsheet>"
            f'<table:table table:name="data">{rows_xml}</table:table>'
            "</office:spreadsheet></office:body></office:document-content>"
        ).encode(),
    }
