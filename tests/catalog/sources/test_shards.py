"""WebDataset tars and Parquet files as sources."""

import json
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from catalog.preprocessing.inspection import inspect_dataset
from catalog.runtime.errors import UserError
from catalog.runtime.fingerprints import compute_fingerprint, get_file_signature
from catalog.runtime.progress import NullProgress
from catalog.sources.dataset import LabelSettings, read_ground_truth, read_items
from catalog.sources.factory import open_source
from s3_server import build_tar, encode_grey_png, read_grey_levels


def iter_sample_members(sample_ids):
    for index in sample_ids:
        yield f"{index:03}.cls", f"{index % 3}\n"
        yield f"./{index:03}.png", encode_grey_png(index)
        yield (
            f"{index:03}.json",
            json.dumps({"site": "NS"[index % 2], "year": 2000 + index, "exif": {"a": 1}}),
        )
        yield f"{index:03}.txt", f"moth number {index}"


@pytest.mark.parametrize("pattern", ["", "/s-{0..2}.tar", "/s-*.tar", "/{s-0,s-[12]}.tar"])
def test_tar_sidecars_become_table(tmp_path, pattern):
    for shard in range(3):
        (tmp_path / f"s-{shard}.tar").write_bytes(
            build_tar(iter_sample_members(range(4 * shard, 4 * shard + 4)))
        )
    (tmp_path / "s-0.parquet").write_text("metadata that img2dataset writes next to each tar")
    source = open_source(f"{tmp_path}{pattern}")
    assert read_grey_levels(source) == {f"{index:03}.png": index for index in range(12)}
    assert read_grey_levels(source, ["009.png", "002.png"]) == {"002.png": 2, "009.png": 9}
    dataset = read_items(source, LabelSettings())
    assert dataset.items.labels.names == ["0", "1", "2", "N", "S"]
    assert dataset.items.labels.to_dense()[7].tolist() == [0, 1, 0, 0, 1]
    row = {"cls": 1, "site": "S", "year": 2007, "txt": "moth number 7"}
    assert dataset.items.columns.to_pylist()[7] == row
    assert "Ignored columns that contain records: exif." in dataset.warnings
    reader, partition = pickle.loads(
        pickle.dumps((source.reader, source.get_partition(slice(3, 5))))
    )
    assert [load_photo().data for _, load_photo in reader(partition)] == [
        encode_grey_png(3),
        encode_grey_png(4),
    ]


def test_explicit_table_overrides_sidecars(tmp_path):
    (tmp_path / "a.tgz").write_bytes(build_tar(iter_sample_members(range(4)), "w:gz"))
    (tmp_path / "t.csv").write_text("file,label\n000.png,x\n003.png,y\n")
    dataset = read_items(tmp_path / "a.tgz", LabelSettings(table=str(tmp_path / "t.csv")))
    assert dataset.items.columns.to_pydict() == {"label": ["x", None, None, "y"]}
    assert any("Labels in the shards are ignored" in warning for warning in dataset.warnings)
    assert read_grey_levels(open_source(tmp_path / "a.tgz"), ["002.png"]) == {"002.png": 2}


def test_duplicate_names_are_prefixed_and_shard_names_define_splits(tmp_path):
    for grey_level, name in enumerate(["train-0", "train-1", "test-0"]):
        members = [
            ("cats/a.png", encode_grey_png(grey_level)),
            ("../dogs/a.png", encode_grey_png(10 + grey_level)),
        ]
        (tmp_path / f"{name}.tar").write_bytes(build_tar(members))
    source = open_source(tmp_path)
    assert read_grey_levels(source)["train/dogs/train-1.tar:a.png"] == 11
    items = read_items(source, LabelSettings()).items
    assert (items.labels.names, items.get_split_rows("test").tolist()) == (["cats", "dogs"], [0, 1])


@pytest.mark.parametrize("damage", ["in an image", "between files", "in a header"])
def test_damaged_tar_is_reported_and_intact_images_are_read(tmp_path, damage):
    intact_tar = build_tar((f"{index}.png", encode_grey_png(index)) for index in range(4))
    damaged_tars = {
        "in an image": intact_tar[:2580],
        "between files": intact_tar[:2048],
        "in a header": intact_tar[:2048] + b"rot" + intact_tar[2051:],
    }
    (tmp_path / "a.tar").write_bytes(damaged_tars[damage])
    result = inspect_dataset(tmp_path, LabelSettings(), NullProgress())
    assert list(result.items.files) == ["0.png", "1.png"]
    assert "damaged or truncated" in dict(result.skipped)["a.tar"]


def test_unusable_tar_members_and_changed_shards_are_reported(tmp_path):
    members = [
        ("a.png", encode_grey_png(1)),
        ("a.png", encode_grey_png(2)),
        ("a.json", "{"),
        ("b.psd", ""),
    ]
    members += [("._a.png", ""), ("c.left.png", encode_grey_png(3)), ("c.cls", "7")]
    (tmp_path / "s.tar").write_bytes(build_tar(members))
    source = open_source(tmp_path)
    assert read_grey_levels(source) == {"a.png": 1, "c.left.png": 3}
    assert source.table.to_pydict() == {"cls": [None, "7"]}
    assert [file for file, _ in source.skipped] == ["s.tar/a.json", "s.tar/a.png", "s.tar/b.psd"]
    (tmp_path / "s.tar").write_bytes(build_tar(iter_sample_members(range(40))))
    assert open_source(tmp_path).signature != source.signature
    with pytest.raises(UserError, match="changed after it was listed"):
        read_grey_levels(source)
    with pytest.raises(UserError, match=r"nothing at .*/t\.tar"):
        open_source(f"{tmp_path}/{{s,t}}.tar")


