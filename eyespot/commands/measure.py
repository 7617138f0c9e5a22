"""`eyespot measure`: measure traits in the original photographs."""

from typing import Annotated

from typer import Option

from eyespot import api, options
from eyespot.terminal import print_escaped


def measure_images(
    run: options.RunArgument,
    images: options.ImageSourceArgument,
    output_path: options.OutputCsvOption,
    palette: Annotated[
        str | None,
        Option(metavar="N|FILE", help="Fit N colours, or read a table of name and colour."),
    ] = None,
    regions: Annotated[
        str | None, Option(metavar="FILE|DIR|none", help="Named outlines on the atlas image.")
    ] = None,
    marks: Annotated[
        str | None,
        Option(metavar="DIR|FILE|none", help="Named outlines on a few images, to train on."),
    ] = None,
    scale: options.ScaleOption = None,
    standard: options.StandardOption = None,
    patches: options.PatchesOption = None,
    labels: Annotated[
        str | None, Option(metavar="FILE", help="A table with the column that --scale names.")
    ] = None,
    device: options.DeviceOption = "auto",
) -> None:
    """Measure sizes, colours and marks. The model stores the palette, regions and marks."""
    from eyespot.jobs.measurement.output_paths import OVERLAYS_SUFFIX, get_sibling_path

    table = api.measure(
        api.load(run, device=device),
        images,
        output_path,
        palette=palette,
        regions=regions,
        marks=marks,
        scale=scale,
        standard=standard,
        patches=patches,
        labels=labels,
    )
    overlays_path = get_sibling_path(output_path, OVERLAYS_SUFFIX)
    print_escaped(
        f"Wrote the traits of {len(table):,} specimens to {output_path}. Check {overlays_path}."
    )
