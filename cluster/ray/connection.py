"""Connect to the Ray cluster at an address or of the current job, or start a local Ray."""

import json
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from urllib.parse import urlsplit

from catalog.runtime.errors import UserError
from catalog.version import PACKAGES

JOB_CONFIG_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"
"""Ray sets this environment variable for a job's entrypoint."""
AUTH_TOKEN_HINT = "Set RAY_AUTH_MODE=token, and RAY_AUTH_TOKEN to the cluster's token."


def is_remote_cluster(address: str | None) -> bool:
    """Return whether `address` is set or this process is a Ray job."""
    return bool(address) or JOB_CONFIG_VARIABLE in os.environ


def list_package_directories() -> list[str]:
    """Return Eyespot's package directories, for `py_modules`.

    Module objects would not do: Ray fails to copy them when it merges a job's runtime_env.
    """
    return [path for name in PACKAGES for path in import_module(name).__path__]


@contextmanager
def connect_to_ray(address: str | None) -> Iterator[None]:
    """Connect to Ray for the duration of the block, reusing an existing connection if any."""
    import ray

    from cluster.ray.local import ensure_local_ray

    if ray.is_initialized() or not is_remote_cluster(address):
        with ensure_local_ray():
            yield
        return
    try:
        _connect_to_cluster(address or os.environ["RAY_ADDRESS"])
        yield
    finally:
        ray.shutdown()


def _connect_to_cluster(address: str) -> None:
    """Call `ray.init` on `address` with Eyespot's source code. Raise UserError if it fails."""
    import ray

    from cluster.ray.local import MALLOC_VARIABLES, defer_interrupts, isolate_import_paths

    if address != "auto":
        _check_address_reachable(address)
    # Ray rejects runtime_env entries that the job's runtime_env also defines.
    job_env = json.loads(os.environ.get(JOB_CONFIG_VARIABLE, "{}")).get("runtime_env", {})
    variables = {name: value for name, value in MALLOC_VARIABLES.items() if name not in os.environ}
    modules = {} if "py_modules" in job_env else {"py_modules": list_package_directories()}
    runtime_env = {"env_vars": variables, **modules}
    try:
        with defer_interrupts(), isolate_import_paths():
            ray.init(
                address, runtime_env=runtime_env, log_to_driver=False, logging_level=logging.ERROR
            )
    except ray.exceptions.AuthenticationError:
        raise UserError(f"Authentication to {address} failed. {AUTH_TOKEN_HINT}") from None
    except (ConnectionError, RuntimeError) as error:
        raise UserError(
            f"Cannot connect to the cluster at {address}: {str(error).strip()}\n"
            "--address works only on a cluster node. From elsewhere, use `eyespot submit`."
        ) from None


def _check_address_reachable(address: str) -> None:
    """Raise UserError unless `address` accepts a TCP connection. Ray would retry for minutes."""
    if "://" in address:
        raise UserError(
            f"--address must be `auto` or the head node's HOST:PORT, not {address}. To use the "
            "Ray Jobs API, run: eyespot submit --address http://HOST:8265 -- COMMAND …"
        )
    try:
        parts = urlsplit(f"//{address}")
        socket.create_connection((parts.hostname, parts.port or 0), timeout=5).close()
    except (OSError, ValueError) as error:
        raise UserError(
            f"No Ray cluster responds at {address}: {error}. Use the HOST:PORT that `ray start "
            "--head` printed, or `auto` on one of the cluster's nodes."
        ) from None
