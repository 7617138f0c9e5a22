"""Record the public functions, flags, settings and routes, to detect breaking changes.

python docs/snapshot.py

This overwrites SNAPSHOT_PATH. Each release's snapshot is stored with its fixture and never changes.
All snapshots are compared as text, so their keys and guarantee strings must not be reworded.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields
from operator import attrgetter
from pathlib import Path
from pkgutil import resolve_name
from typing import get_type_hints

from pydantic import BaseModel

import eyespot
import public
from cluster.presets.config import iter_setting_fields
from serving.application import create_app
from serving.model.model import Model
from studies.evolution import landscapes
from studies.evolution.settings import EvolutionSettings

TESTS_DIRECTORY = Path(__file__).parents[1] / "tests"
SNAPSHOT_PATH = TESTS_DIRECTORY / "docs" / "interface.json"
RELEASE_SNAPSHOT_PATHS = sorted(TESTS_DIRECTORY.glob("format/*/interface.json"))

Interface = dict[str, dict[str, list[str]]]
"""The guarantees, such as a default or position, by public name and then by member or parameter."""
OPTIONAL = "optional"

APPLICATION_PATH = "cluster.serve:application"
IMPORT_PATHS = (
    # Every registered model stores this path.
    "serving.pyfunc._load_pyfunc",
    "studies.evolution.experiment.evolve",
    "studies.stimuli.render.Look",
    "studies.stimuli.render.render",
    "studies.stimuli.series.edit_between",
    "studies.stimuli.series.interpolation",
)
"""Functions that user code or stored files refer to by import path."""
RESULT_CLASSES = {
    "Change": "serving.collection.results:EditResult",
    "Departure": "index.explanations:LabelExplanation",
    "Hit": "serving.collection.results:Hit",
    "Outcome": "studies.evolution.experiment:EvolutionResult",
    "Swept": "cluster.sweeps.sweep:SweepResult",
}
"""Classes that users receive but never import, by snapshot key. Only their attributes are fixed."""
TEMPLATE_MEMBERS = {
    "index.templates.Critics": ("affine", "environment_templates", "representations", "templates"),
    "index.templates.Templates": ("class_distances", "environments", "thresholds"),
}
"""The classes and attributes that methods.md documents."""


def describe_interface() -> Interface:
    model = Model(TESTS_DIRECTORY / "format" / "1" / "model")
    return dict(
        [
            *_iter_functions(),
            *_iter_attributes(model),
            *_iter_config_names(),
            *_iter_commands(),
            *_iter_routes(model),
        ]
    )


def iter_breaking_changes(old: Interface, new: Interface) -> Iterator[str]:
    """Yield a message for each change in `new` that would break a user of `old`."""
    for name, members in old.items():
        if name not in new:
            yield f"{name} was removed"
            continue
        for member, guarantees in members.items():
            if member not in new[name]:
                yield f"{name} no longer has {member}"
            elif violated := [text for text in guarantees if text not in new[name][member]]:
                yield f"{name}: {member} is no longer {', '.join(violated)}"
        for member, guarantees in new[name].items():
            if member not in members and OPTIONAL not in guarantees:
                yield f"{name} now requires {member}"


def _list_guarantees(required: bool, default: object = None, *extra_guarantees: str) -> list[str]:
    if required:
        return list(extra_guarantees)
    default_guarantee = [] if default is None else [f"by default {default}"]
    return [OPTIONAL, *default_guarantee, *extra_guarantees]


def _describe_names(names: Iterable[str]) -> dict[str, list[str]]:
    """Describe members whose only guarantee is that they exist."""
    return {name: [OPTIONAL] for name in names}


def describe_parameters(function: Callable | property) -> dict[str, list[str]]:
    members = {}
    for index, parameter in enumerate(public.get_parameters(function)):
        position = [] if parameter.kind == parameter.KEYWORD_ONLY else [f"in place {index}"]
        is_required = parameter.default is parameter.empty
        members[parameter.name] = _list_guarantees(is_required, parameter.default, *position)
    return members


def _iter_functions() -> Iterator[tuple[str, dict]]:
    for name, function in public.iter_functions():
        yield name, describe_parameters(function)
    for path in IMPORT_PATHS:
        yield path, describe_parameters(resolve_name(path))
    [arguments, *_] = get_type_hints(resolve_name(APPLICATION_PATH)).values()
    yield APPLICATION_PATH, _describe_fields(arguments)
    yield "the settings of evolve", _describe_fields(EvolutionSettings)


def _describe_fields(settings: type[BaseModel]) -> dict[str, list[str]]:
    return {
        name: _list_guarantees(field.is_required(), field.default)
        for name, field in settings.model_fields.items()
    }


def _iter_attributes(model: Model) -> Iterator[tuple[str, dict]]:
    yield (
        "eyespot.UserError",
        _describe_names(base.__name__ for base in eyespot.UserError.__mro__[:-1]),
    )
    for name in ("device", "labels", "manifest.effects"):
        yield f"model.{name}", _describe_names([type(attrgetter(name)(model)).__name__])
    for name, path in RESULT_CLASSES.items():
        yield name, _describe_names(_list_members(resolve_name(path), property))
    for path, documented in TEMPLATE_MEMBERS.items():
        members = _list_members(resolve_name(path), object)
        yield path, _describe_names(name for name in documented if name in members)


def _list_members(cls: type, member_type: type) -> list[str]:
    """Return the names of a dataclass's fields and of its class attributes of `member_type`."""
    names = [name for name, value in vars(cls).items() if isinstance(value, member_type)]
    return [*(field.name for field in fields(cls)), *names]


