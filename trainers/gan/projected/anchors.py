"""Assign latents to real images, so that the generator can be trained to reconstruct them.

An image's category is its k-means cluster. Its continuous codes and noise are the principal
components of its offset from the cluster's centre. The assigned latents therefore follow the prior,
and a generator that reconstructs the images covers every pattern before adversarial training.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trainers.gan.latents import Latents
from trainers.gan.settings import GanSettings
from trainers.images import ImageDataset, flip_randomly
from trainers.pca import compute_principal_scores
from trainers.worker import Worker

MAX_ANCHOR_COUNT, THUMBNAIL_PIXELS = 4096, 2000
KMEANS_ITERATIONS, SINKHORN_ITERATIONS, RELATIVE_TEMPERATURE = 30, 20, 0.05
MIN_NOISE_CORRELATION = 0.5
"""The correlation of the last noise dimension with its assigned value. The first has 1. Resampling
the rest prevents the generator from identifying, and so memorising, individual images."""


def compute_balanced_clusters(points: Tensor, cluster_count: int) -> tuple[Tensor, Tensor]:
    """Return the (n,) cluster indices and the centres of (n, d) `points` in random order.

    Sinkhorn iterations equalise the cluster sizes, because the prior over categories is uniform.
    """
    centres = points[torch.arange(cluster_count) % len(points)]
    for _ in range(KMEANS_ITERATIONS):
        distances = torch.cdist(points, centres).square()
        log_weights = -distances / (RELATIVE_TEMPERATURE * distances.amin(1).mean() + 1e-6)
        for _ in range(SINKHORN_ITERATIONS):
            log_weights = log_weights.log_softmax(0).log_softmax(1)
        centres = log_weights.softmax(0).T @ points
    return log_weights.argmax(1), centres


def _load_thumbnails(dataset: ImageDataset, indices: np.ndarray) -> Tensor:
    factor = max(1, round(math.sqrt(math.prod(dataset.pixels.shape[1:3]) / THUMBNAIL_PIXELS)))
    parts = np.array_split(indices, len(indices) // 64 + 1)
    batches = (dataset.load_images(part, torch.device("cpu"))[:, :3] for part in parts)
    return torch.cat([functional.avg_pool2d(batch, factor) for batch in batches])


class AnchorSet:
    """A sample of the training images, with their mirror images if enabled, and their latents."""

    def __init__(self, settings: GanSettings, dataset: ImageDataset, uses_mirroring: bool) -> None:
        indices = dataset.get_fixed_sample_indices(MAX_ANCHOR_COUNT // (1 + uses_mirroring))
        thumbnails = _load_thumbnails(dataset, indices)
        if uses_mirroring:
            thumbnails = torch.cat([thumbnails, thumbnails.flip(-1)])
        self.rows = dataset.rows[indices]
        size = settings.continuous + settings.noise
        points = compute_principal_scores(thumbnails.flatten(1), size)
        categories, centres = compute_balanced_clusters(points, settings.categories)
        scores = compute_principal_scores(points - centres[categories], size)
        scores /= scores.std(0, correction=0) + 1e-6
        continuous, noise = scores.split([settings.continuous, settings.noise], 1)
        self.latents = Latents(noise, categories, torch.erf(continuous / math.sqrt(2)))
        self.correlations = torch.linspace(1, MIN_NOISE_CORRELATION, settings.noise)

    def sample_batch(
        self, dataset: ImageDataset, batch_size: int, generator: torch.Generator, worker: Worker
    ) -> tuple[Tensor, Latents]:
        """Return this worker's (n, 4, h, w) images of a random batch, and their latents."""
        indices = torch.randint(len(self.latents.noise), (batch_size,), generator=generator)
        noise, category, continuous = (values[indices] for values in self.latents)
        resampled = torch.randn(noise.shape, generator=generator)
        noise = noise * self.correlations + resampled * (1 - self.correlations**2).sqrt()
        indices = worker.select_local_rows(indices)
        images = dataset.load_rows(self.rows[indices.numpy() % len(self.rows)], worker)
        images = flip_randomly(images, worker.to_device((indices < len(self.rows)).float()))
        return images, Latents(*map(worker.send_local_rows, (noise, category, continuous)))
