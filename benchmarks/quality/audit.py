"""Measure the audit's detection of injected duplicates, label errors and outliers.

    python -m benchmarks.quality.audit NAME RUN --images DIR [--outliers DIR] [--labels COLUMN ...]

Each call replaces NAME's rows in the results. --labels needs `pip install cleanlab`, the baseline.
The audit's thresholds were tuned on duplicates of seed 1 and label noise of seeds 0 to 2, which
this benchmark does not use.
"""

import argparse
import csv
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.neighbors import NearestNeighbors

import eyespot
from benchmarks.harness.inject_duplicates import DUPLICATE_KINDS, write_duplicates
from benchmarks.harness.label_noise import (
    compute_cleanlab_scores,
    compute_top_k_recall,
    flip_labels,
)
from benchmarks.harness.results import LABELS_DIRECTORY, RESULTS_DIRECTORY, write_results
from catalog.labels.label_matrix import LabelColumn, LabelMatrix
from catalog.runtime.progress import NullProgress
from eyespot.jobs.audit import load_audit_features
from index.audit.checks import find_label_errors
from index.audit.leaks import assign_specimen_groups
from index.audit.neighbours import reduce_dimensions
from serving.model.model import Model

SEED, OUTLIER_COUNT, MIN_LABEL_IMAGES = 100, 10, 12


def evaluate_duplicates(
    run_directory: Path, arguments: argparse.Namespace, temp_directory: Path
) -> list[dict]:
    """Inject duplicates and outliers, and return rows for the audit and a kNN baseline.

    A pair is correct if both files have one original, by injection or in labels/copies.json.
    """
    model = eyespot.load(run_directory, collection=temp_directory / "collection")
    files, injected_directory = list(model.collection.items.files), temp_directory / "injected"
    duplicates = write_duplicates(
        arguments.images, files, injected_directory, arguments.count, arguments.min_crop, SEED
    )
    outlier_paths = (
        sorted(arguments.outliers.iterdir())[:OUTLIER_COUNT] if arguments.outliers else []
    )
    for path in outlier_paths:
        (injected_directory / f"stray-{path.name}").write_bytes(path.read_bytes())
    model.index.add(injected_directory)
    features = load_audit_features(model, [], NullProgress())
    start_time = time.process_time()
    findings = eyespot.audit(model, arguments.out, quiet=True)
    seconds, files = time.process_time() - start_time, list(model.collection.items.files)
    known_groups = json.loads((LABELS_DIRECTORY / "copies.json").read_text()).get(
        arguments.name, []
    )
    originals = {file: group[0] for group in known_groups for file in group}
    originals |= {
        duplicate.file: originals.get(duplicate.original, duplicate.original)
        for duplicate in duplicates
    }

    def is_correct(pair: tuple[str, ...]) -> bool:
        return len({originals.get(file, file) for file in pair}) == 1

    def score_pairs(method: str, pairs: list[tuple[str, str]]) -> dict:
        correct_pairs = [*filter(is_correct, pairs)]
        detected_files = {file for pair in correct_pairs for file in pair}
        is_detected = np.array([duplicate.file in detected_files for duplicate in duplicates])
        kinds = np.array([duplicate.kind for duplicate in duplicates])
        return {
            "set": arguments.name,
            "method": method,
            "images": len(files),
            "plants": len(duplicates),
            "pairs": len(pairs),
            "precision": len(correct_pairs) / max(1, len(pairs)),
            "recall": is_detected.mean(),
        } | {f"{kind}_recall": is_detected[kinds == kind].mean() for kind in DUPLICATE_KINDS}

    def extract_duplicate_pairs(table: pd.DataFrame) -> list[tuple[str, str]]:
        # Leaks that the specimen column reveals are different photographs, not duplicates.
        is_specimen_leak = table.reason.str.startswith("One specimen")
        is_duplicate = table.kind.isin(["duplicate", "leak"]) & ~is_specimen_leak
        return [*zip(table.file[is_duplicate], table.other[is_duplicate], strict=True)]

    audit_row, extra_rows = score_pairs("audit", extract_duplicate_pairs(findings)), []
    if model.preprocessor.registrar:
        source_findings = eyespot.audit(
            model, images=[arguments.images, injected_directory], quiet=True
        )
        extra_rows.append(score_pairs("audit --images", extract_duplicate_pairs(source_findings)))
    is_injected = findings.file[findings.kind == "outlier"].str.startswith("stray-")
    if outlier_paths:
        audit_row |= {
            "outliers": len(is_injected),
            "strays_listed": is_injected.sum() / len(outlier_paths),
        }
    distances, neighbour_rows = NearestNeighbors(n_neighbors=1).fit(features).kneighbors()
    nearest_pairs = (
        frozenset((files[row], files[neighbour_rows[row, 0]])) for row in distances[:, 0].argsort()
    )
    pairs = [tuple(pair) for pair in dict.fromkeys(nearest_pairs)]
    correct_counts = np.cumsum([*map(is_correct, pairs)])
    is_precise = correct_counts >= 0.9 * np.arange(1, len(pairs) + 1)
    cutoff = np.flatnonzero(is_precise).max(initial=-1) + 1
    baseline_row = score_pairs(
        "nearest features, cut at precision 0.9 in hindsight", pairs[:cutoff]
    )
    return [audit_row | {"cpu_seconds": seconds}, *extra_rows, baseline_row]


