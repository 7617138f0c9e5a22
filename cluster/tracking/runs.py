"""Track a fit or a sweep as one MLflow run, with a child run per stage or trial."""

import itertools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib import resources
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.system_metrics.system_metrics_monitor import SystemMetricsMonitor

from catalog.runtime.errors import UserError
from catalog.runtime.fingerprints import compute_fingerprint
from catalog.runtime.output_lock import compute_file_digest
from catalog.runtime.progress import Progress
from catalog.sources.directory import OUTPUT_MARKER
from catalog.version import PACKAGES, VERSION
from cluster.tracking.events import RunTracker
from cluster.tracking.failures import format_error_cause
from cluster.tracking.queue import MlflowQueue
from cluster.tracking.registry import build_sqlite_uri, silence_mlflow_logs

DEFAULT_EXPERIMENT_NAME = "eyespot"
FLUSH_TIMEOUT_SECONDS = 30
"""How long a finished command waits for an unreachable server."""
CONNECT_TIMEOUT_SECONDS = 10
"""How long a starting command waits for the server's first response."""
SYSTEM_METRICS_INTERVAL_SECONDS = 10
_URI_HINT = "Check MLFLOW_TRACKING_URI, or unset it to use mlflow.db beside the run."
_CREDENTIALS_HINT = (
    "The server denied access. Check MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or "
    "MLFLOW_TRACKING_TOKEN, and the host in MLFLOW_TRACKING_URI."
)


@contextmanager
def track_run(
    run_directory: Path, progress: Progress, is_remote: bool = False
) -> Iterator[RunTracker]:
    """Yield the tracker of a new MLflow run for `run_directory`, which the caller has locked.

    Events that cannot be sent are saved there for the next command. Raise UserError if MLflow
    rejects the run.
    """
    silence_mlflow_logs()
    uri = os.environ.get("MLFLOW_TRACKING_URI") or build_sqlite_uri(
        run_directory.parent / "mlflow.db"
    )
    if is_remote and uri.startswith("sqlite"):
        progress.log_message(
            "Only the driver writes to MLflow's SQLite file, which is unsafe to share between "
            "machines. For shared tracking, run `mlflow server` and set MLFLOW_TRACKING_URI."
        )
    backlog_path = run_directory / f".unrecorded-{compute_fingerprint(uri)}.json"
    # Without the lock, concurrent fits would both try to create the database's tables.
    lock = (
        FileLock(run_directory.parent / ".mlflow.lock")
        if uri.startswith("sqlite")
        else nullcontext()
    )
    with _translate_errors(uri), lock:
        client = MlflowClient(uri)
        queue = MlflowQueue(
            client, partial(_get_experiment_id, client, uri, run_directory), progress
        )
        queue.wait_for_connection(None if uri.startswith("sqlite") else CONNECT_TIMEOUT_SECONDS)
    flush_timeout = 0
    try:
        queue.load_backlog(backlog_path)
        with RunTracker(queue, run_directory.name) as tracker:
            tracker.supersede_previous_run(run_directory / "tracking.txt")
            tracker.set_tag("eyespot.run", str(run_directory))
            tracker.set_tag("eyespot.version", VERSION)
            tracker.set_tag("eyespot.code", compute_code_fingerprint())
            if queue.flush_events(0) and tracker.key not in queue.run_ids:
                raise UserError(f"MLflow cannot record this run. {_URI_HINT}")
            with _log_system_metrics(tracker, uri):
                yield tracker
        flush_timeout = FLUSH_TIMEOUT_SECONDS
    finally:
        try:
            queue.flush_events(flush_timeout)
        finally:
            queue.close(backlog_path)


@contextmanager
def _translate_errors(uri: str) -> Iterator[None]:
    """Convert an MlflowException in the block to a UserError with a suggested fix."""
    try:
        yield
    except MlflowException as error:
        hint = _CREDENTIALS_HINT if error.get_http_status_code() in (401, 403) else _URI_HINT
        raise UserError(
            f"MLflow cannot record this run: {format_error_cause(error, uri)}\n{hint}"
        ) from None


def compute_code_fingerprint() -> str:
    """Return a fingerprint of the source files, since code on a cluster has no git history."""
    roots = [Path(str(resources.files(name))) for name in PACKAGES]
    return compute_fingerprint(
        [compute_file_digest(path) for root in roots for path in sorted(root.rglob("*.py"))]
    )


@contextmanager
def _log_system_metrics(tracker: RunTracker, uri: str) -> Iterator[None]:
    """Log system metrics to `tracker` from a background thread during the block.

    MLflow's monitor stops permanently at its first failed request, so it is used only to measure.
    """
    monitor, stop_event = SystemMetricsMonitor(tracker.key, tracking_uri=uri), threading.Event()

    def poll_metrics() -> None:
        for step in itertools.count():
            monitor.collect_metrics()
            values = monitor.aggregate_metrics()
            tracker.log_metrics({f"system/{name}": values[name] for name in values}, step)
            for collector in monitor.monitors:
                collector.clear_metrics()
            if stop_event.wait(SYSTEM_METRICS_INTERVAL_SECONDS):
                return

    (thread := threading.Thread(target=poll_metrics, daemon=True)).start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


def _get_experiment_id(client: MlflowClient, uri: str, run_directory: Path) -> str:
    """Return the id of the MLflow experiment, creating it if necessary."""
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or DEFAULT_EXPERIMENT_NAME
    experiment = client.get_experiment_by_name(name)
    if not uri.startswith("sqlite") or (experiment and os.environ.get("MLFLOW_TRACKING_URI")):
        return experiment.experiment_id if experiment else client.create_experiment(name)
    # By default, a database without a server stores artifacts in the working directory.
    artifacts = run_directory.parent / "mlflow-artifacts"
    artifacts.mkdir(exist_ok=True)
    (artifacts / OUTPUT_MARKER).touch()
    # An experiment's artifact location is immutable, so a moved database needs a new one.
    expected = (artifact_uri := artifacts.as_uri()), "active"
    if experiment and (experiment.artifact_location, experiment.lifecycle_stage) != expected:
        name = f"{name} in {run_directory.parent}"
        experiment = client.get_experiment_by_name(name)
    return experiment.experiment_id if experiment else client.create_experiment(name, artifact_uri)
