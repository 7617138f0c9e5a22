"""Run one ONNX graph on the CPU or a GPU."""

import os
from pathlib import Path

import numpy as np

from catalog.runtime.devices import (
    INSTALL_GPU_EXTRA_HINT,
    NO_GPU_MESSAGE,
    count_visible_gpus,
    should_use_gpu,
)
from catalog.runtime.errors import UserError
from catalog.runtime.resources import get_thread_count

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

UNBATCHED_METADATA_KEY = "eyespot.one_at_a_time"
"""Marks a graph whose output for a row would depend on the other rows in its batch."""
QUANTISED_PRODUCER_NAME = "onnx.quantize"
"""The `producer_name` of an int8 graph."""
CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"
# TF32 would change the codes in their fourth digit, and the default exhaustive search for the
# fastest convolution would run again for every new batch size.
CUDA_OPTIONS = {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}
INT8_GPU_MESSAGE = "an int8 backbone runs only on a CPU. Fit with backbone.precision=fp32"


def diagnose_onnx_gpu() -> str:
    """Return the reason why ONNX Runtime cannot use a GPU, or "" if it can."""
    if not count_visible_gpus():
        return NO_GPU_MESSAGE
    if CUDA_PROVIDER not in onnxruntime.get_available_providers():
        return f"the installed ONNX Runtime is a CPU-only build. {INSTALL_GPU_EXTRA_HINT}"
    return ""


class OnnxGraph:
    """An ONNX Runtime session that runs its inputs in batches of `batch_size` to bound memory."""

    def __init__(
        self, path: Path, batch_size: int = 64, thread_count: int | None = None, device: str = "cpu"
    ) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count or get_thread_count()
        # Spin-waiting threads would compete with image decoding for the cores between calls.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(path, options, providers=[CPU_PROVIDER])
        metadata = self._session.get_modelmeta()
        is_unbatched = UNBATCHED_METADATA_KEY in metadata.custom_metadata_map
        self._batch_size, self.device = 1 if is_unbatched else batch_size, "cpu"
        int8_error = INT8_GPU_MESSAGE if metadata.producer_name == QUANTISED_PRODUCER_NAME else ""
        if should_use_gpu(device, lambda: diagnose_onnx_gpu() or int8_error):
            self._session, self.device = _create_gpu_session(path, options), "cuda"
        self.input_names: list[str] = [node.name for node in self._session.get_inputs()]
        self.output_names: list[str] = [node.name for node in self._session.get_outputs()]

    def __call__(self, *arrays: np.ndarray) -> list[np.ndarray]:
        """Return the graph's outputs in order. `arrays` must have the same non-zero length."""
        batch_outputs, batch_size = [], self._batch_size
        for start in range(0, len(arrays[0]), batch_size):
            inputs = [np.ascontiguousarray(array[start : start + batch_size]) for array in arrays]
            feed = dict(zip(self.input_names, inputs, strict=True))
            batch_outputs.append(
                self._session.run(None, feed)
                if self.device == "cpu"
                else self.run_with_io_binding(feed)
            )
        if len(batch_outputs) == 1:
            return batch_outputs[0]
        return [np.concatenate(chunks) for chunks in zip(*batch_outputs, strict=True)]

    def run_with_io_binding(self, feed: dict[str, np.ndarray]) -> list[np.ndarray]:
        """Run one batch, with one copy to the device before the run and one back after it."""
        binding = self._session.io_binding()
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        for name in self.output_names:
            binding.bind_output(name, self.device)
        binding.synchronize_inputs()
        self._session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        return binding.copy_outputs_to_cpu()


def check_gpu_kernels() -> None:
    """Run one ONNX Runtime, one cuDNN and one cuBLAS kernel. Raise UserError if any fails.

    Creating a session is not a sufficient test: it succeeds on a GPU that has no compiled kernels.
    """
    from onnx.parser import parse_model

    graph = parse_model(
        '<ir_version: 8, opset_import: ["": 17]>'
        "trial (float[1, 1, 1, 1] x) => (float[1, 1, 1, 1] y)"
        "{ a = Conv(x, x)  b = MatMul(a, x)  y = Neg(b) }"
    )
    session = _create_gpu_session(graph.SerializeToString(), onnxruntime.SessionOptions())
    try:
        [output] = session.run(None, {"x": np.full((1, 1, 1, 1), 2, np.float32)})
    except Exception as error:
        raise _make_cuda_error(str(error).strip()) from error
    if output.item() != -8:
        raise _make_cuda_error(f"a test graph returned {output.item()}, expected -8")


def _create_gpu_session(
    path: Path | bytes, options: onnxruntime.SessionOptions
) -> onnxruntime.InferenceSession:
    """Return a CUDA session. Raise UserError where ONNX Runtime would fall back to the CPU."""
    onnxruntime.preload_dlls()
    providers = [(CUDA_PROVIDER, CUDA_OPTIONS), CPU_PROVIDER]
    try:
        session = onnxruntime.InferenceSession(
            path, options, providers=providers, enable_fallback=False
        )
    except Exception as error:  # ONNX Runtime's errors have no narrower base class.
        raise _make_cuda_error(str(error).strip()) from error
    if CUDA_PROVIDER not in session.get_providers():
        raise _make_cuda_error("its CUDA libraries did not load")
    return session


def _make_cuda_error(reason: str) -> UserError:
    return UserError(
        f"ONNX Runtime could not start on the GPU: {reason}. It needs free GPU memory, and CUDA 13 "
        "with driver 580 or later. Check `nvidia-smi`, or use --device cpu."
    )
