"""`eyespot audit`: list likely data errors in a model's collection."""

from typing import Annotated

from typer import Option

from eyespot import api, options
from eyespot.terminal import print_escaped


def audit_collection(
    run: options.RunArgument,
    output_path: options.OutputCsvOption,
    images: Annotated[
        list[str] | None,
        Option(
            "--images",
            metavar="IMAGES",
            help="The original photographs, to find crops that cut through a specimen. Repeatable.",
        ),
    ] = None,
    group_column: Annotated[
        str | None, Option(metavar="NAME", help="Images with equal values show the same specimen.")
    ] = None,
    collection: options.CollectionOption = None,
    device: options.DeviceOption = "auto",
) -> None:
    """List duplicates, split leaks, likely label errors and outliers.

    An HTML review page is written beside --out.
    """
    from eyespot.jobs.audit import get_review_page_path
    from index.audit.findings import FINDING_KINDS

    model = api.load(run, collection=collection, device=device)
    kinds = api.audit(model, output_path, images=images or (), group_column=group_column).kind
    counts = ", ".join(f"{kind} {(kinds == kind).sum():,}" for kind in FINDING_KINDS)
    page_path = get_review_page_path(output_path)
    print_escaped(f"Wrote the findings to {output_path}: {counts}. Review them in {page_path}.")
