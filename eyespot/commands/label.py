"""`eyespot label`: add or remove a model's labels without retraining."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from eyespot import options
from eyespot.api import load
from eyespot.terminal import print_escaped, print_table

LabelNameArgument = Annotated[str, Argument(metavar="NAME", help="The label's name.")]


def add_label(
    run: options.RunArgument,
    name: LabelNameArgument,
    images: Annotated[
        list[Path] | None, Argument(metavar="[IMAGE]...", help="Example images of the label.")
    ] = None,
    items: Annotated[
        list[str] | None,
        Option("--item", metavar="ID", help="An example item of the label. Repeatable."),
    ] = None,
    text: Annotated[
        str | None, Option(metavar="WORDS", help="A description to encode instead of NAME.")
    ] = None,
    collection: options.CollectionOption = None,
    device: options.DeviceOption = "auto",
) -> None:
    """Add a label from a few examples or, with CLIP or SigLIP, from its name alone."""
    model = load(run, collection=collection, device=device)
    action = "Replaced" if name in model.added_labels else "Added"
    model.add_label(name, images or (), items=items or (), text=text)
    print_escaped(f"{action} {name!r}. `eyespot search --with` finds matching items.")


def remove_label(
    run: options.RunArgument, name: LabelNameArgument, collection: options.CollectionOption = None
) -> None:
    """Remove a label that `label add` added."""
    load(run, collection=collection, device="cpu").remove_label(name)
    print_escaped(f"Removed {name!r}.")


def show_labels(run: options.RunArgument, collection: options.CollectionOption = None) -> None:
    """List the added labels, with their example counts and text."""
    added_labels = load(run, collection=collection, device="cpu").added_labels
    rows = [[name, label.examples, label.text] for name, label in added_labels.items()]
    print_table(["label", "examples", "text"], rows)
