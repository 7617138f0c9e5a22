"""Measure how the time and driver memory of a two-node fit scale with the image count.

    python -m benchmarks.speed.sharded_fit [--counts 20000 200000] [--release CHECKOUT]

The images are 16 × 16 discs of four colours, in WebDataset tars with one .cls file each. Training
has few steps, since its time is independent of the count. CPU time covers the driver and both
nodes, so other load has little effect. Memory is the peak resident size excluding mapped files.
Per-image costs are the slope between the two counts.

With --release, a checkout of an earlier Eyespot also fits the same images as individual files.
"""

import argparse
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import imagecodecs
import numpy as np
import psutil
from mlflow import MlflowClient

import eyespot
from benchmarks.harness.loopback import LoopbackCluster, list_process_tree, start_cluster
from benchmarks.harness.results import write_results

IMAGE_SIZE, IMAGES_PER_TAR = 16, 2000
COLOURS = {"red": (200, 40, 40), "green": (40, 160, 60), "blue": (40, 70, 200), "grey": (90,) * 3}
SETTINGS = ["atlas.enabled=false", "gan.enabled=false", "backbone.name=ladder", "ladder.steps=10"]
SETTINGS += [f"ladder.size={IMAGE_SIZE}", "ladder.widths=8,8,8,8", "ladder.batch=16"]


class UsageSample(NamedTuple):
    timestamp: float
    cpu_seconds: float
    driver_bytes: int
    max_worker_bytes: int


def generate_discs(count: int) -> Iterator[tuple[str, str, bytes]]:
    rng, (y, x) = np.random.default_rng(0), np.mgrid[:IMAGE_SIZE, :IMAGE_SIZE].astype(np.float32)
    for start in range(0, count, IMAGES_PER_TAR):
        top, left, radius = rng.uniform((5, 5, 3), (11, 11, 6), (IMAGES_PER_TAR, 1, 1, 3)).T[
            :, 0, 0
        ]
        distance = np.hypot(y - top[:, None, None], x - left[:, None, None])
        coverage = np.clip(radius[:, None, None] - distance, 0, 1)[..., None]
        foreground = np.resize([*COLOURS.values()], (IMAGES_PER_TAR, 1, 1, 3))
        foreground, background = (
            foreground + rng.uniform(-35, 35, foreground.shape),
            rng.uniform(200, 255, foreground.shape),
        )
        for index, pixels in enumerate(
            (background + coverage * (foreground - background)).astype(np.uint8), start
        ):
            png = imagecodecs.png_encode(pixels, level=1, filter=imagecodecs.PNG.FILTER.NONE)
            yield f"{index:09}", [*COLOURS][index % len(COLOURS)], png


