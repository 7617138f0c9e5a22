"""`eyespot classify`: write label probabilities for images."""

from typing import Annotated

from typer import Option

from eyespot import options
from eyespot.commands.encode import open_model_and_source
from eyespot.terminal import ProgressBars, print_escaped


def classify_images(
    run: options.RunArgument,
    images: options.ImageSourceArgument,
    output_path: options.OutputCsvOption,
    explain: Annotated[
        bool, Option("--explain", help="Add how each image differs from its class templates.")
    ] = False,
    device: options.DeviceOption = "auto",
    address: options.AddressOption = None,
    collection: options.CollectionOption = None,
) -> None:
    """Write each image's probability for every label."""
    from eyespot.jobs.tables import write_scores

    with (
        ProgressBars() as progress,
        open_model_and_source(run, images, device, address, progress, collection) as resources,
    ):
        model, source, remote = resources
        count = write_scores(model, source, output_path, progress, explain, remote)
    print_escaped(f"Wrote the results for {count:,} images to {output_path}.")
