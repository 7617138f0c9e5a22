"""Locate the known factors of procedural moths in a model, and compare DCI with PCA and ICA.

    python -m benchmarks.quality.disentanglement runs/moths

The script fits 800 moths in that directory with the demo preset, and scores newly generated ones.
"""

import argparse
from pathlib import Path

import numpy as np
from sklearn.decomposition import FastICA

from benchmarks.harness.results import write_results
from benchmarks.harness.unposed_moths import fit_unposed_moth_model
from catalog.codes import CODES_PER_LEVEL, LEVEL_NAMES
from catalog.preprocessing.dataset import PreprocessedDataset
from catalog.preprocessing.views import LADDER_VIEW
from catalog.synthetic.moths import FACTOR_NAMES, render_specimen, sample_factors
from studies.statistics.disentanglement import compute_dci, compute_r2_by_level
from studies.statistics.scores import PixelPca

TEST_COUNT = 1000
CODE_GROUPS = (*LEVEL_NAMES, "shape")
EXPECTED_GROUPS = ("shape", "shape", "z3", "z3", "z2", "z2", "z1", "z1", "")
"""Each factor's entry in CODE_GROUPS if the patch, band and spot had one level each."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    output_directory = parser.parse_args().output_directory
    model = fit_unposed_moth_model(output_directory, use_atlas=True)
    factors = sample_factors(TEST_COUNT, seed=1)
    moths = model.inference.input_builder.preprocess_images([*map(render_specimen, factors)])
    pixels, shapes = model.prepare(moths), model.shape(moths)[:, :CODES_PER_LEVEL]
    train_pixels = PreprocessedDataset(model.directory.parent / "pack").read_network_inputs(
        LADDER_VIEW, slice(None)
    )
    pca, codes = PixelPca(train_pixels), model.encode(pixels)
    ica = FastICA(max_iter=5000, random_state=0).fit(pca.encode_images(train_pixels))
    vectors_by_method = {
        "PCA, 40 components": pca.encode_images(pixels),
        "ICA of those": ica.transform(pca.encode_images(pixels)),
        "ladder": codes.reshape(TEST_COUNT, -1),
    }
    pattern_factors = factors[:, np.array(EXPECTED_GROUPS) != "shape"]
    write_results(
        "specimens-dci",
        [
            {"method": method} | compute_dci(vectors, pattern_factors)
            for method, vectors in vectors_by_method.items()
        ],
    )
    r2_scores = compute_r2_by_level(np.concatenate([codes, shapes[:, None]], 1), factors)
    rows = [
        {"factor": name, "expected": expected, "best": CODE_GROUPS[scores.argmax()]}
        | dict(zip(CODE_GROUPS, scores, strict=True))
        for name, expected, scores in zip(FACTOR_NAMES, EXPECTED_GROUPS, r2_scores, strict=True)
    ]
    write_results("specimens-levels", rows)


if __name__ == "__main__":
    main()
