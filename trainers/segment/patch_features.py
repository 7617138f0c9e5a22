"""Extract patch features with the segmenter's backbone, for interactive mask correction."""

import numpy as np
import torch

from catalog.images.codec import resize_image
from catalog.images.pixels import uint8_to_float
from trainers.backbones.registry import find_backbone
from trainers.segment.network import PatchFeatures
from trainers.segment.settings import SegmentSettings


class SegmenterPatchEncoder:
    """The frozen `segment.backbone` network, as a function of NumPy images."""

    def __init__(self, settings: SegmentSettings) -> None:
        source = find_backbone(settings.backbone, "segment.backbone")
        self._network = PatchFeatures(source, settings.size)

    def __call__(self, rgb: np.ndarray) -> np.ndarray:
        """Return the last layer's (grid, grid, width) features of (h, w, 3) uint8 `rgb`."""
        network = self._network
        image = torch.from_numpy(uint8_to_float(resize_image(rgb, network.size, network.size)))
        with torch.inference_mode():
            return network(image.permute(2, 0, 1)[None])[0, ..., -network.feature_width :].numpy()
