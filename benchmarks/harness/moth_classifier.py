"""An independent CNN that predicts a procedural moth's labels and shape factors."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from catalog.synthetic.moths import FACTOR_NAMES, derive_labels, render_specimen, sample_factors
from serving.model.model import Model

SHAPE_FACTORS = ("span", "hindwing", "patch_place", "patch_size")
"""The continuous factors that are visible in every moth, regardless of its labels."""
STEPS, BATCH_SIZE = 1000, 32


@dataclass(frozen=True)
class MothDataset:
    images: np.ndarray
    """(n, h, w, 3), preprocessed by the model."""
    labels: dict[str, np.ndarray]
    """(n,) label names for each column."""
    shape_factors: np.ndarray
    """(n, len(SHAPE_FACTORS))"""


def generate_moth_dataset(model: Model, count: int, seed: int) -> MothDataset:
    """Render `count` random moths and return them with their ground truth."""
    factors = sample_factors(count, seed)
    rows = [derive_labels(moth_factors) for moth_factors in factors]
    return MothDataset(
        model.prepare([render_specimen(moth_factors) for moth_factors in factors]),
        {column: np.array([row[column] for row in rows]) for column in rows[0]},
        factors[:, [FACTOR_NAMES.index(name) for name in SHAPE_FACTORS]],
    )


class MothClassifier:
    """A CNN that is trained on `moths` at construction."""

    def __init__(self, moths: MothDataset) -> None:
        torch.manual_seed(0)
        encodings = {
            column: np.unique(names, return_inverse=True) for column, names in moths.labels.items()
        }
        self.classes = {column: names for column, (names, _) in encodings.items()}
        self.output_sizes = [*map(len, self.classes.values()), len(SHAPE_FACTORS)]
        layers = [
            layer
            for in_channels, out_channels in ((3, 16), (16, 32), (32, 32))
            for layer in (
                nn.Conv2d(in_channels, out_channels, 3, 2, 1),
                nn.BatchNorm2d(out_channels),
                nn.ReLU(),
            )
        ]
        head = [nn.Flatten(), nn.LazyLinear(128), nn.ReLU(), nn.Linear(128, sum(self.output_sizes))]
        self.network = nn.Sequential(*layers, *head)
        self._run_network(moths.images[:2])
        optimiser = torch.optim.AdamW(self.network.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=STEPS)
        for rows in np.random.default_rng(0).integers(
            len(moths.shape_factors), size=(STEPS, BATCH_SIZE)
        ):
            *logits, shape_factors = self._run_network(moths.images[rows])
            loss = 30 * functional.mse_loss(
                shape_factors, torch.from_numpy(moths.shape_factors[rows]).float()
            )
            for column_logits, (_, class_indices) in zip(logits, encodings.values(), strict=True):
                loss += functional.cross_entropy(
                    column_logits, torch.from_numpy(class_indices[rows])
                )
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
        self.network.eval().requires_grad_(False)

    def _run_network(self, images: np.ndarray) -> tuple[torch.Tensor, ...]:
        return self.network(torch.from_numpy(images).permute(0, 3, 1, 2)).split(
            self.output_sizes, 1
        )

    def __call__(self, images: np.ndarray) -> MothDataset:
        """Return `images` with their predicted labels and shape factors."""
        *logits, shape_factors = (output.numpy() for output in self._run_network(images))
        pairs = zip(self.classes.items(), logits, strict=True)
        return MothDataset(
            images,
            {column: names[scores.argmax(1)] for (column, names), scores in pairs},
            shape_factors,
        )
