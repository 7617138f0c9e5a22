"""Measure HTTP classification throughput, against a direct loop and a FastAPI and torch server.

    python -m benchmarks.speed.throughput runs/coco data/coco/test

RUN must have a pretrained backbone, which is measured in fp32 and in int8. Each request has one
image, and the clients run on the server's machine. Each baseline runs in two thread configurations.
`share_of_bare` is relative to the faster direct loop in the same rounds.
"""

import argparse
import asyncio
import itertools
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.harness.clients import (
    ServerProcess,
    TimedResponse,
    build_serve_arguments,
    compute_latency_percentiles,
    read_images,
    run_closed_loop_load,
    start_server,
)
from benchmarks.harness.results import write_results
from catalog.images.codec import Photo
from catalog.preprocessing.views import BACKBONE_VIEW
from catalog.runtime.resources import get_cpu_count
from cluster.pipeline.parity import quantise_and_validate
from serving.collection.checksums import compute_checksum
from serving.collection.manifest import write_manifest
from serving.model.manifest import BACKBONE_GRAPH
from serving.model.model import Model

CLIENT_COUNT, BATCH_SIZE = 32, 16
BASELINE_SERVER_ARGUMENTS = "-m", "benchmarks.harness.plain_server"
Contender = Callable[[float], tuple[list[TimedResponse], float]]
"""Runs for the given seconds, and returns its HTTP responses, if any, and images per second."""


def write_int8_model(model: Model, images: list[bytes], directory: Path) -> Path:
    shutil.copytree(model.directory, directory)
    rgba_images = (model.preprocessor(Photo.from_bytes(image, "")).rgba for image in images[:64])
    pixels = np.stack([model.preprocessor.render_view(BACKBONE_VIEW, rgba) for rgba in rgba_images])
    quantise_and_validate(directory / BACKBONE_GRAPH, pixels, np.arange(len(pixels)))
    checksums = model.manifest.checksums | {
        BACKBONE_GRAPH: compute_checksum(directory / BACKBONE_GRAPH)
    }
    write_manifest(directory, model.manifest.model_copy(update={"checksums": checksums}))
    return directory


def create_direct_contender(run: Path, images: list[bytes], loop_count: int) -> Contender:
    """Return a contender that runs `loop_count` concurrent loops, dividing the cores among them."""
    environment, queue = (
        {"OMP_NUM_THREADS": str(get_cpu_count() // loop_count)},
        itertools.cycle(images),
    )
    with patch.dict(os.environ, environment):
        model = Model(run, device="cpu")

    def classify_until(deadline: float) -> float:
        start, count = time.perf_counter(), 0
        while time.perf_counter() < deadline:
            count += len(model.compute_label_scores([*itertools.islice(queue, BATCH_SIZE)]))
        return count / (time.perf_counter() - start)

    def run_round(seconds: float) -> tuple[list[TimedResponse], float]:
        with (
            patch.dict(os.environ, environment),
            threadpool_limits(1),
            ThreadPoolExecutor(loop_count) as pool,
        ):
            return [], sum(pool.map(classify_until, [time.perf_counter() + seconds] * loop_count))

    return run_round


def create_http_contender(
    server: ServerProcess, images: list[bytes], client_count: int = CLIENT_COUNT
) -> Contender:
    return lambda seconds: asyncio.run(
        run_closed_loop_load(server.url, images, client_count, seconds)
    )


def run_alternating(
    contenders: dict[str, Contender], round_count: int, seconds: float
) -> dict[str, dict]:
    """Alternate the contenders, since CPU speed drifts. An extra first round is the warm-up."""
    rounds = [
        {name: run_round(seconds) for name, run_round in contenders.items()}
        for _ in range(round_count + 1)
    ]
    rows = {}
    for name in contenders:
        responses = [response for results in rounds[1:] for response in results[name][0]]
        rows[name] = {"images_per_s": np.mean([results[name][1] for results in rounds[1:]])}
        if responses:
            rows[name] |= compute_latency_percentiles(responses) | {
                "failed": sum(response.status != 200 for response in responses)
            }
    return rows


def start_eyespot_contenders(
    directory: Path, images: list[bytes], servers: ExitStack
) -> dict[str, Contender]:
    server = servers.enter_context(start_server(build_serve_arguments(directory)))
    return {
        f"bare, {n} loops": create_direct_contender(directory, images, n)
        for n in (1, get_cpu_count())
    } | {
        "eyespot serve": create_http_contender(server, images),
        "eyespot serve, one client": create_http_contender(server, images, 1),
    }


def start_baseline_contenders(
    run: Path, images: list[bytes], servers: ExitStack
) -> dict[str, Contender]:
    contenders = {}
    for thread_count in (get_cpu_count(), 1):
        server = servers.enter_context(
            start_server([*BASELINE_SERVER_ARGUMENTS, run, thread_count])
        )
        contenders[f"FastAPI and torch, {thread_count} threads a request"] = create_http_contender(
            server, images
        )
    return contenders


def start_replica_contenders(
    run: Path, images: list[bytes], servers: ExitStack
) -> dict[str, Contender]:
    server = servers.enter_context(
        start_server(build_serve_arguments(run, "--replicas", get_cpu_count()))
    )
    while len(server.list_replicas()) < get_cpu_count():
        create_http_contender(server, images)(10)
    create_http_contender(server, images)(10)
    return {
        f"bare, {get_cpu_count()} loops": create_direct_contender(run, images, get_cpu_count()),
        "eyespot serve --replicas": create_http_contender(server, images),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--seconds", type=float, default=3, help="duration per contender and round")
    parser.add_argument("--rounds", type=int, default=6)
    arguments = parser.parse_args()
    run, images, rows = arguments.run, read_images(arguments.images), []
    with tempfile.TemporaryDirectory() as temp_directory:
        int8_directory = write_int8_model(
            Model(run, device="cpu"), images, Path(temp_directory, "model")
        )
        for precision, directory, factories in [
            ("int8", int8_directory, [start_eyespot_contenders]),
            ("fp32", run, [start_eyespot_contenders, start_baseline_contenders]),
            ("fp32", run, [start_replica_contenders]),
        ]:
            with ExitStack() as servers:
                groups = [factory(directory, images, servers) for factory in factories]
                contenders = {
                    name: run_round for group in groups for name, run_round in group.items()
                }
                results = run_alternating(contenders, arguments.rounds, arguments.seconds)
            best_rate = max(row["images_per_s"] for name, row in results.items() if "bare" in name)
            rows += [
                {"backbone": precision, "contender": name, **row}
                | {"share_of_bare": row["images_per_s"] / best_rate}
                for name, row in results.items()
            ]
    write_results("throughput", rows)


if __name__ == "__main__":
    main()
