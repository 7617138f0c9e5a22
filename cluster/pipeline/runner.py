"""Run a fit's stages in order, reuse those that are unchanged, and track each in MLflow."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from pathlib import Path

from catalog.registration.atlas import Atlas
from catalog.runtime.errors import format_list
from catalog.runtime.fingerprints import compute_fingerprint, get_file_signature
from catalog.runtime.gc import release_unused_memory
from catalog.runtime.resources import get_thread_count
from cluster.pipeline.context import FitContext, PublishedFile
from cluster.pipeline.registry import create_stages, select_required_stages
from cluster.pipeline.revalidation import READER_INPUT, record_reader_version, revalidate_output
from cluster.pipeline.run_directory import StageOutput
from cluster.pipeline.stage import Stage, TrainingStage
from cluster.ray.capacity import WorkerGroup, wait_for_worker_group
from cluster.ray.local import ensure_local_ray
from cluster.ray.training import TrainingHandle, start_ray_training
from cluster.tracking.events import RunTracker
from serving.model.manifest import ATLAS_DIRECTORY, GRAPH_ENTRIES
from trainers.atlas.body_plan import SHARED_MARKINGS_THRESHOLD
from trainers.jobs import TrainingJob
from trainers.log import TrainingLog

StageFunction = Callable[[Path, RunTracker], None]


@dataclass
class StageRunner:
    """Runs `stages` on `fit`, logging each as a child run of `tracker`."""

    fit: FitContext
    stages: Sequence[Stage]
    tracker: RunTracker
    uploads_items: bool = field(default=False, kw_only=True)
    """Whether to log the model, report and sample images, which contain images and table values."""

    def run_atlas_stages(self) -> None:
        """Run the stages up to `atlas`. If one is learned, apply the `on_atlas` settings."""
        fit = self.fit
        if fit.config.is_atlas_enabled:
            self.run_stages(select_required_stages("atlas", self.stages))
        if atlas_directory := fit.get_published_path(ATLAS_DIRECTORY):
            self._apply_atlas_settings(atlas_directory)

    def _apply_atlas_settings(self, atlas_directory: Path) -> None:
        metadata = Atlas.load(atlas_directory).metadata
        has_shared_markings = metadata.shared_markings >= SHARED_MARKINGS_THRESHOLD
        self.fit.config = self.fit.config.apply_atlas_overrides(has_shared_markings)
        self.stages = create_stages(self.fit.config)

    def run_stages(self, stages: Sequence[Stage] | None = None) -> None:
        """Run `stages` (by default all), skipping those already in `fit.stage_outputs`."""
        fit = self.fit
        pending = [stage for stage in stages or self.stages if stage.name not in fit.stage_outputs]
        for on_workers, group in groupby(pending, self._runs_on_workers):
            required_stages = (stage for stage in group if stage.should_run(fit))
            if on_workers:
                self._run_training_stages(list(required_stages))
                continue
            for stage in required_stages:
                self._plan_stage(stage)
                self._run_or_reuse_stage(stage, partial(self._execute_stage, stage))

    def wait_for_workers(self, worker_counts: Sequence[int]) -> WorkerGroup:
        """Wait for resources and return a group of the first of `worker_counts` that fits."""
        fit, cluster = self.fit, self.fit.config.cluster
        max_threads = (
            cluster.cores
            if fit.executor.is_remote
            else max(1, get_thread_count() // worker_counts[0])
        )
        return wait_for_worker_group(
            worker_counts, max_threads, fit.uses_gpus, cluster.wait, fit.progress
        )

    def _runs_on_workers(self, stage: Stage) -> bool:
        return stage.runs_on_workers(self.fit)

    def _execute_stage(self, stage: Stage, directory: Path, tracker: RunTracker) -> None:
        if stage.runs_as_task:
            return self.fit.run_on_node(
                lambda fit, task_tracker: stage.write_outputs(fit, directory, task_tracker), tracker
            )
        stage.write_outputs(self.fit, directory, tracker)

    def _create_output(self, stage: Stage, input_fingerprints: dict[str, str]) -> StageOutput:
        return StageOutput(self.fit.run_directory / stage.name, stage.version, input_fingerprints)

    def _plan_stage(self, stage: Stage) -> StageOutput:
        """Fingerprint the inputs of `stage`, and add its StageOutput to `fit.stage_outputs`."""
        fit = self.fit
        # These keys are stored in each stage's state file; changing one invalidates the cache.
        dependencies = {
            f"the {upstream.name} stage": upstream.get_dependency_key(fit, stage)
            for upstream in self.stages
            if upstream.name in stage.dependencies and upstream.name in fit.stage_outputs
        }
        networks = {
            f"the weights of {source.setting_name}": source.signature for source in stage.networks
        }
        inputs = stage.setting_values | networks | stage.get_cache_inputs(fit) | dependencies
        fingerprints = {name: compute_fingerprint(value) for name, value in inputs.items()}
        output = revalidate_output(
            stage,
            fit,
            self._create_output(stage, fingerprints),
            self._create_output(stage, fingerprints | READER_INPUT),
        )
        if changed_inputs := output.changed_inputs:
            fit.progress.log_message(
                f"{stage.name}: rerunning after a change in {format_list(changed_inputs, 3)}."
            )
        fit.stage_outputs[stage.name] = output
        return output

    def _run_or_reuse_stage(self, stage: Stage, stage_function: StageFunction) -> None:
        """Call `stage_function` unless the outputs are cached, then publish the stage's files."""
        fit, output = self.fit, self.fit.stage_outputs[stage.name]
        with self.tracker.start_child_run(stage.name) as tracker:
            tracker.log_params(stage.setting_values)
            if output.is_complete and stage.has_valid_external_outputs(fit):
                tracker.set_tag("eyespot.reused", "true")
                # cluster.sweeps.sweep filters this message by its suffix.
                fit.progress.log_message(f"{stage.name}: unchanged, using cached outputs.")
            else:
                stage.before_run(fit, output.directory)
                output.prepare_directory()
                record_reader_version(output.directory)
                stage_function(output.directory, tracker)
                names = stage.required_outputs
                if missing := [name for name in names if not (output.directory / name).exists()]:
                    raise RuntimeError(
                        f"The {stage.name} stage did not write {format_list(missing)}."
                    )
                output.mark_complete()
                for name in stage.artifact_directories if self.uploads_items else ():
                    tracker.log_artifact(fit.run_directory / name)
            log = TrainingLog(output.directory)
            tracker.log_curves(log.read_entries())
            if self.uploads_items and log.samples_path.exists():
                tracker.log_image(log.samples_path)
        graphs = {**GRAPH_ENTRIES, **stage.graphs}
        for name in stage.published:
            if (output.directory / name).exists():
                fit.published_files[name] = PublishedFile(stage.name, graphs.get(name))
        stage.after_run(fit, output.directory)
        release_unused_memory()

    def _run_training_stages(self, stages: Sequence[Stage]) -> None:
        """Run consecutive training stages on one Ray Train worker group."""
        fit, jobs = self.fit, {}
        for stage in stages:
            assert isinstance(stage, TrainingStage)
            if not (output := self._plan_stage(stage)).is_complete:
                jobs[stage.name] = job = stage.create_job(fit)
                output.prepare_directory()
                if step := job.log.rewind_to_checkpoint():
                    fit.progress.log_message(f"{stage.name}: resuming from step {step:,}.")
        with ExitStack() as stack:
            training = None
            if jobs:
                stack.enter_context(ensure_local_ray())
                ray_training = start_ray_training(
                    [*jobs.values()], self._get_training_group, fit.run_directory, fit.progress
                )
                training = stack.enter_context(ray_training)
            for stage in stages:
                self._run_or_reuse_stage(
                    stage, partial(self._monitor_job, training, jobs.get(stage.name))
                )

    def _get_training_group(self, after_failure: bool) -> WorkerGroup:
        """Wait for `config.workers` workers or, after a failure, for fewer.

        Any worker count that divides every batch size computes the same gradient.
        """
        config, workers = self.fit.config, self.fit.config.workers
        counts = [
            count
            for count in (range(workers, 0, -1) if after_failure else [workers])
            if not any(batch % count for batch in config.batch_sizes.values())
        ]
        return self.wait_for_workers(counts)

    def _monitor_job(
        self,
        training: TrainingHandle | None,
        job: TrainingJob | None,
        directory: Path,
        tracker: RunTracker,
    ) -> None:
        """Block until `job` finishes, reporting its progress and training curves."""
        assert training and job
        progress, signature = self.fit.progress, None

        def report_progress() -> None:
            nonlocal signature
            previous_signature, signature = signature, get_file_signature(job.log.curves_path)
            if signature != previous_signature and (entries := job.log.read_entries()):
                progress.update(directory.name, int(entries[-1]["step"]), job.steps)
                tracker.log_curves(entries)

        training.wait_for_job(job, report_progress)
        tracker.set_tag("eyespot.nodes", " ".join(training.node_ids))
        if retries := max((entry.get("retries", 0) for entry in job.log.read_entries()), default=0):
            progress.log_message(
                f"{directory.name}: training diverged or collapsed, was restored from a "
                f"checkpoint, and finished at 1/{2**retries} of the learning rate."
            )
