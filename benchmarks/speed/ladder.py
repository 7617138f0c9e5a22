"""Measure ladder training speed: the fraction of peak FLOPS, and the time to match PCA.

    OMP_NUM_THREADS=1 python -m benchmarks.speed.ladder data/butterflies step|race|full-size

Images are resized to 32 × 64, or 64 × 112 for an atlas, and times are CPU time. In `race`, the runs
differ only in `ladder.blocks` and see the same batches. Each tries every constant learning rate for
a few steps, then continues with the one with the lowest training error until its test PSNR reaches
PCA's or `--limit` seconds pass. Discarded rates and validation are not timed.

On Linux, first set the variables in `cluster.ray.local.MALLOC_VARIABLES`, as a fit's workers do.
"""

import argparse
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from benchmarks.harness.plain_loop import CPU_WORKER, measure_step_seconds
from benchmarks.harness.results import write_results
from catalog.images.codec import Photo, resize_image
from catalog.images.pixels import composite_on_white, uint8_to_float
from catalog.labels.items import TEST, TRAIN
from catalog.sources.dataset import LabelSettings, read_items
from cluster.presets.loader import load_run_config
from studies.statistics.scores import PixelPca, compute_image_mse, compute_psnr
from trainers.costs import measure_peak_flops
from trainers.gan.method import GanMethod
from trainers.gan.metrics import FeatureExtractor
from trainers.images import Canvas, ImageDataset
from trainers.ladder import method as ladder_method
from trainers.ladder.cost import estimate_ladder_step_cost
from trainers.ladder.job import select_method_class
from trainers.ladder.method import LadderMethod
from trainers.ladder.settings import LadderSettings

CANVAS, ATLAS = Canvas(32, 64, is_opaque=True), Canvas(64, 112, is_opaque=False)
STEP_CASES = [
    *((preset, on_atlas, False) for on_atlas in (True, False) for preset in ("quick", "standard")),
    ("standard", False, True),
]
ROUND_COUNT = 20
COMPARISON_OVERRIDES = {"augment_below": 0, "widths": (16, 32, 64, 128)}
"""Narrower than `standard`, which favours the paper's blocks: their first level is full-size."""
LEARNING_RATES, TRIAL_STEPS, PSNR_WINDOW_STEPS = (1e-3, 3e-3, 1e-2), 16, 6
VALIDATION_MARGIN_DB = 0.5
"""Validation starts when the training PSNR is within this many dB of the target."""


def load_resized_images(data_directory: Path, files: list[str], canvas: Canvas) -> ImageDataset:
    photos = (Photo.from_path(data_directory / "images" / file) for file in files)
    pixels = [resize_image(photo.decode_rgba(), canvas.height, canvas.width) for photo in photos]
    return ImageDataset(np.stack(pixels), np.arange(len(files)))


class TimedTrainer:
    def __init__(self, method: LadderMethod) -> None:
        self.method, self.generator = method, torch.Generator().manual_seed(0)
        self.seconds = 0.0
        self.errors: list[float] = []
        for _ in range(TRIAL_STEPS):
            self.run_step()

    def run_step(self) -> None:
        started = time.process_time()
        self.errors.append(self.method.train_step(self.generator)["pixel"].item())
        self.seconds += time.process_time() - started

    @property
    def training_psnr(self) -> float:
        return float(-10 * np.log10(np.mean(self.errors[-PSNR_WINDOW_STEPS:])))


def train_to_target(trainer: TimedTrainer, target_psnr: float, time_limit: float) -> dict:
    """Train until `target_psnr` or `time_limit`, validating after each 20% increase in time."""
    best_psnr = 0.0
    while best_psnr < target_psnr and trainer.seconds < time_limit:
        next_validation = min(1.2 * trainer.seconds, time_limit)
        while trainer.seconds < next_validation:
            trainer.run_step()
        if (
            trainer.training_psnr > target_psnr - VALIDATION_MARGIN_DB
            or trainer.seconds >= time_limit
        ):
            best_psnr = max(best_psnr, trainer.method.run_validation()[0]["validation_psnr"])
    return {
        "seconds": trainer.seconds,
        "steps": len(trainer.errors),
        "psnr": best_psnr,
        "pca_psnr": target_psnr,
    }


def compare_blocks(
    create_method: Callable[[LadderSettings], LadderMethod], target_psnr: float, time_limit: float
) -> list[dict]:
    settings = load_run_config("standard", None, {"ladder": COMPARISON_OVERRIDES}).ladder
    rows = []
    for blocks in ("slim", "paper"):
        trainers = {
            rate: TimedTrainer(
                create_method(settings.model_copy(update={"blocks": blocks, "learning_rate": rate}))
            )
            for rate in LEARNING_RATES
        }
        trials = {
            f"trial_psnr_at_{rate}": trainer.training_psnr for rate, trainer in trainers.items()
        }
        best_rate = max(LEARNING_RATES, key=lambda rate: trainers[rate].training_psnr)
        row = {
            "blocks": blocks,
            "widths": " ".join(map(str, settings.widths)),
            "learning_rate": best_rate,
        }
        rows.append(row | train_to_target(trainers[best_rate], target_psnr, time_limit) | trials)
    return rows


