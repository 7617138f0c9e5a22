"""Send tracking events to MLflow in order from a background thread, retrying during outages."""

import json
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from mlflow import MlflowClient
from mlflow.entities import Metric, Param
from mlflow.exceptions import MlflowException

from catalog.runtime.atomic import write_text
from catalog.runtime.errors import is_disk_full
from catalog.runtime.progress import Progress
from catalog.runtime.urls import redact_urls
from cluster.tracking.failures import format_error_cause, is_outage, is_permanent_error

RUN_KEY_TAG, PARENT_RUN_TAG = "eyespot.record", "mlflow.parentRunId"
RETRY_INTERVAL_SECONDS, MAX_ATTEMPTS = 2, 3
TrackingEvent = tuple[str, str, Any]
"""The RunTracker's key, the event kind and a JSON-serialisable payload."""


class MlflowQueue:
    def __init__(
        self, client: MlflowClient, get_experiment_id: Callable[[], str], progress: Progress
    ) -> None:
        """Start the sender thread, which calls `get_experiment_id` until it succeeds."""
        self.client, self._get_experiment_id, self._progress = client, get_experiment_id, progress
        self._experiment_id = ""
        self._first_attempt: Future[None] = Future()
        self.run_ids: dict[str, str] = {}
        """The MLflow run id of each RunTracker key whose run has been created."""
        self._events: deque[TrackingEvent] = deque()
        self._failing_since: float | None = None
        self._reported_outage: bool | None = None
        """Whether the last reported failure was an outage; None if none since the last success."""
        self._closed = threading.Event()
        threading.Thread(target=self._send_events, daemon=True).start()

    def wait_for_connection(self, timeout_seconds: float | None) -> None:
        """Wait for the first request to finish. Re-raise its error, except a timeout or outage."""
        try:
            self._first_attempt.result(timeout_seconds)
        except Exception as error:
            if not self._first_attempt.done():
                self._report_failure(True, f"no response in {timeout_seconds} s")
            elif is_outage(error):
                self._report_failure(True, format_error_cause(error, self.client.tracking_uri))
            else:
                self._closed.set()
                raise

    def enqueue_event(self, key: str, kind: str, payload: Any) -> None:
        self._events.append((key, kind, payload))

    def flush_events(self, timeout_seconds: float) -> bool:
        """Block until the queue is empty. Return False if MLflow fails for `timeout_seconds`."""
        start_time = time.monotonic()
        while self._events:
            if (failure_time := self._failing_since) and time.monotonic() > max(
                failure_time, start_time
            ) + timeout_seconds:
                return False
            time.sleep(0.02)
        return True

    def load_backlog(self, backlog_path: Path) -> None:
        """Enqueue the events that an earlier command saved in `backlog_path`, and delete it."""
        if backlog_path.exists():
            run_ids, events = json.loads(backlog_path.read_bytes())
            self.run_ids |= run_ids
            self._events.extend(map(tuple, events))
            backlog_path.unlink()

    def close(self, backlog_path: Path) -> None:
        """Stop the sender thread and save any unsent events to `backlog_path`."""
        self._closed.set()
        if events := list(self._events):
            with suppress(OSError):
                write_text(backlog_path, json.dumps([self.run_ids, events]))
            self._progress.log_message(
                "MLflow has not received all tracking data. Once it is reachable, repeat the "
                "command to send the remainder. Completed stages are reused."
            )

    def _send_events(self) -> None:
        """Send events until the queue is closed, dropping those that MLflow rejects."""
        try:
            self._experiment_id = self._get_experiment_id()
            self._first_attempt.set_result(None)
        except Exception as error:
            self._first_attempt.set_exception(error)
        attempt_count = 0
        while not self._closed.is_set():
            if not self._events:
                self._closed.wait(0.05)
                continue
            try:
                self._experiment_id = self._experiment_id or self._get_experiment_id()
                self._send_event(*self._events[0])
            except Exception as error:  # Each store and artifact plug-in has its own error types.
                is_unavailable = self._is_unavailable(error)
                cause = format_error_cause(error, self.client.tracking_uri)
                attempt_count += not is_unavailable
                if is_unavailable or (
                    attempt_count < MAX_ATTEMPTS and not is_permanent_error(error)
                ):
                    self._report_failure(is_outage(error), cause)
                    self._closed.wait(RETRY_INTERVAL_SECONDS)
                    continue
                self._progress.log_message(f"MLflow rejected some tracking data: {cause}")
            self._events.popleft()
            self._failing_since, self._reported_outage, attempt_count = None, None, 0

    def _report_failure(self, is_unreachable: bool, cause: str) -> None:
        """Record a failure. Log it once, and again if an outage turns into a rejection."""
        self._failing_since = self._failing_since or time.monotonic()
        if self._reported_outage is None or (self._reported_outage and not is_unreachable):
            self._reported_outage, uri = is_unreachable, redact_urls(self.client.tracking_uri)
            message = f"MLflow is not accepting tracking data, which is queued for retry: {cause}"
            if is_unreachable and not self._experiment_id:
                message = (
                    f"MLflow is unreachable at {uri} ({cause}). Continuing, with tracking data "
                    "queued for retry. If the address is wrong, correct MLFLOW_TRACKING_URI."
                )
            self._progress.log_message(message)

    def _is_unavailable(self, error: Exception) -> bool:
        """Return whether `error` would affect every event, rather than only the current one."""
        # A locked or full SQLite database is still readable, so the probe below would pass.
        if not self._experiment_id or is_disk_full(error) or "OperationalError" in str(error):
            return True
        with suppress(Exception):
            return not self.client.get_experiment(self._experiment_id)
        return True

    def _send_event(self, key: str, kind: str, payload: Any) -> None:
        """Send one event. Idempotent, since a request may succeed and its response be lost."""
        client = self.client
        if kind == "begin":
            self.run_ids[key] = self._create_run(key, *payload)
        elif not (run_id := self.run_ids.get(key)):
            return  # MLflow rejected create_run for `key`; the error is already logged.
        elif kind == "succeed":
            self._supersede_run(run_id, Path(payload))
        elif kind == "settings":
            client.log_batch(run_id, params=[Param(*fields) for fields in payload])
        elif kind == "metrics":
            client.log_batch(run_id, metrics=[Metric(*fields) for fields in payload])
        elif kind == "tag":
            client.set_tag(run_id, *payload)
        elif kind == "picture":
            client.log_image(run_id, np.load(payload), f"{Path(payload).stem}.png")
        elif kind == "folder":
            client.log_artifacts(run_id, payload, Path(payload).name)
        elif kind == "file":
            client.log_artifact(run_id, payload)
        else:
            client.set_terminated(run_id, *payload)

    def _create_run(self, key: str, name: str, parent_key: str, start_time: int) -> str:
        """Create the run for `key` and return its id. After a failure, reuse it if it exists."""
        client, experiment_id = self.client, self._experiment_id
        if self._failing_since and (
            matches := client.search_runs([experiment_id], f"tags.{RUN_KEY_TAG} = '{key}'")
        ):
            return matches[0].info.run_id
        tags = {RUN_KEY_TAG: key} | (
            {PARENT_RUN_TAG: self.run_ids[parent_key]} if parent_key in self.run_ids else {}
        )
        return client.create_run(experiment_id, start_time, tags, name).info.run_id

    def _supersede_run(self, run_id: str, run_id_path: Path) -> None:
        """Terminate the run named in `run_id_path`, which SIGKILL leaves open; store `run_id`."""
        if run_id_path.exists() and (previous_id := run_id_path.read_text()) != run_id:
            try:
                self._terminate_run(previous_id)
            except MlflowException as error:
                # A permanent error means that the run is on another server or was deleted.
                if not is_permanent_error(error):
                    raise
        write_text(run_id_path, run_id)

    def _terminate_run(self, run_id: str) -> None:
        """Mark the run `run_id` and its children as KILLED if they are still RUNNING."""
        client, parent = self.client, self.client.get_run(run_id).info
        children = client.search_runs([parent.experiment_id], f"tags.{PARENT_RUN_TAG} = '{run_id}'")
        for info in (parent, *(child.info for child in children)):
            if info.status == "RUNNING" and info.lifecycle_stage == "active":
                client.set_terminated(info.run_id, "KILLED")
