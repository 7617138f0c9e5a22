"""Run a task after a delay, or when the interpreter exits if that is sooner."""

import threading
from collections.abc import Callable, Hashable

_pending_keys: set[Hashable] = set()
_lock = threading.Lock()


def defer_task(key: Hashable, task: Callable[[], None], delay_seconds: float) -> None:
    """Schedule `task` on a non-daemon thread, unless a task with `key` is still waiting."""

    def run_after_delay() -> None:
        # The main thread counts as finished before the interpreter joins the other threads.
        threading.main_thread().join(delay_seconds)
        with _lock:
            _pending_keys.remove(key)
        task()

    with _lock:
        if key not in _pending_keys:
            threading.Thread(target=run_after_delay, name="deferred", daemon=False).start()
            _pending_keys.add(key)
