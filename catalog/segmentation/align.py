"""Centre, scale and rotate segmented specimens to their collection's common pose.

A specimen is whitened by its second moments and sampled along concentric rings about its centroid.
A rotation then only shifts the rings, so a filter matched to the collection's mean scores every
angle, mirrored or not, with one Fourier transform.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from pydantic import BaseModel
from scipy import ndimage

from catalog.images.codec import shrink_image
from catalog.images.pixels import float_to_uint8, uint8_to_float
from catalog.segmentation.mask_geometry import compute_bounding_window

RING_COUNT, HARMONIC_COUNT, ANGLE_COUNT = 8, 13, 720
FRAME_MARGIN = 0.04
"""The empty margin on each side, as a fraction of the frame."""
_ORDERS = np.arange(HARMONIC_COUNT)


class ReferencePose(BaseModel, frozen=True):
    """The common pose of a collection."""

    aspect: float
    """The width divided by the height of a frame that fits the aligned specimens."""
    mirror: bool
    """Whether specimens may be mirrored to match. False if they are symmetric."""
    elongation: tuple[float, float]
    """The real and imaginary parts of the mean `_ShapeDescriptor.elongation`."""
    weights: tuple[float, ...]
    """The matched filter: (HARMONIC_COUNT, r) complex numbers, as real and imaginary parts."""


@dataclass(frozen=True)
class Pose:
    """A specimen's oriented bounding box, in the pixels of the image in which it was detected."""

    x: float
    y: float
    """The centre of the box, from the image's top left corner."""
    width: float
    height: float
    """The sides of the box, along the aligned image's axes."""
    angle: float
    """Degrees anticlockwise from the common pose, in -180..180."""
    mirrored: bool
    """Whether the common pose was flipped left to right before the rotation."""

    @property
    def size(self) -> float:
        """The specimen's length: the longer side of its box."""
        return max(self.width, self.height)

    def scale_by(self, factor: float) -> Self:
        """Return the pose in an image `factor` times as large, such as the original photograph."""
        x, y, width, height = (factor * v for v in (self.x, self.y, self.width, self.height))
        return replace(self, x=x, y=y, width=width, height=height)


@dataclass(frozen=True)
class _ShapeDescriptor:
    points: np.ndarray
    """(n, 2) x and y of samples that cover the specimen."""
    mass: np.ndarray
    """(n,) the samples' alpha, with soft edges sharpened."""
    spacing: float
    elongation: complex
    """(Sxx − Syy + 2i Sxy) / (Sxx + Syy) of the second moments S: 0 if round, 1 if horizontal."""
    rings: np.ndarray
    """(HARMONIC_COUNT, 2 × RING_COUNT + 1) Fourier coefficients of alpha, lightness, elongation."""


def crop_to_specimen(rgba: np.ndarray) -> np.ndarray:
    """Crop (h, w, 4) uint8 `rgba` to the bounding box of its visible pixels."""
    alpha = rgba[..., 3]
    return rgba[compute_bounding_window(alpha >= alpha.max() / 8)]


def _is_chiral(rings: np.ndarray) -> bool:
    """Return whether specimens differ systematically from their mirror images, as fish do.

    Flipping symmetric specimens to match also aligns their random asymmetries, such as an
    off-centre mount, and so gives an asymmetric mean. But those are often near zero: projected on
    the mean's asymmetry they are half-normal, with a mean of 1.3 standard deviations.
    """
    aligned, count = _rotate_rings(rings, *_align_jointly(rings, mirror=True)), len(rings)
    mean = aligned.mean(0, keepdims=True)
    angle = _match_rings(_rotate_rings(mean, np.ones(1, bool), np.zeros(1)), mean, False)[1]
    asymmetry = (aligned - _rotate_rings(aligned, np.ones(count, bool), np.repeat(angle, count)))[
        ..., :-1
    ]
    projections = (asymmetry * np.conj(asymmetry.sum(0) - asymmetry)).real.sum((1, 2))
    return bool(_measure_asymmetry(aligned) > 0.1 and projections.mean() > 1.6 * projections.std())


