"""Log the parameters, metrics and artifacts of a fit, stage or trial as queued MLflow events."""

import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cluster.tracking.queue import MlflowQueue

MAX_VALUE_LENGTH = 6000


class RunTracker:
    """Logs to one MLflow run through `queue`. Without a queue, every method is a no-op."""

    def __init__(
        self, queue: MlflowQueue | None = None, name: str = "", parent_key: str = ""
    ) -> None:
        self.queue, self.key, self._last_step = queue, uuid.uuid4().hex, -1
        self._post_event("begin", (name, parent_key, _get_time_ms()))

    def _post_event(self, kind: str, payload: Any) -> None:
        """Enqueue an event. `kind` is stored in backlog files, so its values must not change."""
        if self.queue:
            self.queue.enqueue_event(self.key, kind, payload)

    def log_params(self, values: Mapping[str, object]) -> None:
        if values:
            self._post_event(
                "settings", [(key, str(values[key])[:MAX_VALUE_LENGTH]) for key in values]
            )

    def log_curves(self, entries: list[dict[str, float]]) -> None:
        """Log the entries whose steps have not been logged yet."""
        for entry in entries:
            if (step := int(entry["step"])) > self._last_step:
                self.log_metrics({key: entry[key] for key in entry if key != "step"}, step)
                self._last_step = step

    def log_metrics(self, values: Mapping[str, float], step: int) -> None:
        if values:
            self._post_event(
                "metrics", [(key, float(values[key]), _get_time_ms(), step) for key in values]
            )

    def log_scores(self, values: Mapping[str, float]) -> None:
        """Log `values` as metrics at the step after the last one logged."""
        self.log_curves([{"step": self._last_step + 1, **values}])

    def log_image(self, path: Path) -> None:
        """Log the array in the .npy file at `path` as a PNG image."""
        self._post_event("picture", str(path))

    def log_artifact(self, path: Path) -> None:
        self._post_event("folder" if path.is_dir() else "file", str(path))

    def set_tag(self, name: str, value: str) -> None:
        self._post_event("tag", (name, value[:MAX_VALUE_LENGTH]))

    def supersede_previous_run(self, run_id_path: Path) -> None:
        """Terminate the run named in `run_id_path` if still open, and store this run's id there."""
        self._post_event("succeed", str(run_id_path))

    def start_child_run(self, name: str) -> RunTracker:
        return RunTracker(self.queue, name, self.key)

    def end_run(self, status: str) -> None:
        """End the run with an MLflow `status`: FINISHED, FAILED or KILLED."""
        self._post_event("end", (status, _get_time_ms()))

    def __enter__(self) -> RunTracker:
        return self

    def __exit__(self, error_type: type | None, *exc_info: object) -> None:
        error_status = "KILLED" if error_type is KeyboardInterrupt else "FAILED"
        self.end_run(error_status if error_type else "FINISHED")


def _get_time_ms() -> int:
    return int(time.time() * 1000)
