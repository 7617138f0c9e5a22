"""The perceptual loss of §4.2.4: Gram matrices of a pretrained network's feature maps."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainers.backbones.registry import BackboneSource


def compute_gram_loss(target_maps: list[Tensor], reconstruction_maps: list[Tensor]) -> Tensor:
    """Return Eq. 7 for lists of (n, c, h, w): summed per matrix, mean over images and layers."""

    def compute_gram(maps: Tensor) -> Tensor:  # Eq. 6
        flat = maps.float().flatten(2)
        return flat @ flat.transpose(1, 2) / flat.shape[2]

    errors = [
        functional.mse_loss(compute_gram(output), compute_gram(target), reduction="sum")
        / len(output)
        for target, output in zip(target_maps, reconstruction_maps, strict=True)
    ]
    return torch.stack(errors).mean()


class PerceptualLoss(nn.Module):
    def __init__(self, source: BackboneSource, uses_bf16: bool = False) -> None:
        super().__init__()
        self.network, self.uses_bf16 = source.load_network(), uses_bf16

    def forward(self, targets: Tensor, reconstructions: Tensor) -> Tensor:
        """Return the loss for two (n, 3, h, w) batches on white. Gram matrices are always fp32."""
        with torch.autocast(targets.device.type, torch.bfloat16, enabled=self.uses_bf16):
            maps = self.network(targets), self.network(reconstructions)
        return compute_gram_loss(*maps)
