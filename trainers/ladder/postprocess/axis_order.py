"""Choose each level's axes, and sort its codes by their effect on the image."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from catalog.codes import CODES_PER_LEVEL, LEVEL_COUNT
from studies.statistics.detail import compute_interior_mask
from studies.statistics.scales import measure_code_effects
from trainers.images import is_symmetric
from trainers.ladder.networks import LadderAutoencoder
from trainers.ladder.postprocess.locality import compute_local_gram_matrices, diagonalise_jointly

FINITE_DIFFERENCE_STEP = 0.25


@torch.no_grad()
def order_codes(
    ladder: LadderAutoencoder, images: np.ndarray, use_local_axes: bool = False
) -> np.ndarray:
    """Rotate and sort each level's codes in place, by their effect on (n, h, w, 3) `images`.

    The prior is isotropic, so training does not determine the axes. By default they are the
    principal axes of the decoder's Jacobian, on which codes change the image orthogonally. With
    `use_local_axes`, which requires an atlas, each code affects as few regions as possible, and
    raising it lightens the mean image where its effect is largest. Distances and reconstructions do
    not change.

    Return the (LEVEL_COUNT, CODES_PER_LEVEL) effects of the codes, in descending order.
    """
    planes = torch.from_numpy(images).permute(0, 3, 1, 2)

    def decode_codes(codes: np.ndarray) -> np.ndarray:
        return ladder.decoder(torch.from_numpy(codes))[:, :3].clamp(0, 1).numpy()

    perturbations = (_decode_perturbations(ladder, codes) for codes in ladder.encoder(planes))
    if use_local_axes:
        _rotate_codes(ladder, _compute_local_axes(perturbations, is_symmetric(planes)))
        signs = _compute_signs(_decode_perturbations(ladder, ladder.encoder(planes).mean(0)))
        _rotate_codes(ladder, np.eye(CODES_PER_LEVEL) * signs[:, None])
    else:
        # Signs are not normalised, so that re-exporting a format 1 run gives the same codes.
        _rotate_codes(ladder, _compute_principal_axes(perturbations))
    effects = measure_code_effects(decode_codes, ladder.encoder(planes).numpy())
    order = np.argsort(-effects, 1)
    _rotate_codes(ladder, np.eye(CODES_PER_LEVEL)[order].mT)
    return np.take_along_axis(effects, order, 1)


def _decode_perturbations(ladder: LadderAutoencoder, codes: Tensor) -> Tensor:
    """Decode one specimen's `codes` with each code decreased, and increased, by a small step.

    Return (2, LEVEL_COUNT, CODES_PER_LEVEL, 4, h, w).
    """
    offsets = FINITE_DIFFERENCE_STEP * torch.eye(LEVEL_COUNT * CODES_PER_LEVEL)
    offsets = offsets.unflatten(1, (LEVEL_COUNT, CODES_PER_LEVEL))
    images = torch.stack([ladder.decoder(codes + sign * offsets) for sign in (-1, 1)])
    return images.clamp(0, 1).unflatten(1, (LEVEL_COUNT, CODES_PER_LEVEL))


def _compute_principal_axes(perturbations: Iterable[Tensor]) -> np.ndarray:
    """Return each level's eigenvectors of JᵀJ, summed over `_decode_perturbations` results."""
    gram_sum = np.zeros((LEVEL_COUNT, CODES_PER_LEVEL, CODES_PER_LEVEL))
    for low, high in perturbations:
        jacobians = (high - low)[:, :, :3].flatten(2).numpy()
        gram_sum += jacobians @ jacobians.mT
    return np.linalg.eigh(gram_sum).eigenvectors


def _compute_local_axes(perturbations: Iterable[Tensor], is_mirrored: bool) -> np.ndarray:
    """Return each level's most localised axes, from `_decode_perturbations` results.

    The outline is masked out: against white, its smallest shift would outweigh any marking.
    """
    gram_sum = torch.zeros(())
    for images in perturbations:
        min_alpha = images[:, :, :, 3].amin((0, 1, 2))[None].numpy()
        interior = torch.from_numpy(compute_interior_mask(min_alpha))
        jacobians = (images[1] - images[0])[:, :, :3] * interior
        level_grams = [compute_local_gram_matrices(jacobian, is_mirrored) for jacobian in jacobians]
        gram_sum = gram_sum + torch.stack(level_grams)
    return np.stack([*map(diagonalise_jointly, gram_sum.numpy())])


def _compute_signs(perturbations: Tensor) -> np.ndarray:
    """Return (LEVEL_COUNT, CODES_PER_LEVEL) signs with which raising a code lightens the image.

    An eigenvector's sign is arbitrary, and can change with the last bit of its matrix.
    """
    low, high = perturbations[:, :, :, :3]
    return np.where(((high - low) ** 3).sum((2, 3, 4)) < 0, -1.0, 1.0)


def _rotate_codes(ladder: LadderAutoencoder, axes: np.ndarray) -> None:
    """Rotate the codes by (LEVEL_COUNT, k, k) `axes`, whose columns are the new codes."""
    rotation = ladder.encoder.turn.axes @ torch.from_numpy(axes).float()
    ladder.encoder.turn.axes.copy_(rotation)
    ladder.decoder.turn.axes.copy_(rotation.mT)
