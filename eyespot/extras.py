"""Detect missing optional libraries, before any work if possible, and say how to install them."""

import shlex
import sys
from collections.abc import Callable, Mapping
from functools import wraps
from importlib.util import find_spec

from catalog.runtime.errors import UserError, format_list

USE_REQUIREMENTS = {"onnxruntime": "onnxruntime", "faiss": "faiss-cpu"}
"""The pip requirement that provides each module of the `use` extra."""
TRAIN_REQUIREMENTS = {
    "aiohttp": "aiohttp",
    "dendropy": "dendropy",
    "huggingface_hub": "huggingface-hub",
    "matplotlib": "matplotlib",
    "mlflow": "mlflow>=3.18",
    "onnx": "onnx",
    "onnxscript": "onnxscript",
    "ray": "ray[train,tune,data,serve]==2.61.0",
    "requests": "requests",
    "timm": "timm",
    "torch": "torch>=2.10",
    "transformers": "transformers",
}
OTHER_REQUIREMENTS = {"imageio_ffmpeg": "imageio-ffmpeg", "s3fs": "s3fs>=2026.9"}


def format_install_hint(requirements: Mapping[str, str]) -> str:
    """Return installation instructions if a module in `requirements` is missing, or else ""."""
    if not (missing := [module for module in requirements if not find_spec(module)]):
        return ""
    # If even the `use` extra is missing, no extra was chosen, so suggest the full installation.
    candidates = (
        requirements
        if USE_REQUIREMENTS.keys().isdisjoint(missing)
        else USE_REQUIREMENTS | TRAIN_REQUIREMENTS | OTHER_REQUIREMENTS
    )
    specifiers = [
        requirement for module, requirement in candidates.items() if not find_spec(module)
    ]
    command = shlex.join([sys.executable, "-m", "pip", "install", *specifiers])
    return (
        f"Required libraries are not installed: {format_list(missing)}. Run:\n"
        f"  {command}\n"
        "In a clone, pip install '.[cpu]' does the same, and '.[use]' installs only what serving, "
        "measuring and searching need. See docs/installing.md for other options."
    )


def require_extra[**Arguments, Result](
    function: Callable[Arguments, Result], requirements: Mapping[str, str] = USE_REQUIREMENTS
) -> Callable[Arguments, Result]:
    """Wrap `function` to raise UserError with an install command if a requirement is missing."""

    @wraps(function)
    def call_with_check(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if hint := format_install_hint(requirements):
            raise UserError(hint)
        try:
            return function(*arguments, **keywords)
        except ModuleNotFoundError as error:
            module = (error.name or "").partition(".")[0]
            if module not in TRAIN_REQUIREMENTS | OTHER_REQUIREMENTS:
                raise
            required = (
                TRAIN_REQUIREMENTS
                if module in TRAIN_REQUIREMENTS
                else {module: OTHER_REQUIREMENTS[module]}
            )
            raise UserError(format_install_hint(required) or str(error)) from None

    return call_with_check
