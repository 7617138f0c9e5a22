"""The installed command on a real two-node Ray cluster, with a real MLflow server."""

import csv
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
import pytest
from mlflow import MlflowClient, pyfunc

import eyespot
from benchmarks.harness import loopback
from s3_server import build_tar, start_s3_server
from trainers.log import TrainingLog


@pytest.fixture(scope="module")
def ray_cluster():
    # The nodes inherit the S3 server's endpoint, so no s3:// URL in a job can reach AWS.
    with start_s3_server(), loopback.start_cluster(enable_job_api=True) as started_cluster:
        yield started_cluster


def start_command(ray_cluster, command, *arguments, cwd=None, **variables):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(
        [command, *arguments], env=ray_cluster.environment | variables, cwd=cwd, **pipes
    )


def wait_for_output(process):
    return process.communicate(timeout=600)[0], process.returncode


@pytest.mark.long
def test_submitted_fit_survives_node_failure_and_mlflow_outage(
    ray_cluster, command, paths, tiny, local_backbone, model, tmp_path, monkeypatch
):
    """Fit 30 unlabelled images from ladder.init, with guide weights that only the driver has."""
    (image_directory := tmp_path / "my 'thirty'; $images").mkdir()
    images = [Path(shutil.copy(path, image_directory)) for path in paths[:30]]
    (tmp_path / "cluster.py").write_text("raise SystemExit('the wrong module')")
    settings = {key: tiny[key] for key in tiny.keys() - {"ladder.size", "ladder.widths"}}
    settings |= {"ladder.steps": 100, "gan.steps": 100, "backbone.name": local_backbone}
    settings |= {"ladder.guide": shutil.copytree(local_backbone, tmp_path / "guide")}
    settings |= {"ladder.init": model.directory, "ladder.learning_rate": 1e-4}
    settings |= {"loop.checkpoint_every": 25, "ladder.trial_steps": 0}
    settings |= {"gan.architecture": "projected"}
    fit_arguments = ["fit", image_directory.name, "--out=my rün", "--workers=2"]
    fit_arguments += ["--register=moths@best"]
    fit_arguments += [f"--set={key}={value}" for key, value in settings.items()]
    submit_arguments, port = ["submit", "--address", ray_cluster.url], loopback.find_free_port()
    run = tmp_path / "my rün"

    with loopback.start_mlflow_server(tmp_path, port) as uri:
        arguments = [*submit_arguments, "--detach", "--", *fit_arguments]
        output, _ = wait_for_output(
            start_command(ray_cluster, command, *arguments, cwd=tmp_path, MLFLOW_TRACKING_URI=uri)
        )
        job_id = next(line for line in output.splitlines() if line.startswith("raysubmit_"))
        attached_process = start_command(
            ray_cluster, command, *submit_arguments, "--attach", job_id
        )
        loopback.wait_until(
            lambda: TrainingLog(run / "gan").read_entries() or attached_process.poll() is not None
        )
    loopback.wait_until(
        lambda: TrainingLog(run / "finetune").checkpoint_path.exists() or attached_process.poll()
    )
    loopback.kill_process_tree(ray_cluster.processes[1])
    with loopback.start_mlflow_server(tmp_path, port):
        log, exit_code = wait_for_output(attached_process)
        assert exit_code == 0, log
        assert "Starting 2 workers" in log and "Starting 1 worker " in log
        assert "not accepting tracking data, which is queued for retry" in log
        assert "Traceback" not in log

        client = MlflowClient(uri)
        mlflow_runs = client.search_runs([client.get_experiment_by_name("eyespot").experiment_id])
        runs = {mlflow_run.info.run_name: mlflow_run for mlflow_run in mlflow_runs}
        assert len(runs) == len(mlflow_runs)
        assert {mlflow_run.info.status for mlflow_run in mlflow_runs} == {"FINISHED"}
        assert len(runs["gan"].data.tags["eyespot.nodes"].split()) == 2
        history = client.get_metric_history(runs["finetune"].info.run_id, "guide")
        assert [metric.step for metric in history] == [25, 50, 75, 100]

        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setattr("sys.path", [*sys.path])
        fitted_model = eyespot.load("models:/moths@best")
        pyfunc_model = pyfunc.load_model("models:/moths@best")
        arguments = ["serve", "models:/moths@best", "--port=0", f"--address={ray_cluster.address}"]
        with start_command(ray_cluster, command, *arguments, MLFLOW_TRACKING_URI=uri) as server:
            try:
                url = re.search(r"http://[\d.:]+", line := server.stdout.readline())
                assert url, line
                files = {"images": images[0].read_bytes()}
                response = httpx.post(
                    f"{url[0]}/v1/encode", files=files, trust_env=False, timeout=60
                )
            finally:
                server.terminate()

    np.testing.assert_allclose(response.json()["codes"], fitted_model.encode(images[0]), atol=1e-5)
    table = pyfunc_model.predict(pd.DataFrame({"image": [path.read_bytes() for path in images]}))
    codes = fitted_model.collection.arrays["codes"]
    np.testing.assert_allclose(table.iloc[:, :40], codes.reshape(30, 40), atol=1e-4)
    np.testing.assert_allclose(table[fitted_model.labels], fitted_model.classify(images), atol=1e-5)
    assert pyfunc_model.metadata.get_output_schema().input_names() == list(table.columns)

    initial_images, finetuned_images = (
        version.decode(version.encode(images)) for version in (model, fitted_model)
    )
    assert np.square(finetuned_images - initial_images).mean() < 0.2 * initial_images.var(0).mean()
    assert len(fitted_model.labels) > 1
    assert all(label.startswith("category ") for label in fitted_model.labels)
    hit = fitted_model.search(images[0], 1, with_labels=[fitted_model.labels[-1]])[0]
    assert hit.columns["category"] == fitted_model.labels[-1]
    assert str(local_backbone) not in (run / "model" / "manifest.json").read_text()


