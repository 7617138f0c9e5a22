"""Find resources for training workers on a Ray cluster, or report why there are none."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import ray
from ray.util import placement_group, remove_placement_group

from catalog.runtime.errors import UserError
from catalog.runtime.progress import Progress
from cluster.ray.health import check_local_ray
from cluster.ray.private_api import get_autoscaler_limits

RESERVATION_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class WorkerGroup:
    """A number of identical workers, each with `thread_count` CPUs and optionally one GPU."""

    worker_count: int
    thread_count: int
    uses_gpus: bool

    @property
    def resources_per_worker(self) -> dict[str, float]:
        """The Ray resources that one worker reserves."""
        return {"CPU": self.thread_count} | ({"GPU": 1} if self.uses_gpus else {})

    def fits_on_nodes(self, node_resources: Sequence[Mapping[str, float]]) -> bool:
        """Return whether nodes with `node_resources` can host all the workers."""
        capacities = (
            min(node.get(name, 0) // amount for name, amount in self.resources_per_worker.items())
            for node in node_resources
        )
        return sum(capacities) >= self.worker_count

    def __str__(self) -> str:
        resources = "1 core" if self.thread_count == 1 else f"{self.thread_count} cores"
        if self.uses_gpus:
            resources += " and a GPU"
        if self.worker_count == 1:
            return f"1 worker with {resources}"
        return f"{self.worker_count} workers with {resources} each"


def list_live_nodes() -> list[dict]:
    return [node for node in ray.nodes() if node["Alive"]]


def get_max_cluster_resources() -> dict[str, float]:
    """Return the cluster's CPU and GPU counts, including nodes that an autoscaler may add."""
    current, limits = ray.cluster_resources(), get_autoscaler_limits()
    return {name: max(current.get(name, 0), limits.get(name, 0)) for name in ("CPU", "GPU")}


def check_capacity(worker_count: int, uses_gpus: bool) -> None:
    """Raise UserError if the cluster can never provide `worker_count` workers."""
    group, totals = WorkerGroup(worker_count, 1, uses_gpus), get_max_cluster_resources()
    if not group.fits_on_nodes([totals]):
        cpu_hint = ", use --device cpu" if uses_gpus and totals["GPU"] < worker_count else ""
        raise UserError(
            f"{group} cannot run on this cluster, which has at most {totals['CPU']:g} cores and "
            f"{totals['GPU']:g} GPUs. Lower --workers{cpu_hint}, or add nodes."
        )


def wait_for_worker_group(
    worker_counts: Sequence[int],
    max_threads: int,
    uses_gpus: bool,
    timeout_seconds: float,
    progress: Progress,
) -> WorkerGroup:
    """Wait for resources and return a worker group with up to `max_threads` CPUs per worker.

    `worker_counts` lists the allowed group sizes in order of preference. A later size is used only
    if the cluster cannot host an earlier one, or has not within `timeout_seconds`. Raise UserError
    if no group can be reserved by then.
    """
    deadline, is_reported = time.monotonic() + timeout_seconds, False
    while True:
        check_local_ray()
        is_expired = time.monotonic() >= deadline
        nodes = _get_node_resources() if is_expired else [get_max_cluster_resources()]
        candidates = [WorkerGroup(count, 1, uses_gpus) for count in worker_counts]
        group = next((group for group in candidates if group.fits_on_nodes(nodes)), candidates[-1])
        if _can_reserve(group):
            return _maximise_threads(group, max_threads)
        if is_expired:
            raise UserError(
                f"Timed out after {timeout_seconds:g} s waiting for cluster resources for "
                f"{group}. Retry when the cluster is less busy, lower --workers or cluster.cores, "
                "or raise cluster.wait."
            )
        if not is_reported:
            progress.log_message(f"Waiting up to {timeout_seconds:g} s for resources for {group}.")
            is_reported = True


def _get_node_resources() -> list[dict[str, float]]:
    return [node["Resources"] for node in list_live_nodes()]


def _can_reserve(group: WorkerGroup) -> bool:
    """Try a placement group and release it. While pending, it makes an autoscaler add nodes."""
    reservation = placement_group([group.resources_per_worker] * group.worker_count)
    try:
        return reservation.wait(RESERVATION_TIMEOUT_SECONDS)
    finally:
        remove_placement_group(reservation)


def _maximise_threads(group: WorkerGroup, max_threads: int) -> WorkerGroup:
    """Give each worker up to `max_threads`, halving the count while those cores are occupied."""
    nodes, threads = _get_node_resources(), max_threads
    while threads > 1 and not replace(group, thread_count=threads).fits_on_nodes(nodes):
        threads -= 1
    while threads > 1 and not _can_reserve(replace(group, thread_count=threads)):
        threads //= 2
    return replace(group, thread_count=threads)