def evaluate_label_errors(
    model: Model, features: np.ndarray, column_name: str, arguments: argparse.Namespace
) -> dict:
    """Return the recall of flipped labels in `column_name`, for the audit and for cleanlab.

    Only labels with MIN_LABEL_IMAGES images are used, so that each cleanlab fold contains them.
    """
    items = model.collection.items
    column_index = [column.name for column in items.labels.columns].index(column_name)
    exclusive = items.labels.columns[column_index].exclusive
    present = items.labels.present[
        :, np.flatnonzero(items.labels.column_indices == column_index)
    ].toarray()
    present = present[:, present.sum(0) >= MIN_LABEL_IMAGES]
    rows = np.flatnonzero(present.any(1) if exclusive else items.labels.known[:, column_index])
    column = LabelColumn(
        name=column_name, labels=tuple(map(str, range(len(present.T)))), exclusive=exclusive
    )
    features, groups = features[rows], assign_specimen_groups(items, None)[0][rows]
    vectors, recalls = reduce_dimensions(features), []
    for seed in range(SEED, SEED + arguments.repeats):
        noisy_labels, flipped_rows = flip_labels(present[rows], seed)
        label_matrix = LabelMatrix(
            (column,), sparse.csr_array(noisy_labels), np.ones((len(rows), 1), bool)
        )
        audit_scores = np.full(len(rows), np.nan)
        for finding in find_label_errors(vectors, label_matrix, 0, groups, []):
            audit_scores[finding.row] = finding.score
        cleanlab_scores = compute_cleanlab_scores(features, noisy_labels, groups, exclusive)
        scores_by_method = {"audit": audit_scores} | {
            f"cleanlab_{method}": values for method, values in cleanlab_scores.items()
        }
        recalls.append(
            {
                name: compute_top_k_recall(values, flipped_rows)
                for name, values in scores_by_method.items()
            }
        )
    return {
        "set": arguments.name,
        "column": column_name,
        "images": len(rows),
        "labels": len(present.T),
        "flipped": len(flipped_rows),
        "repeats": arguments.repeats,
        **pd.DataFrame(recalls).mean(),
    }


def replace_result_rows(results_name: str, dataset_name: str, rows: list[dict]) -> None:
    """Replace the rows of `dataset_name` in a results file, and keep those of other datasets."""
    path = RESULTS_DIRECTORY / f"{results_name}.csv"
    stored_rows = [*csv.DictReader(path.read_text().splitlines())] if path.exists() else []
    previous_rows = [{key: row[key] for key in row if key != "hardware"} for row in stored_rows]
    write_results(
        results_name, [*(row for row in previous_rows if row["set"] != dataset_name), *rows]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("run", type=Path)
    parser.add_argument("--images", type=Path, help="the run's image directory, to duplicate from")
    parser.add_argument("--count", type=int, default=200, help="the number of duplicates")
    parser.add_argument("--min-crop", type=float, default=0.6, help="as a fraction of each side")
    parser.add_argument("--outliers", type=Path, help="a directory of unrelated images")
    parser.add_argument("--out", type=Path, help="the directory for the findings and review page")
    parser.add_argument("--labels", nargs="*", default=[], metavar="COLUMN")
    parser.add_argument("--repeats", type=int, default=5, help="the number of label noise seeds")
    arguments = parser.parse_args()
    if arguments.images:
        with tempfile.TemporaryDirectory() as temp_directory:
            replace_result_rows(
                "audit-copies",
                arguments.name,
                evaluate_duplicates(arguments.run, arguments, Path(temp_directory)),
            )
    if arguments.labels:
        model = eyespot.load(arguments.run)
        features = np.asarray(load_audit_features(model, [], NullProgress()))
        replace_result_rows(
            "audit-labels",
            arguments.name,
            [
                evaluate_label_errors(model, features, column_name, arguments)
                for column_name in arguments.labels
            ],
        )


if __name__ == "__main__":
    main()
