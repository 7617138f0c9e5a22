"""Train the mark network on augmented crops of a few photographs, and export it."""

import math
from collections.abc import Sequence
from itertools import count
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from catalog.runtime.progress import Progress
from trainers.marks.network import MarkNetwork
from trainers.onnx_export import export_onnx
from trainers.simple_loop import train_network

TRAINING_STEPS, BATCH_SIZE, CROP_SIDE, LEARNING_RATE = 1600, 9, 64, 8e-3
HARD_MINING_ROUNDS = 12
COLOUR_CHANNEL_COUNT, BODY_CHANNEL_INDEX = 3, 3
"""An input has its colour channels first, then the body mask, then any priors from the atlas."""
MarkExample = tuple[np.ndarray, np.ndarray, np.ndarray]
"""The (c, h, w) input, the (k, h, w) targets in 0..1, and their (k, h, w) loss weights."""


def train_mark_network(
    examples: Sequence[MarkExample], steps: int, progress: Progress
) -> MarkNetwork:
    """Train for `steps` steps on cross-entropy and Dice loss, with hard example mining."""
    input_count, output_count = len(examples[0][0]), len(examples[0][1])
    stacks = [torch.from_numpy(np.concatenate(item, dtype=np.float32)) for item in examples]
    pools = [_find_crop_centres(*item) for item in examples]
    step_counter = count(1)

    def compute_loss() -> Tensor:
        if next(step_counter) % max(1, steps // HARD_MINING_ROUNDS) == 0:
            for example, pool in zip(examples, pools, strict=True):
                errors = _find_hard_examples(network, *example)
                pool[-1] = errors if len(errors) else pool[0]
        rows = torch.randint(len(stacks), (BATCH_SIZE,)).tolist()
        batch = torch.cat(
            [_sample_crop(stacks[row], pools[row][n % 3]) for n, row in enumerate(rows)]
        )
        inputs, targets, weights = batch.split([input_count, output_count, output_count], 1)
        logits = network(_augment_inputs(inputs).contiguous(memory_format=torch.channels_last))
        entropy = functional.binary_cross_entropy_with_logits(logits, targets, weights)
        predicted, expected = (
            (item * weights).transpose(0, 1).flatten(1) for item in (logits.sigmoid(), targets)
        )
        dice = (2 * (predicted * expected).sum(1) + 1) / (predicted.sum(1) + expected.sum(1) + 1)
        return entropy + 0.2 * (1 - dice.mean())

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = MarkNetwork(input_count, output_count).to(memory_format=torch.channels_last)
        train_network(
            network, compute_loss, LEARNING_RATE, steps, "Training the mark network", progress
        )
    return network.eval()


def export_mark_network(network: MarkNetwork, example: MarkExample, path: Path) -> None:
    """Write `network` to `path` as an ONNX graph with variable height and width."""
    planes = {"planes": example[0][None]}
    export_onnx(network, planes, ["logits"], path, ({2: "height", 3: "width"},))


def _find_crop_centres(
    inputs: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> list[Tensor]:
    """Return three pools of crop centres: in marks, any supervised pixel, and hard examples.

    The third equals the second until hard example mining replaces it.
    """
    supervised = weights.any(0) & (
        inputs[BODY_CHANNEL_INDEX] >= inputs[BODY_CHANNEL_INDEX].max() / 2
    )
    in_mark = targets.max(0) > 0.5
    all_points = _find_points(supervised | in_mark)
    return [_find_points(in_mark) if in_mark.any() else all_points, all_points, all_points]


def _find_hard_examples(
    network: MarkNetwork, inputs: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> Tensor:
    """Return the points that `network` misclassifies, which random crops would seldom include."""
    with torch.no_grad():
        predicted = network.eval()(torch.from_numpy(inputs[None]))[0].sigmoid().numpy()
    network.train()
    return _find_points(
        ndimage.binary_erosion((np.abs(predicted - targets) * weights > 0.3).any(0))
    )


def _find_points(mask: np.ndarray) -> Tensor:
    """Return the (n, 2) x and y of the true pixels of `mask`."""
    return torch.from_numpy(np.argwhere(mask)[:, ::-1].astype(np.float32))


def _sample_crop(stack: Tensor, centres: Tensor) -> Tensor:
    """Return a (1, c, CROP_SIDE, CROP_SIDE) crop, randomly rotated, mirrored and stretched."""

    def sample_rotation() -> Tensor:
        angle = float(torch.rand(())) * 2 * math.pi
        return torch.tensor(
            [[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]]
        )

    stretch = torch.exp(0.15 * torch.randn(2) + 0.1 * torch.randn(1))
    stretch[0] *= 1 if torch.rand(()) < 0.5 else -1
    size = torch.tensor([stack.shape[2], stack.shape[1]])
    centre = centres[torch.randint(len(centres), ())] + CROP_SIDE * 0.6 * (torch.rand(2) - 0.5)
    linear = sample_rotation() * stretch @ sample_rotation() * CROP_SIDE / size[:, None]
    affine = torch.column_stack([linear, 2 * centre / size - 1])
    grid = functional.affine_grid(affine[None], [1, 1, CROP_SIDE, CROP_SIDE], align_corners=False)
    return functional.grid_sample(stack[None], grid, align_corners=False)


def _augment_inputs(inputs: Tensor) -> Tensor:
    """Randomise sharpness, colour and noise, and shift the atlas's priors by up to 2 pixels."""
    colours, body, priors = inputs.split(
        [COLOUR_CHANNEL_COUNT, 1, inputs.shape[1] - COLOUR_CHANNEL_COUNT - 1], 1
    )

    def draw_noise(channels: int = 1) -> Tensor:
        return torch.randn(len(inputs), channels, 1, 1)

    blurred = functional.avg_pool2d(colours, 3, 1, 1)
    colours = blurred + (colours - blurred) * (1 + 0.6 * draw_noise()).clamp(0)
    grey = colours.mean(1, keepdim=True)
    colours = (grey + (colours - grey) * torch.exp(0.3 * draw_noise())) * torch.exp(
        0.25 * draw_noise()
    )
    noise = 0.08 * draw_noise() * torch.randn_like(grey)
    colours = colours + body * (
        0.15 * draw_noise() + 0.06 * draw_noise(COLOUR_CHANNEL_COUNT) + noise
    )
    return torch.cat([colours, body, priors.roll(torch.randint(-2, 3, (2,)).tolist(), (2, 3))], 1)
