"""Run a sweep: validate it, run the shared stages and the trials, and write the results."""

from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from catalog.runtime import output_lock
from catalog.runtime.atomic import write_bytes, write_text
from catalog.runtime.csv_writer import write_csv
from catalog.runtime.errors import UserError, format_list
from catalog.runtime.fingerprints import compute_fingerprint
from catalog.runtime.paths import expand_user
from catalog.runtime.progress import Progress
from catalog.runtime.urls import PathOrUrl
from catalog.sources.directory import OUTPUT_MARKER
from catalog.sources.factory import open_source
from cluster.pipeline.checks import check_inputs, check_local_resources, fetch_networks
from cluster.pipeline.run_directory import translate_disk_full_error
from cluster.ray.connection import connect_to_ray, is_remote_cluster
from cluster.ray.executor import open_executor
from cluster.sweeps.search_space import SearchSpace

if TYPE_CHECKING:
    from cluster.sweeps.tuner import TrialResult

SWEEP_MARKER = ".eyespot-sweep"
TRIAL_TABLE_FILE, TRIAL_PLOT_FILE, BEST_CONFIG_FILE = "trials.csv", "trials.svg", "best.toml"


@dataclass(frozen=True)
class SweepResult:
    """A sweep's results, and the paths of its CSV table, SVG plot and best configuration."""

    rows: list[dict[str, Any]]
    """The rows of `table`, best trial first."""
    table: Path
    plot: Path
    best: Path


class _DeduplicatedProgress:
    """A Progress that drops repeated messages and cache hits, which every trial would log."""

    def __init__(self, progress: Progress) -> None:
        self._progress, self.update = progress, progress.update
        self._logged: set[str] = set()

    def log_message(self, text: str) -> None:
        # The suffix is that of the cache-hit message in StageRunner._run_or_reuse_stage.
        if text not in self._logged and not text.endswith("using cached outputs."):
            self._logged.add(text)
            self._progress.log_message(text)


def run_sweep(
    search_space: SearchSpace,
    images: PathOrUrl,
    output_directory: Path,
    worker_count: int,
    address: str | None,
    progress: Progress,
) -> SweepResult:
    """Run the trials of `search_space`, `worker_count` at a time, and return the results.

    Stages already in `output_directory` are reused, so repeating the call resumes the sweep. Raise
    UserError for invalid inputs or if no trial finishes.
    """
    directory, reporter = expand_user(output_directory).resolve(), _DeduplicatedProgress(progress)
    output_lock.check_output_directory(directory, SWEEP_MARKER, "sweep")
    configs, metric_name = [trial.config for trial in search_space.trials], search_space.metric_name
    parallel_configs = [config.model_copy(update={"workers": worker_count}) for config in configs]
    keys = [compute_fingerprint(config.labels, config.data) for config in configs]
    source, first_config = open_source(images, progress), parallel_configs[0]
    configs_by_key = dict(zip(keys, parallel_configs, strict=True))
    sources = {
        key: source.exclude_paths(config.mask_path) for key, config in configs_by_key.items()
    }
    datasets = {
        key: check_inputs(sources[key], directory, config, reporter, is_remote_cluster(address))
        for key, config in configs_by_key.items()
    }
    if search_space.comparability_warning:
        progress.log_message(search_space.comparability_warning)
    with (
        translate_disk_full_error(directory),
        output_lock.lock_output_directory(directory, SWEEP_MARKER, "sweep"),
        open_executor(address, source.shared_paths, directory, progress, first_config) as executor,
    ):
        (directory / OUTPUT_MARKER).touch()
        from cluster.pipeline.context import FitContext, FitInputs
        from cluster.pipeline.registry import create_stages, list_possible_stages
        from cluster.pipeline.weights import WeightCache
        from cluster.sweeps.trial import TrialRunner, select_scored_stages
        from cluster.sweeps.tuner import run_trials
        from cluster.tracking.events import RunTracker
        from cluster.tracking.runs import track_run

        stages = [select_scored_stages(create_stages(config), metric_name) for config in configs]
        possible_stages = (
            select_scored_stages(list_possible_stages(config), metric_name) for config in configs
        )
        fetch_networks([*chain.from_iterable(possible_stages)], datasets[keys[0]], progress)
        first_stages = select_scored_stages(create_stages(first_config), metric_name)
        check_local_resources(first_stages, datasets[keys[0]], executor.is_remote)
        inputs = {key: FitInputs(sources[key], dataset) for key, dataset in datasets.items()}
        weights = WeightCache(directory / "weights" if executor.is_remote else None)
        fits = [
            FitContext(
                inputs[key], directory, config, reporter, executor, weights, datasets[key].items
            )
            for key, config in zip(keys, configs, strict=True)
        ]
        runners = [
            TrialRunner(fit, trial_stages, RunTracker(), metric_name)
            for fit, trial_stages in zip(fits, stages, strict=True)
        ]
        with track_run(directory, progress, executor.is_remote) as tracker:
            params = {"score": metric_name, "swept": search_space.swept_names}
            tracker.log_params({"images": source.absolute_name, **params})
            for runner in runners:
                runner.run_shared_stages()
            if fits[0].has_atlas:
                atlas_config = fits[0].config.model_copy(update={"workers": worker_count})
                atlas_stages = select_scored_stages(create_stages(atlas_config), metric_name)
                check_local_resources(atlas_stages, datasets[keys[0]], executor.is_remote)
            trials = zip(search_space.trials, fits, strict=True)
            search_space = replace(
                search_space, trials=[replace(trial, config=fit.config) for trial, fit in trials]
            )
            tracker.set_tag("eyespot.data", fits[0].data_fingerprint)
            with connect_to_ray(address):
                group = runners[0].wait_for_workers([worker_count])
                results = run_trials(search_space, runners, group, tracker, progress)
            sweep = _write_results(search_space, results, directory, progress)
            tracker.log_scores({metric_name: sweep.rows[0][metric_name]})
            for path in (sweep.table, sweep.plot, sweep.best):
                tracker.log_artifact(path)
    return sweep


