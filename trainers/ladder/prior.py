"""Standardise codes, to measure their distance from the prior without a kernel."""

import torch
from torch import Tensor


def standardise_codes(codes: Tensor, reference_codes: Tensor) -> Tensor:
    """Apply to `codes` the ZCA whitening that gives `reference_codes` the prior's two moments.

    That is the smallest such displacement. Both are (n, levels, codes). Each level is whitened
    separately, because each has a separate MMD term.
    """
    mean = reference_codes.mean(0)
    # Compute on the CPU, because MPS has no float64.
    centred = (reference_codes - mean).transpose(0, 1).cpu().double()
    variances, axes = torch.linalg.eigh(centred.mT @ centred / len(reference_codes))
    inverse_root = (axes * variances.clamp(min=1e-6).rsqrt()[:, None]) @ axes.mT
    return torch.einsum("nlc,lcd->nld", codes - mean, inverse_root.to(codes.dtype).to(codes.device))
