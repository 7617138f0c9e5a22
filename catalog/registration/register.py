"""Register an image to an atlas, in the same way for training images and new ones."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from catalog.images.codec import resize_image
from catalog.images.pixels import float_to_uint8
from catalog.registration import shape_model
from catalog.registration.atlas import Atlas
from catalog.registration.planes import (
    is_inside_extent,
    make_box_transform,
    make_pixel_grid,
    sample_bilinear,
    transform_points,
)
from catalog.registration.solver import localiser
from catalog.registration.solver.localiser import AtlasMatcher, Detection
from catalog.registration.solver.views import PatchFeatureExtractor
from catalog.registration.warp import Warp, make_similarity_matrix
from catalog.segmentation.align import Pose

FLIP_RETRY_SCORE_FACTOR = 1.3
"""An upside-down specimen can score up to this multiple of the failure threshold."""


@dataclass(frozen=True)
class Registration:
    """The mapping from the atlas to one photograph, and the measurements derived from it."""

    warp: Warp
    """Maps canvas coordinates to the photograph's pixels."""
    image_to_canvas: np.ndarray
    """(3, 3): maps fractions of the atlas image to canvas coordinates."""
    photo_size: tuple[float, float]
    """The width and height of the photograph that `warp` and `pose` refer to."""
    alpha: np.ndarray
    """(h, w) uint8: the refined mask, at the resolution of the registered image."""
    score: float
    """The quality of the match, in 0..1."""
    failed: bool
    shape_scores: np.ndarray
    """(k,) principal component scores, in standard deviations of the first component."""
    log_gains: np.ndarray
    """(3,): the log gains of red, green and blue, relative to the atlas's mean body colour."""
    pose: Pose

    def map_from_atlas(self, points: np.ndarray) -> np.ndarray:
        """Map (m, 2) `points` from fractions of the atlas image to x and y in the photograph."""
        return self.warp(transform_points(self.image_to_canvas, np.asarray(points, float).T)).T

    def map_to_atlas(self, points: np.ndarray) -> np.ndarray:
        """Map (m, 2) `points` from x and y in the photograph to fractions of the atlas image."""
        canvas_points = self.warp.apply_inverse(np.asarray(points, float).T)
        return transform_points(np.linalg.inv(self.image_to_canvas), canvas_points).T

    def scale_by(self, factor: float) -> Self:
        """Return the registration for an image `factor` times as large, such as the original."""
        return replace(
            self,
            warp=self.warp.compose_affine(np.diag([factor, factor, 1])),
            photo_size=(factor * self.photo_size[0], factor * self.photo_size[1]),
            pose=self.pose.scale_by(factor),
        )


def register_image(
    atlas: Atlas,
    rgba: np.ndarray,
    extract_features: PatchFeatureExtractor | None,
    *,
    mask_trusted: bool = False,
) -> Registration:
    """Register (h, w, 4) uint8 `rgba` to `atlas`.

    The alpha channel is an initial mask, which is refined unless `mask_trusted`. An image that does
    not resemble the atlas gets the best available fit, with `failed` set. Raises ValueError if the
    atlas uses patch features and `extract_features` is None.
    """
    if atlas.uses_features and extract_features is None:
        raise ValueError(
            "extract_features is None, but the atlas was trained on patch features. "
            "Pass the feature extractor that it was trained with."
        )
    extract_features = extract_features if atlas.uses_features else None
    detection, score = detect_specimen(
        atlas.matcher, rgba, extract_features, mask_trusted, atlas.metadata.least_score
    )
    return build_registration(atlas, rgba, detection, score)


