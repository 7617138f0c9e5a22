"""Generate images with a trained InfoGAN."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from catalog.images.pixels import float_to_uint8
from trainers.checkpoints import load_network
from trainers.gan.latents import sample_latents
from trainers.gan.networks import create_generator
from trainers.gan.settings import GanSettings
from trainers.images import Canvas, convert_to_rgba
from trainers.worker import Worker

GENERATION_BATCH_SIZE = 64
LatentBatch = list[np.ndarray]


class GanSampler(nn.Module):
    """The generator with moving-average weights, which outputs (n, h, w, 4) RGBA in 0..1."""

    def __init__(self, checkpoint_path: Path, settings: GanSettings, canvas: Canvas) -> None:
        super().__init__()
        self.settings, self.generator = settings, create_generator(settings, canvas)
        load_network(checkpoint_path, "average", self.generator)
        self.eval().requires_grad_(False)

    def forward(self, noise: Tensor, category: Tensor, continuous: Tensor) -> Tensor:
        return convert_to_rgba(self.generator(noise, category, continuous))

    def generate_images(self, latents: LatentBatch, worker: Worker) -> np.ndarray:
        """Return the (n, h, w, 4) uint8 images for `latents`, computed on the worker's device."""
        worker.move_network(self)
        return float_to_uint8(self(*map(worker.to_device, latents)).cpu().numpy())


def iter_latent_batches(
    settings: GanSettings, image_count: int, seed: int
) -> Iterator[LatentBatch]:
    """Yield latents for `image_count` images from one seed, independent of the worker count."""
    generator = torch.Generator().manual_seed(seed)
    for start in range(0, image_count, GENERATION_BATCH_SIZE):
        batch_size = min(GENERATION_BATCH_SIZE, image_count - start)
        yield [tensor.numpy() for tensor in sample_latents(settings, batch_size, generator)]
