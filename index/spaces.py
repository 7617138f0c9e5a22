"""Find nearest neighbours in one vector space with FAISS."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from catalog.runtime.devices import should_use_gpu
from index.ann import CHUNK_ROWS, SCANNED_CODES_PER_CANDIDATE, AnnIndex, VectorSource, pack_bitmap
from index.faiss_process import get_faiss_backend
from index.gpu import diagnose_faiss_gpu, search_filtered_on_gpus

if TYPE_CHECKING:
    from index.faiss_backend import FlatIndex

FILTERED_BUDGET_FACTOR = 2
"""Filtered items lie further from a query than its neighbours, and are harder to rank."""
GPU_BUDGET_FACTOR = 2
"""A GPU probes a fixed number of lists, so some queries scan fewer codes than the mean."""


@dataclass
class VectorSpace:
    """Vectors that are searched exactly, or through `ann_index` with exact reranking."""

    vectors: VectorSource
    uses_cosine: bool
    """Whether to compare by inner product, which is the cosine for unit vectors."""
    power: float = 2
    """The order of the Minkowski distance, used unless `uses_cosine`; 2 is Euclidean."""
    ann_index: AnnIndex | None = None
    device: str = "cpu"

    @cached_property
    def _flat_index(self) -> "FlatIndex":
        count, dimension = self.vectors.shape
        index = get_faiss_backend().FlatIndex(dimension, self.uses_cosine, self.power)
        for start in range(0, count, CHUNK_ROWS):
            index.add(np.ascontiguousarray(self.vectors[start : start + CHUNK_ROWS]))
        return index

    @cached_property
    def _uses_gpus(self) -> bool:
        return should_use_gpu(self.device, diagnose_faiss_gpu)

    def find_candidates(self, query: np.ndarray, k: int, mask: np.ndarray) -> np.ndarray:
        """Return rows in the (n,) `mask` that include its `k` nearest, or all if it has fewer."""
        allowed_count, index = int(np.count_nonzero(mask)), self.ann_index
        budget_factor = FILTERED_BUDGET_FACTOR if 2 * allowed_count < len(mask) else 1
        limit = budget_factor * index.scan_budget // SCANNED_CODES_PER_CANDIDATE if index else 0
        if allowed_count <= max(k, limit):
            return np.flatnonzero(mask)
        if (rows := self._search_gpus(query, k, mask, allowed_count, budget_factor)) is not None:
            return rows
        if index:
            return index.find_candidates(query, k, mask, budget_factor)
        rows = self._flat_index.search(query[None], k, pack_bitmap(mask))[1][0]
        return rows[rows >= 0]

    def _search_gpus(
        self, query: np.ndarray, k: int, mask: np.ndarray, allowed_count: int, budget_factor: float
    ) -> np.ndarray | None:
        """Return candidate rows, or None without a GPU or beyond a GPU index's limits."""
        if not self._uses_gpus:
            return None
        if not (index := self.ann_index):
            return search_filtered_on_gpus(self._flat_index, query, k, mask, allowed_count)
        count, max_codes = index.compute_search_budget(k, budget_factor)
        fraction = min(1, GPU_BUDGET_FACTOR * max_codes / allowed_count)
        probe_count = math.ceil(index.ivf_index.get_list_count() * fraction)
        projected = query @ index.projection
        return search_filtered_on_gpus(
            index.ivf_index, projected, min(count, allowed_count), mask, allowed_count, probe_count
        )

    def find_nearest(self, query: np.ndarray, k: int, mask: np.ndarray) -> np.ndarray:
        """Return up to `k` rows in the (n,) `mask`, nearest first."""
        rows = self.find_candidates(query, k, mask)
        return rows[np.argsort(-self.compute_similarities(query, rows), kind="stable")[:k]]

    def compute_similarities(self, query: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return (rows,) cosines, or 1 / (1 + power mean of differences). The maximum is 1."""
        if self.uses_cosine:
            return self.vectors[rows] @ query
        differences = np.abs(self.vectors[rows] - query, dtype=np.float64)
        return 1 / (1 + (differences**self.power).mean(1) ** (1 / self.power))
