"""The Fisher critics of Eq. 2 in closed form, for a frozen backbone.

A linear critic f(x) = w·x maximises w·(a mean_e − b mean_c) under the constraint
wᵀ ½(a M_e + b M_c) w = 1, where M is a side's second moment. Subscripts e and c denote the
environment and the class. The weights a and b are 1, or with weighted averaging each side's
fraction of the images. Because the last element of x is 1, w is a constant plus a multiple of the
u that solves ½(a M_e + b M_c) u = mean_e − mean_c.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from catalog.labels.label_matrix import LabelMatrix
from index.templates import Critics
from trainers.wdvec.fisher import convert_to_distance_maps
from trainers.wdvec.masks import CriticMasks
from trainers.wdvec.settings import TemplateSettings
from trainers.wdvec.whitening import Whitening, fit_whitening, iter_row_chunks

CLASS_BATCH_SIZE = 96
MAX_COMPARED_CLASSES = 128

MomentFactors = list[Tensor]
"""Matrices whose product is the (k, k) sum of x xᵀ over a class. Its last row is the sum of x."""


def fit_critics(
    features: np.ndarray,
    labels: LabelMatrix,
    rows: np.ndarray,
    environments: np.ndarray,
    settings: TemplateSettings,
) -> Critics:
    """Fit critics on `rows` of the (n, d) float32 `features`, which are read in chunks.

    `environments` is (classes + 1, environments) bool, from `select_environments`.
    """
    whitening = fit_whitening(features, rows, settings)
    masks = CriticMasks(labels, environments, settings.mask == "count")
    classes = np.arange(len(labels.names))
    affine = np.zeros((len(classes), environments.shape[1], len(whitening.ridge)), np.float32)
    templates = np.zeros(affine.shape[:2], np.float32)
    sums = _MomentSums(features, whitening, masks)
    for class_batch, *solution in _iter_solutions(sums, rows, classes, settings):
        affine[class_batch], templates[class_batch] = solution
    return Critics(whitening.mean, whitening.basis, affine, templates, whitening.scale)


def compute_class_distances(
    features: np.ndarray, labels: LabelMatrix, rows: np.ndarray, settings: TemplateSettings
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (m,) most frequent classes and their (m, m) distances, NaN where undefined.

    These are the templates at R = 1 (Table A5). Averaging is non-weighted, so that a distance does
    not depend on the sizes of the two classes.
    """
    counts = labels.present[rows].sum(0)
    classes = np.sort(np.argsort(-counts, kind="stable")[:MAX_COMPARED_CLASSES])
    classes = classes[counts[classes] > 0]
    masks = CriticMasks(labels, np.arange(len(counts) + 1)[:, None] == classes, False)
    sums = _MomentSums(features, fit_whitening(features, rows, settings), masks)
    non_weighted = settings.model_copy(update={"averaging": "non-weighted"})
    distances = np.zeros((len(classes),) * 2, np.float32)
    for class_batch, _, templates in _iter_solutions(sums, rows, classes, non_weighted):
        distances[np.searchsorted(classes, class_batch)] = templates
    # A distance is undefined if no image of one class has a known value in the other's column.
    is_known = labels.known[rows][:, labels.column_indices[classes]]
    defined = (labels.present[rows][:, classes].T @ is_known).astype(bool).astype(np.float32)
    with np.errstate(invalid="ignore"):
        return classes, (distances + distances.T) / (defined + defined.T)


@dataclass(frozen=True)
class _MomentSums:
    """The critics' sufficient statistics, each accumulated over chunks of images."""

    features: np.ndarray
    whitening: Whitening
    masks: CriticMasks

    def sum_environments(self, rows: np.ndarray) -> Tensor:
        """Return the (environments, k, k) sums of x xᵀ over `rows`."""
        size = len(self.whitening.ridge)
        sums = np.zeros((self.masks.environments.shape[1], size, size), np.float32)
        for chunk in iter_row_chunks(rows):
            block = self.whitening(self.features[chunk])
            block_gram = block.T @ block
            mask = self.masks.compute_environment_mask(chunk)
            for total, weights in zip(sums, mask.T, strict=True):
                if not self.masks.uses_counts and weights.mean() > 0.5:
                    outside = block[weights == 0]
                    total += block_gram - outside.T @ outside
                else:
                    inside = block[weights > 0] * np.sqrt(weights[weights > 0, None])
                    total += inside.T @ inside
        return torch.from_numpy(sums)

    def sum_class(self, rows: np.ndarray) -> MomentFactors:
        """Return the sum of x xᵀ over `rows`, as factors Xᵀ and X where those multiply faster."""
        if 2 * len(rows) < len(self.whitening.ridge):
            block = torch.from_numpy(self.whitening(self.features[rows]))
            return [block.T, block]
        blocks = (self.whitening(self.features[chunk]) for chunk in iter_row_chunks(rows))
        return [torch.from_numpy(reduce(np.add, (block.T @ block for block in blocks)))]


