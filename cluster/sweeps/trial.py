"""Run the stages that one trial's metric requires, in a cache that all trials share."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path

from filelock import FileLock

from catalog.runtime.errors import UserError
from catalog.runtime.resources import get_thread_count
from cluster.pipeline.registry import select_required_stages
from cluster.pipeline.run_directory import StageOutput
from cluster.pipeline.runner import StageFunction, StageRunner
from cluster.pipeline.stage import Stage, TrainingStage
from cluster.pipeline.stages.templates import read_held_out_scores
from cluster.sweeps.search_space import LADDER_METRICS, TEMPLATE_METRICS
from cluster.tracking.events import RunTracker
from trainers.log import TrainingLog

MIN_VALIDATION_COUNT = 8
"""The minimum number of validation passes during a trial's ladder training."""
TrialMetrics = dict[str, float]
MetricsCallback = Callable[[TrialMetrics, bool], None]
"""Receives metrics, including the "percent" of steps done, and whether ASHA may stop the trial."""


def select_scored_stages(stages: list[Stage], metric_name: str) -> list[Stage]:
    """Return the stages needed to compute `metric_name`.

    Template metrics use the user's labels, so the GAN's `categories` stage is excluded.
    """
    return select_required_stages(
        "finetune" if metric_name in LADDER_METRICS else "templates", stages, {"categories"}
    )


@dataclass(frozen=True)
class _ReportingLog(TrainingLog):
    """A log that reports validation metrics in the training thread, so that Tune can stop it."""

    steps: int
    report_metrics: MetricsCallback

    def append_entry(self, step: int, metrics: TrialMetrics) -> None:
        super().append_entry(step, metrics)
        self.report_entry({"step": step} | metrics, stoppable=True)

    def report_entry(self, entry: TrialMetrics, stoppable: bool) -> None:
        """Report `entry` if it has validation metrics and precedes the final step."""
        if LADDER_METRICS[0] in entry and entry["step"] < self.steps:
            self.report_metrics(_get_ladder_metrics(entry, self.steps), stoppable)


@dataclass
class TrialRunner(StageRunner):
    """Runs one trial, training in the current process.

    A stage's directory is named by its cache key, so the first trial that needs it writes it.
    """

    metric_name: str
    report_metrics: MetricsCallback | None = None
    """Receives intermediate metrics while the final stage trains."""

    def run_shared_stages(self) -> None:
        """Run the stages before the first training stage, on the driver with all its cores."""
        fit = self.fit
        self.run_atlas_stages()
        for stage in self.stages:
            for source in stage.networks if stage.should_run(fit) else ():
                fit.weight_cache.share_backbone(source)
        if initial := fit.config.initial_model:
            fit.weight_cache.share_path(initial.weights_path)
        self.run_stages(select_required_stages("pack", self.stages))
        if self.metric_name in TEMPLATE_METRICS and not fit.has_labels:
            raise UserError(f"A sweep for {self.metric_name} requires labels. Pass --labels.")
        self.run_stages(
            [*takewhile(lambda stage: not isinstance(stage, TrainingStage), self.stages[:-1])]
        )

    def run_trial(self) -> tuple[TrialMetrics, str]:
        """Run the remaining stages. Return the final metrics and the last stage's cache key."""
        self.run_stages()
        fit, stage_name = self.fit, self.stages[-1].name
        if self.metric_name in LADDER_METRICS:
            entry = fit.get_training_log(stage_name).read_entries()[-1]
            metrics = _get_ladder_metrics(entry, fit.config.ladder.finetune_steps)
        else:
            scores = read_held_out_scores(fit)
            metrics = {"percent": 100} | {name: scores[name] for name in TEMPLATE_METRICS}
        return metrics, fit.stage_outputs[stage_name].cache_key

    def _apply_atlas_settings(self, atlas_directory: Path) -> None:
        """Train the ladder whatever the markings, since closed-form trials would be identical."""
        if self.metric_name in LADDER_METRICS:
            self.fit.config = self.fit.config.apply_atlas_overrides()
        super()._apply_atlas_settings(atlas_directory)
        self.stages = select_scored_stages(list(self.stages), self.metric_name)

    def _runs_on_workers(self, stage: Stage) -> bool:
        return False

    def _create_output(self, stage: Stage, input_fingerprints: dict[str, str]) -> StageOutput:
        output = super()._create_output(stage, input_fingerprints)
        return replace(
            output, directory=self.fit.run_directory / "stages" / output.cache_key / stage.name
        )

    def _get_reporting_log(self, stage: Stage) -> _ReportingLog | None:
        """Return a reporting log if `stage` is the final stage and trains, otherwise None."""
        if self.report_metrics and stage is self.stages[-1] and isinstance(stage, TrainingStage):
            return _ReportingLog(
                self.fit.get_stage_directory(stage.name), stage.steps, self.report_metrics
            )
        return None

    def _run_or_reuse_stage(self, stage: Stage, stage_function: StageFunction) -> None:
        with FileLock(self.fit.get_stage_directory(stage.name).with_name(".lock")):
            # Replay the metrics of an earlier command, finished or not, so that ASHA stops a
            # resumed trial at the same step as before.
            if log := self._get_reporting_log(stage):
                entries = [entry for entry in log.read_entries() if LADDER_METRICS[0] in entry]
                for entry in entries:
                    log.report_entry(entry, entry is entries[-1])
            super()._run_or_reuse_stage(stage, stage_function)

    def _execute_stage(self, stage: Stage, directory: Path, tracker: RunTracker) -> None:
        if not ((log := self._get_reporting_log(stage)) and isinstance(stage, TrainingStage)):
            return super()._execute_stage(stage, directory, tracker)
        job = stage.create_job(self.fit)
        interval = max(1, min(job.loop.checkpoint_every, job.steps // MIN_VALIDATION_COUNT))
        loop = job.loop.model_copy(update={"checkpoint_every": interval})
        replace(job, log=log, loop=loop).run_job(get_thread_count())


def _get_ladder_metrics(entry: TrialMetrics, steps: int) -> TrialMetrics:
    """Return the ladder metrics in the log `entry`, with its step as a percentage of `steps`."""
    metrics = {name: entry[name] for name in (*LADDER_METRICS, "prior_gap")}
    return {"percent": 100 * entry["step"] / steps} | metrics
