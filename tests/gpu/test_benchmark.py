"""The training benchmark's channels-first baseline, at the sizes of `--short`."""

import torch
from torch.nn.utils import parameters_to_vector

from benchmarks.speed.gpu import BaselineWorker, get_method_factories
from trainers.images import Canvas
from trainers.worker import Worker


def get_muon_convolution_weights(method):
    weights = method.optimisers["muon"].param_groups[0]["params"]
    return [weight for weight in weights if weight.ndim == 4 and weight.shape[-1] > 1]


def copy_to_vector(weights):
    return parameters_to_vector(weight.detach().contiguous() for weight in weights)


def test_channels_first_baseline_matches_channels_last_muon_updates(device):
    worker, updates = Worker.for_current_process("fp32", device), []
    create_method = get_method_factories(short=True)["ladder on an atlas"]
    for contender in (BaselineWorker(worker.device, uses_bf16=False), worker):
        method = create_method(contender, Canvas(32, 32, is_opaque=False))
        weights = get_muon_convolution_weights(method)
        assert {weight.is_contiguous() for weight in weights} == {contender is not worker}
        initial, generator = copy_to_vector(weights), torch.Generator().manual_seed(0)
        for _ in range(2):
            method.train_step(generator)
        updates.append(copy_to_vector(weights) - initial)
    assert torch.cosine_similarity(*updates, dim=0) > 0.99