@pytest.mark.parametrize("as_job", [False, True])
def test_cluster_encoding_matches_local_encoding(
    ray_cluster, command, run, model, specimens, tmp_path, as_job
):
    """A job reads the image directory. Otherwise the nodes list and read tar shards."""
    files = [(path.name, path.read_bytes()) for path in sorted(specimens[0].iterdir())]
    for start in (0, 100):
        (tmp_path / f"{start:03}.tar").write_bytes(build_tar(files[start : start + 100]))
    arguments = ["encode", run, specimens[0] if as_job else tmp_path, "--out", tmp_path / "a.csv"]
    if as_job:
        ray_command = [loopback.BIN_DIRECTORY / "ray", "job", "submit"]
        command_line = [*ray_command, "--address", ray_cluster.url, "--", "eyespot", *arguments]
    else:
        command_line = [command, *arguments, "--address", ray_cluster.address]
    log, exit_code = wait_for_output(start_command(ray_cluster, *command_line))
    assert exit_code == 0 and "Skipped moth0004b.png" in log, log
    _, *rows = csv.reader((tmp_path / "a.csv").read_text("utf-8-sig").splitlines())
    assert [row[0] for row in rows] == model.collection.items.files
    codes = np.array([row[1:41] for row in rows], float).reshape(-1, 4, 10)
    np.testing.assert_allclose(codes, model.collection.arrays["codes"], atol=1e-3)


def test_invalid_cluster_request_exits_with_message(ray_cluster, command, specimens, tmp_path):
    start_eyespot = partial(start_command, ray_cluster, command)
    submit_fit = partial(start_eyespot, "submit", "--address", ray_cluster.url, "--", "fit")
    images, output_options = specimens[0], ["--out", tmp_path / "run"]
    gpu_options = ["--out", tmp_path / "b", "--device=cuda", "--address", ray_cluster.address]
    secret_url = "s3://key:secret@photos"
    processes_by_message = {
        "4 workers with 1 core each cannot run": submit_fit(images, *output_options, "--workers=4"),
        "and 0 GPUs": start_eyespot("fit", images, *gpu_options),
        "The URL s3://photos contains credentials": submit_fit(secret_url, *output_options),
        "RAY_AUTH_TOKEN": submit_fit(images, *output_options, RAY_AUTH_TOKEN="wrong"),
    }
    for message, process in processes_by_message.items():
        log, exit_code = wait_for_output(process)
        assert exit_code == 2 and message in log and "Traceback" not in log, log
