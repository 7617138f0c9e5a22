"""Limit a replica's concurrent requests and buffered bytes, and reject the excess immediately."""

import asyncio

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serving.http.auth import is_public_path
from serving.http.errors import make_error_response
from serving.http.metrics import METRICS_PATH
from serving.http.schemas import MAX_BODY_BYTES

MAX_ACTIVE_REQUESTS, MAX_ACTIVE_UPLOADS, MAX_BUFFERED_BYTES = 128, 4096, 4 * MAX_BODY_BYTES
UPLOAD_TIMEOUT_SECONDS = 120
_TOO_LARGE_MESSAGE = (
    f"The request is over the limit of {MAX_BODY_BYTES >> 20} MiB. Send fewer or smaller images."
)
_OVERLOAD_MESSAGE = "The server is overloaded. Try again in a moment."


def _is_exempt(path: str) -> bool:
    return path == METRICS_PATH or is_public_path(path)


class AdmissionMiddleware:
    """Limits requests. Probes, metrics and static files are exempt, so health checks pass."""

    def __init__(self, app: ASGIApp) -> None:
        self.app, self._requests, self._uploads, self._bytes = app, 0, 0, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or _is_exempt(scope["path"]):
            return await self.app(scope, receive, send)
        length = (headers := Headers(scope=scope)).get("content-length", "")
        if length.isdecimal() and int(length) > MAX_BODY_BYTES:
            return await make_error_response(413, _TOO_LARGE_MESSAGE)(scope, receive, send)
        if self._requests >= MAX_ACTIVE_REQUESTS or self._uploads >= MAX_ACTIVE_UPLOADS:
            return await make_error_response(503, _OVERLOAD_MESSAGE)(scope, receive, send)
        # A request counts as an upload until its body arrives, and only then as active.
        byte_count, uploaded = 0, length in ("", "0") and "transfer-encoding" not in headers
        deadline = asyncio.get_running_loop().time() + UPLOAD_TIMEOUT_SECONDS

        async def receive_with_limits() -> Message:
            nonlocal byte_count, uploaded
            try:
                async with asyncio.timeout_at(None if uploaded else deadline):
                    message = await receive()
            except TimeoutError:
                detail = f"The upload timed out after {UPLOAD_TIMEOUT_SECONDS} s."
                raise HTTPException(408, detail) from None
            size = len(message.get("body", b""))
            byte_count += size
            self._bytes += size
            if byte_count > MAX_BODY_BYTES:
                raise HTTPException(413, _TOO_LARGE_MESSAGE)
            if size and self._bytes > MAX_BUFFERED_BYTES:
                raise HTTPException(503, _OVERLOAD_MESSAGE)
            if not (uploaded or message.get("more_body")):
                if self._requests >= MAX_ACTIVE_REQUESTS:
                    raise HTTPException(503, _OVERLOAD_MESSAGE)
                uploaded = True
                self._uploads, self._requests = self._uploads - 1, self._requests + 1
            return message

        self._requests += uploaded
        self._uploads += not uploaded
        try:
            await self.app(scope, receive_with_limits, send)
        finally:
            self._requests -= uploaded
            self._uploads -= not uploaded
            self._bytes -= byte_count
