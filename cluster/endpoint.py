"""Start a model server on Ray Serve or, if Ray is not installed, in this process."""

import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from threadpoolctl import threadpool_limits

from catalog.runtime.devices import Device, count_visible_gpus, should_use_gpu
from catalog.runtime.errors import UserError
from catalog.runtime.paths import expand_user
from catalog.runtime.resources import get_thread_count
from cluster.ray.connection import is_remote_cluster
from cluster.server_config import DEFAULT_MAX_REPLICAS, ServerArguments, create_replica_config
from serving.http.auth import is_loopback
from serving.http.sockets import open_listening_socket
from serving.model.manifest import find_model_directory, format_model_uri, is_registry_uri
from serving.replica import SINGLE_THREAD_ENVIRONMENT, Replica, ReplicaConfig


@contextmanager
def start_server(
    model_location: str | Path,
    host: str,
    port: int,
    token: str,
    *,
    address: str | None = None,
    collection_directory: Path | None = None,
    allow_no_token: bool = False,
    allowed_hosts: Sequence[str] = (),
    replica_count: int | None = None,
    device: Device = "auto",
    shard_count: int = 0,
) -> Iterator[str]:
    """Start a server, yield its URL once it responds, and stop it on exit.

    `model_location` is a path or a models:/ URI, and `address` that of a Ray cluster. Port 0
    selects a free port. `replica_count` is the autoscaling maximum. Raise UserError if `host` or
    one of `allowed_hosts` is not loopback and neither `token` nor `allow_no_token` is set.
    """
    is_remote = is_remote_cluster(address)
    replica_count = replica_count or (DEFAULT_MAX_REPLICAS if is_remote else 1)
    cpus, gpus = (1, float(device == "cuda")) if is_remote else _get_quota(replica_count, device)
    arguments = ServerArguments(
        model=format_model_uri(
            model_location
            if is_registry_uri(model_location)
            else expand_user(model_location).absolute()
        ),
        collection=collection_directory and expand_user(collection_directory).absolute(),
        open=allow_no_token,
        hosts=(*allowed_hosts, host, *([] if is_loopback(host) else [socket.gethostname()])),
        max_replicas=replica_count,
        cpus=cpus,
        gpus=gpus,
        shards=shard_count,
    )
    config = create_replica_config(arguments, token)
    if not (is_remote and port):
        with open_listening_socket(host, port) as probe_socket:
            port = probe_socket.getsockname()[1]
    if not is_remote:
        find_model_directory(config.locate_model())
        listen_address = (host, port) if replica_count == 1 else None
        config = replace(
            config,
            device=device if gpus else "cpu",
            working_directory=Path.cwd(),
            listen_address=listen_address,
        )
    if config.listen_address and not (shard_count or find_spec("ray")):
        server = _serve_in_process(config, host, port)
    else:
        from cluster.serve import deploy_on_ray_serve

        server = deploy_on_ray_serve(arguments, config, host, port, address)
    with server as (host, port):
        yield f"http://{f'[{host}]' if ':' in host else host}:{port}"


@contextmanager
def _serve_in_process(config: ReplicaConfig, host: str, port: int) -> Iterator[tuple[str, int]]:
    """Run one replica in this process, without Ray, and yield `(host, port)`."""
    os.environ.update(SINGLE_THREAD_ENVIRONMENT)
    with threadpool_limits(1), closing(Replica(config)):
        yield host, port


def _get_quota(replica_count: int, device: Device) -> tuple[int, float]:
    """Return the CPU count and the possibly fractional GPU count of each local replica."""
    from serving.model.inference.graph import diagnose_onnx_gpu

    if replica_count > (cpu_count := get_thread_count()):
        raise UserError(f"Each replica needs a CPU, but there are {cpu_count}. Lower --replicas.")
    gpu_count = max(1, count_visible_gpus())
    gpu_share = gpu_count // replica_count or 1 / -(-replica_count // gpu_count)
    return cpu_count // replica_count, gpu_share if should_use_gpu(device, diagnose_onnx_gpu) else 0
