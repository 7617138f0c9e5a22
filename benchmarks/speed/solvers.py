"""Time the closed-form solver and SGD to the same objective, on ResNet-18 features of COCO.

    OMP_NUM_THREADS=1 python -m benchmarks.speed.solvers data/coco

The objective is the mean of Eq. 2 over all critics, with the ridge term. SGD uses the same whitened
features and its best learning rate, and runs without Ray. Each row times only its own run.
"""

import time

import numpy as np
import torch

from benchmarks.harness import coco
from benchmarks.harness.results import write_results
from benchmarks.harness.templates import fit_coco_critics
from index.templates import Critics
from trainers.wdvec.environments import select_environments
from trainers.wdvec.fisher import compute_critic_moments, compute_masked_sums
from trainers.wdvec.masks import CriticMasks
from trainers.wdvec.settings import TemplateSettings
from trainers.wdvec.whitening import fit_whitening, iter_row_chunks

SETTINGS = TemplateSettings(environments=16, attributes=40, averaging="non-weighted", ridge=0.3)
LEARNING_RATES, STEP_COUNTS, TARGET_FRACTION = (1e-3, 5e-3, 2e-2), (200, 1000), 0.99


def compute_objective(
    critics: Critics, train: coco.CocoSplit, masks: CriticMasks, ridge: np.ndarray
) -> float:
    sums = torch.zeros(7, *critics.templates.shape)
    for chunk in iter_row_chunks(np.arange(len(train.items)), 256):
        values = critics.templates / 2 - critics.representations(train.features[chunk])
        sums += compute_masked_sums(*map(torch.from_numpy, (values, *masks.compute_masks(chunk))))
    gap, second_moment, _ = compute_critic_moments(sums, False)
    second_moment += torch.from_numpy(critics.affine**2 @ ridge)
    return float((gap / second_moment.clamp(min=1e-20).sqrt()).mean())


def main() -> None:
    arguments = coco.create_parser(__doc__).parse_args()
    (train,) = coco.load_split_features(
        arguments.data, arguments.cache, coco.RESNET, splits=("train",)
    )
    rows, labels = np.arange(len(train.items)), train.items.labels
    masks = CriticMasks(labels, select_environments(labels, rows, SETTINGS, 0), False)
    ridge = fit_whitening(train.features, rows, SETTINGS).ridge
    # Warm up: the first SGD call imports much of torch, which must not be timed.
    fit_coco_critics(train, rows[:64], SETTINGS.model_copy(update={"solver": "sgd", "steps": 1}), 0)

    def measure_solver(**overrides: object) -> dict:
        started = time.process_time()
        critics = fit_coco_critics(train, rows, SETTINGS.model_copy(update=overrides), 0)
        seconds = time.process_time() - started
        return overrides | {
            "objective": compute_objective(critics, train, masks, ridge),
            "seconds": seconds,
        }

    table = [closed_form := measure_solver(solver="closed", iterations=SETTINGS.iterations)]
    table.append(measure_solver(solver="closed", iterations=40))
    table += [
        measure_solver(solver="sgd", steps=STEP_COUNTS[0], learning_rate=rate)
        for rate in LEARNING_RATES
    ]
    best = max(table[2:], key=lambda row: row["objective"])
    for steps in STEP_COUNTS[1:]:
        if max(row["objective"] for row in table[2:]) < TARGET_FRACTION * closed_form["objective"]:
            table.append(
                measure_solver(solver="sgd", steps=steps, learning_rate=best["learning_rate"])
            )
    for row in table:
        row["share_of_closed_form"] = row["objective"] / closed_form["objective"]
        row["times_as_long"] = row["seconds"] / closed_form["seconds"]
    write_results("solvers", table)


if __name__ == "__main__":
    main()
