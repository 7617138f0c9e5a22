"""Run a sweep's trials on Ray Tune with ASHA early stopping, and track them from the driver."""

import errno
import logging
import os
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ray import tune
from ray.tune.schedulers import ASHAScheduler

from catalog.runtime.atomic import PARTIAL_PREFIX
from catalog.runtime.errors import UserError, get_first_line, is_disk_full
from catalog.runtime.progress import NullProgress, Progress
from cluster.ray.capacity import WorkerGroup
from cluster.ray.health import check_local_ray
from cluster.sweeps.search_space import SearchSpace
from cluster.sweeps.trial import TrialMetrics, TrialRunner
from cluster.tracking.events import RunTracker

FIRST_RUNG_PERCENT, MAX_TRIAL_RESTARTS = 25, 2
"""ASHA stops the worse half of the trials at 25% of their steps, and half the remainder at 50%."""
START_TIMEOUT_SECONDS = 300
_TUNE_VARIABLES = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "RAY_AIR_NEW_OUTPUT": "0",
}


@dataclass
class TrialResult:
    metrics_by_percent: dict[float, TrialMetrics] = field(default_factory=dict)
    """Keyed by the percentage of training steps completed."""
    stage_key: str = ""
    """The cache key of the stage that produced the final score, or "" if the trial ended early."""
    error_message: str = ""

    @property
    def final_metrics(self) -> TrialMetrics:
        return (
            self.metrics_by_percent[max(self.metrics_by_percent)] if self.metrics_by_percent else {}
        )

    @property
    def status(self) -> str:
        return "failed" if self.error_message else "finished" if self.stage_key else "stopped"


def _run_trial(params: dict[str, int], runners: Sequence[TrialRunner], metric_name: str) -> None:
    """Run the trial at `params["number"]` as a Tune trainable, reporting its metrics or error."""

    def report_metrics(metrics: TrialMetrics, stoppable: bool, **extra_fields: str) -> None:
        asha_fields = {"percent": metrics["percent"], "score": metrics[metric_name]}
        tune.report({"measures": metrics, "stoppable": stoppable} | asha_fields | extra_fields)

    try:
        runner = replace(runners[params["number"]], report_metrics=report_metrics)
        metrics, stage_key = runner.run_trial()
    except (UserError, OSError) as error:
        tune.report({"failure": get_first_line(error), "disk_full": is_disk_full(error)})
    else:
        report_metrics(metrics, False, stage=stage_key)


class _AshaScheduler(ASHAScheduler):
    """An ASHA scheduler that stops a trial only at results marked "stoppable"."""

    def on_trial_result(self, controller: Any, trial: Any, result: dict) -> str:
        decision = super().on_trial_result(controller, trial, result)
        return decision if result.get("stoppable") else self.CONTINUE


class _TrialMonitor(tune.Callback):
    """Collects trial results, logs them to MLflow, and times out if no trial can start."""

    def __init__(self, search_space: SearchSpace, tracker: RunTracker, progress: Progress) -> None:
        self._search_space, self._tracker, self._progress = search_space, tracker, progress
        self.results = [TrialResult() for _ in search_space.trials]
        self.trackers: dict[int, RunTracker] = {}
        self._completed_count, self._last_active_time = 0, time.monotonic()
        self._timeout_seconds = max(
            search_space.trials[0].config.cluster.wait, START_TIMEOUT_SECONDS
        )

    def __reduce__(self) -> tuple:
        """Pickle as a no-op callback. Tune saves callbacks, but sweeps resume from the stages."""
        return tune.Callback, ()

    def on_step_end(self, iteration: int, trials: list, **kwargs: Any) -> None:
        check_local_ray()
        if any(trial.status == "RUNNING" for trial in trials):
            self._last_active_time = time.monotonic()
        elif time.monotonic() > self._last_active_time + self._timeout_seconds:
            raise UserError(
                f"The cluster has had no resources for a trial for {self._timeout_seconds:g} s. "
                "Retry when it is less busy, or raise cluster.wait."
            )

    def on_trial_start(self, iteration: int, trials: list, trial: Any, **kwargs: Any) -> None:
        if (index := trial.config["number"]) not in self.trackers:
            self.trackers[index] = tracker = self._tracker.start_child_run(f"trial {index + 1}")
            tracker.log_params(self._search_space.trials[index].config.to_flat_dict())

    def on_trial_result(
        self, iteration: int, trials: list, trial: Any, result: dict, **kwargs: Any
    ) -> None:
        index = trial.config["number"]
        trial_result = self.results[index]
        if result.get("disk_full"):
            raise OSError(errno.ENOSPC, result["failure"])
        trial_result.error_message = result.get("failure", "")
        trial_result.stage_key = result.get("stage", "")
        if metrics := result.get("measures"):
            trial_result.metrics_by_percent[metrics["percent"]] = metrics
            self.trackers[index].log_curves([{"step": round(metrics["percent"])} | metrics])

    def on_trial_complete(self, iteration: int, trials: list, trial: Any, **kwargs: Any) -> None:
        index = trial.config["number"]
        trial_result, tracker = self.results[index], self.trackers.pop(index, None) or RunTracker()
        tracker.set_tag("eyespot.status", trial_result.status)
        tracker.end_run("FAILED" if trial_result.error_message else "FINISHED")
        self._completed_count += 1
        self._progress.update("trials", self._completed_count, len(self.results))
        if trial_result.error_message:
            self._progress.log_message(f"Trial {index + 1} failed: {trial_result.error_message}")

    def on_trial_error(self, iteration: int, trials: list, trial: Any, **kwargs: Any) -> None:
        error = trial.get_error()
        cause = getattr(error, "cause", None) or error
        self.results[trial.config["number"]].error_message = get_first_line(cause) or repr(cause)
        self.on_trial_complete(iteration, trials, trial)


def run_trials(
    search_space: SearchSpace,
    runners: Sequence[TrialRunner],
    worker_group: WorkerGroup,
    tracker: RunTracker,
    progress: Progress,
) -> list[TrialResult]:
    """Run the trials, one at a time per worker, and return their results in trial order."""
    os.environ.update(_TUNE_VARIABLES)
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    for fit in (runner.fit for runner in runners):
        fit.progress, fit.executor = NullProgress(), fit.executor.disable_ray_data()
    trainable = tune.with_parameters(
        _run_trial, runners=runners, metric_name=search_space.metric_name
    )
    monitor = _TrialMonitor(search_space, tracker, progress)
    directory = runners[0].fit.run_directory
    scheduler = _AshaScheduler(
        "percent", "score", "max", max_t=100, grace_period=FIRST_RUNG_PERCENT, reduction_factor=2
    )
    progress.log_message(f"Running {len(runners):,} trials on {worker_group}.")
    progress.update("trials", 0, len(runners))
    try:
        with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=directory) as storage:
            tune.Tuner(
                tune.with_resources(
                    trainable, tune.PlacementGroupFactory([worker_group.resources_per_worker])
                ),
                param_space={"number": tune.grid_search(list(range(len(runners))))},
                tune_config=tune.TuneConfig(
                    scheduler=scheduler,
                    max_concurrent_trials=worker_group.worker_count,
                    reuse_actors=True,
                ),
                run_config=tune.RunConfig(
                    name="sweep",
                    storage_path=storage,
                    verbose=0,
                    callbacks=[monitor],
                    failure_config=tune.FailureConfig(max_failures=MAX_TRIAL_RESTARTS),
                ),
            ).fit()
    finally:
        for trial_tracker in monitor.trackers.values():
            trial_tracker.end_run("KILLED")
    return monitor.results
