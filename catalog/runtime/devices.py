"""Choose between the CPU and a GPU, by the same rule for every library."""

import ctypes
from collections.abc import Callable
from functools import cache
from importlib.metadata import distributions
from typing import Literal, get_args

from catalog.runtime.errors import UserError, make_unknown_name_error

Device = Literal["auto", "cpu", "cuda"]
DEVICES: tuple[Device, ...] = get_args(Device)
NO_GPU_MESSAGE = "no NVIDIA GPU is visible. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
INSTALL_GPU_EXTRA_HINT = "Install Eyespot's gpu extra instead of its cpu extra"
CPU_GPU_PACKAGE_PAIRS = (("onnxruntime", "onnxruntime-gpu"), ("faiss-cpu", "faiss-gpu"))


def should_use_gpu(device: str, get_unavailable_reason: Callable[[], str]) -> bool:
    """Return whether `device`, one of DEVICES, resolves to a GPU.

    `get_unavailable_reason` returns why the library cannot use a GPU, or "" if it can. Raise
    UserError if `device` is unknown, or is "cuda" and no GPU is usable.
    """
    if device not in DEVICES:
        raise make_unknown_name_error("device", str(device), DEVICES)
    if device == "cpu":
        return False
    if (reason := get_unavailable_reason()) and device == "cuda":
        raise UserError(f"A GPU was requested, but {reason}, or use --device cpu.")
    return not reason


@cache
def count_visible_gpus() -> int:
    """Return the NVIDIA driver's GPU count, regardless of which libraries are installed."""
    try:
        driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return 0
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value


def find_package_conflicts() -> list[str]:
    """Return a message for each library whose CPU and GPU builds are both installed."""
    installed = {dist.name.lower().replace("_", "-") for dist in distributions() if dist.name}
    return [
        f"{cpu} and {gpu} are both installed, and overwrite each other's files. Run `pip uninstall "
        f"{cpu} {gpu}`, then reinstall one of them."
        for cpu, gpu in CPU_GPU_PACKAGE_PAIRS
        if {cpu, gpu} <= installed
    ]
