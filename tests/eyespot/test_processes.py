"""The installed command as a process: signals, resuming, orphan processes and open sockets."""

import os
import shutil
import signal
import subprocess
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import groupby
from threading import Event

import httpx
import psutil
import pytest
from mlflow import MlflowClient

import eyespot
from catalog.runtime.output_lock import compute_file_digest
from cluster.tracking.registry import MODEL_DATA_PATH
from serving.collection.manifest import verify_manifest, write_manifest
from serving.model.manifest import ENCODER_GRAPH, FITTED_DIGESTS_FILE, ModelManifest
from trainers.log import TrainingLog


def find_marked_processes(marker):
    """Return every live process with TEST_MARK=`marker`, including reparented ones."""
    processes = psutil.process_iter(["environ"])
    return [
        process
        for process in processes
        if (process.info["environ"] or {}).get("TEST_MARK") == marker
    ]


def get_socket_hosts(marker):
    sockets = [
        socket for process in find_marked_processes(marker) for socket in process.net_connections()
    ]
    return {address.ip for socket in sockets for address in (socket.laddr, socket.raddr) if address}


@contextmanager
def start_process(arguments, directory):
    """Run `arguments` beside a cluster.py and index/ that fail on import; assert no orphans."""
    (directory / "index").mkdir(exist_ok=True)
    for name in ("cluster.py", "index/__init__.py"):
        (directory / name).write_text("raise SystemExit('imported a shadowing module')")
    marker = uuid.uuid4().hex
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    environment |= {
        "TEST_MARK": marker,
        "SPT_NOENV": "1",
        "XDG_CACHE_HOME": str(directory / "cache"),
    }
    with subprocess.Popen(
        arguments, cwd=directory, env=environment, start_new_session=True, **pipes
    ) as process:
        try:
            yield process, marker
            _, alive = psutil.wait_procs(find_marked_processes(marker), timeout=10)
            assert not alive
        finally:
            for orphan in find_marked_processes(marker):
                orphan.kill()


LOOPBACK_ADDRESSES = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


@pytest.mark.long
def test_fit_stops_cleanly_on_sigint_and_resumes(command, specimens, tiny, tmp_path):
    settings = tiny | {"gan.enabled": False, "ladder.steps": 300, "loop.checkpoint_every": 25}
    arguments = [command, "fit", specimens[0], "--out", "run"]
    arguments += [f"--set={key}={value}" for key, value in settings.items()]
    log = TrainingLog(tmp_path / "run" / "finetune")
    with start_process(arguments, tmp_path) as (process, marker):
        deadline = time.monotonic() + 300
        while (
            len(log.read_entries()) < 2 and process.poll() is None and time.monotonic() < deadline
        ):
            time.sleep(0.05)
        assert len(find_marked_processes(marker)) > 3
        assert get_socket_hosts(marker) <= LOOPBACK_ADDRESSES
        os.killpg(process.pid, signal.SIGINT)
        _, stderr = process.communicate(timeout=120)
    assert process.returncode == 130
    assert "Traceback" not in stderr and "OOM" not in stderr
    assert not (tmp_path / "run" / "model").exists()

    with start_process(arguments, tmp_path) as (process, marker):
        stdout, stderr = process.communicate(timeout=400)
    assert process.returncode == 0, stderr
    assert "finetune: resuming from step" in stderr
    assert "run/report/index.html" in stdout.splitlines()[-1]
    assert [entry["step"] for entry in log.read_entries()] == list(range(25, 301, 25))
    client = MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("eyespot").experiment_id])
    assert {run.info.status for run in runs} == {"KILLED", "FINISHED"}


def wait_until(condition):
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if condition():
                return
        time.sleep(0.1)
    raise TimeoutError


