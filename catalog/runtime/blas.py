"""Limit NumPy's and SciPy's BLAS to one thread during many small matrix products.

Each library has its own thread pool, whose idle threads busy-wait. On two cores that makes small
products several times slower, especially when photographs are already processed in parallel.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import scipy.linalg  # noqa: F401, loads SciPy's BLAS so that threadpoolctl finds it
from threadpoolctl import ThreadpoolController

_lock, _active_limit = threading.Lock(), ExitStack()
_active_tokens: set[object] = set()
_get_controller = cache(ThreadpoolController)


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, process-wide, until the last thread exits this context."""
    with _lock:
        if not _active_tokens:
            _active_limit.enter_context(_get_controller().limit(limits=1, user_api="blas"))
        _active_tokens.add(token := object())
    try:
        yield
    finally:
        with _lock:
            _active_tokens.remove(token)
            if not _active_tokens:
                _active_limit.close()
