"""Run one server process that loads, reloads and serves a model, independently of Ray."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Thread

import uvicorn

from catalog.runtime.devices import Device
from serving.http.auth import AccessPolicy
from serving.http.sockets import open_listening_socket

SINGLE_THREAD_ENVIRONMENT = {"OMP_NUM_THREADS": "1"}
"""Environment variables of a replica. Its inference pool owns the threads, so libraries get one."""
SHUTDOWN_TIMEOUT_SECONDS = 20


@dataclass(frozen=True)
class ReplicaConfig:
    locate_model: Callable[[], Path]
    """Returns the current model directory, which changes when a registry alias moves."""
    collection_directory: Path | None
    read_only: bool
    access: AccessPolicy
    cpu_count: int
    device: Device
    working_directory: Path | None = None
    """The directory against which a relative registry URI is resolved."""
    listen_address: tuple[str, int] | None = None
    """Host and port on which a single replica listens directly, avoiding Ray Serve's proxy.

    Serve's own direct ingress binds without SO_REUSEADDR, so a restarted replica loses its port.
    """


class Replica:
    """A warmed-up model with its ASGI `app`, a reload thread and an optional uvicorn server."""

    def __init__(
        self, config: ReplicaConfig, name: str = "", shards: Sequence[Callable] = ()
    ) -> None:
        """`name` labels the metrics. `shards` are the request senders of `ShardedBackend`."""
        # Imported lazily because the deploying process does not need ONNX Runtime.
        from serving.application import create_app
        from serving.collection.shards import ShardedBackend
        from serving.http.reloader import warm_up_model
        from serving.model.inference.batching import InferencePool
        from serving.model.manifest import TEMPLATES_FILE
        from serving.model.model import Model

        if config.working_directory:
            os.chdir(config.working_directory)
        pool = InferencePool(config.cpu_count)

        def load_model(path: Path) -> Model:
            model = Model(path, config.collection_directory, config.read_only, config.device, pool)
            if shards:
                templates = TEMPLATES_FILE if model.manifest.columns else ""
                model.search_backend = ShardedBackend(shards, model.directory, templates)
            return model

        # Ray Serve calls this in an event loop, which must not block on a shard.
        with ThreadPoolExecutor(1) as worker:
            model = worker.submit(
                warm_up_model, load_model(config.locate_model().resolve())
            ).result()
        self.app = create_app(model, config.access, name)
        options = {"log_config": None, "access_log": False, "server_header": False}
        self._server = uvicorn.Server(
            uvicorn.Config(self.app, lifespan="off", ws="none", timeout_keep_alive=90, **options)  # type: ignore[arg-type]
        )
        tasks = [partial(self.app.state.reloader.poll_forever, config.locate_model, load_model)]
        if config.listen_address:
            tasks.append(partial(self._server.run, [open_listening_socket(*config.listen_address)]))
        if config.access.write_token and model.collection_location.is_writable:
            Thread(target=self.app.state.write_queue.erase_forever, daemon=True).start()
        self._threads = [Thread(target=task, daemon=True) for task in tasks]
        for thread in self._threads:
            thread.start()

    @property
    def is_alive(self) -> bool:
        return all(thread.is_alive() for thread in self._threads)

    def close(self) -> None:
        """Stop the uvicorn server, waiting up to `SHUTDOWN_TIMEOUT_SECONDS` for open requests."""
        self._server.should_exit = True
        for thread in self._threads[1:]:
            thread.join(SHUTDOWN_TIMEOUT_SECONDS)
