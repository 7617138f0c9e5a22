"""Run one long function as a Ray task, so that it uses a node's memory and CPUs."""

from collections.abc import Callable

import ray
from threadpoolctl import threadpool_limits

from catalog.runtime.errors import UserError
from cluster.ray.data import MAX_TASK_RETRIES, WORKER_CRASH_MESSAGE
from trainers.worker import set_torch_threads


def run_in_task[Result](function: Callable[[], Result], thread_count: int) -> Result:
    """Return `function()`, run in a task with `thread_count` CPUs. Raise UserError if it crashes.

    Arrays that `function` references are passed through Ray's object store without copying.
    """
    task = ray.remote(num_cpus=thread_count, max_retries=MAX_TASK_RETRIES)(_run_task)
    result_ref = task.remote(ray.put(function), thread_count)
    try:
        result = ray.get(result_ref)
    except ray.exceptions.WorkerCrashedError, ray.exceptions.OutOfMemoryError:
        raise UserError(WORKER_CRASH_MESSAGE) from None
    except KeyboardInterrupt:
        ray.cancel(result_ref, force=True)
        raise
    if isinstance(result, Exception):
        raise result
    return result


def _run_task[Result](func: Callable[[], Result], thread_count: int) -> Result | Exception:
    """Call `func`. Return an expected error, since Ray would wrap it in a traceback."""
    # Ray reuses worker processes, so set the thread count here and reset it afterwards.
    set_torch_threads(thread_count)
    try:
        with threadpool_limits(thread_count):
            return func()
    except (UserError, OSError) as error:
        return error
    finally:
        set_torch_threads(1)
