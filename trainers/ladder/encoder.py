"""The ladder's encoder (Eq. 2, 3), with `slim` or `paper` blocks."""

import torch
from torch import Tensor, nn

from trainers.images import Canvas
from trainers.ladder.blocks import paper, slim
from trainers.ladder.blocks.layers import CodeRotation
from trainers.ladder.settings import LadderSettings

BLOCK_MODULES = {"slim": slim, "paper": paper}


class LadderEncoder(nn.Module):
    """Convolutional blocks, with a head at each level that outputs the level's codes."""

    def __init__(self, settings: LadderSettings, canvas: Canvas) -> None:
        super().__init__()
        levels = BLOCK_MODULES[settings.blocks].create_encoder_levels(settings.widths, canvas)
        blocks, heads = zip(*levels, strict=True)
        self.blocks, self.heads = nn.ModuleList(blocks), nn.ModuleList(heads)
        self.turn = CodeRotation()

    def compute_feature_maps(self, images: Tensor) -> list[Tensor]:
        """Return each level's feature maps, H of Eq. 2, for (n, 3, h, w) images in 0..1."""
        maps = [images * 2 - 1]
        for block in self.blocks:
            maps.append(block(maps[-1]))
        return maps[1:]

    def compute_unrotated_codes(self, feature_maps: list[Tensor]) -> Tensor:
        """Return the heads' (n, LEVEL_COUNT, CODES_PER_LEVEL) outputs, before `CodeRotation`."""
        codes = [head(maps) for head, maps in zip(self.heads, feature_maps, strict=True)]
        return torch.stack(codes, 1).float()

    def compute_codes(self, images: Tensor, feature_maps: list[Tensor]) -> Tensor:
        """Return the codes of `images`, given their `compute_feature_maps` result."""
        return self.turn(self.compute_unrotated_codes(feature_maps))

    def forward(self, images: Tensor) -> Tensor:
        """Encode (n, 3, h, w) images to (n, LEVEL_COUNT, CODES_PER_LEVEL), μ of Eq. 3."""
        return self.compute_codes(images, self.compute_feature_maps(images))
