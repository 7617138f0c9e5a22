"""Choose where a command's tasks run: on local threads or on a Ray cluster."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from catalog.runtime.devices import Device
from catalog.runtime.parallel import Mapper
from catalog.runtime.progress import Progress
from catalog.runtime.resources import map_threaded
from cluster.presets.config import RunConfig
from cluster.ray.connection import connect_to_ray, is_remote_cluster


@dataclass(frozen=True)
class TaskExecutor:
    """Creates mappers that run on local threads or, on a cluster, with Ray Data."""

    is_remote: bool = False
    uses_gpus: bool = False
    """Whether tasks use a cluster's GPUs."""
    ray_data_progress: Progress | None = None
    """Receives Ray Data's stall warnings. If None, Ray Data is not used."""

    def create_mapper(self, runs_networks: bool = False, max_batch_size: int = 64) -> Mapper:
        """Return an order-preserving parallel `map`.

        With `runs_networks`, each Ray task reserves a GPU if the executor uses GPUs. A task holds
        at most `max_batch_size` results in memory.
        """
        if not self.ray_data_progress:
            return map_threaded
        from cluster.ray.data import map_on_ray_data

        uses_gpu = runs_networks and self.uses_gpus
        return partial(
            map_on_ray_data,
            uses_gpu=uses_gpu,
            max_batch_size=max_batch_size,
            progress=self.ray_data_progress,
        )

    def disable_ray_data(self) -> TaskExecutor:
        """Return a copy that uses threads, for a task that could deadlock waiting for more CPUs."""
        return replace(self, ray_data_progress=None)

    def resolve_device(self, requested_device: Device) -> Device:
        """Return the tasks' device. Ray leaves GPUs visible to tasks that reserve none."""
        return "cpu" if self.is_remote and not self.uses_gpus else requested_device


@contextmanager
def open_executor(
    address: str | None,
    input_paths: Sequence[Path],
    output_directory: Path | None,
    progress: Progress,
    config: RunConfig,
) -> Iterator[TaskExecutor]:
    """Yield an executor for the cluster at `address` or of this Ray job, or else a local one.

    Raise UserError if the cluster lacks resources, or if its nodes do not share `input_paths` and
    `output_directory`.
    """
    if not is_remote_cluster(address):
        yield TaskExecutor()
        return
    from cluster.ray.capacity import (
        check_capacity,
        get_max_cluster_resources,
        wait_for_worker_group,
    )
    from cluster.ray.nodes import check_nodes

    with connect_to_ray(address):
        device = config.loop.device
        use_gpus = device == "cuda" or (device == "auto" and get_max_cluster_resources()["GPU"] > 0)
        check_capacity(config.workers, use_gpus)
        wait_for_worker_group([1], 1, use_gpus, config.cluster.wait, progress)
        check_nodes(
            [path.absolute() for path in input_paths],
            output_directory and output_directory.absolute(),
        )
        yield TaskExecutor(True, use_gpus, progress)


def create_inference_config(device: Device) -> RunConfig:
    """Return a default configuration on `device`, for a command that does no training."""
    return RunConfig.model_validate({"loop": {"device": device}})
