"""Run inference on a request's photographs in the shared pool, without a per-request thread.

A request thread would hand off to the pool at every stage, a significant cost for a small network.
"""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from starlette.concurrency import run_in_threadpool

from catalog.images.codec import Photo
from serving.model.model import Model
from serving.model.ood_detection import (
    NamedImage,
    OodResult,
    detect_ood_preprocessed,
    preprocess_photo,
)


@dataclass(frozen=True)
class BatchQuery:
    """A per-image computation. Requests whose queries compare equal share a batch."""

    model: Model
    compute_fields: Callable[..., dict[str, np.ndarray]]
    """Maps (model, `OodResult`, *options) to response fields with one row per photograph."""
    options: tuple = ()

    def __call__(self, photos: list[NamedImage]) -> Iterator[dict[str, Any]]:
        ood_result = detect_ood_preprocessed(self.model, photos)
        fields = self.compute_fields(self.model, ood_result, *self.options)
        columns = {name: rows.tolist() for name, rows in fields.items()}
        columns |= {"verdicts": ood_result.verdicts, "warnings": ood_result.image_warnings}
        return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))

    async def run_batched(self, photos: Sequence[Photo]) -> dict[str, Any]:
        """Return the fields of `ImageQueryResponse` and of `compute_fields` for `photos`."""
        preprocess = partial(preprocess_photo, self.model)
        if pool := self.model.pool:
            futures = pool.submit_batched(self, photos, preprocess)
            try:
                rows = [await asyncio.wrap_future(future) for future in futures]
            finally:
                for future in futures:
                    future.cancel()
        else:
            rows = await run_in_threadpool(
                lambda: [
                    *self([*self.model.inference.input_builder.map_parallel(preprocess, photos)])
                ]
            )
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        warnings = [*filter(None, columns["warnings"])]
        return columns | {"model": self.model.version, "warnings": warnings}


def build_response_fields(model: Model, ood_result: OodResult) -> dict:
    """Return the fields of `ImageQueryResponse`."""
    warnings = [*ood_result.warnings]
    return {"model": model.version, "verdicts": ood_result.verdicts, "warnings": warnings}
