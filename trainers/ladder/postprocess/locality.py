"""Find the axes on which each of a level's codes affects one region of the image."""

from itertools import combinations

import numpy as np
from torch import Tensor
from torch.nn import functional

GRID_SIZE = 24
"""The image is divided into about GRID_SIZE × GRID_SIZE cells. A region is 2 × 2 cells."""
MAX_JACOBI_SWEEPS, ANGLE_TOLERANCE = 100, 1e-5


def compute_local_gram_matrices(jacobian: Tensor, is_symmetric: bool) -> Tensor:
    """Return the (regions, k, k) Gram matrices of the (k, c, h, w) `jacobian` in each region.

    If `is_symmetric`, each region is averaged with its mirror image.
    """
    height, width = jacobian.shape[2:]
    scale = min(1, GRID_SIZE / (height * width) ** 0.5)
    grid = max(2, round(height * scale)), max(2, round(width * scale))
    products = (jacobian[:, None] * jacobian).sum(2)
    if is_symmetric:
        products = (products + products.flip(-1)) / 2
    regions = functional.avg_pool2d(functional.adaptive_avg_pool2d(products, grid), 2, 1)
    return regions.flatten(2).permute(2, 0, 1)


def diagonalise_jointly(matrices: np.ndarray) -> np.ndarray:
    """Return the (k, k) rotation whose columns best diagonalise (m, k, k) symmetric `matrices`.

    It applies Jacobi rotations by the optimal angle (Cardoso and Souloumiac 1996). On regional Gram
    matrices this is quartimax, which concentrates each code's effect in few regions.
    """
    axes = np.linalg.eigh(matrices.sum(0, dtype=float)).eigenvectors
    matrices = axes.T @ matrices @ axes
    for _ in range(MAX_JACOBI_SWEEPS):
        max_angle = 0.0
        for i, j in combinations(range(len(axes)), 2):
            pair = [i, j]
            difference = matrices[:, i, i] - matrices[:, j, j]
            angle = np.angle(np.square(difference + 2j * matrices[:, i, j]).sum()) / 4
            givens = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
            axes[:, pair] = axes[:, pair] @ givens
            matrices[:, :, pair] = matrices[:, :, pair] @ givens
            matrices[:, pair] = givens.T @ matrices[:, pair]
            max_angle = max(max_angle, abs(angle))
        if max_angle < ANGLE_TOLERANCE:
            break
    return axes
