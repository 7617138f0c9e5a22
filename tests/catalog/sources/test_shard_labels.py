"""Hive partitions, repeated sample keys and sidecar suffixes."""

import gzip
import lzma

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from catalog.runtime.errors import UserError
from catalog.sources.dataset import LabelSettings, read_items
from catalog.sources.factory import open_source
from s3_server import build_tar, encode_grey_png

PNG = encode_grey_png(1)


def open_tar(directory, members):
    (directory / "s.tar").write_bytes(build_tar(members))
    return open_source(directory)


@pytest.mark.parametrize("layout", ["parquet", "tar", "png"])
@pytest.mark.parametrize("has_table", [False, True])
def test_hive_partitions_define_splits_and_columns(tmp_path, layout, has_table):
    partitions = {
        "a": "split=test/site=S%C3%A3o",
        "b": "split=train/site=__HIVE_DEFAULT_PARTITION__",
    }
    for stem, partition in partitions.items():
        (directory := tmp_path / "data" / partition).mkdir(parents=True)
        if layout == "parquet":
            table = pa.table({"image": [PNG], "file": [f"{stem}.png"]})
            pq.write_table(table, directory / "part-0.parquet")
        else:
            data = build_tar([(f"{stem}.png", PNG)]) if layout == "tar" else PNG
            (directory / f"{stem}.{layout}").write_bytes(data)
    (table_path := tmp_path / "t.csv").write_text("file,label\na.png,x\nb.png,y\n")
    settings = LabelSettings(table=str(table_path) if has_table else "")
    items = read_items(tmp_path / "data", settings).items
    assert [*items.split] == ["test", "train"]
    if layout != "png" and not has_table:
        assert items.columns["site"].to_pylist() == ["São", None]


@pytest.mark.parametrize(
    "members",
    [
        [("0.png", PNG), ("0.cls", "a"), ("0.png", PNG), ("0.cls", "b")],
        [("0.cls", "a"), ("0.png", PNG), ("0.cls", "b"), ("0.jpg", PNG)],
        [("0.png", PNG), ("0.png", PNG), ("0.cls", "b")],
    ],
)
def test_repeated_key_with_different_sidecars_is_refused(tmp_path, members):
    with pytest.raises(UserError, match=r"s\.tar repeats the sample key of '0\.png'"):
        open_tar(tmp_path, members)


@pytest.mark.parametrize(
    "members",
    [[("0.png", PNG), ("0.cls", "b")] * 2, [("0.png", PNG), ("0.cls", "a"), ("0.cls", "b")]],
)
def test_identical_sample_and_updated_sidecar_are_read(tmp_path, members):
    assert open_tar(tmp_path, members).table.to_pydict() == {"cls": ["b"]}


@pytest.mark.parametrize(
    ("name", "data", "column"),
    [
        ("0.info.json", '{"site": "N"}', "site"),
        ("0.json.gz", gzip.compress(b'{"site": "N"}', mtime=0), "site"),
        ("0.site.cls.xz", lzma.compress(b"N"), "site.cls"),
    ],
    ids=["qualified", "compressed", "both"],
)
def test_qualified_and_compressed_sidecars_are_read(tmp_path, name, data, column):
    source = open_tar(tmp_path, [("0.png", PNG), (name, data)])
    assert source.table.to_pydict() == {column: ["N"]}


def test_unused_sidecars_are_reported_and_label_no_other_image(tmp_path):
    members = [("H.erato_1.png", PNG), ("H.erato_2.cls", "a"), ("H.erato_1.yaml", "a: 1")]
    members += [("a.json.gz", "corrupt"), ("b.txt.gz", gzip.compress(bytes(2**21)))]
    source = open_tar(tmp_path, members)
    assert source.table is None
    assert ".yaml" in source.warnings[0]
    assert "H.erato_2.cls" in source.warnings[1]
    assert [file for file, _ in source.skipped] == ["s.tar/a.json.gz", "s.tar/b.txt.gz"]


def test_stale_class_metadata_and_clashing_column_names_are_tolerated(tmp_path):
    metadata = {"huggingface": '{"info": {"features": {"label": {"names": ["cat", "dog"]}}}}'}
    columns = {"image": [PNG] * 2, "label": ["dog", "cat"], "file": ["x", "x"], "file_": ["y", "y"]}
    pq.write_table(pa.table(columns, metadata=metadata), tmp_path / "0.parquet")
    items = read_items(tmp_path / "0.parquet", LabelSettings()).items
    assert items.columns.to_pydict() == {
        "label": ["dog", "cat"],
        "file__": ["x", "x"],
        "file_": ["y", "y"],
    }
