"""Build the command line of each workbench job. Paths are relative to the project directory."""

import re
import shlex
import subprocess
import sys
from collections.abc import Callable

from eyespot.workbench import annotations
from eyespot.workbench.project import (
    LANDMARKS_FILE,
    MASKS_DIRECTORY,
    REPORT_DIRECTORY,
    RUN_DIRECTORY,
    STIMULI_DIRECTORY,
    TRAITS_FILE,
    WORK_DIRECTORY,
    Project,
)

CommandArguments = list[str]


def format_command_line(arguments: CommandArguments) -> str:
    """Return the `eyespot` command, quoted for this platform's shell."""
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return join(["eyespot", *arguments])


def parse_command_lines(script: str) -> dict[str, str]:
    """Return the `format_command_line` results in `script`, by subcommand.

    A newline inside a POSIX shell's quotes is part of an argument and does not end the command.
    """
    token = r"[^\r\n]" if sys.platform == "win32" else r"""'[^']*'|"'"|[^'\n]"""
    matches = re.finditer(rf"^eyespot (\w+)(?:{token})*", script, re.MULTILINE)
    return {match[1]: match[0] for match in matches}


def _format_flags(**options: object) -> CommandArguments:
    """Return --name=value flags, omitting empty values and repeating the flag for a tuple.

    The equals sign prevents a value from being parsed as a flag.
    """
    arguments = []
    for name, option in options.items():
        for value in filter(None, option if isinstance(option, tuple) else [option]):
            arguments.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}"))
    return arguments


def _get_image_path(project: Project) -> str:
    return f"./{project.options.images}".rstrip("/")


def _get_existing_path(project: Project, name: str) -> str:
    """Return the relative path of the work file `name`, or "" if it does not exist."""
    return f"{WORK_DIRECTORY}/{name}" if (project.work_directory / name).exists() else ""


def _build_label_flags(project: Project) -> CommandArguments:
    options = project.options
    if not options.table:
        return []
    return _format_flags(
        labels=f"./{options.table}",
        label_column=options.label_columns,
        group_column=options.group_column,
        id_column=options.id_column,
        batch_column=options.batch_column,
    )


def _build_inspect_command(project: Project) -> CommandArguments:
    return ["inspect", _get_image_path(project), *_build_label_flags(project)]


def _build_fit_command(project: Project) -> CommandArguments:
    options = project.options
    has_masks = options.use_masks and bool(project.mask_paths)
    flags = _format_flags(
        masks=has_masks and f"{WORK_DIRECTORY}/{MASKS_DIRECTORY}",
        preset=options.preset,
        standard=options.has_chart and "colorchecker",
        scale=options.scale,
        objects=options.has_objects and "each",
        set=project.overrides,
        out=f"{WORK_DIRECTORY}/{RUN_DIRECTORY}",
    )
    return ["fit", _get_image_path(project), *_build_label_flags(project), *flags]


def _build_landmarks_command(project: Project) -> CommandArguments:
    paths = [
        f"--from={WORK_DIRECTORY}/{annotations.ATLAS_LANDMARKS_FILE}",
        f"--out={WORK_DIRECTORY}/{LANDMARKS_FILE}",
    ]
    return ["landmarks", f"{WORK_DIRECTORY}/{RUN_DIRECTORY}", _get_image_path(project), *paths]


def _build_measure_command(project: Project) -> CommandArguments:
    flags = _format_flags(
        palette=_get_existing_path(project, annotations.PALETTE_FILE) or project.options.colours,
        regions=_get_existing_path(project, annotations.POLYGON_FILES["regions"]) or "none",
        marks=_get_existing_path(project, annotations.POLYGON_FILES["marks"]) or "none",
        out=f"{WORK_DIRECTORY}/{TRAITS_FILE}",
    )
    return ["measure", f"{WORK_DIRECTORY}/{RUN_DIRECTORY}", _get_image_path(project), *flags]


def _build_report_command(project: Project) -> CommandArguments:
    options = project.options
    flags = _format_flags(
        test=options.test,
        covariate=options.covariates if options.test else (),
        tree=options.tree and f"./{options.tree}",
        tip_column=options.tree and options.tip_column,
        brief=not (options.in_full or options.tree),
        out=f"{WORK_DIRECTORY}/{REPORT_DIRECTORY}",
    )
    return ["report", f"{WORK_DIRECTORY}/{RUN_DIRECTORY}", *_build_label_flags(project), *flags]


def _build_render_command(project: Project) -> CommandArguments:
    options = project.options
    flags = _format_flags(
        trait=options.trait and f"{options.trait}={options.values}",
        traverse=not options.trait and options.level,
        steps=not options.trait and 5,
        region=options.region,
        on_photograph=bool(options.trait),
        dpi=options.dpi,
        film="none",
        out=f"{WORK_DIRECTORY}/{STIMULI_DIRECTORY}",
    )
    photo_path = f"{_get_image_path(project)}/{options.photograph}"
    return ["render", f"{WORK_DIRECTORY}/{RUN_DIRECTORY}", photo_path, *flags]


COMMAND_BUILDERS: dict[str, Callable[[Project], CommandArguments]] = {
    "inspect": _build_inspect_command,
    "estimate": lambda project: [*_build_fit_command(project), "--dry-run"],
    "fit": _build_fit_command,
    "landmarks": _build_landmarks_command,
    "measure": _build_measure_command,
    "report": _build_report_command,
    "render": _build_render_command,
}
