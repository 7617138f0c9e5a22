"""Segments, tombstones and merges, compared with a dictionary and a compacted collection."""

import copy
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import eyespot
from catalog.runtime.errors import ConflictError, UserError
from catalog.runtime.progress import NullProgress
from serving.collection.collection import Collection
from serving.collection.manifest import compute_checksums
from serving.collection.search import EmbeddedQuery, list_item_page
from serving.collection.write import compaction, writer

QUERIES = [
    {},
    {"space": "z2", "distance": "cosine"},
    {"space": "ladder", "swap": ("red", "blue")},
    {"swap": ("red", "blue")},
    {"swap": ("red", "blue"), "method": "sim"},
    {"with_labels": ["red"], "where": {"mass": {">=": 3}}},
]


@pytest.fixture
def model_copy(run, tmp_path):
    return eyespot.load(shutil.copytree(run / "model", tmp_path / "model"))


def get_records(model):
    collection = model.collection
    rows = zip(collection.ids, collection.items.columns.to_pylist(), strict=True)
    return {
        item_id: {name: value for name, value in values.items() if value is not None}
        for item_id, values in rows
    }


def run_queries(model, query):
    results = [model.search(query, 12, **options) for options in QUERIES]
    return [[(hit.file, round(hit.score, 4), hit.columns) for hit in hits] for hits in results]


def test_random_edits_match_dictionary(model_copy, paths, monkeypatch):
    monkeypatch.setattr(compaction, "SMALL_SEGMENT_ROWS", 6)
    rng, expected = random.Random(0), get_records(model_copy)
    images_by_id, max_segment_count = dict(zip(expected, paths, strict=True)), 0
    for step in range(50):
        ids = rng.sample([*expected][-12:] if step % 2 else [*expected], 2)
        values = {"colour": rng.choice(["red", "blue"]), "mass": rng.choice([step, step + 0.5])}
        match rng.choice(["add", "upsert", "relabel", "remove"]):
            case "add" | "upsert" as operation:
                item_id = f"custom/{step}" if operation == "add" else ids[0]
                images_by_id[item_id], expected[item_id] = rng.choice(paths), values
                getattr(model_copy.index, operation)(
                    images_by_id[item_id], ids=item_id, columns=values
                )
            case "relabel":
                model_copy.index.relabel({ids[0]: values, ids[1]: {"colour": None}})
                expected[ids[0]] = expected[ids[0]] | values
                expected[ids[1]] = {
                    name: value for name, value in expected[ids[1]].items() if name != "colour"
                }
            case "remove":
                model_copy.index.remove(ids)
                expected = {
                    item_id: record for item_id, record in expected.items() if item_id not in ids
                }
        assert [*get_records(model_copy).items()] == [*expected.items()]
        max_segment_count = max(max_segment_count, len(model_copy.collection.segments))
    reloaded = eyespot.load(model_copy.directory)
    assert 3 < len(reloaded.collection.segments) <= max_segment_count < 14
    codes = model_copy.encode([images_by_id[item_id] for item_id in expected])
    np.testing.assert_allclose(reloaded.collection.arrays["codes"], codes, atol=1e-4)
    red_targets = [
        {"red": 1, None: -1}.get(record.get("colour"), 0) for record in expected.values()
    ]
    labels = reloaded.collection.items.labels
    assert labels.to_dense([model_copy.get_label_index("red")])[:, 0].tolist() == red_targets
    red_ids = np.compress(np.equal(red_targets, 1), [*expected])
    locations, total = list_item_page(
        reloaded.collection, reloaded.searcher.build_filter("colour=red"), -1, 2, 999
    )
    assert [location.id for location in locations] == red_ids[2:].tolist()
    assert total == red_targets.count(1)
    query = EmbeddedQuery(
        {name: array[:1] + 0.01 for name, array in model_copy.collection.arrays.items()}
    )
    before = run_queries(reloaded, query)
    model_copy.index.compact()
    [compacted_segment] = model_copy.collection.segments
    assert (len(compacted_segment), len(compacted_segment.tombstones)) == (len(expected), 0)
    assert get_records(model_copy) == expected
    # Items with the same image tie in unspecified order, so compare only the scores.
    for old_hits, new_hits in zip(before, run_queries(model_copy, query), strict=True):
        assert [hit[1] for hit in old_hits] == pytest.approx([hit[1] for hit in new_hits], abs=2e-4)
    assert run_queries(reloaded, query) == before


