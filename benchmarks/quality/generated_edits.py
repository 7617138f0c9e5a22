"""Measure whether generated edits get the target label and preserve the other factors.

    python -m benchmarks.quality.generated_edits runs/moths

An independent classifier is trained on new procedural moths. A second new set is edited, each moth
to every other label of each column. `other_labels_kept` is the fraction whose other two columns are
still classified correctly. `shape_error` is the classifier's mean error, relative to the original's
ground truth, in four continuous factors from 0 to 1. `unedited` is the floor of that error.
"""

import argparse
from collections.abc import Callable
from itertools import permutations
from pathlib import Path

import numpy as np
from scipy.spatial.distance import cdist

from benchmarks.harness.moth_classifier import SHAPE_FACTORS, MothClassifier, generate_moth_dataset
from benchmarks.harness.results import write_results
from benchmarks.harness.unposed_moths import fit_unposed_moth_model
from serving.model.model import Model
from studies.stimuli.series import edit_between

CLASSIFIER_TRAIN_COUNT, CLASSIFIER_SEED = 2000, 101


def build_edit_functions(model: Model, old_label: str, new_label: str) -> dict[str, Callable]:
    """Return each method's function that edits (n, d) codes from `old_label` to `new_label`."""
    edit = edit_between(model, old_label, new_label)
    has_new_label = (
        model.collection.items.labels.to_dense([model.get_label_index(new_label)])[:, 0] == 1
    )
    real_codes = model.collection.arrays["codes"][has_new_label].reshape(-1, len(edit.source_mean))
    shift = edit.target_mean - edit.source_mean
    return {
        "eyespot": edit,
        "difference of means": lambda codes: codes + shift,
        "nearest real specimen": lambda codes: real_codes[
            cdist(codes + shift, real_codes).argmin(1)
        ],
        "unedited": lambda codes: codes,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--moths", type=int, default=400)
    parser.add_argument("--seed", type=int, default=103, help="the edit was tuned on seed 102")
    arguments = parser.parse_args()
    model = fit_unposed_moth_model(arguments.run)
    classifier = MothClassifier(
        generate_moth_dataset(model, CLASSIFIER_TRAIN_COUNT, CLASSIFIER_SEED)
    )
    moths = generate_moth_dataset(model, arguments.moths, arguments.seed)
    codes = model.encode(moths.images).reshape(arguments.moths, -1)
    real_predictions = classifier(moths.images)
    rows = []
    for column, labels in classifier.classes.items():
        outcomes: dict[str, list[np.ndarray]] = {}
        other_columns = [name for name in classifier.classes if name != column]
        for old_label, new_label in permutations(labels, 2):
            source_mask = moths.labels[column] == old_label
            for name, edit in build_edit_functions(model, old_label, new_label).items():
                predictions = classifier(model.decode(edit(codes[source_mask])))
                matches = [
                    predictions.labels[other] == moths.labels[other][source_mask]
                    for other in other_columns
                ]
                others_unchanged = np.all(matches, 0)
                errors = np.abs(predictions.shape_factors - moths.shape_factors[source_mask])
                scores = np.column_stack(
                    [predictions.labels[column] == new_label, others_unchanged, errors]
                )
                outcomes.setdefault(name, []).append(scores)
        for name, swap_scores in outcomes.items():
            success_rate, unchanged_rate, *errors = np.concatenate(swap_scores).mean(0)
            rows.append(
                {
                    "column": column,
                    "edit": name,
                    "edits": sum(map(len, swap_scores)),
                    "new_label": success_rate,
                    "worst_swap": min(pair_scores[:, 0].mean() for pair_scores in swap_scores),
                    "other_labels_kept": unchanged_rate,
                    "shape_error": np.mean(errors),
                    **dict(zip(SHAPE_FACTORS, errors, strict=True)),
                    "judge_on_real": np.mean(
                        real_predictions.labels[column] == moths.labels[column]
                    ),
                    "seed": arguments.seed,
                }
            )
    write_results("drawn-edits", rows)


if __name__ == "__main__":
    main()
