"""Load a server at twice its capacity for ten minutes, then kill its replica and time recovery.

    python -m benchmarks.reliability.overload runs/coco data/coco/test

Each row covers a tenth of the duration, after which pending responses are awaited and resident
memory is read.
"""

import argparse
import asyncio
import time
from collections import Counter
from pathlib import Path

from benchmarks.harness.clients import (
    ServerProcess,
    build_serve_arguments,
    compute_latency_percentiles,
    read_images,
    run_closed_loop_load,
    run_open_loop_load,
    start_server,
)
from benchmarks.harness.results import write_results

CLIENT_COUNT, INTERVAL_COUNT, TIMEOUT_SECONDS = 32, 10, 120


def measure_overload(
    server: ServerProcess, images: list[bytes], rate: float, seconds: float
) -> dict:
    responses = asyncio.run(run_open_loop_load(server.url, images, rate, seconds))
    statuses = Counter(response.status for response in responses)
    processes = [server.process, *server.process.children(recursive=True)]
    return {
        "sent_per_s": rate,
        "status_200": statuses[200],
        "status_503": statuses[503],
        "other": len(responses) - statuses[200] - statuses[503],
        **compute_latency_percentiles(responses),
        "refusal_p99_ms": compute_latency_percentiles(responses, 503)["p99_ms"],
        "replica_MB": round(
            sum(process.memory_info().rss for process in server.list_replicas()) / 1e6
        ),
        "all_MB": round(sum(process.memory_info().rss for process in processes) / 1e6),
    }


def time_replica_recovery(server: ServerProcess, images: list[bytes]) -> float | None:
    for replica in server.list_replicas():
        replica.kill()
    kill_time = time.perf_counter()
    while time.perf_counter() < kill_time + TIMEOUT_SECONDS:
        time.sleep(0.2)
        if asyncio.run(run_open_loop_load(server.url, images, 1, 1))[0].status == 200:
            return time.perf_counter() - kill_time
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--seconds", type=float, default=600)
    arguments = parser.parse_args()
    images, interval = read_images(arguments.images), arguments.seconds / INTERVAL_COUNT
    with start_server(build_serve_arguments(arguments.run)) as server:
        _, capacity = asyncio.run(
            run_closed_loop_load(server.url, images, CLIENT_COUNT, interval / 2)
        )
        rows = [
            {"until_s": round(number * interval)}
            | measure_overload(server, images, 2 * capacity, interval)
            for number in range(1, INTERVAL_COUNT + 1)
        ]
        rows.append({"killed_replica_back_s": time_replica_recovery(server, images)})
    write_results("overload", rows)


if __name__ == "__main__":
    main()
