"""Test DHRL's claim that pretraining on generated images improves disentanglement.

    OMP_NUM_THREADS=1 python -m benchmarks.quality.pretraining runs/pretraining

One projected InfoGAN is trained on 300 procedural moths, which share a pose and so need no atlas.
`quick`'s ladder for atlases is then trained with three schedules of equal length, without the guide
loss, because generated images have no guide features. Scores are on new moths, against their known
factors. The GAN's checkpoint and a grid of its images are kept in the output directory.
"""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch

from benchmarks.harness.plain_loop import CPU_WORKER, run_training, write_image_grid
from benchmarks.harness.results import write_results
from catalog.images.pixels import composite_on_white, uint8_to_float
from catalog.synthetic.moths import render_specimen, sample_factors
from cluster.presets.loader import load_run_config
from studies.statistics.disentanglement import compute_dci
from studies.statistics.scores import PixelPca, compute_image_mse, compute_psnr
from trainers.backbones.registry import EFFICIENTNET, find_backbone
from trainers.gan.metrics import FeatureExtractor
from trainers.gan.projected_method import ProjectedGanMethod
from trainers.gan.sampler import GanSampler, iter_latent_batches
from trainers.gan.settings import GanSettings
from trainers.images import Canvas, ImageDataset
from trainers.ladder.component_method import ComponentLadderMethod
from trainers.ladder.networks import LadderAutoencoder
from trainers.ladder.postprocess.axis_order import order_codes
from trainers.log import TrainingLog

CANVAS = Canvas(48, 72, is_opaque=False)
TRAINING_COUNT, VALIDATION_COUNT, TEST_COUNT, GENERATED_COUNT = 300, 64, 1000, 3000
GAN_SETTINGS = GanSettings(steps=800, batch=16, categories=16)
LADDER_SETTINGS = load_run_config("quick", None, {}).apply_atlas_overrides().ladder


def render_moths(count: int, seed: int) -> np.ndarray:
    factors = sample_factors(count, seed)
    return np.stack([render_specimen(row, CANVAS.height, CANVAS.width) for row in factors])


def create_dataset(*images: np.ndarray) -> ImageDataset:
    return ImageDataset(pixels := np.concatenate(images), np.arange(len(pixels)))


def generate_images(real: ImageDataset, validation: ImageDataset, directory: Path) -> np.ndarray:
    """Train a GAN in `directory`, or resume it, and return GENERATED_COUNT of its images."""
    torch.manual_seed(0)
    backbone = find_backbone(EFFICIENTNET, "")
    method = ProjectedGanMethod(
        GAN_SETTINGS, CANVAS, real, validation, CPU_WORKER, FeatureExtractor(), backbone
    )
    run_training(method, GAN_SETTINGS.steps, 0, directory)
    sampler = GanSampler(TrainingLog(directory).checkpoint_path, GAN_SETTINGS, CANVAS)
    batches = iter_latent_batches(GAN_SETTINGS, GENERATED_COUNT, 0)
    images = np.concatenate([sampler.generate_images(batch, CPU_WORKER) for batch in batches])
    write_image_grid(
        directory / "generated.png", composite_on_white(uint8_to_float(images[:48])), 12
    )
    return images


def train_ladder(
    schedule: list[ImageDataset], real: ImageDataset, validation: ImageDataset, seed: int
) -> LadderAutoencoder:
    """Divide the ladder's steps equally among the datasets of `schedule`, in order."""
    torch.manual_seed(seed)
    checkpoint = None
    with tempfile.TemporaryDirectory() as root:
        for index, images in enumerate(schedule):
            method = ComponentLadderMethod(
                LADDER_SETTINGS,
                CANVAS,
                images,
                validation,
                CPU_WORKER,
                checkpoint,
                real_images=real,
            )
            directory = Path(root, str(index))
            run_training(method, LADDER_SETTINGS.steps // len(schedule), seed, directory)
            checkpoint = TrainingLog(directory).checkpoint_path
    return method.ladder.eval().requires_grad_(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--seeds", type=int, default=2)
    arguments = parser.parse_args()
    real = create_dataset(render_moths(TRAINING_COUNT, 0))
    validation = create_dataset(render_moths(VALIDATION_COUNT, 2))
    generated = generate_images(real, validation, arguments.output_directory)
    repeated_real = [real.pixels] * (GENERATED_COUNT // TRAINING_COUNT)
    schedules = {
        "real only": [real],
        "generated, then real": [create_dataset(generated), real],
        "half generated throughout": [create_dataset(generated, *repeated_real)],
    }
    real_pixels, test_pixels = (
        composite_on_white(uint8_to_float(images))
        for images in (real.pixels, render_moths(TEST_COUNT, 1))
    )

    def compute_scores(codes: np.ndarray, reconstructions: np.ndarray) -> dict[str, float]:
        psnr = compute_psnr(compute_image_mse(test_pixels, reconstructions))
        return compute_dci(codes, sample_factors(TEST_COUNT, 1)) | {"psnr": psnr}

    pca, runs = PixelPca(real_pixels), defaultdict(list)
    runs["PCA"] = [
        compute_scores(pca.encode_images(test_pixels), pca.reconstruct_images(test_pixels))
    ]
    for seed in range(arguments.seeds):
        for name, schedule in schedules.items():
            ladder = train_ladder(schedule, real, validation, seed)
            order_codes(ladder, real_pixels[:16], use_local_axes=True)
            codes = ladder.encoder(torch.from_numpy(test_pixels).permute(0, 3, 1, 2))
            images = ladder.decoder(codes)[:, :3].clamp(0, 1).permute(0, 2, 3, 1)
            runs[name].append(compute_scores(codes.flatten(1).numpy(), images.numpy()))
    rows = [
        {"method": name}
        | {key: np.mean([run[key] for run in scores]) for key in scores[0]}
        | {"disentanglement_by_seed": " ".join(f"{run['disentanglement']:.2f}" for run in scores)}
        for name, scores in runs.items()
    ]
    write_results("pretraining", rows)


if __name__ == "__main__":
    main()
