"""Estimate the cost of an InfoGAN training step."""

import torch
from torch import Tensor, nn

from trainers.costs import StepCost, measure_step_cost
from trainers.gan.networks import create_discriminator, create_generator
from trainers.gan.settings import GanSettings
from trainers.images import Canvas

# The feature network is assumed to cost as much as the default one, which avoids a download.
FEATURE_FLOPS_PER_PIXEL, FEATURE_ACTIVATION_BYTES_PER_PIXEL = 60_000, 1_100


def estimate_gan_step_cost(settings: GanSettings, canvas: Canvas, uses_features: bool) -> StepCost:
    batch_size = settings.batch
    with torch.device("meta"):
        generator = create_generator(settings, canvas)
        discriminator = create_discriminator(settings, canvas)
        noise = torch.empty(batch_size, settings.noise)
        continuous = torch.empty(batch_size, settings.continuous)
        category = torch.empty(batch_size, dtype=torch.long)

    def forward() -> Tensor:
        # The discriminator runs once on the real batch and twice on the generated batch.
        return discriminator(generator(noise, category, continuous).repeat(3, 1, 1, 1))[0]

    cost = measure_step_cost(nn.ModuleList([generator, discriminator]), forward)
    pixel_count = batch_size * canvas.height * canvas.width * uses_features
    return cost.add_frozen_network(
        FEATURE_FLOPS_PER_PIXEL * pixel_count, FEATURE_ACTIVATION_BYTES_PER_PIXEL * pixel_count
    )