@pytest.mark.long
@pytest.mark.parametrize("name", ["raylet", "gcs_server"])
def test_fit_exits_promptly_when_ray_dies(name, command, specimens, tiny, tmp_path):
    settings = tiny | {"gan.enabled": False, "ladder.steps": 100_000, "loop.checkpoint_every": 25}
    arguments = [command, "fit", specimens[0], "--out", "run"]
    arguments += [f"--set={key}={value}" for key, value in settings.items()]
    log = TrainingLog(tmp_path / "run" / "finetune")
    with start_process(arguments, tmp_path) as (process, marker):
        while not log.read_entries() and process.poll() is None:
            time.sleep(0.1)
        [target] = [child for child in find_marked_processes(marker) if child.name() == name]
        target.kill()
        _, stderr = process.communicate(timeout=60)
    assert process.returncode == 2, stderr
    assert f"Ray's {name} process exited" in stderr and "Traceback" not in stderr


@pytest.mark.long
def test_serve_exits_promptly_when_the_raylet_dies(command, run, tmp_path):
    with start_process([command, "serve", run, "--port", "0"], tmp_path) as (process, marker):
        assert process.stdout.readline().startswith("Serving at")
        [raylet] = [child for child in find_marked_processes(marker) if child.name() == "raylet"]
        raylet.kill()
        _, stderr = process.communicate(timeout=60)
    assert process.returncode == 2 and "Ray's raylet process exited" in stderr


@contextmanager
def send_requests_continuously(send_request):
    """Call `send_request` repeatedly in a thread, and re-raise its first error on exit."""
    responses, stop_event = [], Event()

    def send_until_stopped():
        while not stop_event.wait(0.01):
            responses.append(send_request())

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(send_until_stopped)
        try:
            yield responses
        finally:
            stop_event.set()
        future.result()


@pytest.mark.long
def test_serve_follows_an_alias_on_loopback_and_stops_cleanly(command, run, paths, tmp_path):
    registry = MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    registry.create_registered_model("moths")
    for version_number in "123":
        directory = shutil.copytree(run / "model", tmp_path / version_number / MODEL_DATA_PATH)
        (directory / FITTED_DIGESTS_FILE).write_text(version_number)
        manifest = verify_manifest(run / "model", ModelManifest)
        manifest.checksums[FITTED_DIGESTS_FILE] = compute_file_digest(
            directory / FITTED_DIGESTS_FILE
        )
        write_manifest(directory, manifest)
        registry.create_model_version("moths", str(tmp_path / version_number))
    (tmp_path / "3" / MODEL_DATA_PATH / ENCODER_GRAPH).write_bytes(b"broken")
    first_version, second_version = (
        eyespot.load(tmp_path / version_number / MODEL_DATA_PATH).version for version_number in "12"
    )
    registry.set_registered_model_alias("moths", "best", "1")
    arguments = [command, "serve", "models:/moths@best", "--port", "0", "--collection", "items"]
    with start_process(arguments, tmp_path) as (process, marker):
        address = process.stdout.readline().split()[2].rstrip(",")
        client = httpx.Client(base_url=f"{address}/v1", trust_env=False, timeout=60)

        def get_serving_version():
            response = client.post("classify", files={"images": paths[0].read_bytes()})
            return response.raise_for_status().json()["model"]

        assert get_serving_version() == first_version
        assert get_socket_hosts(marker) <= LOOPBACK_ADDRESSES
        (replica,) = (
            child
            for child in find_marked_processes(marker)
            if "ServeReplica" in "".join(child.cmdline())
        )
        replica.kill()
        replica.wait()
        wait_until(lambda: get_serving_version() == first_version)
        with send_requests_continuously(get_serving_version) as versions:
            local_model = eyespot.load(
                tmp_path / "1" / MODEL_DATA_PATH, collection=tmp_path / "items"
            )
            local_model.index.remove(local_model.collection.ids[0])
            wait_until(lambda: client.get("model").json()["items"] == 159)
            registry.set_registered_model_alias("moths", "best", "2")
            wait_until(lambda: get_serving_version() == second_version)
            assert "other models" in client.get("model").json()["warnings"][0]
            registry.set_registered_model_alias("moths", "best", "3")
            wait_until(lambda: ENCODER_GRAPH in str(client.get("model").json()["warnings"]))
        assert [version for version, _ in groupby(versions)] == [first_version, second_version]
        process.terminate()
        _, stderr = process.communicate(timeout=120)
    assert (process.returncode, stderr) == (0, "")
