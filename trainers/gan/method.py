"""The InfoGAN's training step (Eq. 1) and validation."""

from collections.abc import Callable
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.swa_utils import get_ema_multi_avg_fn

from trainers.cuda_graph import TensorDict
from trainers.gan.augmentation import apply_cutout, translate_images
from trainers.gan.latents import Latents, compute_information_loss, sample_latents
from trainers.gan.metrics import (
    METRIC_SAMPLE_COUNT,
    FeatureExtractor,
    compute_precision_and_coverage,
)
from trainers.gan.networks import create_discriminator, create_generator
from trainers.gan.settings import GanSettings
from trainers.images import Canvas, ImageDataset, create_sample_grid, flip_randomly, is_symmetric
from trainers.loop import CapturableMethod
from trainers.worker import Worker

MIN_VARIANCE_RATIO = 0.1
"""A generator has collapsed if its images have less than this fraction of the real variance."""
COLLAPSE_CHECK_START_STEP = 300


class GanMethod(CapturableMethod):
    """Alternating discriminator and generator updates, with a moving average of the generator."""

    learning_rate_setting = "gan.learning_rate"
    adam_betas = 0.5, 0.99
    discriminator_rate_factor = 1
    """The discriminator's learning rate, as a multiple of the generator's."""

    def __init__(
        self,
        settings: GanSettings,
        canvas: Canvas,
        training: ImageDataset,
        validation: ImageDataset,
        worker: Worker,
        feature_extractor: FeatureExtractor,
    ) -> None:
        self.settings, self.worker, self.feature_extractor = settings, worker, feature_extractor
        self.training = training.cache_on_device(worker)
        indices = validation.get_fixed_sample_indices(METRIC_SAMPLE_COUNT)
        self.real_features = feature_extractor(validation.load_images(indices, worker.device))
        indices = training.get_fixed_sample_indices(METRIC_SAMPLE_COUNT)
        examples = training.load_images(indices, worker.device)
        self.uses_mirroring = settings.augment and is_symmetric(examples[:, :3])
        self.real_variance = examples.var(0, correction=0).mean()
        generator = create_generator(settings, canvas)
        self.networks = nn.ModuleDict({"generator": generator, "average": deepcopy(generator)})
        worker.move_network(self.networks)
        self.generator = worker.distribute_network(generator)
        self.optimisers = {"generator": self._create_optimiser(generator, 1)}
        self.discriminator, self.unsynchronised_discriminator = self._add_discriminator(
            "discriminator", create_discriminator(settings, canvas)
        )
        # The moving average spans about the last twentieth of the run.
        self.update_ema = get_ema_multi_avg_fn(max(0.0, 1 - 20 / settings.steps))

    def _create_optimiser(self, network: nn.Module, rate_factor: float) -> torch.optim.Optimizer:
        rate = rate_factor * self.settings.learning_rate
        return torch.optim.Adam(network.parameters(), rate, self.adam_betas, fused=True)

    def _add_discriminator(self, name: str, network: nn.Module) -> tuple[Callable, Callable]:
        """Register `network`, and return it with and without gradient averaging over workers.

        The generator's update uses the second, because it computes no discriminator gradients.
        """
        self.worker.move_network(network)
        self.networks[name] = network
        self.optimisers[name] = self._create_optimiser(network, self.discriminator_rate_factor)
        return self.worker.distribute_network(network), self.worker.compile_network(network)

    def get_learning_rate_factor(self, completed_fraction: float) -> float:
        return min(1.0, 0.2 + (1 - completed_fraction) / 0.4)

    def sample_inputs(self, generator: torch.Generator) -> TensorDict:
        settings, send_rows = self.settings, self.worker.send_local_rows
        real, _ = self.training.sample_batch(settings.batch, generator, self.worker)
        if self.uses_mirroring:
            real = flip_randomly(real, send_rows(torch.rand(settings.batch, generator=generator)))
        latents = Latents(*map(send_rows, sample_latents(settings, settings.batch, generator)))
        inputs = {"real": real} | latents._asdict()
        if settings.augment:
            for name in ("real_augmentation", "fake_augmentation"):
                inputs[name] = send_rows(torch.rand(settings.batch, 4, generator=generator))
        return inputs

    def update_networks(self, inputs: TensorDict) -> TensorDict:
        real, latents = inputs["real"], Latents(*(inputs[name] for name in Latents._fields))
        with self.worker.autocast():
            fake = self.generator(*latents).float()
        variance_ratio = (fake.detach().var(0).mean() + 1e-6) / (self.real_variance + 1e-6)
        if self.settings.augment:
            real = self._augment_images(real, inputs["real_augmentation"])
            fake = self._augment_images(fake, inputs["fake_augmentation"])
        losses = self._update_adversaries(real, fake, latents)
        weights = [list(self.networks[name].parameters()) for name in ("average", "generator")]
        self.update_ema(*weights, None)
        return {name: loss.detach() for name, loss in losses.items()} | {"variety": variance_ratio}

    def _update_adversaries(self, real: Tensor, fake: Tensor, latents: Latents) -> TensorDict:
        """Update the discriminator and then the generator. `fake` was generated from `latents`."""
        weight, count = self.settings.information_weight, len(fake)
        with self.worker.autocast():
            realness, logits, estimate = self.discriminator(torch.cat([real, fake.detach()]))
        d_loss = functional.softplus(torch.cat([-realness[:count], realness[count:]])).mean() * 2
        information = compute_information_loss(logits[count:], estimate[count:], latents)
        self._minimise_loss(d_loss + weight * information, "discriminator")

        with self.worker.autocast():
            realness, logits, estimate = self.unsynchronised_discriminator(fake)
        g_loss = functional.softplus(-realness).mean()
        information = compute_information_loss(logits, estimate, latents)
        self._minimise_loss(g_loss + weight * information, "generator")
        return {"discriminator": d_loss, "generator": g_loss, "information": information}

    def detect_failure(self, metrics: dict[str, float], step: int) -> str:
        if step < COLLAPSE_CHECK_START_STEP or metrics["variety"] >= MIN_VARIANCE_RATIO:
            return ""
        return "The GAN collapsed to nearly identical images: set gan.enabled=false."

    def _augment_images(self, images: Tensor, random_values: Tensor) -> Tensor:
        return apply_cutout(translate_images(images, random_values[:, :2]), random_values[:, 2:])

    def _minimise_loss(self, loss: Tensor, *network_names: str) -> None:
        """Take one optimiser step for each of the named networks."""
        networks = nn.ModuleList(self.networks[name] for name in network_names)
        networks.zero_grad()
        loss.backward(inputs=list(networks.parameters()))
        for name in network_names:
            self.optimisers[name].step()

    @torch.no_grad()
    def run_validation(self) -> tuple[dict[str, float], np.ndarray]:
        network, generator = self.networks["average"], torch.Generator().manual_seed(0)
        latent_batches = (sample_latents(self.settings, 32, generator) for _ in range(8))
        batches = [[*map(self.worker.to_device, latents)] for latents in latent_batches]
        # Recompute the batch-norm statistics for the averaged weights.
        for layer in network.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.reset_running_stats()
                layer.momentum = None
        network.train()
        for latents in batches:
            network(*latents)
        network.eval()
        fake = torch.cat([network(*latents) for latents in batches[: METRIC_SAMPLE_COUNT // 32]])
        scores = compute_precision_and_coverage(self.real_features, self.feature_extractor(fake))
        return scores, create_sample_grid(fake[:32], 8)
