"""Measure how local each level's codes are, and how many are described and replicate across seeds.

    python -m benchmarks.quality.interpretability satyrs runs/s runs/s-seed-1

The runs are two fits of one dataset with different seeds. The baseline is PCA of the same images,
with ten components per level and the strongest as z4, rotated to local axes like the ladder's.
"""

import argparse
from pathlib import Path

import numpy as np
import torch

from benchmarks.harness.results import write_results
from catalog.codes import CODES_PER_LEVEL, LEVEL_COUNT, LEVEL_NAMES
from catalog.images.pixels import composite_on_white, uint8_to_float
from catalog.labels.items import TEST
from catalog.preprocessing.dataset import PreprocessedDataset
from catalog.preprocessing.views import LADDER_VIEW
from serving.model.model import Model
from studies.report.sections.code_descriptions import MIN_REPLICATION_CORRELATION
from studies.statistics.change_description import MIXED_DESCRIPTION
from studies.statistics.code_descriptions import RgbaDecoder, describe_codes
from studies.statistics.detail import compute_interior_mask
from studies.statistics.scales import find_dead_codes
from studies.statistics.scores import PixelPca
from studies.statistics.stability import compute_code_stability
from studies.statistics.variables import VariableSet
from trainers.ladder.postprocess.locality import compute_local_gram_matrices, diagonalise_jointly

LatentSpace = tuple[np.ndarray, RgbaDecoder, np.ndarray]
"""Every item's codes, their decoder, and the mask of codes that affect the decoded image."""


def load_ladder_space(model: Model, run_directory: Path) -> LatentSpace:
    codes = np.array(model.collection.arrays["codes"])
    live_mask = ~find_dead_codes(model.manifest.effects)
    return codes, lambda batch: model.decode(batch, alpha=True), live_mask


def fit_pca_space(model: Model, run_directory: Path) -> LatentSpace:
    rgba = uint8_to_float(
        np.array(PreprocessedDataset(run_directory / "pack").open_pixels(LADDER_VIEW))
    )
    pixels, alpha = composite_on_white(rgba), rgba[..., 3:].mean(0, keepdims=True)
    pca = PixelPca(pixels[model.collection.items.split != TEST])

    codes = pca.encode_images(pixels).reshape(-1, LEVEL_COUNT, CODES_PER_LEVEL)[:, ::-1]
    components = pca._pca.components_.reshape(LEVEL_COUNT, CODES_PER_LEVEL, -1)[::-1]
    components, codes = components * codes.std(0)[..., None], codes / codes.std(0)
    jacobians = (
        components.reshape(LEVEL_COUNT, CODES_PER_LEVEL, *pixels.shape[1:])
        * compute_interior_mask(alpha[..., 0])[..., None]
    )
    gram_matrices = (
        compute_local_gram_matrices(torch.from_numpy(jacobian).permute(0, 3, 1, 2), True)
        for jacobian in jacobians
    )
    axes = np.stack([diagonalise_jointly(matrices.numpy()) for matrices in gram_matrices]).astype(
        np.float32
    )
    codes, components = np.einsum("nlk,lkj->nlj", codes, axes), axes.mT @ components

    def decode_codes(codes: np.ndarray) -> np.ndarray:
        flat_pixels = pca._pca.mean_ + np.tensordot(codes, components, 2)
        colours = flat_pixels.reshape(-1, *pixels.shape[1:]).clip(0, 1)
        return np.concatenate([colours, alpha.repeat(len(codes), 0)], -1)

    return codes, decode_codes, np.ones((LEVEL_COUNT, CODES_PER_LEVEL), bool)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="the dataset's name in the results file name")
    parser.add_argument("runs", type=Path, nargs=2)
    arguments, rows = parser.parse_args(), []
    models = [*map(Model, arguments.runs)]
    items, other_items = (model.collection.items for model in models)
    test_files = [
        file for file in np.array(items.files)[items.split == TEST] if file in other_items.files
    ]
    for method, build_space in (("ladder", load_ladder_space), ("PCA", fit_pca_space)):
        (codes, decode, live_mask), (other_codes, _, _) = map(
            build_space, models, arguments.runs, strict=True
        )
        descriptions = np.array(describe_codes(decode, codes, VariableSet([items]))).reshape(
            LEVEL_COUNT, CODES_PER_LEVEL
        )
        shared_fractions, _, correlations = compute_code_stability(
            codes[[*map(items.files.index, test_files)]],
            other_codes[[*map(other_items.files.index, test_files)]],
        )
        rows += [
            {
                "method": method,
                "level": name,
                "live": live_mask[level].sum(),
                "extent": np.median(
                    [description.extent for description in descriptions[level][live_mask[level]]]
                ),
                "in_words": sum(
                    description.change != MIXED_DESCRIPTION
                    for description in descriptions[level][live_mask[level]]
                ),
                "shared": shared_fractions[level],
                "median_correlation": np.median(np.abs(correlations[level])),
                "found_again": (np.abs(correlations[level]) >= MIN_REPLICATION_CORRELATION).sum(),
            }
            for level, name in enumerate(LEVEL_NAMES)
        ]
    write_results(f"readability-{arguments.name}", rows)


if __name__ == "__main__":
    main()
