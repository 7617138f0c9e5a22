"""Serve ten million items of 40 codes from two shards, against one process and exact search.

    python -m benchmarks.speed.shards runs/demo

The items are blends of the model's codes, with its columns. The queries are sent one at a time over
HTTP: codes of new moths, and of out-of-distribution moths that are far from every item (the
`of_strangers` column). Memory is each process's proportional set size, including mapped files,
after all queries; `in_all_MB` adds Ray's processes. CPU time is that of the replicas.
"""

import argparse
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import faiss
import numpy as np
import psutil

import eyespot
from benchmarks.harness.clients import build_serve_arguments, start_server
from benchmarks.harness.results import write_results
from benchmarks.harness.scale_collection import (
    build_scaled_model,
    compute_recall,
    generate_moth_files,
)
from catalog.images.codec import encode_image
from catalog.synthetic.moths import render_specimen, sample_factors
from serving.model.model import Model

QUERY_COUNT, OUTLIER_COUNT = 100, 50


def get_pss_megabytes(processes: Iterable[psutil.Process]) -> int:
    return round(sum(process.memory_full_info().pss for process in processes) / 1e6)


def measure_server(
    directory: Path, shard_count: int, codes: np.ndarray
) -> tuple[dict, list[list[str]]]:
    with start_server(build_serve_arguments(directory, "--shards", shard_count)) as server:
        client, children = eyespot.connect(server.url), server.process.children(recursive=True)
        hit_ids, seconds = [], []
        cpu_before = sum(sum(process.cpu_times()[:2]) for process in server.list_replicas())
        for query in codes:
            started = time.perf_counter()
            hit_ids.append([hit.id for hit in client.search(codes=query)])
            seconds.append(time.perf_counter() - started)
        cpu = sum(sum(process.cpu_times()[:2]) for process in server.list_replicas()) - cpu_before
        shard_replicas = [
            process for process in server.list_replicas() if "Shard" in "".join(process.cmdline())
        ]
        return {
            "way": f"{shard_count} shards" if shard_count else "one process",
            "p50_ms": 1000 * np.median(seconds),
            "cpu_ms": 1000 * cpu / len(codes),
            "front_MB": get_pss_megabytes(
                process for process in server.list_replicas() if process not in shard_replicas
            ),
            "largest_shard_MB": max(
                (get_pss_megabytes([process]) for process in shard_replicas), default=None
            ),
            "in_all_MB": get_pss_megabytes(
                [server.process, *filter(psutil.Process.is_running, children)]
            ),
        }, hit_ids


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--items", type=int, default=10_000_000)
    arguments = parser.parse_args()
    model = Model(arguments.run, device="cpu")
    outliers = [
        encode_image(render_specimen(factors)) for factors in sample_factors(OUTLIER_COUNT, seed=98)
    ]
    codes = model.encode(generate_moth_files(QUERY_COUNT, 98) + outliers)
    flat = codes.reshape(len(codes), -1)
    with tempfile.TemporaryDirectory() as temp_directory:
        started = time.process_time()
        directory = build_scaled_model(
            model, arguments.items, Path(temp_directory, "model"), ["codes"]
        )
        build_costs = {"items": arguments.items, "build_cpu_s": time.process_time() - started}
        for name, pattern in [("folder_MB", "*"), ("indexes_MB", "*.index")]:
            build_costs[name] = round(
                sum(path.stat().st_size for path in directory.rglob(pattern)) / 1e6
            )
        # Run before this process maps the files, which would lower the servers' PSS.
        results = [measure_server(directory, shard_count, codes) for shard_count in (2, 0)]
        collection = Model(directory, device="cpu").collection
        subsets = [("recall_at_10", slice(QUERY_COUNT)), ("of_strangers", slice(QUERY_COUNT, None))]
        rows = [
            row
            | {
                name: compute_recall(collection, "ladder", flat[s], hit_ids[s])
                for name, s in subsets
            }
            | build_costs
            for row, hit_ids in results
        ]
        started = time.process_time()
        for segment in collection.segments:
            faiss.knn(flat[:1], segment.item_data.arrays["codes"].reshape(len(segment), -1), 10)
        rows.append({"way": "exact, bare FAISS", "cpu_ms": 1000 * (time.process_time() - started)})
    write_results("shards", rows)


if __name__ == "__main__":
    main()
