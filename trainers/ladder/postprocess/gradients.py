"""Export the encoder's gradient to ONNX, so that attribution does not need torch."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from catalog.codes import CODES_PER_LEVEL, LEVEL_COUNT
from trainers.onnx_export import export_onnx, get_probe_path

aten = torch.ops.aten
IntPair = Sequence[int]


def export_gradient(encoder: nn.Module, examples: np.ndarray, path: Path) -> None:
    """Write the graph from pixels (1, h, w, 3), weights (1, 4, 10) to ∂(weights · codes)/∂pixels.

    `encoder` maps (n, 3, h, w) to (n, 4, 10) and has frozen weights. `examples` are (n, h, w, 3)
    float32. The batch size is 1, because autograd is traced with static shapes.

    No probe file is kept for a parity check, because the gradient jumps wherever rounding moves a
    ReLU's input across zero. The report checks the attributions' completeness instead.
    """

    def compute_gradient(pixels: Tensor, weights: Tensor) -> Tensor:
        with torch.enable_grad():
            pixels = pixels.detach().requires_grad_()
            codes = encoder(pixels.permute(0, 3, 1, 2).contiguous())
            return torch.autograd.grad(codes, pixels, weights)[0]

    encoder.eval()
    inputs = {
        "pixels": examples[:1],
        "weights": np.ones((1, LEVEL_COUNT, CODES_PER_LEVEL), np.float32),
    }
    graph = make_fx(compute_gradient, _DECOMPOSITIONS)(*map(torch.from_numpy, inputs.values()))
    export_onnx(graph, inputs, ["gradient"], path, dynamic_shapes=({}, {}))
    get_probe_path(path).unlink()


def _decompose_convolution_backward(
    grad: Tensor,
    inputs: Tensor,
    weight: Tensor,
    bias_sizes: object,
    stride: IntPair,
    padding: IntPair,
    dilation: IntPair,
    transposed: bool,
    output_padding: IntPair,
    groups: int,
    output_mask: Sequence[bool],
) -> tuple[Tensor, None, None]:
    assert not transposed and not any(output_mask[1:])
    input_grad = functional.conv_transpose2d(grad, weight, None, stride, 0, 0, groups, dilation)
    return _crop_to_input(input_grad, inputs, padding), None, None


def _decompose_avg_pool_backward(
    grad: Tensor,
    inputs: Tensor,
    kernel: IntPair,
    stride: IntPair,
    padding: IntPair,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Tensor:
    stride, counts = stride or kernel, []
    for axis in (0, -1):
        starts = torch.arange(grad.shape[2:][axis], dtype=grad.dtype) * stride[axis] - padding[axis]
        margin = padding[axis] if count_include_pad else 0
        ends = (starts + kernel[axis]).clamp(max=inputs.shape[2:][axis] + margin)
        counts.append(ends - starts.clamp(min=-margin))
    scaled_grad = grad / (divisor or torch.outer(*counts))
    ones = torch.ones(grad.shape[1], 1, kernel[0], kernel[-1])
    input_grad = functional.conv_transpose2d(scaled_grad, ones, None, stride, groups=len(ones))
    return _crop_to_input(input_grad, inputs, padding)


def _crop_to_input(input_grad: Tensor, inputs: Tensor, padding: IntPair) -> Tensor:
    """Crop the padding from `input_grad`, and zero-fill the inputs that no window covered."""
    (top, left), (height, width) = (padding[0], padding[-1]), inputs.shape[2:]
    bottom, right = top + height - input_grad.shape[2], left + width - input_grad.shape[3]
    return functional.pad(input_grad, (-left, right, -top, bottom))


def _decompose_batch_norm_backward(
    grad: Tensor,
    inputs: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    *other_args: Any,
) -> tuple[Tensor, None, None]:
    *_, epsilon, _ = other_args
    scale = (variance + epsilon).rsqrt() * (1 if weight is None else weight)
    return grad * scale.reshape(-1, *[1] * (grad.ndim - 2)), None, None


def _decompose_batch_norm(
    inputs: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *other_args: Any
) -> tuple[Tensor, Tensor, Tensor]:
    scale, shape = weight * (variance + other_args[-1]).rsqrt(), (-1, *[1] * (inputs.ndim - 2))
    return inputs * scale.reshape(shape) + (bias - mean * scale).reshape(shape), mean, variance


def _decompose_leaky_relu_backward(
    grad: Tensor, inputs: Tensor, slope: float, is_result: bool
) -> Tensor:
    return torch.where(inputs > 0, grad, grad * slope)


def _decompose_silu_backward(grad: Tensor, inputs: Tensor) -> Tensor:
    sigmoid = inputs.sigmoid()
    return grad * sigmoid * (1 + inputs * (1 - sigmoid))


# ONNX has no backward or ATen-internal operators, so they are decomposed into forward ones.
_DECOMPOSITIONS: dict[Any, Callable] = {
    aten.convolution_backward.default: _decompose_convolution_backward,
    aten.avg_pool2d_backward.default: _decompose_avg_pool_backward,
    aten.native_batch_norm_backward.default: _decompose_batch_norm_backward,
    aten.native_batch_norm.default: _decompose_batch_norm,
    aten.leaky_relu_backward.default: _decompose_leaky_relu_backward,
    aten.silu_backward.default: _decompose_silu_backward,
    aten.threshold_backward.default: lambda grad, inputs, threshold: grad * (inputs > threshold),
    aten.sigmoid_backward.default: lambda grad, outputs: grad * outputs * (1 - outputs),
    aten._unsafe_view.default: torch.reshape,
}
