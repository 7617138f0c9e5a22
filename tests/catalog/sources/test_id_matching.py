"""Matching specimen ids in a table to file names."""

import pytest

from catalog.runtime.errors import UserError
from dataset_helpers import get_label_lists, has_note
from image_encoders import encode_with_pillow

VIEW_FILES = ["AB0001D.png", "AB0001V.png", "AB00010D.png", "AB0002_V.png"]


@pytest.mark.parametrize("id_column", ["", "Specimen ID"])
def test_id_matches_with_view_suffix(read_dataset, id_column):
    table = "Specimen ID,view,label\nAB0001,D,x\nAB0002,V,y\nAB00010,D,z\n"
    dataset = read_dataset(table, VIEW_FILES, id_column=id_column, columns=["label"])
    assert get_label_lists(dataset) == [["z"], ["x"], ["x"], ["y"]]
    assert dataset.items.groups.tolist() == [0, 1, 1, 2]
    assert has_note(dataset, "letters after", "'AB0001D.png' to 'AB0001'")


@pytest.mark.parametrize(("header", "id_column"), [("file", ""), ("tag", ""), ("tag", "tag")])
def test_punctuation_differences_are_ignored(read_dataset, header, id_column):
    table = f"{header},label\nX.y_TX_17,a\nX.y_TX_1_7,b\nX.y_TX_171,c\n"
    files = ["Xy_TX1-7.JPG", "Xy_TX17.JPG", "Xy_TX171.JPG"]
    dataset = read_dataset(table, files, id_column=id_column, columns=["label"])
    assert get_label_lists(dataset) == [["b"], ["a"], ["c"]]
    assert has_note(dataset, "punctuation", "'Xy_TX17.JPG' to 'X.y_TX_17'")


def test_longest_id_matches_and_substrings_do_not(read_dataset):
    files = ["AB1a.png", "AB1b.png", "CAB1.png", "s_900_7b.png", "7b.png"]
    dataset = read_dataset("id,label\nAB1,x\nAB.1a,y\n7,z\n", files, id_column="id")
    assert get_label_lists(dataset) == [["z"], ["y"], ["x"], [], []]


@pytest.mark.parametrize(("header", "id_column"), [("file", ""), ("id", "id")])
def test_ambiguous_rows_are_reported_and_not_matched(read_dataset, header, id_column):
    table = f"{header},label\nX.y_17,a\nX_y.17b,c\nXy_17,b\nq,d\n"
    dataset = read_dataset(table, ["Xy17.png", "q.png"], id_column=id_column)
    assert get_label_lists(dataset) == [[], ["d"]]
    assert has_note(dataset, "closest matches are 'Xy17.png' and 'Xy_17'")


@pytest.mark.parametrize(
    ("table", "settings", "message"),
    [
        ("code,v\nAB0001,x\n", {}, "--id-column 'code' would match 'AB0001D.png' to 'AB0001'"),
        ("id,voucher\nAB0001,AB0002\nAB0002,AB0001\n", {}, "--id-column 'id'.*--id-column 'vou"),
        ("id,v\nAB001,x\n", {}, "closest matches are 'AB00010D.png' and 'AB001'"),
        ("id,v\nAB001,x\n", {"id_column": "id"}, "closest matches .* a column named file"),
    ],
)
def test_no_match_error_suggests_closest_matches_and_option(read_dataset, table, settings, message):
    with pytest.raises(UserError, match=message):
        read_dataset(table, VIEW_FILES, **settings)


def test_directories_and_signs_are_not_ignored_as_punctuation(read_dataset):
    table = "file,label\nB/IMG_1.png,a\nt_+5.png,b\nd/X.y_1,c\nv/X.y_1,d\nbare.jpg,e\n"
    dataset = read_dataset(table, ["A/IMG_1.png", "bare.png", "d/Xy1.png", "t_-5.png", "v/Xy1.png"])
    assert get_label_lists(dataset) == [[], ["e"], ["c"], [], ["d"]]


def test_only_letters_may_follow_id(read_dataset):
    table = "id,label\nAB1,x\nAB1a,y\nM1,z\n"
    assert get_label_lists(read_dataset(table, ["AB1aD.png", "M1F2.png"], id_column="id")) == [
        ["y"],
        [],
    ]


def test_site_id_is_not_used_as_specimen_id(read_dataset):
    with pytest.raises(UserError, match="--id-column 'specimen'"):
        read_dataset("specimen,site_id\n0001,S1\n0002,S2\n", ["S1/0001_d.png", "S1/0002_d.png"])


def test_image_without_extension_matches_row_with_extension(read_dataset, tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / "images" / "scan").write_bytes(encode_with_pillow("JPEG"))
    assert get_label_lists(read_dataset("file,label\nscan.jpg,x\n", [])) == [["x"]]
