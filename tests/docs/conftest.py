"""Parse an `eyespot` command line without running it."""

import shlex

import pytest
from typer.main import get_command

from eyespot.command import app


@pytest.fixture(scope="session")
def parse_command():
    root = get_command(app)

    def parse_command(line):
        _, *arguments = shlex.split(line, comments=True)
        command = root
        while hasattr(command, "commands") and not arguments[0].startswith("-"):
            command = command.commands[arguments.pop(0)]
        if command.name == "submit" and "--" in arguments:
            parse_command(shlex.join(arguments[arguments.index("--") :]))
        if command is root:
            # Parsing an eager option would run its callback, so only check that it exists.
            assert arguments[0] in ["--help", *(option.opts[0] for option in root.params)]
        else:
            command.make_context(
                "eyespot", [argument for argument in arguments if argument != "--help"]
            )

    return parse_command
