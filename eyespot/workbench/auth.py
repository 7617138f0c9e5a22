"""Reject requests whose path lacks the access token, or whose body is too large."""

import hmac

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serving.http.errors import make_error_response

MAX_BODY_BYTES = 64 * 2**20
_SECURITY_HEADERS = {
    # The URL contains the token, so it must not leak to other origins.
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
}


class TokenMiddleware:
    """ASGI middleware that requires every path to start with /TOKEN/.

    A token in the path also covers images and downloads and, unlike a cookie, is never sent to
    another port.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self.app, self._prefix = app, f"/{token}/"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        if error := self._check_request(scope):
            return await make_error_response(*error)(scope, receive, send_with_headers)
        await self.app({**scope, "root_path": self._prefix[:-1]}, receive, send_with_headers)

    def _check_request(self, scope: Scope) -> tuple[int, str] | None:
        """Return the status code and message with which to reject the request, or None."""
        prefix, headers = scope["path"][: len(self._prefix)], Headers(scope=scope)
        if not hmac.compare_digest(prefix.encode("utf-8", "replace"), self._prefix.encode()):
            return 403, "Open the full URL that `eyespot open` printed, including its token."
        if "transfer-encoding" in headers:
            return 411, "The request must have a Content-Length header."
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            limit = f"{MAX_BODY_BYTES >> 20} MiB"
            return 413, f"The upload exceeds {limit}. Copy the file to the project directory."
        return None
