"""Fit a warp by Gauss–Newton so that an image's feature planes match the atlas's templates.

The gradients are the template's, as in inverse-compositional alignment (Baker and Matthews 2004).
Only features that the collection shares have a gradient there, so a marking unique to one specimen
does not affect the warp.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
from scipy import linalg

from catalog.registration.planes import (
    Extent,
    blur_and_resize,
    make_pixel_grid,
    sample_bilinear,
    transform_points,
)
from catalog.registration.solver import splines
from catalog.registration.solver.features import FeatureSpec
from catalog.registration.warp import Warp

CAUCHY_SCALE = 4.0
"""A pixel whose squared error is this multiple of the variance gets half the weight."""
SMOOTHNESS_DECAY_LENGTH = 0.5
MAX_KNOTS_FOR_REFACTORISATION = 150
"""With more knots, the Hessian is factorised once per template, not at every iteration."""


@dataclass(frozen=True)
class CostTerm:
    """One feature's contribution to the matching cost."""

    feature_spec: FeatureSpec
    template: np.ndarray
    """(c, h, w): the collection's mean on the canvas."""
    precision: np.ndarray
    """(h, w): the inverse of the variance about `template`, which is summed over the planes."""
    modes: np.ndarray | None = None
    """(k, c, h, w), orthonormal: the principal components of the deviations from `template`."""

    def adapt_template(self, observed: np.ndarray) -> "CostTerm":
        """Return the term with its template moved along `modes` nearest to (c, h, w) `observed`."""
        if self.modes is None:
            return self
        scores = np.tensordot(self.modes, observed - self.template, 3)
        return CostTerm(
            self.feature_spec, self.template + np.tensordot(scores, self.modes, 1), self.precision
        )

    @cached_property
    def template_gradient(self) -> np.ndarray:
        """(2, c, h, w): the template's derivatives per pixel, in x and y."""
        return np.stack(np.gradient(self.template, axis=(2, 1)))

    @cached_property
    def structure_tensor(self) -> np.ndarray:
        """(2, 2, h, w): the outer products of `template_gradient`, summed over the planes."""
        return np.einsum("achw,bchw->abhw", self.template_gradient, self.template_gradient)

    def compute_squared_error(self, observed: np.ndarray) -> np.ndarray:
        """Return the (..., h, w) squared errors of (..., c, h, w) `observed`, over the variance."""
        return ((observed - self.template) ** 2).sum(-3) * self.precision

    def compute_cost(self, observed: np.ndarray) -> np.ndarray:
        """Return the (...) weighted Cauchy loss, which is robust to a torn wing or a pin."""
        loss = np.log1p(self.compute_squared_error(observed) / CAUCHY_SCALE).mean((-2, -1))
        return self.feature_spec.weight * CAUCHY_SCALE * loss


@dataclass(frozen=True)
class PyramidLevel:
    """The templates and parameters of one level of coarse-to-fine fitting."""

    terms: tuple[CostTerm, ...]
    extent: Extent
    spline_cells: tuple[int, int] | None
    """The spline's rows and columns of cells. With None, only the affine part is fitted."""
    stiffness: float
    max_iterations: int

    @cached_property
    def inlier_cholesky_factor(self) -> np.ndarray:
        """The banded Cholesky factor of the Hessian when no pixel is an outlier."""
        return _factorise_hessian(
            self, [_compute_derivatives(term, term.template, self.extent)[1] for term in self.terms]
        )


@dataclass(frozen=True)
class LandmarkConstraints:
    """Canvas points that the warp should map to the corresponding image points."""

    canvas_points: np.ndarray
    image_points: np.ndarray
    """(2, m) each."""
    weight: float


def warp_planes(planes: np.ndarray, warp: Warp, shape: tuple[int, ...]) -> np.ndarray:
    """Resample a view's (c, h, w) `planes` onto the canvas, and return (c, *shape)."""
    points = make_pixel_grid(shape, warp.extent) + blur_and_resize(warp.displacement, 0, shape)
    return sample_bilinear(planes, transform_points(warp.affine, points), warp.extent)


