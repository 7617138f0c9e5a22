"""Open a server's listening socket."""

import socket

from catalog.runtime.errors import UserError


def open_listening_socket(host: str, port: int) -> socket.socket:
    """Return a socket listening on `host`:`port`. Raise UserError if it cannot be bound."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        reason = f"Cannot listen on {host}:{port}: {error.strerror}."
        raise UserError(f"{reason} Give another address or --port.") from None
