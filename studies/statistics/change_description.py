"""Describe a change in an image as text, by matching it to a set of elementary changes."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import ndimage

MIXED_DESCRIPTION, MIN_EXPLAINED_FRACTION = "a mixed change", 0.25
DEFORMATION_DESCRIPTION, MIN_FLOW_FRACTION = "markings change shape", 0.5
FLOW_WINDOW_FRACTION, MIN_FLOW_WINDOW_PIXELS = 0.012, 2.5
"""The optical flow window's size. A narrower window could explain any change."""
BLUR_FRACTIONS = (0.007, 0.016, 0.04)
"""Blur sigmas as fractions of the image size, for frequency bands and markings of each size."""
COLOUR_TERMS = (("lighter", "darker"), ("redder", "greener"), ("yellower", "bluer"))
TRANSLATION_TERMS = (("down", "up"), ("right", "left"))
STRETCH_TERMS = (("up and down", "sideways"), ("down and right", "up and right"))


class ChangeBasis(NamedTuple):
    """An elementary change: any linear combination of `components`."""

    text_template: str
    direction_terms: tuple[tuple[str, str], ...]
    """For each component, the terms for a positive and for a negative coefficient."""
    components: np.ndarray
    """(h, w, 3, components)"""


def blur_image(image: np.ndarray, sigma_fraction: float) -> np.ndarray:
    """Blur an (h, w, ...) image with a Gaussian whose sigma is `sigma_fraction` of its size."""
    sigma = max(0.5, sigma_fraction * (image.shape[0] * image.shape[1]) ** 0.5)
    return ndimage.gaussian_filter(image, sigma, axes=(0, 1), truncate=3)


def build_change_bases(image: np.ndarray) -> list[ChangeBasis]:
    """Return the elementary changes of an (h, w, 3) CIELAB image.

    A level generates one frequency band, so each change is included unfiltered and per band.
    """
    bases = [ChangeBasis("{}", COLOUR_TERMS, np.broadcast_to(np.eye(3), (*image.shape, 3)))]
    for template, terms, components in _iter_marking_changes(image):
        unfiltered = np.stack(components, -1)
        pyramid = [unfiltered, *(blur_image(unfiltered, sigma) for sigma in BLUR_FRACTIONS)]
        bands = [unfiltered, *(fine - coarse for fine, coarse in pairwise(pyramid))]
        bases += [ChangeBasis(template, terms, band) for band in bands]
    return bases


def _iter_marking_changes(image: np.ndarray) -> Iterator[tuple[str, tuple, list[np.ndarray]]]:
    """Yield the text template, direction terms and components of each change to markings."""
    gradients = np.stack(np.gradient(image, axis=(0, 1)))

    def shift_pixels(*shifts: np.ndarray) -> np.ndarray:
        return -(gradients * np.stack(shifts)[..., None]).sum(0)

    contrast = image - blur_image(image, 2 * BLUR_FRACTIONS[-1])
    yield "markings {}", (("bolder", "fainter"),), [contrast]
    yield "markings move {}", TRANSLATION_TERMS, [*-gradients]
    descent = -gradients[..., 0] / (np.hypot(*gradients[..., 0]) + 1e-3)
    yield "{} markings larger", (("pale", "dark"),), [shift_pixels(*descent)]
    for sigma in BLUR_FRACTIONS[1:]:
        # Blurred edge energy peaks at the centre of a marking, whatever its colours.
        edges = blur_image(np.square(gradients).sum((0, 3)), sigma)
        dy, dx = np.gradient(-np.log(edges + 0.01 * edges.mean() + 1e-9))
        yield "markings {}", (("larger", "smaller"),), [shift_pixels(dy, dx)]
        yield "markings stretch {}", STRETCH_TERMS, [shift_pixels(dy, -dx), shift_pixels(dx, dy)]


def describe_change(
    change: np.ndarray, mask: np.ndarray, bases: list[ChangeBasis]
) -> tuple[str, float]:
    """Describe an (h, w, 3) `change` within an (h, w) `mask`.

    Return the text and the fraction of the squared change that it explains.
    """
    target, best = change[mask].ravel(), (MIXED_DESCRIPTION, 0.0)
    for template, terms, components in bases if target.any() else []:
        columns = components[mask].reshape(len(target), -1)
        coefficients = np.linalg.lstsq(columns, target)[0]
        explained = float(np.square(columns @ coefficients).sum() / (target @ target))
        if explained > max(best[1], MIN_EXPLAINED_FRACTION):
            norms = np.abs(coefficients) * np.linalg.norm(columns, axis=0)
            max_terms = 1 if terms is STRETCH_TERMS else 2
            dominant = [i for i in np.argsort(-norms)[:max_terms] if norms[i] >= 0.6 * norms.max()]
            text = " and ".join(terms[i][int(coefficients[i] < 0)] for i in dominant)
            best = template.format(text), explained
    if best[0] == MIXED_DESCRIPTION and target.any():
        fraction = max(
            _compute_flow_fraction(change, mask, basis.components)
            for basis in bases
            if basis.direction_terms is TRANSLATION_TERMS
        )
        return (DEFORMATION_DESCRIPTION, fraction) if fraction > MIN_FLOW_FRACTION else best
    return best


def _compute_flow_fraction(change: np.ndarray, mask: np.ndarray, gradients: np.ndarray) -> float:
    """Return the fraction of `change` that optical flow explains (Lucas and Kanade 1981)."""
    window = max(FLOW_WINDOW_FRACTION, MIN_FLOW_WINDOW_PIXELS / mask.size**0.5)
    tensors = blur_image(np.einsum("hwci,hwcj->hwij", gradients, gradients), window)[mask]
    rhs = blur_image(np.einsum("hwci,hwc->hwi", gradients, change), window)[mask]
    damping = (0.02 * tensors.mean(0).trace() + 1e-9) * np.eye(2)
    predicted = (gradients[mask] @ np.linalg.solve(tensors + damping, rhs[..., None]))[..., 0]
    return float(1 - np.square(change[mask] - predicted).sum() / np.square(change[mask]).sum())
