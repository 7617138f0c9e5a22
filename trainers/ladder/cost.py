"""Estimate the cost of a ladder training step."""

import torch

from catalog.codes import CODES_PER_LEVEL, LEVEL_COUNT
from trainers.costs import StepCost, measure_step_cost
from trainers.images import Canvas
from trainers.ladder.networks import LadderAutoencoder
from trainers.ladder.settings import LadderSettings

# The perceptual network is assumed to cost as much as VGG-16, which avoids a download.
VGG_FLOPS_PER_PIXEL, VGG_ACTIVATION_BYTES_PER_PIXEL = 612_000, 1_500


def estimate_ladder_step_cost(settings: LadderSettings, canvas: Canvas) -> StepCost:
    batch_size, size = settings.batch, (canvas.height, canvas.width)
    with torch.device("meta"):
        ladder = LadderAutoencoder(settings, canvas)
        images = torch.empty(batch_size, 3, *size)
        swap_mask = (
            torch.empty(LEVEL_COUNT, 1, dtype=torch.bool) if settings.uses_pixel_band_loss else None
        )
        noise = torch.empty(batch_size, LEVEL_COUNT, CODES_PER_LEVEL)
    cost = measure_step_cost(ladder, lambda: ladder(images, noise, swap_mask)[1])
    if not settings.perceptual_weight:
        return cost
    pixel_count = batch_size * size[0] * size[1]
    return cost.add_frozen_network(
        3 * VGG_FLOPS_PER_PIXEL * pixel_count, VGG_ACTIVATION_BYTES_PER_PIXEL * pixel_count
    )
