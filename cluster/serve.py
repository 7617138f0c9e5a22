"""Deploy a model with Ray Serve: on this machine, on a cluster, or from a `serve deploy` config."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import ray
from ray import serve

from catalog.runtime.errors import UserError
from cluster.ray.connection import connect_to_ray, is_remote_cluster
from cluster.ray.health import check_local_ray
from cluster.ray.private_api import get_serve_http_address
from cluster.server_config import TOKEN_VARIABLE, ServerArguments, create_replica_config
from serving.deployment import Service, ShardService
from serving.replica import SINGLE_THREAD_ENVIRONMENT, ReplicaConfig

APPLICATION_NAME = "eyespot"
REQUESTS_PER_CORE = 4
"""The target of ongoing requests per replica CPU. Above it, Serve adds a replica."""
_LOG_CONFIG = {"log_level": logging.ERROR, "enable_access_log": False}
# At its default interval of 0.1 s, the controller's loop uses 5% of a core for one replica.
_CONTROLLER_OPTIONS = {"runtime_env": {"env_vars": {"RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.3"}}}


def application(arguments: ServerArguments) -> serve.Application:
    """Build the Serve application. A Serve config names it as `cluster.serve:application`."""
    config = create_replica_config(arguments, os.environ.get(TOKEN_VARIABLE, ""))
    return _create_service(arguments).bind(config, _bind_shards(arguments, config, arguments.cpus))


@contextmanager
def deploy_on_ray_serve(
    arguments: ServerArguments,
    replica_config: ReplicaConfig,
    host: str,
    port: int,
    address: str | None,
) -> Iterator[tuple[str, int]]:
    """Deploy the model, yield `(host, port)` once it responds, and delete it on exit.

    Raise UserError if the application already exists or a replica fails to start.
    """
    is_remote = is_remote_cluster(address)
    local_names = [] if is_remote else ["HOME", "USERPROFILE", "XDG_CACHE_HOME"]
    env_names = ["MLFLOW_TRACKING_URI", *local_names]
    # Report a model that fails to load immediately. A replica that has served is still retried.
    service = _create_service(arguments, env_names).options(max_constructor_retry_count=1)
    # Locally the replicas reserve every CPU, so the shards reserve none.
    app = service.bind(
        replica_config, _bind_shards(arguments, replica_config, int(is_remote), env_names)
    )
    keeps_ray = is_remote or ray.is_initialized()
    with (
        connect_to_ray(address),
        _start_serve(host, port, not replica_config.listen_address, keeps_ray) as http_address,
        _run_application(app, replica_config),
    ):
        yield http_address


def _create_runtime_env(env_names: Sequence[str]) -> dict:
    """Return a Ray runtime_env that forwards the environment variables in `env_names`."""
    variables = {name: os.environ[name] for name in env_names if name in os.environ}
    return {"env_vars": SINGLE_THREAD_ENVIRONMENT | variables}


def _bind_shards(
    arguments: ServerArguments, config: ReplicaConfig, cpus: int, env_names: Sequence[str] = ()
) -> list[serve.Application]:
    """Return one bound deployment per index shard, each reserving `cpus` CPUs."""
    options = {"num_cpus": cpus, "runtime_env": _create_runtime_env(env_names)}
    options |= {"memory": int(arguments.shard_gb * 1e9)} if arguments.shard_gb else {}
    return [
        ShardService.options(name=f"Shard{index}", ray_actor_options=options).bind(config)  # type: ignore[attr-defined]
        for index in range(arguments.shards)
    ]


def _create_service(arguments: ServerArguments, env_names: Sequence[str] = ()) -> serve.Deployment:
    """Return the autoscaling deployment of the model's replicas."""
    return Service.options(  # type: ignore[attr-defined]
        ray_actor_options={
            "num_cpus": arguments.cpus,
            "num_gpus": arguments.gpus,
            "runtime_env": _create_runtime_env(env_names),
        },
        autoscaling_config={
            "min_replicas": arguments.min_replicas,
            "max_replicas": max(arguments.min_replicas, arguments.max_replicas),
            "target_ongoing_requests": REQUESTS_PER_CORE * arguments.cpus,
            "look_back_period_s": 15,
            "upscale_delay_s": 3,
            "downscale_delay_s": 120,
        },
    )


@contextmanager
def _start_serve(
    host: str, port: int, uses_proxy: bool, keeps_ray: bool
) -> Iterator[tuple[str, int]]:
    """Start Serve and yield `(host, port)`. A running Serve keeps its address and is not stopped.

    `keeps_ray` is True if Ray will keep running after the server stops.
    """
    # Serve resets its logger's level on start-up, but keeps the logger's filters.
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
    existing_address = get_serve_http_address()
    if existing_address and uses_proxy:
        host, port = existing_address[0] or host, existing_address[1]
    try:
        location, options = ("EveryNode", None) if uses_proxy else ("Disabled", _CONTROLLER_OPTIONS)
        http_options = {"host": host, "port": port}
        serve.start(location, http_options, logging_config=_LOG_CONFIG, controller_options=options)
        yield host, port
    finally:
        # Otherwise Ray's own shutdown stops Serve, faster and without logging errors.
        if keeps_ray and not existing_address:
            serve.shutdown()


@contextmanager
def _run_application(app: serve.Application, config: ReplicaConfig) -> Iterator[None]:
    """Run `app` for the duration of the block, then delete it."""
    if APPLICATION_NAME in serve.status().applications:
        raise UserError(
            f"This cluster already has an application named {APPLICATION_NAME}. Stop it first."
        )
    try:
        try:
            prefix = None if config.listen_address else "/"
            serve.run(app, name=APPLICATION_NAME, route_prefix=prefix, logging_config=_LOG_CONFIG)
        except RuntimeError as error:
            raise UserError(_get_failure_message() or str(error)) from None
        yield
    finally:
        # Ray retries calls to Serve's controller indefinitely, even if its node has died.
        check_local_ray()
        serve.delete(APPLICATION_NAME)


def _get_failure_message() -> str:
    """Return why the replicas failed, parsed from the traceback text, which is all Serve keeps."""
    status = serve.status().applications.get(APPLICATION_NAME)
    text = "\n".join(entry.message for entry in status.deployments.values()) if status else ""
    causes = re.findall(r"catalog\.runtime\.errors\.\w+: (.*)", text)
    return causes[-1] if causes else text
