"""Split columns under other names, masks among the images, and columns without negatives."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from catalog.runtime.errors import UserError
from catalog.sources.dataset import LabelSettings, read_items
from catalog.sources.factory import open_source
from dataset_helpers import has_note
from image_encoders import encode_with_pillow
from index.audit.leaks import read_declared_splits
from s3_server import build_tar, encode_grey_png


@pytest.mark.parametrize(
    ("header", "values", "expected"),
    [
        ("phase", ["Training", "test", "val"], ["train", "test", "validation"]),
        ("data set", ["", "test", ""], ["train", "test", "train"]),
        ("environment", ["dev", "test", "dev"], ["train"] * 3),
        ("vehicle", ["train", "train", ""], ["train"] * 3),
        ("set", ["train", "test", "other"], ["train"] * 3),
    ],
)
def test_split_column_is_detected_by_content(read_dataset, header, values, expected):
    rows = "".join(f"{name}.jpg,{value}\n" for name, value in zip("abc", values, strict=True))
    items = read_dataset(f"file,{header}\n{rows}").items
    assert [*items.split] == expected
    assert read_declared_splits(items).tolist() == items.split.codes.tolist()
    assert "test" not in expected or not items.labels.names


def test_conflicting_split_columns_are_rejected_unless_one_is_named_split(read_dataset):
    rows = "a.jpg,train,test\nb.jpg,test,train\nc.jpg,train,train\n"
    with pytest.raises(UserError, match=r"'fold1' and 'fold2' .* different splits"):
        read_dataset(f"file,fold1,fold2\n{rows}")
    assert [*read_dataset(f"file,fold1,split\n{rows}").items.split] == ["test", "train", "train"]


@pytest.mark.parametrize(
    ("shard_splits", "table", "expected"),
    [
        (["train", "test"], "file,label\na,p\nb,q\n", ["train", "test"]),
        ([None, "test"], "file,label\na,p\n", ["train", "test"]),
        ([None, None], "file,label\na,p\n", ["train", "train"]),
        (["restval", "test"], "file,split\na,test\nb,train\n", ["test", "train"]),
    ],
)
def test_shard_split_applies_unless_the_table_has_one(tmp_path, shard_splits, table, expected):
    columns = {"image": [encode_grey_png(1)] * 2, "file": ["a.png", "b.png"], "split": shard_splits}
    pq.write_table(pa.table(columns), tmp_path / "0.parquet")
    (tmp_path / "t.csv").write_text(table)
    dataset = read_items(tmp_path / "0.parquet", LabelSettings(table=str(tmp_path / "t.csv")))
    assert [*dataset.items.split] == expected


def test_masks_beside_their_images_are_skipped(read_dataset):
    images = ["a.jpg", "b.png", "b_mask.jpg", "carnival_mask.png"]
    dataset = read_dataset(files=[*images, "a_Mask.png", "b.seg.png"])
    assert [*dataset.items.files] == images
    assert [file for file, _ in dataset.skipped] == ["a_Mask.png", "b.seg.png"]


def test_masks_in_tar_samples_are_not_items(tmp_path):
    jpeg, grey_png = encode_with_pillow("JPEG"), encode_with_pillow("PNG", mode="L")
    images = {"0.jpg": jpeg, "1.jpg": jpeg, "2.png": grey_png, "3.jpg": jpeg}
    images["3.png"] = encode_with_pillow("PNG")
    masks = {"0.seg.png": grey_png, "1.png": encode_with_pillow("PNG", mode="P")}
    (tmp_path / "0.tar").write_bytes(build_tar([*(masks | images).items(), ("0.cls", "cat")]))
    source = open_source(tmp_path / "0.tar")
    assert [*source.files] == [*images]
    assert source.table["cls"].to_pylist() == ["cat", None, None, None, None]


def test_boolean_column_without_negatives_is_not_a_label(read_dataset):
    table = "file,worn,band\na.jpg,yes,1\nb.jpg,,0\nc.jpg,yes,1\n"
    dataset = read_dataset(table)
    assert [*dataset.items.labels.names] == ["band"]
    assert has_note(dataset, "'worn'", "no negative examples")
    with pytest.raises(UserError, match=r"'worn' .* no negative examples"):
        read_dataset(table, columns=("worn",))
