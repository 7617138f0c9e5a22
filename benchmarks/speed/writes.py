"""Measure the cost of one write at 1,000 and 1,000,000 items, and recall after many writes.

    pip install lancedb
    python -m benchmarks.speed.writes runs/demo

The collections are blends of the model's items. Each new moth is encoded and added with a unique
id, alternating between the sizes, then searched for by a second model that reloads the directory.
Means include segment merges. One baseline is LanceDB, with the same encoding, vectors, thumbnail
and column values. The other is rewriting the whole collection. Then 10% of the large collection
changes in batches of 1,000: a third are removed, a third replaced and a third added.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import lancedb
import numpy as np
import psutil
import pyarrow as pa

from benchmarks.harness.results import write_results
from benchmarks.harness.scale_collection import (
    blend_items,
    build_scaled_model,
    compute_recall,
    generate_moth_files,
)
from catalog.images.codec import Photo
from catalog.runtime.progress import NullProgress
from index.vectors import get_space_vectors
from serving.collection.search import EmbeddedQuery
from serving.collection.write.writer import CollectionWriter
from serving.model.model import Model

ADD_COUNT, COMMAND_COUNT, BATCH_SIZE, QUERY_COUNT = 100, 3, 1000, 100


def measure_call(
    function: Callable[..., object], *arguments: object, **keywords: object
) -> np.ndarray:
    """Call `function` and return its wall-clock ms, CPU ms and bytes written."""

    def read_counters() -> np.ndarray:
        written = psutil.Process().io_counters().write_chars
        return np.array([1000 * time.perf_counter(), 1000 * time.process_time(), written])

    before = read_counters()
    function(*arguments, **keywords)
    return read_counters() - before


def build_arrow_table(arrays: dict[str, np.ndarray], ids: list[str], thumbnail: bytes) -> pa.Table:
    flat = {name: array.reshape(len(ids), -1) for name, array in arrays.items()}
    vectors = {n: pa.FixedSizeListArray.from_arrays(a.ravel(), a.shape[1]) for n, a in flat.items()}
    return pa.table({"id": ids, "thumbnail": [thumbnail] * len(ids)} | vectors)


def add_to_lance(table: lancedb.table.Table, model: Model, image: bytes, item_id: str) -> None:
    [preprocessed] = model.preprocessor.preprocess_objects(
        Photo.from_bytes(image, item_id), record_conditions=True
    )
    row = build_arrow_table(
        model.compute_item_arrays([preprocessed]),
        [item_id],
        model.preprocessor.make_thumbnail(preprocessed.rgba),
    )
    table.add(row.select(table.schema.names).cast(table.schema))


def assert_searchable(reader: Model, item_id: str) -> None:
    reader.refresh()
    query = EmbeddedQuery(EmbeddedQuery.from_item(reader.collection, item_id).arrays)
    assert reader.search(query, 1)[0].id == item_id


def time_add_command(directory: Path, image: Path) -> float:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    command = [sys.executable, "-m", "eyespot", "index", "add", directory, image]
    subprocess.run(command, check=True, capture_output=True)
    return 1000 * (sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)


def measure_single_writes(directories: dict[int, Path], temp_directory: Path) -> list[dict]:
    images = generate_moth_files(ADD_COUNT + COMMAND_COUNT, 99)
    costs, targets = defaultdict(list), {}
    for count, directory in directories.items():
        model, reader = Model(directory, device="cpu"), Model(directory, device="cpu")
        collection = model.collection
        initial_table = build_arrow_table(
            dict(collection.arrays), collection.ids, collection.get_thumbnail(0)
        )
        targets[count] = (
            model,
            reader,
            lancedb.connect(temp_directory).create_table(f"t{count}", initial_table),
        )
        assert_searchable(reader, "0")
    for index, image in enumerate(images[:ADD_COUNT]):
        for count, (model, reader, table) in targets.items():
            item_id = f"new-{index}"
            costs[count, "add"].append(measure_call(model.index.add, image, ids=item_id))
            costs[count, "then find it"].append(measure_call(assert_searchable, reader, item_id))
            costs[count, "add, LanceDB"].append(
                measure_call(add_to_lance, table, model, image, item_id)
            )
            costs[count, "relabel"].append(
                measure_call(model.index.relabel, {str(index): {"seen": 1}})
            )
            costs[count, "remove"].append(measure_call(model.index.remove, str(ADD_COUNT + index)))
    for image in images[ADD_COUNT:]:
        (path := temp_directory / "new.png").write_bytes(image)
        for count, directory in directories.items():
            costs[count, "add, by the command"].append(
                [np.nan, time_add_command(directory, path), np.nan]
            )
    for count, (model, _, _) in targets.items():
        costs[count, "write it whole"].append(measure_call(model.index.rebuild))
    return [
        {"items": count, "change": change, "times": len(samples)}
        | dict(zip(["ms", "cpu_ms", "bytes"], np.mean(samples, 0), strict=True))
        | {"longest_ms": np.max(samples, 0)[0]}
        for (count, change), samples in sorted(costs.items(), key=lambda pair: pair[0][::-1])
    ]


def apply_bulk_writes(model: Model, source_model: Model, count: int, temp_directory: Path) -> None:
    """Change 10% of the items, passing vectors directly to the writer to skip encoding."""
    shuffled_ids = np.random.default_rng(0).permutation(np.arange(2 * ADD_COUNT, count))
    writer, names = CollectionWriter(model, NullProgress()), [*model.collection.arrays]
    for step in range(count // 10 // BATCH_SIZE):
        ids = [*map(str, shuffled_ids[step * BATCH_SIZE : (step + 1) * BATCH_SIZE])]
        if step % 3 == 0:
            model.index.remove(ids)
            continue
        start = count + step * BATCH_SIZE
        items, selection = blend_items(
            source_model.collection, range(start, start + BATCH_SIZE), names, temp_directory
        )
        with writer.lock_collection() as staging:
            collection = model.collection
            serials = new_serials = collection.next_serial + np.arange(BATCH_SIZE)
            if step % 3 == 1:
                serials = np.array([collection.get_location(item_id).serial for item_id in ids])
                selection = selection.replace_ids(ids)
            tombstones = serials[serials < collection.next_serial]
            writer.append_segment(
                staging, replace(items, groups=new_serials), selection, serials, tombstones
            )
        writer.merge_large_segments()


def measure_recall(model: Model, queries: dict[str, np.ndarray], state: str) -> list[dict]:
    collection, rows = model.collection, []
    embedded_queries = [
        EmbeddedQuery({n: array[[row]] for n, array in queries.items()})
        for row in range(QUERY_COUNT)
    ]
    for space in ("ladder", "templates"):
        model.search(embedded_queries[0], space=space)
        started = time.process_time()
        hit_ids = [
            [hit.id for hit in model.search(query, space=space)] for query in embedded_queries
        ]
        ms = 1000 * (time.process_time() - started) / QUERY_COUNT
        recall = compute_recall(collection, space, get_space_vectors(space, queries), hit_ids)
        rows.append({"state": state, "items": len(collection), "space": space})
        rows[-1] |= {"segments": len(collection.segments), "recall_at_10": recall, "cpu_ms": ms}
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--items", type=int, default=1_000_000)
    arguments = parser.parse_args()
    source_model, item_count = Model(arguments.run, device="cpu"), arguments.items
    with tempfile.TemporaryDirectory() as name:
        temp_directory = Path(name)
        directories = {
            count: build_scaled_model(source_model, count, temp_directory / str(count))
            for count in (1000, item_count)
        }
        write_results("writes", measure_single_writes(directories, temp_directory))
        model = Model(directories[item_count], device="cpu")
        # Remove the encoded moths: they would be the queries' neighbours and inflate recall.
        model.index.remove(set(model.collection.ids) - {*map(str, range(item_count))})
        queries = model.compute_item_arrays(generate_moth_files(QUERY_COUNT, 98))
        rows = measure_recall(model, queries, "as built")
        apply_bulk_writes(model, source_model, item_count, temp_directory)
        write_results("writes-recall", rows + measure_recall(model, queries, "a tenth changed"))


if __name__ == "__main__":
    main()
