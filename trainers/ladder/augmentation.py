"""Augment a small collection with smooth warps and colour changes."""

import torch
from torch import Tensor
from torch.nn import functional

WARP_GRID_SIZE = (3, 5)
RANDOM_VALUES_PER_IMAGE = 4 + 2 * WARP_GRID_SIZE[0] * WARP_GRID_SIZE[1]


def _warp_images(images: Tensor, offsets: Tensor) -> Tensor:
    """Warp `images` by interpolating control-point `offsets`, in units of half the image size."""
    count, _, height, width = images.shape
    offsets = offsets.view(count, 2, *WARP_GRID_SIZE)
    flow = functional.interpolate(offsets, (height, width), mode="bilinear", align_corners=True)
    identity = torch.eye(2, 3, device=images.device)[None]
    grid = functional.affine_grid(identity, [1, 3, height, width], align_corners=False)
    return functional.grid_sample(
        images, grid + flow.permute(0, 2, 3, 1), padding_mode="border", align_corners=False
    )


def warp_and_recolour(images: Tensor, random_values: Tensor) -> Tensor:
    """Return (n, 4, h, w) `images` with a random warp, contrast and colour cast.

    `random_values` is (n, RANDOM_VALUES_PER_IMAGE). A row of zeros leaves its image unchanged.
    """
    gain, colour_cast, offsets = random_values.split([1, 3, RANDOM_VALUES_PER_IMAGE - 4], 1)
    colour, alpha = _warp_images(images, offsets * 0.1).split(3, 1)
    # Scale the distance from white, so that a white background stays white.
    darkness = (1 - colour) * (0.2 * gain + 0.08 * colour_cast).exp()[..., None, None]
    return torch.cat([1 - darkness.minimum(alpha), alpha], 1)
