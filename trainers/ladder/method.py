"""The ladder's training step (Eq. 11) and validation."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer
from torch.optim.swa_utils import update_bn

from catalog.codes import CODES_PER_LEVEL, LEVEL_COUNT
from trainers.backbones.registry import BackboneSource, find_backbone
from trainers.checkpoints import load_network
from trainers.cuda_graph import TensorDict
from trainers.images import Canvas, ImageDataset, create_sample_grid, flip_randomly, is_symmetric
from trainers.ladder.augmentation import RANDOM_VALUES_PER_IMAGE, warp_and_recolour
from trainers.ladder.bands import compute_band_costs, compute_out_of_band_loss
from trainers.ladder.blocks.linear import LinearDecoder
from trainers.ladder.blocks.pyramid import LaplacianPyramid
from trainers.ladder.losses import (
    add_salt_and_pepper,
    compute_detail_loss,
    compute_mmd,
    compute_neighbour_loss,
    compute_pixel_loss,
)
from trainers.ladder.mixing import mix_images, sample_mixing_logits
from trainers.ladder.networks import LadderAutoencoder
from trainers.ladder.perceptual import PerceptualLoss
from trainers.ladder.prior import standardise_codes
from trainers.ladder.settings import LadderSettings
from trainers.loop import CapturableMethod
from trainers.muon import Muon, is_muon_weight
from trainers.worker import Worker

MAX_VALIDATION_IMAGES, MAX_EXAMPLE_PIXELS = 256, 4_200_000
MAX_LINEAR_FIT_IMAGES, MAX_LINEAR_FIT_PIXELS = 2048, 50_000_000
WEIGHT_DECAY = 0.01
MAX_AUGMENTATION_PROBABILITY = 0.9
LINEAR_DECODER_LR_FACTOR = 0.25
"""The learning-rate multiplier of the linear decoder, which is initialised near its optimum."""


def _create_optimisers(
    ladder: nn.Module, settings: LadderSettings, worker: Worker
) -> dict[str, Optimizer]:
    def uses_muon(weight: Tensor) -> bool:
        return settings.optimiser == "muon" and is_muon_weight(weight)

    rate = settings.learning_rate
    decoders = [module for module in ladder.modules() if isinstance(module, LinearDecoder)]
    head_weights = [weight for decoder in decoders for weight in decoder.parameters()]
    trainable = [weight for weight in ladder.parameters() if weight.requires_grad]
    weights = [weight for weight in trainable if id(weight) not in map(id, head_weights)]
    muon_weights = [weight for weight in weights if uses_muon(weight)]
    adam_weights = [weight for weight in weights if not uses_muon(weight)]
    adam = torch.optim.AdamW(adam_weights, rate, (0.9, 0.99), weight_decay=WEIGHT_DECAY, fused=True)
    if head_weights:
        head_rate = LINEAR_DECODER_LR_FACTOR * rate
        adam.add_param_group({"params": head_weights, "lr": head_rate, "weight_decay": 0})
    muon = {"muon": Muon(muon_weights, 2 * rate, WEIGHT_DECAY, worker)} if muon_weights else {}
    return {"adam": adam, **muon}


def _compute_psnr(reconstructions: Tensor, targets: Tensor) -> float:
    return -10 * math.log10(max(functional.mse_loss(reconstructions, targets).item(), 1e-10))


class LadderMethod(CapturableMethod):
    """Training of the ladder autoencoder with the losses and augmentations in its settings."""

    learning_rate_setting = "ladder.learning_rate"
    network_class = LadderAutoencoder

    def __init__(
        self,
        settings: LadderSettings,
        canvas: Canvas,
        training: ImageDataset,
        validation: ImageDataset,
        worker: Worker,
        initial_checkpoint: Path | None = None,
        guide_features: np.ndarray | None = None,
        perceptual_backbone: BackboneSource | None = None,
        real_images: ImageDataset | None = None,
    ) -> None:
        """Load the ladder from `initial_checkpoint`, or else initialise it from the data.

        `guide_features` has one row per row of `training.pixels`. `real_images` are the
        collection's images, if `training` holds generated ones.
        """
        self.settings, self.worker, self.guide_features = settings, worker, guide_features
        self.training, self.validation = training.cache_on_device(worker), validation
        max_count = min(MAX_VALIDATION_IMAGES, MAX_EXAMPLE_PIXELS // (canvas.height * canvas.width))
        examples = training.load_images(training.get_fixed_sample_indices(max_count), worker.device)
        self.uses_mirroring = settings.mirror and is_symmetric(examples[:, :3])
        self.ladder = self.network_class(settings, canvas)
        self.iter_fit_batches = partial(self._iter_fit_batches, real_images or training, canvas)
        if initial_checkpoint:
            load_network(initial_checkpoint, "ladder", self.ladder)
        else:
            self.ladder.initialise_from_data(examples, self.iter_fit_batches)
        worker.move_network(self.ladder)
        # Linear heads are fastest on planar tensors, and convolutions on channels-last tensors.
        self.memory_format = (
            torch.contiguous_format if settings.linear_heads else torch.channels_last
        )
        self.networks = nn.ModuleDict({"ladder": self.ladder})
        self.distributed_ladder = worker.distribute_network(self.ladder)
        self.optimisers = _create_optimisers(self.ladder, settings, worker)
        self.bandwidths = torch.tensor(settings.bandwidths, device=worker.device)
        if settings.uses_pixel_band_loss:
            self.band_costs = compute_band_costs(examples[:, :3])
        self.perceptual_loss = None
        if settings.perceptual_weight:
            source = find_backbone(settings.perceptual_network, "ladder.perceptual_network")
            source = perceptual_backbone or source
            loss = PerceptualLoss(source, worker.uses_bf16 and worker.is_cuda)
            worker.move_network(loss)
            self.perceptual_loss = worker.compile_network(loss)
        self.pyramid = LaplacianPyramid((canvas.height, canvas.width)).to(worker.device)
        if guide_features is not None:
            sample_rows = training.rows[training.get_fixed_sample_indices(4096)]
            deviations = guide_features[sample_rows].std(0)
            self.guide_scale = deviations + 0.01 * deviations.mean() + 1e-8

    def _iter_fit_batches(self, dataset: ImageDataset, canvas: Canvas) -> Iterator[Tensor]:
        """Yield up to 1 GB of images for fitting the linear heads, mirrored too if enabled."""
        pixel_count = canvas.height * canvas.width
        max_count = min(MAX_LINEAR_FIT_IMAGES, MAX_LINEAR_FIT_PIXELS // pixel_count)
        indices = dataset.get_fixed_sample_indices(max_count // (1 + self.uses_mirroring))
        return self._iter_cpu_batches(dataset, indices)

    def _iter_cpu_batches(self, dataset: ImageDataset, indices: np.ndarray) -> Iterator[Tensor]:
        """Yield the images at `indices`, and then their mirror images if mirroring is used."""
        for is_flipped in range(1 + self.uses_mirroring):
            for start in range(0, len(indices), 32):
                images = dataset.load_images(indices[start : start + 32], torch.device("cpu"))
                yield images.flip(-1) if is_flipped else images

    def get_learning_rate_factor(self, completed_fraction: float) -> float:
        return min(0.02 + completed_fraction / 0.03, 1, (1 - completed_fraction) / 0.7)

    def sample_inputs(self, generator: torch.Generator) -> TensorDict:
        settings, worker = self.settings, self.worker
        targets, guide_features = self._sample_batch(generator)
        targets, images = self._augment_batch(targets, generator)
        shape = 2, settings.batch, LEVEL_COUNT, CODES_PER_LEVEL
        prior, noise = worker.to_device(torch.randn(shape, generator=generator))
        level = int(torch.randint(LEVEL_COUNT, (), generator=generator))
        inputs = {"targets": targets, "images": images, "prior": prior}
        inputs["noise"] = worker.select_local_rows(noise) * settings.code_noise
        if settings.uses_pixel_band_loss:
            inputs["swap_mask"] = torch.arange(LEVEL_COUNT, device=worker.device)[:, None] == level
            inputs["band_costs"] = self.band_costs[level]
        if guide_features is not None:
            inputs["guide_features"] = guide_features
        return inputs

    def compute_losses(self, inputs: TensorDict) -> TensorDict:
        """Return each loss term, and their weighted sum as "loss".

        The terms on codes are computed over the batches of all workers.
        """
        settings, worker, targets = self.settings, self.worker, inputs["targets"]
        with worker.autocast():
            local_codes, outputs = self.distributed_ladder(
                inputs["images"], inputs["noise"], inputs.get("swap_mask")
            )
        codes = worker.gather_rows(local_codes)
        reconstructions = outputs[: len(targets)] if settings.uses_pixel_band_loss else outputs
        terms = {
            "pixel": compute_pixel_loss(reconstructions, targets),
            "mmd": compute_mmd(codes, inputs["prior"], self.bandwidths).sum(),
        }
        if settings.detail_weight:
            terms["detail"] = compute_detail_loss(reconstructions, targets, self.pyramid)
        if self.perceptual_loss is not None:
            terms["perceptual"] = self.perceptual_loss(targets[:, :3], reconstructions[:, :3])
        if settings.uses_pixel_band_loss:
            changes = outputs[len(targets) :] - reconstructions[:-1:2]
            terms["scale"] = compute_out_of_band_loss(changes[:, :3], inputs["band_costs"])
        if "guide_features" in inputs:
            terms["guide"] = compute_neighbour_loss(codes, inputs["guide_features"])
        weighted = [getattr(settings, f"{name}_weight") * term for name, term in terms.items()]
        return {"loss": torch.stack(weighted).sum()} | terms

    def _sample_batch(self, generator: torch.Generator) -> tuple[Tensor, Tensor | None]:
        """Return this worker's images, and the guide features of the whole batch."""
        settings, worker, training = self.settings, self.worker, self.training
        images, rows = training.sample_batch(settings.batch, generator, worker)
        features = self._load_guide_features(rows)
        if settings.recombined:
            partner_rows = training.sample_rows(settings.batch, generator)
            mixing_logits = sample_mixing_logits(settings.batch, generator)
            is_mixed = torch.rand(settings.batch, generator=generator) < settings.recombined
            batch_indices = worker.select_local_rows(torch.arange(settings.batch))
            if len(local_indices := is_mixed[batch_indices].nonzero()[:, 0]):
                indices = worker.to_device(local_indices)
                mixed_indices = batch_indices[local_indices]
                partners = training.load_rows(partner_rows[mixed_indices.numpy()], worker)
                logits = worker.to_device(mixing_logits[mixed_indices])
                images[indices] = mix_images(images[indices], partners, logits, self.pyramid)
            partner_features = self._load_guide_features(partner_rows)
            if features is not None and partner_features is not None:
                mixing_weights = mixing_logits.sigmoid().mean((1, 2, 3)) * is_mixed
                features = features.lerp(partner_features, mixing_weights[:, None])
        return images, None if features is None else worker.to_device(features)

    def _load_guide_features(self, rows: np.ndarray) -> Tensor | None:
        if self.guide_features is None:
            return None
        return torch.as_tensor(self.guide_features[rows] / self.guide_scale)

    def _augment_batch(self, targets: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Augment `targets`, and return (the decoder's targets, the encoder's inputs)."""
        settings, batch_size = self.settings, self.settings.batch
        send_rows = self.worker.send_local_rows
        if self.uses_mirroring:
            targets = flip_randomly(targets, send_rows(torch.rand(batch_size, generator=generator)))
        if strength := max(0, 1 - len(self.training) / max(settings.augment_below, 1)):
            probability = MAX_AUGMENTATION_PROBABILITY * strength
            is_augmented = torch.rand(batch_size, 1, generator=generator) < probability
            noise = torch.randn(batch_size, RANDOM_VALUES_PER_IMAGE, generator=generator) * strength
            targets = warp_and_recolour(targets, send_rows(torch.where(is_augmented, noise, 0)))
        targets = targets.contiguous(memory_format=self.memory_format)
        inputs = targets[:, :3]
        if settings.salt_and_pepper:
            noise = send_rows(torch.rand(batch_size, 1, *inputs.shape[2:], generator=generator))
            inputs = add_salt_and_pepper(inputs, noise, settings.salt_and_pepper)
        return targets, inputs.contiguous(memory_format=self.memory_format)

    def update_networks(self, inputs: TensorDict) -> TensorDict:
        losses = self.compute_losses(inputs)
        self.ladder.zero_grad()
        losses["loss"].backward()
        for optimiser in self.optimisers.values():
            optimiser.step()
        return {name: loss.detach() for name, loss in losses.items()}

    @torch.no_grad()
    def run_validation(self) -> tuple[dict[str, float], np.ndarray]:
        encoder, decoder = self.ladder.encoder, self.ladder.decoder
        training, validation = map(self._load_batches, (self.training, self.validation))
        # Recompute batch-norm statistics on clean images: training saw noisy and warped ones.
        update_bn(training, nn.Sequential(encoder, decoder))
        self.ladder.eval()
        training_codes, codes = (
            torch.cat([*map(encoder, batches)]) for batches in (training, validation)
        )
        standardised_codes = standardise_codes(codes, training_codes)
        sizes = [*map(len, validation)]
        reconstructions, prior_reconstructions = (
            torch.cat([decoder(part)[:, :3].clamp(0, 1) for part in all_codes.split(sizes)])
            for all_codes in (codes, standardised_codes)
        )
        self.ladder.train()
        targets = torch.cat(validation)
        metrics = {
            "validation_psnr": _compute_psnr(reconstructions, targets),
            "prior_psnr": _compute_psnr(prior_reconstructions, targets),
            "prior_gap": (standardised_codes - codes).square().mean().sqrt().item(),
        }
        samples = torch.cat([targets[:8], reconstructions[:8]])
        return metrics, create_sample_grid(samples, min(8, len(targets)))

    def _load_batches(self, dataset: ImageDataset) -> list[Tensor]:
        indices = dataset.get_fixed_sample_indices(MAX_VALIDATION_IMAGES)
        parts = np.array_split(indices, max(1, len(indices) // self.settings.batch))
        return [dataset.load_images(part, self.worker.device)[:, :3] for part in parts]
