"""Train a small network in one process for a minute or two, without checkpoints."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from catalog.runtime.progress import Progress


def train_network(
    network: nn.Module,
    compute_loss: Callable[[], Tensor],
    learning_rate: float,
    step_count: int,
    task_name: str,
    progress: Progress,
) -> None:
    """Minimise `compute_loss()` with AdamW, with a 20-step warm-up and a linear decay."""
    optimiser = torch.optim.AdamW(network.parameters(), learning_rate, weight_decay=0.05)
    for step in range(step_count):
        factor = min((step + 1) / 20, 1 - step / step_count)
        optimiser.param_groups[0]["lr"] = learning_rate * factor
        optimiser.zero_grad()
        compute_loss().backward()
        optimiser.step()
        progress.update(task_name, step + 1, step_count)
