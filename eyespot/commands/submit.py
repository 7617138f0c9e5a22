"""`eyespot submit`: run a command as a Ray job."""

import shlex
import sys
from typing import Annotated

from typer import Argument, Option

from catalog.runtime.errors import UserError
from eyespot.terminal import escape_control_characters, print_escaped, print_to_stderr


def submit_job(
    address: Annotated[str, Option(metavar="URL", help="Ray's job API, as in http://head:8265.")],
    command_arguments: Annotated[
        list[str] | None, Argument(metavar="-- COMMAND...", help="An eyespot command, such as fit.")
    ] = None,
    detach: Annotated[bool, Option("--detach", help="Print the job's id and return.")] = False,
    attach: Annotated[str | None, Option(metavar="ID", help="Stream a job's log again.")] = None,
    stop: Annotated[str | None, Option(metavar="ID", help="Stop a job.")] = None,
) -> None:
    """Run a command on a Ray cluster, stream its log, and exit with its exit code."""
    if [bool(command_arguments), bool(attach), bool(stop)].count(True) != 1 or (
        detach and not command_arguments
    ):
        raise UserError("Pass exactly one of: a command after `--`, --attach ID, or --stop ID.")
    from cluster.ray.jobs import RayJobClient, get_forwarded_variables

    client = RayJobClient(address)
    if stop:
        print_escaped(f"Stopped {stop}." if client.stop_job(stop) else f"{stop} had already ended.")
        return
    command_arguments = command_arguments or []
    job_id = attach or client.submit_job(
        command_arguments[1:] if command_arguments[0] == "eyespot" else command_arguments
    )
    if command_arguments:
        for name, value in get_forwarded_variables().items():
            print_to_stderr(f"Forwarding {name}={value} to the job.")
    prefix = shlex.join(["eyespot", "submit", "--address", address])
    hint = (
        f"To follow the job, run: {prefix} --attach {job_id}\nTo stop it: {prefix} --stop {job_id}"
    )
    if detach:
        print(job_id)
        print_to_stderr(hint)
        return
    print_to_stderr(f"Following {job_id}. Ctrl-C leaves it running.")
    try:
        sys.exit(
            client.stream_logs(
                job_id, lambda text: print(escape_control_characters(text), end="", flush=True)
            )
        )
    except KeyboardInterrupt:
        print_to_stderr(hint)
        sys.exit(130)