def time_full_size_steps(data_directory: Path, files: list[str]) -> list[dict]:
    """Time the `paper` preset's steps at batch size 2, with a randomly initialised VGG-16."""
    import timm
    from timm.models._hub import save_for_hf

    canvas = Canvas(256, 256, is_opaque=False)
    images, rows = load_resized_images(data_directory, files[:2], canvas), []
    with tempfile.TemporaryDirectory() as directory:
        save_for_hf(timm.create_model("vgg16"), directory, safe_serialization=True)
        overrides = {"ladder.batch": 2, "gan.batch": 2, "ladder.perceptual_network": directory}
        config = load_run_config("paper", None, overrides)
        methods = {
            "GAN": GanMethod(config.gan, canvas, images, images, CPU_WORKER, FeatureExtractor()),
            "ladder": LadderMethod(config.ladder, canvas, images, images, CPU_WORKER),
        }
    for name, method in methods.items():
        seconds = measure_step_seconds(method, steps=1, warmup_steps=1)
        weights = list(method.networks.parameters())
        assert all(weight.isfinite().all() for weight in weights)
        peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        weight_count = sum(weight.numel() for weight in weights)
        rows.append(
            {
                "network": name,
                "step_seconds": seconds,
                "weights": weight_count,
                "peak_gib": peak_gib,
            }
        )
    return rows


def time_steps(data_directory: Path, files: list[str]) -> list[dict]:
    """Time each of STEP_CASES. CPU speed drifts, so peak FLOPS is remeasured every five steps."""
    rows = []
    for preset, on_atlas, is_compiled in STEP_CASES:
        config, canvas = load_run_config(preset, None, {}), ATLAS if on_atlas else CANVAS
        settings = (config.apply_atlas_overrides() if on_atlas else config).ladder
        images = load_resized_images(data_directory, files, canvas)
        torch.manual_seed(0)
        method = select_method_class(settings)(settings, canvas, images, images, CPU_WORKER)
        method.initialise_weights(torch.Generator(), 0)
        if is_compiled:
            method.distributed_ladder = torch.compile(method.ladder)
        measure_step_seconds(method, 1)
        peaks, seconds = [measure_peak_flops(CPU_WORKER)], []
        for _ in range(ROUND_COUNT):
            seconds.append(measure_step_seconds(method, 5, warmup_steps=1))
            peaks.append(measure_peak_flops(CPU_WORKER))
        rates = estimate_ladder_step_cost(settings, canvas).flops / np.array(seconds)
        rows.append(
            {
                "preset": f"{preset} with torch.compile" if is_compiled else preset,
                "on_atlas": on_atlas,
                "milliseconds": np.median(seconds) * 1e3,
                "share_of_peak": np.median(2 * rates / np.add(peaks[:-1], peaks[1:])),
                "peak_gflops": np.median(peaks) / 1e9,
            }
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory with images/ and labels.csv")
    parser.add_argument("part", choices=["step", "race", "full-size"])
    parser.add_argument("--limit", type=float, default=3600, help="time limit per run, in seconds")
    arguments = parser.parse_args()
    data_directory = arguments.data
    items = read_items(
        data_directory / "images", LabelSettings(table=str(data_directory / "labels.csv"))
    ).items
    if arguments.part == "full-size":
        write_results("paper-steps", time_full_size_steps(data_directory, items.files))
        return
    if arguments.part == "step":
        write_results(
            "ladder-step", time_steps(data_directory, items.take(items.get_split_rows(TRAIN)).files)
        )
        return
    training, test = (
        load_resized_images(data_directory, items.take(items.get_split_rows(split)).files, CANVAS)
        for split in (TRAIN, TEST)
    )
    test_pixels = composite_on_white(
        uint8_to_float(
            test.pixels[test.get_fixed_sample_indices(ladder_method.MAX_VALIDATION_IMAGES)]
        )
    )
    target_psnr = compute_psnr(
        compute_image_mse(
            test_pixels,
            PixelPca(composite_on_white(uint8_to_float(training.pixels))).reconstruct_images(
                test_pixels
            ),
        )
    )

    def create_method(settings: LadderSettings) -> LadderMethod:
        torch.manual_seed(0)
        return LadderMethod(settings, CANVAS, training, test, CPU_WORKER)

    write_results("ladder-race", compare_blocks(create_method, target_psnr, arguments.limit))


if __name__ == "__main__":
    main()