def test_upsert_writes_only_new_data(model_copy, paths):
    def get_file_sizes():
        file_paths = (
            path for path in (model_copy.directory / "collection").rglob("*") if path.is_file()
        )
        return {
            (path.stat().st_ino, path.stat().st_mtime_ns): path.stat().st_size
            for path in file_paths
        }

    before = get_file_sizes()
    model_copy.index.upsert(paths[1], ids=model_copy.collection.ids[0])
    written_bytes = sum(size for key, size in get_file_sizes().items() if key not in before)
    assert 0 < written_bytes < sum(before.values()) / 20


def test_edits_during_merge_are_preserved(model_copy, paths, monkeypatch):
    ids = model_copy.collection.ids
    other_writer = copy.copy(model_copy)
    merge_segments = writer.merge_segments
    model_copy.index.add(paths[:2], ids=["a", "b"])

    def merge_with_concurrent_edits(*arguments):
        merged_paths = merge_segments(*arguments)
        monkeypatch.setattr(writer, "merge_segments", merge_segments)
        other_writer.index.remove([ids[0], "a"])
        other_writer.index.relabel({"b": {"mass": 1}})
        return merged_paths

    monkeypatch.setattr(writer, "merge_segments", merge_with_concurrent_edits)
    merge_ranges = iter([slice(0, 2), None])
    writer.CollectionWriter(model_copy, NullProgress())._run_merges(
        lambda _: next(merge_ranges), wait=True
    )
    assert [*map(len, model_copy.collection.segments)] == [162, 0, 1]
    assert model_copy.collection.ids == [*ids[1:], "b"]
    assert get_records(model_copy)["b"] == {"mass": 1}
    writer.CollectionWriter(model_copy, NullProgress()).erase_removed_items()
    assert [*map(len, model_copy.collection.segments)] == [159, 0, 1]


def test_merge_policy_bounds_segment_count_and_write_amplification():
    sizes, merged_row_count = [1_000_000], 0
    for _ in range(5000):
        sizes.append(1)
        for small_only in (True, False):
            while merge_range := compaction.choose_merge_range(sizes, [0] * len(sizes), small_only):
                merged_row_count += sum(sizes[merge_range])
                sizes[merge_range] = [sum(sizes[merge_range])]
        assert len(sizes) < 22 and sizes[0] == 1_000_000
    assert merged_row_count < 7 * 5000
    assert compaction.choose_merge_range([4000, 1100], [1100, 0], small_only=False) == slice(0, 1)


def test_interrupted_write_leaves_consistent_collection(model_copy, paths, tmp_path, monkeypatch):
    for item_id in "abc":
        model_copy.index.add(paths[0], ids=item_id)
    directory = model_copy.directory / "collection"
    snapshots = []
    before = model_copy.collection.ids

    def wrap_with_snapshot(function):
        def snapshot_and_call(*arguments, **keywords):
            snapshots.append(
                shutil.copytree(directory, tmp_path / str(len(snapshots)), copy_function=os.link)
            )
            return function(*arguments, **keywords)

        return snapshot_and_call

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "rmdir"):
            patch.setattr(os, name, wrap_with_snapshot(getattr(os, name)))
        model_copy.index.add(paths[0], ids="d")
    assert len(model_copy.collection.segments) == 2
    is_published = []
    for snapshot in snapshots:
        shutil.rmtree(directory)
        snapshot.rename(directory)
        model_copy.collection = Collection(directory)
        is_published.append(model_copy.collection.ids != before)
        model_copy.index.remove("a")
        assert Collection(directory).ids[160:] == ["b", "c", "d"][: 2 + is_published[-1]]
    assert is_published == sorted(is_published) and 2 < sum(is_published) < len(is_published) - 2


