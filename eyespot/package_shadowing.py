"""Prevent a user's cluster.py or index/ from shadowing Eyespot's package of the same name."""

import sys
import warnings
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path


def import_shadowed_packages() -> None:
    """Import every top-level package of Eyespot that another module on `sys.path` shadows."""
    _import_if_shadowed("catalog")
    from catalog.version import PACKAGES

    for name in reversed(PACKAGES):
        _import_if_shadowed(name)


def _import_if_shadowed(name: str) -> None:
    """Import `name` from Eyespot's installation directory if `sys.path` resolves it elsewhere."""
    bundled = PathFinder.find_spec(name, [str(Path(__file__).parents[1])])
    resolved = find_spec(name)
    # `bundled` is None in code that Ray has uploaded, where each package has its own directory.
    if not (bundled and bundled.loader and resolved) or resolved.origin == bundled.origin:
        return
    for module_name in [key for key in sys.modules if key.partition(".")[0] == name]:
        del sys.modules[module_name]
    sys.modules[name] = module_from_spec(bundled)
    bundled.loader.exec_module(sys.modules[name])
    # `python -m eyespot` runs none of the user's code, so it needs no warning.
    if sys.argv[0] != "-m":
        warnings.warn(
            f"`import {name}` now resolves to Eyespot's package, not {resolved.origin}. "
            "To use your module as well, import it before eyespot, or rename it.",
            stacklevel=4,
        )