def _write_results(
    search_space: SearchSpace, results: list[TrialResult], directory: Path, progress: Progress
) -> SweepResult:
    """Rank the trials, and write the table, the plot and the best configuration."""
    from studies.report.sweeps import SweepPoint, plot_sweep

    metric_name, trials = search_space.metric_name, search_space.trials

    def get_rank_key(index: int) -> tuple:
        metrics = results[index].final_metrics
        return (
            bool(results[index].stage_key),
            metrics.get("percent", 0),
            metrics.get(metric_name, 0),
        )

    order = sorted(range(len(results)), key=get_rank_key, reverse=True)
    if not results[order[0]].stage_key:
        reasons = format_list(
            dict.fromkeys(result.error_message for result in results if result.error_message), 2
        )
        raise UserError(f"No trial finished: {reasons}")
    stage_keys = [result.stage_key for result in results if result.stage_key]
    if len(set(stage_keys)) < len(stage_keys):
        progress.log_message(
            f"Some trials are identical: a swept setting has no effect on {metric_name}."
        )
    metric_names = list(dict.fromkeys([metric_name, *results[order[0]].final_metrics]))
    rows = [
        {"trial": index + 1}
        | {key: _format_value(value) for key, value in trials[index].swept_values.items()}
        | {name: results[index].final_metrics.get(name) for name in metric_names}
        | {"status": results[index].status, "failure": results[index].error_message}
        for index in order
    ]
    file_names = TRIAL_TABLE_FILE, TRIAL_PLOT_FILE, BEST_CONFIG_FILE
    sweep = SweepResult(rows, *(directory / name for name in file_names))
    write_csv(sweep.table, list(rows[0]), [list(row.values()) for row in rows])
    points = [
        SweepPoint(
            {key: _format_value(value) for key, value in trial.swept_values.items()},
            {
                percent: metrics[metric_name]
                for percent, metrics in sorted(result.metrics_by_percent.items())
            },
        )
        for trial, result in zip(trials, results, strict=True)
    ]
    write_bytes(sweep.plot, plot_sweep(points, metric_name))
    best_toml = trials[order[0]].config.to_toml("workers", "cluster")
    write_text(sweep.best, f"# The best trial's settings. They override --preset.\n{best_toml}")
    return sweep


def _format_value(value: Any) -> Any:
    """Return a tuple as comma-separated text, as `--set` accepts it, and other values unchanged."""
    if isinstance(value, tuple):
        return ",".join(f"{item:g}" if isinstance(item, float) else str(item) for item in value)
    return value
