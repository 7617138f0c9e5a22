"""`eyespot encode`: write the latent codes of images."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from catalog.runtime.devices import Device
from eyespot import options
from eyespot.api import load
from eyespot.terminal import ProgressBars, print_escaped

if TYPE_CHECKING:
    from catalog.sources.source import ImageSource
    from eyespot.jobs.tables import RemoteExecution
    from serving.model.model import Model


def encode_images(
    run: options.RunArgument,
    images: options.ImageSourceArgument,
    output_path: options.OutputCsvOption,
    device: options.DeviceOption = "auto",
    address: options.AddressOption = None,
) -> None:
    """Write each image's 40 latent codes, likelihood and rarity."""
    from eyespot.jobs.tables import write_codes

    with (
        ProgressBars() as progress,
        open_model_and_source(run, images, device, address, progress) as (model, source, remote),
    ):
        count = write_codes(model, source, output_path, progress, remote)
    print_escaped(f"Wrote the codes of {count:,} images to {output_path}.")


@contextmanager
def open_model_and_source(
    run: Path,
    images: str,
    device: Device,
    address: str | None,
    progress: ProgressBars,
    collection: Path | None = None,
) -> Iterator[tuple[Model, ImageSource, RemoteExecution | None]]:
    """Yield the model, the image source and, if `address` is a remote cluster, its executor."""
    from catalog.sources.factory import open_source
    from cluster.ray.connection import is_remote_cluster

    if not is_remote_cluster(address):
        yield load(run, collection=collection, device=device), open_source(images, progress), None
        return

    from cluster.ray.executor import create_inference_config, open_executor
    from cluster.ray.image_source import open_cluster_source
    from eyespot.jobs.tables import RemoteExecution

    model = load(run, collection=collection, device="cpu")
    with (
        open_cluster_source(images, address, progress) as source,
        open_executor(
            address,
            [*source.shared_paths, model.directory, *filter(None, [collection])],
            None,
            progress,
            create_inference_config(device),
        ) as executor,
    ):
        mapper = executor.create_mapper(runs_networks=True, max_batch_size=1)
        yield model, source, RemoteExecution(mapper, executor.resolve_device(device))
