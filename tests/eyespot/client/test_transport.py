"""Which error responses the client retries."""

from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest

from catalog.runtime.errors import UnavailableError, UserError
from eyespot.client.transport import HttpTransport

SUCCESS = 200, "application/json", b"{}"
DEAD_REPLICA = 500, "text/plain; charset=utf-8", b"Internal Server Error"
APPLICATION_ERROR = 500, "application/json", b'{"error": "The server failed with KeyError."}'


@contextmanager
def serve_responses(*responses):
    """Yield a transport to a server that sends `responses` in order, and the bodies it received."""
    request_bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            status, content_type, content = responses[len(request_bodies)]
            request_bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.end_headers()
            self.wfile.write(content)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield HttpTransport(f"http://127.0.0.1:{server.server_port}", "", 10, 2), request_bodies
        finally:
            server.shutdown()


def test_dead_replica_response_is_retried():
    with serve_responses(DEAD_REPLICA, DEAD_REPLICA, SUCCESS) as (transport, request_bodies):
        assert transport("POST", "items", [1]) == {}
    assert request_bodies == [b"[1]"] * 3


def test_exhausted_retries_raise_unavailable_error():
    with (
        serve_responses(*[DEAD_REPLICA] * 3) as (transport, request_bodies),
        pytest.raises(UnavailableError, match="HTTP 500"),
    ):
        transport("POST", "search", {})
    assert len(request_bodies) == 3


def test_application_error_is_not_retried():
    with (
        serve_responses(APPLICATION_ERROR, SUCCESS) as (transport, request_bodies),
        pytest.raises(UserError, match="KeyError"),
    ):
        transport("POST", "items", {})
    assert len(request_bodies) == 1
