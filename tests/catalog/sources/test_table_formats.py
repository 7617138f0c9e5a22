"""Label tables in JSON and workbook formats, and rejection of files that are not tables."""

import json

import openpyxl
import pytest

from catalog.runtime.errors import UserError
from dataset_helpers import get_label_lists, has_note
from workbook_encoders import build_ods_members, encode_zip, format_ods_cell

RECORDS = [
    {"file_name": "a.jpg", "label": 'é, "x"', "tags": ["p", "q"], "objects": {"bbox": [[1, 2]]}},
    {"label": "y\u2028z", "file_name": "b.jpg", "tags": [], "size": 1.5},
    {"file_name": "c.jpg", "label": None},
]
JSON_LINES = "".join(json.dumps(record, ensure_ascii=False) + "\r\n\n" for record in RECORDS)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.jsonl", JSON_LINES),
        ("t.json", JSON_LINES),
        ("t.txt", JSON_LINES),
        ("t.json", json.dumps(RECORDS)),
    ],
)
def test_json_records_are_read(read_dataset, tmp_path, name, text):
    (tmp_path / name).write_text(text, "utf-8-sig")
    dataset = read_dataset(tmp_path / name)
    assert get_label_lists(dataset) == [['é, "x"', "p", "q"], ["y z"], []]
    assert dataset.items.columns["size"].to_pylist() == [None, 1.5, None]
    assert has_note(dataset, "contain records: objects")


def test_single_record_is_not_mistaken_for_annotations(read_dataset):
    record = '[{"file_name": "a.jpg", "label": "shapes", "regions": ["EU"], "by": "\\ud83d"}]'
    dataset = read_dataset(record)
    assert get_label_lists(dataset)[0] == ["shapes"]
    assert dataset.items.columns["by"][0].as_py() == "\ufffd"


def test_unread_metadata_file_emits_warning(read_dataset):
    assert has_note(read_dataset(files=["a.jpg", "metadata.jsonl"]), "metadata.jsonl", "--labels")


@pytest.mark.parametrize("name", ["t.xlsx", "t.csv"])
def test_workbook_errors_are_read_as_empty_values(read_dataset, tmp_path, name):
    workbook = openpyxl.Workbook()
    for row in [("file", "label", "n"), ("a", "#N/A", "#NUM!"), ("b", "x", "=1+1"), ("c", "y", 3)]:
        workbook.active.append(row)
    workbook.save(tmp_path / name)
    dataset = read_dataset(tmp_path / name)
    assert get_label_lists(dataset) == [[], ["x"], ["y"]]
    assert dataset.items.columns["n"].to_pylist() == [None, None, 3]
    assert has_note(dataset, "'#N/A', '#NUM!'", "as empty values")
    assert has_note(dataset, "formulas with no result")


def write_ods(path, rows):
    path.write_bytes(encode_zip(build_ods_members(rows)))


def test_merged_ods_cell_fills_its_rows(read_dataset, tmp_path):
    empty_cells = '<table:table-cell table:number-columns-repeated="2"/>'
    merged_cell = format_ods_cell("p").replace(">", ' table:number-rows-spanned="2">', 1)
    rows = [
        (empty_cells,),
        (empty_cells, "file", "label"),
        (empty_cells, "a", merged_cell),
        (empty_cells, "b", "<table:covered-table-cell/>"),
        (empty_cells, "c", "<table:table-cell/>"),
    ]
    write_ods(tmp_path / "t.ods", rows)
    assert get_label_lists(read_dataset(tmp_path / "t.ods")) == [["p"], ["p"], []]


def test_ods_table_is_read(read_dataset, tmp_path):
    rows = [("file", "label", "size"), ("a", "é", 1.5), ("b", "y", "#DIV/0!"), ("c", "y", 3)]
    write_ods(tmp_path / "t.ods", rows)
    dataset = read_dataset(tmp_path / "t.ods")
    assert get_label_lists(dataset) == [["é"], ["y"], ["y"]]
    assert dataset.items.columns["size"].to_pylist() == [1.5, None, 3]
    assert has_note(dataset, "'#DIV/0!'", "as empty values")


def test_text_file_with_workbook_suffix_is_read(read_dataset, tmp_path):
    (tmp_path / "export.xls").write_text("file\tlabel\na\tx\nb\t#WERT!\nc\t#1\n")
    assert get_label_lists(read_dataset(tmp_path / "export.xls")) == [["x"], [], ["#1"]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("LM=2\n1 2\n3 4\nIMAGE=a.jpg\n", "TPS file.*--landmarks"),
        ("((a:1,b:1):1,c:2);\n", "tree.*--tree"),
        ("[&R] (a,b,\n(c,d));\n", "tree.*--tree"),
        ("('H erato':1,'H sara':1);", "tree.*--tree"),
        ("#NEXUS\nbegin trees;", "tree.*--tree"),
        ('{"version": "5", "flags": {}, "shapes": []}', "annotation file.*--masks"),
        ('{"file_name": "a.jpg"}\n{"file_name": "b.jpg",\n', "not valid JSON.*line 3"),
    ],
)
def test_non_table_error_suggests_correct_option(read_dataset, text, message):
    with pytest.raises(UserError, match=message):
        read_dataset(text)


def test_parenthesised_title_is_not_mistaken_for_tree(read_dataset):
    dataset = read_dataset("(Smith, 2020)\nfile,label\na,x\nb,y\nc,y\n")
    assert get_label_lists(dataset) == [["x"], ["y"], ["y"]]


@pytest.mark.parametrize(("header", "cells"), [("sex", "FfF"), ("v", "FfM")])
def test_sex_codes_are_case_insensitive(read_dataset, header, cells):
    dataset = read_dataset("file,{}\na,{}\nb,{}\nc,{}\n".format(header, *cells), columns=[header])
    assert get_label_lists(dataset)[0] == get_label_lists(dataset)[1]
    assert has_note(dataset, "read 'f' as 'F'") or has_note(dataset, "read 'F' as 'f'")


@pytest.mark.parametrize("columns", [["v"], ["label"]])
def test_other_case_differences_emit_warning(read_dataset, columns):
    dataset = read_dataset("file,v,label\na,A,x\nb,a,x\nc,B,y\n", columns=columns)
    assert has_note(dataset, "Warning", "'v'", "'A' and 'a' differ only in case")
