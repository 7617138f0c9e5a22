"""Load and convert images in the networks' format: (n, 4, h, w), RGB on white plus alpha."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from catalog.images.pixels import float_to_uint8, tile_images
from trainers.worker import HostOrDeviceArray, Worker


@dataclass(frozen=True)
class Canvas:
    """The size and opacity of a network's images."""

    height: int
    width: int
    is_opaque: bool
    """Whether the collection has no transparency, so that alpha is not learned."""

    def get_downsampled_size(self, halving_count: int) -> tuple[int, int]:
        """Return (height, width) divided by 2 ** `halving_count`, rounded up."""
        return -(-self.height // 2**halving_count), -(-self.width // 2**halving_count)


@dataclass(frozen=True)
class ImageDataset:
    """Selected `rows` of an (n, h, w, 4) uint8 array of `pixels`, usually memory-mapped."""

    pixels: HostOrDeviceArray
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def cache_on_device(self, worker: Worker) -> "ImageDataset":
        """Return this dataset with its pixels on the worker's device, if they fit in its cache."""
        return replace(self, pixels=worker.cache_on_device(self.pixels))

    def load_images(self, indices: np.ndarray | slice, device: torch.device) -> Tensor:
        """Return the (n, 4, h, w) images at `indices`, which index `self.rows`."""
        return _unpack_rgba(torch.as_tensor(self.pixels[self.rows[indices]]).to(device))

    def sample_batch(
        self, batch_size: int, generator: torch.Generator, worker: Worker
    ) -> tuple[Tensor, np.ndarray]:
        """Return this worker's images of a random batch, and the rows of the whole batch."""
        rows = self.sample_rows(batch_size, generator)
        return self.load_rows(worker.select_local_rows(torch.as_tensor(rows)).numpy(), worker), rows

    def sample_rows(self, batch_size: int, generator: torch.Generator) -> np.ndarray:
        """Return `batch_size` of `self.rows`, sampled with replacement."""
        return self.rows[torch.randint(len(self), (batch_size,), generator=generator).numpy()]

    def load_rows(self, rows: np.ndarray, worker: Worker) -> Tensor:
        """Return the (n, 4, h, w) images at `rows`, which index `self.pixels`."""
        return _unpack_rgba(worker.fetch_rows(self.pixels, rows))

    def get_fixed_sample_indices(self, max_count: int) -> np.ndarray:
        """Return up to `max_count` indices, in a fixed shuffle since adjacent files are alike."""
        return np.random.default_rng(0).permutation(len(self))[:max_count]


def _unpack_rgba(rgba: Tensor) -> Tensor:
    """Convert (n, h, w, 4) uint8 RGBA to (n, 4, h, w) in 0..1, composited on white."""
    # Convert to planar layout first, because a CPU is slow on RGB interleaved with alpha.
    planes = rgba.permute(0, 3, 1, 2).contiguous().float().div_(255)
    planes[:, :3].sub_(1).mul_(planes[:, 3:]).add_(1)
    return planes


def convert_to_rgba(images: Tensor) -> Tensor:
    """Convert unclamped (n, 4, h, w) on white to (n, h, w, 4) in 0..1 with straight alpha."""
    images = images.permute(0, 2, 3, 1).clamp(0, 1)
    darkness = 1 - images[..., :3]
    # On white, 1 - colour cannot exceed alpha, so raise alpha where it does.
    alpha = torch.maximum(images[..., 3:], darkness.amax(-1, keepdim=True))
    return torch.cat([1 - darkness / alpha.clamp(min=1e-6), alpha], -1)


def crop_images(images: Tensor, height: int, width: int) -> Tensor:
    """Crop to the top-left `height` × `width`. Skip a no-op slice, which would copy gradients."""
    return images if images.shape[-2:] == (height, width) else images[..., :height, :width]


def crop_and_fill_alpha(images: Tensor, canvas: Canvas) -> Tensor:
    """Crop (n, 4, h, w) images to `canvas`, and set alpha to 1 if it is opaque."""
    images = crop_images(images, canvas.height, canvas.width)
    if not canvas.is_opaque:
        return images
    return functional.pad(images[:, :3], (0, 0, 0, 0, 0, 1), value=1)


def is_symmetric(images: Tensor) -> bool:
    """Return whether the mean of (n, c, h, w) is left-right symmetric relative to the variance."""
    mean = images.mean(0)
    difference = (mean - mean.flip(-1)).square().mean()
    return bool(difference <= (0.15 + 2 / len(images)) * (images - mean).square().mean())


def flip_randomly(images: Tensor, random_values: Tensor) -> Tensor:
    """Mirror the (n, c, h, w) images whose (n,) uniform `random_values` are below 0.5."""
    return images.lerp(images.flip(-1), (random_values < 0.5).to(images.dtype).view(-1, 1, 1, 1))


def create_sample_grid(images: Tensor, column_count: int) -> np.ndarray:
    """Tile the RGB channels of (n, c, h, w) images into one (height, width, 3) uint8 image."""
    return tile_images(
        float_to_uint8(images[:, :3].permute(0, 2, 3, 1).float().cpu().numpy()), column_count
    )
