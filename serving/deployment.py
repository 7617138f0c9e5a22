"""Define the Ray Serve deployments for HTTP replicas and collection shards."""

import asyncio
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING

from ray import serve
from ray.exceptions import RayActorError
from ray.serve.handle import DeploymentHandle

from catalog.runtime.errors import UnavailableError
from serving.replica import Replica, ReplicaConfig

if TYPE_CHECKING:
    from fastapi import FastAPI

    from serving.collection.shards import ShardRequest, ShardResponse

SHARD_TIMEOUT_SECONDS = 600
"""Long enough for a shard to verify its checksums on first use."""


@serve.deployment(max_ongoing_requests=1000, graceful_shutdown_wait_loop_s=0.5)
class ShardService:
    """Runs requests for one shard of the collection in a thread pool."""

    def __init__(self, config: ReplicaConfig) -> None:
        from serving.collection.shards import Shard
        from serving.model.manifest import find_model_directory

        if config.working_directory:
            os.chdir(config.working_directory)
        self._shard = Shard(lambda: find_model_directory(config.locate_model()))
        self._pool = ThreadPoolExecutor(config.cpu_count)

    async def __call__(self, request: "ShardRequest") -> "ShardResponse":
        return await asyncio.wrap_future(self._pool.submit(self._shard, request))


def _send_request(
    shard: DeploymentHandle, request: "ShardRequest"
) -> Callable[[], "ShardResponse"]:
    """Send `request`, and return a function that waits for the response or returns the error."""
    response = shard.remote(request)

    def wait_for_response() -> "ShardResponse":
        try:
            return response.result(timeout_s=SHARD_TIMEOUT_SECONDS)
        except RayActorError, TimeoutError:
            return UnavailableError("A shard is unresponsive and restarting. Try again shortly.")

    return wait_for_response


@serve.deployment(
    # Far above AdmissionMiddleware's limit, so that overload gets its JSON error, not Ray's text.
    max_ongoing_requests=10_000,
    max_queued_requests=1000,
    health_check_period_s=2,
    graceful_shutdown_wait_loop_s=0.5,
)
@serve.ingress()
class Service:
    """Serves the HTTP API from one replica, which searches through `shards` if there are any."""

    def __init__(self, config: ReplicaConfig, shards: Sequence[DeploymentHandle] = ()) -> None:
        name = serve.get_replica_context().replica_id.unique_id
        self._replica = Replica(config, name, [partial(_send_request, shard) for shard in shards])

    def __serve_build_asgi_app__(self) -> "FastAPI":
        return self._replica.app

    def check_health(self) -> None:
        """Raise RuntimeError if a thread has exited, so that Ray Serve replaces the replica."""
        if not self._replica.is_alive:
            raise RuntimeError("One of the replica's threads has exited.")
