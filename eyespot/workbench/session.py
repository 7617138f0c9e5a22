"""The in-memory state of an open workbench project."""

import threading
from collections.abc import Callable

from catalog.segmentation.interactive import PatchFeatureFunction
from eyespot.workbench.inspection import InspectionTask
from eyespot.workbench.job_runner import JobRunner
from eyespot.workbench.mask_editor import MaskEditor
from eyespot.workbench.project import Project


class Session:
    """Owns a project's job runner, background inspection and mask editor."""

    def __init__(
        self, project: Project, load_feature_extractor: Callable[[], PatchFeatureFunction]
    ) -> None:
        self.project, self._load_extractor = project, load_feature_extractor
        self.job_runner = JobRunner(project, lambda: self.get_inspection().source_signature)
        self._inspection, self._lock = InspectionTask(project), threading.Lock()
        self._mask_editor: MaskEditor | None = None

    def get_inspection(self, restart: bool = False) -> InspectionTask:
        """Return the inspection of the selected inputs, restarting it if they have changed."""
        with self._lock:
            inputs = self.project.image_directory, self.project.label_settings
            if restart or self._inspection.inputs != inputs:
                self._inspection.cancel_event.set()
                self._inspection = InspectionTask(self.project)
            return self._inspection

    @property
    def mask_editor(self) -> MaskEditor:
        """The editor for the current photographs. It is recreated when their list changes."""
        files = self.get_inspection().dataset_inspection.items.files
        with self._lock:
            if self._mask_editor and self._mask_editor.files != files:
                self._mask_editor.close()
                self._mask_editor = None
            if not self._mask_editor:
                self._mask_editor = MaskEditor(
                    self.project, files, self._load_extractor, lambda: self.job_runner.is_busy
                )
            return self._mask_editor

    def close(self) -> None:
        """Cancel the inspection, and stop any running job and the mask editor's thread."""
        self._inspection.cancel_event.set()
        self.job_runner.close()
        if self._mask_editor:
            self._mask_editor.close()
