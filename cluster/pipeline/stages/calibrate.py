"""Detect the colour standard and the scale in each photograph."""

from pathlib import Path

from catalog.calibration.settings import CalibrationSettings
from catalog.preprocessing.batch_calibration import (
    CALIBRATION_COLUMNS,
    CalibrationInputs,
    calibrate_photos,
)
from catalog.runtime.atomic import write_text
from catalog.runtime.csv_writer import write_csv
from cluster.pipeline.checks import load_calibration_inputs
from cluster.pipeline.context import FitContext
from cluster.pipeline.stage import Stage, StageCost, Workload
from cluster.presets.config import RunConfig
from cluster.tracking.events import RunTracker
from serving.model.manifest import CALIBRATION_FILE

CALIBRATION_TABLE_FILE = "calibration.csv"
STANDARD_SECONDS_PER_PHOTO, RULER_SECONDS_PER_PHOTO = 0.2, 0.5
"""Approximate, on two cores."""


class CalibrateStage(Stage):
    name, version = "calibrate", 1
    setting_names = ("calibration",)
    required_outputs = published = (CALIBRATION_FILE,)

    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        self.is_enabled = config.calibration != CalibrationSettings()

    def estimate_cost(self, workload: Workload) -> StageCost:
        settings = self.config.calibration
        standard_seconds = STANDARD_SECONDS_PER_PHOTO * bool(settings.standard)
        return StageCost(
            workload.image_count
            * (standard_seconds + RULER_SECONDS_PER_PHOTO * settings.scale.startswith("ruler"))
        )

    def get_cache_inputs(self, fit: FitContext) -> dict[str, object]:
        inputs = vars(self._load_inputs(fit))
        return {"the photographs": fit.inputs.images.signature, "its files": inputs}

    def write_outputs(self, fit: FitContext, directory: Path, tracker: RunTracker) -> None:
        images, files = fit.inputs.images, fit.inputs.dataset.items.files
        calibrator, rows = calibrate_photos(self._load_inputs(fit), images, files, fit.progress)
        write_text(directory / CALIBRATION_FILE, calibrator.model_dump_json())
        if rows:
            write_csv(directory / CALIBRATION_TABLE_FILE, CALIBRATION_COLUMNS, rows)

    def after_run(self, fit: FitContext, directory: Path) -> None:
        if (directory / CALIBRATION_TABLE_FILE).exists():
            fit.progress.log_message(
                f"Wrote the per-photograph calibration to {directory / CALIBRATION_TABLE_FILE}."
            )

    def _load_inputs(self, fit: FitContext) -> CalibrationInputs:
        return load_calibration_inputs(fit.inputs.images, fit.inputs.dataset, self.config, [])
