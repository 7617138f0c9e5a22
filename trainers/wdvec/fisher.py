"""The Fisher IPM of Eq. 2 for all classes and environments at once."""

from typing import NamedTuple

import torch
from torch import Tensor


class CriticMoments(NamedTuple):
    """The moments of each critic f. Every field is (classes, environments)."""

    mean_difference: Tensor
    """The numerator of Eq. 2: the mean of f on the environment minus its mean on the class."""
    second_moment: Tensor
    """The squared denominator of Eq. 2, which is constrained to 1."""
    is_defined: Tensor
    """Whether both means are over at least one image."""


def compute_masked_sums(
    outputs: Tensor, class_mask: Tensor, environment_mask: Tensor, known_mask: Tensor
) -> Tensor:
    """Return (7, c, e) sums: 1, f and f² on the class, the same on the environment, known cells.

    `outputs` holds the (n, c, e) values of f. The masks come from `CriticMasks.compute_masks`.
    """
    squares, sums = outputs.square(), []
    for mask in (
        class_mask[:, :, None].expand_as(outputs),
        known_mask[:, :, None] * environment_mask[:, None],
    ):
        sums += [mask.sum(0), (mask * outputs).sum(0), (mask * squares).sum(0)]
    return torch.stack([*sums, known_mask.sum(0)[:, None].expand_as(sums[0])])


def compute_critic_moments(sums: Tensor, is_weighted: bool) -> CriticMoments:
    """Return the moments from the result of `compute_masked_sums` (§3.3).

    Means are over all images with a known cell if `is_weighted`, or else over each side's images.
    """
    counts = (sums[6], sums[6]) if is_weighted else (sums[0], sums[3])
    mean_c, square_c = sums[1:3] / counts[0].clamp(min=1)
    mean_e, square_e = sums[4:6] / counts[1].clamp(min=1)
    return CriticMoments(mean_e - mean_c, (square_c + square_e) / 2, counts[0] * counts[1] > 0)


def compute_lagrangian(
    mean_difference: Tensor, slack: Tensor, multipliers: Tensor, penalty: float
) -> Tensor:
    """Return each critic's objective in Algorithm A1. `slack` is 1 minus the second moment."""
    return mean_difference + multipliers * slack - penalty / 2 * slack**2


def convert_to_distance_maps(
    critics: Tensor,
    mean_difference: Tensor,
    environment_mean: Tensor,
    environment_fraction: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return (c, e, k) maps from x to d(s) = E_e f − f(s) (Eq. 4), and (c, e) templates (Eq. 3).

    `mean_difference` and `environment_mean` (E_e f) use non-weighted means. With weighted
    averaging, `environment_fraction` is each environment's fraction of the images. Its square
    scales the results, because a small environment's critics are the largest and least certain.
    """
    maps = -critics
    maps[..., -1] += environment_mean
    if environment_fraction is None:
        return maps, mean_difference
    scale = environment_fraction**2
    return maps.mul_(scale[..., None]), mean_difference * scale
