"""Entry point of the `eyespot` command: subcommand registration, error handling and signals."""

import _thread
import errno
import io
import os
import re
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial, wraps
from typing import Annotated, NamedTuple

import typer

from catalog.runtime.errors import DoubtfulImage, FreeWords, UserError, is_disk_full
from catalog.runtime.gc import reduce_gc_frequency
from catalog.version import VERSION
from eyespot.commands import index, label
from eyespot.commands.audit import audit_collection
from eyespot.commands.classify import classify_images
from eyespot.commands.demo import run_demo
from eyespot.commands.doctor import check_installation
from eyespot.commands.encode import encode_images
from eyespot.commands.evaluate import evaluate_classifier
from eyespot.commands.evolve import evolve_population
from eyespot.commands.fit import fit_model
from eyespot.commands.inspect import inspect_images
from eyespot.commands.landmarks import locate_landmarks
from eyespot.commands.measure import measure_images
from eyespot.commands.open import open_workbench
from eyespot.commands.render import render_stimuli
from eyespot.commands.report import generate_report
from eyespot.commands.search import search_collection
from eyespot.commands.segment import segment_images
from eyespot.commands.serve import serve_model
from eyespot.commands.submit import submit_job
from eyespot.commands.sweep import sweep_settings
from eyespot.extras import TRAIN_REQUIREMENTS, USE_REQUIREMENTS, require_extra
from eyespot.terminal import print_to_stderr


class Command(NamedTuple):
    """A subcommand. If `is_resumable`, running it again continues an interrupted run."""

    name: str
    function: Callable[..., None]
    requirements: Mapping[str, str] = USE_REQUIREMENTS
    """Optional modules that must be installed before `function` starts."""
    is_resumable: bool = False


COMMANDS = (
    Command("demo", run_demo, USE_REQUIREMENTS | TRAIN_REQUIREMENTS, is_resumable=True),
    Command("open", open_workbench, USE_REQUIREMENTS | TRAIN_REQUIREMENTS),
    Command("inspect", inspect_images, {}),
    Command("segment", segment_images),
    Command("fit", fit_model, USE_REQUIREMENTS | TRAIN_REQUIREMENTS, is_resumable=True),
    Command("encode", encode_images),
    Command("classify", classify_images),
    Command("search", search_collection),
    Command("landmarks", locate_landmarks),
    Command("measure", measure_images),
    Command("evaluate", evaluate_classifier),
    Command("audit", audit_collection),
    Command("serve", serve_model),
    Command("report", generate_report),
    Command("evolve", evolve_population, is_resumable=True),
    Command("render", render_stimuli),
    Command("sweep", sweep_settings, USE_REQUIREMENTS | TRAIN_REQUIREMENTS, is_resumable=True),
    Command("submit", submit_job, {}),
    Command("doctor", check_installation, {}),
)
"""In the order in which the help lists them."""
INDEX_COMMANDS = (
    Command("add", index.add_items),
    Command("remove", index.remove_items),
    Command("rebuild", index.rebuild_index),
    Command("compact", index.compact_index),
    Command("export", index.export_vectors),
)
LABEL_COMMANDS = (
    Command("add", label.add_label),
    Command("remove", label.remove_label),
    Command("show", label.show_labels),
)
INTERRUPTED_EXIT_CODE = 130


def _show_warning(
    show_default: Callable[..., None], message: Warning | str, *arguments: object
) -> None:
    """Print warnings about user input without a source location; delegate all others."""
    if isinstance(message, DoubtfulImage | FreeWords):
        print_to_stderr(f"Warning: {message}")
    else:
        show_default(message, *arguments)


def _format_os_error(error: OSError) -> str:
    """Return a message for an `error` that the user can fix, and otherwise ""."""
    if is_disk_full(error):
        subject = error.filename or "the output"
        return f"The disk is full, so {subject} is not written. Free some space and try again."
    if error.errno == errno.EFBIG:
        return "The output exceeds the file size limit of the file system or of `ulimit -f`."
    return f"{error.filename}: {error.strerror}. Check the path." if error.filename else ""


def _flush_or_discard_stdout() -> None:
    """Flush stdout. If that fails, redirect it to the null device, so that exit does not retry."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _wrap_with_error_handling(command: Command) -> Callable[..., None]:
    """Wrap `command` to exit with one message, not a traceback, on a user error or Ctrl-C."""
    checked_function = require_extra(command.function, command.requirements)

    @wraps(command.function)
    def run_command(**arguments: object) -> None:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = partial(_show_warning, warnings.showwarning)
                checked_function(**arguments)
            # Otherwise a write error in buffered output would surface only at interpreter exit.
            sys.stdout.flush()
        except UserError as error:
            print_to_stderr(f"Error: {error}")
            sys.exit(2)
        except OSError as error:
            if not (message := _format_os_error(error)):
                raise
            _flush_or_discard_stdout()
            print_to_stderr(f"Error: {message}")
            sys.exit(2)
        except KeyboardInterrupt:
            hint = " Run the same command to resume." if command.is_resumable else ""
            print_to_stderr(f"Stopped.{hint}")
            sys.exit(INTERRUPTED_EXIT_CODE)

    return run_command


def _register_commands(group: typer.Typer, commands: Iterable[Command]) -> None:
    for command in commands:
        # Without short_help, Click truncates a long first sentence in the command list.
        summary = re.split(r"(?<=\.)\s", command.function.__doc__ or "")[0]
        group.command(command.name, short_help=summary)(_wrap_with_error_handling(command))


app = typer.Typer(
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
_register_commands(app, COMMANDS)
_index_group = typer.Typer(help="Edit the searchable collection.", no_args_is_help=True)
_register_commands(_index_group, INDEX_COMMANDS)
app.add_typer(_index_group, name="index")
_label_group = typer.Typer(help="Add or remove labels without retraining.", no_args_is_help=True)
_register_commands(_label_group, LABEL_COMMANDS)
app.add_typer(_label_group, name="label")


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"eyespot {VERSION}")
        raise typer.Exit


@app.callback()
def _handle_global_options(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Encode, generate, classify and search a directory of images."""


def _redeliver_interrupt(unraisable: sys.UnraisableHookArgs) -> None:
    """Raise again a KeyboardInterrupt that Python discarded in a destructor or a C callback.

    This happens when Ctrl-C arrives during a libvips callback, for example.
    """
    if unraisable.exc_type is KeyboardInterrupt:
        # Delayed, because an interrupt inside this hook would be discarded too.
        threading.Timer(0.05, _thread.interrupt_main).start()
    else:
        sys.__unraisablehook__(unraisable)


def main() -> None:
    reduce_gc_frequency()
    # Handle SIGTERM like Ctrl-C, and restore SIGINT, which shells ignore in background jobs.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.default_int_handler)
    sys.unraisablehook = _redeliver_interrupt
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="eyespot")
