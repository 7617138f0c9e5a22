"""Replay a training step as one CUDA graph, so that Python does not limit its speed."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.optim import Optimizer

type TensorDict = dict[str, Tensor]

WARMUP_STEP_COUNT = 3
"""Steps that run before the capture, to create optimiser state and select cuDNN's algorithms."""


class CudaGraphStep:
    """Calls `update` for the first steps, and then replays a recording of its kernels.

    `update` must take inputs of constant shapes and never wait for the GPU. The recording refers to
    the optimisers' state tensors, so loading a checkpoint requires a new instance.
    """

    def __init__(
        self, update: Callable[[TensorDict], TensorDict], optimisers: Iterable[Optimizer]
    ) -> None:
        self._update = update
        self._groups = [group for optimiser in optimisers for group in optimiser.param_groups]
        self._rates = [torch.zeros((), device="cuda") for _ in self._groups]
        self._stream, self._graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        self._inputs: TensorDict = {}
        self._outputs: TensorDict = {}
        self._step_count = 0

    def __call__(self, inputs: TensorDict) -> TensorDict:
        """Run one step. The next call overwrites the returned tensors."""
        self._step_count += 1
        if self._step_count <= WARMUP_STEP_COUNT:
            return self._run_on_capture_stream(inputs)
        if not self._outputs:
            self._capture_graph(inputs)
        for name, values in inputs.items():
            self._inputs[name].copy_(values)
        for rate, group in zip(self._rates, self._groups, strict=True):
            rate.fill_(group["lr"])
        self._graph.replay()
        return self._outputs

    def _run_on_capture_stream(self, inputs: TensorDict) -> TensorDict:
        """Run `update` on the capture's stream, to which autograd binds each gradient."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            outputs = self._update(inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        return outputs

    def _capture_graph(self, inputs: TensorDict) -> None:
        """Record `update`, with the learning rates as tensors, which a replay reads again."""
        self._inputs = {name: values.clone() for name, values in inputs.items()}
        originals = [dict(group) for group in self._groups]
        for rate, group in zip(self._rates, self._groups, strict=True):
            group.update(lr=rate, capturable=True)
        with torch.cuda.graph(self._graph, stream=self._stream):
            self._outputs = self._update(self._inputs)
        for original, group in zip(originals, self._groups, strict=True):
            group.update({"capturable": False} | original)
