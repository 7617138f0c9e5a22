"""Wrap FAISS indexes in array-only methods. Access through `faiss_process.get_faiss_backend`."""

import threading

import faiss
import numpy as np

GPU_SCRATCH_BYTES = 2**26
Neighbours = tuple[np.ndarray, np.ndarray]
"""(queries, k) distances or inner products, and rows, nearest first. Missing rows are -1."""


class FaissBuild:
    """Information about the installed FAISS build."""

    def get_version(self) -> str:
        return faiss.__version__

    def get_gpu_count(self) -> int | None:
        """Return the number of usable GPUs, or None for a CPU-only build."""
        return faiss.get_num_gpus() if hasattr(faiss, "StandardGpuResources") else None


class FaissIndex:
    """A FAISS index with a lazily created GPU copy."""

    def __init__(self, index: "faiss.Index") -> None:
        self.index = index
        self._gpu_index, self._lock = None, threading.Lock()

    def add(self, vectors: np.ndarray) -> None:
        self.index.add(vectors)

    def search(self, queries: np.ndarray, k: int, bitmap: np.ndarray | None = None) -> Neighbours:
        """Return the `k` nearest to each of (n, d) `queries`, among the rows set in `bitmap`."""
        parameters = None if bitmap is None else faiss.SearchParameters(**_make_selector(bitmap))
        return self.index.search(queries, k, params=parameters)

    def search_on_gpus(self, queries: np.ndarray, k: int, probe_count: int) -> Neighbours:
        """Search the GPU copy. `probe_count` is the number of inverted lists; 0 if flat."""
        parameters = faiss.SearchParametersIVF(nprobe=probe_count) if probe_count else None
        with self._lock:
            self._gpu_index = gpu_index = self._gpu_index or copy_to_gpus(self.index)
            return gpu_index.search(queries, k, params=parameters)


class FlatIndex(FaissIndex):
    """An exact index, by inner product or by the Minkowski distance of order `power`."""

    def __init__(self, dimension: int, inner_product: bool, power: float) -> None:
        metric = {1.0: faiss.METRIC_L1, 2.0: faiss.METRIC_L2}.get(power, faiss.METRIC_Lp)
        super().__init__(faiss.IndexFlat(dimension, _get_metric(True) if inner_product else metric))
        self.index.metric_arg = power


class IvfFlatIndex(FaissIndex):
    """An inner-product inverted file of full vectors. A search probes `probe_count` lists."""

    def __init__(
        self, vectors: np.ndarray, list_count: int, samples_per_list: int, probe_count: int
    ) -> None:
        index = faiss.index_factory(vectors.shape[1], f"IVF{list_count},Flat", _get_metric(True))
        index.nprobe, index.cp.min_points_per_centroid = probe_count, 1
        index.cp.max_points_per_centroid = samples_per_list
        index.train(vectors)
        index.add(vectors)
        super().__init__(index)


class IvfQuantisedIndex(FaissIndex):
    """An inverted file with 8-bit components, loaded from `serialised` or built by `train`."""

    def __init__(self, serialised: np.ndarray | None = None) -> None:
        super().__init__(None if serialised is None else faiss.deserialize_index(serialised))

    def train(self, sample: np.ndarray, list_count: int, inner_product: bool) -> None:
        dimension, quantiser_type = sample.shape[1], faiss.ScalarQuantizer.QT_8bit
        self.index = faiss.IndexIVFScalarQuantizer(
            faiss.IndexFlatL2(dimension),
            dimension,
            list_count,
            quantiser_type,
            _get_metric(inner_product),
            False,
        )
        self.index.cp.spherical = False
        self.index.train(sample)

    def restore_probe_metric(self) -> None:
        """Switch to probing by the index's metric. Lists were filled by L2, which is tighter."""
        self.index.quantizer.metric_type = self.index.metric_type

    def get_list_count(self) -> int:
        return self.index.nlist

    def search_with_budget(
        self, query: np.ndarray, k: int, max_codes: int, bitmap: np.ndarray | None
    ) -> np.ndarray:
        """Return `k` rows, padded with -1, after scanning up to `max_codes` codes.

        Codes that `bitmap` excludes do not count, so a selective filter probes more lists.
        """
        options = {} if bitmap is None else _make_selector(bitmap)
        params = faiss.SearchParametersIVF(nprobe=self.index.nlist, max_codes=max_codes, **options)
        return self.index.search(query[None], k, params=params)[1][0]

    def serialise_index(self) -> np.ndarray:
        return faiss.serialize_index(self.index)


class ExactNeighbours:
    """The exact `k` nearest neighbours of `queries`, accumulated over batches of vectors."""

    def __init__(self, queries: np.ndarray, k: int, inner_product: bool) -> None:
        self._queries, self._metric, self._vector_count = queries, _get_metric(inner_product), 0
        self._heap = faiss.ResultHeap(len(queries), k, keep_max=inner_product)

    def add(self, vectors: np.ndarray) -> None:
        distances, rows = faiss.knn(self._queries, vectors, self._heap.k, self._metric)
        self._heap.add_result(distances, rows + self._vector_count)
        self._vector_count += len(vectors)

    def get_rows(self) -> np.ndarray:
        """Return the (queries, k) neighbour rows, nearest first."""
        self._heap.finalize()
        return self._heap.I


def copy_to_gpus(index: "faiss.Index") -> "faiss.Index":
    """Return a copy of `index`, sharded over all GPUs if its metric allows, else replicated."""
    # GPU resources are not thread-safe, so each index gets its own small allocation.
    resources = [faiss.StandardGpuResources() for _ in range(faiss.get_num_gpus())]
    for resource in resources:
        resource.setTempMemory(GPU_SCRATCH_BYTES)
        resource.setPinnedMemory(0)
    options = faiss.GpuMultipleClonerOptions()
    # Sharding drops the Minkowski order and merges other distances as similarities.
    options.shard = index.metric_type in (faiss.METRIC_L2, faiss.METRIC_INNER_PRODUCT)
    return faiss.index_cpu_to_gpu_multiple_py(resources, index, options)


def _get_metric(inner_product: bool) -> int:
    return faiss.METRIC_INNER_PRODUCT if inner_product else faiss.METRIC_L2


def _make_selector(bitmap: np.ndarray) -> dict:
    return {"sel": faiss.IDSelectorBitmap(bitmap)}
