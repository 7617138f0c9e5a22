"""Map a function over jobs on a cluster with Ray Data, streaming the results in order."""

import logging
import threading
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from itertools import batched
from typing import Any

import ray
import ray.data
from ray import cloudpickle

from catalog.runtime.errors import UserError
from catalog.runtime.progress import Progress

MAX_PENDING_JOBS = 2**16
"""The maximum number of jobs held in memory at once."""
MAX_TASK_RETRIES = 5
"""Retries of a task whose process dies. Ray Data's default is unlimited."""
STALL_WARNING_SECONDS = 120
WORKER_CRASH_MESSAGE = (
    f"A task's process died {MAX_TASK_RETRIES + 1} times, most likely from running out of memory. "
    "Give the nodes more memory per core, and repeat the command."
)
_STALL_MESSAGE = (
    f"No task has finished in {STALL_WARNING_SECONDS} s. Run `ray status` to see whether tasks "
    "are running or waiting for resources."
)


def map_on_ray_data[Job, Result](
    function: Callable[[Job], Result],
    jobs: Iterable[Job],
    uses_gpu: bool,
    max_batch_size: int,
    progress: Progress,
) -> Iterator[Result]:
    """Yield `function(job)` for each of `jobs` in order, at most `max_batch_size` per task.

    It uses tasks rather than actors, so the work of a lost node is rescheduled on the others.
    """
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars, context.execution_options.preserve_order = False, True
    task = partial(_run_batch, cloudpickle.dumps(function), uuid.uuid4().hex)
    # Without max_calls=0, Ray starts a new process for each task that reserves a GPU.
    options = {"num_cpus": 1, "max_retries": MAX_TASK_RETRIES} | (
        {"num_gpus": 1, "max_calls": 0} if uses_gpu else {}
    )
    for window in batched(jobs, MAX_PENDING_JOBS, strict=False):
        slot_count = max(1, int(ray.cluster_resources().get("GPU" if uses_gpu else "CPU", 1)))
        size = min(-(-len(window) // (4 * slot_count)), max_batch_size)
        rows = [{"jobs": cloudpickle.dumps(batch)} for batch in batched(window, size, strict=False)]
        # Ray 2.64 will remove `max_retries` here, and the pinned version has no replacement.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            dataset = ray.data.from_items(rows, override_num_blocks=len(rows)).map(task, **options)
        for row in _monitor_rows(dataset.iter_rows(), progress):
            results = cloudpickle.loads(row["results"])
            if isinstance(results, Exception):
                raise results
            yield from results


def _monitor_rows(rows: Iterable[dict], progress: Progress) -> Iterator[dict]:
    """Yield `rows`, logging a warning if they stall. Raise UserError if a worker keeps crashing."""
    iterator = iter(rows)
    while True:
        timer = threading.Timer(STALL_WARNING_SECONDS, progress.log_message, [_STALL_MESSAGE])
        timer.start()
        try:
            row = next(iterator, None)
        except ray.exceptions.WorkerCrashedError:
            raise UserError(WORKER_CRASH_MESSAGE) from None
        finally:
            timer.cancel()
        if row is None:
            return
        yield row


def _run_batch(payload: bytes, call_id: str, row: dict[str, bytes]) -> dict[str, bytes]:
    """Apply the pickled function to one row's jobs. Return the pickled results or error."""
    try:
        results: object = [*map(_load_function(payload, call_id), cloudpickle.loads(row["jobs"]))]
    except (UserError, OSError) as error:
        results = error  # Returned, because Ray would wrap a raised error in a traceback.
    return {"results": cloudpickle.dumps(results)}


@lru_cache(maxsize=1)
def _load_function(payload: bytes, call_id: str) -> Callable[[Any], Any]:
    """Unpickle the function once per `call_id`, so that tasks reuse what it has loaded."""
    return cloudpickle.loads(payload)
