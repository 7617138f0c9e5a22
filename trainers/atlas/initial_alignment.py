"""Align a sample coarsely: choose the specimens' orientation and a canvas that contains them."""

from collections.abc import Sequence

import numpy as np

from catalog.images.codec import shrink_image
from catalog.registration.planes import Extent, blur_and_resize
from catalog.registration.solver import localiser
from catalog.registration.solver.features import FeatureMaps
from catalog.registration.solver.localiser import AtlasMatcher, Detection
from catalog.registration.solver.views import extract_view
from catalog.registration.warp import Warp, make_similarity_matrix
from catalog.segmentation.align import estimate_pose, fit_reference_pose
from trainers.atlas.congealing import compute_mean_mask, congeal_level
from trainers.atlas.schedule import OUTLINE_LEVEL, choose_view_shape

CANVAS_MARGIN = 0.07
"""The margin on each side of a typical specimen, as a fraction of its size."""
SYMMETRY_IOU_THRESHOLD = 0.88
"""The IoU of the mean mask with its mirror image above which the atlas is made symmetric."""


def build_initial_matcher(
    images: Sequence[np.ndarray], masks_trusted: Sequence[bool], uses_features: bool
) -> AtlasMatcher:
    """Return a matcher with only an outline level, from segmented (h, w, 4) uint8 `images`."""
    thumbnails = [shrink_image(image, 192) for image in images]
    reference = fit_reference_pose(thumbnails)
    poses = [
        estimate_pose(thumbnail, reference).scale_by(image.shape[1] / thumbnail.shape[1])
        for thumbnail, image in zip(thumbnails, images, strict=True)
    ]
    root = reference.aspect**0.5
    width, height = root + 2 * CANVAS_MARGIN * root**0.5, 1 / root + 2 * CANVAS_MARGIN / root**0.5
    zoom = (width * height) ** 0.5
    sides = [zoom * (pose.width * pose.height) ** 0.5 for pose in poses]
    view_shape = choose_view_shape(width / height, float(np.median(sides)), uses_features)
    extent = _compute_extent(view_shape)
    padding_factor = max(width / zoom / extent[0], height / zoom / extent[1])
    matrices = []
    for pose, side in zip(poses, sides, strict=True):
        rotation = padding_factor * side * np.exp(-1j * np.radians(pose.angle))
        centre = complex(-extent[0] if pose.mirrored else extent[0], extent[1]) / 2
        matrices.append(
            make_similarity_matrix(
                rotation, complex(pose.x, pose.y) - rotation * centre, pose.mirrored
            )
        )

    detections = initialise_coarse_detections(view_shape, images, matrices, masks_trusted)
    level, detections = congeal_level(OUTLINE_LEVEL, detections, view_shape, False)
    mask = compute_mean_mask(detections, localiser.compute_coarse_view_shape(view_shape))
    iou = np.minimum(mask, mask[:, ::-1]).sum() / np.maximum(mask, mask[:, ::-1]).sum()
    if symmetric := bool(not reference.mirror and iou > SYMMETRY_IOU_THRESHOLD):
        level, detections = congeal_level(OUTLINE_LEVEL, detections, view_shape, True)
        mask = compute_mean_mask(detections, localiser.compute_coarse_view_shape(view_shape))
    return AtlasMatcher(
        view_shape,
        blur_and_resize(mask, 0, view_shape),
        reference.mirror,
        level,
        symmetric=symmetric,
    )


def initialise_coarse_detections(
    view_shape: tuple[int, int],
    images: Sequence[np.ndarray],
    matrices: Sequence[np.ndarray],
    masks_trusted: Sequence[bool],
) -> list[Detection]:
    """Return low-resolution detections at `matrices`, with identity warps and no patch features."""
    identity = Warp(np.eye(3), np.zeros((2, 1, 1), np.float32), _compute_extent(view_shape))
    detections = []
    for image, matrix, trusted in zip(images, matrices, masks_trusted, strict=True):
        view = extract_view(
            image, matrix, localiser.compute_coarse_view_shape(view_shape), identity.extent, trusted
        )
        feature_maps = FeatureMaps(view.alpha, view.lightness, None)
        detections.append(Detection(view, None, feature_maps, identity, trusted))
    return detections


def _compute_extent(view_shape: tuple[int, int]) -> Extent:
    """Return a canvas extent of area 1, so that stiffness is comparable across collections."""
    return (view_shape[1] / view_shape[0]) ** 0.5, (view_shape[0] / view_shape[1]) ** 0.5
