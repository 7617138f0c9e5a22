"""The shared training loop: learning-rate schedule, checkpoints, resuming and rollback."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from catalog.runtime.errors import UserError
from trainers.checkpoints import restore_checkpoint, save_checkpoint
from trainers.cuda_graph import CudaGraphStep, TensorDict
from trainers.log import TrainingLog
from trainers.settings import LoopSettings
from trainers.worker import Worker

LOG_INTERVAL_STEPS = 25
MAX_RETRIES = 3
NON_FINITE_LOSS_MESSAGE = "The loss is NaN or infinite: try loop.precision=fp32."


class TrainingMethod(Protocol):
    """The interface through which `run_training_loop` trains a model."""

    networks: nn.ModuleDict
    """All modules that a checkpoint stores."""
    optimisers: dict[str, Optimizer]
    learning_rate_setting: str
    """The setting that the error message advises lowering when training keeps failing."""

    def initialise_weights(self, generator: torch.Generator, step_count: int) -> None:
        """Fit the initial weights of a run of `step_count` steps, on rank 0, unless resuming."""
        return

    def get_learning_rate_factor(self, completed_fraction: float) -> float:
        """Return the multiplier of the base learning rate at `completed_fraction` in 0..1."""

    def train_step(self, generator: torch.Generator) -> dict[str, Tensor]:
        """Update the networks once and return the losses. All workers seed `generator` alike."""

    def run_validation(self) -> tuple[dict[str, float], np.ndarray]:
        """Return validation metrics and a sample image. Runs on rank 0, before a checkpoint."""

    def detect_failure(self, metrics: dict[str, float], step: int) -> str:
        """Return an error message, or "", given recent means of the values of `train_step`."""
        return ""


class CapturableMethod(TrainingMethod):
    """A method whose step is split into sampling and an update that a CUDA graph can replay."""

    @abstractmethod
    def sample_inputs(self, generator: torch.Generator) -> TensorDict:
        """Return a step's images and random values on the device, with constant shapes."""

    @abstractmethod
    def update_networks(self, inputs: TensorDict) -> TensorDict:
        """Update the networks once, using only the device, and return the losses."""

    def train_step(self, generator: torch.Generator) -> TensorDict:
        return self.update_networks(self.sample_inputs(generator))


def create_step_function(
    method: TrainingMethod, worker: Worker, settings: LoopSettings
) -> Callable[[torch.Generator], TensorDict]:
    """Return `method.train_step`, or its equivalent as a CUDA graph where `settings` allow."""
    uses_graph = settings.cuda_graphs and worker.is_cuda and worker.world_size == 1
    if not (uses_graph and isinstance(method, CapturableMethod)):
        return method.train_step
    update = CudaGraphStep(method.update_networks, method.optimisers.values())
    return lambda generator: update(method.sample_inputs(generator))


def run_training_loop(
    method: TrainingMethod,
    worker: Worker,
    log: TrainingLog,
    step_count: int,
    seed: int,
    settings: LoopSettings,
) -> None:
    """Train `method` up to `step_count` steps, resuming from the checkpoint in `log`.

    After a non-finite loss or a failure that `method` detects, roll back to the last checkpoint and
    halve the learning rate. Raise UserError if it fails again after MAX_RETRIES rollbacks.
    """
    optimisers = method.optimisers.values()
    groups = [group for optimiser in optimisers for group in optimiser.param_groups]
    base_rates = [group["lr"] for group in groups]
    if worker.rank == 0 and not log.checkpoint_path.exists():
        method.initialise_weights(_create_generator(seed), step_count)
        save_checkpoint(log.checkpoint_path, method.networks, method.optimisers, 0, 0)
    step, retries = _restore_last_checkpoint(method, worker, log)
    train_step = create_step_function(method, worker, settings)
    recent_losses: list[Tensor] = []
    while step < step_count:
        groups = [group for optimiser in optimisers for group in optimiser.param_groups]
        for group, base_rate in zip(groups, base_rates, strict=True):
            factor = method.get_learning_rate_factor(step / step_count)
            group["lr"] = base_rate * factor / 2**retries
        losses = train_step(_create_generator(seed, step, retries))
        recent_losses.append(torch.stack([loss.detach().float() for loss in losses.values()]))
        step += 1
        should_save = step % settings.checkpoint_every == 0 or step == step_count
        if not should_save and step % LOG_INTERVAL_STEPS:
            continue
        means = worker.all_reduce_mean(torch.stack(recent_losses).mean(0))
        recent_losses.clear()
        metrics = dict(zip(losses, means.tolist(), strict=True))
        is_finite = means.isfinite().all() and _has_finite_weights(method.networks)
        failure = method.detect_failure(metrics, step) if is_finite else NON_FINITE_LOSS_MESSAGE
        if failure:
            if retries == MAX_RETRIES:
                raise UserError(
                    f"Training failed near step {step}, even at 1/{2**retries} of the learning "
                    f"rate. {failure} Or lower {method.learning_rate_setting}."
                )
            step, retries = _restore_last_checkpoint(method, worker, log)[0], retries + 1
            train_step = create_step_function(method, worker, settings)
        elif worker.rank == 0:
            if should_save:
                scores, sample_image = method.run_validation()
                metrics |= scores | {"retries": retries}
                log.write_samples(sample_image)
            log.append_entry(step, metrics)
            if should_save:
                save_checkpoint(
                    log.checkpoint_path, method.networks, method.optimisers, step, retries
                )


def _restore_last_checkpoint(
    method: TrainingMethod, worker: Worker, log: TrainingLog
) -> tuple[int, int]:
    """Restore the last checkpoint on every worker, and return (step, retry count)."""
    worker.wait_for_workers()
    step, retries = restore_checkpoint(log.checkpoint_path, method.networks, method.optimisers)
    if worker.rank == 0:
        log.truncate_after(step)
    worker.wait_for_workers()
    return step, retries


def _create_generator(*seeds: int) -> torch.Generator:
    """Return a generator that depends only on `seeds`, not on resuming or the worker count."""
    return torch.Generator().manual_seed(int(np.random.SeedSequence(seeds).generate_state(1)[0]))


def _has_finite_weights(networks: nn.Module) -> bool:
    """Return whether all weights are finite. The loss precedes the update, so it can miss this."""
    sums = torch.stack([parameter.detach().sum() for parameter in networks.parameters()])
    return bool(sums.isfinite().all())
