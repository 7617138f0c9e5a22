"""Export the InfoGAN's generator, and predict the categories of real images."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from catalog.runtime.devices import Device
from trainers.checkpoints import load_network
from trainers.gan.latents import sample_latents
from trainers.gan.networks import create_discriminator
from trainers.gan.sampler import GENERATION_BATCH_SIZE, GanSampler
from trainers.gan.settings import GanSettings
from trainers.images import Canvas, ImageDataset
from trainers.onnx_export import export_onnx
from trainers.worker import Worker


@torch.no_grad()
def predict_categories(
    checkpoint_path: Path,
    settings: GanSettings,
    canvas: Canvas,
    images: ImageDataset,
    device: Device = "cpu",
) -> np.ndarray:
    """Return the (n,) most probable categories of `images` under the InfoGAN's Q head."""
    worker = Worker.for_current_process(device=device)
    discriminator = create_discriminator(settings, canvas)
    load_network(checkpoint_path, "discriminator", discriminator)
    worker.move_network(discriminator.eval())
    categories = []
    for start in range(0, len(images), GENERATION_BATCH_SIZE):
        batch = images.load_images(slice(start, start + GENERATION_BATCH_SIZE), worker.device)
        categories.append(discriminator(batch)[1].argmax(1))
    return torch.cat(categories).cpu().numpy()


class _PostprocessedSampler(nn.Module):
    def __init__(self, sampler: GanSampler, postprocessor: nn.Module) -> None:
        super().__init__()
        self.sampler, self.postprocessor = sampler, postprocessor

    def forward(self, noise: Tensor, category: Tensor, continuous: Tensor) -> Tensor:
        return self.postprocessor(self.sampler(noise, category, continuous))


def export_generator(
    checkpoint_path: Path,
    settings: GanSettings,
    canvas: Canvas,
    path: Path,
    postprocessor: nn.Module | None = None,
) -> None:
    """Write the graph from "noise", "category" and "continuous" to "rgba" to `path`.

    `postprocessor`, if given, is applied to the generated (n, h, w, 4) images.
    """
    latents = sample_latents(settings, 4, torch.Generator().manual_seed(0))
    inputs = {name: tensor.numpy() for name, tensor in latents._asdict().items()}
    sampler = GanSampler(checkpoint_path, settings, canvas)
    network = _PostprocessedSampler(sampler, postprocessor) if postprocessor else sampler
    export_onnx(network, inputs, ["rgba"], path)