def test_edit_is_fsynced_before_and_after_publication(model_copy, paths, monkeypatch):
    inodes_by_version, fsync, directory = {}, os.fsync, model_copy.directory / "collection"

    def record_fsync(descriptor):
        inodes_by_version.setdefault((directory / "current").read_text(), set()).add(
            os.fstat(descriptor).st_ino
        )
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record_fsync)
    model_copy.index.add(paths[0], ids="a")
    new_directories = [model_copy.collection.segments[-1].directory, directory / "2"]
    required_paths = [
        *new_directories,
        *(file for new_directory in new_directories for file in new_directory.iterdir()),
        directory / "segments",
        directory,
    ]
    required_inodes = {path.stat().st_ino for path in [*required_paths, directory / "current"]}
    assert required_inodes <= inodes_by_version["1"]
    assert directory.stat().st_ino in inodes_by_version["2"]


def test_same_image_can_belong_to_two_tenants(model_copy, paths, tmp_path):
    for tenant in "abb":
        (directory := tmp_path / tenant).mkdir(exist_ok=True)
        (directory / f"{tenant}.png").write_bytes(paths[0].read_bytes() + b" ")
        (tmp_path / "t.csv").write_text(f"file,tenant\n{tenant}.png,{tenant}\n")
        model_copy.index.add(directory, tmp_path / "t.csv")
    assert [*get_records(model_copy).values()][160:] == [{"tenant": "a"}, {"tenant": "b"}]
    for _ in range(2):
        result = model_copy.index.add(
            [paths[1]] * 3, columns=[{"tenant": tenant} for tenant in "cdc"]
        )
    assert result.ids[0] == result.ids[2] != result.ids[1] and not result.added
    assert [get_records(model_copy)[item_id]["tenant"] for item_id in result.ids] == [*"cdc"]


def test_add_never_overwrites_custom_id(model_copy, paths, tmp_path):
    (table := tmp_path / "t.csv").write_text("file,sku,site\nmoth0000.png,007,north\n")
    assert model_copy.index.add(paths[0], table, ids_from="sku").added == ["007"]
    with pytest.raises(ConflictError, match="upsert"):
        model_copy.index.add(paths[1:3], ids=["new", "007"])
    model_copy.index.add(paths[0], columns={"site": "south"})
    assert get_records(model_copy)["007"] == {"sku": "007", "site": "north"}
    assert "new" not in get_records(model_copy)
    assert model_copy.index.upsert(paths[1], ids="007", columns={"id": "x"}).replaced == ("007",)
    model_copy.index.rebuild(ids_from="id")
    assert model_copy.collection.ids == [*(f"m{number}" for number in range(160)), "x"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ids": ["a", "a"]}, "Several images"),
        ({"ids": ["a"]}, "2 images, 1 ids"),
        ({"ids": ["a", "../b"]}, "cannot be an id"),
        ({"ids": ["a", 1.5]}, "text or an integer"),
        ({"columns": {"mass": "heavy"}}, "holds numbers"),
        ({"columns": {"mass": {"g": 1}}}, "cannot hold"),
        ({"columns": dict.fromkeys(map(str, range(2000)), 1)}, "limit of 1,000 columns"),
        ({"ids_from": "sku"}, "Unknown column"),
    ],
)
def test_invalid_add_changes_nothing(model_copy, paths, options, message):
    model_copy.index.relabel({model_copy.collection.ids[0]: {"mass": 1}})
    with pytest.raises(UserError, match=message):
        model_copy.index.add(paths[:2], **options)
    assert eyespot.load(model_copy.directory).collection.version == 2


def test_first_edit_migrates_format_1(tmp_path):
    fixture_directory = Path(__file__).parents[2] / "format" / "1" / "model"
    original = eyespot.load(fixture_directory)
    for directory, collection_directory in [
        (shutil.copytree(fixture_directory, tmp_path / "m"), None),
        (fixture_directory, tmp_path / "c"),
    ]:
        eyespot.load(directory, collection=collection_directory).index.remove(
            original.collection.ids[0]
        )
        migrated = eyespot.load(directory, collection=collection_directory)
        assert {segment.manifest.format for segment in migrated.collection.segments} == {2}
        assert [*get_records(migrated).items()] == [*get_records(original).items()][1:]
        assert migrated.collection.get_thumbnail(3) == original.collection.get_thumbnail(4)
        for name, array in original.collection.arrays.items():
            np.testing.assert_array_equal(migrated.collection.arrays[name], array[1:])
    assert eyespot.load(fixture_directory).collection.manifest.format == 1


