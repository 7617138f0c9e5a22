"""List the public commands and functions, for the reference pages and the interface snapshot."""

import inspect
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

from typer.main import get_command

import eyespot
from eyespot.client.client import Client
from eyespot.client.index_client import RemoteCollectionEditor
from eyespot.command import app
from serving.collection.editor import CollectionEditor
from serving.model.model import Model

MODEL_MEMBERS = (
    *("prepare", "segment", "encode", "decode", "generate", "describe", "typicality"),
    *("shape", "to_atlas", "from_atlas", "meanings", "objects", "traits"),
    *("classify", "explain", "search", "search_many", "embed", "export", "spaces", "refresh"),
    *("index", "add_label", "remove_label", "added_labels"),
)
CLIENT_METHODS = (
    *("encode", "classify", "embed", "search", "search_many"),
    *("items", "item", "thumbnail", "info"),
)
EDITOR_METHODS = ("add", "upsert", "relabel", "remove", "compact", "rebuild")
STUDY_FUNCTIONS = ("evolve", "render", "Look", "series.interpolation", "series.edit_between")


def iter_commands(group: Any = None, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each leaf command with its full name, such as "index add"."""
    for name, command in (group or get_command(app)).commands.items():
        if hasattr(command, "commands"):
            yield from iter_commands(command, f"{prefix}{name} ")
        else:
            yield prefix + name, command


def iter_functions() -> Iterator[tuple[str, Callable | property]]:
    """Yield each public function, method and property with its documented name."""
    for name in sorted([*eyespot.__all__, "open"]):
        if name not in STUDY_FUNCTIONS and inspect.isfunction(function := getattr(eyespot, name)):
            yield f"eyespot.{name}", function
    for name in MODEL_MEMBERS:
        yield f"model.{name}", getattr(Model, name)
    for name in EDITOR_METHODS:
        yield f"model.index.{name}", getattr(CollectionEditor, name)
    for name in CLIENT_METHODS:
        yield f"client.{name}", getattr(Client, name)
    for name in EDITOR_METHODS[:4]:
        yield f"client.index.{name}", getattr(RemoteCollectionEditor, name)
    for name in STUDY_FUNCTIONS:
        yield f"eyespot.{name}", attrgetter(name)(eyespot)


def get_parameters(function: Callable | property) -> list[inspect.Parameter]:
    """Return the parameters of `function`, without `self` or annotations."""
    if isinstance(function, property):
        return []
    return [
        parameter.replace(annotation=parameter.empty)
        for name, parameter in inspect.signature(function).parameters.items()
        if name != "self"
    ]
