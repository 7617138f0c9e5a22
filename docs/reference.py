"""Generate the reference pages from the code: python docs/reference.py"""

import inspect
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from textwrap import dedent
from typing import Any

import public
import settings

MIN_COMMON_PARAMETER_USES = 3
MAX_REPEATED_DESCRIPTION_WORDS = 8
"""A longer parameter description appears once, and later calls refer to it."""

COMMANDS_INTRODUCTION = """\
# Commands

Results go to standard output and progress to standard error. Invalid input exits with status 2 and
one error message; Ctrl-C exits with 130. `eyespot --version` prints the version, and
`eyespot --install-completion` installs shell completion.

## Common parameters

Each command lists those that it accepts.
"""
PYTHON_INTRODUCTION = """\
# Python API

```python
import eyespot

model = eyespot.load("runs/a")
codes = model.encode(["photos/moth0000.png", "photos/moth0001.png"])
midpoint = model.decode(codes.mean(0, keepdims=True))
scores = dict(zip(model.labels, model.classify("photos/moth0000.png")[0]))
hits = model.search("photos/moth0000.png", k=5, swap=("green", "red"))
print(hits[0].file, hits[0].score)
```

An image is a path, a file's bytes, or an array of uint8, uint16 or floats in 0..1. An array with
exactly the ladder's height and width is treated as preprocessed and is not segmented again.
Invalid input raises `eyespot.UserError`.

| object | attributes |
|---|---|
| a model | `labels`, `device`, and `manifest.effects` (each code's effect on the image) |
| a search hit | `id`, `file`, `score`, `similarity`, `probabilities` and its table's `columns` |
| an entry of `model.meanings()`, which prints as a sentence | `code`, `change`, `explained`, \
`place`, `extent`, `column`, `correlation` and `effect` (a per-pixel map) |

`evolve`, `render`, `Look` and `series` can also be imported from their modules in `studies`.
Undocumented names may change in any release.
"""


def render_pages() -> dict[str, str]:
    """Return the Markdown of each generated page by file name."""
    return {
        "commands.md": COMMANDS_INTRODUCTION + "".join(_iter_command_sections()),
        "python.md": PYTHON_INTRODUCTION + "".join(_iter_function_sections()),
        "settings.md": settings.render_page(),
    }


def _iter_command_sections() -> Iterator[str]:
    """Yield the table of common parameters, then one section per command."""
    commands = dict(public.iter_commands())
    rows_by_command = {
        name: {_format_row(option): option for option in command.params if not option.hidden}
        for name, command in commands.items()
    }
    use_counts = Counter(row for rows in rows_by_command.values() for row in rows)
    common_rows = [row for row, count in use_counts.items() if count >= MIN_COMMON_PARAMETER_USES]
    yield _format_table(sorted(common_rows, key=lambda row: (row.startswith("| `-"), row)))
    for name, rows in rows_by_command.items():
        usage_parameters = [
            option
            for option in rows.values()
            if option.required or option.param_type_name == "argument"
        ]
        usage = " ".join(["eyespot", name, *map(_format_syntax, usage_parameters)])
        yield f"\n## {name}\n\n`{usage}`\n\n{inspect.cleandoc(commands[name].help)}\n"
        if specific_rows := [row for row in rows if row not in common_rows]:
            yield _format_table(specific_rows)
        common_options = [rows[row] for row in rows if row in common_rows]
        if flags := [option.opts[0] for option in common_options if option not in usage_parameters]:
            yield f"\nCommon options: {_format_names(flags)}.\n"


def _format_table(rows: Iterable[str]) -> str:
    return "\n| parameter | default | description |\n|---|---|---|\n" + "".join(rows)


def _format_row(parameter: Any) -> str:
    cells = f"`{_format_syntax(parameter)}`", _format_default(parameter), parameter.help or ""
    return f"| {' | '.join(_unwrap_lines(cell).replace('|', '\\|') for cell in cells)} |\n"


def _format_syntax(parameter: Any) -> str:
    metavar = parameter.metavar or parameter.name.upper()
    if parameter.param_type_name == "argument":
        return metavar
    flags = " / ".join([*parameter.opts, *parameter.secondary_opts])
    return flags if parameter.is_flag else f"{flags} {metavar}"


def _format_default(parameter: Any) -> str:
    if parameter.required:
        return "required"
    is_unset = parameter.default is None or parameter.default is False or parameter.default == ""
    return "" if is_unset else f"`{parameter.default}`"


def _format_names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _unwrap_lines(text: str) -> str:
    return " ".join(text.split())


def parse_docstring(function: object) -> tuple[str, dict[str, str], str, dict[str, str]]:
    """Split a Google-style docstring into its description, Args, Returns and Raises."""
    docstring = inspect.getdoc(function) or ""
    description, *parts = re.split(r"^(Args|Returns|Raises):\n", docstring, flags=re.MULTILINE)
    sections = defaultdict(str, zip(parts[::2], map(dedent, parts[1::2]), strict=True))

    def parse_entries(section: str) -> dict[str, str]:
        entries = re.findall(r"^(\S+): (.*(?:\n .*)*)", sections[section], re.MULTILINE)
        return {name: _unwrap_lines(text) for name, text in entries}

    returns = _unwrap_lines(sections["Returns"])
    return _unwrap_lines(description), parse_entries("Args"), returns, parse_entries("Raises")


def _iter_function_sections() -> Iterator[str]:
    """Yield a heading, signature, description, parameters, result and errors for each call."""
    first_use_by_parameter: dict[tuple[str, str], str] = {}
    for name, function in public.iter_functions():
        description, parameters, returns, errors = parse_docstring(function)
        yield f"\n## {name}\n\n"
        if callable(function):
            yield f"`{name}{inspect.Signature(public.get_parameters(function))}`\n\n"
        yield f"{description}\n"
        items, repeated_parameters = [], defaultdict(list)
        for parameter, text in parameters.items():
            first_use = first_use_by_parameter.setdefault((parameter, text), name)
            if first_use != name and len(text.split()) > MAX_REPEATED_DESCRIPTION_WORDS:
                repeated_parameters[first_use].append(parameter)
            else:
                items.append(f"`{parameter}`: {text}")
        for first_use, names in repeated_parameters.items():
            anchor = first_use.replace(".", "").lower()
            items.append(f"{_format_names(names)}: As in [`{first_use}`](#{anchor}).")
        if returns:
            items.append(f"**Returns:** {returns}")
        items += [f"**Raises** `{error}`: {text}" for error, text in errors.items()]
        if items:
            yield "".join(f"\n- {item}" for item in items) + "\n"


if __name__ == "__main__":
    for file_name, markdown in render_pages().items():
        Path(__file__).with_name(file_name).write_text(markdown, encoding="utf-8")
