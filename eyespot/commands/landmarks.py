"""`eyespot landmarks`: transfer landmarks from a few photographs to all."""

from pathlib import Path
from typing import Annotated

from typer import Option

from eyespot import api, options
from eyespot.terminal import print_escaped


def locate_landmarks(
    run: options.RunArgument,
    images: options.ImageSourceArgument,
    source: Annotated[
        Path,
        Option(
            "--from",
            metavar="FILE|DIR",
            help="Landmarks of some images: TPS, CSV, or a directory of STEM.txt files.",
        ),
    ],
    out: Annotated[Path, Option(metavar="FILE.csv|.tps", help="The output file.")],
    device: options.DeviceOption = "auto",
) -> None:
    """Transfer landmarks from a few photographs to all, through the atlas."""
    points_by_file = api.landmarks(api.load(run, device=device), images, source, out)
    print_escaped(f"Wrote the landmarks of {len(points_by_file):,} images to {out}.")