def _iter_config_names() -> Iterator[tuple[str, dict]]:
    """Yield the names that users write in settings and fitness landscapes."""
    yield "settings", _describe_names([name for name, _ in iter_setting_fields()])
    yield "fitness terms", _describe_names(landscapes.TERM_KINDS)
    colours = {name: [OPTIONAL, bounds] for name, bounds in landscapes.COLOUR_RANGES.items()}
    yield "fitness colours", colours


def _iter_commands() -> Iterator[tuple[str, dict]]:
    for name, command in public.iter_commands():
        members = {}
        for option in command.params:
            if option.param_type_name == "argument":
                names = [f"argument {sum(member.startswith('argument') for member in members)}"]
            else:
                names = [*option.opts, *option.secondary_opts]
            syntax = [
                "a switch" if getattr(option, "is_flag", False) else f"{option.nargs} at a time"
            ]
            if option.multiple:
                syntax.append("repeatable")
            members |= dict.fromkeys(
                names, _list_guarantees(option.required, option.default, *syntax)
            )
        yield f"eyespot {name}", members


def _iter_routes(model: Model) -> Iterator[tuple[str, dict]]:
    openapi = create_app(model).openapi()

    def describe_body(message: dict, is_request: bool) -> dict[str, list[str]]:
        schema = message.get("content", {}).get("application/json", {}).get("schema", {})
        if "$ref" in schema:
            schema = openapi["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
        required = schema.get("required", ()) if is_request else ()
        return {
            name: _list_guarantees(name in required, field.get("default"), *_list_json_types(field))
            for name, field in schema.get("properties", {}).items()
        }

    for path, methods in openapi["paths"].items():
        for method, route in methods.items():
            name = f"{method.upper()} {path}"
            query = {
                field["name"]: _list_guarantees(field["required"], field["schema"].get("default"))
                for field in route.get("parameters", ())
            }
            yield name, query | describe_body(route.get("requestBody", {}), True)
            yield f"the reply to {name}", describe_body(route["responses"]["200"], False)


def _list_json_types(field: dict) -> list[str]:
    return [variant["type"] for variant in field.get("anyOf", [field]) if "type" in variant]


if __name__ == "__main__":
    entries = [
        f" {json.dumps(name)}: {{"
        + ",".join(f"\n  {json.dumps(member)}: {json.dumps(members[member])}" for member in members)
        + "\n }"
        for name, members in sorted(describe_interface().items())
    ]
    SNAPSHOT_PATH.write_text("{\n" + ",\n".join(entries) + "\n}\n", encoding="utf-8")
