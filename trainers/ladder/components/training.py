"""Train the MLPs on the images' principal components, before the blocks see any pixels.

The components are orthonormal, so the pixel and band losses are quadratic forms in the
coefficients. A step therefore takes milliseconds at any image size.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from catalog.codes import CODES_PER_LEVEL, LEVEL_COUNT
from trainers.ladder.bands import compute_band_forms
from trainers.ladder.blocks.linear import BatchFactory
from trainers.ladder.components.basis import fit_components
from trainers.ladder.components.networks import (
    CODE_COUNT,
    HIDDEN_FEATURES,
    ComponentDecoder,
    ComponentEncoder,
)
from trainers.ladder.losses import compute_mmd, compute_neighbour_loss
from trainers.ladder.settings import LadderSettings

BATCH_SIZE, MMD_BATCH_SIZE = 64, 32
LEARNING_RATE, WEIGHT_DECAY, DROPOUT = 3e-3, 0.1, 0.1
NOISE_COMPONENT_INDEX = 128
"""The coefficients get noise of up to this component's deviation, which prevents memorisation."""


@torch.no_grad()
def initialise_as_pca(
    encoder: ComponentEncoder, decoder: ComponentDecoder, iter_batches: BatchFactory
) -> None:
    """Fit the components, and make z4 the first ten of them, z3 the next ten, and so on."""
    deviations = fit_components(encoder.projection, decoder.synthesis, iter_batches)
    # Partial whitening: the MLPs see the weak components, but not as much as the strong ones.
    scales = (deviations * deviations[:CODE_COUNT].square().mean().sqrt()).sqrt()
    order = torch.arange(CODE_COUNT).view(LEVEL_COUNT, CODES_PER_LEVEL).flip(0).flatten()
    selection = torch.eye(len(deviations))[order]
    encoder.mlp.linear.weight.copy_(selection * scales / deviations)
    decoder.mlp.linear.weight.copy_((selection * deviations / scales).T)
    encoder.coefficient_scales.copy_(scales)
    decoder.coefficient_scales.copy_(scales)


@dataclass(frozen=True)
class MlpTrainer:
    """Minimises the ladder's losses over the two MLPs, on the CPU."""

    encoder: ComponentEncoder
    decoder: ComponentDecoder
    settings: LadderSettings
    coefficients: Tensor
    """The (n, components) coefficients of the training images."""
    guide_features: Tensor | None
    """Their (n, d) standardised guide features, if the guide loss is used."""
    band_costs: Tensor
    """The result of `compute_band_costs`."""

    def train_mlps(self, step_count: int, generator: torch.Generator) -> None:
        mlps = torch.nn.ModuleList([self.encoder.mlp, self.decoder.mlp]).requires_grad_(True)
        weights = [weight for name, weight in mlps.named_parameters() if ".linear." not in name]
        optimiser = torch.optim.AdamW(weights, weight_decay=WEIGHT_DECAY, fused=True)
        linear_weights = [self.encoder.mlp.linear.weight, self.decoder.mlp.linear.weight]
        optimiser.add_param_group({"params": linear_weights, "weight_decay": 0})
        synthesis = self.decoder.synthesis
        band_forms = compute_band_forms(
            (synthesis(torch.eye(self.settings.components)) - synthesis.mean)[:, :3],
            self.band_costs,
        )
        for step in range(step_count):
            for group in optimiser.param_groups:
                group["lr"] = LEARNING_RATE * min(1, (step + 1) / 50, (1 - step / step_count) / 0.7)
            level = step % LEVEL_COUNT
            self._compute_loss(level, band_forms[level], generator).backward()
            optimiser.step()
            optimiser.zero_grad()
        mlps.requires_grad_(False)

    def _compute_loss(self, level: int, band_form: Tensor, generator: torch.Generator) -> Tensor:
        """Return Eq. 11 for a random batch, with the band loss of `level`."""
        settings, scales = self.settings, self.encoder.coefficient_scales
        rows = torch.randint(len(self.coefficients), (BATCH_SIZE,), generator=generator)
        targets = self.coefficients[rows]
        noise_scale = targets[:, min(NOISE_COMPONENT_INDEX, len(scales) - 1)].std()
        amplitudes = noise_scale * torch.rand(BATCH_SIZE, 1, generator=generator)
        targets = targets + amplitudes * torch.randn(targets.shape, generator=generator)
        uniform = torch.rand(2, BATCH_SIZE, HIDDEN_FEATURES, generator=generator)
        encoder_mask, decoder_mask = (uniform > DROPOUT) / (1 - DROPOUT)
        prior, noise = torch.randn(2, BATCH_SIZE, LEVEL_COUNT, CODES_PER_LEVEL, generator=generator)

        codes = self.encoder.mlp(targets / scales, encoder_mask).view_as(prior)
        z = codes + settings.code_noise * noise
        swapped = torch.where(torch.arange(LEVEL_COUNT)[:, None] == level, z.roll(1, 0), z)
        outputs = self.decoder.mlp(torch.stack([z, swapped]).flatten(2), decoder_mask) * scales
        errors, changes = outputs[0] - targets, outputs[1] - outputs[0]
        image_loss = (
            settings.pixel_weight * errors.square().sum()
            + settings.scale_weight * (changes @ band_form * changes).sum()
        ) / (BATCH_SIZE * self.encoder.projection.mean.numel())
        bandwidths = torch.tensor(settings.bandwidths)
        mmd = compute_mmd(codes[:MMD_BATCH_SIZE], prior[:MMD_BATCH_SIZE], bandwidths).sum()
        loss = image_loss + settings.mmd_weight * mmd
        if self.guide_features is None:
            return loss
        return loss + settings.guide_weight * compute_neighbour_loss(
            codes, self.guide_features[rows]
        )
