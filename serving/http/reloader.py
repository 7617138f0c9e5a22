"""Reload the served model and collection when they change, keeping the last working ones."""

import copy
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Lock
from typing import NoReturn

import numpy as np

from catalog.images.codec import Photo
from catalog.preprocessing.preprocessor import PreprocessedImage
from catalog.runtime.errors import UnavailableError, UnreadableImageError, UserError
from serving.collection.search import EmbeddedQuery
from serving.model.manifest import find_model_directory
from serving.model.model import Model

POLL_INTERVAL_SECONDS, RETRY_INTERVAL_SECONDS = 2, 10
LOCK_TIMEOUT_SECONDS = 1
"""How long a request waits for another thread's reload before it uses the loaded collection."""


class ModelReloader:
    """Replaces `model` and never mutates it, so each request sees one consistent version."""

    def __init__(self, model: Model) -> None:
        self.model, self._lock = model, Lock()
        self.reload_errors = {"model": "", "collection": ""}
        """The error of the last failed reload of each component, or ""."""

    def get_current_model(self) -> Model:
        """Return the model, after loading any change that `eyespot index` has committed."""
        if not self.reload_errors["collection"]:
            self._reload_collection()
        return self.model

    def reload_after_write(self) -> None:
        """Reload the collection after this server's own write, with no lock timeout."""
        self._reload_collection(timeout_seconds=-1, warm_up=False)

    def poll_forever(
        self, locate_model: Callable[[], Path], load_model: Callable[[Path], Model]
    ) -> NoReturn:
        """Call `reload_if_changed` periodically, less often after a failed reload."""
        while True:
            has_errors = any(self.reload_errors.values())
            time.sleep(RETRY_INTERVAL_SECONDS if has_errors else POLL_INTERVAL_SECONDS)
            self.reload_if_changed(locate_model, load_model)

    def reload_if_changed(
        self, locate_model: Callable[[], Path], load_model: Callable[[Path], Model]
    ) -> None:
        """Switch to the model at `locate_model()` if it is new and passes its warm-up."""
        with self._record_errors("model"):
            directory = find_model_directory(locate_model()).resolve()
            if directory != self.model.directory.resolve() or self.model.is_replaced:
                model = warm_up_model(load_model(directory))
                with self._lock:
                    self.model = model
        self._reload_collection()

    def _reload_collection(
        self, timeout_seconds: float = LOCK_TIMEOUT_SECONDS, warm_up: bool = True
    ) -> None:
        with self._record_errors("collection"):
            if self.model.is_stale and self._lock.acquire(timeout=timeout_seconds):
                try:
                    model = copy.copy(self.model)
                    if model.is_stale and model.refresh():
                        # An unavailable shard does not mean that the collection is invalid.
                        with suppress(UnavailableError):
                            model = _warm_up_search(model) if warm_up else model
                        self.model = model
                finally:
                    self._lock.release()

    @contextmanager
    def _record_errors(self, component: str) -> Iterator[None]:
        """Record and suppress any error in reloading `component`, so that serving continues."""
        try:
            yield
        except Exception as error:
            reason = str(error) or repr(error)
            if reason != self.reload_errors[component]:
                logging.getLogger(__name__).error(
                    "Still serving the earlier %s: %s", component, reason
                )
            self.reload_errors[component] = reason
        else:
            self.reload_errors[component] = ""


def warm_up_model(model: Model) -> Model:
    """Run the networks and one search, so that no request meets a cold or broken model.

    Return `model`. Raise UserError if its outputs are not finite.
    """
    photo = Photo.from_bytes(model.collection.get_any_item().thumbnail, "the first thumbnail")
    with suppress(UnreadableImageError):  # Segmentation may fail on a thumbnail.
        model.preprocessor(photo)
    image = PreprocessedImage(
        photo.decode_rgba(), dict.fromkeys(model.manifest.preparation.measurement_names, 0)
    )
    results = [*model.compute_item_arrays([image]).values()]
    if model.labels:
        results.append(model.compute_label_scores([image]))
    if model.manifest.generator:
        results.append(model.generate(1))
    if not all(np.isfinite(result).all() for result in results):
        raise UserError(f"The networks in {model.directory} output NaN or infinity. Fit again.")
    return _warm_up_search(model)


def _warm_up_search(model: Model) -> Model:
    model.search(EmbeddedQuery(model.collection.get_any_item().arrays))
    return model
