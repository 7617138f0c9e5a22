"""Train linear probes from patch features to anatomy planes and to body probability."""

from collections.abc import Sequence

import numpy as np
from scipy import linalg, ndimage

from catalog.registration.planes import blur_and_resize, make_pixel_grid, sample_bilinear
from catalog.registration.solver.gauss_newton import warp_planes
from catalog.registration.solver.graph_cut import CELLS_PER_PATCH_SIDE
from catalog.registration.solver.localiser import Detection

ANATOMY_PLANE_COUNT = 16
COVARIANCE_SHRINKAGE = 3.0
"""The ridge on the within-position covariance, as a multiple of its mean variance."""


def _get_patches(detection: Detection) -> np.ndarray:
    assert detection.patch_features is not None
    return detection.patch_features


def fit_anatomy_projection(detections: Sequence[Detection], mean_mask: np.ndarray) -> np.ndarray:
    """Return (dims + 1, k) Fisher discriminant directions, with canvas positions as the classes.

    They vary most between positions and least between specimens, so they encode anatomy and ignore
    colour and pattern. The sample is small, so the covariance is regularised.
    """
    rows, columns, dims = _get_patches(detections[0]).shape
    mask = blur_and_resize(mean_mask, 0, (rows, columns)) > 0.15
    features = np.stack(
        [
            warp_planes(np.moveaxis(_get_patches(item), -1, 0), item.warp, mask.shape)[:, mask].T
            for item in detections
        ]
    )
    means = features.mean(0)
    errors, between = (features - means).reshape(-1, dims), means - means.mean(0)
    within = (errors.T @ errors).astype(float) / len(errors)
    within += (COVARIANCE_SHRINKAGE * np.trace(within) / dims + 1e-9) * np.eye(dims)
    _, directions = linalg.eigh((between.T @ between).astype(float), within)
    weights = directions[:, ::-1][:, :ANATOMY_PLANE_COUNT]
    weights = weights / ((errors @ weights).std() + 0.1 * (between @ weights).std() + 1e-9)
    return np.vstack([weights, -means.mean(0) @ weights]).astype(np.float32)


def _fit_ridge(patches: np.ndarray, targets: np.ndarray, penalty: float) -> np.ndarray:
    """Return (dims + 1, k) weights, bias last, from (n, dims) `patches` to (n, k) `targets`."""
    patch_mean, target_mean = patches.mean(0), targets.mean(0)
    centred = patches - patch_mean
    gram = (centred.T @ centred).astype(float)
    gram += (penalty * np.trace(gram) / len(gram) + 1e-9) * np.eye(len(gram))
    weights = np.linalg.solve(gram, centred.T @ (targets - target_mean).astype(np.float32))
    return np.vstack([weights, target_mean - patch_mean @ weights]).astype(np.float32)


def fit_initial_mask_head(detections: Sequence[Detection], mean_mask: np.ndarray) -> np.ndarray:
    """Return a (dims + 1, CELLS_PER_PATCH_SIDE²) mask head, self-trained on unambiguous patches.

    A position inside nearly every initial mask is body, and one inside few is a mount or a ruler.
    Other positions, where most specimens may have a mount, are used only after the head has
    classified them.
    """
    shape, extent = _get_patches(detections[0]).shape[:2], detections[0].warp.extent
    core = ndimage.binary_erosion(mean_mask > 0.9 * mean_mask.max(), iterations=2)
    maps = blur_and_resize(np.stack([mean_mask, core]), 0, (2 * shape[0], 2 * shape[1]))
    frequency, in_core = np.stack(
        [
            sample_bilinear(maps, item.warp.apply_inverse(make_pixel_grid(shape, extent)), extent)
            for item in detections
        ],
        1,
    ).reshape(2, -1)
    alpha = np.ravel([blur_and_resize(item.view.alpha, 0, shape) for item in detections])
    patches = np.concatenate(
        [_get_patches(item).reshape(shape[0] * shape[1], -1) for item in detections]
    )
    certain_body = (alpha > 0.9) & (in_core > 0.6)
    certain_background = ((alpha < 0.1) & (frequency < 0.7)) | (frequency < 0.2)
    is_body, labelled = certain_body, certain_body | certain_background
    for _ in range(3):
        head = _fit_ridge(patches[labelled], is_body[labelled, None], 0.1)
        prediction = patches @ head[:-1, 0] + head[-1, 0]
        is_body = certain_body | (~certain_background & (prediction > 0.75) & (alpha > 0.9))
        labelled = is_body | certain_background | (prediction < 0.35)
    return np.repeat(head, CELLS_PER_PATCH_SIDE**2, 1)


def fit_mask_head(detections: Sequence[Detection]) -> np.ndarray:
    """Return a (dims + 1, CELLS_PER_PATCH_SIDE²) mask head, fitted to the detections' masks."""
    rows, columns, dims = _get_patches(detections[0]).shape
    side = CELLS_PER_PATCH_SIDE
    shape = (rows * side, columns * side)
    cells = np.stack([blur_and_resize(item.feature_maps.outline, 0, shape) for item in detections])
    targets = cells.reshape(-1, rows, side, columns, side).swapaxes(2, 3).reshape(-1, side**2)
    patches = np.concatenate([_get_patches(item).reshape(-1, dims) for item in detections])
    return _fit_ridge(patches, targets, 0.03)
