"""`eyespot evolve`: simulate the evolution of specimens under selection."""

from pathlib import Path
from statistics import fmean
from typing import Annotated

from typer import Option

from eyespot import options
from eyespot.api import load
from eyespot.terminal import ProgressBars, print_table


def evolve_population(
    run: options.RunArgument,
    out: options.OutputDirectoryOption = Path("evolution"),
    fitness: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]TERMS",
            help="A fitness landscape: colour:NAME|RANGE, trait:NAME, contrast:IMAGE, "
            "likeness:IMAGE, label:NAME, python:FILE.py:FUNCTION, or a sum such as "
            "'colour:orange - 2*contrast:leaves.jpg'. Repeatable. Default: the paper's orange "
            "and black.",
        ),
    ] = None,
    population: Annotated[int, Option(metavar="N", help="Individuals in each generation.")] = 1000,
    generations: Annotated[int, Option(metavar="N", help="Generations after the founders.")] = 500,
    start: Annotated[
        str, Option(metavar="sample|prior", help="The source of the founders.")
    ] = "sample",
    replicates: Annotated[int, Option(metavar="N", help="Populations under each landscape.")] = 1,
    drift: Annotated[int, Option(metavar="N", help="Populations without selection.")] = 5,
    selection: Annotated[
        float,
        Option(metavar="POWER", help="Sample parents in proportion to fitness to this power."),
    ] = 1.0,
    as_published: Annotated[
        bool, Option("--as-published", help="Use a fitness lookup table and score the whole image.")
    ] = False,
    seed: Annotated[
        int, Option(metavar="N", help="Random seed of the founders and all sampling.")
    ] = 0,
    device: options.DeviceOption = "auto",
) -> None:
    """Evolve a population of specimens under selection, and compare it with neutral drift."""
    from studies.evolution import experiment

    with ProgressBars() as progress:
        results = experiment.evolve(
            load(run, device=device),
            out,
            fitness or experiment.DEFAULT_FITNESS,
            progress,
            population=population,
            generations=generations,
            start=start,
            replicates=replicates,
            drift=drift,
            selection=selection,
            as_published=as_published,
            seed=seed,
        )
    verdicts = {True: "yes", False: "no", None: ""}
    header = ["landscape", "first mean", "last mean", "highest drift", "beyond drift", "figures"]
    rows = (
        [
            *(result.landscape, fmean(result.first), fmean(result.last)),
            *(max(result.drift, default=None), verdicts[result.beyond_drift], result.folder),
        ]
        for result in results
    )
    print_table(header, rows)
