"""`eyespot doctor`: check an installation."""

import json
import sys

from eyespot import options
from eyespot.terminal import escape_control_characters, print_table

RESULT_KEYS = "subject", "state", "found", "cure"
"""The JSON key and table heading for each field of `DiagnosticResult`."""


def check_installation(as_json: options.JsonOption = False) -> None:
    """Show versions, devices and cached weights, with fixes. Exits with 1 if there is a problem."""
    from eyespot.diagnostics import run_diagnostics

    results = list(run_diagnostics())
    if as_json:
        print(json.dumps([dict(zip(RESULT_KEYS, result, strict=True)) for result in results]))
    else:
        print_table(RESULT_KEYS[:3], (result[:3] for result in results))
        for fix in dict.fromkeys(result.fix for result in results if result.fix):
            print(f"\n{escape_control_characters(fix)}")
    if any(result.state == "problem" for result in results):
        sys.exit(1)
