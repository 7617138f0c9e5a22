"""One training process: its device, its precision and its rows of each batch."""

import os
import re
import shutil
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from catalog.runtime.devices import NO_GPU_MESSAGE, Device, count_visible_gpus, should_use_gpu
from catalog.runtime.errors import UserError
from trainers.settings import Precision

IMAGE_CACHE_FRACTION = 0.2
"""The fraction of GPU memory that may cache uint8 images."""
TRANSFER_BATCH_SIZE = 256
CPU_BUCKET_MEGABYTES = 1024
"""One large gradient bucket, because a CPU cannot overlap communication with the backward pass."""
COLLECTIVE_TIMEOUT = timedelta(hours=6)
"""The other workers wait while rank 0 fits the initial weights. Ray detects a dead worker."""
type HostOrDeviceArray = np.ndarray | Tensor


def get_gpu_unavailable_reason() -> str:
    """Return why torch cannot train on an NVIDIA GPU, or "" if it can."""
    if not count_visible_gpus():
        return NO_GPU_MESSAGE
    if not torch.version.cuda:
        return "the installed torch was built without CUDA. Install torch from PyPI"
    if not torch.cuda.is_available():
        return f"NVIDIA's driver is too old for torch's CUDA {torch.version.cuda}. Update it"
    # On an unsupported GPU torch only warns, and then fails at the first kernel launch.
    supported = [*map(int, re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list())))]
    major, minor = torch.cuda.get_device_capability()
    if 10 * major + minor < min(supported, default=0):
        return f"torch requires compute capability {min(supported) / 10} or above. Use a newer GPU"
    return ""


def check_compiler() -> None:
    """Raise UserError if the C compiler or Python headers, which Triton requires, are missing."""
    headers = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")
    if not (any(map(shutil.which, [os.getenv("CC", "gcc"), "clang"])) and headers.exists()):
        raise UserError(
            "torch.compile needs a C compiler and Python's headers. Install gcc and python3-dev, "
            "or set loop.compile_from=0."
        )


def get_gpu_count(device: Device = "auto") -> int:
    """Return the number of local NVIDIA GPUs that training may use with `device`."""
    return torch.cuda.device_count() if should_use_gpu(device, get_gpu_unavailable_reason) else 0


def has_apple_gpu() -> bool:
    """Return whether MPS can allocate. A virtual Mac reports it as available but cannot."""
    try:
        return torch.backends.mps.is_available() and bool(torch.ones(1, device="mps").item())
    except RuntimeError:
        return False


def join_process_group(backend: str, store_path: Path, rank: int, world_size: int) -> None:
    """Join the process group through a FileStore, since a file:// URL cannot express every path."""
    store = dist.FileStore(str(store_path), world_size)
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=world_size, timeout=COLLECTIVE_TIMEOUT
    )


def set_torch_threads(thread_count: int) -> None:
    torch.set_num_threads(thread_count)


def has_fast_bf16(device: torch.device) -> bool:
    """Return whether `device` has native bf16. Emulation is several times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "mps":
        return False
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


@contextmanager
def preserve_torch_state() -> Iterator[None]:
    """Restore torch's CPU random state, thread count and CUDA flags on exit."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    cuda_flags = cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32
    thread_count = torch.get_num_threads()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32 = cuda_flags
        set_torch_threads(thread_count)
        torch.cuda.empty_cache()


def _configure_cuda(tf32: bool) -> None:
    # cuDNN benchmarking can select different algorithms in each run. GPU runs are not bit-exact
    # without it either, because gradients are summed by atomic additions.
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32


