"""Compare ladders and their baselines on the registered images of a finished run.

    OMP_NUM_THREADS=1 python -m benchmarks.quality.ladders runs/b subspecies --name butterflies

The run's own model is scored, and each of --methods is trained on the run's images, without Ray.
PSNR is on the test split. Its gain is relative to PCA, with a 95% interval from a paired bootstrap
of specimens. Accuracy is that of the nearest neighbour in the given column, over all labelled
images, leaving out the query's specimen. Reconstructions are written to the run directory.
"""

import argparse
from pathlib import Path

import numpy as np
import torch

from benchmarks.harness.flat_vae import FlatVae
from benchmarks.harness.plain_loop import (
    CPU_WORKER,
    RunDataset,
    format_gain_interval,
    match_nearest_label,
    measure_step_seconds,
    run_training,
    write_image_grid,
)
from benchmarks.harness.results import write_results
from cluster.presets.loader import load_run_config
from studies.statistics.scales import DecodeFunction, measure_level_effects
from studies.statistics.scores import PixelPca, compute_image_mse, compute_psnr
from trainers.images import ImageDataset
from trainers.ladder.job import select_method_class
from trainers.ladder.method import LadderMethod
from trainers.ladder.settings import LadderSettings

QUICK_SETTINGS = load_run_config("quick", None, {}).apply_atlas_overrides().ladder
RELEASE_SETTINGS = QUICK_SETTINGS.model_copy(
    update={"components": 0, "widths": (48, 64, 96, 128), "steps": 1500, "recombined": 0.25}
    | {"guide_weight": 30, "detail_weight": 2e3, "mmd_weight": 16, "scale_weight": 0}
)
"""`quick` on an atlas in release 0.2.0."""
RELEASE_MIN_TRAINING_COUNT = 600
"""With fewer images, release 0.2.0 fitted only the closed form."""
METHODS = ("quick", "flat VAE", "release 0.2.0")
SHEET_IMAGE_COUNT = 10


class Comparison:
    """Scores methods that are trained on the same images."""

    def __init__(self, run_directory: Path, column: str, image_count: int | None) -> None:
        self.dataset = dataset = RunDataset(run_directory, column)
        rows = np.random.default_rng(0).permutation(dataset.training.rows)[:image_count]
        self.training = ImageDataset(dataset.rgba_images, rows)
        self.test_pixels = dataset.pixels[dataset.test_mask]
        self.sheet_rows = np.linspace(0, len(self.test_pixels) - 1, SHEET_IMAGE_COUNT, dtype=int)
        self.sheet, self.rows = [self.test_pixels[self.sheet_rows]], []
        pca = PixelPca(dataset.pixels[rows])
        reconstructions = pca.reconstruct_images(self.test_pixels)
        self.pca_errors = compute_image_mse(self.test_pixels, reconstructions)
        self._add_row({"method": "PCA"}, pca.encode_images(dataset.pixels), reconstructions)

    def _add_row(self, row: dict, codes: np.ndarray, reconstructions: np.ndarray) -> None:
        dataset, groups = self.dataset, self.dataset.items.groups
        errors, mask = compute_image_mse(self.test_pixels, reconstructions), dataset.labelled_mask
        hits = match_nearest_label(
            codes.reshape(len(codes), -1), dataset.labels, groups, mask, mask
        )
        gain = format_gain_interval(
            errors, self.pca_errors, groups[dataset.test_mask], compute_psnr
        )
        scores = {"psnr": compute_psnr(errors), "psnr_gain": gain, "accuracy": hits.mean()}
        self.rows.append(row | {"images": len(self.training)} | scores)
        self.sheet.append(reconstructions[self.sheet_rows])

    def score_codes(self, row: dict, codes: np.ndarray, decode: DecodeFunction) -> None:
        """Add the scores of every image's `codes`, and the frequency ratio of z1 to z4."""
        test_codes = codes[self.dataset.test_mask]
        frequencies, _ = measure_level_effects(decode, test_codes[:64])
        row |= {"frequency_ratio": frequencies[0] / frequencies[-1]}
        self._add_row(row, codes, decode(test_codes))

    def _create_method(self, method_class: type, settings: LadderSettings) -> LadderMethod:
        torch.manual_seed(0)
        dataset = self.dataset
        datasets = self.training, dataset.validation
        return method_class(
            settings, dataset.canvas, *datasets, CPU_WORKER, None, dataset.guide_features
        )

    def train_and_score(self, name: str) -> None:
        """Train the method `name`. The flat VAE gets the CPU time of the previous method."""
        settings = QUICK_SETTINGS if name == "quick" else RELEASE_SETTINGS
        method_class, steps = select_method_class(settings), settings.steps
        if name == "flat VAE":
            method_class = FlatVae
            step_seconds = measure_step_seconds(self._create_method(FlatVae, settings), 10)
            steps = round(self.rows[-1]["cpu_seconds"] / step_seconds)
        elif name != "quick" and len(self.training) < RELEASE_MIN_TRAINING_COUNT:
            steps = 1
        method = self._create_method(method_class, settings)
        row = {"method": name, "cpu_seconds": round(run_training(method, steps, 0).cpu_seconds)}
        ladder = method.ladder.eval().requires_grad_(False)
        batches = torch.from_numpy(self.dataset.pixels).permute(0, 3, 1, 2).split(64)

        def decode_codes(codes: np.ndarray) -> np.ndarray:
            images = ladder.decoder(torch.from_numpy(codes))
            return images[:, :3].clamp(0, 1).permute(0, 2, 3, 1).numpy()

        self.score_codes(row, torch.cat([*map(ladder.encoder, batches)]).numpy(), decode_codes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("column", help="the column whose accuracy is measured")
    parser.add_argument("--name", required=True, help="the name of the result file")
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=METHODS)
    parser.add_argument("--images", type=int, help="train on this many, and omit the run's model")
    arguments = parser.parse_args()
    comparison = Comparison(arguments.run, arguments.column, arguments.images)
    for name in arguments.methods:
        comparison.train_and_score(name)
    if not arguments.images:
        model = comparison.dataset.model
        codes = model.encode(comparison.dataset.pixels)
        comparison.score_codes({"method": "the run's model"}, codes, model.decode)
    sheet_path = arguments.run / f"ladders-{arguments.name}.png"
    write_image_grid(sheet_path, np.concatenate(comparison.sheet), SHEET_IMAGE_COUNT)
    write_results(f"ladders-{arguments.name}", comparison.rows)


if __name__ == "__main__":
    main()
