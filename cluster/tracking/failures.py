"""Classify MLflow errors as temporary outages or permanent failures."""

import re
import socket
from collections.abc import Iterator

import requests
from mlflow.exceptions import MlflowException

from catalog.runtime.errors import get_first_line
from catalog.runtime.urls import redact_credentials

_TRANSIENT_ERRORS = requests.ConnectionError, requests.Timeout
_UNAVAILABLE_PATTERN = re.compile(r"error code (408|429|5\d\d)\b|^TEMPORARILY_UNAVAILABLE")
"""MLflow exposes these statuses, such as a proxy's 502, only in the error's message."""


def is_outage(error: BaseException) -> bool:
    """Return whether the server is temporarily unreachable or overloaded.

    A wrong password, path, host name or certificate is not an outage.
    """
    if _UNAVAILABLE_PATTERN.search(str(error)):
        return True
    causes = list(_iter_causes(error))
    return any(isinstance(cause, _TRANSIENT_ERRORS) for cause in causes) and not any(
        isinstance(cause, requests.exceptions.SSLError)
        or (isinstance(cause, socket.gaierror) and cause.errno != socket.EAI_AGAIN)
        for cause in causes
    )


def is_permanent_error(error: BaseException) -> bool:
    """Return whether retrying the request cannot succeed."""
    if isinstance(error, MlflowException):
        return 400 <= error.get_http_status_code() < 408
    return isinstance(error, FileNotFoundError | PermissionError | ValueError)


def format_error_cause(error: BaseException, uri: str) -> str:
    """Return the root cause of `error` as one line, with the credentials in `uri` redacted."""
    causes = _iter_causes(error) if isinstance(error, MlflowException) else ()
    os_errors = (
        cause for cause in causes if isinstance(cause, OSError) and isinstance(cause.errno, int)
    )
    line = get_first_line(error).partition(" Response body:")[0]
    return redact_credentials(
        next((str(cause.strerror) for cause in os_errors), line or repr(error)), uri
    )


def _iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__