def test_hugging_face_parquet_gives_paths_class_names_and_splits(tmp_path):
    features = {"label": {"names": ["cat", "dog"], "_type": "ClassLabel"}}
    for split, sample_ids in (("train", range(70)), ("test", range(70, 73))):
        table = pa.table(
            {
                "image": [
                    {"bytes": encode_grey_png(index), "path": f"{index}.png"}
                    for index in sample_ids
                ],
                "mask": [b"" for _ in sample_ids],
                "label": [-1 if index == 72 else index % 2 for index in sample_ids],
            },
            metadata={"huggingface": json.dumps({"info": {"features": features}})},
        )
        pq.write_table(table, tmp_path / f"{split}-00000-of-00001.parquet", row_group_size=40)
    source = open_source(tmp_path)
    expected = {"test/71.png": 71, "train/33.png": 33, "train/39.png": 39, "train/69.png": 69}
    assert read_grey_levels(source, list(expected)) == expected
    items = read_items(source, LabelSettings()).items
    assert items.columns["label"].to_pylist()[:4] == ["cat", "dog", None, "cat"]
    assert items.get_split_rows("test").tolist() == [0, 1, 2]


def test_binary_parquet_rows_are_named_by_column_or_index(tmp_path):
    cells = {"data": [encode_grey_png(5), None, encode_grey_png(7)], "kind": ["a", "b", "a"]}
    pq.write_table(pa.table(cells), tmp_path / "p.parquet")
    result = inspect_dataset(tmp_path / "p.parquet", LabelSettings(), NullProgress())
    assert list(result.items.files) == ["p.parquet:0", "p.parquet:2"]
    assert result.skipped == [("p.parquet:1", "its row has no image bytes; embed the image")]
    pq.write_table(pa.table(cells | {"file_name": ["x", "y", "z"]}), tmp_path / "p.parquet")
    assert read_grey_levels(open_source(tmp_path), ["z"]) == {"z": 7}
    pq.write_table(pa.table({"file": ["x.png"]}), tmp_path / "p.parquet")
    with pytest.raises(UserError, match=r"no image column.*--labels"):
        open_source(tmp_path)


def test_directory_fingerprint_is_stable_and_loose_images_override_shards(tmp_path):
    (root := tmp_path / "[a] {b}").mkdir()
    (root / "a.png").write_bytes(encode_grey_png(1))
    (root / "backup.tar").write_bytes(build_tar(iter_sample_members([2])))
    for location in (root, f"file://{root}"):
        source = open_source(location)
        assert source.signature == compute_fingerprint(
            [("a.png", get_file_signature(root / "a.png"))]
        )
        assert "Shards are ignored because there are loose images: backup.tar" in source.warnings[0]
    assert read_grey_levels(open_source(root / "backup.tar")) == {"002.png": 2}


def test_shard_without_split_counts_as_train(tmp_path, monkeypatch):
    (directory := tmp_path / "x[1]").mkdir()
    for grey_level, name in enumerate(["test-0", "train-0", "unlabelled-0"]):
        (directory / f"{name}.tar").write_bytes(
            build_tar([(f"{grey_level}.png", encode_grey_png(grey_level))])
        )
    monkeypatch.chdir(directory)
    dataset = read_items("*.tar", LabelSettings())
    assert [*dataset.items.split] == ["test", "train", "train"]
    assert "count as train: unlabelled-0.tar" in dataset.warnings[0]


def test_tar_subdirectories_give_ground_truth_and_views_are_reported(tmp_path):
    members = [
        (f"{class_name}/0.{suffix}", encode_grey_png(1))
        for class_name in "ab"
        for suffix in ("png", "top.png")
    ]
    (tmp_path / "s.tar").write_bytes(build_tar([*members, ("a/0.txt", "a caption")]))
    dataset = read_items(tmp_path, LabelSettings())
    assert "several images (png" in dataset.warnings[0]
    ground_truth = read_ground_truth(tmp_path, None, dataset.items.labels.columns).items.labels
    assert ground_truth.to_dense().tolist() == [[1, 0], [1, 0], [0, 1], [0, 1]]


def test_parquet_ignores_vector_columns_and_reports_damaged_rows(tmp_path):
    cells = {
        "image": [*map(encode_grey_png, range(4))],
        "image_id": [*"abcd"],
        "vector": [[0.5]] * 4,
    }
    pq.write_table(pa.table(cells), path := tmp_path / "p.parquet", row_group_size=2)
    start = pq.read_metadata(path).row_group(1).column(0).dictionary_page_offset
    path.write_bytes(path.read_bytes()[:start] + bytes(8) + path.read_bytes()[start + 8 :])
    result = inspect_dataset(path, LabelSettings(), NullProgress())
    assert result.items.columns.to_pydict() == {"image_id": ["a", "b"]}
    assert [file for file, reason in result.skipped if "damaged" in reason] == ["c", "d"]
