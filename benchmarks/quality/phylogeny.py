"""Compare phylogenetic signal and PGLS with R, and check their 5% error rate on simulated traits.

    python -m benchmarks.quality.phylogeny data/cutouts [--run-r]

The data are the swallowtails. R's results are stored in results/phylogeny-r.csv, and --run-r
recomputes them. The traits need no model, so they are the same on every machine.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

from benchmarks.harness.results import RESULTS_DIRECTORY, write_results
from catalog.images.codec import Photo
from catalog.runtime.resources import map_threaded
from catalog.sources.dataset import LabelSettings, read_items
from studies.statistics.phylogeny.brownian import (
    compute_phylogenetic_signal,
    estimate_ancestral_states,
    fit_pgls,
)
from studies.statistics.phylogeny.species import SpeciesMapping
from studies.statistics.phylogeny.trees import read_tree
from studies.statistics.variables import VariableSet
from studies.traits.measurement import MeasurementConfig, SpecimenMeasurement
from studies.traits.palette import Palette
from studies.traits.specimen import Specimen

COLOURS = {
    "black": (25, 20, 20),
    "brown": (110, 80, 50),
    "yellow": (220, 195, 110),
    "white": (225, 220, 210),
}
TRAITS = [
    "black_share",
    "brown_share",
    "yellow_share",
    "white_share",
    "length_px",
    "boundary_density",
    "boundary_contrast",
]
R_RESULTS_PATH = RESULTS_DIRECTORY / "phylogeny-r.csv"
R_SCRIPT_PATH = Path(__file__).parents[1] / "harness/phylogeny.R"
TRIAL_COUNT, PERMUTATION_COUNT = 1000, 199


def measure_traits(path: Path) -> list[float]:
    rgba = Photo.from_path(path).decode_rgba()
    config = MeasurementConfig(Palette(colours=tuple(COLOURS.items())))
    return [
        *map(
            SpecimenMeasurement(Specimen(rgba[..., :3], rgba[..., 3]), config).trait_values.get,
            TRAITS,
        )
    ]


def compare_with_r(means: np.ndarray, species: SpeciesMapping) -> list[dict]:
    """Return each trait's statistics, and their maximum relative difference from R's."""
    values, covariance = means[:, 1:], species.tree.tip_covariance
    fit = fit_pgls(values, means[:, :1], np.ones((len(means), 1)), covariance, 9999, 0)
    estimates = {
        "K": compute_phylogenetic_signal(values, covariance, 1, 0).statistics[1:],
        "slope": fit.slopes,
        "F": fit.f_test.statistics[1:],
        "root": estimate_ancestral_states(values, species.tree)[0],
    }
    r_results = pd.read_csv(R_RESULTS_PATH)
    relative_errors = np.max(
        [np.abs(estimates[name] / r_results[name] - 1) for name in estimates], 0
    )
    return [
        {"trait": trait}
        | {name: statistic[row] for name, statistic in estimates.items()}
        | {
            "most_apart_from_r": f"{relative_errors[row]:.0e}",
            "p": fit.f_test.p_values[1 + row],
            "p_in_r": r_results.p[row],
        }
        for row, trait in enumerate(TRAITS[1:])
    ]


def measure_false_positive_rates(covariance: np.ndarray) -> list[dict]:
    """Return each test's rejection rate on independent Brownian traits with `covariance`."""
    rng = np.random.default_rng(0)
    cholesky_factor = np.linalg.cholesky(covariance)
    ones = np.ones((len(covariance), 1))
    p_values = []
    for seed in range(TRIAL_COUNT):
        x, y = np.split(cholesky_factor @ rng.standard_normal((len(cholesky_factor), 11)), [1], 1)
        slope_test = fit_pgls(y, x, ones, covariance, PERMUTATION_COUNT, seed).f_test
        mean_test = fit_pgls(y, ones, ones[:, :0], covariance, PERMUTATION_COUNT, seed).f_test
        signal_test = compute_phylogenetic_signal(
            rng.permutation(y[:, :1]), covariance, PERMUTATION_COUNT, seed
        )
        p_values.append(
            {
                "PGLS of one trait": slope_test.p_values[1],
                "PGLS of ten together": slope_test.p_values[0],
                "PGLS of any of ten, corrected": slope_test.corrected_p_values[1:].min(),
                "dimorphism of ten together": mean_test.p_values[0],
                "signal in shuffled tips": signal_test.p_values[0],
                "ordinary regression": stats.pearsonr(x[:, 0], y[:, 0]).pvalue,
            }
        )
    rates = (pd.DataFrame(p_values) <= 0.05).mean()
    return [
        {"test": name, "trials": TRIAL_COUNT, "significant": rate} for name, rate in rates.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--run-r", action="store_true")
    arguments = parser.parse_args()
    image_directory, tree_path = arguments.data / "images", arguments.data / "tree.tre"
    label_settings = LabelSettings(
        table=str(arguments.data / "labels.csv"), group_column="specimen"
    )
    items = read_items(image_directory, label_settings).items
    species = SpeciesMapping.match_tips(
        read_tree(tree_path, []), VariableSet([items]), "species", items.groups
    )
    means = species.compute_species_means(
        np.array([*map_threaded(measure_traits, (image_directory / file for file in items.files))])
    )
    if arguments.run_r:
        with tempfile.TemporaryDirectory() as directory:
            pd.DataFrame(means, species.tip_names, TRAITS).to_csv(
                path := Path(directory, "means.csv")
            )
            subprocess.run(["Rscript", R_SCRIPT_PATH, tree_path, path, R_RESULTS_PATH], check=True)
    write_results("phylogeny", compare_with_r(means, species))
    write_results("phylogeny-simulated", measure_false_positive_rates(species.tree.tip_covariance))


if __name__ == "__main__":
    main()
