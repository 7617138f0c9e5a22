"""`eyespot open`: serve the browser workbench for a directory of photographs."""

import threading
import time
import webbrowser
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from eyespot import api, fit_options, options


def open_workbench(
    directory: Annotated[
        Path, Argument(metavar="[FOLDER]", help="The directory of photographs and any label table.")
    ] = Path(),
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 selects a free port.")] = 0,
    overrides: options.OverridesOption = None,
    no_browser: Annotated[bool, Option("--no-browser", help="Only print the URL.")] = False,
) -> None:
    """Run a study in the browser, from photographs to results, until Ctrl-C."""
    with api.open(directory, port=port, settings=fit_options.parse_overrides(overrides)) as url:
        print(f"The study is at {url}\nKeep this running while you use it.", flush=True)
        if not no_browser:
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
        with suppress(KeyboardInterrupt):
            while True:
                time.sleep(60)
