"""Assign each level a spatial frequency band, and penalise its changes outside that band."""

import torch
from torch import Tensor

BAND_CENTRES = (2.0, 1.45, 0.68, 0.5)
"""The centre of each level's band, as a multiple of the collection's mean frequency."""
BAND_PENALTY_WEIGHTS = (0.5, 0.35, 0.35, 0.8)
"""The middle levels need only lie between the outer two; a larger penalty on them loses detail."""
MAX_OCTAVE_DISTANCE = 2.0
"""The distance from a band's centre at which the penalty saturates."""


def _compute_power_spectrum(images: Tensor) -> Tensor:
    """Return the (h, w) power spectrum of (n, c, h, w). Its mean is the images' mean square."""
    spectra = torch.view_as_real(torch.fft.fft2(images.float(), norm="ortho"))
    return spectra.square().sum(-1).mean((0, 1))


def compute_band_costs(images: Tensor) -> Tensor:
    """Return the (LEVEL_COUNT, h, w) penalty per level and frequency, from (n, c, h, w) images."""
    rows, columns = (torch.fft.fftfreq(side, device=images.device) for side in images.shape[2:])
    frequency = torch.hypot(rows[:, None], columns).clamp(min=1e-6)
    power = _compute_power_spectrum(images - images.mean(0)) + 1e-12
    centroid = (power * frequency).sum() / power.sum()
    octaves = torch.stack([(frequency / (centroid * centre)).log2() for centre in BAND_CENTRES])
    # z1 has no upper frequency limit, and z4 has no lower limit.
    octaves[0].clamp_(max=0)
    octaves[-1].clamp_(min=0)
    weights = power.new_tensor(BAND_PENALTY_WEIGHTS)[:, None, None]
    return octaves.clamp(-MAX_OCTAVE_DISTANCE, MAX_OCTAVE_DISTANCE).square() * weights


def compute_out_of_band_loss(changes: Tensor, costs: Tensor) -> Tensor:
    """Return the mean square of (n, c, h, w) `changes`, weighted by (h, w) frequency `costs`.

    In-band change must not be rewarded. Otherwise the decoder learns to map unusual codes to a
    chequerboard, which has the right frequency and no meaning.
    """
    return (_compute_power_spectrum(changes) * costs).mean()


def compute_band_forms(basis_images: Tensor, costs: Tensor) -> Tensor:
    """Return the (LEVEL_COUNT, k, k) quadratic forms of `costs` on (k, c, h, w) `basis_images`.

    For a change with coefficients x, xᵀFx is `compute_out_of_band_loss` times c × h × w.
    """
    forms = costs.new_zeros(len(costs), len(basis_images), len(basis_images))
    for planes in basis_images.unbind(1):
        # The Hartley transform is real, and has the same power in each pair of frequencies ±f.
        spectra = torch.fft.fft2(planes, norm="ortho").flatten(1)
        spectra = spectra.real - spectra.imag
        for form, level_costs in zip(forms, costs.flatten(1), strict=True):
            form += spectra * level_costs @ spectra.T
    return forms
