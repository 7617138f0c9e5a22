"""Wrap every use of Ray's private API, which is why Ray's version is pinned exactly.

Two functions keep a local Ray on loopback. The other two read cluster state that Ray exposes only
through its dashboard. Ray's subpackages are imported lazily, since every worker imports this.
"""

import tempfile
from pathlib import Path
from typing import Any

import ray


def bind_grpc_to_loopback() -> None:
    """Make this process's gRPC servers bind 127.0.0.1. A Serve replica would bind `[::]`."""
    from ray._common import tls_utils

    add_port = tls_utils.add_port_to_grpc_server
    tls_utils.add_port_to_grpc_server = lambda server, address: add_port(
        server, address.replace("[::]", "127.0.0.1")
    )


def create_file_store_config(backend: str, directory: Path) -> Any:
    """Return a `TorchConfig` whose workers rendezvous through a file under `directory`.

    Ray's default, torch's TCP store, listens on every network interface.
    """
    from ray.train.torch.config import TorchConfig, _TorchBackend

    from trainers.worker import join_process_group

    class FileStoreBackend(_TorchBackend):
        def on_start(self, worker_group: Any, backend_config: TorchConfig) -> None:
            world_size = len(worker_group)
            if world_size > 1:
                store = Path(tempfile.mkdtemp(dir=directory), "store")
                run_on_rank = worker_group.execute_single_async
                ray.get(
                    [
                        run_on_rank(rank, join_process_group, backend, store, rank, world_size)
                        for rank in range(world_size)
                    ]
                )

    class FileStoreConfig(TorchConfig):
        backend_cls = FileStoreBackend

    return FileStoreConfig(backend=backend)


def get_autoscaler_limits() -> dict[str, int]:
    """Return the maximum of each resource that the autoscaler may provide; empty without one."""
    from ray._private.state import state

    return state.get_max_resources_from_cluster_config() or {}


def get_serve_http_address() -> tuple[str, int] | None:
    """Return the HTTP host and port of the running Ray Serve, or None if it is not running."""
    from ray.serve.context import _get_global_client

    client = _get_global_client(raise_if_no_controller_running=False)
    return client and (client.http_config.host, client.http_config.port)
