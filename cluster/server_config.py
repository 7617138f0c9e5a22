"""Define a server's arguments and convert them to a replica configuration."""

import os
from functools import partial
from pathlib import Path

from pydantic import Field

from catalog.runtime.errors import UserError
from catalog.runtime.settings import Settings
from cluster.tracking.registry import resolve_model_path
from serving.http.auth import AccessPolicy, is_loopback
from serving.model.manifest import is_registry_uri
from serving.replica import ReplicaConfig

TOKEN_VARIABLE, WRITE_TOKEN_VARIABLE = "EYESPOT_TOKEN", "EYESPOT_WRITE_TOKEN"
DEFAULT_MAX_REPLICAS, MAX_SHARD_COUNT = 8, 256


class ServerArguments(Settings):
    """The `args` of the application in a Serve config."""

    model: str
    """A model directory on storage that all nodes share, or models:/NAME@ALIAS."""
    collection: Path | None = None
    open: bool = False
    """Accept requests from other machines without a token."""
    hosts: tuple[str, ...] = ()
    min_replicas: int = Field(1, ge=1)
    max_replicas: int = Field(DEFAULT_MAX_REPLICAS, ge=1)
    cpus: int = Field(1, ge=1)
    gpus: float = Field(0, ge=0)
    shards: int = Field(0, ge=0, le=MAX_SHARD_COUNT)
    """The number of processes that share the collection's indexes. With 0, each replica has all."""
    shard_gb: float = Field(0, ge=0)
    """The memory in GB that each shard reserves, so that Ray spreads the shards across nodes."""


def create_replica_config(arguments: ServerArguments, token: str) -> ReplicaConfig:
    """Return the replica configuration. The write token is read from EYESPOT_WRITE_TOKEN.

    Raise UserError if one of `arguments.hosts` is not loopback and neither `token` nor
    `arguments.open` is set, or if the two tokens are equal.
    """
    write_token = os.environ.get(WRITE_TOKEN_VARIABLE, "")
    if token and token == write_token:
        raise UserError(
            f"{WRITE_TOKEN_VARIABLE} equals {TOKEN_VARIABLE}, so every viewer could delete items. "
            "Set it to another secret."
        )
    public_hosts = [host for host in arguments.hosts if not is_loopback(host)]
    if public_hosts and not (token or arguments.open):
        raise UserError(
            f"The host {public_hosts[0]!r} exposes the model without authentication. Set "
            f"{TOKEN_VARIABLE} to a secret, which clients send as `Authorization: Bearer TOKEN`, "
            "or pass --no-token (`open: true` in a Serve config)."
        )
    return ReplicaConfig(
        partial(resolve_model_path, arguments.model),
        arguments.collection,
        is_registry_uri(arguments.model),
        AccessPolicy(token, arguments.open, arguments.hosts, write_token),
        arguments.cpus,
        "cuda" if arguments.gpus else "cpu",
    )
