"""Measure a replica's start-up time and memory at a million items and on the original collection.

    python -m benchmarks.reliability.replica_start runs/coco

Each item blends the stored vectors of three real items and has the first one's labels and columns.
All share one small thumbnail. The first start verifies every checksum, as on a new machine. Private
memory excludes mapped files, which replicas share and the OS can evict.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import httpx
import numpy as np

from benchmarks.harness.clients import build_serve_arguments, start_server
from benchmarks.harness.results import write_results
from benchmarks.harness.scale_collection import build_scaled_model
from serving.model.model import Model

SEARCH_COUNT = 20


def measure_startup(directory: Path, image: bytes) -> dict:
    started = time.time()
    with start_server(build_serve_arguments(directory)) as server:
        ready, (replica,) = time.time(), server.list_replicas()
        client = httpx.Client(base_url=server.url, timeout=120, trust_env=False)
        responses = [client.post("/v1/search", files={"image": image}) for _ in range(SEARCH_COUNT)]
        seconds = [response.raise_for_status().elapsed.total_seconds() for response in responses]
        memory = replica.memory_info()
        return {
            "items": client.get("/v1/model").json()["items"],
            "command_s": ready - started,
            "replica_s": ready - replica.create_time(),
            "private_MB": round((memory.rss - memory.shared) / 1e6),
            "resident_MB": round(memory.rss / 1e6),
            "first_search_ms": 1000 * seconds[0],
            "search_ms": 1000 * np.median(seconds),
            "folder_MB": round(sum(path.stat().st_size for path in directory.rglob("*")) / 1e6),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--items", type=int, default=1_000_000)
    arguments = parser.parse_args()
    model, count = Model(arguments.run, device="cpu"), arguments.items
    image = model.collection.get_thumbnail(0)
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = build_scaled_model(model, count, Path(temp_directory, "model"))
        with patch.dict(os.environ, XDG_CACHE_HOME=temp_directory):
            cases = [
                ("own collection", model.directory),
                ("first", directory),
                ("later", directory),
            ]
            rows = [{"start": name} | measure_startup(path, image) for name, path in cases]
    write_results("replica-start", rows)


if __name__ == "__main__":
    main()
