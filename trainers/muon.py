"""The Muon optimiser (Jordan et al. 2024). torch's is bf16-only and rejects convolutions."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from trainers.worker import Worker

MOMENTUM, NEWTON_SCHULZ_STEPS = 0.9, 5
MIN_MATRIX_SIDE = 11


def is_muon_weight(weight: Tensor) -> bool:
    """Exclude vectors, per-position biases, and thin layers such as those of a level's codes."""
    return min(len(weight), weight[0].numel()) >= MIN_MATRIX_SIDE


def orthogonalise_matrix(matrix: Tensor) -> Tensor:
    """Return `matrix` with its singular values near 1, by quintic Newton-Schulz iteration."""
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(NEWTON_SCHULZ_STEPS):
        matrix = _compute_step_factor(matrix @ matrix.T) @ matrix
    return matrix


def compute_orthogonalising_factor(matrix: Tensor) -> Tensor:
    """Return the square matrix F such that `F @ matrix` equals `orthogonalise_matrix(matrix)`.

    It iterates on the Gram matrix, which amplifies rounding errors too much for TF32 on a GPU.
    """
    gram = matrix @ matrix.T
    squared_norm = gram.trace() + 1e-24
    product = factor = _compute_step_factor(gram := gram / squared_norm)
    for _ in range(NEWTON_SCHULZ_STEPS - 1):
        factor = _compute_step_factor(gram := factor @ gram @ factor)
        product = factor @ product
    return product * squared_norm.rsqrt()


def _compute_step_factor(gram: Tensor) -> Tensor:
    """Return aI + bG + cG², by which one iteration multiplies X, where G = XXᵀ is `gram`."""
    factor = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
    factor.diagonal().add_(3.4445)
    return factor


def _flatten_to_wide_matrix(tensor: Tensor) -> Tensor:
    """Flatten `tensor` in channels-last order, transposed if it has more rows than columns.

    The result is a view if `tensor` is channels-last in memory, and may be a copy otherwise.
    """
    matrix = tensor.movedim(1, -1).reshape(len(tensor), -1)
    return matrix if len(matrix) <= matrix.shape[1] else matrix.T


@contextmanager
def _edit_as_wide_matrix(weight: Tensor) -> Iterator[Tensor]:
    """Yield `weight` as a wide matrix whose in-place changes reach it in any memory format."""
    permuted = weight.movedim(1, -1)
    contiguous = permuted.contiguous()
    yield _flatten_to_wide_matrix(contiguous.movedim(-1, 1))
    if contiguous is not permuted:
        permuted.copy_(contiguous)


class Muon(torch.optim.Optimizer):
    """Update along the orthogonalised Nesterov momentum, scaled to match Adam's learning rate."""

    def __init__(
        self, weights: Iterable[nn.Parameter], lr: float, weight_decay: float, worker: Worker
    ) -> None:
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay})
        self._worker = worker

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        is_cpu = self._worker.device.type == "cpu"
        for group in self.param_groups:
            matrices = [*map(self._update_momentum, group["params"])]
            sizes = [matrix.shape for matrix in matrices]
            shapes = [(rows, rows if is_cpu else columns) for rows, columns in sizes]
            costs = [rows**2 * (columns + 16 * rows) for rows, columns in sizes]
            orthogonalise = compute_orthogonalising_factor if is_cpu else orthogonalise_matrix
            results = self._worker.map_across_workers(orthogonalise, matrices, shapes, costs)
            decay = 1 - group["lr"] * group["weight_decay"]
            for weight, matrix, result in zip(group["params"], matrices, results, strict=True):
                rate = group["lr"] * 0.2 * matrix.shape[1] ** 0.5
                with _edit_as_wide_matrix(weight) as weight_matrix:
                    if is_cpu:
                        weight_matrix.addmm_(result, matrix, beta=decay, alpha=-rate)
                    else:
                        # In a CUDA graph `rate` is a tensor, which `alpha` does not accept.
                        weight_matrix.mul_(decay).sub_(result * rate)

    def _update_momentum(self, weight: Tensor) -> Tensor:
        """Update the momentum of `weight`, and return its Nesterov direction as a wide matrix."""
        state = self.state[weight]
        if not state:
            state["momentum"] = torch.zeros_like(weight)
        assert weight.grad is not None
        state["momentum"].lerp_(weight.grad, 1 - MOMENTUM)
        return _flatten_to_wide_matrix(state["momentum"].lerp(weight.grad, 1 - MOMENTUM))
