"""Fit, save and reload templates for thousands of synthetic labels, and report peak memory.

    OMP_NUM_THREADS=1 python -m benchmarks.reliability.many_labels

Each image has three uniformly sampled labels. Its 768 features are the sum of their random
directions and unit noise. The settings are the defaults.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
from scipy import sparse

from benchmarks.harness.results import write_results
from catalog.labels.label_matrix import LabelColumn, LabelMatrix
from catalog.runtime.progress import NullProgress
from index.templates import Templates
from studies.statistics.scores import compute_classification_metrics
from trainers.wdvec.method import fit_templates
from trainers.wdvec.settings import TemplateSettings

FEATURE_COUNT, LABELS_PER_IMAGE, SIGNAL_SCALE = 768, 3, 0.3


def generate_dataset(image_count: int, label_count: int) -> tuple[np.ndarray, LabelMatrix]:
    rng = np.random.default_rng(0)
    coordinates = (
        np.arange(image_count).repeat(LABELS_PER_IMAGE),
        rng.integers(label_count, size=image_count * LABELS_PER_IMAGE),
    )
    present = sparse.csr_array(
        (np.ones(image_count * LABELS_PER_IMAGE, bool), coordinates),
        shape=(image_count, label_count),
    )
    directions = SIGNAL_SCALE * rng.standard_normal((label_count, FEATURE_COUNT), np.float32)
    features = present @ directions + rng.standard_normal((image_count, FEATURE_COUNT), np.float32)
    column = LabelColumn(name="tags", labels=tuple(map(str, range(label_count))), exclusive=False)
    return features, LabelMatrix((column,), present, np.ones((image_count, 1), bool))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--labels", type=int, default=5000)
    parser.add_argument("--images", type=int, default=20_000)
    arguments = parser.parse_args()
    features, labels = generate_dataset(arguments.images, arguments.labels)
    rows, started = np.arange(arguments.images), time.process_time()
    result = fit_templates(features, labels, rows, rows, TemplateSettings(), 0, NullProgress())
    seconds = time.process_time() - started
    scores = compute_classification_metrics(result.probabilities, labels.take(result.held_out_rows))
    with tempfile.TemporaryDirectory() as temp_directory:
        result.templates.save(path := Path(temp_directory, "templates.safetensors"))
        del result
        Templates.load(path).compute_probabilities(features[:256], labels.columns)
        file_bytes = path.stat().st_size
    row = vars(arguments) | {
        "peak_GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
        "stored_GB": file_bytes / 1e9,
        "fit_seconds": round(seconds),
        "held_out_mAP": scores["mAP"],
        "mAP_by_chance": scores["mAP_by_chance"],
    }
    write_results("many-labels", [row])


if __name__ == "__main__":
    main()
