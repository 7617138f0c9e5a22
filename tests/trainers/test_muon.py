"""Tests of the Muon optimiser against a singular value decomposition."""

from itertools import product

import pytest
import torch
from torch import nn

from trainers.checkpoints import restore_checkpoint, save_checkpoint
from trainers.muon import Muon, compute_orthogonalising_factor, orthogonalise_matrix
from trainers.worker import Worker


def orthogonalise_by_svd(matrix):
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


@pytest.mark.parametrize("shape", [(64, 600), (48, 48)])
@pytest.mark.parametrize("rank", [1, 8, 48])
def test_both_forms_apply_polynomial_to_singular_values(shape, rank):
    generator = torch.Generator().manual_seed(0)
    left, right = (torch.randn(side, rank, generator=generator) for side in shape)
    matrix = left * 0.8 ** torch.arange(rank) @ right.T
    expected = orthogonalise_by_svd(matrix)
    for actual in (orthogonalise_matrix(matrix), compute_orthogonalising_factor(matrix) @ matrix):
        assert (actual - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("shape", [(8, 40), (40, 8), (8, 4, 3, 3), (40, 2, 2, 2), (8, 40, 1, 1)])
def test_weight_of_any_shape_steps_along_polar_factor(shape):
    initial, gradient = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    worker, network = Worker.for_current_process("fp32", "cpu"), nn.ParameterList([initial.clone()])
    worker.move_network(network)
    network[0].grad = gradient
    Muon(network, 0.5, 0.1, worker).step()
    matrix = gradient.flatten(1)
    step = orthogonalise_by_svd(matrix).view(shape).float() * 0.2 * max(matrix.shape) ** 0.5
    torch.testing.assert_close(network[0].data, 0.95 * initial - 0.5 * step, atol=1e-3, rtol=0)


def test_second_step_uses_nesterov_momentum():
    first, second = torch.randn(2, 8, 40, generator=torch.Generator().manual_seed(0))
    weight = nn.Parameter(torch.zeros(8, 40))
    optimiser = Muon([weight], 1, 0, Worker.for_current_process("fp32", "cpu"))
    for weight.grad in (first, second):
        weight.data.zero_()
        optimiser.step()
    lookahead = second + 0.9 * (second + 0.9 * first)
    expected = -0.2 * 40**0.5 * orthogonalise_by_svd(lookahead).float()
    torch.testing.assert_close(weight.data, expected, atol=1e-3, rtol=0)


MEMORY_FORMATS = [torch.contiguous_format, torch.channels_last]
CONVOLUTION_SHAPES = [(8, 4, 3, 3), (40, 2, 2, 2), (8, 40, 1, 1)]


def create_optimiser(initial_weight, memory_format):
    network = nn.ParameterList([initial_weight.clone(memory_format=memory_format)])
    return network, Muon(network, 0.5, 0.1, Worker.for_current_process("fp32", "cpu"))


def apply_gradients(network, optimiser, gradients):
    for gradient in gradients:
        network[0].grad = gradient
        optimiser.step()
    return network[0].data


@pytest.mark.parametrize("shape", CONVOLUTION_SHAPES)
def test_update_is_independent_of_weight_gradient_and_momentum_memory_formats(shape):
    initial, first, second = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    expected = apply_gradients(*create_optimiser(initial, torch.channels_last), [first, second])
    for weight_format, gradient_format, momentum_format in product(MEMORY_FORMATS, repeat=3):
        network, optimiser = create_optimiser(initial, weight_format)
        strides = network[0].stride()
        apply_gradients(network, optimiser, [first.clone(memory_format=gradient_format)])
        state = optimiser.state[network[0]]
        state["momentum"] = state["momentum"].clone(memory_format=momentum_format)
        actual = apply_gradients(network, optimiser, [second.clone(memory_format=gradient_format)])
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
        assert actual.stride() == strides


@pytest.mark.parametrize("saved_format", MEMORY_FORMATS, ids=str)
@pytest.mark.parametrize("restored_format", MEMORY_FORMATS, ids=str)
def test_checkpoint_resumes_in_any_memory_format(saved_format, restored_format, tmp_path):
    initial, first, second = torch.randn(3, 8, 4, 3, 3, generator=torch.Generator().manual_seed(0))
    network, optimiser = create_optimiser(initial, saved_format)
    apply_gradients(network, optimiser, [first])
    save_checkpoint(tmp_path / "checkpoint", network, {"muon": optimiser}, 1, 0)
    expected = apply_gradients(network, optimiser, [second])

    network, optimiser = create_optimiser(torch.zeros_like(initial), restored_format)
    restore_checkpoint(tmp_path / "checkpoint", network, {"muon": optimiser})
    actual = apply_gradients(network, optimiser, [second])
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
