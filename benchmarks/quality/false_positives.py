"""Measure the false positive rate of the group test on permuted labels.

    python -m benchmarks.quality.false_positives RUN

RUN is a fit of the butterflies, grouped by specimen.
"""

import argparse
from collections.abc import Callable

import numpy as np

import eyespot
from benchmarks.harness.results import write_results
from studies.statistics.association import compute_association
from studies.statistics.variables import VariableSet

SPECIMEN_COUNT, PERMUTATION_COUNT, ALPHA, SEED = 60, 199, 0.05, 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--shuffles", type=int, default=200)
    arguments = parser.parse_args()
    collection = eyespot.load(arguments.run).collection
    codes, groups = np.asarray(collection.arrays["codes"]), collection.items.groups
    sexes = VariableSet([collection.items]).find_variable("sex")
    known_rows = np.flatnonzero(sexes.known_mask)
    pairs = known_rows[np.argsort(groups[known_rows], kind="stable")].reshape(-1, 2)
    assert (groups[pairs[:, 0]] == groups[pairs[:, 1]]).all(), "Expected two images per specimen."
    rng, no_covariates = np.random.default_rng(SEED), np.zeros((2 * SPECIMEN_COUNT, 0))

    def permute_sex(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return rng.permutation(sexes.build_design_matrix()[rows[::2]]).repeat(2, 0), no_covariates

    def permute_side(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sides = rng.permuted(np.tile([0.0, 1.0], (SPECIMEN_COUNT, 1)), axis=1)
        return sides.reshape(-1, 1), no_covariates

    def sample_confounded(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a skewed count, tied to the codes only by a covariate, and that covariate."""
        covariate = codes[rows, :, 0].reshape(SPECIMEN_COUNT, -1).sum(1)
        covariate = covariate / covariate.std() + rng.normal(size=SPECIMEN_COUNT)
        response = covariate + rng.poisson(1, SPECIMEN_COUNT)
        return response.repeat(2)[:, None], covariate.repeat(2)[:, None]

    cases: list[tuple[str, Callable, bool]] = [
        ("sex shuffled among specimens", permute_sex, True),
        ("side shuffled within specimens", permute_side, True),
        ("a number that follows only its covariate", sample_confounded, True),
        ("sex shuffled among specimens, groups ignored", permute_sex, False),
    ]
    results = []
    for name, sample_null, is_grouped in cases:
        outcomes = []
        for seed in range(arguments.shuffles):
            rows = rng.permutation(pairs)[:SPECIMEN_COUNT].ravel()
            units = groups[rows] if is_grouped else rows
            association = compute_association(
                codes[rows], *sample_null(rows), units, None, PERMUTATION_COUNT, seed
            )
            outcomes.append(
                {
                    "level_rejected": (association.level_statistics[:, 3] <= ALPHA).mean(),
                    "any_level_corrected": (association.level_statistics[:, 4] <= ALPHA).any(),
                    "any_code_corrected": (association.code_statistics[:, 4] <= ALPHA).any(),
                    "any_code_uncorrected": (association.code_statistics[:, 3] <= ALPHA).any(),
                    "level_interval_holds_0": (association.level_statistics[:, 1] <= 0).mean(),
                    "code_interval_holds_0": (
                        association.code_statistics[:, 1:3].prod(1) <= 0
                    ).mean(),
                }
            )
        rates = {key: float(np.mean([outcome[key] for outcome in outcomes])) for key in outcomes[0]}
        results.append({"case": name, "shuffles": len(outcomes)} | rates | {"seed": SEED})
    write_results("shuffles", results)


if __name__ == "__main__":
    main()
