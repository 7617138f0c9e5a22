"""Send HTTP requests with retries, and convert error responses to exceptions."""

import json
import os
from base64 import b64encode
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import urllib3

from catalog.runtime.errors import (
    ConflictError,
    NotFoundError,
    UnavailableError,
    UserError,
    get_first_line,
)
from catalog.runtime.floats import widen_float
from catalog.runtime.paths import expand_user

_ERRORS_BY_STATUS = {404: NotFoundError, 409: ConflictError, 503: UnavailableError}
_RETRYABLE_STATUSES = (500, 502, 503, 504)


class _RetryPolicy(urllib3.Retry):
    """Retries the plain-text 500 that Ray Serve sends for a dead replica.

    Eyespot's own 500, which is JSON, reports an exception that a retry would raise again.
    """

    def increment(self, *arguments: Any, **options: Any) -> Self:
        response = options.get("response")
        if (
            response
            and response.status == 500
            and "json" in response.headers.get("Content-Type", "")
        ):
            # With raise_on_status=False, the pool catches this and returns the response.
            raise urllib3.exceptions.MaxRetryError(options["_pool"], None)
        return super().increment(*arguments, **options)


class HttpTransport:
    """A connection pool for one server. `timeout` is in seconds; `token` may be empty."""

    def __init__(self, url: str, token: str, timeout: float, retries: int) -> None:
        self.url = url.rstrip("/")
        if not (token.isascii() and token.isprintable()):
            raise UserError("The token must be printable ASCII. Remove line breaks from it.")
        # Every request is idempotent, including writes, so all methods are retried.
        retry_policy = _RetryPolicy(
            retries,
            redirect=False,
            allowed_methods=None,
            status_forcelist=_RETRYABLE_STATUSES,
            backoff_factor=0.25,
            raise_on_status=False,
        )
        self._headers = {"Content-Type": "application/json"}
        self._headers |= {"Authorization": f"Bearer {token}"} if token else {}
        self._pool = urllib3.PoolManager(retries=retry_policy, timeout=timeout, maxsize=16)

    def __call__(self, method: str, path: str, body: object = None) -> Any:
        """Send a request as `request_bytes` does, and return the parsed JSON response."""
        return json.loads(self.request_bytes(method, path, body))

    def request_bytes(self, method: str, path: str, body: object = None) -> bytes:
        """Send `body` as JSON to /v1/`path`, and return the response body.

        Raise UserError, or its subclass for the status code, unless the status is 200.
        """
        data = None if body is None else encode_json(body)
        try:
            response = self._pool.request(
                method, f"{self.url}/v1/{path}", data, headers=self._headers
            )
        except urllib3.exceptions.HTTPError as error:
            message = get_first_line(getattr(error, "reason", None) or error)
            raise UserError(f"Cannot reach the server: {message}. Check its URL.") from None
        if response.status == 200:
            return response.data
        try:
            message = response.json()["error"]
        except ValueError, KeyError, TypeError:
            if response.status in _RETRYABLE_STATUSES:
                raise UnavailableError(
                    f"The server is unavailable: its proxy returned HTTP {response.status}. "
                    "Check the server's log, and retry."
                ) from None
            message = f"Got HTTP {response.status} without an Eyespot error body. Check the URL."
        raise _ERRORS_BY_STATUS.get(response.status, UserError)(message)


def to_image_list(images: Any) -> list:
    """Return one image or several as a list.

    This mirrors `catalog.preprocessing.inputs.to_image_list`, whose import loads the decoders.
    """
    if isinstance(images, np.ndarray):
        return [*images] if images.ndim == 4 or images.dtype.kind in "UO" else [images]
    is_sequence = isinstance(images, Iterable) and not isinstance(images, str | bytes)
    return [*images] if is_sequence else [images]


def encode_image_base64(image: Any) -> str:
    """Return a path, file contents or an array as a base64-encoded image file."""
    if isinstance(image, str | os.PathLike):
        try:
            image = expand_user(image).read_bytes()
        except OSError as error:
            raise UserError(f"Cannot read {image}: {error.strerror}.") from None
    if not isinstance(image, bytes):
        from catalog.preprocessing.inputs import load_photo

        image = load_photo(image).data
    return b64encode(image).decode()


def encode_json(body: object) -> bytes:
    """Return `body` as JSON. Raise UserError if it holds a value that has no JSON form."""
    return json.dumps(body, default=_convert_to_json_value).encode()


def _convert_to_json_value(value: object) -> object:
    if isinstance(value, np.floating):
        return widen_float(value)
    if isinstance(value, np.ndarray) and value.dtype.kind == "f":
        return [*value] if value.ndim else value[()]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, set | range):
        return [*value]
    raise UserError(f"{value!r:.80} is not JSON serialisable. Pass strings, numbers or lists.")
