"""Export a network to ONNX, with torch's outputs for the parity check."""

import logging
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn

from catalog.runtime.atomic import write_arrays, write_atomically


def export_onnx(
    network: nn.Module,
    inputs: dict[str, np.ndarray],
    output_names: Sequence[str],
    path: Path,
    dynamic_shapes: tuple[dict[int, str], ...] | None = None,
) -> None:
    """Write `network` to `path`, and the example `inputs` and their outputs to its probe file.

    `dynamic_shapes` names each input's dynamic axes. By default only the batch axis is dynamic,
    which requires a batch of at least two examples.
    """
    network = network.cpu().eval()
    examples = tuple(torch.from_numpy(np.array(array)) for array in inputs.values())
    with torch.no_grad():
        expected = network(*examples)
    expected = expected if isinstance(expected, tuple) else (expected,)
    for logger_name in ("torch.onnx", "onnxscript"):
        logging.getLogger(logger_name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            network,
            examples,
            input_names=[*inputs],
            output_names=[*output_names],
            dynamic_shapes=dynamic_shapes or tuple({0: "batch"} for _ in inputs),
            external_data=False,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    # The exporter records each node's Python stack trace, which contains local paths.
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        del part.metadata_props[:]
    with write_atomically(path) as temporary_path:
        onnx.save(model, temporary_path)
    probe = inputs | {
        name: output.numpy() for name, output in zip(output_names, expected, strict=True)
    }
    write_arrays(get_probe_path(path), probe)


def get_probe_path(graph_path: Path) -> Path:
    """Return the path of the example inputs and outputs that check the graph at `graph_path`."""
    return graph_path.with_suffix(".probe.safetensors")
