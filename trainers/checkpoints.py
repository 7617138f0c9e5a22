"""Save and restore networks and optimisers as safetensors."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load, load_file, save
from torch import Tensor, nn
from torch.optim import Optimizer

from catalog.runtime.atomic import write_bytes


def save_checkpoint(
    path: Path,
    networks: nn.Module,
    optimisers: Mapping[str, Optimizer],
    step: int,
    retry_count: int,
) -> None:
    """Write the network weights, optimiser state, `step` and `retry_count` to `path` atomically."""
    tensors = networks.state_dict(prefix="networks.")
    for name, optimiser in optimisers.items():
        for index, state in optimiser.state_dict()["state"].items():
            tensors |= {f"optimisers.{name}.{index}.{key}": value for key, value in state.items()}
    _write_tensors(path, tensors, {"step": str(step), "retries": str(retry_count)})


def _write_tensors(
    path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None
) -> None:
    # Write through Python rather than safetensors, so that a full disk raises OSError.
    write_bytes(path, save({key: value.contiguous() for key, value in tensors.items()}, metadata))


def restore_checkpoint(
    path: Path, networks: nn.Module, optimisers: Mapping[str, Optimizer]
) -> tuple[int, int]:
    """Load `path` into `networks` and `optimisers` in place, and return (step, retry count)."""
    # Do not memory-map: optimisers keep some of these tensors, and the file will be replaced.
    tensors = load(path.read_bytes())
    networks.load_state_dict(_strip_prefix("networks.", tensors))
    for name, optimiser in optimisers.items():
        parameters = [weight for group in optimiser.param_groups for weight in group["params"]]
        state: dict[int, dict[str, Tensor]] = {}
        for key, value in _strip_prefix(f"optimisers.{name}.", tensors).items():
            index, field = key.split(".")
            parameter = parameters[int(index)]
            # Fused optimisers index raw memory, so a moment needs its parameter's memory format.
            if value.shape == parameter.shape:
                value = torch.empty_like(parameter).copy_(value)
            state.setdefault(int(index), {})[field] = value
        optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    return int(metadata["step"]), int(metadata["retries"])


def save_network(path: Path, name: str, network: nn.Module) -> None:
    """Write the weights of `network` to `path` under `name`.

    Metadata is omitted: its key order is random, and equal weights must give equal bytes.
    """
    _write_tensors(path, network.state_dict(prefix=f"networks.{name}."))


def load_network(path: Path, name: str, network: nn.Module) -> None:
    """Load the weights stored under `name` in the checkpoint at `path` into `network`."""
    network.load_state_dict(_strip_prefix(f"networks.{name}.", load_file(path)))


def _strip_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors whose keys start with `prefix`, with the prefix removed."""
    return {key[len(prefix) :]: value for key, value in tensors.items() if key.startswith(prefix)}
