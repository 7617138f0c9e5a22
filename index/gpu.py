"""Run filtered searches on GPU indexes, which support no filter and only a limited k."""

from typing import TYPE_CHECKING

import numpy as np

from catalog.runtime.devices import INSTALL_GPU_EXTRA_HINT, NO_GPU_MESSAGE, count_visible_gpus
from index.faiss_process import get_faiss_backend

if TYPE_CHECKING:
    from index.faiss_backend import FaissIndex

MAX_GPU_NEIGHBOURS = 2048
"""FAISS's limit on both k and the number of probed lists for a GPU index."""
OVERFETCH_FACTOR = 1.25
"""Margin over the fetch count that would suffice if allowed items were evenly distributed."""


def diagnose_faiss_gpu() -> str:
    """Return the reason why FAISS cannot use a GPU, or "" if it can."""
    if not count_visible_gpus():
        return NO_GPU_MESSAGE
    if (count := get_faiss_backend().FaissBuild().get_gpu_count()) is None:
        return f"the installed FAISS is built for the CPU only. {INSTALL_GPU_EXTRA_HINT}"
    return "" if count else "NVIDIA's driver is too old for FAISS. Update it"


def search_filtered_on_gpus(
    index: "FaissIndex",
    query: np.ndarray,
    k: int,
    mask: np.ndarray,
    allowed_count: int,
    probe_count: int = 0,
) -> np.ndarray | None:
    """Return the `k` nearest rows in the (n,) `mask`, or None if that exceeds the GPU's limit.

    `mask` has `allowed_count` true values. It is applied after the search, which loses nothing when
    `k` rows pass. `probe_count` is the number of inverted lists to probe; 0 for a flat index.
    """
    if max(k, probe_count) > MAX_GPU_NEIGHBOURS:
        return None
    max_count = min(MAX_GPU_NEIGHBOURS, len(mask))
    estimate = round(OVERFETCH_FACTOR * k * len(mask) / allowed_count) + 1
    initial_count = k if allowed_count == len(mask) else estimate
    for fetch_count in sorted({min(initial_count, max_count), max_count}):
        rows = index.search_on_gpus(query[None], fetch_count, probe_count)[1][0]
        if len(rows := rows[(rows >= 0) & mask[rows]]) >= k:
            return rows[:k]
    return None
