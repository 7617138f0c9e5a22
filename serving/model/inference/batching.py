"""Share a server's CPU cores among requests, and batch the jobs that call the same function."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import islice
from threading import Lock, local
from typing import Any, NamedTuple

import numpy as np

Network = Callable[..., list[np.ndarray]]
"""Maps input arrays to output arrays, each with one row per image. Rows are independent."""
MAX_BATCH_SIZE = 16


class _Task(NamedTuple):
    job: Any
    future: Future


class InferencePool:
    """A FIFO thread pool, with one thread per core, that runs all image decoding and inference.

    `map` and wrapped networks run inline when they are called from one of the pool's threads.
    """

    def __init__(self, thread_count: int) -> None:
        self.thread_count, self._lock, self._thread_local = thread_count, Lock(), local()
        initialise_thread = partial(setattr, self._thread_local, "is_worker", True)
        self._executor = ThreadPoolExecutor(thread_count, "inference", initialise_thread)
        self._queues: dict[Callable, dict[Future, _Task]] = {}
        self._awaiting_preprocessing: set[Future] = set()
        self.on_batch: Callable[[int], None] = lambda batch_size: None

    def map[Job, Result](
        self, function: Callable[[Job], Result], jobs: Iterable[Job]
    ) -> Iterator[Result]:
        """Apply `function` to each of `jobs` in the pool, and yield the results in order."""
        return map(function, jobs) if self._is_worker else self._executor.map(function, jobs)

    def submit_batched[Result, Job](
        self,
        batch_function: Callable[[list[Any]], Iterable[Result]],
        jobs: Sequence[Job],
        preprocess: Callable[[Job], Any] | None = None,
    ) -> list[Future[Result]]:
        """Queue `jobs` and return a future for each.

        Jobs queued with an equal `batch_function` are passed to it as one list, and it returns one
        result per job. `preprocess`, if given, is first applied to each job separately. No job is
        delayed to fill a batch, so batches grow only while every thread is busy.
        """
        tasks = [_Task(job, Future()) for job in jobs]
        if preprocess:
            self._awaiting_preprocessing.update([task.future for task in tasks])
            for task in tasks:
                self._executor.submit(self._preprocess_task, preprocess, batch_function, task)
        elif tasks:
            self._enqueue_tasks(batch_function, tasks)
        return [task.future for task in tasks]

    def wrap_network(self, network: Network) -> Network:
        """Return a version of `network` that batches the rows of concurrent callers."""

        def run_rows(rows: list[tuple[np.ndarray, ...]]) -> Iterator[tuple[np.ndarray, ...]]:
            return zip(*network(*map(np.stack, zip(*rows, strict=True))), strict=True)

        def run_in_pool(*arrays: np.ndarray) -> list[np.ndarray]:
            if self._is_worker:
                return network(*arrays)
            rows = map(Future.result, self.submit_batched(run_rows, [*zip(*arrays, strict=True)]))
            return [*map(np.stack, zip(*rows, strict=True))]

        return run_in_pool

    @property
    def _is_worker(self) -> bool:
        return hasattr(self._thread_local, "is_worker")

    def _preprocess_task(self, preprocess: Callable, batch_function: Callable, task: _Task) -> None:
        self._awaiting_preprocessing.remove(task.future)
        try:
            if not task.future.cancelled():
                self._enqueue_tasks(batch_function, [task._replace(job=preprocess(task.job))])
        except Exception as error:
            if task.future.set_running_or_notify_cancel():
                task.future.set_exception(error)

    def _enqueue_tasks(self, batch_function: Callable, tasks: list[_Task]) -> None:
        with self._lock:
            self._queues.setdefault(batch_function, {}).update({t.future: t for t in tasks})
        for task in tasks:
            self._executor.submit(self._dispatch_batch, batch_function, task.future)

    def _dispatch_batch(self, batch_function: Callable, future: Future) -> None:
        """Run the task of `future` in a batch with other queued tasks.

        Do nothing if an earlier batch included it: otherwise new tasks would run one at a time.
        """
        with self._lock:
            if future not in (queue := self._queues.get(batch_function, {})):
                return
            # Tasks are left for other threads only if those have no preprocessing to do.
            free_thread_count = max(1, self.thread_count - len(self._awaiting_preprocessing))
            batch_size = min(MAX_BATCH_SIZE, -(-len(queue) // free_thread_count))
            batch = [queue.pop(future), *map(queue.pop, [*islice(queue, batch_size - 1)])]
            if not queue:
                del self._queues[batch_function]
        if tasks := [task for task in batch if task.future.set_running_or_notify_cancel()]:
            self.on_batch(len(tasks))
            _run_batch(batch_function, tasks)


def _run_batch(batch_function: Callable, tasks: list[_Task]) -> None:
    """Resolve the futures of `tasks`. A failed batch is retried per task to isolate the error."""
    try:
        results = [*zip(tasks, batch_function([task.job for task in tasks]), strict=True)]
    except Exception as error:
        if len(tasks) == 1:
            tasks[0].future.set_exception(error)
        else:
            for task in tasks:
                _run_batch(batch_function, [task])
    else:
        for task, result in results:
            task.future.set_result(result)