def compute_level_cost(level: PyramidLevel, planes: Sequence[np.ndarray], warp: Warp) -> float:
    """Return the matching cost under `warp`. `planes` has one stack for each term of `level`."""
    return sum(
        float(term.compute_cost(warp_planes(stack, warp, term.precision.shape)))
        for term, stack in zip(level.terms, planes, strict=True)
    )


def fit_warp(
    level: PyramidLevel,
    planes: Sequence[np.ndarray],
    warp: Warp,
    constraints: LandmarkConstraints | None = None,
) -> Warp:
    """Return `warp` refined at `level`. `planes` has one stack for each term of `level`.

    A template with modes is first adapted to the specimen, so that an elongated spot is matched to
    an elongated template and is not warped into a round one.
    """
    if all(term.modes is None for term in level.terms):
        return _minimise_cost(level, planes, warp, constraints)
    for _ in range(2):
        terms = tuple(
            term.adapt_template(warp_planes(stack, warp, term.precision.shape))
            for term, stack in zip(level.terms, planes, strict=True)
        )
        adapted_level = replace(level, terms=terms, max_iterations=-(-level.max_iterations // 2))
        warp = _minimise_cost(adapted_level, planes, warp, constraints)
    return warp


def _minimise_cost(
    level: PyramidLevel,
    planes: Sequence[np.ndarray],
    warp: Warp,
    constraints: LandmarkConstraints | None,
) -> Warp:
    """Take Gauss–Newton steps until they are below 0.02 pixels, or `level.max_iterations` times."""
    pixel_size = level.extent[0] / max(term.precision.shape[1] for term in level.terms)
    for _ in range(level.max_iterations):
        derivatives = [
            _compute_derivatives(term, warp_planes(stack, warp, term.precision.shape), level.extent)
            for term, stack in zip(level.terms, planes, strict=True)
        ]
        if level.spline_cells:
            warp, step_size = _update_spline(level, derivatives, warp, constraints)
        else:
            warp, step_size = _update_affine(derivatives, warp)
        if step_size < 0.02 * pixel_size:
            break
    return warp


CostDerivatives = tuple[np.ndarray, np.ndarray]


def _compute_derivatives(term: CostTerm, observed: np.ndarray, extent: Extent) -> CostDerivatives:
    """Return the cost's (2, h, w) gradient and (2, 2, h, w) curvature for each pixel's offset."""
    weights = term.precision / (1 + term.compute_squared_error(observed) / CAUCHY_SCALE)
    weights *= term.feature_spec.weight / weights.size
    density = np.divide(weights.shape[::-1], extent).astype(np.float32)[:, None, None]
    gradient = (term.template_gradient * (observed - term.template)).sum(1) * weights * density
    return gradient, term.structure_tensor * weights * (density * density[:, None])


def _update_affine(derivatives: Sequence[CostDerivatives], warp: Warp) -> tuple[Warp, float]:
    """Take one Gauss–Newton step on the affine part. Return the warp and the step size."""
    gradient, hessian = np.zeros((2, 3)), np.zeros((2, 2, 3, 3))
    centre = np.array(warp.extent) / 2
    for slope, curvature in derivatives:
        x, y = make_pixel_grid(slope.shape[1:], warp.extent).reshape(2, -1) - centre[:, None]
        basis = np.stack([x, y, np.ones_like(x)], 1)
        gradient += slope.reshape(2, -1) @ basis
        hessian += basis.T @ (curvature.reshape(2, 2, -1, 1) * basis)
    matrix = hessian.transpose(0, 2, 1, 3).reshape(6, 6)
    # Damping fixes parameters that the template leaves free, such as a plain disc's rotation.
    matrix += (1e-3 * np.trace(matrix) / 6 + 1e-9) * np.eye(6)
    step = -np.linalg.solve(matrix, gradient.ravel()).reshape(2, 3)
    step /= max(1, np.abs(step).max() / 0.15)
    update = np.eye(3)
    update[:2, :2] += step[:, :2]
    update[:2, 2] = step[:, 2] - step[:, :2] @ centre
    return replace(warp, affine=warp.affine @ update), float(np.abs(step).max() / 2)


def _update_spline(
    level: PyramidLevel,
    derivatives: Sequence[CostDerivatives],
    warp: Warp,
    landmarks: LandmarkConstraints | None,
) -> tuple[Warp, float]:
    """Take one Gauss–Newton step on the spline. Return the warp and the step size."""
    assert level.spline_cells
    lattice = warp.displacement.shape[1:]
    y_basis, x_basis = map(splines.compute_knot_projection, lattice, level.spline_cells)
    knots = y_basis @ warp.displacement @ x_basis.T
    penalty = _compute_penalty(level.spline_cells, level.extent, level.stiffness)[0]
    gradient = knots.reshape(2, -1) @ penalty
    for slope, _ in derivatives:
        y_basis, x_basis = map(splines.compute_pixel_basis, slope.shape[1:], level.spline_cells)
        gradient += (y_basis.T @ slope @ x_basis).reshape(2, -1)

    extra_band = None
    if landmarks is not None:
        x, y = landmarks.canvas_points / np.array(level.extent)[:, None]
        y_basis, x_basis = map(splines.evaluate_basis, (y, x), level.spline_cells)
        basis = (y_basis[:, :, None] * x_basis[:, None]).reshape(len(x), -1)
        target = (
            transform_points(np.linalg.inv(warp.affine), landmarks.image_points)
            - landmarks.canvas_points
        )
        gradient += landmarks.weight * (knots.reshape(2, -1) @ basis.T - target) @ basis
        extra_band = splines.to_banded_matrix(landmarks.weight * basis.T @ basis, x_basis.shape[1])
    if landmarks is None and knots[0].size > MAX_KNOTS_FOR_REFACTORISATION:
        factor = level.inlier_cholesky_factor
    else:
        factor = _factorise_hessian(level, [curvature for _, curvature in derivatives], extra_band)
    step = linalg.cho_solve_banded((factor, True), gradient.T.ravel(), check_finite=False)
    step = step.reshape(-1, 2).T.reshape(knots.shape)
    y_basis, x_basis = map(splines.compute_pixel_basis, lattice, level.spline_cells)
    offsets = y_basis @ (knots - step).astype(np.float32) @ x_basis.T
    return replace(warp, displacement=offsets), float(np.abs(offsets - warp.displacement).mean())


@lru_cache(16)
def _compute_penalty(
    cells: tuple[int, int], extent: Extent, stiffness: float
) -> tuple[np.ndarray, ...]:
    """Return the (k, k) roughness penalty on the knots, and its banded form."""
    roughness = splines.compute_roughness_matrix(cells, extent, SMOOTHNESS_DECAY_LENGTH)
    penalty = (stiffness * roughness).astype(np.float32)
    return penalty, splines.to_banded_matrix(penalty, cells[1] + 3)


def _factorise_hessian(
    level: PyramidLevel, curvatures: Sequence[np.ndarray], extra_band: np.ndarray | None = None
) -> np.ndarray:
    """Return the Hessian's lower banded Cholesky factor, with each knot's x and y interleaved.

    `extra_band` is the landmarks' banded contribution, if any.
    """
    assert level.spline_cells
    penalty = _compute_penalty(level.spline_cells, level.extent, level.stiffness)[1]
    xx, xy, yy = penalty.astype(float), np.zeros(penalty.shape), penalty.astype(float)
    for curvature in curvatures:
        for total, component in zip((xx, xy, yy), curvature[[0, 0, 1], [0, 1, 1]], strict=True):
            total += splines.compute_gram_matrix(component, level.spline_cells)
    hessian = np.zeros((2 * len(penalty), 2 * penalty.shape[1]), order="F")
    hessian[::2, ::2], hessian[::2, 1::2] = xx, yy
    hessian[1::2, ::2], hessian[1:-1:2, 1::2] = xy, xy[1:]
    hessian[0] *= 1 + 1e-4
    if extra_band is not None:
        hessian[::2] += extra_band.repeat(2, 1)
    return linalg.cholesky_banded(hessian, overwrite_ab=True, lower=True, check_finite=False)
