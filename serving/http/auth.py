"""Check a request's token, client address, Host and Origin before any other processing."""

import hmac
import ipaddress
import re
from dataclasses import dataclass, field

from starlette.datastructures import URL, Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from serving.http.errors import make_error_response

HEALTH_PATH, READY_PATH = PROBE_PATHS = "/v1/health", "/v1/ready"
_PROXY_HEADER_PATTERN = re.compile(
    r"via|(.+-)?forwarded(-.+)?|x-original-.+|.+-(real|client|connecting)-ip"
)


def is_loopback(host: str) -> bool:
    address = _parse_ip_address(host)
    return address.is_loopback if address else host == "localhost"


@dataclass(frozen=True)
class AccessPolicy:
    """Who may use a server. Without `token` or `allow_anonymous`, only local clients may."""

    token: str = field(default="", repr=False)
    allow_anonymous: bool = False
    allowed_hosts: tuple[str, ...] = ()
    """Host names that remote clients may use, in addition to IP addresses."""
    write_token: str = field(default="", repr=False)
    """The token that writes require. It also grants read access. If empty, writes are disabled."""

    def get_request_denial(self, scope: Scope) -> tuple[int, str] | None:
        """Return the HTTP status and message that reject the request, or None if it is allowed."""
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        can_read, can_write = (
            _has_bearer_token(headers, token) for token in (self.token, self.write_token)
        )
        if self.token and not (is_public_path(scope["path"]) or can_read or can_write):
            return 401, "Send the server's token as `Authorization: Bearer TOKEN`."
        allows_remote = self.token or self.allow_anonymous or scope["path"] in PROBE_PATHS
        hostname = _parse_hostname(host)
        if not allows_remote and (_is_remote(scope) or _is_proxied(scope)):
            return 403, (
                "Only local HTTP/1.1 clients are allowed, and no proxy. "
                "Start the server with EYESPOT_TOKEN set, or with --no-token."
            )
        if not (is_loopback(hostname) or (allows_remote and self._is_allowed_host(hostname))):
            return 403, "The Host header is not an allowed host. Use localhost, or --allow-host."
        if "origin" in headers and headers["origin"].partition("://")[2] != host:
            return 403, "Cross-origin requests are not allowed: Origin must match Host."
        return None

    def get_write_denial(self, headers: Headers) -> tuple[int, str] | None:
        """Return the HTTP status and message that reject a write, or None if it is allowed."""
        if not self.write_token:
            return 403, "Writes are disabled. Start the server with EYESPOT_WRITE_TOKEN set."
        if not _has_bearer_token(headers, self.write_token):
            status = 403 if _has_bearer_token(headers, self.token) else 401
            return status, "Writes need the server's EYESPOT_WRITE_TOKEN."
        return None

    def _is_allowed_host(self, name: str) -> bool:
        """Check the Host `name` against DNS rebinding: any site can point its name here."""
        return name in map(str.lower, self.allowed_hosts) or _parse_ip_address(name) is not None


class AccessMiddleware:
    """Rejects the HTTP requests that `access` denies."""

    def __init__(self, app: ASGIApp, access: AccessPolicy) -> None:
        self.app, self.access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        denial = self.access.get_request_denial(scope) if scope["type"] == "http" else None
        await (make_error_response(*denial) if denial else self.app)(scope, receive, send)


def is_public_path(path: str) -> bool:
    """Return whether `path` needs no token: a probe, or a static file of the explorer.

    Static files hold no data, and the page must load before it can prompt for the token.
    """
    return path in (*PROBE_PATHS, "/") or path.startswith("/static/")


def _has_bearer_token(headers: Headers, token: str) -> bool:
    authorization = headers.get("authorization", "").encode("latin-1")
    return bool(token) and hmac.compare_digest(authorization, f"Bearer {token}".encode())


def _is_remote(scope: Scope) -> bool:
    """Check the peer address, because the client controls the Host header."""
    address = _parse_ip_address((scope.get("client") or ("",))[0])
    return address is not None and not address.is_loopback


def _is_proxied(scope: Scope) -> bool:
    """Detect a reverse proxy, whose peer address is loopback if it runs on this machine.

    A bare `proxy_pass` in nginx adds no header, but long defaulted to HTTP/1.0.
    """
    return scope.get("http_version") == "1.0" or any(
        map(_PROXY_HEADER_PATTERN.fullmatch, Headers(scope=scope))
    )


def _parse_ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _parse_hostname(host: str) -> str:
    try:
        return URL(f"//{host}").hostname or ""
    except ValueError:
        return ""
