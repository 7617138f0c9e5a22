"""Score a run's generated images against its test images, in DINOv2's features.

    python -m benchmarks.quality.gan runs/b --name butterflies

The discriminators never see DINOv2. The baseline is a sample of real training images, as large as
the test split. `distance_ratio` is the mean distance to the nearest training image, relative to
that of the test images; a generator that copies has a ratio near 0. Generated images are written to
the run directory, each above its nearest training image.
"""

import argparse
import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.harness.plain_loop import RunDataset, write_image_grid
from benchmarks.harness.results import write_results
from trainers.backbones.interface import Backbone
from trainers.backbones.registry import DINO, find_backbone
from trainers.gan.metrics import compute_precision_and_coverage

INPUT_SIDE, COLUMN_COUNT, SHEET_ROW_COUNT = 224, 10, 3


def extract_class_tokens(network: Backbone, images: np.ndarray) -> Tensor:
    """Return the class tokens of (n, h, w, 3) `images`, resized to about INPUT_SIDE² pixels."""
    scale = INPUT_SIDE / math.sqrt(math.prod(images.shape[1:3])) / network.patch_size
    size = [round(side * scale) * network.patch_size for side in images.shape[1:3]]
    batches = torch.from_numpy(images).permute(0, 3, 1, 2).split(16)
    resized = (
        functional.interpolate(batch, size, mode="bicubic", antialias=True) for batch in batches
    )
    return torch.cat([network(batch.clamp(0, 1))[-1][:, 0].clone() for batch in resized])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--name", required=True, help="the name of the result file")
    arguments = parser.parse_args()
    dataset, network = RunDataset(arguments.run), find_backbone(DINO, "").load_network()
    test_images = dataset.pixels[dataset.test_mask]
    training_images = dataset.pixels[np.random.default_rng(0).permutation(dataset.training.rows)]
    generated_images = dataset.model.generate(len(test_images))
    test, training, generated = (
        extract_class_tokens(network, images)
        for images in (test_images, training_images, generated_images)
    )
    distances, nearest_rows = torch.cdist(generated, training).min(1)
    distance_ratio = (distances.mean() / torch.cdist(test, training).amin(1).mean()).item()
    rows = [
        {"images": "training"} | compute_precision_and_coverage(test, training[: len(test)]),
        {"images": "generated"}
        | compute_precision_and_coverage(test, generated)
        | {"distance_ratio": distance_ratio},
    ]
    write_results(f"gan-{arguments.name}", rows)
    indices = np.arange(SHEET_ROW_COUNT * COLUMN_COUNT).reshape(SHEET_ROW_COUNT, COLUMN_COUNT)
    pairs = np.stack([generated_images[indices], training_images[nearest_rows.numpy()[indices]]], 1)
    sheet = pairs.reshape(-1, *test_images.shape[1:])
    write_image_grid(arguments.run / f"gan-{arguments.name}.png", sheet, COLUMN_COUNT)


if __name__ == "__main__":
    main()
