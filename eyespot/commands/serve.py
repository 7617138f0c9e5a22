"""`eyespot serve`: serve a model."""

import os
import time
from contextlib import suppress
from typing import Annotated

from typer import Option

from eyespot import options


def serve_model(
    run: options.RunArgument,
    host: Annotated[
        str, Option(help="The address to bind. Other hosts need EYESPOT_TOKEN or --no-token.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 selects a free port.")] = 8000,
    address: options.AddressOption = None,
    collection: options.CollectionOption = None,
    replicas: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Autoscaling limit. Default: 1, or 8 on a cluster."),
    ] = None,
    shards: Annotated[
        int, Option(min=0, max=256, metavar="N", help="Shard the collection across N processes.")
    ] = 0,
    no_token: Annotated[
        bool, Option("--no-token", help="Let anyone who can reach the host use the model.")
    ] = False,
    allow_host: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="A host name that clients may use. Repeatable. Needs EYESPOT_TOKEN or --no-token.",
        ),
    ] = None,
    device: options.DeviceOption = "auto",
) -> None:
    """Serve the explorer and the HTTP API, until Ctrl-C."""
    from cluster.endpoint import start_server
    from cluster.ray.health import check_local_ray
    from cluster.server_config import TOKEN_VARIABLE

    with start_server(
        run,
        host,
        port,
        os.environ.get(TOKEN_VARIABLE, ""),
        address=address,
        collection_directory=collection,
        allow_no_token=no_token,
        allowed_hosts=allow_host or (),
        replica_count=replicas,
        device=device,
        shard_count=shards,
    ) as url:
        print(f"Serving at {url}, with the API schema at {url}/openapi.json", flush=True)
        with suppress(KeyboardInterrupt):
            while True:
                check_local_ray()
                time.sleep(1)
