"""Time reading a ten-million-row table into labels, groups and splits, against plain pyarrow.

    OMP_NUM_THREADS=1 python -m benchmarks.speed.tables

The synthetic table has a file name, one of 1,000 classes, three of 80 tags, a number with six
decimals, and a specimen id shared by two images. Rows are shuffled. 1% of rows have no image and 1%
of images have no row. Eyespot is given only the group column. pyarrow is given every column's type,
joins only exact names and does no validation. Each read runs in a new process, whose peak memory
includes its imports and the file names. One further table exceeds MAX_ROWS by 100 rows.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import csv
from scipy import sparse

from benchmarks.harness.results import write_results
from catalog.labels.formats.limits import MAX_ROWS
from catalog.labels.splits import ensure_validation_split
from catalog.labels.strings import StringArray
from catalog.runtime.errors import UserError
from catalog.sources.dataset import LabelSettings, read_items

CLASS_COUNT, TAG_COUNT, UNMATCHED_INTERVAL, VALIDATION_FRACTION = 1000, 80, 100, 0.1
EXACT_TABLES, INEXACT_TABLE, OVERSIZED_TABLE = (
    ("exact.csv", "exact.parquet"),
    "respelled.parquet",
    "too-long.csv",
)
"""File names in INEXACT_TABLE have an extra upper-case parent directory and no extension."""


def format_numbers(prefix: str, numbers: np.ndarray, digits: int) -> pa.Array:
    padded = pc.utf8_lpad(pa.array(numbers).cast(pa.string()), digits, "0")
    return pc.binary_join_element_wise(prefix, padded, "")


def format_file_names(numbers: np.ndarray, parent: str = "", suffix: str = ".jpg") -> pa.Array:
    parts = (
        format_numbers(f"{parent}box_", numbers // 1000, 5),
        format_numbers("/img_", numbers, 8),
        suffix,
    )
    return pc.binary_join_element_wise(*parts, "")


def write_tables(directory: Path, count: int) -> None:
    rng, numbers = np.random.default_rng(0), np.arange(count + count // (UNMATCHED_INTERVAL - 1))
    pq.write_table(
        pa.table({"file": format_file_names(numbers[numbers % UNMATCHED_INTERVAL != 0])}),
        directory / "files",
    )
    rows = rng.permutation(numbers[numbers % UNMATCHED_INTERVAL != 1])
    tags = np.cumsum(rng.integers(1, TAG_COUNT // 3, (3, len(rows))), 0) + rows % TAG_COUNT
    table = pa.table(
        {
            "file": format_file_names(rows),
            "kind": format_numbers("kind_", rng.integers(CLASS_COUNT, size=len(rows)), 3),
            "tags": pc.binary_join_element_wise(
                *(format_numbers("tag_", t % TAG_COUNT, 2) for t in tags), "|"
            ),
            "length": rng.uniform(1, 100, len(rows)).round(6),
            "specimen": format_numbers("S", rows // 2, 8),
        }
    )
    csv.write_csv(table, directory / EXACT_TABLES[0], csv.WriteOptions(quoting_style="none"))
    pq.write_table(table, directory / EXACT_TABLES[1])
    pq.write_table(
        table.set_column(0, "file", format_file_names(rows, "IMAGES/", "")),
        directory / INEXACT_TABLE,
    )
    with (directory / OVERSIZED_TABLE).open("w") as file:
        file.write("file,kind\n")
        file.writelines(f"img_{row:08}.jpg,kind_{row % 9}\n" for row in range(MAX_ROWS + 100))


def read_with_eyespot(path: Path, files: pa.ChunkedArray) -> dict:
    settings = LabelSettings(table=str(path), group_column="specimen")
    try:
        dataset = read_items(path.parent / "images", settings, (StringArray(files), []))
    except UserError as error:
        return {"refused": str(error)}
    items = ensure_validation_split(dataset.items, VALIDATION_FRACTION, 0)
    return count_labels(items.labels.present, items.groups, items.split == "validation")


def read_with_pyarrow(path: Path, files: pa.ChunkedArray) -> dict:
    table = csv.read_csv(path) if path.suffix == ".csv" else pq.read_table(path)
    table = table.drop_columns("file").take(pc.index_in(files, table["file"]))
    blocks = []
    for column in ("kind", "tags"):
        cells = table[column].combine_chunks().fill_null("").dictionary_encode()
        lists = pc.split_pattern(cells.dictionary, "|")
        tags = lists.flatten().dictionary_encode()
        distinct = sparse.csr_array((np.ones(len(tags), bool), tags.indices, lists.offsets))
        blocks.append(distinct[:, np.asarray(tags.dictionary) != ""][cells.indices.to_numpy()])
    specimens = pc.coalesce(table["specimen"], files).combine_chunks().dictionary_encode()
    groups = specimens.indices.to_numpy()
    held_out = np.random.default_rng(0).random(len(specimens.dictionary)) < VALIDATION_FRACTION
    return count_labels(sparse.hstack(blocks, format="csr"), groups, held_out[groups])


def count_labels(present: sparse.csr_array, groups: np.ndarray, held_out: np.ndarray) -> dict:
    counts = {"labels": present.shape[1], "labels_given": present.nnz}
    return counts | {"groups": int(groups.max()) + 1, "held_out": float(held_out.mean())}


def measure_reader(read: Callable[[Path, pa.ChunkedArray], dict], path: Path) -> dict:
    files = pq.read_table(path.parent / "files")["file"]
    started = time.process_time()
    counts = read(path, files)
    return {
        "table": path.name,
        "file_GB": path.stat().st_size / 1e9,
        "images": len(files),
        "reader": read.__name__.removeprefix("read_with_"),
        "cpu_seconds": time.process_time() - started,
        "peak_GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
    } | counts


def run_in_subprocess(function: Callable, *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    cases = [
        (read, name) for name in EXACT_TABLES for read in (read_with_eyespot, read_with_pyarrow)
    ]
    cases += [(read_with_eyespot, INEXACT_TABLE), (read_with_eyespot, OVERSIZED_TABLE)]
    with tempfile.TemporaryDirectory() as temp_directory:
        run_in_subprocess(write_tables, Path(temp_directory), parser.parse_args().rows)
        rows = [
            run_in_subprocess(measure_reader, read, Path(temp_directory, name))
            for read, name in cases
        ]
    write_results("tables", rows)


if __name__ == "__main__":
    main()
