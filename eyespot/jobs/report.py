"""The `report` job: write the report of a model, optionally compared with replicate fits."""

from pathlib import Path

import numpy as np

from catalog.runtime.errors import UserError
from catalog.runtime.progress import Progress
from serving.model.model import Model
from serving.model.report_inputs import build_report_inputs
from studies.report.build import write_report
from studies.report.comparison.column_tests import ColumnTestResult
from studies.report.context import ReportOptions
from studies.report.inputs import ReplicateFit


def write_model_report(
    model: Model, options: ReportOptions, output_directory: Path, progress: Progress
) -> list[ColumnTestResult]:
    """Write the report to `output_directory` and return the results of the requested tests."""
    return write_report(build_report_inputs(model), options, output_directory, progress)


def build_replicate(model: Model, name: str) -> ReplicateFit:
    """Return `model`'s codes for comparison with another fit. Raise UserError if it has none."""
    if not model.has_ladder:
        raise UserError(f"{name} was trained with ladder.enabled=false, so it has no codes.")
    collection = model.collection
    return ReplicateFit(name, collection.items.files, np.asarray(collection.arrays["codes"]))
