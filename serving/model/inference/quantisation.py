"""Quantise a backbone's ONNX graph to int8."""

import logging
from pathlib import Path

import numpy as np
import onnx

from catalog.runtime.atomic import write_atomically
from serving.model.inference.graph import UNBATCHED_METADATA_KEY

# isort: split
# Imported after `graph`, which disables telemetry before ONNX Runtime first loads.
from onnxruntime import quantization

# reduce_range limits weights to 7 bits: without VNNI, x86 saturates sums of two 8-bit products.
_OPTIONS = {"weight_type": quantization.QuantType.QInt8, "per_channel": True, "reduce_range": True}


class _CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self, input_name: str, images: np.ndarray) -> None:
        self._batches = ({input_name: np.array(image[None])} for image in images)

    def get_next(self) -> dict | None:
        return next(self._batches, None)


def quantise_graph(path: Path, calibration_images: np.ndarray) -> None:
    """Replace the graph at `path` with an int8 version.

    A convolutional network is quantised statically, with activation ranges from the (n, h, w, 3)
    `calibration_images`. A transformer is quantised dynamically, as its ranges vary between images.
    """
    model = onnx.load(path)
    del model.graph.value_info[:]
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with write_atomically(path) as temporary_path:
            if any(node.op_type == "MatMul" for node in model.graph.node):
                model.metadata_props.add(key=UNBATCHED_METADATA_KEY, value="true")
                quantization.quantize_dynamic(model, temporary_path, ["MatMul"], **_OPTIONS)
            else:
                quantization.quantize_static(
                    model,
                    temporary_path,
                    _CalibrationReader(model.graph.input[0].name, calibration_images),
                    quantization.QuantFormat.QOperator,
                    ["Conv", "Relu", "Add", "MaxPool"],
                    activation_type=quantization.QuantType.QUInt8,
                    **_OPTIONS,
                )
    finally:
        logging.disable(previous_level)
