"""Check that every node has the driver's package versions and can access its directories."""

import platform
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from catalog.runtime.atomic import PARTIAL_PREFIX
from catalog.runtime.cache import get_cache_directory
from catalog.runtime.errors import UserError, get_first_line
from cluster.ray.capacity import list_live_nodes

PROBE_TIMEOUT_SECONDS = 120
COMPARED_PACKAGES = ("ray", "torch")
SHARED_STORAGE_HINT = "Keep images and runs in a directory that every node mounts at the same path."


@dataclass(frozen=True)
class NodeReport:
    """A node's package versions, the paths it cannot find, and its write error or ""."""

    versions: dict[str, str]
    missing_paths: list[Path]
    write_error: str


def probe_node(marker_path: Path | None, input_paths: Sequence[Path]) -> NodeReport:
    """Return this node's report. `marker_path` is a file that the driver created.

    The marker's visibility shows that the output directory is shared with the driver.
    """
    versions = {"Python": platform.python_version()}
    for name in COMPARED_PACKAGES:
        # CPU and CUDA builds of one release differ only in the suffix after "+".
        installed = (package.version.partition("+")[0] for package in distributions(name=name))
        versions[name] = next(installed, "none")
    missing_paths, write_error = [path for path in input_paths if not path.exists()], ""
    if marker_path and not marker_path.exists():
        missing_paths.append(marker_path.parent)
    elif marker_path:
        try:
            tempfile.TemporaryFile(dir=marker_path.parent).close()
        except OSError as error:
            write_error = f"{marker_path.parent} ({error.strerror})"
    return NodeReport(versions, missing_paths, write_error)


def describe_node_problem(report: NodeReport, expected_versions: dict[str, str]) -> str:
    """Return the first problem in `report` with its fix, or "" if there is none."""
    for name, version in expected_versions.items():
        if report.versions[name] != version:
            return (
                f"has {name} {report.versions[name]}, but the driver has {version}. Install the "
                "same environment on every node."
            )
    if report.missing_paths:
        is_cached = report.missing_paths[0].is_relative_to(get_cache_directory())
        hint = (
            f"{SHARED_STORAGE_HINT} For a registered model, set XDG_CACHE_HOME to one."
            if is_cached
            else SHARED_STORAGE_HINT
        )
        return f"cannot find the driver's {report.missing_paths[0]}. {hint}"
    return report.write_error and f"cannot write to {report.write_error}. {SHARED_STORAGE_HINT}"


def check_nodes(input_paths: Sequence[Path], output_directory: Path | None) -> None:
    """Probe every live node. Raise UserError for a version mismatch or an inaccessible path."""
    if output_directory and "runtime_resources" in output_directory.parts:
        raise UserError(
            f"Ray deletes {output_directory} after the job. Set --out to an absolute path. "
            f"{SHARED_STORAGE_HINT}"
        )
    # Probe an entry of each directory, since a mount point exists even when nothing is mounted.
    input_paths = [next(path.glob("*"), path) for path in input_paths]
    versions, remote_probe = probe_node(None, ()).versions, ray.remote(num_cpus=0)(probe_node)
    with tempfile.NamedTemporaryFile(dir=output_directory, prefix=PARTIAL_PREFIX) as file:
        marker_path = Path(file.name) if output_directory else None
        probes = {
            remote_probe.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            ).remote(marker_path, input_paths): node
            for node in list_live_nodes()
        }
        ray.wait(list(probes), num_returns=len(probes), timeout=PROBE_TIMEOUT_SECONDS)
    for probe, node in probes.items():
        try:
            problem = describe_node_problem(ray.get(probe, timeout=1), versions)
        except ray.exceptions.GetTimeoutError:
            problem = f"did not respond in {PROBE_TIMEOUT_SECONDS} s. Check the Ray dashboard."
        except ray.exceptions.RayError as error:
            cause = get_first_line(getattr(error, "cause", None) or error)
            problem = f"cannot run Eyespot: {cause}\nInstall the same environment on every node."
        if problem:
            raise UserError(f"The node {format_node_name(node)} {problem}")


def format_node_name(node: dict) -> str:
    return f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']}, {node['NodeID'][:8]})"
