"""`eyespot search`: find items by image, text or labels."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from eyespot import options
from eyespot.api import load
from eyespot.terminal import print_table
from index.options import (
    DEFAULT_METHOD,
    DISTANCES,
    EDIT_WEIGHT,
    FILTER_WEIGHT,
    METHODS,
    TEXT_EDIT_WEIGHT,
)


def search_collection(
    run: options.RunArgument,
    image: Annotated[
        Path | None, Argument(metavar="[IMAGE]", help="The query image, if any.")
    ] = None,
    text: Annotated[
        str | None, Option(metavar="WORDS", help="A text query. Requires CLIP or SigLIP.")
    ] = None,
    space: Annotated[
        str | None,
        Option(
            metavar="z1|z2|z3|z4|ladder|shape|features|templates",
            help="The embedding space. Default: ladder, or templates with labels.",
        ),
    ] = None,
    k: Annotated[int, Option("-k", metavar="N", help="The number of hits.")] = 10,
    with_labels: Annotated[
        list[str] | None,
        Option("--with", metavar="LABEL", help="A label or text that hits must match."),
    ] = None,
    without_labels: Annotated[
        list[str] | None,
        Option("--without", metavar="LABEL", help="A label or text that hits must not match."),
    ] = None,
    swap: Annotated[
        tuple[str, str] | None,
        Option(metavar="OLD NEW", help="Replace label OLD with NEW in the query."),
    ] = None,
    where: Annotated[
        list[str] | None,
        Option(
            metavar="COLUMN=VALUE",
            help="Filter by a column's value, or compare a column or trait with a number, as in "
            "'orange_share>0.05'. Repeatable.",
        ),
    ] = None,
    method: Annotated[
        str, Option(metavar="|".join(METHODS), help="The default ranking, or a WDVec paper method.")
    ] = DEFAULT_METHOD,
    edit_weight: Annotated[
        float | None,
        Option(
            metavar="W",
            help=f"Weight of the labels against image similarity. Default: {EDIT_WEIGHT:g} for a "
            f"swap, {TEXT_EDIT_WEIGHT:g} for a swap with text, otherwise {FILTER_WEIGHT:g}.",
        ),
    ] = None,
    distance: Annotated[
        str | None,
        Option(metavar="|".join(DISTANCES), help="The metric for the ladder and its levels."),
    ] = None,
    power: Annotated[
        float | None, Option(metavar="P", help="The order of the minkowski distance. Default: 1.")
    ] = None,
    as_json: options.JsonOption = False,
    collection: options.CollectionOption = None,
    device: options.DeviceOption = "auto",
) -> None:
    """Find items by an image, text, labels, or a combination of these."""
    from serving.model.search import SearchOptions

    model = load(run, collection=collection, device=device)
    search_options = SearchOptions(
        k=k,
        text=text,
        space=space,
        with_labels=with_labels or (),
        without_labels=without_labels or (),
        swap=swap,
        where=where or (),
        method=method,
        edit_weight=edit_weight,
        distance=distance,
        power=power,
    )
    hits = model.searcher.find_hits(image, search_options)
    if as_json:
        print(json.dumps([hit.to_dict() for hit in hits]))
    elif not hits:
        print("No item matches this query.")
    else:
        exclusive_columns = {column.name for column in model.manifest.columns if column.exclusive}
        columns = [name for name in hits[0].columns if name in exclusive_columns]
        probability_headings = [f"p({label})" for label in hits[0].probabilities]
        rows = []
        for hit in hits:
            scores = [hit.score, hit.similarity, *hit.probabilities.values()]
            rows.append([hit.file, *scores, *map(hit.columns.get, columns), hit.id])
        print_table(["file", "score", "similarity", *probability_headings, *columns, "id"], rows)
