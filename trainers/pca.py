"""Principal components of more columns than rows, by randomised subspace iteration."""

import torch
from torch import Tensor
from torch.nn import functional

OVERSAMPLING, POWER_ITERATIONS = 16, 3
MIN_RELATIVE_EIGENVALUE = 1e-6


def decompose_gram_matrix(left: Tensor, right: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the `count` largest eigenvalues, and (n, count) eigenvectors, of `left @ right.T`.

    The product of the two (n, d) matrices must be positive semi-definite. Beyond its rank, the
    eigenvalues and eigenvectors are zero.
    """
    size = min(len(left), count + OVERSAMPLING)
    subspace = torch.randn(len(left), size, generator=torch.Generator().manual_seed(0))
    for _ in range(POWER_ITERATIONS):
        subspace = torch.linalg.qr(left @ (right.T @ subspace)).Q
    eigenvalues, axes = torch.linalg.eigh((subspace.T @ left) @ (right.T @ subspace))
    eigenvalues, vectors = eigenvalues.flip(0), subspace @ axes.flip(1)
    # Choose each sign by a random direction, so that it does not depend on the LAPACK build.
    direction = torch.randn(len(left), generator=torch.Generator().manual_seed(1))
    is_significant = eigenvalues > MIN_RELATIVE_EIGENVALUE * eigenvalues[0] + 1e-10
    vectors *= (direction @ vectors).sign() * is_significant
    padding = 0, count - size
    return functional.pad(eigenvalues * is_significant, padding), functional.pad(vectors, padding)


def compute_principal_scores(rows: Tensor, count: int) -> Tensor:
    """Return the (n, count) coordinates of (n, d) `rows` on their principal axes."""
    centred = rows - rows.mean(0)
    eigenvalues, vectors = decompose_gram_matrix(centred, centred, count)
    return vectors * eigenvalues.sqrt()
