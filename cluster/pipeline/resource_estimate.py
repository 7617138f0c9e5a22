"""Estimate a fit's time, memory and disk usage, and check that memory is sufficient."""

from collections.abc import Sequence
from dataclasses import dataclass

from catalog.runtime.errors import UserError
from catalog.runtime.resources import get_memory_limit, get_thread_count
from cluster.pipeline.stage import Stage, TrainingStage, Workload
from trainers.costs import get_gpu_memory_bytes, measure_peak_flops
from trainers.worker import Worker, set_torch_threads

GB = 1e9
# Approximate values, measured in fits on two cores.
DRIVER_MEMORY_BYTES, WORKER_MEMORY_BYTES, STARTUP_SECONDS = 1.8 * GB, 0.7 * GB, 25
TRAINING_UTILISATION, INFERENCE_UTILISATION = 0.25, 0.7
"""Fractions of the peak matrix-multiplication throughput."""


@dataclass(frozen=True)
class ResourceEstimate:
    seconds_by_stage: dict[str, float]
    memory_bytes: float
    disk_bytes: float

    def __str__(self) -> str:
        duration = _format_duration(STARTUP_SECONDS + sum(self.seconds_by_stage.values()))
        memory_gb, disk_gb = self.memory_bytes / GB, self.disk_bytes / GB
        return f"{duration}, {memory_gb:.1f} GB of memory and {disk_gb:.1f} GB of disk"

    @property
    def stage_summary(self) -> str:
        return ", ".join(
            f"{name} ({_format_duration(seconds)})"
            for name, seconds in self.seconds_by_stage.items()
        )


def _format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, seconds):.0f} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:,.0f} hours"


def check_memory(stages: Sequence[Stage], workload: Workload, is_remote: bool = False) -> None:
    """Raise UserError if a stage needs more memory than is available.

    With `is_remote`, only the stages that run on the driver are checked.
    """
    for stage in stages:
        free_bytes: float = get_memory_limit()
        if is_remote and (stage.runs_as_task or isinstance(stage, TrainingStage)):
            continue
        if isinstance(stage, TrainingStage):
            workers = stage.config.workers
            gpu_bytes = get_gpu_memory_bytes(stage.config.loop.inference_device)
            host_bytes = free_bytes - DRIVER_MEMORY_BYTES - workers * WORKER_MEMORY_BYTES
            free_bytes = gpu_bytes * workers if gpu_bytes else host_bytes
        if (required_bytes := stage.estimate_cost(workload).memory_bytes) > max(free_bytes, 0):
            raise UserError(
                f"The {stage.name} stage needs about {required_bytes / GB:,.1f} GB of memory; "
                f"{max(free_bytes, 0) / GB:.1f} GB is available. "
                f"{stage.suggest_memory_fix(free_bytes)}"
            )


def estimate_resources(stages: Sequence[Stage], workload: Workload) -> ResourceEstimate:
    """Return the estimate for this machine, omitting stages with no expected work."""
    set_torch_threads(get_thread_count())
    config = stages[0].config
    peak_flops = measure_peak_flops(
        Worker.for_current_process(config.loop.precision, config.loop.inference_device)
    )
    costs = {stage.name: stage.estimate_cost(workload) for stage in stages}
    seconds = {}
    for name, cost in costs.items():
        flops = cost.training_flops / TRAINING_UTILISATION
        flops += cost.inference_flops / INFERENCE_UTILISATION
        seconds[name] = cost.seconds + flops / peak_flops
    return ResourceEstimate(
        {name: duration for name, duration in seconds.items() if duration},
        DRIVER_MEMORY_BYTES
        + config.workers * WORKER_MEMORY_BYTES
        + max(cost.memory_bytes for cost in costs.values()),
        sum(cost.disk_bytes for cost in costs.values()),
    )
