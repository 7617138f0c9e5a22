"""Differentiable augmentation (Zhao et al. 2020), which stops a GAN memorising a small dataset.

Both functions take (n, c, h, w) `images` and (n, 2) `random_values`, uniform in 0..1.
"""

import torch
from torch import Tensor

MAX_SHIFT_FRACTION = 1 / 16
CUTOUT_FRACTION = 1 / 3


def translate_images(images: Tensor, random_values: Tensor) -> Tensor:
    """Shift each image by whole pixels, repeating its border."""
    count, _, height, width = images.shape
    source_indices = []
    for axis, length in enumerate((height, width)):
        positions = torch.arange(length, device=images.device)
        shift = (random_values[:, axis, None] * 2 - 1) * MAX_SHIFT_FRACTION * length
        source_indices.append((positions + shift.round().long()).clamp(0, length - 1))
    rows, columns = source_indices
    indices = (rows[:, :, None] * width + columns[:, None]).view(count, -1, 1)
    pixels = images.permute(0, 2, 3, 1).flatten(1, 2)
    shifted_images = pixels.gather(1, indices.expand_as(pixels)).unflatten(1, (height, width))
    return shifted_images.permute(0, 3, 1, 2)


def apply_cutout(images: Tensor, random_values: Tensor) -> Tensor:
    """Fill one rectangle of each image with grey."""
    row_mask, column_mask = (
        (torch.arange(length, device=images.device) - centres[:, None] * length).abs()
        < CUTOUT_FRACTION * length / 2
        for centres, length in zip(random_values.T, images.shape[2:], strict=True)
    )
    mask = row_mask[:, :, None, None] & column_mask[:, None, :, None]
    return images.permute(0, 2, 3, 1).masked_fill(mask, 0.5).permute(0, 3, 1, 2)
