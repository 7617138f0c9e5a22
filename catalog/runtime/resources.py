"""The CPU and memory limits of this process, and a thread pool map within them."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

FILESYSTEM_ROOT = Path("/")


@cache
def get_cpu_count() -> int:
    """Return the usable CPU count, given the affinity mask and any container or Slurm quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [*_read_limits("cpu.max"), *_read_limits("cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([count or 1, *(math.ceil(quota / period) for quota, period in quotas)])


def get_memory_limit() -> int:
    """Return the usable memory in bytes, given any container or Slurm limit."""
    limits = [*_read_limits("memory.max"), *_read_limits("memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(limit for [limit] in limits)])


def _read_limits(*file_names: str) -> Iterator[list[int]]:
    """Yield the integers in `file_names` for each cgroup of this process and each ancestor."""
    cgroup_path = FILESYSTEM_ROOT / "proc/self/cgroup"
    for line in cgroup_path.read_text().splitlines() if cgroup_path.exists() else ():
        _, controllers, group = line.split(":", 2)
        for ancestor in (Path(group), *Path(group).parents):
            directory = FILESYSTEM_ROOT / "sys/fs/cgroup" / controllers / ancestor.relative_to("/")
            with suppress(OSError):
                tokens = " ".join((directory / name).read_text() for name in file_names).split()
                if all(map(str.isdigit, tokens)):
                    yield [*map(int, tokens)]


def get_thread_count() -> int:
    """Return the CPU count, capped by OMP_NUM_THREADS, which Ray or the user may set."""
    setting = os.environ.get("OMP_NUM_THREADS", "")
    return min(max(1, int(setting)), get_cpu_count()) if setting.isdigit() else get_cpu_count()


def map_threaded[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int = 0
) -> Iterator[Result]:
    """Yield `function(item)` for each of `items` in order, buffering two results per thread.

    A `thread_count` of 0 selects `get_thread_count()`.
    """
    thread_count = thread_count or get_thread_count()
    with ThreadPoolExecutor(thread_count) as pool:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
