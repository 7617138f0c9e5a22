"""Run a multi-node Ray cluster and an MLflow server on loopback, with no external traffic."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

import cluster  # noqa: F401, imported to disable telemetry

BIN_DIRECTORY = Path(sys.executable).parent
HOST = "127.0.0.1"
RAY_LAUNCH_SCRIPT = """
import types
from ray.scripts import scripts
allowed = vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True}
scripts.ray_constants = types.SimpleNamespace(**allowed)
scripts.main()
"""
"""Ray's CLI, patched because the setting that keeps Ray on loopback also rejects a second node."""


def find_free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def wait_until(
    condition: Callable[[], object], timeout_seconds: float = 240, poll_seconds: float = 0.05
) -> None:
    """Poll `condition` until it is true. Raise TimeoutError after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"The condition was not met within {timeout_seconds} seconds.")
        time.sleep(poll_seconds)


def is_responding(url: str) -> bool:
    """Return whether a GET of `url` returns a status below 500."""
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).status_code < 500
    return False


def list_process_tree(process: subprocess.Popen) -> list[psutil.Process]:
    """Return `process` and its descendants, or [] if it has exited."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        return [parent, *parent.children(recursive=True)]
    return []


def kill_process_tree(process: subprocess.Popen) -> None:
    """Send SIGKILL to `process` and its descendants."""
    for member in list_process_tree(process) if process.poll() is None else []:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


class LoopbackCluster:
    """A Ray cluster whose nodes are local subprocesses."""

    def __init__(self, home_directory: Path, enable_job_api: bool) -> None:
        self._home_directory = home_directory
        self._enable_job_api = enable_job_api
        self._node_count = 0
        self.processes: list[subprocess.Popen] = []
        # The first port stays bound, or the system could return it again for the second.
        with socket.create_server((HOST, 0)) as listener:
            self._port, self._dashboard_port = listener.getsockname()[1], find_free_port()
        self.address, self.url = f"{HOST}:{self._port}", f"http://{HOST}:{self._dashboard_port}"
        # Ray probes cloud metadata addresses unless it finds this file in its home.
        (home_directory / "ray_bootstrap_config.yaml").write_text("{}")
        self.environment = os.environ | {
            "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface")),
            "HOME": str(home_directory),
            "PATH": f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}",
            "GLOO_SOCKET_IFNAME": "lo",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_worker_niceness": "0",
        }
        """The environment variables of the nodes and of commands that connect to them."""

    def add_node(self, cpu_count: int) -> None:
        """Start a node; the first is the head. Raise RuntimeError with its log if it exits."""
        command = [sys.executable, "-c", RAY_LAUNCH_SCRIPT, "start", "--block"]
        command += [f"--num-cpus={cpu_count}"]
        command += [f"--node-ip-address={HOST}", f"--object-store-memory={2**28}"]
        command += [f"--dashboard-agent-listen-port={find_free_port()}"]
        command += ["--min-worker-port=0", "--max-worker-port=0"]
        if self.processes:
            command.append(f"--address={self.address}")
        else:
            command += ["--head", f"--port={self._port}"]
            command += [f"--temp-dir={self._home_directory / 'ray'}"]
            command += [f"--include-dashboard={self._enable_job_api}"]
            command += [f"--dashboard-port={self._dashboard_port}", f"--dashboard-host={HOST}"]
        self._node_count += 1
        log_path = self._home_directory / f"node-{self._node_count}.log"
        with log_path.open("w") as file:
            environment = self.environment | {"PYTHONUNBUFFERED": "1"}
            process = subprocess.Popen(
                command, env=environment, cwd=self._home_directory, stdout=file, stderr=file
            )
        self.processes.append(process)
        wait_until(lambda: "block forever" in log_path.read_text() or process.poll() is not None)
        if process.poll() is not None:
            raise RuntimeError(log_path.read_text())


@contextmanager
def start_cluster(
    cpu_counts: Sequence[int] = (1, 1), enable_job_api: bool = False
) -> Iterator[LoopbackCluster]:
    """Run one node per entry of `cpu_counts`. `enable_job_api` starts the dashboard's job API."""
    with tempfile.TemporaryDirectory(prefix="nodes-", ignore_cleanup_errors=True) as home_directory:
        ray_cluster = LoopbackCluster(Path(home_directory), enable_job_api)
        try:
            for cpu_count in cpu_counts:
                ray_cluster.add_node(cpu_count)
            yield ray_cluster
        finally:
            for process in ray_cluster.processes:
                kill_process_tree(process)


@contextmanager
def start_mlflow_server(directory: Path, port: int) -> Iterator[str]:
    """Yield the URL of an MLflow server, which is killed when the context exits.

    A later server with the same `directory` and `port` resumes from the same state.
    """
    command = [BIN_DIRECTORY / "mlflow", "server", f"--host={HOST}", f"--port={port}"]
    command += ["--workers=1", f"--backend-store-uri=sqlite:///{directory}/server.db"]
    command += [f"--artifacts-destination={directory}/artifacts"]
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with (directory / "server.log").open("a") as log_file:
        process = subprocess.Popen(
            command, env=environment, cwd=directory, stdout=log_file, stderr=log_file
        )
    try:
        wait_until(lambda: is_responding(f"http://{HOST}:{port}/health"), poll_seconds=0.2)
        yield f"http://{HOST}:{port}"
    finally:
        kill_process_tree(process)
