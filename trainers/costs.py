"""Estimate the cost of a training step on meta tensors, and measure a device's capacity."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from catalog.runtime.devices import Device
from trainers.worker import Worker, get_gpu_count


@dataclass(frozen=True)
class StepCost:
    """The floating-point operations and memory of one training step."""

    flops: float
    """Floating-point operations of convolutions and matrix products."""
    weight_bytes: int
    """Size of the parameters."""
    activation_bytes: int
    """Size of the tensors saved for the backward pass."""

    @property
    def memory_bytes(self) -> float:
        """Peak memory, with gradients, two moments, a loaded checkpoint and backward buffers."""
        return 6 * self.weight_bytes + 1.5 * self.activation_bytes

    def add_frozen_network(self, flops: float, activation_bytes: int) -> "StepCost":
        return StepCost(
            self.flops + flops, self.weight_bytes, self.activation_bytes + activation_bytes
        )


def measure_step_cost(networks: nn.Module, forward: Callable[[], Tensor]) -> StepCost:
    """Return the cost of calling `forward`, which runs `networks`, and of its backward pass."""
    saved_tensors: dict[int, Tensor] = {}

    def record_tensor(tensor: Tensor) -> Tensor:
        saved_tensors[tensor.untyped_storage()._cdata] = tensor
        return tensor

    with FlopCounterMode(display=False) as counter:
        with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
            total = forward().sum()
        total.backward()
    for tensor in networks.parameters():
        saved_tensors.pop(tensor.untyped_storage()._cdata, None)
    weight_bytes = sum(tensor.nbytes for tensor in networks.parameters())
    activation_bytes = sum(tensor.nbytes for tensor in saved_tensors.values())
    return StepCost(counter.get_total_flops(), weight_bytes, activation_bytes)


def measure_peak_flops(worker: Worker) -> float:
    """Return the FLOP/s of the fastest of 12 large matrix products on the worker's device."""
    size = 4096 if worker.is_cuda else 1024
    matrix, durations = torch.randn(size, size, device=worker.device), []
    for _ in range(12):
        start_time = time.perf_counter()
        with worker.autocast():
            (matrix @ matrix)[0, 0].item()
        durations.append(time.perf_counter() - start_time)
    return 2 * size**3 / min(durations)


def get_gpu_memory_bytes(device: Device = "auto") -> int | None:
    """Return the total memory of the GPU that training would use, or None if there is none."""
    return torch.cuda.get_device_properties(0).total_memory if get_gpu_count(device) else None