def _iter_solutions(
    sums: _MomentSums, rows: np.ndarray, classes: np.ndarray, settings: TemplateSettings
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield (class indices, their `Critics.affine`, their `Critics.templates`) in batches."""
    labels, ridge = sums.masks.labels, torch.from_numpy(sums.whitening.ridge)
    members = labels.present[rows].T.tocsr()
    # Columns that are known for the same images share their environment sums.
    column_groups: dict[bytes, list[int]] = {}
    for column, is_known in enumerate(labels.known[rows].T):
        column_groups.setdefault(np.packbits(is_known).tobytes(), []).append(column)
    total_sums = sums.sum_environments(rows) if len(column_groups) > 2 else None
    for columns in column_groups.values():
        is_known = labels.known[rows, columns[0]]
        if not len(group_classes := classes[np.isin(labels.column_indices[classes], columns)]):
            continue
        if total_sums is not None and is_known.mean() > 0.5:
            environment_sums = sums.sum_environments(rows[~is_known]).neg_().add_(total_sums)
        else:
            environment_sums = sums.sum_environments(rows[is_known])
        image_count = max(1, int(is_known.sum())) if settings.averaging == "weighted" else None
        for class_batch in iter_row_chunks(group_classes, CLASS_BATCH_SIZE):
            class_sums = [
                sums.sum_class(rows[members[[label]].nonzero()[1]]) for label in class_batch
            ]
            affine, templates = solve_critics(
                class_sums, environment_sums, ridge, image_count, settings.iterations
            )
            yield class_batch, affine.numpy(), templates.numpy()


def solve_critics(
    class_moments: list[MomentFactors],
    environment_moments: Tensor,
    ridge: Tensor,
    image_count: int | None,
    iteration_count: int,
) -> tuple[Tensor, Tensor]:
    """Return (c, e, k) affine maps to d(s) and (c, e) templates, by batched conjugate gradients.

    `class_moments` has one entry per class, `environment_moments` holds (e, k, k) sums of x xᵀ, and
    `ridge` is (k,). With weighted averaging, every sum is divided by `image_count`; None divides
    each by its side's count.
    """
    class_sums = [reduce(torch.matmul, factors, first[-1]) for first, *factors in class_moments]
    sum_c, sum_e = torch.stack(class_sums)[:, None], environment_moments[None, :, -1]
    count_c, count_e = sum_c[..., -1:].clamp(min=1), sum_e[..., -1:].clamp(min=1)
    scale_c = 0.5 / (torch.full_like(count_c, image_count) if image_count else count_c)
    scale_e = 0.5 / (torch.full_like(count_e, image_count) if image_count else count_e)
    a, b = 2 * scale_e * count_e, 2 * scale_c * count_c

    def apply_system(vectors: Tensor) -> Tensor:
        pairs = zip(vectors, class_moments, strict=True)
        product = torch.stack([reduce(torch.matmul, factors, vector) for vector, factors in pairs])
        product_e = torch.bmm(vectors.transpose(0, 1), environment_moments).transpose(0, 1)
        return product.mul_(scale_c).addcmul_(product_e, scale_e).addcmul_(vectors, ridge)

    def compute_dot(left: Tensor, right: Tensor) -> Tensor:
        return torch.linalg.vecdot(left, right)[..., None]

    mean_difference = sum_e / count_e - sum_c / count_c
    # The distance is 0 if either side has no images, or if the means differ only by rounding.
    has_images = (sum_c[..., -1:] > 0) & (sum_e[..., -1:] > 0)
    mean_difference *= has_images & (compute_dot(mean_difference, mean_difference) > 1e-8)
    diagonal = (a + b) / 2 * (1 - ridge) + ridge
    solution, residual = torch.zeros_like(mean_difference), mean_difference.clone()
    direction = mean_difference / diagonal
    rz = compute_dot(residual, direction)
    for _ in range(iteration_count):
        product = apply_system(direction)
        alpha = rz / compute_dot(direction, product).clamp(min=1e-20)
        solution.addcmul_(alpha, direction)
        z = torch.div(residual.addcmul_(alpha, product, value=-1), diagonal, out=product)
        rz, previous_rz = compute_dot(residual, z), rz
        direction = z.addcmul_(rz / previous_rz.clamp(min=1e-20), direction)
    constant, multiple = 2 * (a - b) / (a + b), 2 * a * b / (a + b)
    variance = compute_dot(solution, mean_difference - solution * ridge).clamp(min=0)
    second_moment = constant**2 * (a + b) / 2 + multiple**2 * variance
    critics = solution.mul_(multiple / second_moment.clamp(min=1e-20).sqrt())
    # The constant term cancels in every distance.
    distances = compute_dot(critics, mean_difference)[..., 0]
    mean_e = compute_dot(critics, sum_e / count_e)[..., 0]
    return convert_to_distance_maps(critics, distances, mean_e, a[..., 0] if image_count else None)
