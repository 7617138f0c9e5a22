"""A reverse proxy or an allowed host name requires a token or --no-token."""

import pytest

from catalog.runtime.errors import UserError
from cluster.endpoint import start_server
from cluster.server_config import ServerArguments, create_replica_config
from serving.http.auth import AccessPolicy


def build_scope(headers, path="/v1/items", http_version="1.1"):
    """Return the ASGI scope of a request from a loopback peer."""
    headers = {"host": "127.0.0.1:8000"} | headers
    return {
        "path": path,
        "client": ("127.0.0.1", 1),
        "http_version": http_version,
        "headers": [(name.encode(), value.encode()) for name, value in headers.items()],
    }


@pytest.mark.parametrize(
    ("headers", "http_version"),
    [
        ({"forwarded": "for=192.0.2.7"}, "1.1"),
        ({"x-forwarded-for": "127.0.0.1"}, "1.1"),
        ({"x-forwarded-host": "lab.example"}, "1.1"),
        ({"x-forwarded-proto": "https"}, "1.1"),
        ({"x-original-uri": "/moths"}, "1.1"),
        ({"x-real-ip": "192.0.2.7"}, "1.1"),
        ({"cf-connecting-ip": "192.0.2.7"}, "1.1"),
        ({"true-client-ip": "192.0.2.7"}, "1.1"),
        ({"via": "1.1 proxy"}, "1.1"),
        ({"host": "lab.example"}, "1.1"),
        ({}, "1.0"),
    ],
)
def test_proxied_request_requires_token_or_anonymous_access(headers, http_version):
    def get_status(path="/v1/items", **options):
        scope = build_scope(headers | {"authorization": "Bearer secret"}, path, http_version)
        denial = AccessPolicy(allowed_hosts=("lab.example",), **options).get_request_denial(scope)
        return denial[0] if denial else 200

    assert get_status() == get_status(write_token="write") == 403
    assert get_status(token="other") == 401
    assert get_status(token="secret") == get_status(allow_anonymous=True) == 200
    assert get_status("/v1/ready") == 200


def test_direct_local_request_requires_no_token():
    scope = build_scope({"host": "localhost:9000", "x-request-id": "1", "user-agent": "curl"})
    assert AccessPolicy().get_request_denial(scope) is None


def test_allowed_host_without_token_is_rejected_at_startup(tmp_path):
    with (
        pytest.raises(UserError, match=r"'lab\.example'.*EYESPOT_TOKEN.*--no-token"),
        start_server(tmp_path, "127.0.0.1", 0, "", allowed_hosts=["lab.example"], device="cpu"),
    ):
        pass


def test_serve_config_with_hosts_requires_token_or_open():
    arguments = ServerArguments(model="model", hosts=("lab.example",))
    with pytest.raises(UserError, match="open: true"):
        create_replica_config(arguments, "")
    assert create_replica_config(arguments, "secret").access.token == "secret"
    open_arguments = arguments.model_copy(update={"open": True})
    assert create_replica_config(open_arguments, "").access.allow_anonymous
