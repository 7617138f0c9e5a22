"""Reading labels, groups and splits from tables and directories."""

import json
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from catalog.labels import encoding
from catalog.labels.formats import limits
from catalog.labels.label_matrix import LabelColumn
from catalog.runtime.errors import UserError
from catalog.sources.dataset import LabelSettings, read_ground_truth, read_items
from dataset_helpers import THREE_FILE_NAMES, get_label_lists, has_note

CLEAN_CSV = "file,kind,size\na.jpg,érato,1.5\nb.jpg,érato,\nc.jpg,Müller,1200.25\n"


def make_single_column_table(*cells):
    return "file\tv\n" + "".join(
        f"{file}\t{cell}\n" for file, cell in zip(THREE_FILE_NAMES, cells, strict=True)
    )


TABLE_VARIANTS = {
    "clean": CLEAN_CSV,
    "bom": CLEAN_CSV.encode("utf-8-sig"),
    "cp1252": CLEAN_CSV.encode("cp1252"),
    "utf-16": CLEAN_CSV.replace(",", "\t").encode("utf-16"),
    "semicolons": CLEAN_CSV.replace(",", ";").replace("1.5", "1,5").replace("1200.25", "1.200,25"),
    "thousands": CLEAN_CSV.replace("1200.25", '"1,200.25"'),
    "blank rows": CLEAN_CSV.replace("\n", "\r\n,,\r\n\r\n"),
    "CR line endings": CLEAN_CSV.replace("\n", "\r"),
    "title": "Moths, 2020\nBy:,me,\n\n" + CLEAN_CSV,
    "spaces": CLEAN_CSV.replace(",", " , ").replace("Müller", '"Müller"'),
    "NA": CLEAN_CSV.replace(",\n", ",NA\n"),
    "names": CLEAN_CSV.replace("a.jpg", "C:\\photos\\A.JPG").replace("b.jpg", "b"),
    "decomposed": CLEAN_CSV.replace("é", "e\u0301", 1),
    "case": CLEAN_CSV.replace("é", "É", 1),
    "duplicate rows": CLEAN_CSV + CLEAN_CSV,
    "unknown header": CLEAN_CSV.replace("file", "Foto"),
}


@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_table_variants_read_identically(read_dataset, variant):
    dataset = read_dataset(TABLE_VARIANTS[variant])
    assert get_label_lists(dataset) == [["érato"], ["érato"], ["Müller"]]
    assert dataset.items.columns["size"].to_pylist() == [1.5, None, 1200.25]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize(
    "word", ["é", "Ñu", "größe", "l’œil", "åäö", "São Tomé", "5 µm – 3°", "€5"]
)
def test_accents_in_short_files_are_decoded(read_dataset, word, encoding):
    for line_ending in ("", "\n"):
        assert get_label_lists(read_dataset(f"file,label\na,{word}{line_ending}".encode(encoding)))[
            0
        ] == [word]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "самец"),
        ("cp1253", "θηλυκό"),
        ("shift_jis", "アゲハ"),
        ("gbk", "凤蝶"),
        ("euc-kr", "수컷"),
        ("cp1250", "Wrocław"),
        ("mac_roman", "Müller café"),
    ],
)
def test_other_code_page_is_rejected(read_dataset, encoding, text):
    with pytest.raises(UserError, match="Save it as CSV UTF-8"):
        read_dataset(f"file,label\na,{text}\n".encode(encoding))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (("red", "ｒｅｄ", "red"), [["red"]] * 3),
        (("ｱｹﾞﾊ", "アゲハ", "アゲハ"), [["アゲハ"]] * 3),
        (("Aa", "Ａａ", "AA"), [["Ａａ"], ["Ａａ"], ["AA"]]),
        (("１", "0", "1"), [["v"], [], ["v"]]),
    ],
)
def test_width_variants_are_one_class(read_dataset, cells, expected):
    dataset = read_dataset(make_single_column_table(*cells), columns=["v"])
    assert get_label_lists(dataset) == expected


def test_sparse_japanese_text_is_detected_as_utf8(read_dataset):
    rows = "".join(
        f"{file},-1.009,25.3,{sex},$x$\n"
        for file, sex in zip(THREE_FILE_NAMES, "雄雌雄", strict=True)
    )
    dataset = read_dataset(f"file,success,temp,性別,種\n{rows}".encode())
    assert dataset.items.columns["性別"].to_pylist() == [*"雄雌雄"]


