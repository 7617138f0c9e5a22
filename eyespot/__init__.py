"""Encode, generate, classify and search a directory of images."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from eyespot.package_shadowing import import_shadowed_packages

import_shadowed_packages()

from catalog.runtime.errors import DoubtfulImage, UserError
from catalog.version import VERSION
from eyespot import api
from eyespot.extras import TRAIN_REQUIREMENTS, USE_REQUIREMENTS, require_extra

if TYPE_CHECKING:
    from eyespot.client.client import Client
    from studies.evolution.experiment import evolve
    from studies.stimuli import series
    from studies.stimuli.render import Look, render

__version__ = VERSION
audit = require_extra(api.audit)
fit = require_extra(api.fit, USE_REQUIREMENTS | TRAIN_REQUIREMENTS)
landmarks = require_extra(api.landmarks)
load = require_extra(api.load)
measure = require_extra(api.measure)
# Not in __all__, where `from eyespot import *` would shadow the built-in.
open = require_extra(api.open, USE_REQUIREMENTS | TRAIN_REQUIREMENTS)
retouch = require_extra(api.retouch)
sweep = require_extra(api.sweep, USE_REQUIREMENTS | TRAIN_REQUIREMENTS)

__all__ = [
    "DoubtfulImage",
    "Look",
    "UserError",
    "audit",
    "connect",
    "evolve",
    "fit",
    "landmarks",
    "load",
    "measure",
    "render",
    "retouch",
    "series",
    "sweep",
]


def connect(
    url: str, token: str | None = None, *, timeout: float = 120, retries: int = 6
) -> "Client":
    """Return a client for a model that `eyespot serve` is serving.

    The client needs no torch, Ray, ONNX Runtime or FAISS.

    Args:
        url: The server's base URL, such as "http://127.0.0.1:8000".
        token: The access token. By default, reads send the environment variable EYESPOT_TOKEN and
            `client.index` sends EYESPOT_WRITE_TOKEN. If only one is set, both send it.
        timeout: The timeout of each request, in seconds.
        retries: How many times to retry a request if the server is busy or unreachable.

    Returns:
        A client. No request is sent until one of its methods is called.

    Raises:
        UserError: The token contains a character that is not printable ASCII.
    """
    from eyespot.client.client import Client
    from eyespot.client.transport import HttpTransport

    read_token = os.environ.get("EYESPOT_TOKEN", "") if token is None else token
    write_token = os.environ.get("EYESPOT_WRITE_TOKEN", "") if token is None else token
    return Client(
        HttpTransport(url, read_token or write_token, timeout, retries),
        HttpTransport(url, write_token or read_token, timeout, retries),
    )


def __getattr__(name: str) -> object:
    """Import the `studies` modules on first use, as SciPy and Matplotlib take seconds to load."""
    match name:
        case "evolve":
            return import_module("studies.evolution.experiment").evolve
        case "render" | "Look":
            return getattr(import_module("studies.stimuli.render"), name)
        case "series":
            return import_module("studies.stimuli.series")
    raise AttributeError(f"module 'eyespot' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
