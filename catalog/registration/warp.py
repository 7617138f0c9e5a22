"""A smooth map from the atlas's canvas into an image, without folds and so invertible."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from catalog.registration.planes import (
    Extent,
    blur_and_resize,
    make_pixel_grid,
    sample_bilinear,
    transform_points,
)

MIN_STRETCH = 0.15
"""The minimum factor by which a displacement field may scale a short line on the canvas."""


@dataclass(frozen=True)
class Warp:
    """u ↦ affine(u + displacement(u)), for points u of the canvas (the atlas's coordinates)."""

    affine: np.ndarray
    """(3, 3)."""
    displacement: np.ndarray
    """(2, m, n) float32 offsets in x and y, on a lattice that covers the canvas."""
    extent: Extent

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """Map (2, ...) `points` from the canvas to the image."""
        return transform_points(
            self.affine, points + sample_bilinear(self.displacement, points, self.extent)
        )

    def apply_inverse(self, points: np.ndarray) -> np.ndarray:
        """Map (2, ...) `points` from the image to the canvas, by damped Newton iteration."""
        target = transform_points(np.linalg.inv(self.affine), points.astype(float)).reshape(2, -1)
        solution = target - sample_bilinear(self.displacement, target, self.extent)
        damping, active, eps = np.ones(target.shape[1]), np.arange(target.shape[1]), 1e-5

        def get_error(u: np.ndarray) -> np.ndarray:
            return u + sample_bilinear(self.displacement, u, self.extent) - target[:, active]

        for _ in range(60):
            error = get_error(solution[:, active])
            unconverged = np.hypot(*error) > 1e-6
            active, error = active[unconverged], error[:, unconverged]
            if not len(active):
                break
            u = solution[:, active]
            (a, c), (b, d) = ((get_error(u + eps * e[:, None]) - error) / eps for e in np.eye(2))
            step = np.stack([d * error[0] - b * error[1], a * error[1] - c * error[0]])
            candidate = u - step * (damping[active] / (a * d - b * c))
            improved = np.hypot(*get_error(candidate)) < np.hypot(*error)
            # A Newton step can fail on a cell boundary. A short fixed-point step cannot.
            solution[:, active] = np.where(improved, candidate, u - 0.1 * error)
            damping[active] = np.where(
                improved, np.minimum(1, 2 * damping[active]), damping[active] / 2
            )
        return solution.reshape(points.shape)

    def compose_affine(self, matrix: np.ndarray) -> Self:
        """Return this warp followed by the (3, 3) affine `matrix`."""
        return replace(self, affine=matrix @ self.affine)

    @property
    def lattice(self) -> np.ndarray:
        """(2, m, n): the canvas points at which `displacement` is defined."""
        return make_pixel_grid(self.displacement.shape[1:], self.extent)


def compute_min_stretch(displacement: np.ndarray, extent: Extent) -> np.ndarray:
    """Return (m + 1, n + 1): each cell's minimum eigenvalue of the Jacobian's symmetric part.

    If it is positive everywhere, (f(u) − f(v)) · (u − v) > 0 for all u ≠ v, so the warp is
    injective. In a bilinear cell the Jacobian is affine and the eigenvalue concave, so the four
    corners bound it. The outermost cells represent the area outside the lattice.
    """
    padded = np.pad(displacement, ((0, 0), (1, 1), (1, 1)), "edge")
    gradient_x = np.diff(padded, axis=2) * (displacement.shape[2] / extent[0])
    gradient_y = np.diff(padded, axis=1) * (displacement.shape[1] / extent[1])
    corners = [
        1 + (xx + yy) / 2 - np.sqrt((xx - yy) ** 2 + (xy + yx) ** 2) / 2
        for xx, yx in (gradient_x[:, :-1], gradient_x[:, 1:])
        for xy, yy in (gradient_y[:, :, :-1], gradient_y[:, :, 1:])
    ]
    return np.minimum.reduce(corners)


def remove_folds(displacement: np.ndarray, extent: Extent) -> np.ndarray:
    """Smooth `displacement` where its stretch is below MIN_STRETCH; scale it down if that fails."""
    for _ in range(30):
        compressed = compute_min_stretch(displacement, extent) < MIN_STRETCH
        if not compressed.any():
            return displacement
        blend = np.minimum(6 * blur_and_resize(compressed, 1.5, displacement.shape[1:]), 1)
        displacement = displacement + blend * (blur_and_resize(displacement, 1.5) - displacement)
    min_stretch = min(float(compute_min_stretch(displacement, extent).min()), MIN_STRETCH)
    return displacement * np.float32((1 - MIN_STRETCH) / (1 - min_stretch))


def make_similarity_matrix(
    scaled_rotation: complex, translation: complex, mirrored: bool = False
) -> np.ndarray:
    """Return the (3, 3) matrix of z ↦ scaled_rotation · z + translation, for z = x + iy.

    If `mirrored`, x ↦ −x is applied first.
    """
    sign = -1 if mirrored else 1
    return np.array(
        [
            [sign * scaled_rotation.real, -scaled_rotation.imag, translation.real],
            [sign * scaled_rotation.imag, scaled_rotation.real, translation.imag],
            [0, 0, 1],
        ]
    )


def fit_similarity_matrix(warp: Warp, weights: np.ndarray) -> np.ndarray:
    """Return the (3, 3) Procrustes similarity that best fits `warp` under (m, n) `weights`."""
    mirrored = bool(np.linalg.det(warp.affine) < 0)
    x, y = warp.lattice.astype(float)
    source = (-x if mirrored else x) + 1j * y
    x, y = transform_points(warp.affine, warp.lattice.astype(float) + warp.displacement)
    target = x + 1j * y
    source_mean = np.average(source, weights=weights)
    target_mean = np.average(target, weights=weights)
    rotation = np.sum(weights * np.conj(source - source_mean) * (target - target_mean))
    rotation /= np.sum(weights * np.abs(source - source_mean) ** 2)
    return make_similarity_matrix(rotation, target_mean - rotation * source_mean, mirrored)
