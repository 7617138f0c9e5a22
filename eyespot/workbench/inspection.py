"""Inspect the photographs and the label table in a background thread, as `eyespot inspect` does."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

from catalog.preprocessing.inspection import DatasetInspection, inspect_dataset
from catalog.runtime.errors import UserError
from catalog.runtime.progress import NullProgress
from catalog.sources.factory import open_source
from eyespot.workbench.project import Project
from studies.statistics.comparison.confounds import list_confound_warnings


class InspectionCancelledError(Exception):
    """The inspection was superseded by another."""


class InspectionTask(NullProgress):
    """A background inspection, which is also the `Progress` that the inspection reports to."""

    def __init__(self, project: Project) -> None:
        self.inputs = project.image_directory, project.label_settings
        self.completed_count = self.total_count = 0
        self.cancel_event = threading.Event()
        pool = ThreadPoolExecutor(1)
        self._source = pool.submit(open_source, project.image_directory)
        self._future = pool.submit(self._run_inspection)
        pool.shutdown(wait=False)

    def _run_inspection(self) -> tuple[DatasetInspection, list[str]]:
        inspection = inspect_dataset(self._source.result(), self.inputs[1], self)
        return inspection, list_confound_warnings(
            inspection.items, inspection.conditions, self.inputs[1].batch_column
        )

    def update(self, task: str, done: int, total: int) -> None:
        """Record progress, or raise InspectionCancelledError if `cancel_event` is set."""
        if self.cancel_event.is_set():
            raise InspectionCancelledError
        self.completed_count, self.total_count = done, total

    @property
    def is_done(self) -> bool:
        return self._future.done()

    @property
    def dataset_inspection(self) -> DatasetInspection:
        """The result. Blocks until it is ready, and re-raises any error of the inspection."""
        try:
            return self._future.result()[0]
        except InspectionCancelledError:
            raise UserError("The photographs are being rescanned. Try again.") from None

    @property
    def source_signature(self) -> str:
        """Fingerprint of the photographs' names, sizes and mtimes; empty if there are none."""
        try:
            return self._source.result().signature
        except UserError:
            return ""

    @cached_property
    def photo_sizes(self) -> dict[str, tuple[int, int]]:
        """Each readable photograph's width and height."""
        inspection = self.dataset_inspection
        dimensions = (inspection.conditions[name].to_pylist() for name in ("width", "height"))
        return dict(zip(inspection.items.files, zip(*dimensions, strict=True), strict=True))

    def get_photo_size(self, file: str) -> tuple[int, int]:
        """Return the width and height of `file`. Raise UserError if it is not in the project."""
        if file not in self.photo_sizes:
            raise UserError(f"{file} is not one of the study's photographs.")
        return self.photo_sizes[file]

    def build_summary(self) -> dict[str, object]:
        """Return the inspection's result as the JSON object that the page displays."""
        items = self.dataset_inspection.items
        return self.dataset_inspection.build_summary() | {
            "sizes": [[file, *size] for file, size in self.photo_sizes.items()],
            "notes": self.dataset_inspection.warnings,
            "confounds": self._future.result()[1],
            "columns": items.columns.column_names,
            "label_columns": [column.name for column in items.labels.columns],
        }

    def get_rows(self, start: int, count: int) -> list[list[object]]:
        """Return `count` rows of the joined table from `start`: a file name, then its values."""
        items = self.dataset_inspection.items
        columns = (column[start : start + count].to_pylist() for column in items.columns.columns)
        return [list(row) for row in zip(items.files[start : start + count], *columns, strict=True)]