def test_external_collection_leaves_model_directory_unchanged(model_copy, tmp_path, monkeypatch):
    model_copy.index.remove(model_copy.collection.ids[:50])
    monkeypatch.setattr(compaction, "SMALL_SEGMENT_ROWS", 100)
    before = compute_checksums(model_copy.directory)
    model = eyespot.load(model_copy.directory, collection=tmp_path / "c")
    model.index.remove("absent", missing_ok=True)
    model.index.compact()
    assert [*map(len, model.collection.segments)] == [110]
    assert compute_checksums(model_copy.directory) == before


def test_export_matches_embed(model_copy, paths, tmp_path):
    model_copy.index.upsert(paths[7], ids=model_copy.collection.ids[0], columns={"vector": "=x"})
    for space in model_copy.spaces:
        model_copy.export(tmp_path / "v.parquet", space)
        table = pq.read_table(tmp_path / "v.parquet")
        assert table.column_names[:3] == ["file", "id", "vector"]
        assert table["id"].to_pylist() == model_copy.collection.ids
        vectors = model_copy.embed([paths[7], paths[1]], space)
        np.testing.assert_allclose(table["vector"].to_pylist()[:2], vectors, atol=1e-4)
    assert table["table_vector"][0].as_py() == "=x"


def test_batched_search_with_offset_matches_single_search(model, paths):
    rankings = [model.search(path, 8, with_labels=["red"]) for path in paths[:3]]
    pages = model.search_many(paths[:3], 5, offset=3, with_labels=["red"])
    expected = [[hit.id for hit in ranking[3:]] for ranking in rankings]
    assert [[hit.id for hit in hits] for hits in pages] == expected


def test_large_integers_are_not_rounded(model_copy):
    first_id, second_id, third_id = model_copy.collection.ids[:3]
    model_copy.index.relabel({first_id: {"post": 2**60 + 1}, second_id: {"post": 2**60 + 2}})
    model_copy.index.relabel({third_id: {"post": 3.0, "C#": 1}})
    for updates in ({third_id: {"post": 0.5}}, {third_id: {"note": "x" * 10_001}}):
        with pytest.raises(UserError, match=r"rounded|characters\. The limit is 10,000"):
            model_copy.index.relabel(updates)
    model_copy.index.relabel({third_id: {"c": 2}})
    records = get_records(model_copy)
    assert [records[item_id]["post"] for item_id in (first_id, second_id, third_id)] == [
        2**60 + 1,
        2**60 + 2,
        3,
    ]
    assert get_records(model_copy)[third_id]["C#"] == 1


def test_removed_values_are_ignored_and_rebuild_preserves_cursor(model_copy, paths):
    first_id, second_id, third_id = model_copy.collection.ids[1:4]
    model_copy.index.relabel(
        {first_id: {"day": "unknown", "girth": "about 3"}, second_id: {"day": "2021-04-01"}}
    )
    model_copy.index.relabel({second_id: {"girth": 2.5}, third_id: {"girth": 1}})
    with pytest.raises(UserError, match="holds 'unknown'"):
        model_copy.search(paths[0], where="day>2021-03-31")
    model_copy.index.remove(first_id)
    hits = model_copy.search(paths[0], where=["day>2021-03-31", "girth>2"])
    assert [hit.id for hit in hits] == [second_id]
    serial = model_copy.collection.get_location(second_id).serial
    model_copy.index.rebuild()
    item_filter = model_copy.searcher.build_filter(())
    assert list_item_page(model_copy.collection, item_filter, serial, 0, 1)[0][0].id == third_id


def test_table_ids_and_text_values_are_not_parsed_as_numbers(model_copy, paths, tmp_path):
    model_copy.index.relabel({model_copy.collection.ids[0]: {"lot": "A"}})
    (table := tmp_path / "t.csv").write_text(f"file,sku,lot\n{paths[0].name},1.10,2.50")
    assert model_copy.index.add([paths[0]], table, ids_from="sku").added == ["1.10"]
    assert get_records(model_copy)["1.10"]["lot"] == "2.50"
    for output_path in ("s3://bucket/v.parquet", tmp_path):
        with pytest.raises(UserError, match="must be a local file"):
            model_copy.export(output_path)