def detect_specimen(
    matcher: AtlasMatcher,
    rgba: np.ndarray,
    extract_features: PatchFeatureExtractor | None,
    mask_trusted: bool,
    min_score: float,
) -> tuple[Detection, float]:
    """Return the best detection of the specimen in `rgba`, and its score.

    The search starts from the alpha mask. If the score is too low relative to `min_score` and there
    are patch features, it tries other rotations and a view of the full image.
    """
    has_mask = localiser.has_outline(rgba)
    mask_trusted = mask_trusted and has_mask

    def detect_from(matrix: np.ndarray) -> tuple[Detection, float]:
        detection = localiser.initialise_detection(
            matcher, rgba, matrix, extract_features, mask_trusted
        )
        detection = localiser.refine_detection(
            matcher, localiser.realign_view(matcher, rgba, detection, extract_features)
        )
        return detection, localiser.score_detection(matcher, detection)

    def retry_from(best: tuple[Detection, float], matrix: np.ndarray) -> tuple[Detection, float]:
        return max(best, detect_from(matrix), key=lambda result: result[1])

    full_view = localiser.make_full_photo_transform(matcher, rgba)
    best = detect_from(
        localiser.locate_by_outline(matcher, rgba, mask_trusted) if has_mask else full_view
    )
    if not extract_features:
        return best
    centre = complex(*matcher.extent) / 2

    def rotate_view(detection: Detection, rotation: complex) -> np.ndarray:
        matrix = localiser.estimate_similarity(matcher, detection.photo_warp)
        return matrix @ make_similarity_matrix(rotation, centre - rotation * centre)

    # The feature network assumes that the view is upright, so it can confirm a wrong rotation.
    initial = best[0]
    for rotation in (-1, 1j, -1j):
        if best[1] < (FLIP_RETRY_SCORE_FACTOR if rotation == -1 else 1) * min_score:
            best = retry_from(best, rotate_view(initial, rotation))
    if best[1] < min_score and has_mask and not mask_trusted:
        best = retry_from(best, full_view)
    # The winning retry may itself be upside down.
    may_be_inverted = best[0] is not initial and best[1] < FLIP_RETRY_SCORE_FACTOR * min_score
    return retry_from(best, rotate_view(best[0], -1)) if may_be_inverted else best


def compute_body_colour(detection: Detection) -> np.ndarray:
    """Return the specimen's mean RGB colour, (3,) in 0..1."""
    weights = detection.feature_maps.outline**2 + 1e-9
    return (detection.view.rgb * weights).sum((1, 2)) / weights.sum() + 1e-3


def build_registration(
    atlas: Atlas, rgba: np.ndarray, detection: Detection, score: float
) -> Registration:
    """Derive the mask, shape scores, gains and pose from a `detection` in `rgba`."""
    matcher, warp = atlas.matcher, detection.photo_warp
    residual = shape_model.compute_shape_residual(matcher, warp)
    return Registration(
        warp=warp,
        image_to_canvas=make_box_transform(atlas.metadata.box),
        photo_size=(rgba.shape[1], rgba.shape[0]),
        alpha=_compute_alpha(rgba, detection),
        score=score,
        failed=score < atlas.metadata.least_score,
        shape_scores=shape_model.compute_shape_scores(
            residual, atlas.shape_modes, shape_model.compute_shape_weights(matcher)
        ),
        log_gains=np.log(compute_body_colour(detection) / atlas.metadata.colour),
        pose=_compute_pose(matcher, warp),
    )


def _compute_alpha(rgba: np.ndarray, detection: Detection) -> np.ndarray:
    """Return the detection's mask as (h, w) uint8 at the resolution of `rgba`."""
    outline, extent = detection.feature_maps.outline, detection.warp.extent
    if outline.max() < 0.5:
        return np.full(rgba.shape[:2], 255, np.uint8)
    if outline is detection.view.alpha:
        return rgba[..., 3].copy()
    height, width = rgba.shape[:2]
    step = np.sqrt(abs(np.linalg.det(detection.view.matrix))) * extent[0] / outline.shape[1]
    stride = max(1, step)
    points = make_pixel_grid(
        [max(1, round(side / stride)) for side in (height, width)], (width, height)
    )
    points = transform_points(np.linalg.inv(detection.view.matrix), points)
    alpha = sample_bilinear(outline[None], points, extent)[0] * is_inside_extent(points, extent)
    # Move the edge slightly inwards, because edge pixels are partly background.
    return resize_image(float_to_uint8(2 * alpha - 0.85)[..., None], height, width)[..., 0]


def _compute_pose(matcher: AtlasMatcher, warp: Warp) -> Pose:
    """Return the oriented bounding box of the atlas's body under `warp`."""
    matrix = localiser.estimate_similarity(matcher, warp)
    scale = np.sqrt(abs(np.linalg.det(matrix)))
    axes = matrix[:2, :2] / scale
    grid = make_pixel_grid(matcher.view_shape, matcher.extent)
    body_points = grid[:, matcher.mean_mask >= matcher.mean_mask.max() / 2]
    projections = axes.T @ warp(body_points)
    low, high = projections.min(1), projections.max(1)
    x, y = (axes @ (low + high) / 2).tolist()
    width, height = (high - low + scale * matcher.extent[0] / matcher.view_shape[1]).tolist()
    angle = float(np.degrees(np.arctan2(axes[0, 1], axes[1, 1])))
    return Pose(x, y, width, height, angle, bool(np.linalg.det(axes) < 0))
