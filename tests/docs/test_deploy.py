"""Static checks of deploy/ that need no container engine, cluster or download."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import ray
import yaml
from mlflow.cli import server
from ray.scripts.scripts import start
from ray.serve.schema import ServeDeploySchema

from catalog.version import PACKAGES

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
SERVICES = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
SPECS = {
    path.stem: yaml.safe_load(path.read_text())["spec"]
    for path in DEPLOY.glob("kubernetes/ray*.yaml")
}
CLUSTERS = {
    "raycluster": SPECS["raycluster"],
    "rayjob": SPECS["rayjob"]["rayClusterSpec"],
    "rayservice": SPECS["rayservice"]["rayClusterConfig"],
}


@pytest.mark.parametrize("name", CLUSTERS)
def test_pods_have_token_auth_probes_limits_and_shared_volume(name):
    cluster = CLUSTERS[name]
    claim, _ = yaml.safe_load_all((DEPLOY / "kubernetes" / "shared.yaml").read_text())
    assert (cluster["rayVersion"], cluster["authOptions"]) == (ray.__version__, {"mode": "token"})
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        start.make_context("start", [f"--{k}={v}" for k, v in group["rayStartParams"].items()])
        pod = group["template"]["spec"]
        [container], [volume] = pod["containers"], pod["volumes"]
        assert volume["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
        assert container["volumeMounts"] == [{"name": volume["name"], "mountPath": "/shared"}]
        assert container["resources"]["limits"].keys() >= {"cpu", "memory"}
        assert container.keys() >= {"livenessProbe", "readinessProbe"}
        assert all("valueFrom" in variable for variable in container.get("env", ()))


def test_ray_serve_config_is_valid_and_builds(monkeypatch):
    from ray._common.utils import import_attr
    from ray.serve._private.api import call_user_app_builder_with_args_if_necessary as build

    monkeypatch.setenv("EYESPOT_TOKEN", "secret")
    config = ServeDeploySchema(**yaml.safe_load(SPECS["rayservice"]["serveConfigV2"]))
    [application] = config.applications
    assert isinstance(
        build(import_attr(application.import_path), application.args), ray.serve.Application
    )


def test_deployment_commands_parse(parse_command):
    prefix, command = SPECS["rayjob"]["entrypoint"].split(" eyespot ", 1)
    assert prefix == "env -u OMP_NUM_THREADS"
    parse_command(f"eyespot {command}")
    parse_command(SERVICES["serve"]["command"])
    for name, program in {"head": start, "worker": start, "mlflow": server}.items():
        program.make_context(name, shlex.split(SERVICES[name]["command"])[2:])
    assert subprocess.run(["bash", "-n", DEPLOY / "fit.sbatch"]).returncode == 0


def test_workflow_commands_parse(parse_command):
    [job] = yaml.safe_load((ROOT / ".github/workflows/systems.yml").read_text())["jobs"].values()
    lines = [line for step in job["steps"] for line in step.get("run", "").splitlines()]
    assert len([parse_command(line) for line in lines if line.startswith("eyespot")]) > 5


def test_compose_publishes_on_loopback_and_hardcodes_no_token():
    for service in SERVICES.values():
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", ()))
        for name, value in service["environment"].items():
            assert "TOKEN" not in name or value.startswith(f"${{{name}:?")


@pytest.mark.parametrize("file", ["Dockerfile.cpu", "Dockerfile.gpu", "fit.sbatch"])
def test_ray_environment_has_token_auth_and_local_telemetry_settings(file):
    script = "import os, cluster; print(*(f'{k}={v}' for k, v in os.environ.items()))"
    environment = subprocess.check_output(
        [sys.executable, "-c", script], env={"PATH": os.defpath}, text=True
    )
    variables = re.findall(r"\w*(?:TELEMETRY|USAGE|TRACK|CATALOG)\w*=\S*", environment)
    text = (DEPLOY / file).read_text().replace('""', "")
    assert len(variables) >= 6
    assert {*variables, "RAY_AUTH_MODE=token"} <= set(text.split())
    assert "ray_bootstrap_config.yaml" in text


def test_dockerignore_includes_every_package():
    assert {f"!{name}" for name in PACKAGES} <= set((ROOT / ".dockerignore").read_text().split())
