"""Compute slow responses one at a time, outside the API's request threads."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from threading import Lock
from weakref import WeakKeyDictionary

from fastapi import Response
from fastapi.responses import JSONResponse

from serving.collection.collection import Collection
from serving.http.schemas import ResponseBody
from serving.model.model import Model

ResponseBuilder = Callable[[Model, str], ResponseBody]
WAIT_TIMEOUT_SECONDS = 0.2
"""How long a request waits for its result before it gets status 202."""


class BackgroundTaskCache:
    """Caches responses in memory only, because the model directory may be read-only."""

    def __init__(self) -> None:
        self._executor, self._lock = ThreadPoolExecutor(1, "explorer"), Lock()
        self._futures: WeakKeyDictionary[Collection, dict[tuple, Future]] = WeakKeyDictionary()

    def get_response(self, build_response: ResponseBuilder, model: Model, name: str) -> Response:
        """Return the result of `build_response(model, name)`, or status 202 while it runs.

        The result is cached for the lifetime of `model.collection`. Failures are not cached.
        """
        key = (build_response, name)
        with self._lock:
            futures = self._futures.setdefault(model.collection, {})
            if key not in futures:
                futures[key] = self._executor.submit(build_response, model, name)
            future = futures[key]
        if not wait([future], WAIT_TIMEOUT_SECONDS).done:
            return JSONResponse({"status": "working"}, 202)
        if future.exception():
            futures.pop(key, None)
        return Response(future.result().model_dump_json(), media_type="application/json")
