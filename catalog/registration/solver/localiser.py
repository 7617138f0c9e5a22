"""Locate a specimen in a photograph and fit its warp, level by level."""

from dataclasses import dataclass, replace

import numpy as np

from catalog.registration.planes import Extent, blur_and_resize, make_pixel_grid
from catalog.registration.solver.features import FeatureMaps
from catalog.registration.solver.gauss_newton import PyramidLevel, fit_warp, warp_planes
from catalog.registration.solver.graph_cut import (
    apply_linear_probe,
    predict_body_probability,
    segment_by_graph_cut,
)
from catalog.registration.solver.rotation_search import search_rotation
from catalog.registration.solver.views import (
    PatchFeatureExtractor,
    SpecimenView,
    compute_centroid_and_radius,
    extract_view,
)
from catalog.registration.warp import (
    Warp,
    fit_similarity_matrix,
    make_similarity_matrix,
    remove_folds,
)

COARSE_VIEW_SIDE = 64


@dataclass(frozen=True)
class AtlasMatcher:
    """The templates and linear probes of an atlas, to which photographs are matched."""

    view_shape: tuple[int, int]
    """The height and width of a view."""
    mean_mask: np.ndarray
    """(*view_shape): the mean alpha on the canvas."""
    allow_mirroring: bool
    outline_level: PyramidLevel
    """The affine level that needs no patch features."""
    levels: tuple[PyramidLevel, ...] = ()
    """An affine level, followed by the spline levels from coarse to fine."""
    anatomy_projection: np.ndarray | None = None
    """(dims + 1, k): maps patch features to anatomy planes."""
    mask_head: np.ndarray | None = None
    """(dims + 1, cells): maps patch features to the body probability of each cell of the patch."""
    symmetric: bool = False
    """Whether the canvas has left–right symmetry. Only training uses this."""

    @property
    def extent(self) -> Extent:
        return self.outline_level.extent

    @property
    def lattice_shape(self) -> tuple[int, int]:
        """The rows and columns of a warp's displacement lattice."""
        return max(8, self.view_shape[0] // 4), max(8, self.view_shape[1] // 4)


@dataclass(frozen=True)
class Detection:
    """One view of a photograph, its features, and the warp from the canvas into that view."""

    view: SpecimenView
    patch_features: np.ndarray | None
    feature_maps: FeatureMaps
    warp: Warp
    mask_trusted: bool

    @property
    def photo_warp(self) -> Warp:
        """The warp from the canvas to the photograph's pixels."""
        return self.warp.compose_affine(self.view.matrix)


def has_outline(rgba: np.ndarray) -> bool:
    """Return whether the alpha channel of `rgba` has both foreground and background."""
    return bool(rgba[..., 3].max() >= 128 > rgba[..., 3].min())


def _compute_major_axis(alpha: np.ndarray, extent: Extent) -> tuple[complex, complex]:
    """Return a mask's centroid, and its radius times the unit direction of its major axis."""
    centre, radius = compute_centroid_and_radius(alpha, extent)
    x, y = make_pixel_grid(alpha.shape, extent)
    return centre, radius * np.exp(0.5j * np.angle(np.sum(alpha * (x + 1j * y - centre) ** 2)))


def locate_by_outline(matcher: AtlasMatcher, rgba: np.ndarray, mask_trusted: bool) -> np.ndarray:
    """Return the (3, 3) view transform under which the alpha mask best matches the atlas."""
    alpha = rgba[:: -(-rgba.shape[0] // 128), :: -(-rgba.shape[1] // 128), 3] / 255
    atlas_centre, atlas_axis = _compute_major_axis(matcher.mean_mask, matcher.extent)
    centre, axis = _compute_major_axis(alpha, (rgba.shape[1], rgba.shape[0]))
    matrix = make_similarity_matrix(axis / atlas_axis, centre - atlas_centre * axis / atlas_axis)
    view = extract_view(
        rgba, matrix, compute_coarse_view_shape(matcher.view_shape), matcher.extent, mask_trusted
    )
    feature_maps = FeatureMaps(view.alpha, view.lightness, None)
    warp = search_rotation(matcher.outline_level, feature_maps, matcher.allow_mirroring)
    return estimate_similarity(matcher, warp.compose_affine(matrix))


def compute_coarse_view_shape(view_shape: tuple[int, int]) -> tuple[int, int]:
    """Return `view_shape` reduced to at most about COARSE_VIEW_SIDE² pixels."""
    scale = min(1, COARSE_VIEW_SIDE / (view_shape[0] * view_shape[1]) ** 0.5)
    return round(view_shape[0] * scale), round(view_shape[1] * scale)


def make_full_photo_transform(matcher: AtlasMatcher, rgba: np.ndarray) -> np.ndarray:
    """Return the (3, 3) transform of the smallest view, upright or at 90°, that contains `rgba`."""
    (width, height), (canvas_width, canvas_height) = rgba.shape[1::-1], matcher.extent
    upright_scale = max(width / canvas_width, height / canvas_height)
    rotated_scale = max(height / canvas_width, width / canvas_height)
    rotation = complex(upright_scale) if upright_scale <= rotated_scale else 1j * rotated_scale
    return make_similarity_matrix(
        rotation, (complex(width, height) - rotation * complex(canvas_width, canvas_height)) / 2
    )


def estimate_similarity(matcher: AtlasMatcher, warp: Warp) -> np.ndarray:
    """Return the (3, 3) translation, rotation and scale of `warp`, fitted over the body."""
    warp = replace(warp, displacement=blur_and_resize(warp.displacement, 0, matcher.lattice_shape))
    return fit_similarity_matrix(
        warp, blur_and_resize(matcher.mean_mask, 0, matcher.lattice_shape) + 1e-6
    )


def is_misaligned(matcher: AtlasMatcher, warp: Warp) -> bool:
    """Return whether `warp` is so far from the identity that a new view must be extracted."""
    matrix, centre = estimate_similarity(matcher, warp), np.array([*matcher.extent, 2]) / 2
    rotation = complex(matrix[1, 1], -matrix[0, 1])
    shift = np.abs((matrix @ centre - centre)[:2] / matcher.extent).max()
    return bool(np.linalg.det(matrix) < 0 or abs(rotation - 1) > 0.17 or shift > 0.08)


def compute_feature_maps(
    matcher: AtlasMatcher, view: SpecimenView, patch_features: np.ndarray | None, mask_trusted: bool
) -> FeatureMaps:
    """Return the view's feature maps. The mask head, if any, replaces an untrusted mask."""
    outline, anatomy = view.alpha, None
    if patch_features is not None and matcher.anatomy_projection is not None:
        anatomy = apply_linear_probe(patch_features, matcher.anatomy_projection)
    if patch_features is not None and matcher.mask_head is not None and not mask_trusted:
        body = predict_body_probability(patch_features, matcher.mask_head, matcher.view_shape)
        outline = np.clip(2 * body - 0.5, 0, 1)
    return FeatureMaps(outline, view.lightness, anatomy)


def initialise_detection(
    matcher: AtlasMatcher,
    rgba: np.ndarray,
    matrix: np.ndarray,
    extract_features: PatchFeatureExtractor | None,
    mask_trusted: bool,
) -> Detection:
    """Return a detection with the view at the (3, 3) transform `matrix` and an identity warp."""
    view = extract_view(rgba, matrix, matcher.view_shape, matcher.extent, mask_trusted)
    patches = view.compute_patch_features(extract_features) if extract_features else None
    warp = Warp(np.eye(3), np.zeros((2, *matcher.lattice_shape), np.float32), matcher.extent)
    feature_maps = compute_feature_maps(matcher, view, patches, mask_trusted)
    return Detection(view, patches, feature_maps, warp, mask_trusted)


def fit_rotation(matcher: AtlasMatcher, detection: Detection) -> Detection:
    """Return `detection` with the best affine warp over all rotations, and no displacement."""
    affine = search_rotation(
        matcher.levels[0], detection.feature_maps, matcher.allow_mirroring
    ).affine
    return replace(detection, warp=Warp(affine, 0 * detection.warp.displacement, matcher.extent))


def realign_view(
    matcher: AtlasMatcher,
    rgba: np.ndarray,
    detection: Detection,
    extract_features: PatchFeatureExtractor | None,
) -> Detection:
    """Extract a new view, at most twice, until the specimen is upright and fills it."""
    detection = fit_rotation(matcher, detection)
    for _ in range(2):
        if not is_misaligned(matcher, detection.warp):
            break
        matrix = estimate_similarity(matcher, detection.photo_warp)
        trusted = detection.mask_trusted
        detection = initialise_detection(matcher, rgba, matrix, extract_features, trusted)
        detection = fit_rotation(matcher, detection)
    return detection


def fit_level(level: PyramidLevel, detection: Detection) -> Detection:
    """Return `detection` with its warp refined at `level`."""
    planes = [detection.feature_maps.compute_planes(term.feature_spec) for term in level.terms]
    return replace(detection, warp=fit_warp(level, planes, detection.warp))


def refine_outline(matcher: AtlasMatcher, detection: Detection) -> Detection:
    """Refine an untrusted mask by a graph cut over patch features, the atlas and colours."""
    if detection.mask_trusted or detection.patch_features is None or matcher.mask_head is None:
        return detection
    displacement = remove_folds(detection.warp.displacement, matcher.extent)
    warp = replace(detection.warp, displacement=displacement)
    grid = make_pixel_grid([side // 2 for side in matcher.lattice_shape], matcher.extent)
    inverse_warp = Warp(np.eye(3), warp.apply_inverse(grid) - grid, matcher.extent)
    body_prior = warp_planes(matcher.mean_mask[None], inverse_warp, matcher.view_shape)[0]
    probability = predict_body_probability(
        detection.patch_features, matcher.mask_head, matcher.view_shape
    )
    outline = segment_by_graph_cut(detection.view, probability, body_prior)
    return replace(detection, feature_maps=replace(detection.feature_maps, outline=outline))


def refine_detection(matcher: AtlasMatcher, detection: Detection) -> Detection:
    """Fit the spline levels after an affine fit. The first is enough to refine the mask."""
    for level in matcher.levels[1:2]:
        detection = fit_level(level, detection)
    detection = refine_outline(matcher, detection)
    for level in matcher.levels[2:]:
        detection = fit_level(level, detection)
    displacement = remove_folds(detection.warp.displacement, matcher.extent)
    warp = replace(detection.warp, displacement=displacement)
    return replace(detection, warp=warp)


def score_detection(matcher: AtlasMatcher, detection: Detection) -> float:
    """Return the mask's IoU with the atlas's, times the correlation of their anatomy, in 0..1."""
    body = blur_and_resize(matcher.mean_mask, 0, matcher.lattice_shape)
    outline = blur_and_resize(detection.feature_maps.outline[None], 0, matcher.lattice_shape)
    outline = warp_planes(outline, detection.warp, matcher.lattice_shape)[0]
    score = np.minimum(body, outline).sum() / np.maximum(body, outline).sum()
    for term in matcher.levels[-1].terms:
        if term.feature_spec.kind == "anatomy":
            planes = detection.feature_maps.compute_planes(term.feature_spec)
            observed = warp_planes(planes, detection.warp, term.feature_spec.shape)
            weights = blur_and_resize(body, 0, term.feature_spec.shape)
            score *= max(0, compute_weighted_correlation(observed, term.template, weights))
    return float(score)


def compute_weighted_correlation(
    first: np.ndarray, second: np.ndarray, weights: np.ndarray
) -> float:
    """Return the correlation of two (c, h, w) stacks under (h, w) `weights`, centred per plane."""
    weights = weights / weights.sum()
    first, second = (x - (x * weights).sum((1, 2), keepdims=True) for x in (first, second))
    norms = np.sqrt((weights * first**2).sum() * (weights * second**2).sum())
    return float((weights * first * second).sum() / (norms + 1e-9))
