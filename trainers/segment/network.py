"""The segmenter network: frozen patch features, a per-patch head and an edge refiner."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from catalog.runtime.errors import UserError
from trainers.backbones.registry import BackboneSource

CELLS_PER_PATCH_SIDE = 4
"""The head predicts a square grid with this many cells along each side of a patch."""


class PatchFeatures(nn.Module):
    """Maps (n, 3, size, size) in 0..1 to (n, grid, grid, stages × width), deepest stage last.

    The constructor raises UserError if the backbone has no patch features at `size`.
    """

    def __init__(self, source: BackboneSource, size: int) -> None:
        super().__init__()
        self.backbone = source.load_network()
        if not (patch_size := self.backbone.patch_size):
            raise UserError(
                f"The backbone {source.name!r} is not a vision transformer. "
                "Set segment.backbone to a DINOv2 network's hub name or local directory."
            )
        self.grid_side = size // patch_size
        self.size = self.grid_side * patch_size
        try:
            self.feature_width = self.backbone.extract_patch_features(
                torch.zeros(1, 3, self.size, self.size)
            ).shape[-1]
        except (ValueError, RuntimeError) as error:
            raise UserError(
                f"Backbone {source.name!r} has no patch features at segment.size={size} ({error}). "
                "Set segment.backbone to a DINOv2 network's hub name or local directory."
            ) from None

    def forward(self, images: Tensor) -> Tensor:
        stages = self.backbone.extract_hidden_patch_features(images)
        return torch.cat(
            [functional.layer_norm(stage, (self.feature_width,)) for stage in stages], -1
        )


class PatchHead(nn.Module):
    """Maps (n, grid, grid, features) to (n, 1, s, s) logits, s = CELLS_PER_PATCH_SIDE × grid."""

    def __init__(self, feature_count: int, hidden_width: int = 48) -> None:
        super().__init__()
        self.squeeze = nn.Linear(feature_count, hidden_width)
        self.mix = nn.Conv2d(hidden_width, hidden_width, 3, padding=1, padding_mode="replicate")
        self.cells = nn.Conv2d(hidden_width, CELLS_PER_PATCH_SIDE**2, 1)

    def forward(self, features: Tensor) -> Tensor:
        hidden = self.squeeze(features).permute(0, 3, 1, 2)
        hidden = hidden + functional.gelu(self.mix(functional.gelu(hidden)))
        return functional.pixel_shuffle(self.cells(hidden), CELLS_PER_PATCH_SIDE)


def compute_edge_features(images: Tensor, logits: Tensor) -> Tensor:
    """Return the edge network's (n, 8, size, size) input.

    The first channel is the head's logit. The others compare each pixel's colour with its
    neighbours' and with the nearby specimen's and background's. No channel is an absolute colour,
    so training on a few masks generalises to other colours.
    """

    def upsample_planes(low_res: Tensor) -> Tensor:
        return functional.interpolate(low_res, images.shape[-2:], mode="bilinear")

    def box_blur(planes: Tensor, side: int) -> Tensor:
        for shape in ((side, 1), (1, side)):
            padding = (shape[0] // 2, shape[1] // 2)
            planes = functional.avg_pool2d(planes, shape, 1, padding, count_include_pad=False)
        return planes

    def compare_colour(colour: Tensor) -> Tensor:
        return ((images - colour).square().sum(1, keepdim=True) + 1e-4).log() / 4 + 1

    low_res = functional.interpolate(
        functional.avg_pool2d(images, 3, 1, 1, count_include_pad=False),
        logits.shape[-2:],
        mode="bilinear",
    )
    channels = [upsample_planes(logits).clamp(-8, 8) / 4, compare_colour(box_blur(images, 3))]
    for weight in ((logits - 2).sigmoid() ** 2 + 1e-4, (-logits - 2).sigmoid() ** 2 + 1e-4):
        for side in (5, 15):
            mean = box_blur(low_res * weight, side) / box_blur(weight, side)
            channels.append(compare_colour(upsample_planes(mean)))
        variance = box_blur((low_res - mean).square().sum(1, keepdim=True) * weight, 15) / box_blur(
            weight, 15
        )
        channels.append(upsample_planes((variance + 1e-4).log() / 4 + 1))
    return torch.cat(channels, 1)


class EdgeNetwork(nn.Module):
    """Maps `compute_edge_features` to (n, 1, size, size) logits, as a residual on the head's."""

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(8, width, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(width, width, 3, padding=2, dilation=2),
            nn.ReLU(),
            nn.Conv2d(width, width, 3, padding=4, dilation=4),
            nn.ReLU(),
            nn.Conv2d(width, 1, 1),
        )
        self.direct = nn.Conv2d(8, 1, 3, padding=1)

    def forward(self, edge_features: Tensor) -> Tensor:
        return 4 * edge_features[:, :1] + self.direct(edge_features) + self.layers(edge_features)


class SegmenterNetwork(nn.Module):
    """Maps (n, size, size, 3) in 0..1 to (n, size, size) specimen logits."""

    def __init__(self, backbone: PatchFeatures, head: PatchHead, edges: EdgeNetwork) -> None:
        super().__init__()
        self.backbone, self.head, self.edges = backbone, head, edges
        self.size = backbone.size

    def forward(self, images: Tensor) -> Tensor:
        images = images.permute(0, 3, 1, 2)
        logits = self.head(self.backbone(images))
        return self.edges(compute_edge_features(images, logits))[:, 0]