def fit_reference_pose(segmented_images: Sequence[np.ndarray]) -> ReferencePose:
    """Fit the common pose of (h, w, 4) uint8 images: the orientation that most already have."""
    shapes = [_describe_shape(image) for image in segmented_images]
    rings = np.stack([shape.rings for shape in shapes])
    mirror = _is_chiral(rings)
    flips, angles = _align_jointly(rings, mirror)
    if flips.mean() > 0.5:
        flips, angles = ~flips, -angles
    unflipped = angles[~flips]
    modal_angle = unflipped[np.exp(8 * np.cos(unflipped[:, None] - unflipped)).sum(1).argmax()]
    offsets = np.angle(np.exp(1j * (unflipped - modal_angle)))
    near_mode = np.abs(offsets) < 0.3
    angles = angles - modal_angle - np.median(offsets[near_mode])
    if near_mode.mean() < 0.45:
        # No orientation dominates, so make the major axis horizontal.
        angles -= np.angle(_rotate_rings(rings, flips, angles)[:, 2, -1].mean()) / 2

    aligned = _rotate_rings(rings, flips, angles)
    weights = _compute_filters(aligned, aligned.mean(0, keepdims=True))[0]
    elongation = np.conj(aligned[:, 2, -1].mean())
    reference = ReferencePose(
        aspect=1,
        mirror=mirror,
        elongation=(elongation.real, elongation.imag),
        weights=tuple(np.ascontiguousarray(weights).view(float).ravel().round(4)),
    )
    poses = [_match_pose(shape, reference) for shape in shapes]
    aspect = float(np.median([pose.width / pose.height for pose in poses]))
    return reference.model_copy(update={"aspect": aspect})


def estimate_pose(rgba: np.ndarray, reference: ReferencePose) -> Pose:
    """Return the pose of the specimen in the segmented (h, w, 4) uint8 image `rgba`."""
    return _match_pose(_describe_shape(rgba), reference)


def align_to_reference(rgba: np.ndarray, pose: Pose, height: int, width: int) -> np.ndarray:
    """Return the specimen in the common pose, scaled uniformly to fit (height, width, 4) uint8.

    A frame with the aspect ratio `ReferencePose.aspect` needs the least padding.
    """
    step = max(pose.width / width, pose.height / height) / (1 - 2 * FRAME_MARGIN)
    # Sampling at up to twice the resolution and then shrinking keeps thin lines from aliasing.
    oversample = 2 if step > 1 else 1
    thumbnail, corner, pitch = _crop_and_shrink(rgba, step / oversample)
    planes = np.moveaxis(uint8_to_float(thumbnail), -1, 0).copy()
    planes[:3] *= planes[3]
    matrix = _make_axes(np.radians(-pose.angle), pose.mirrored) * step / oversample
    origin = (pose.x, pose.y) + matrix @ (0.5 - oversample * np.array([width, height]) / 2)
    matrix, offset = matrix / pitch[:, None], (origin - corner) / pitch - 0.5
    shape = (oversample * height, oversample * width)
    matrix, offset = matrix[::-1, ::-1], offset[::-1]
    output = np.dstack(
        [
            ndimage.affine_transform(plane, matrix, offset, shape, order=1, mode="grid-constant")
            for plane in planes
        ]
    )
    output = output.reshape(height, oversample, width, oversample, 4).mean((1, 3))
    output[..., :3] /= np.maximum(output[..., 3:], 1e-6)
    return float_to_uint8(output)


