"""Run training jobs on Ray Train, monitor them from the driver, and restart after failures."""

import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import ray
from filelock import FileLock
from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError
from ray.train.torch import TorchTrainer

from catalog.runtime.errors import UserError, get_first_line, is_disk_full
from catalog.runtime.fingerprints import get_file_signature
from catalog.runtime.progress import Progress
from cluster.ray.capacity import WorkerGroup
from cluster.ray.health import check_local_ray
from cluster.ray.private_api import create_file_store_config
from trainers.jobs import TrainingJob

MAX_CONSECUTIVE_RESTARTS = 3
"""Restarts are consecutive if no checkpoint was written between them."""
EXIT_TIMEOUT_SECONDS = 3
"""The delay before a worker without a lease exits by itself, in case Ray is no longer running."""
SCRATCH_DIRECTORY, LOCK_FILE = ".training", ".training.lock"
LEASE_FILE, NODE_FILE_SUFFIX = "lease", ".node"


def stop_workers(run_directory: Path) -> None:
    """Revoke the workers' lease and block until none can write to `run_directory`.

    The workers of a killed driver outlive it briefly.
    """
    shutil.rmtree(run_directory / SCRATCH_DIRECTORY, ignore_errors=True)
    with FileLock(run_directory / LOCK_FILE):
        pass


def _run_worker(
    jobs: Sequence[TrainingJob], thread_count: int, temp_dir: Path, run_directory: Path
) -> None:
    """Run `jobs` on one worker, writing a marker file after each. Exit if the lease is deleted."""

    def exit_on_lease_loss() -> None:
        while (temp_dir / LEASE_FILE).exists():
            time.sleep(1)
        threading.Timer(EXIT_TIMEOUT_SECONDS, os._exit, [1]).start()
        # Ray treats any other exit as a crash, and logs a misleading out-of-memory hint.
        ray.kill(ray.get_runtime_context().current_actor)

    threading.Thread(target=exit_on_lease_loss, daemon=True).start()
    # Only rank 0 writes files, so only it takes the lock.
    rank = ray.train.get_context().get_world_rank()
    with nullcontext() if rank else FileLock(run_directory / LOCK_FILE):
        (temp_dir / LEASE_FILE).stat()
        (temp_dir / f"{ray.get_runtime_context().get_node_id()}{NODE_FILE_SUFFIX}").touch()
        for job in jobs:
            job.run_job(thread_count)
            _get_marker_path(temp_dir, job).touch()


def _get_marker_path(temp_dir: Path, job: TrainingJob) -> Path:
    return temp_dir / f"{job.log.directory.name}.done"


@dataclass(frozen=True)
class TrainingHandle:
    """The driver's view of running training jobs."""

    _future: Future
    _temp_dir: Path

    def wait_for_job(self, job: TrainingJob, on_poll: Callable[[], None]) -> None:
        """Block until `job` finishes, calling `on_poll` every 0.5 s. Re-raise a training error."""
        marker_path = _get_marker_path(self._temp_dir, job)
        while not marker_path.exists() and not wait([self._future], timeout=0.5).done:
            check_local_ray()
            on_poll()
        if not marker_path.exists():
            check_local_ray()
            self._future.result()
        on_poll()

    @property
    def node_ids(self) -> list[str]:
        """The ids of the nodes that have hosted a worker."""
        return sorted(path.stem for path in self._temp_dir.glob(f"*{NODE_FILE_SUFFIX}"))


@contextmanager
def start_ray_training(
    jobs: Sequence[TrainingJob],
    get_worker_group: Callable[[bool], WorkerGroup],
    run_directory: Path,
    progress: Progress,
) -> Iterator[TrainingHandle]:
    """Run `jobs` in order in the background, on one worker group because starting one is slow.

    `get_worker_group` receives True after a failure, when fewer workers are acceptable.
    """
    (run_directory / SCRATCH_DIRECTORY).mkdir(exist_ok=True)
    temp_dir = Path(tempfile.mkdtemp(dir=run_directory / SCRATCH_DIRECTORY))
    (temp_dir / LEASE_FILE).touch()
    future: Future = Future()

    def supervise_jobs() -> None:
        try:
            _run_with_restarts(jobs, get_worker_group, temp_dir, run_directory, progress)
            future.set_result(None)
        except BaseException as error:
            future.set_exception(error)

    try:
        # Outside the main thread, Ray Train does not install its own SIGINT handler.
        threading.Thread(target=supervise_jobs, daemon=True).start()
        yield TrainingHandle(future, temp_dir)
        while not wait([future], timeout=0.5).done:
            check_local_ray()
        future.result()
    finally:
        stop_workers(run_directory)


def _run_with_restarts(
    jobs: Sequence[TrainingJob],
    get_worker_group: Callable[[bool], WorkerGroup],
    temp_dir: Path,
    run_directory: Path,
    progress: Progress,
) -> None:
    """Run the unfinished jobs, restarting up to MAX_CONSECUTIVE_RESTARTS times.

    Ray Train's own restarts would wait indefinitely for the workers of a lost node.
    """
    failure_count, signatures = 0, None
    while (temp_dir / LEASE_FILE).exists() and (
        jobs := [job for job in jobs if not _get_marker_path(temp_dir, job).exists()]
    ):
        group = get_worker_group(failure_count > 0)
        progress.log_message(f"Starting {group}.")
        try:
            _create_trainer(jobs, group, temp_dir, run_directory).fit()
            return
        except TrainingFailedError as error:
            causes = [*getattr(error, "worker_failures", {}).values(), error]
            for cause in causes:
                if isinstance(cause, UserError) or is_disk_full(cause):
                    raise cause from None
            previous = signatures
            signatures = [get_file_signature(job.log.checkpoint_path) for job in jobs]
            failure_count = failure_count + 1 if signatures == previous else 1
            if failure_count > MAX_CONSECUTIVE_RESTARTS or not (temp_dir / LEASE_FILE).exists():
                raise
            progress.log_message(
                f"Restarting from the last checkpoint after an error: {get_first_line(causes[0])}"
            )


def _create_trainer(
    jobs: Sequence[TrainingJob], group: WorkerGroup, temp_dir: Path, run_directory: Path
) -> TorchTrainer:
    return TorchTrainer(
        lambda: _run_worker(jobs, group.thread_count, temp_dir, run_directory),
        torch_config=create_file_store_config("nccl" if group.uses_gpus else "gloo", temp_dir),
        scaling_config=ScalingConfig(
            num_workers=group.worker_count,
            use_gpu=group.uses_gpus,
            resources_per_worker=group.resources_per_worker,
        ),
        # The loop resumes from its own checkpoint, so Ray's storage is temporary.
        run_config=RunConfig(
            name=f"attempt-{time.time_ns()}",
            storage_path=str(temp_dir),
            failure_config=FailureConfig(controller_failure_limit=0, max_preemption_failures=0),
        ),
    )