def write_tars(directory: Path, count: int) -> None:
    images = generate_discs(count)
    directory.mkdir(exist_ok=True)
    for shard in range(count // IMAGES_PER_TAR):
        with (directory / f"{shard:05}.tar").open("wb") as file:
            for key, colour, png in islice(images, IMAGES_PER_TAR):
                for name, data in ((f"{key}.png", png), (f"{key}.cls", colour.encode())):
                    (member := tarfile.TarInfo(name)).size = len(data)
                    file.write(member.tobuf(tarfile.USTAR_FORMAT) + data + bytes(-len(data) % 512))
            file.write(bytes(1024))


def write_files(directory: Path, count: int) -> None:
    for key, colour, png in generate_discs(count):
        (directory / colour).mkdir(exist_ok=True)
        (directory / colour / f"{key}.png").write_bytes(png)


def sample_usage(driver: psutil.Popen, cluster: LoopbackCluster) -> list[UsageSample]:
    """Sample the driver's memory every 50 ms and the nodes' processes every 2 s until it exits."""
    samples: list[UsageSample] = []
    cpu_seconds: dict[psutil.Process, float] = {}
    last_scan, max_worker_bytes = 0.0, 0
    while driver.poll() is None:
        if time.time() > last_scan + 2:
            last_scan, max_worker_bytes = time.time(), 0
            for process in (
                driver,
                *(child for node in cluster.processes for child in list_process_tree(node)),
            ):
                with suppress(psutil.Error):
                    cpu_seconds[process] = sum(process.cpu_times()[:2])
                    max_worker_bytes = (
                        max_worker_bytes
                        if process is driver
                        else max(max_worker_bytes, get_private_bytes(process))
                    )
        with suppress(psutil.Error):
            samples.append(
                UsageSample(
                    time.time(),
                    sum(cpu_seconds.values()),
                    get_private_bytes(driver),
                    max_worker_bytes,
                )
            )
        time.sleep(0.05)
    return samples


def get_private_bytes(process: psutil.Process) -> int:
    memory = process.memory_info()
    return memory.rss - memory.shared


def measure_fit(
    count: int, directory: Path, tar_directory: Path, release: Path | None
) -> dict[str, np.ndarray]:
    """Return seconds, CPU seconds, and peak driver and worker bytes, per stage and in total."""
    images = tar_directory / f"{{00000..{count // IMAGES_PER_TAR - 1:05}}}.tar"
    if release:
        (images := directory / "images").mkdir()
        write_files(images, count)
    with start_cluster() as cluster:
        command = [sys.executable, "-m", "eyespot", "fit", images, "--out", directory / "run"]
        command += [
            "--workers=2",
            f"--address={cluster.address}",
            *(f"--set={s}" for s in SETTINGS),
        ]
        environment = cluster.environment | {"OMP_NUM_THREADS": "1"}
        environment |= {"PYTHONPATH": str(release or Path(eyespot.__file__).parents[1])}
        with psutil.Popen(
            command, env=environment, cwd=directory, stdout=subprocess.DEVNULL
        ) as driver:
            samples = np.array(sample_usage(driver, cluster))
    assert driver.returncode == 0
    assert len(eyespot.load(directory / "run").collection) == count
    client = MlflowClient(f"sqlite:///{directory}/mlflow.db")
    experiment = client.get_experiment_by_name("eyespot").experiment_id
    _, *stages = (run.info for run in client.search_runs([experiment], order_by=["start_time"]))
    starts = {"reading": samples[0, 0]} | {run.run_name: run.start_time / 1000 for run in stages}
    spans = dict(
        zip(starts, zip(starts.values(), [*starts.values(), np.inf][1:], strict=True), strict=True)
    )
    costs = {}
    for name, (start, end) in (spans | {"whole fit": (0, np.inf)}).items():
        first, last = samples[:, 0].searchsorted([start, end])
        stage_samples = samples[min(first, len(samples) - 1) : last + 1]
        costs[name] = np.array(
            [*(stage_samples[-1, :2] - stage_samples[0, :2]), *stage_samples[:, 2:].max(0)]
        )
    return costs


def compare_counts(counts: list[int], tar_directory: Path, release: Path | None) -> Iterator[dict]:
    costs = []
    for count in counts:
        with tempfile.TemporaryDirectory() as directory:
            costs.append(measure_fit(count, Path(directory), tar_directory, release))
        print(count, {name: cost.round().tolist() for name, cost in costs[-1].items()}, flush=True)
    for stage, small in costs[0].items():
        large = costs[1][stage]
        per_image = (large - small) / (counts[1] - counts[0])
        yield {
            "code": "the last release, loose files" if release else "shards",
            "stage": stage,
            "few": counts[0],
            "many": counts[1],
            "seconds_few": small[0],
            "seconds_many": large[0],
            "cpu_seconds_few": small[1],
            "cpu_seconds_many": large[1],
            "cpu_ms_an_image": 1000 * per_image[1],
            "driver_MB_few": small[2] / 1e6,
            "driver_MB_many": large[2] / 1e6,
            "driver_bytes_an_image": round(per_image[2]),
            "largest_worker_bytes_an_image": round(per_image[3]),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs=2, default=[20_000, 200_000])
    parser.add_argument("--release", type=Path, metavar="CHECKOUT")
    parser.add_argument("--release-counts", type=int, nargs=2, default=[10_000, 30_000])
    parser.add_argument("--tars", type=Path, metavar="DIR", help="directory to cache the tars in")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_directory:
        tar_directory = (arguments.tars or Path(temp_directory)).absolute()
        if len([*tar_directory.glob("*.tar")]) * IMAGES_PER_TAR < arguments.counts[1]:
            write_tars(tar_directory, arguments.counts[1])
        rows = [*compare_counts(arguments.counts, tar_directory, None)]
        if arguments.release:
            rows += compare_counts(
                arguments.release_counts, tar_directory, arguments.release.absolute()
            )
    write_results("sharded-fit", rows)


if __name__ == "__main__":
    main()
