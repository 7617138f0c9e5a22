"""Check that exported ONNX graphs match torch, and that int8 graphs stay close to fp32."""

from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from catalog.runtime.errors import UserError
from index.templates import l2_normalise
from serving.model.inference.graph import OnnxGraph
from serving.model.inference.quantisation import quantise_graph
from trainers.onnx_export import get_probe_path

PARITY_TOLERANCE = 1e-4
CALIBRATION_SAMPLE_COUNT, MIN_INT8_COSINE = 32, 0.9


def check_onnx_parity(path: Path) -> float:
    """Return the largest difference between ONNX and torch on the probe saved at export.

    Differences are relative if the largest expected magnitude exceeds 1. The first row is also run
    alone, to check that the batch axis is dynamic. Raise RuntimeError above PARITY_TOLERANCE.
    """
    graph, probe = OnnxGraph(path), load_file(get_probe_path(path))
    max_difference = 0.0
    for rows in (slice(None), slice(1)):
        outputs = graph(*(probe[name][rows] for name in graph.input_names))
        for name, actual in zip(graph.output_names, outputs, strict=True):
            expected = probe[name][rows]
            if name == "rgba":
                # Premultiply: near alpha 0 the colour is a ratio of rounding errors, and invisible.
                actual, expected = actual * actual[..., 3:], expected * expected[..., 3:]
            difference = float(np.abs(actual - expected).max() / max(1, np.abs(expected).max()))
            if not difference <= PARITY_TOLERANCE:
                raise RuntimeError(f"{path.name} differs from torch by {difference:.1e} in {name}.")
            max_difference = max(max_difference, difference)
    return max_difference


def quantise_and_validate(path: Path, inputs: np.ndarray, rows: np.ndarray) -> float:
    """Quantise the graph at `path` to int8, and return its mean cosine similarity to fp32.

    One sample of `inputs[rows]`, (n, h, w, 3) images or token ids, calibrates the ranges. A second,
    disjoint if there are enough rows, is compared. Raise UserError below MIN_INT8_COSINE.
    """
    order = np.random.default_rng(0).permutation(rows)
    test_inputs = inputs[order[-CALIBRATION_SAMPLE_COUNT:]]
    fp32_features = OnnxGraph(path, 1)(test_inputs)[0]
    quantise_graph(path, inputs[order[:CALIBRATION_SAMPLE_COUNT]])
    int8_features = OnnxGraph(path, 1)(test_inputs)[0]
    similarity = float(np.vecdot(l2_normalise(fp32_features), l2_normalise(int8_features)).mean())
    if not similarity >= MIN_INT8_COSINE:
        raise UserError(
            f"The backbone's int8 features have a cosine similarity of only {similarity:.2f} with "
            f"its fp32 features (minimum {MIN_INT8_COSINE}). Set backbone.precision=fp32."
        )
    return similarity
