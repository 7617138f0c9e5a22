"""Start a private local Ray that makes no outbound connections and listens only on loopback."""

import logging
import os
import secrets
import signal
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import chdir, contextmanager, suppress
from pathlib import Path

import psutil
import ray

from catalog.runtime.errors import UserError
from catalog.runtime.gc import reduce_gc_frequency
from catalog.runtime.resources import get_cpu_count
from cluster.ray.health import check_local_ray, find_essential_processes, monitor_local_ray
from cluster.ray.private_api import bind_grpc_to_loopback

OBJECT_STORE_BYTES, START_TIMEOUT_SECONDS = 256 * 2**20, 300
# Denies access to other local users. One per process, because Ray caches the first token.
_AUTH_TOKEN = secrets.token_hex(32)
# Otherwise glibc returns each step's large tensors to the kernel, and faults them back in.
MALLOC_VARIABLES = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**30)}


@contextmanager
def ensure_local_ray() -> Iterator[None]:
    """Use the Ray that this process already has, or start one and stop it afterwards.

    Ray gives its raylet a fixed 30 seconds to register, which a busy machine can exceed. So a
    start that times out is retried for up to START_TIMEOUT_SECONDS, unless the raylet exited.
    """
    if ray.is_initialized():
        yield
        return
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with _attempt_start() as is_started:
            if is_started:
                yield
                return
    raise UserError(
        f"Ray did not start within {START_TIMEOUT_SECONDS} s, most likely because the machine is "
        "busy. Repeat the command when the load is lower."
    )


@contextmanager
def _attempt_start() -> Iterator[bool]:
    """Start Ray, yield False if that timed out, and stop all of its processes afterwards."""
    existing, processes = set(psutil.Process().children()), set()
    with tempfile.TemporaryDirectory(prefix="eyespot-") as home:
        try:
            with defer_interrupts():
                try:
                    is_started = _start_ray(Path(home))
                finally:
                    processes = set(psutil.Process().children()) - existing
            with monitor_local_ray(processes):
                check_local_ray()
                yield is_started
        finally:
            with defer_interrupts():
                _stop_ray(processes)


def _stop_ray(children: set[psutil.Process]) -> None:
    """Shut Ray down, and kill what it leaves: a worker hung in its exit, or a failed start."""
    processes = [*find_essential_processes(children).values()]
    for process in children:
        with suppress(psutil.Error):
            processes += process.children(recursive=True)
    ray.shutdown(wait_for_processes=True)
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def _start_ray(home: Path) -> bool:
    """Call `ray.init` with `home` as its home directory. Return False if it timed out."""
    # Ray probes cloud metadata addresses unless it finds this file in its home.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    variables = {
        "USERPROFILE" if os.name == "nt" else "HOME": str(home),
        "HF_HOME": os.environ.get("HF_HOME", str(cache / "huggingface")),
        **dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], find_loopback_interface()),
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN", _AUTH_TOKEN),
        **MALLOC_VARIABLES,
        # There is no dashboard. Ray Train would search for it for 12 seconds after training,
        # whereas a connection to port 0 fails immediately.
        "RAY_API_SERVER_ADDRESS": "http://127.0.0.1:0",
        "RAY_worker_niceness": "0",
        # Disable the process that polls for cloud instance preemption.
        "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
        "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": str(START_TIMEOUT_SECONDS),
        "RAY_worker_register_timeout_seconds": str(START_TIMEOUT_SECONDS),
    }
    saved_environment = dict(os.environ)
    os.environ.update(variables)
    try:
        with isolate_import_paths(home):
            ray.init(
                address="local",
                num_cpus=get_cpu_count(),
                include_dashboard=False,
                object_store_memory=OBJECT_STORE_BYTES,
                log_to_driver=False,
                logging_level=logging.ERROR,
                runtime_env={"worker_process_setup_hook": "cluster.ray.local.prepare_worker"},
                _node_ip_address="127.0.0.1",
            )
    except Exception as error:
        # Ray has no specific exception type for a start-up timeout.
        if "timed out during startup" not in str(error):
            raise
        return False
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(saved_environment)
    return True


def find_loopback_interface() -> str:
    """Return the loopback interface's name: lo on Linux, lo0 on macOS, localised on Windows."""
    interfaces = psutil.net_if_addrs()
    pairs = ((name, entry.address) for name in interfaces for entry in interfaces[name])
    return next(name for name, address in pairs if address == "127.0.0.1")


@contextmanager
def isolate_import_paths(empty_directory: Path | None = None) -> Iterator[None]:
    """Point the working directory and `sys.argv[0]` at an empty directory during the block.

    Ray adds both directories to the workers' import path, where a user's cluster.py would shadow
    this package.
    """
    script = sys.argv[0]
    with tempfile.TemporaryDirectory() as temp_directory, warnings.catch_warnings(action="ignore"):
        sys.argv[0] = str(Path(empty_directory or temp_directory, Path(script).name))
        try:
            with chdir(empty_directory or temp_directory):
                yield
        finally:
            sys.argv[0] = script


def prepare_worker() -> None:
    """Configure a new Ray worker process. `worker_process_setup_hook` refers to it by name."""
    reduce_gc_frequency()
    bind_grpc_to_loopback()


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """Defer SIGINT and SIGTERM, because interrupting Ray's start or shutdown leaks processes."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    pending_signals: list[int] = []
    handlers = {
        signum: signal.signal(signum, lambda signum, frame: pending_signals.append(signum))
        for signum in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        # This also removes the SIGTERM handler that `ray.init` installs.
        for signum, handler in handlers.items():
            signal.signal(signum, handler)
    if pending_signals:
        signal.raise_signal(pending_signals[0])