def _crop_and_shrink(
    rgba: np.ndarray, pitch: float = 1, max_side: int | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Crop to the visible pixels, and shrink by the factor `pitch` or to `max_side` pixels.

    Returns the crop, its top left corner (x, y), and its exact pitch (x, y) in source pixels.
    """
    rows, columns = compute_bounding_window(rgba[..., 3] >= rgba[..., 3].max() / 16)
    crop = rgba[rows, columns]
    thumbnail = shrink_image(crop, max_side or max(1, round(max(crop.shape[:2]) / pitch)))
    true_pitch = np.divide(crop.shape[1::-1], thumbnail.shape[1::-1])
    return thumbnail, np.array([columns.start, rows.start]), true_pitch


def _describe_shape(rgba: np.ndarray) -> _ShapeDescriptor:
    """Return the moments and ring harmonics of the specimen in a segmented image."""
    thumbnail, corner, pitch = _crop_and_shrink(rgba, max_side=128)
    planes = uint8_to_float(thumbnail)
    alpha = np.maximum(planes[..., 3], 1e-9)
    points = corner + (np.indices(alpha.shape)[::-1].reshape(2, -1).T + 0.5) * pitch
    mass = alpha.ravel()
    centre = np.average(points, 0, mass)
    moments = np.cov(points.T, aweights=mass, ddof=0) + np.diag(pitch**2) / 12
    (xx, xy), (_, yy) = moments
    elongation = complex(xx - yy, 2 * xy) / (xx + yy)

    lightness = planes[..., :3].mean(-1)
    lightness -= np.average(lightness, weights=alpha)
    lightness /= np.sqrt(np.average(lightness**2, weights=alpha)) + 0.03
    variances, directions = np.linalg.eigh(moments)
    stretch = directions * np.sqrt(variances) @ directions.T
    radii = (np.arange(4 * RING_COUNT) + 0.5) * 3.2 / (4 * RING_COUNT)
    circle = np.exp(2j * np.pi * np.arange(192) / 192)
    ring_points = np.outer(radii, circle)[..., None].view(float) @ stretch + centre
    coordinates = np.moveaxis((ring_points - corner) / pitch - 0.5, -1, 0)[::-1]
    samples = np.stack(
        [
            ndimage.map_coordinates(plane, coordinates, order=1, mode="grid-constant")
            for plane in (alpha, 0.3 * lightness * alpha)
        ]
    )
    samples = (samples * np.sqrt(radii)[:, None]).reshape(2 * RING_COUNT, 4, -1).mean(1)
    rings = np.zeros((HARMONIC_COUNT, 2 * RING_COUNT + 1), complex)
    rings[1:, :-1] = np.fft.rfft(samples, norm="forward").T[1:HARMONIC_COUNT]
    rings[2, -1] = np.conj(elongation)
    sharp_mass = np.clip(2 * mass / mass.max() - 0.5, 0, 1)
    return _ShapeDescriptor(points, sharp_mass, float(pitch.mean()), elongation, rings)


def _rotate_rings(rings: np.ndarray, flips: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """Mirror (n, HARMONIC_COUNT, r) `rings` where `flips` is true, then rotate by −`angles`."""
    flipped = np.conj(rings) * (-1) ** _ORDERS[:, None]
    phases = np.exp(1j * np.outer(angles, _ORDERS))
    return np.where(flips[:, None, None], flipped, rings) * phases[..., None]


def _match_rings(rings: np.ndarray, weights: np.ndarray, mirror: bool) -> tuple[np.ndarray, ...]:
    """Return n specimens' best flips, angles and scores under (n or 1, harmonics, r) `weights`."""
    count = len(rings)
    variants = [
        _rotate_rings(rings, np.full(count, flip), np.zeros(count)) for flip in (False, True)
    ]
    spectra = (np.stack(variants[: 1 + mirror], 1) * np.conj(weights)[:, None]).sum(-1)
    scores = np.fft.irfft(spectra, ANGLE_COUNT, norm="forward").reshape(count, -1)
    flips, steps = np.divmod(scores.argmax(1), ANGLE_COUNT)
    return flips.astype(bool), 2 * np.pi * steps / ANGLE_COUNT, scores.max(1)


def _compute_filters(aligned: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Return the matched filters C⁻¹ mean, which downweight features that vary across specimens."""
    residuals = aligned - aligned.mean(0)
    covariance = np.einsum("nki,nkj->kij", residuals, np.conj(residuals)).real / len(aligned)
    # Small samples estimate the covariance poorly, so they get a larger ridge term.
    ridge = 0.1 * np.mean(np.abs(residuals[..., :-1]) ** 2) + 2e-3 / len(aligned)
    precision = np.linalg.inv(covariance + ridge * np.eye(aligned.shape[-1]))
    return np.einsum("kij,nkj->nki", precision, means)


def _align_jointly(rings: np.ndarray, mirror: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the flips and angles that maximise agreement, from several initialisations."""
    count = len(rings)
    rng = np.random.default_rng(0)
    results = []
    for start in (rings.mean(0), *rings[:: -(-count // 4)]):
        flips, angles, scores = _match_rings(rings, start[None], mirror)
        for _ in range(20 if count > 1 else 0):
            aligned = _rotate_rings(rings, flips, angles)
            # Leave each specimen out of its own mean, or it would match itself in any pose.
            other_means = (aligned.sum(0) - aligned) / (count - 1)
            new_flips, new_angles, scores = _match_rings(
                rings, _compute_filters(aligned, other_means), mirror
            )
            # Update a random subset, or two clusters could swap poses indefinitely.
            selected = rng.random(count) < 0.7
            flips = np.where(selected, new_flips, flips)
            angles = np.where(selected, new_angles, angles)
        results.append((scores.mean(), flips, angles))
    return max(results, key=lambda result: result[0])[1:]


def _measure_asymmetry(aligned: np.ndarray) -> float:
    """Return the mean specimen's asymmetry in 0..1: 0 if it has an axis of mirror symmetry."""
    mean = aligned.mean(0, keepdims=True)[..., :-1]
    flipped = _rotate_rings(mean, np.ones(1, bool), np.zeros(1))
    mirror_score, self_score = (_match_rings(rings, mean, False)[2][0] for rings in (flipped, mean))
    return float(1 - mirror_score / (self_score + 1e-3))


def _make_axes(angle: float, mirrored: bool) -> np.ndarray:
    """Return the aligned image's x and y axes in the photograph, as columns. y points down."""
    cos, sin = np.cos(angle), np.sin(angle)
    return np.array([[cos, -sin], [sin, cos]]) * (-1 if mirrored else 1, 1)


def _measure_span(shape: _ShapeDescriptor, axis: np.ndarray) -> np.ndarray:
    """Return the specimen's minimum and maximum along `axis`, with subpixel precision.

    These are quantiles, because the faint last pixel of a tip depends on the resolution.
    """
    projections, step = shape.points @ axis, shape.spacing / 5
    bins = np.rint((projections - projections.min()) / step).astype(int)
    mass = np.convolve(np.bincount(bins, shape.mass), np.ones(5))
    cdf = np.cumsum(np.r_[0, mass]) / mass.sum()
    return projections.min() + step * (np.interp((5e-4, 1 - 5e-4), cdf, np.arange(len(cdf))) - 2.5)


def _match_pose(shape: _ShapeDescriptor, reference: ReferencePose) -> Pose:
    """Return the pose of `shape` relative to `reference`."""
    weights = np.array(reference.weights).view(complex).reshape(1, HARMONIC_COUNT, -1)
    flips, angles, _ = _match_rings(shape.rings[None], weights, reference.mirror)
    mirrored, mean_elongation = bool(flips[0]), complex(*reference.elongation)
    rotation = np.exp(1j * angles[0])
    if mirrored:
        rotation, mean_elongation = np.conj(rotation), np.conj(mean_elongation)
    # The rotation R was estimated between whitened shapes. The rotation nearest to S R T, for the
    # moments S of the specimen and T of the collection, aligns their major axes in proportion to
    # their elongation.
    angle = float(np.angle(rotation + shape.elongation * np.conj(rotation * mean_elongation)))

    axes = _make_axes(angle, mirrored)
    low, high = np.transpose([_measure_span(shape, axis) for axis in axes.T])
    x, y = (axes @ (low + high) / 2).tolist()
    width, height = (high - low).tolist()
    return Pose(x, y, width, height, -float(np.degrees(angle)), mirrored)
