"""Submit an Eyespot command as a Ray job, stream its logs, and stop it."""

import asyncio
import logging
import os
import re
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import aiohttp
from ray.exceptions import AuthenticationError
from ray.job_submission import JobDetails, JobStatus, JobSubmissionClient

from catalog.runtime.errors import UserError, get_first_line
from catalog.runtime.urls import redact_urls
from cluster.ray.connection import AUTH_TOKEN_HINT, list_package_directories

FORWARDED_VARIABLES = ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME")
"""Secrets are never forwarded: anyone who can list the jobs can read their environments."""
STOPPED_EXIT_CODE, STOP_TIMEOUT_SECONDS = 130, 60


def get_forwarded_variables() -> dict[str, str]:
    """Return the FORWARDED_VARIABLES that are set. Raise UserError if one contains a password."""
    variables = {name: os.environ[name] for name in FORWARDED_VARIABLES if name in os.environ}
    if any(re.search(r"://[^/]*:[^/]*@", value) for value in variables.values()):
        raise UserError(
            "MLFLOW_TRACKING_URI contains a password, which anyone who lists the jobs could "
            "read. Unset it here, and set it on the cluster's head node."
        )
    return variables


class RayJobClient:
    """A client of the Ray Jobs API at `address`. Its methods raise UserError on failure."""

    def __init__(self, address: str) -> None:
        if not address.startswith(("http://", "https://")):
            raise UserError(f"submit requires a Jobs API URL like http://HOST:8265, not {address}.")
        self._address = address
        # In Ray, these variables take precedence over `address`.
        for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
            os.environ.pop(name, None)
        for name in ("ray", "ray.dashboard.modules.dashboard_sdk", "ray.dashboard.modules.job.sdk"):
            logging.getLogger(name).setLevel(logging.ERROR)
        with self._translate_errors():
            self._client = JobSubmissionClient(address)

    def submit_job(self, arguments: Sequence[str]) -> str:
        """Submit `eyespot ARGUMENTS` together with Eyespot's source code, and return the job id."""
        variables = get_forwarded_variables()
        if secret_url := next((arg for arg in arguments if redact_urls(arg) != arg), None):
            raise UserError(
                f"The URL {redact_urls(secret_url)} contains credentials, which anyone who lists "
                "the jobs could read. Remove them, and set them in each node's environment."
            )
        # Allow time to end the MLflow run. Ray's default of 3 s would leave it RUNNING.
        variables["RAY_JOB_STOP_WAIT_TIME_S"] = str(STOP_TIMEOUT_SECONDS)
        runtime_env = {"py_modules": list_package_directories(), "env_vars": variables}
        with self._translate_errors():
            return self._client.submit_job(
                entrypoint=build_entrypoint(arguments),
                runtime_env=runtime_env | {"excludes": ["*.pyc"]},
            )

    def stream_logs(self, job_id: str, write_text: Callable[[str], None]) -> int:
        """Pass the job's whole log to `write_text` as it arrives, and return the exit code."""

        async def forward_logs() -> None:
            async for text in self._client.tail_job_logs(job_id):
                write_text(text)

        with self._translate_errors():
            self._client.get_job_info(job_id)
            asyncio.run(forward_logs())
            details = self._wait_for_exit(job_id)
        if details.status == JobStatus.STOPPED:
            return STOPPED_EXIT_CODE
        if (exit_code := details.driver_exit_code) is None:
            write_text(f"{details.message}\n")
            return 1
        return 128 - exit_code if exit_code < 0 else exit_code

    def stop_job(self, job_id: str) -> bool:
        """Stop the job and wait until it has ended. Return False if it had already ended."""
        with self._translate_errors():
            was_running = self._client.stop_job(job_id)
            self._wait_for_exit(job_id)
        return was_running

    def _wait_for_exit(self, job_id: str) -> JobDetails:
        while not (details := self._client.get_job_info(job_id)).status.is_terminal():
            time.sleep(0.5)
        return details

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Convert authentication and connection errors in the block to UserError."""
        try:
            yield
        except AuthenticationError:
            raise UserError(
                f"Authentication to {self._address} failed. {AUTH_TOKEN_HINT}"
            ) from None
        except (OSError, RuntimeError, ValueError, KeyError, aiohttp.ClientError) as error:
            raise UserError(
                f"The Ray Jobs API at {self._address} failed: {get_first_line(error)}\n"
                "Check the job id, and that the address is the dashboard's. A job that has "
                "started keeps running; use --attach to reconnect."
            ) from None


def build_entrypoint(arguments: Sequence[str]) -> str:
    """Return the shell command that runs `eyespot ARGUMENTS` on the head node.

    It uses this process's working directory and virtual environment if the head node has them.
    """
    command = shlex.join(["exec", "python", "-P", "-m", "eyespot", *arguments])
    warning = 'echo "Working directory not found on the head node; paths are relative to $PWD."'
    cd_command = f"cd {shlex.quote(str(Path.cwd()))} 2>/dev/null || {warning}"
    # Ray would limit the driver, which reserves no CPU, to one thread.
    steps = [cd_command, "unset OMP_NUM_THREADS"]
    if sys.prefix != sys.base_prefix:
        steps.append(f"PATH={shlex.quote(str(Path(sys.executable).parent))}:$PATH")
    return "; ".join([*steps, command])