@dataclass(frozen=True)
class Worker:
    """A process's device and precision, and its collective operations with the other workers."""

    device: torch.device
    uses_bf16: bool
    rank: int = 0
    world_size: int = 1
    should_compile: bool = False
    cache_bytes: int = 0
    """The device memory that may be used to cache images."""

    @classmethod
    def for_current_process(
        cls, precision: Precision = "auto", device: Device = "auto", should_compile: bool = False
    ) -> "Worker":
        """Return this process's worker, with its rank in the process group if there is one.

        `should_compile` applies only to NVIDIA GPUs. Apple's GPU is used only by a single worker,
        because gloo cannot read MPS tensors. Raise UserError if `device` is "cuda" and no GPU is
        usable, or if compiling lacks a C compiler.
        """
        rank = dist.get_rank() if dist.is_initialized() else 0
        world_size = dist.get_world_size() if dist.is_initialized() else 1
        torch_device, cache_bytes, uses_cuda = torch.device("cpu"), 0, get_gpu_count(device) > 0
        if uses_cuda:
            # Ray Train has already set the current device to this worker's GPU.
            torch_device = torch.device("cuda", torch.cuda.current_device())
            total_bytes = torch.cuda.get_device_properties(torch_device).total_memory
            cache_bytes = int(IMAGE_CACHE_FRACTION * total_bytes)
            _configure_cuda(tf32=precision != "fp32")
            if should_compile:
                check_compiler()
        elif device == "auto" and world_size == 1 and has_apple_gpu():
            torch_device = torch.device("mps")
        uses_bf16 = has_fast_bf16(torch_device) if precision == "auto" else precision == "bf16"
        should_compile = should_compile and uses_cuda
        return cls(torch_device, uses_bf16, rank, world_size, should_compile, cache_bytes)

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def device_description(self) -> str:
        name = torch.cuda.get_device_name(self.device) if self.is_cuda else "the CPU"
        name = "Apple's GPU" if self.device.type == "mps" else name
        return f"{name}, {'bf16' if self.uses_bf16 else 'fp32'}"

    def without_process_group(self) -> "Worker":
        """Return a worker on the same device that processes whole batches alone."""
        return replace(self, rank=0, world_size=1)

    def move_network(self, network: nn.Module) -> None:
        """Move `network` to the device in place, in channels-last memory format."""
        network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def compile_network(self, network: nn.Module) -> Callable:
        """Return `network`, compiled for static shapes if `should_compile`. It is not modified."""
        return torch.compile(network, dynamic=False) if self.should_compile else network

    def distribute_network(self, network: nn.Module) -> Callable:
        """Return `compile_network(network)`, with gradients averaged over the workers."""
        if self.world_size > 1:
            # Only rank 0's batch-norm statistics are saved, so buffers are not synchronised.
            network = DistributedDataParallel(
                network,
                forward_sync_buffers=False,
                gradient_as_bucket_view=True,
                bucket_cap_mb=None if self.is_cuda else CPU_BUCKET_MEGABYTES,
            )
        return self.compile_network(network)

    def to_device(self, values: Tensor | np.ndarray) -> Tensor:
        """Copy `values` from the host to the device, asynchronously from pinned memory on CUDA."""
        values = torch.as_tensor(values)
        if self.device.type == "mps":
            # MPS has no float64, and a non-blocking copy could outlive its source.
            return (values.float() if values.is_floating_point() else values).to(self.device)
        return (values.pin_memory() if self.is_cuda else values).to(self.device, non_blocking=True)

    def cache_on_device(self, array: HostOrDeviceArray) -> HostOrDeviceArray:
        """Return `array` for `fetch_rows`, copied to the device if it fits in `cache_bytes`."""
        if isinstance(array, Tensor) or array.nbytes > self.cache_bytes:
            return array
        starts = range(0, len(array), TRANSFER_BATCH_SIZE)
        device_array = torch.tensor(array[:0], device=self.device).new_empty(array.shape)
        for rows in (slice(start, start + TRANSFER_BATCH_SIZE) for start in starts):
            device_array[rows] = torch.tensor(array[rows])
        return device_array

    def fetch_rows(self, array: HostOrDeviceArray, rows: np.ndarray) -> Tensor:
        """Return `array[rows]` on the device, where `array` is a result of `cache_on_device`."""
        if isinstance(array, Tensor):
            return array[self.to_device(rows)]
        return self.to_device(array[rows])

    def autocast(self) -> AbstractContextManager:
        """Return a context manager that enables bf16 autocast if `uses_bf16`.

        Its cache of converted weights is disabled, as CUDA graphs require.
        """
        return torch.autocast(self.device.type, torch.bfloat16, self.uses_bf16, cache_enabled=False)

    def select_local_rows(self, batch: Tensor) -> Tensor:
        """Return this worker's rows of a `batch` that is identical on all workers."""
        return batch.tensor_split(self.world_size)[self.rank]

    def send_local_rows(self, batch: Tensor) -> Tensor:
        """Copy this worker's rows of `batch` to the device.

        Random numbers are sampled on the host, so that every device trains on the same values.
        """
        return self.to_device(self.select_local_rows(batch))

    def gather_rows(self, rows: Tensor) -> Tensor:
        """Concatenate all workers' `rows` in rank order, for a loss that all compute identically.

        Each worker then has the full gradient of its rows, so the backward pass needs no exchange.
        """
        if self.world_size == 1:
            return rows
        local = rows.detach().contiguous()
        dist.all_gather(parts := [torch.empty_like(local) for _ in range(self.world_size)], local)
        # Multiply the gradient by world_size, because DDP averages what should be summed.
        parts[self.rank] = local + self.world_size * (rows - local)
        return torch.cat(parts)

    def map_across_workers(
        self,
        function: Callable[[Tensor], Tensor],
        inputs: Sequence[Tensor],
        output_shapes: Sequence[tuple[int, ...]],
        costs: Sequence[int],
    ) -> list[Tensor]:
        """Return `function` of each of `inputs`, computing each on one worker only.

        All workers must pass the same `inputs`. `output_shapes` are the shapes of the results, and
        `costs` are the relative costs by which the work is balanced.
        """
        if self.world_size == 1:
            return [*map(function, inputs)]
        loads, owners = [0] * self.world_size, {}
        for index in sorted(range(len(inputs)), key=lambda index: -costs[index]):
            owners[index] = loads.index(min(loads))
            loads[owners[index]] += costs[index]
        # Use a single all-reduce, because each one is a synchronisation point.
        parts = [
            (function(tensor) if owners[index] == self.rank else tensor.new_zeros(shape)).flatten()
            for index, (tensor, shape) in enumerate(zip(inputs, output_shapes, strict=True))
        ]
        dist.all_reduce(buffer := torch.cat(parts))
        return [*map(Tensor.view, buffer.split([*map(len, parts)]), output_shapes)]

    def all_reduce_mean(self, values: Tensor) -> Tensor:
        """Return the mean of `values` over the workers. `values` is overwritten with the sum."""
        if self.world_size > 1:
            dist.all_reduce(values)
        return values / self.world_size

    def wait_for_workers(self) -> None:
        if self.world_size > 1:
            dist.barrier(device_ids=[self.device.index] if self.is_cuda else None)
