"""The ladder's reconstruction losses, regularisers and input noise."""

import torch
from torch import Tensor
from torch.nn import functional

from catalog.images.pixels import LOG_OFFSET
from trainers.ladder.blocks.pyramid import LaplacianPyramid

SATURATION_TOLERANCE = 0.015
CODE_TEMPERATURE, FEATURE_TEMPERATURE = 0.3, 0.15


def compute_pixel_loss(reconstructions: Tensor, targets: Tensor) -> Tensor:
    """Return the MSE of Eq. 5. Overshooting a nearly white or black target is not penalised."""
    # Boolean tensors and `clamp` are avoided, because they are five times as slow on a CPU.
    clipped = functional.hardtanh(reconstructions, 0, 1)
    is_far = (clipped.detach() - targets).abs_().ge_(SATURATION_TOLERANCE)
    return functional.mse_loss(clipped.lerp(reconstructions, is_far), targets)


def compute_detail_loss(
    reconstructions: Tensor, targets: Tensor, pyramid: LaplacianPyramid
) -> Tensor:
    """Return the MSE of log lightness in the two finest bands, where both images are opaque."""
    opacity = (reconstructions[:, 3:].detach().clamp(0, 1) * targets[:, 3:]).square_().square_()
    red, green, blue = (
        (reconstructions[:, :3].relu() + LOG_OFFSET) / (targets[:, :3] + LOG_OFFSET)
    ).split(1, 1)
    error = (red * green * blue).log() * opacity.div_(3)
    low_pass = pyramid.grows[0](pyramid.grows[1](pyramid.shrinks[1](pyramid.shrinks[0](error))))
    return functional.mse_loss(error, low_pass)


def compute_mmd(codes: Tensor, prior_samples: Tensor, bandwidths: Tensor) -> Tensor:
    """Return the (levels,) MMD of Eq. 9, with the kernels of Eq. 10 summed.

    `codes` and `prior_samples` are (n, levels, codes). `bandwidths` holds (k,) values of σ².
    """
    points = torch.cat([codes, prior_samples]).transpose(0, 1)
    # Use differences: the narrowest kernels would amplify the rounding of the expanded square.
    squared_distances = (points[:, :, None] - points[:, None]).square().sum(-1)
    # Compute the kernel sum and its derivative in one pass, so autograd stores no single kernel.
    with torch.no_grad():
        rates = -0.5 / bandwidths
        # The clamp prevents denormal results of exp(), which are very slow on a CPU.
        kernels = torch.outer(rates, squared_distances.flatten()).clamp_(min=-60).exp_()
        coefficients = torch.stack([torch.ones_like(rates), rates])
        value, slope = (coefficients @ kernels).view(2, *squared_distances.shape)
    kernel_sum = value + slope * (squared_distances - squared_distances.detach())
    signs = codes.new_ones(2 * len(codes)) / len(codes)
    signs[len(codes) :] *= -1
    return kernel_sum @ signs @ signs


def compute_neighbour_loss(codes: Tensor, features: Tensor) -> Tensor:
    """Return the KL divergence between the batch's neighbour distributions in two spaces.

    `codes` is (n, levels, codes) and `features` is (n, d), standardised. Each distribution is a
    softmax of negative mean squared differences, so only near pairs matter and most of the code
    space is unconstrained.
    """

    def compute_log_probabilities(points: Tensor, temperature: float) -> Tensor:
        distances = torch.cdist(points, points, compute_mode="donot_use_mm_for_euclid_dist")
        self_mask = 1e4 * torch.eye(len(points), device=points.device)
        return (-distances.square() / (points.shape[1] * temperature) - self_mask).log_softmax(1)

    predicted = compute_log_probabilities(codes.flatten(1), CODE_TEMPERATURE)
    target = compute_log_probabilities(features, FEATURE_TEMPERATURE)
    return functional.kl_div(predicted, target, reduction="batchmean", log_target=True)


def add_salt_and_pepper(images: Tensor, random_values: Tensor, fraction: float) -> Tensor:
    """Set `fraction` of the pixels of (n, c, h, w) `images` to black or white (§4.2.6).

    `random_values` is (n, 1, h, w), uniform in 0..1.
    """
    noise = (random_values < fraction / 2).to(images.dtype)
    return torch.where(random_values < fraction, noise, images)
