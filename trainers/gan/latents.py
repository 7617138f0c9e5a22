"""The generator's inputs: noise, a categorical code and continuous codes."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from trainers.gan.settings import GanSettings


class Latents(NamedTuple):
    noise: Tensor
    """(n, gan.noise), standard normal."""
    category: Tensor
    """(n,) integers, uniform below gan.categories."""
    continuous: Tensor
    """(n, gan.continuous), uniform in -1..1."""


def sample_latents(settings: GanSettings, count: int, generator: torch.Generator) -> Latents:
    return Latents(
        torch.randn(count, settings.noise, generator=generator),
        torch.randint(settings.categories, (count,), generator=generator),
        torch.rand(count, settings.continuous, generator=generator) * 2 - 1,
    )


def concatenate_latents(latents: Latents, category_count: int) -> Tensor:
    """Return one row per image. The codes are scaled up, so that the noise does not dominate."""
    one_hot = functional.one_hot(latents.category, category_count).to(latents.noise.dtype)
    return torch.cat([latents.noise, one_hot * 8, latents.continuous * 4], 1)


def compute_information_loss(logits: Tensor, estimate: Tensor, latents: Latents) -> Tensor:
    """Return −L_I of Eq. 1 up to a constant, with unit-variance Gaussians for continuous codes.

    `logits` and `estimate` are Q's predictions of the categorical and the continuous codes.
    """
    gaussian = 0.5 * (estimate - latents.continuous).square().sum(1).mean()
    return functional.cross_entropy(logits, latents.category) + gaussian
