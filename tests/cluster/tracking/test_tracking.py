"""MLflow tracking in a relocatable SQLite database, and on an unreliable server."""

import socket
import sqlite3
import threading
from contextlib import ExitStack, closing, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

from benchmarks.harness import loopback
from catalog.runtime.errors import UserError
from catalog.runtime.progress import NullProgress
from cluster.tracking.runs import track_run


@pytest.mark.parametrize("name", ["moved", "50% ñ #1?"])
def test_artifacts_follow_moved_directory(name, tmp_path):
    (tmp_path / "first" / "run").mkdir(parents=True)
    with track_run(tmp_path / "first" / "run", NullProgress()):
        pass
    moved_directory = (tmp_path / "first").rename(tmp_path / name)
    np.save(moved_directory / "samples.npy", np.zeros((4, 4, 3), np.uint8))
    with track_run(moved_directory / "run", NullProgress()) as tracker:
        tracker.log_image(moved_directory / "samples.npy")
    assert len(list(moved_directory.rglob("samples.png"))) == 1
    assert list(tmp_path.iterdir()) == [moved_directory]


def test_unsent_events_are_sent_by_next_command(tmp_path, monkeypatch):
    monkeypatch.setattr("cluster.tracking.runs.FLUSH_TIMEOUT_SECONDS", 0.5)
    (run := tmp_path / "run").mkdir()
    with track_run(run, NullProgress()) as tracker:
        tracker.queue.flush_events(60)

        def raise_connection_error(*arguments, **keywords):
            raise ConnectionError

        for request in ("log_batch", "get_experiment"):
            monkeypatch.setattr(tracker.queue.client, request, raise_connection_error)
        with tracker.start_child_run("stage") as child:
            child.log_curves([{"step": 1, "loss": 3.0}, {"step": 2, "loss": 2.0}])
            child.log_curves([{"step": 2, "loss": 2.0}, {"step": 3, "loss": 1.0}])
    with track_run(run, NullProgress()) as next_tracker:
        client = next_tracker.queue.client
    runs = client.search_runs([client.get_experiment_by_name("eyespot").experiment_id])
    assert [mlflow_run.info.status for mlflow_run in runs] == ["FINISHED"] * 3
    history = client.get_metric_history(next_tracker.queue.run_ids[child.key], "loss")
    assert [(metric.step, metric.value) for metric in history] == [(1, 3), (2, 2), (3, 1)]


def test_failed_artifact_upload_does_not_block_queue(tmp_path, monkeypatch):
    monkeypatch.setattr("cluster.tracking.queue.RETRY_INTERVAL_SECONDS", 0)
    (run := tmp_path / "run").mkdir()
    with track_run(run, NullProgress()) as tracker:
        client = tracker.queue.client
        monkeypatch.setattr(client, "log_artifacts", lambda *_: __import__("no_such_plugin"))
        tracker.log_artifact(run)
    assert client.get_run(tracker.queue.run_ids[tracker.key]).info.status == "FINISHED"


class RecordingProgress(NullProgress):
    def __init__(self):
        self.messages = []

    def log_message(self, text):
        self.messages.append(text)


@pytest.fixture
def port(monkeypatch):
    """Point MLFLOW_TRACKING_URI at a port on which nothing listens yet, and return the port."""
    free_port = loopback.find_free_port()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:password@{loopback.HOST}:{free_port}")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setattr("cluster.tracking.runs.FLUSH_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr("cluster.tracking.queue.RETRY_INTERVAL_SECONDS", 0.1)
    return free_port


@contextmanager
def serve_status(port, status):
    """Respond to every GET on `port` with `status` and an HTML body, as a proxy may."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(b"<html>")

    with HTTPServer((loopback.HOST, port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


@pytest.mark.long
def test_run_starts_without_server_and_sends_backlog_later(tmp_path, port):
    progress = RecordingProgress()
    with track_run(tmp_path, progress) as first, first.start_child_run("stage") as stage:
        stage.log_curves([{"step": 1, "loss": 3.0}])
    assert "is unreachable" in progress.messages[0] and "repeat the command" in progress.messages[1]
    with ExitStack() as stack, track_run(tmp_path, progress) as second:
        second.log_params({"seed": 1})
        stack.enter_context(loopback.start_mlflow_server(tmp_path, port))
        assert second.queue.flush_events(60)
    assert len(progress.messages) == 3
    run_ids = second.queue.run_ids
    assert (tmp_path / "tracking.txt").read_text() == run_ids[second.key]
    with closing(sqlite3.connect(tmp_path / "server.db")) as database:
        runs = database.execute("select run_uuid, status from runs").fetchall()
        losses = database.execute("select run_uuid, value from metrics where key = 'loss'")
        assert losses.fetchall() == [(run_ids[stage.key], 3)]
    assert sorted(runs) == sorted(
        (run_ids[tracker.key], "FINISHED") for tracker in (first, stage, second)
    )


@pytest.mark.parametrize("server", ["closed", "unresponsive", "proxy_503"])
def test_startup_outage_is_reported_and_backlog_saved(tmp_path, port, monkeypatch, server):
    monkeypatch.setattr("cluster.tracking.runs.CONNECT_TIMEOUT_SECONDS", 0.5)
    with ExitStack() as stack:
        if server == "unresponsive":
            stack.enter_context(socket.create_server((loopback.HOST, port)))
        elif server != "closed":
            stack.enter_context(serve_status(port, 503))
        with track_run(tmp_path, progress := RecordingProgress()) as tracker:
            tracker.set_tag("key", "value")
            assert f"is unreachable at http://{loopback.HOST}:{port} " in progress.messages[0]
    [backlog] = (path.read_text() for path in tmp_path.iterdir())
    assert '["key", "value"]' in backlog and "password" not in backlog + str(progress.messages)


@pytest.mark.parametrize(
    ("status", "message"),
    [(401, "401.*\n.*PASSWORD"), (404, "404.*\n.*_URI"), (200, "JSON.*\n.*_URI")],
)
def test_auth_error_or_non_mlflow_server_aborts_start(tmp_path, port, status, message):
    with (
        serve_status(port, status),
        pytest.raises(UserError, match=message),
        track_run(tmp_path, NullProgress()),
    ):
        pass
    assert not list(tmp_path.iterdir())


def test_unknown_host_aborts_start(tmp_path, port, monkeypatch):
    def raise_unknown_host(*arguments):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", raise_unknown_host)
    with pytest.raises(UserError, match=r"not known\n.*_URI"), track_run(tmp_path, NullProgress()):
        pass


def test_auth_error_after_outage_is_reported(tmp_path, port):
    with track_run(tmp_path, progress := RecordingProgress()), serve_status(port, 401):
        loopback.wait_until(lambda: "401" in progress.messages[-1], 10)
    assert list(tmp_path.glob(".unrecorded-*"))
