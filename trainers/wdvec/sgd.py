"""The paper's solver, Algorithm A1: Adam on the augmented Lagrangian."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from catalog.images.pixels import float_to_uint8
from catalog.runtime.shards import open_sharded_array
from index.templates import MAX_VALUES_PER_CHUNK, Critics, compute_critic_inputs
from trainers.backbones.interface import PooledBackbone
from trainers.backbones.registry import BackboneSource
from trainers.checkpoints import load_network
from trainers.jobs import TrainingJob
from trainers.loop import TrainingMethod
from trainers.wdvec.fisher import (
    compute_critic_moments,
    compute_lagrangian,
    compute_masked_sums,
    convert_to_distance_maps,
)
from trainers.wdvec.masks import CriticMasks
from trainers.wdvec.networks import (
    LinearCritics,
    ProjectedBackbone,
    crop_randomly,
    evaluate_critics,
)
from trainers.wdvec.settings import TemplateSettings
from trainers.wdvec.whitening import Whitening, iter_row_chunks
from trainers.worker import Worker

MAX_VALIDATION_IMAGES = 256


@dataclass(frozen=True, kw_only=True)
class CriticJob(TrainingJob):
    """A job that trains the critics, and optionally the backbone, by SGD."""

    settings: TemplateSettings
    critic_masks: CriticMasks
    training_rows: np.ndarray
    validation_rows: np.ndarray
    input_path: Path
    """A .npy file of frozen features, or a file of raw RGB images of the canvas's size."""
    feature_source: BackboneSource | Whitening
    """The whitening of the frozen features, or the backbone to train on the images."""
    initial_projection: np.ndarray | None = None
    """(d, k) initial weights of the backbone's linear layer, on standardised features."""

    def run_on_worker(self, worker: Worker) -> None:
        self._run_training_loop(CriticMethod(self, worker), worker)

    def open_inputs(self) -> np.ndarray:
        """Open `input_path` as (n, d) features or as (n, h, w, 3) images."""
        if isinstance(self.feature_source, Whitening):
            return open_sharded_array(self.input_path)
        return open_sharded_array(self.input_path, (self.canvas.height, self.canvas.width, 3))

    def create_network(self) -> LinearCritics:
        shape = len(self.critic_masks.labels.names), self.critic_masks.environments.shape[1]
        if isinstance(self.feature_source, Whitening):
            return LinearCritics(nn.Identity(), *shape, len(self.feature_source.ridge))
        example, width = torch.tensor(self.open_inputs()[:1]), self.settings.components
        backbone = PooledBackbone(self.feature_source.load_network())
        reader = ProjectedBackbone(backbone, example, width, self.settings.trained_share)
        if (projection := self.initial_projection) is not None:
            reader.project.weight.data[: projection.shape[1]] = torch.from_numpy(projection.T)
        return LinearCritics(reader, *shape, width + 1)

    def load_critics(self, features: np.ndarray) -> Critics:
        """Return the trained critics, with templates from the final backbone's (n, d) `features`.

        Each critic is rescaled to satisfy the constraint exactly, which a small ρ does not enforce.
        """
        network = self.create_network()
        load_network(self.log.checkpoint_path, "critics", network)
        if isinstance(source := self.feature_source, Whitening):
            mean, basis, norm_scale = source.mean, source.basis, source.scale
        else:
            assert isinstance(network.reader, ProjectedBackbone)
            mean, basis = (tensor.numpy() for tensor in network.reader.get_projection())
            norm_scale = np.zeros(0, np.float32)
        weights = network.weights.detach()
        sums = torch.zeros(7, *weights.shape[:2])
        chunk_size = max(1, MAX_VALUES_PER_CHUNK // sums[0].numel())
        for chunk in iter_row_chunks(self.training_rows, chunk_size):
            inputs = compute_critic_inputs(features[chunk], mean, basis, norm_scale)
            masks = map(torch.from_numpy, self.critic_masks.compute_masks(chunk))
            sums += compute_masked_sums(evaluate_critics(torch.from_numpy(inputs), weights), *masks)
        is_weighted = self.settings.averaging == "weighted"
        non_weighted = compute_critic_moments(sums, False)
        second_moment = compute_critic_moments(sums, is_weighted).second_moment
        is_separating = non_weighted.is_defined & (non_weighted.mean_difference > 1e-6)
        scale = torch.where(is_separating, 1 / second_moment.clamp(min=1e-20).sqrt(), 0)
        affine, templates = convert_to_distance_maps(
            weights.mul_(scale[..., None]),
            non_weighted.mean_difference * scale,
            sums[4] / sums[3].clamp(min=1) * scale,
            sums[3] / sums[6].clamp(min=1) if is_weighted else None,
        )
        return Critics(mean, basis, affine.numpy(), templates.numpy(), norm_scale)


class CriticMethod(TrainingMethod):
    """Algorithm A1: an Adam step on the critics, then an update of the Lagrange multipliers."""

    learning_rate_setting = "templates.learning_rate"

    def __init__(self, job: CriticJob, worker: Worker) -> None:
        self._job, self._worker, self._inputs = job, worker, job.open_inputs()
        is_frozen = isinstance(job.feature_source, Whitening)
        self._images = None if is_frozen else worker.cache_on_device(self._inputs)
        settings, self._network = job.settings, job.create_network()
        weights, reader = self._network.weights, self._network.reader
        constraint = nn.Module()
        constraint.multipliers = nn.Buffer(torch.zeros(weights.shape[:2]))
        self.networks = nn.ModuleDict({"critics": self._network, "constraint": constraint})
        worker.move_network(self.networks)
        self._multipliers = constraint.get_buffer("multipliers")
        self._distributed_network = worker.distribute_network(self._network)
        groups: list[dict] = [{"params": [weights]}]
        if isinstance(reader, ProjectedBackbone):
            trainable = [weight for weight in reader.parameters() if weight.requires_grad]
            groups.append({"params": trainable, "lr": settings.backbone_learning_rate})
        adam = torch.optim.Adam(groups, settings.learning_rate, betas=(0.5, 0.999), fused=True)
        self.optimisers = {"critics": adam}

    def get_learning_rate_factor(self, completed_fraction: float) -> float:
        return min(1, 2 * (1 - completed_fraction))

    def train_step(self, generator: torch.Generator) -> dict[str, Tensor]:
        job, worker, settings = self._job, self._worker, self._job.settings
        indices = torch.randint(len(job.training_rows), (settings.batch,), generator=generator)
        rows = job.training_rows[worker.select_local_rows(indices).numpy()]
        batch = self._load_batch(rows)
        if not isinstance(job.feature_source, Whitening):
            random_values = torch.rand(settings.batch, 4, generator=generator)
            batch = crop_randomly(batch, worker.send_local_rows(random_values))
        # The constraint term is nonlinear in the sums, so it needs the sums over all workers.
        local_sums = self._compute_sums(self._distributed_network, batch, rows)
        sums = worker.gather_rows(local_sums[None]).sum(0)
        is_weighted = settings.averaging == "weighted"
        difference, second_moment, is_defined = compute_critic_moments(sums, is_weighted)
        if isinstance(job.feature_source, Whitening):
            ridge = worker.to_device(job.feature_source.ridge)
            second_moment = second_moment + self._network.weights.square() @ ridge
        difference = torch.where(is_defined, difference, 0)
        slack = torch.where(is_defined, 1 - second_moment, 0)
        loss = -compute_lagrangian(difference, slack, self._multipliers, settings.penalty).sum()
        self.optimisers["critics"].zero_grad()
        loss.backward()
        self.optimisers["critics"].step()
        self._multipliers -= settings.penalty * slack.detach()
        count = is_defined.sum().clamp(min=1)
        return {"loss": loss / count, "slack": slack.abs().sum() / count}

    @torch.no_grad()
    def run_validation(self) -> tuple[dict[str, float], np.ndarray]:
        """Return the mean of Eq. 2 on validation images, and a (classes, environments) heat map."""
        rows = np.random.default_rng(0).permutation(self._job.validation_rows)
        sums = torch.zeros(7, *self._multipliers.shape, device=self._worker.device)
        self._network.eval()
        for chunk in iter_row_chunks(rows[:MAX_VALIDATION_IMAGES], self._job.settings.batch):
            sums += self._compute_sums(self._network, self._load_batch(chunk), chunk)
        self._network.train()
        is_weighted = self._job.settings.averaging == "weighted"
        difference, second_moment, is_defined = compute_critic_moments(sums, is_weighted)
        distances = torch.where(is_defined, difference / second_moment.clamp(min=1e-20).sqrt(), 0)
        mean = float(distances.sum() / is_defined.sum().clamp(min=1))
        heat_map = (distances / 2).clamp(0, 1)[..., None].repeat(1, 1, 3)
        return {"validation_distance": mean}, float_to_uint8(heat_map.cpu().numpy())

    def _load_batch(self, rows: np.ndarray) -> Tensor:
        if isinstance(whitening := self._job.feature_source, Whitening):
            return self._worker.to_device(whitening(self._inputs[rows]))
        assert self._images is not None
        return self._worker.fetch_rows(self._images, rows)

    def _compute_sums(self, network: Callable, batch: Tensor, rows: np.ndarray) -> Tensor:
        with self._worker.autocast():
            values = network(batch)
        masks = map(self._worker.to_device, self._job.critic_masks.compute_masks(rows))
        return compute_masked_sums(values, *masks)
