"""Serialise a server's writes to the collection, and merge and erase in the background."""

import asyncio
import copy
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from typing import NoReturn

from catalog.runtime.errors import UnavailableError
from catalog.runtime.progress import NullProgress
from serving.collection.editor import CollectionEditor
from serving.collection.results import EditResult
from serving.collection.write.writer import ERASURE_DELAY_SECONDS, CollectionWriter
from serving.http.reloader import ModelReloader
from serving.http.write_schemas import WriteResponse

MAX_QUEUED_WRITES = 32
"""Well below a replica's request limit, so that writes cannot starve searches."""
LOCK_TIMEOUT_SECONDS = 5
"""How long a write waits for another process's write lock."""


class _MessageCollector(NullProgress):
    def __init__(self) -> None:
        self.messages: list[str] = []

    def log_message(self, text: str) -> None:
        self.messages.append(text)


class WriteQueue:
    def __init__(self, reloader: ModelReloader) -> None:
        self._reloader, self._pending_count = reloader, 0
        self._writer = ThreadPoolExecutor(1, "writer")
        self._merger = ThreadPoolExecutor(1, "merger")
        self.merge_future: Future | None = None

    async def apply_change(self, change: Callable[[CollectionEditor], EditResult]) -> WriteResponse:
        """Run `change` on the writer thread. On return it is durable and visible to requests.

        Raise UnavailableError if the queue is full or a new fit has replaced the model.
        """
        if self._pending_count >= MAX_QUEUED_WRITES:
            raise UnavailableError("The write queue is full. Try again shortly, or batch writes.")
        self._pending_count += 1
        try:
            return await asyncio.wrap_future(self._writer.submit(self._run_change, change))
        finally:
            self._pending_count -= 1

    def erase_forever(self) -> NoReturn:
        """Erase deleted rows now, in case a killed server left some, and then periodically."""
        while True:
            self._run_merge(CollectionWriter.erase_deleted_rows)
            time.sleep(ERASURE_DELAY_SECONDS)

    def _run_change(self, change: Callable[[CollectionEditor], EditResult]) -> WriteResponse:
        model, progress = copy.copy(self._reloader.model), _MessageCollector()
        if model.is_replaced:
            raise UnavailableError("A new fit has replaced the model. Try again once it is served.")
        result = change(CollectionEditor(model, progress, LOCK_TIMEOUT_SECONDS))
        self._reloader.reload_after_write()
        if not self.merge_future or self.merge_future.running() or self.merge_future.done():
            self.merge_future = self._merger.submit(
                self._run_merge, CollectionWriter.merge_large_segments
            )
        return WriteResponse(model=model.version, warnings=progress.messages, **asdict(result))

    def _run_merge(self, merge: Callable[[CollectionWriter], None]) -> None:
        try:
            merge(CollectionWriter(copy.copy(self._reloader.model), NullProgress()))
        except Exception:
            logging.getLogger(__name__).exception("The segments could not be merged.")
