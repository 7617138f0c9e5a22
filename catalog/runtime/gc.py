"""Reduce garbage collection overhead, and return freed memory to the operating system."""

import atexit
import ctypes
import gc
import platform
import sys

GC_ALLOCATION_THRESHOLD = 50_000


def reduce_gc_frequency() -> None:
    """Raise the collection threshold, and skip the collection at exit.

    Call this only in Eyespot's own processes, never on import. torch, Ray and MLflow create over a
    million long-lived objects on import, and scanning them repeatedly and at exit takes a third of
    their load time.
    """
    gc.set_threshold(GC_ALLOCATION_THRESHOLD)
    atexit.register(_skip_final_collection)


def _skip_final_collection() -> None:
    # torch's ONNX exporter imports Triton, which prints its uncollected objects as leaks.
    if "triton" not in sys.modules:
        gc.freeze()


def release_unused_memory() -> None:
    """Release the freed memory that Arrow and glibc retain, often most of a step's peak usage."""
    import pyarrow as pa

    pa.default_memory_pool().release_unused()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
