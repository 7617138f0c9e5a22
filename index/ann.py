"""Build an approximate nearest-neighbour (ANN) index and tune it to a target recall."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from catalog.runtime.atomic import write_bytes
from index.faiss_process import get_faiss_backend

if TYPE_CHECKING:
    from index.faiss_backend import IvfQuantisedIndex

DEFAULT_RECALL = 0.95
RECALL_K, TUNING_QUERY_COUNT = 10, 200
RETAINED_VARIANCE, MAX_COMPONENTS = 0.98, 256
MAX_UNREDUCED_DIMENSIONS = 64
"""Up to this dimension all components are kept: atypical queries differ most in the last ones."""
TRAINING_SAMPLES_PER_LIST = 40
SCANNED_CODES_PER_CANDIDATE = 64
"""Reranking one full vector costs about as much as scanning this many quantised codes."""
CHUNK_ROWS = 8192


class VectorSource(Protocol):
    """An (n, d) float32 array, or an object that computes such rows on demand."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: Any) -> np.ndarray: ...


def pack_bitmap(mask: np.ndarray) -> np.ndarray:
    """Pack an (n,) bool `mask` into the bit order of FAISS's `IDSelectorBitmap`."""
    return np.packbits(mask, bitorder="little")


@dataclass(frozen=True)
class AnnIndex:
    """An inverted-file index of 8-bit principal components. Callers rerank its candidates."""

    projection: np.ndarray
    """(d, components) principal axes."""
    ivf_index: "IvfQuantisedIndex"
    scan_budget: int
    """Number of quantised codes that a search scans, starting with the nearest inverted lists."""
    recall: float
    """Recall@10 of the tuning queries."""

    def compute_search_budget(self, k: int, budget_factor: float) -> tuple[int, int]:
        """Return the candidate count and the number of codes to scan for `k` neighbours."""
        max_codes = int(self.scan_budget * budget_factor * max(1, k / RECALL_K) ** 0.5)
        count = max(4 * k, max_codes // SCANNED_CODES_PER_CANDIDATE)
        return count, max(max_codes, 4 * count)

    def find_candidates(
        self, query: np.ndarray, k: int, mask: np.ndarray | None = None, budget_factor: float = 1
    ) -> np.ndarray:
        """Return rows that probably include the `k` nearest among those in the (n,) `mask`."""
        count, max_codes = self.compute_search_budget(k, budget_factor)
        bitmap = None if mask is None else pack_bitmap(mask)
        rows = self.ivf_index.search_with_budget(query @ self.projection, count, max_codes, bitmap)
        return rows[rows >= 0]

    def save(self, path: Path) -> None:
        arrays = {"axes": self.projection, "lists": self.ivf_index.serialise_index()}
        tuning = json.dumps([self.scan_budget, self.recall])
        write_bytes(path, save(arrays, {"tuning": tuning, "seal": _hash_contents(arrays, tuning)}))

    @classmethod
    def load(cls, path: Path) -> "AnnIndex | None":
        """Load an index. Return None if it is missing, corrupt or from another FAISS version."""
        try:
            with safe_open(path, "numpy") as file:
                arrays = {name: file.get_tensor(name) for name in ("axes", "lists")}
                tuning, checksum = file.metadata()["tuning"], file.metadata()["seal"]
        except (OSError, SafetensorError, KeyError):
            return None
        if checksum != _hash_contents(arrays, tuning):
            return None
        ivf_index = get_faiss_backend().IvfQuantisedIndex(arrays["lists"])
        return cls(arrays["axes"], ivf_index, *json.loads(tuning))


def _hash_contents(arrays: dict[str, np.ndarray], tuning: str) -> str:
    checksum = hashlib.sha256(f"{get_faiss_backend().FaissBuild().get_version()} {tuning}".encode())
    for array in arrays.values():
        checksum.update(array.data)
    return checksum.hexdigest()


def choose_list_count(vector_count: int) -> int:
    """Return √`vector_count`, reduced if there are too few vectors to train that many lists."""
    return max(1, min(round(vector_count**0.5), vector_count // TRAINING_SAMPLES_PER_LIST))


def build_tuned_index(
    vectors: VectorSource,
    inner_product: bool,
    target_recall: float,
    queries: np.ndarray | None = None,
) -> AnnIndex:
    """Build an index of `vectors`, and raise its scan budget until it meets `target_recall`.

    `queries` defaults to a sample of `vectors`, whose matches with themselves are not counted.
    Tuning accepts only a fraction of the miss rate that the target allows, because real queries lie
    further from the data.
    """
    count, rng = vectors.shape[0], np.random.default_rng(0)
    list_count = choose_list_count(count)
    sample_size = min(count, list_count * TRAINING_SAMPLES_PER_LIST)
    sample = vectors[np.sort(rng.choice(count, sample_size, False))]
    self_hits, miss_fraction = (1, 0.25) if queries is None else (0, 0.5)
    queries = rng.permutation(sample)[:TUNING_QUERY_COUNT] if queries is None else queries
    axes = _compute_principal_axes(sample)
    index = get_faiss_backend().IvfQuantisedIndex()
    exact = get_faiss_backend().ExactNeighbours(queries, RECALL_K + self_hits, inner_product)
    index.train(sample @ axes, list_count, inner_product)
    for start in range(0, count, CHUNK_ROWS):
        block = np.ascontiguousarray(vectors[start : start + CHUNK_ROWS])
        index.add(block @ axes)
        exact.add(block)
    index.restore_probe_metric()

    def count_hits(ann_index: AnnIndex, query: np.ndarray, true_rows: np.ndarray) -> int:
        """Count true neighbours retrieved, by distance so that a tie counts as a hit."""
        candidates = ann_index.find_candidates(query, RECALL_K + self_hits)
        block = vectors[np.concatenate([true_rows[-1:], candidates])]
        distances = -(block @ query) if inner_product else ((block - query) ** 2).sum(1)
        hit_count = int((distances[1:] <= distances[0] + 1e-6 * abs(distances[0])).sum())
        return min(hit_count - self_hits, RECALL_K)

    tuned, exact_rows = AnnIndex(axes, index, 1024, 0), exact.get_rows()
    while True:
        hit_counts = [count_hits(tuned, *pair) for pair in zip(queries, exact_rows, strict=True)]
        tuned = replace(tuned, recall=float(np.mean(hit_counts)) / RECALL_K)
        is_exhaustive = tuned.scan_budget > count * SCANNED_CODES_PER_CANDIDATE
        if 1 - tuned.recall <= (1 - target_recall) * miss_fraction or is_exhaustive:
            return tuned
        tuned = replace(tuned, scan_budget=round(tuned.scan_budget * 1.5))


def _compute_principal_axes(sample: np.ndarray) -> np.ndarray:
    """Return (d, components) axes, in a multiple of 16 if possible: FAISS scans those fastest."""
    centred = sample - sample.mean(0)
    if len(centred.T) > 8 * MAX_COMPONENTS:
        from sklearn.utils.extmath import randomized_svd

        _, spectrum, axes = randomized_svd(centred, MAX_COMPONENTS, n_iter=2, random_state=0)
    else:
        _, spectrum, axes = np.linalg.svd(centred.T @ centred, hermitian=True)
    rank = np.searchsorted(np.cumsum(spectrum), RETAINED_VARIANCE * spectrum.sum()) + 1
    rank = len(axes) if len(axes) <= MAX_UNREDUCED_DIMENSIONS else rank
    return np.ascontiguousarray(axes[: min(-(-rank // 16) * 16, MAX_COMPONENTS)].T)
