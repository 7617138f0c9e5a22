"""`eyespot demo`: train a model on synthetic moths."""

from pathlib import Path
from typing import Annotated

from typer import Option

from eyespot import fit_options, options
from eyespot.commands.fit import print_next_step
from eyespot.terminal import ProgressBars


def run_demo(
    out: Annotated[Path, Option(metavar="RUN", help="The run directory.")] = Path("runs/demo"),
    overrides: options.OverridesOption = None,
) -> None:
    """Train a model on synthetic moths. This needs no data and downloads nothing."""
    from cluster.pipeline import fit

    with ProgressBars() as progress:
        images = fit.run_demo(out, fit_options.parse_overrides(overrides), progress)
    print_next_step(out, images, ["--swap", "red", "blue"], "moth0000.png")
