"""Precision and coverage of generated images relative to real images (Naeem et al. 2020)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

NEIGHBOUR_COUNT = 5
METRIC_SAMPLE_COUNT = 128
BATCH_SIZE, MIN_IMAGE_SIZE = 16, 32


def compute_precision_and_coverage(real: Tensor, generated: Tensor) -> dict[str, float]:
    """Return "precision" and "coverage" for (n, d) `real` and (m, d) `generated` features.

    Each real point has a ball that extends to its fifth nearest neighbour. Precision is the
    fraction of generated points inside any ball, and coverage is the fraction of balls that contain
    one. Both are near 1 when the two sets have the same distribution.
    """
    radii = torch.cdist(real, real).kthvalue(min(NEIGHBOUR_COUNT + 1, len(real)), 1).values
    is_inside = torch.cdist(real, generated) <= radii[:, None]
    return {
        "precision": is_inside.any(0).float().mean().item(),
        "coverage": is_inside.any(1).float().mean().item(),
    }


@dataclass(frozen=True)
class FeatureExtractor:
    """Extracts the pooled last stage of `network`, or the raw pixels if `network` is None."""

    network: nn.Module | None = None
    input_size: tuple[int, int] | None = None
    """The (height, width) to which images are resized for the network."""

    @classmethod
    def from_network(
        cls, network: nn.Module, example: Tensor, fallback_size: tuple[int, int]
    ) -> "FeatureExtractor":
        """Return an extractor at the size of the (1, 4, h, w) `example`, or else `fallback_size`.

        The fallback is for networks with a fixed input size. Upsampling is otherwise avoided,
        because a generator's pixel noise then dominates its patterns and every GAN scores zero.
        """
        height, width = example.shape[2:]
        extractor = cls(network, (max(height, MIN_IMAGE_SIZE), max(width, MIN_IMAGE_SIZE)))
        try:
            extractor(example)
        except (AssertionError, ValueError, RuntimeError):
            return cls(network, fallback_size)
        return extractor

    def __call__(self, images: Tensor) -> Tensor:
        """Return the (n, d) features of (n, 4, h, w) images."""
        batches = images.split(BATCH_SIZE)
        return torch.cat([self._extract_features(batch[:, :3].clamp(0, 1)) for batch in batches])

    def _extract_features(self, images: Tensor) -> Tensor:
        if self.network is None:
            return images.flatten(1)
        last = self.network(functional.interpolate(images, self.input_size, mode="bilinear"))[-1]
        return last.mean((2, 3) if last.ndim == 4 else 1)
