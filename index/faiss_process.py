"""Run FAISS in a subprocess when torch is, or may later be, loaded in this process.

Each library bundles an OpenMP runtime, and on macOS the second to start aborts the process. On a
GPU each also bundles a CUDA runtime.
"""

import os
import secrets
import signal
import subprocess
import sys
import threading
from importlib import import_module
from multiprocessing.managers import BaseManager
from pathlib import Path
from typing import Any

import catalog

ALWAYS_USE_SUBPROCESS = sys.platform == "darwin"
"""On macOS, torch must remain safe to import after a search."""
PROXIED_CLASS_NAMES = (
    "FaissBuild",
    "FlatIndex",
    "IvfFlatIndex",
    "IvfQuantisedIndex",
    "ExactNeighbours",
)
_KEY_BYTES = 32


class _FaissManager(BaseManager):
    process: subprocess.Popen


_lock, _managers = threading.Lock(), list[_FaissManager]()


def get_faiss_backend() -> Any:
    """Return `index.faiss_backend`, or a proxy that instantiates its classes in a subprocess."""
    if "faiss" in sys.modules or not (ALWAYS_USE_SUBPROCESS or sys.modules.get("torch")):
        return import_module("index.faiss_backend")
    with _lock:
        if not _managers or _managers[0].process.poll():
            _managers[:] = [_start_subprocess()]
        return _managers[0]


def _start_subprocess() -> _FaissManager:
    """Start and connect to the subprocess. `multiprocessing` would rerun the user's script."""
    import_roots = [str(Path(file).parents[1]) for file in (__file__, catalog.__file__)]
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([*import_roots, *filter(None, sys.path)])},
    )
    assert process.stdin and process.stdout
    process.stdin.write(key := secrets.token_bytes(_KEY_BYTES))
    if not (address := os.fsdecode(process.stdout.readline().strip())):
        raise ImportError("FAISS failed to load in its subprocess. See the error above.")
    for class_name in PROXIED_CLASS_NAMES:
        _FaissManager.register(class_name)
    manager = _FaissManager(address, key)
    manager.process = process
    manager.connect()
    return manager


def _serve_backend() -> None:
    """Serve the proxied classes until stdin closes, which happens however the parent exits."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    module = import_module("index.faiss_backend")
    for class_name in PROXIED_CLASS_NAMES:
        _FaissManager.register(class_name, getattr(module, class_name))
    server = _FaissManager(authkey=sys.stdin.buffer.read(_KEY_BYTES)).get_server()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    sys.stdout.buffer.write(os.fsencode(str(server.address)) + b"\n")
    sys.stdout.flush()
    sys.stdin.buffer.read()


if __name__ == "__main__":
    _serve_backend()
