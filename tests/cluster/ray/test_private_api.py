"""Each use of Ray's private names, against the real Ray."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import psutil
from ray._common import tls_utils

from catalog.version import PACKAGES
from cluster.ray import private_api

ROOT = Path(__file__).parents[3]


def test_no_other_module_imports_a_private_ray_name():
    private_import = re.compile(r"^\s*(from|import) ray\b.*[. ]_[a-zA-Z]", re.MULTILINE)
    paths = [path for package in PACKAGES for path in (ROOT / package).rglob("*.py")]
    matches = [path for path in paths if private_import.search(path.read_text("utf-8"))]
    assert matches == [Path(private_api.__file__)]


def test_grpc_wildcard_address_binds_loopback(monkeypatch):
    # Registers the original function, so that pytest restores it.
    monkeypatch.setattr(tls_utils, "add_port_to_grpc_server", tls_utils.add_port_to_grpc_server)
    private_api.bind_grpc_to_loopback()
    server = grpc.server(ThreadPoolExecutor(1))
    port = tls_utils.add_port_to_grpc_server(server, "[::]:0")
    server.start()
    try:
        addresses = [socket.laddr for socket in psutil.Process().net_connections()]
        hosts = {
            host.removeprefix("::ffff:") for host, bound_port in addresses if bound_port == port
        }
    finally:
        server.stop(0).wait()
    assert hosts == {"127.0.0.1"}


def test_file_store_config_replaces_only_the_rendezvous(tmp_path):
    from ray.train.torch import TorchConfig

    config = private_api.create_file_store_config("gloo", tmp_path)
    default_backend = TorchConfig().backend_cls
    assert config.backend == "gloo" and issubclass(config.backend_cls, default_backend)
    assert config.backend_cls.on_start is not default_backend.on_start


def test_local_ray_has_no_autoscaler_and_no_serve(ray_session):
    assert private_api.get_autoscaler_limits() == {}
    assert private_api.get_serve_http_address() is None