def test_workbook_with_title_merged_cells_and_extra_sheet(read_dataset, tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me"])
    sheet = workbook.create_sheet("data")
    rows = [["a.jpg", "x", "007", 3], ["b.jpg", None, "008", 4], ["c.jpg", "y", "009", 5]]
    for row in [["Title"], [], ["file", "kind", "id", "n"], *rows]:
        sheet.append(row)
    sheet.merge_cells("B4:B5")
    workbook.save(tmp_path / "t.xlsx")
    dataset = read_dataset(tmp_path / "t.xlsx")
    assert get_label_lists(dataset) == [["x"], ["x"], ["y"]]
    assert dataset.items.columns.to_pylist()[0] == {"kind": "x", "id": "007", "n": 3}
    assert has_note(dataset, "sheet 'data'")


def test_parquet_lists_and_booleans(read_dataset, tmp_path):
    cells = {
        "file": THREE_FILE_NAMES,
        "tags": [["x, y", "z"], [], None],
        "wet": [True, False, None],
    }
    cells["size"] = pa.array([0.1, 2, None], pa.float32())
    pq.write_table(pa.table(cells), tmp_path / "t.parquet")
    items = read_dataset(tmp_path / "t.parquet").items
    assert items.labels.names == ["x, y", "z", "wet"]
    assert items.labels.to_dense().tolist() == [[1, 1, 1], [0, 0, 0], [-1, -1, -1]]
    assert items.columns["size"].to_pylist() == [0.1, 2, None]


def test_coco_categories_become_labels(read_dataset, tmp_path):
    coco = {
        "images": [{"id": 9, "file_name": "a.jpg"}, {"id": 4, "file_name": "b.jpg"}],
        "categories": [
            {"id": 90, "name": "dog", "supercategory": "animal"},
            {"id": 1, "name": "person", "supercategory": "person"},
        ],
        "annotations": [{"image_id": 9, "category_id": number} for number in (90, 90, 1)],
    }
    (tmp_path / "t.json").write_text(json.dumps(coco))
    labels = read_dataset(tmp_path / "t.json").items.labels
    assert labels.names == ["dog", "person", "animal"]
    assert labels.to_dense().tolist() == [[1, 1, 1], [0, 0, 0], [-1, -1, -1]]
    assert not any(column.exclusive for column in labels.columns)


@pytest.mark.parametrize(
    ("cells", "first_labels", "exclusive"),
    [
        (("Smith, 1900", "Smith, 1901", "Smith"), ["Smith, 1900"], True),
        (("Austin, Texas", "Paris, Texas", "Paris"), ["Austin, Texas"], True),
        (("a; b", "c; d", "e"), ["a; b"], True),
        (("red, blue", "blue, red", "red"), ["blue", "red"], False),
        (("cat;indoor", "dog;indoor", "cat, indoor"), ["cat", "indoor"], False),
        (("Smith, 1900|x", "y", "z"), ["Smith, 1900", "x"], False),
        (("['x', 'y']", "[]", "[z]"), ["x", "y"], False),
        (("Yes", "no", "1"), ["v"], False),
        (("Aa", "aa", "aa"), ["Aa"], True),
        (("-", "+", "+"), ["-"], True),
        (("3.0", "", "4.0"), ["3"], True),
    ],
)
def test_label_column_type_is_inferred(read_dataset, cells, first_labels, exclusive):
    dataset = read_dataset(make_single_column_table(*cells), columns=["v"])
    assert get_label_lists(dataset)[0] == first_labels
    assert dataset.items.labels.columns[0].exclusive == exclusive
    assert has_note(dataset, repr(cells[0]), "was read") == (
        cells[0][0] != "[" and bool({*",;"} & {*cells[0]})
    )


@pytest.mark.parametrize(
    ("cells", "expected", "expects_warning"),
    [
        (("007", "8", "9"), ["007", "8", "9"], False),
        (("-7", "", "9"), [-7, None, 9], False),
        (("1,234", "5", "6"), ["1,234", "5", "6"], True),
        (("1.5", "2", "about 3"), ["1.5", "2", "about 3"], True),
    ],
)
def test_metadata_column_type_is_inferred(read_dataset, cells, expected, expects_warning):
    dataset = read_dataset(make_single_column_table(*cells))
    assert dataset.items.columns["v"].to_pylist() == expected
    assert has_note(dataset, "kept as text") == expects_warning


def test_only_colliding_labels_get_column_prefix(read_dataset):
    table = "file,fore,hind,red\na,red,blue,1\nb,blue,,0\nc,tan,blue,\nTotal,,,7"
    dataset = read_dataset(table, columns=["Fore", "hind", "red"])
    assert dataset.items.labels.names == ["fore=blue", "fore=red", "tan", "hind=blue", "red"]
    assert dataset.items.labels.to_dense()[1].tolist() == [1, 0, 0, -1, 0]


def test_unmatched_rows_and_images_are_reported(read_dataset):
    dataset = read_dataset("file,label\nc.png,x\nz.jpg,w\na.jpg,y\n")
    assert get_label_lists(dataset) == [["y"], [], ["x"]]
    assert has_note(dataset, "no image", "z.jpg") and has_note(dataset, "no row", "b.jpg")
    assert has_note(dataset, "different extension", "c.jpg")


def test_rows_for_other_directory_do_not_match(read_dataset):
    table = "file,label\nother/a.jpg,w\nimages/a.jpg,x\nother/b.jpg,y\n"
    assert get_label_lists(read_dataset(table)) == [["x"], [], []]


def test_ids_match_whole_tokens_and_define_groups(read_dataset):
    files = ["A-1-2.jpg", "A-10.jpg", "a_1 dorsal.jpg", "a_1/ventral.jpg"]
    dataset = read_dataset("id,label\nA-1,x\nA-1-2,y\n", files, id_column="id")
    assert get_label_lists(dataset) == [["y"], [], ["x"], ["x"]]
    assert dataset.items.groups.tolist() == [0, 1, 2, 2]


def test_group_never_spans_splits(read_dataset):
    table = "file,who,Split\na,s1,Training\nb,S1,TEST\nc,,val\n"
    dataset = read_dataset(table, [*THREE_FILE_NAMES, "d.jpg"], group_column="who")
    assert dataset.items.split.tolist() == ["test", "test", "validation", "train"]
    assert has_note(dataset, "two splits", "a.jpg")


@pytest.mark.parametrize(
    ("files", "labels", "splits"),
    [
        (["a.jpg", "cat/b.jpg", "dog/x/c.jpg"], [[], ["cat"], ["dog"]], "train train train"),
        (["all/test/cat/a.jpg", "all/train/dog/a.jpg"], [["cat"], ["dog"]], "test train"),
        (["test/a.jpg", "train/a.jpg"], [[], []], "test train"),
        (["control/a.jpg", "test/a.jpg"], [["control"], ["test"]], "train train"),
        (["cat/a.jpg", "cat/b.jpg"], [[], []], "train train"),
    ],
)
def test_subdirectories_define_labels_and_splits(read_dataset, files, labels, splits):
    dataset = read_dataset(files=files)
    assert get_label_lists(dataset) == labels
    assert dataset.items.split.tolist() == splits.split()


@pytest.mark.parametrize(
    ("table", "settings", "message"),
    [
        (CLEAN_CSV, {"columns": ["knid"]}, "Did you mean 'kind'"),
        (None, {"group_column": "who"}, "requires a table"),
        (Path("absent.csv"), {}, "no label file"),
        (CLEAN_CSV + "A.jpg,other,1.5\n", {}, "Rows 2 and 5 .*'érato' in one and 'other'"),
        (CLEAN_CSV, {"files": ["x/a.jpg", "y/a.jpg"]}, "more than one file: x/a.jpg, y/a.jpg"),
        ("id,v\n1,x\n2,y\n", {"files": ["1_2.jpg"], "id_column": "id"}, "more than one id"),
        ("id,v\n1,x\n2,y\n", {}, "--id-column"),
        ("a.jpg,x\nb.jpg,y\n", {}, "has no header row"),
        ("a.jpg,x\nz.jpg,y\n", {}, "has no header row"),
        ("file,split\na,tset\n", {}, "Row 2 .*'tset'"),
        ("file,v\na,Smith, 1900\n", {}, "Row 2 .* 3 values"),
        ('file,v\na,"x\nb,y\n', {}, "row 2 .*quotation mark"),
        ("file,v,v\na,x,y\n", {}, "two columns named 'v'"),
        ("file,v\na,\n", {"columns": ["v"]}, "'v' is empty"),
        ("", {}, "no rows"),
        (b"PK\3\4\0\0\x81\x8d", {}, "not UTF-8, UTF-16 or Windows-1252"),
    ],
)
def test_invalid_table_error_names_cause(read_dataset, table, settings, message):
    with pytest.raises(UserError, match=message):
        read_dataset(table, **settings)


@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet", "t.json"])
def test_corrupt_table_error_names_file(read_dataset, tmp_path, name):
    (tmp_path / name).write_text("[1, 2]")
    with pytest.raises(UserError, match=name):
        read_dataset(tmp_path / name)


@pytest.mark.parametrize(
    "limit", ["MAX_BYTES", "MAX_ROWS", "MAX_COLUMNS", "MAX_CELLS", "MAX_LABELS"]
)
def test_size_limits_are_enforced(read_dataset, monkeypatch, limit):
    monkeypatch.setattr(encoding if limit == "MAX_LABELS" else limits, limit, 1)
    with pytest.raises(UserError, match=r"exceeds? the limit of 1"):
        read_dataset(CLEAN_CSV)


def test_ground_truth_uses_model_label_columns(read_dataset, tmp_path):
    columns = [
        LabelColumn(name="fore", labels=("fore=red", "tan"), exclusive=True),
        LabelColumn(name="hind", labels=("hind=red",), exclusive=True),
        LabelColumn(name="marks", labels=("band", "spot"), exclusive=False),
        LabelColumn(name="wet", labels=("wet",), exclusive=False),
    ]
    read_dataset('file,Fore,marks,wet\na,Red,"spot, band",yes\nb,green,spot,0\nc,,,\n')
    dataset = read_ground_truth(tmp_path / "images", tmp_path / "t.csv", columns)
    assert dataset.items.labels.columns == tuple(columns)
    expected = [[1, 0, -1, 1, 1, 1], [0, 0, -1, 0, 1, 0], [-1] * 6]
    assert dataset.items.labels.to_dense().tolist() == expected
    assert has_note(dataset, "'green'") and has_note(dataset, "lacks", "hind")
    with pytest.raises(UserError, match="none of the model's label columns"):
        read_ground_truth(tmp_path / "images", tmp_path / "t.csv", columns[1:2])


def test_real_tables_are_read(shared_data):
    settings = LabelSettings(
        table=str(shared_data / "butterflies/labels.csv"), group_column="specimen"
    )
    items = read_items(shared_data / "butterflies/images", settings).items
    assert [column.name for column in items.labels.columns] == [
        "view",
        "species",
        "subspecies",
        "sex",
    ]
    assert (len(items), len(set(items.groups))) == (2160, 1080)
    settings = LabelSettings(table=str(shared_data / "coco/instances_train.json"))
    assert read_items(shared_data / "coco/train", settings).items.labels.present.shape == (4000, 91)


NUMBERED_FILES = ("1.jpg", "2.jpg", "3.jpg")


def test_row_numbers_are_not_matched_as_file_names(read_dataset):
    rows = "1,3,a\n2,1,a\n3,2,b\n"
    assert get_label_lists(read_dataset(",id,label\n" + rows, NUMBERED_FILES)) == [
        ["a"],
        ["b"],
        ["a"],
    ]
    with pytest.raises(UserError, match="'row', 'id'"):
        read_dataset("row,id,label\n" + rows, NUMBERED_FILES)


def test_numeric_id_is_distinguished_from_view_and_copy_numbers(read_dataset):
    files = ("s_1_2.jpg", "s_2_1.jpg", "s_3 (1).jpg", "s_900_1.jpg", "s_old_2.jpg")
    dataset = read_dataset("n,label\n1,a\n2,b\n3,c\n", files, id_column="n")
    assert get_label_lists(dataset) == [["a"], ["b"], ["c"], [], []]
    assert has_note(dataset, "Not matched", "(1)", "s_old_2.jpg")


@pytest.mark.parametrize("other_ids", [[4], [1, 2]], ids=["other specimens", "second view"])
def test_second_naming_scheme_is_matched(read_dataset, other_ids):
    files = ["1.jpg", "2.jpg", "3.jpg", *(f"v_{number}.jpg" for number in other_ids)]
    dataset = read_dataset("n,label\n1,a\n2,b\n3,c\n4,d\n", files, id_column="n")
    assert get_label_lists(dataset) == [["abcd"[n - 1]] for n in (1, 2, 3, *other_ids)]


def test_single_bracketed_value_is_not_parsed_as_list(read_dataset):
    dataset = read_dataset(
        make_single_column_table("erato (L., 1758)", "sara (F., 1793)", "[illegible]"),
        columns=("v",),
    )
    assert get_label_lists(dataset) == [["erato (L., 1758)"], ["sara (F., 1793)"], ["[illegible]"]]


def test_value_named_photo_is_not_treated_as_header(read_dataset):
    dataset = read_dataset("what,label\na.jpg,drawing\nb.jpg,photo\nc.jpg,photo\n")
    assert get_label_lists(dataset) == [["drawing"], ["photo"], ["photo"]]


def test_single_valued_column_emits_warning(read_dataset):
    assert has_note(
        read_dataset(make_single_column_table("x", "", "x"), columns=("v",)), "only the value 'x'"
    )


@pytest.mark.parametrize(
    "files", [("car/a.jpg", "train/b.jpg"), ("test/car/a.jpg", "train/train/b.jpg")]
)
def test_train_directory_can_be_a_class(read_dataset, files):
    assert get_label_lists(read_dataset(files=files)) == [["car"], ["train"]]
