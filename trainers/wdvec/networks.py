"""The critics as a network, on frozen features or on a jointly trained backbone."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

MIN_CROP_AREA_FRACTION = 0.5
"""Of the image's area. Smaller crops lose too many of the labelled objects."""


class LinearCritics(nn.Module):
    """Maps a batch through `reader` to (n, k) inputs, and then to (n, c, e) critic values."""

    def __init__(
        self, reader: nn.Module, class_count: int, environment_count: int, input_count: int
    ) -> None:
        super().__init__()
        self.reader = reader
        self.weights = nn.Parameter(torch.zeros(class_count, environment_count, input_count))

    def forward(self, batch: Tensor) -> Tensor:
        inputs = self.reader(batch)
        with torch.autocast(inputs.device.type, enabled=False):
            return evaluate_critics(inputs.float(), self.weights)


def evaluate_critics(inputs: Tensor, weights: Tensor) -> Tensor:
    """Return the (n, c, e) values of critics with (c, e, k) `weights` on (n, k) `inputs`."""
    return (inputs @ weights.flatten(0, 1).T).unflatten(1, weights.shape[:2])


class ProjectedBackbone(nn.Module):
    """Maps (n, h, w, 3) pixels to the n_f features of §3.3, followed by the constant 1."""

    def __init__(
        self, backbone: nn.Module, example: Tensor, output_count: int, trainable_fraction: float
    ) -> None:
        """Unfreeze the last `trainable_fraction` of the weight tensors that `example` uses."""
        super().__init__()
        self.backbone = backbone.requires_grad_(True)
        features = backbone(example)[0]
        # Unused trainable weights, such as a mask token, would block DDP's gradient reduction.
        features.sum().backward()
        used_weights = [weight for weight in backbone.parameters() if weight.grad is not None]
        backbone.requires_grad_(False).zero_grad()
        for parameter in used_weights[-math.ceil(trainable_fraction * len(used_weights)) :]:
            parameter.requires_grad_(True)
        self.standardise = nn.BatchNorm1d(features.shape[1], affine=False)
        self.project = nn.Linear(features.shape[1], output_count, bias=False)
        self.train()

    def forward(self, pixels: Tensor) -> Tensor:
        features = self.project(self.standardise(self.backbone(pixels)[0]))
        return functional.pad(features, (0, 1), value=1)

    def get_projection(self) -> tuple[Tensor, Tensor]:
        """Return the (d,) mean and (d, n_f) basis equivalent to the batch norm and linear layer."""
        mean, variance = self.standardise.running_mean, self.standardise.running_var
        assert mean is not None and variance is not None
        return mean, (self.project.weight.detach() * (variance + self.standardise.eps).rsqrt()).T


def crop_randomly(pixels: Tensor, random_values: Tensor) -> Tensor:
    """Return a random crop of each of (n, h, w, 3) `pixels`, resized to (h, w).

    `random_values` is (n, 4), uniform in 0..1.
    """
    area = MIN_CROP_AREA_FRACTION + (1 - MIN_CROP_AREA_FRACTION) * random_values[:, :1]
    aspect = (4 / 3) ** (2 * random_values[:, 1:2] - 1)
    sides = torch.cat([area * aspect, area / aspect], 1).sqrt().clamp(max=1)
    centres = (1 - sides) * (2 * random_values[:, 2:] - 1)
    images = pixels.permute(0, 3, 1, 2).float()
    transforms = torch.cat([torch.diag_embed(sides), centres[..., None]], 2)
    grid = functional.affine_grid(transforms, list(images.shape), align_corners=False)
    crops = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
    return crops.permute(0, 2, 3, 1)
