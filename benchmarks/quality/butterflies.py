"""Fit the butterflies without an atlas, and score the ladder and its baselines on the test split.

    python -m benchmarks.quality.butterflies data/butterflies --out runs/b

The queries are the labelled test images and the gallery is the labelled training images. Gains are
relative to PCA, with 95% intervals from a paired bootstrap of the test specimens. A repeated
command reuses the fit in --out and its recorded time.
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
    measure_step_seconds,
    run_training,
)
from benchmarks.harness.results import write_results
from benchmarks.harness.timed_fit import run_timed_fit
from catalog.codes import CODES_PER_LEVEL, LEVEL_COUNT, LEVEL_NAMES
from catalog.runtime.shards import open_sharded_array
from index.templates import l2_normalise
from studies.statistics.scales import DecodeFunction, measure_level_effects
from studies.statistics.scores import PixelPca, compute_image_mse, compute_psnr
from trainers.ladder.method import LadderMethod


def evaluate_flat_vae(dataset: RunDataset, directory: Path) -> tuple[np.ndarray, np.ndarray]:
    """Train a flat VAE, and return its codes and reconstructions.

    It gets the CPU time of the ladder steps that contribute to the final model.
    """
    settings, seed = dataset.config.ladder, dataset.config.seed

    def create_method(method_class: type[LadderMethod]) -> LadderMethod:
        torch.manual_seed(seed)
        return method_class(
            settings,
            dataset.canvas,
            dataset.training,
            dataset.validation,
            CPU_WORKER,
            None,
            dataset.guide_features,
        )

    steps_path = directory / "steps.txt"
    if not steps_path.exists():
        pretrain_steps = (
            settings.pretrain_steps + settings.trial_steps
            if dataset.config.is_pretraining_enabled
            else 0
        )
        ladder_steps = pretrain_steps + settings.finetune_steps
        ladder_seconds, flat_seconds = (
            measure_step_seconds(create_method(method_class), 100)
            for method_class in (LadderMethod, FlatVae)
        )
        directory.mkdir(exist_ok=True)
        steps_path.write_text(str(round(ladder_steps * ladder_seconds / flat_seconds)))
    run_training(method := create_method(FlatVae), int(steps_path.read_text()), seed, directory)
    return dataset.encode_and_reconstruct(method.ladder)


def score_methods(dataset: RunDataset, outputs: dict[str, tuple]) -> list[dict]:
    """Return a row for each method in `outputs`, with gains over the first, which is PCA.

    Each value is (every image's vector, the reconstructions or None).
    """
    rows, hits, errors = [], [], []
    query_mask, groups = dataset.labelled_mask & dataset.test_mask, dataset.items.groups
    for method, (vectors, reconstructions) in outputs.items():
        is_correct = dataset.match_nearest_training_label(vectors)
        hits.append(is_correct[query_mask])
        row = {
            "method": method,
            "accuracy": hits[-1].mean(),
            "accuracy_gain": format_gain_interval(hits[-1], hits[0], groups[query_mask], np.mean),
            "accuracy_within_train": is_correct[dataset.labelled_mask & ~dataset.test_mask].mean(),
        }
        if reconstructions is not None:
            errors.append(compute_image_mse(dataset.pixels, reconstructions)[dataset.test_mask])
            row["psnr"] = compute_psnr(errors[-1])
            row["psnr_gain"] = format_gain_interval(
                errors[-1], errors[0], groups[dataset.test_mask], compute_psnr
            )
        rows.append(row | {"picture": "{} × {}".format(*dataset.pixels.shape[1:3])})
    return rows


def measure_level_scales(
    method: str, decode: DecodeFunction, codes: np.ndarray, replacement_codes: np.ndarray | None
) -> dict:
    """Return each level's spatial frequency and its fraction of the total effect."""
    frequencies, fractions = measure_level_effects(decode, codes, replacement_codes)
    return (
        {"method": method, "ratio": frequencies[0] / frequencies[-1]}
        | {f"{name}_frequency": value for name, value in zip(LEVEL_NAMES, frequencies, strict=True)}
        | {f"{name}_share": value for name, value in zip(LEVEL_NAMES, fractions, strict=True)}
    )


def compare_level_scales(dataset: RunDataset, pca: PixelPca) -> list[dict]:
    pixels, model = dataset.pixels[dataset.test_mask], dataset.model
    codes = model.encode(pixels)
    prior_codes = np.random.default_rng(0).standard_normal(codes.shape)

    def decode_pca(levels: np.ndarray) -> np.ndarray:
        flat_pixels = pca._pca.inverse_transform(levels[:, ::-1].reshape(len(levels), -1))
        return flat_pixels.reshape(pixels.shape).clip(0, 1)

    components = pca.encode_images(pixels).reshape(-1, LEVEL_COUNT, CODES_PER_LEVEL)[:, ::-1]
    return [
        measure_level_scales("PCA, ten components a level", decode_pca, components, None),
        measure_level_scales("ladder, from another specimen", model.decode, codes, None),
        measure_level_scales("ladder, from the prior", model.decode, codes, prior_codes),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="the run directory")
    parser.add_argument("--preset", default="quick")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--flat", action="store_true", help="also train a flat VAE of equal cost")
    arguments = parser.parse_args()
    run_directory = arguments.out
    preset = arguments.preset
    image_directory = arguments.data / "images"
    flags = [f"--labels={arguments.data / 'labels.csv'}", "--group-column=specimen"]
    flags += ["--label-column=subspecies", "--label-column=view", f"--preset={preset}"]
    flags += [f"--set=seed={arguments.seed}", "--set=atlas.enabled=false"]
    fit_metrics = run_timed_fit(image_directory, run_directory, *flags)
    dataset = RunDataset(run_directory, "subspecies")
    pca = PixelPca(dataset.pixels[~dataset.test_mask])
    features = l2_normalise(
        np.array(open_sharded_array(run_directory / "features" / "features.npy"))
    )
    outputs = {
        "PCA, 40 components": (
            pca.encode_images(dataset.pixels),
            pca.reconstruct_images(dataset.pixels),
        ),
        "raw pixels": (dataset.pixels, None),
        f"frozen {dataset.config.backbone.name}": (features, None),
    }
    if arguments.flat:
        outputs["flat VAE, 40 codes"] = evaluate_flat_vae(dataset, run_directory / "flat")
    outputs["ladder"] = (codes := dataset.model.encode(dataset.pixels)), dataset.model.decode(codes)
    rows = score_methods(dataset, outputs)
    rows[-1] |= fit_metrics | {"seed": arguments.seed}
    write_results(f"butterflies-{preset}", rows)
    write_results(f"scales-{preset}", compare_level_scales(dataset, pca))


if __name__ == "__main__":
    main()
