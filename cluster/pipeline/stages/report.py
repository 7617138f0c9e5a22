"""Write the brief HTML report at the end of a fit."""

from pathlib import Path

from catalog.runtime.atomic import find_unused_path
from catalog.runtime.errors import format_list
from cluster.pipeline.context import FitContext
from cluster.pipeline.stage import Stage, StageCost, Workload
from cluster.tracking.events import RunTracker
from serving.model.model import Model
from serving.model.report_inputs import build_report_inputs
from studies.report.build import list_user_modified_files, write_report
from studies.report.context import ReportOptions
from studies.report.verdict import read_confound_warning


class ReportStage(Stage):
    name, version = "report", 4
    dependencies, artifact_directories = ("index",), ("report",)
    required_outputs = ("index.html", "verdict.json")
    runs_as_task = True

    def estimate_cost(self, workload: Workload) -> StageCost:
        return StageCost(seconds=10, disk_bytes=2e7)

    def before_run(self, fit: FitContext, directory: Path) -> None:
        if modified_files := list_user_modified_files(directory):
            backup_path = directory.rename(find_unused_path(directory))
            fit.progress.log_message(
                f"You changed {format_list(modified_files, 3)} in the previous report, so it was "
                f"moved to {backup_path}."
            )

    def write_outputs(self, fit: FitContext, directory: Path, tracker: RunTracker) -> None:
        inputs = build_report_inputs(
            Model(fit.run_directory, device=self.config.loop.inference_device)
        )
        write_report(inputs, ReportOptions(brief=True), directory, fit.progress)
        if inputs.training_history and (quality := inputs.training_history.quality):
            tracker.log_scores(quality.model_dump(include={"validation_psnr", "pca_psnr"}))

    def after_run(self, fit: FitContext, directory: Path) -> None:
        if warning := read_confound_warning(directory):
            fit.progress.log_message(f"Warning: {warning}")
