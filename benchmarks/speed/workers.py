"""Time a ladder step in a direct loop and under Ray Train, with one worker and with two.

    python -m benchmarks.speed.workers [--rounds 2]

The ladder uses the `standard` preset on procedural moths at the butterfly dataset's image sizes.
Every process has one thread. The contenders alternate, and each row has their medians. Two
independent direct loops give the upper bound on the speed-up from a second core.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.harness import procedural
from benchmarks.harness.results import write_results
from catalog.runtime.progress import NullProgress
from cluster.ray.capacity import WorkerGroup
from cluster.ray.local import MALLOC_VARIABLES, ensure_local_ray
from cluster.ray.training import start_ray_training
from trainers.images import Canvas
from trainers.jobs import ImageFileRows
from trainers.ladder.job import LadderJob
from trainers.ladder.settings import LadderSettings
from trainers.log import TrainingLog
from trainers.settings import LoopSettings

STEP_COUNT = 100
CASES = {
    "on an atlas": (Canvas(64, 112, is_opaque=False), procedural.ATLAS_LADDER_SETTINGS),
    "with no atlas": (Canvas(32, 64, is_opaque=True), procedural.STANDARD_PRESET["ladder"]),
}


class TimestampedLog(TrainingLog):
    def append_entry(self, step: int, metrics: dict[str, float]) -> None:
        super().append_entry(step, metrics | {"clock": time.monotonic()})


def compute_step_ms(job: LadderJob) -> float:
    """Return the milliseconds per step, excluding warm-up and the last entry, which validates."""
    first, *_, last, _ = job.log.read_entries()
    return 1000 * (last["clock"] - first["clock"]) / (last["step"] - first["step"])


def replace_log(job: LadderJob, temp_directory: Path) -> LadderJob:
    return replace(job, log=TimestampedLog(Path(tempfile.mkdtemp(dir=temp_directory))))


def time_direct_loops(job: LadderJob, temp_directory: Path, process_count: int) -> float:
    jobs = [replace_log(job, temp_directory) for _ in range(process_count)]
    with ProcessPoolExecutor(process_count, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(LadderJob.run_job, jobs, [1] * process_count))
    return np.mean([compute_step_ms(finished_job) for finished_job in jobs]) / process_count


def time_ray_workers(job: LadderJob, temp_directory: Path, worker_count: int) -> float:
    job, group = replace_log(job, temp_directory), WorkerGroup(worker_count, 1, False)
    with start_ray_training([job], lambda _: group, temp_directory, NullProgress()) as training:
        training.wait_for_job(job, job.log.read_entries)
    return compute_step_ms(job)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    arguments, rows = parser.parse_args(), []
    # Give the direct loop the same environment variables as Ray's workers.
    os.environ.update(MALLOC_VARIABLES, OMP_NUM_THREADS="1")
    with tempfile.TemporaryDirectory() as directory:
        temp_directory = Path(directory)
        features = np.random.default_rng(0).random((procedural.MOTH_COUNT, 448), np.float32)
        np.save(guide_features := temp_directory / "guide_features.npy", features)
        for name, (canvas, settings) in CASES.items():
            moths = procedural.generate_moth_images(canvas)
            moths.pixels.tofile(
                (image_rows := ImageFileRows(temp_directory / name, moths.rows)).path
            )
            job = LadderJob(
                log=TimestampedLog(temp_directory),
                steps=STEP_COUNT,
                seed=0,
                loop=LoopSettings(device="cpu"),
                canvas=canvas,
                settings=LadderSettings(**settings),
                training=image_rows,
                validation=image_rows,
                guide_features_path=guide_features,
            )
            rounds = []
            for _ in range(arguments.rounds):
                direct_ms = [
                    time_direct_loops(job, temp_directory, process_count)
                    for process_count in (1, 2)
                ]
                with ensure_local_ray():
                    rounds.append(
                        [
                            *direct_ms,
                            *(time_ray_workers(job, temp_directory, count) for count in (1, 2)),
                        ]
                    )
                print(name, np.round(rounds[-1], 1), flush=True)
            one_loop_ms, two_loops_ms, one_worker_ms, two_workers_ms = np.median(rounds, 0)
            rows.append(
                {
                    "step": name,
                    "bare_ms": one_loop_ms,
                    "one_worker_ms": one_worker_ms,
                    "two_workers_ms": two_workers_ms,
                }
                | {
                    "ray_over_bare": one_worker_ms / one_loop_ms,
                    "speed_up": one_worker_ms / two_workers_ms,
                }
                | {"two_bare_loops_speed_up": one_loop_ms / two_loops_ms}
            )
    write_results("workers", rows)


if __name__ == "__main__":
    main()
