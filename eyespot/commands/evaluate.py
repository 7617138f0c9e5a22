"""`eyespot evaluate`: score a model against true labels."""

import json
from typing import Annotated

from typer import Option

from eyespot import options
from eyespot.api import load
from eyespot.terminal import ProgressBars, print_table


def evaluate_classifier(
    run: options.RunArgument,
    images: options.ImageSourceArgument,
    labels: Annotated[
        str | None, Option(metavar="FILE", help="The true labels, unless the shards include them.")
    ] = None,
    id_column: options.IdColumnOption = None,
    as_json: options.JsonOption = False,
    device: options.DeviceOption = "auto",
) -> None:
    """Score the model against true labels, on the test split if the table defines one."""
    from eyespot.jobs.evaluation import evaluate_model

    with ProgressBars() as progress:
        scores = evaluate_model(load(run, device=device), images, labels, id_column or "", progress)
    if as_json:
        print(json.dumps(scores))
        return
    breakdowns = {"column": scores.pop("columns"), "label": scores.pop("labels")}
    print_table(["measure", "value"], scores.items())
    for kind, rows in breakdowns.items():
        if rows:
            print()
            header = [kind, *next(iter(rows.values()))]
            print_table(header, ([name, *row.values()] for name, row in rows.items()))
