"""Train the projected InfoGAN: reconstruction of anchor images, then hinge-loss updates."""

import torch
from torch import Tensor
from torch.nn import functional
from torch.optim import Optimizer

from trainers.backbones.registry import BackboneSource
from trainers.cuda_graph import TensorDict
from trainers.gan.augmentation import translate_images
from trainers.gan.latents import Latents, compute_information_loss
from trainers.gan.method import GanMethod
from trainers.gan.metrics import FeatureExtractor
from trainers.gan.projected.anchors import AnchorSet
from trainers.gan.projected.discriminators import FeatureDiscriminators, FeatureProjector
from trainers.gan.projected.generator import GatedGenerator
from trainers.gan.settings import GanSettings
from trainers.images import Canvas, ImageDataset
from trainers.muon import Muon, is_muon_weight
from trainers.worker import Worker

EXAMPLE_COUNT = 64
MAX_INITIALISATION_STEPS, INITIALISATION_RATE = 1000, 5e-3
INITIAL_INFORMATION_WEIGHT = 0.01
ANCHOR_INTERVAL = 2
"""Every second generated image reconstructs an anchor, so that no pattern is forgotten."""
ANCHOR_PIXEL_WEIGHT, ANCHOR_FEATURE_WEIGHT = 50.0, 5.0
WARMUP_FRACTION = 0.03


class ProjectedGanMethod(GanMethod):
    """A GAN whose discriminators see the pixels and the features of `backbone`, if it is given."""

    adam_betas, discriminator_rate_factor = (0.0, 0.99), 2

    def __init__(
        self,
        settings: GanSettings,
        canvas: Canvas,
        training: ImageDataset,
        validation: ImageDataset,
        worker: Worker,
        feature_extractor: FeatureExtractor,
        backbone: BackboneSource | None = None,
    ) -> None:
        super().__init__(settings, canvas, training, validation, worker, feature_extractor)
        self.anchors = AnchorSet(settings, training, self.uses_mirroring)
        self.anchor_mask = worker.send_local_rows(
            torch.arange(settings.batch) % ANCHOR_INTERVAL == 0
        )
        indices = training.get_fixed_sample_indices(EXAMPLE_COUNT)
        examples = training.load_images(indices, worker.device)
        generator = self.networks["generator"]
        assert isinstance(generator, GatedGenerator)
        generator.set_mean_image(examples.mean(0))
        self.networks["average"].load_state_dict(generator.state_dict())
        self.projector = None
        if backbone:
            worker.move_network(network := backbone.load_network())
            projector = FeatureProjector(network, examples)
            self.projector = worker.compile_network(projector)
            self.feature_heads, self.unsynchronised_feature_heads = self._add_discriminator(
                "feature_heads", FeatureDiscriminators(settings, projector.shapes)
            )

    def initialise_weights(self, generator: torch.Generator, step_count: int) -> None:
        """Train the generator to reconstruct the anchors, and Q to predict their codes."""
        worker, networks = self.worker.without_process_group(), self.networks
        weights = [*networks["generator"].parameters(), *networks["discriminator"].parameters()]
        matrices = [*filter(is_muon_weight, networks["generator"].parameters())]
        others = [weight for weight in weights if id(weight) not in map(id, matrices)]
        rates: dict[Optimizer, float] = {
            torch.optim.Adam(others, betas=(0.9, 0.99), fused=True): INITIALISATION_RATE,
            Muon(matrices, 0, 0, worker): 2 * INITIALISATION_RATE,
        }
        step_count = min(step_count // 2, MAX_INITIALISATION_STEPS)
        for step in range(step_count):
            images, latents = self.anchors.sample_batch(
                self.training, self.settings.batch, generator, worker
            )
            with worker.autocast():
                reconstructions = networks["generator"](*latents).float()
                _, logits, estimate = networks["discriminator"](images)
            information = compute_information_loss(logits, estimate, latents)
            loss = functional.l1_loss(reconstructions, images)
            networks.zero_grad()
            (loss + INITIAL_INFORMATION_WEIGHT * information).backward()
            factor = min(1, 10 * (step + 1) / step_count, 1.1 - step / step_count)
            for optimiser, rate in rates.items():
                optimiser.param_groups[0]["lr"] = rate * factor
                optimiser.step()
        networks["average"].load_state_dict(networks["generator"].state_dict())

    def get_learning_rate_factor(self, completed_fraction: float) -> float:
        warmup_factor = 0.02 + completed_fraction / WARMUP_FRACTION
        return min(warmup_factor, super().get_learning_rate_factor(completed_fraction))

    def sample_inputs(self, generator: torch.Generator) -> TensorDict:
        inputs = super().sample_inputs(generator)
        images, latents = self.anchors.sample_batch(
            self.training, self.settings.batch, generator, self.worker
        )
        for name, values in ({"real": images} | latents._asdict()).items():
            mask = self.anchor_mask.view(-1, *[1] * (values.ndim - 1))
            inputs[name] = torch.where(mask, values, inputs[name])
        if self.settings.augment:
            # An anchor and its reconstruction must stay aligned.
            inputs["fake_augmentation"] = inputs["real_augmentation"]
        return inputs

    def _augment_images(self, images: Tensor, random_values: Tensor) -> Tensor:
        return translate_images(images, random_values[:, :2])

    def _update_adversaries(self, real: Tensor, fake: Tensor, latents: Latents) -> TensorDict:
        weight, count = self.settings.information_weight, len(fake)
        real_stages = fake_stages = []
        with self.worker.autocast():
            patch_logits, logits, estimate = self.discriminator(torch.cat([real, fake.detach()]))
            realness = [patch_logits]
            if self.projector:
                # The backbone is frozen, so both updates share these features.
                real_stages, fake_stages = self.projector(real), self.projector(fake)
                pairs = zip(real_stages, map(Tensor.detach, fake_stages), strict=True)
                realness += self.feature_heads([*map(torch.cat, pairs)], 2)
        hinge_losses = [(1 - maps[:count]).relu() + (1 + maps[count:]).relu() for maps in realness]
        d_loss = _sum_means(hinge_losses)
        information = compute_information_loss(logits[count:], estimate[count:], latents)
        names = [name for name in self.optimisers if name != "generator"]
        self._minimise_loss(d_loss + weight * information, *names)

        with self.worker.autocast():
            patch_logits, logits, estimate = self.unsynchronised_discriminator(fake)
            realness = [patch_logits]
            if self.projector:
                realness += self.unsynchronised_feature_heads(fake_stages, 1)
        g_loss = -_sum_means(realness)
        information = compute_information_loss(logits, estimate, latents)
        pairs = zip(real_stages, fake_stages, strict=True)
        anchor_loss = ANCHOR_PIXEL_WEIGHT * self._compute_anchor_error(real, fake) + sum(
            ANCHOR_FEATURE_WEIGHT * self._compute_anchor_error(*pair) for pair in pairs
        )
        self._minimise_loss(g_loss + weight * information + anchor_loss, "generator")
        return {"discriminator": d_loss, "generator": g_loss, "information": information}

    def _compute_anchor_error(self, real: Tensor, fake: Tensor) -> Tensor:
        """Return the mean absolute difference of two (n, c, h, w) batches in the anchors' rows."""
        return ((fake - real).abs().mean((1, 2, 3)) * self.anchor_mask).mean() * ANCHOR_INTERVAL


def _sum_means(tensors: list[Tensor]) -> Tensor:
    return torch.stack([tensor.mean() for tensor in tensors]).sum()
