"""Operations on masks: connected components, bounding boxes and edge refinement."""

import numpy as np
from scipy import ndimage

from catalog.images.codec import resize_image, shrink_image
from catalog.images.pixels import float_to_uint8, uint8_to_float

Window = tuple[slice, slice]
EIGHT_CONNECTED = np.ones((3, 3), bool)


def select_largest_component(mask: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return the 8-connected component of a non-empty `mask` with the largest sum of `weight`."""
    components, _ = ndimage.label(mask, EIGHT_CONNECTED)
    return components == 1 + np.bincount(components.ravel(), weight.ravel())[1:].argmax()


def select_seeded_components(mask: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """Return the 4-connected components of `mask` that contain a pixel of the mask `seeds`."""
    components, count = ndimage.label(mask)
    seeded = np.zeros(count + 1, bool)
    seeded[components[seeds]] = True
    return seeded[components] & mask


def fill_holes(mask: np.ndarray) -> np.ndarray:
    """Return `mask` with its holes filled. Labelling is much faster than `binary_fill_holes`."""
    border = np.ones_like(mask)
    border[1:-1, 1:-1] = False
    return ~select_seeded_components(~mask, border)


def compute_bounding_window(
    mask: np.ndarray, margin: float = 0, shape: tuple[int, ...] | None = None
) -> Window:
    """Return the row and column slices of the bounding box of a non-empty `mask`.

    Each side is padded by `margin` times the box's longer side. With `shape`, the slices index the
    same image resized to `shape`.
    """
    shape = (shape or mask.shape)[:2]
    spans = []
    for axis, side in enumerate(shape):
        indices = np.flatnonzero(mask.any(1 - axis))
        spans.append(np.array([indices[0], indices[-1] + 1]) * side / mask.shape[axis])
    padding = margin * max(stop - start for start, stop in spans)
    rows, columns = (
        slice(max(0, int(start - padding)), min(side, int(np.ceil(stop + padding))))
        for (start, stop), side in zip(spans, shape, strict=True)
    )
    return rows, columns


def scale_window(window: Window, shape: tuple[int, ...], target_shape: tuple[int, ...]) -> Window:
    """Return `window` of an image of `shape` in the pixels of the same image at `target_shape`."""
    rows, columns = (
        slice(round(span.start * scale), round(span.stop * scale))
        for axis, span in enumerate(window)
        for scale in [target_shape[axis] / shape[axis]]
    )
    return rows, columns


def refine_mask_edges(mask: np.ndarray, rgb: np.ndarray) -> np.ndarray:
    """Upsample a coarse (m, n) `mask` in 0..1 to (h, w) uint8, following the edges of `rgb`.

    `rgb` is (h, w, 3) uint8. This is the fast guided filter (He and Sun 2015): the mask is fitted
    locally as a linear function of colour at low resolution, and the fit is applied at full
    resolution.
    """
    height, width = rgb.shape[:2]
    guide = uint8_to_float(shrink_image(rgb, min(640, 2 * max(mask.shape))))
    target = resize_image(mask[..., None].astype(np.float32), *guide.shape[:2])
    side = 2 * round(1.5 * max(guide.shape[:2]) / max(mask.shape)) + 1

    def box_filter(planes: np.ndarray) -> np.ndarray:
        return ndimage.uniform_filter(planes, side, axes=(0, 1))

    mean_colour, mean_mask = box_filter(guide), box_filter(target)
    edge = (mean_mask[..., 0] > 0.01) & (mean_mask[..., 0] < 0.99)
    covariance = box_filter(guide[..., None] * guide[..., None, :])[edge]
    covariance -= mean_colour[edge][..., None] * mean_colour[edge][:, None]
    cross_cov = (box_filter(guide * target) - mean_colour * mean_mask)[edge]
    slope = np.zeros_like(guide)
    slope[edge] = np.linalg.solve(covariance + 1e-3 * np.eye(3), cross_cov[..., None])[..., 0]
    model = box_filter(np.dstack([slope, mean_mask - (slope * mean_colour).sum(-1, keepdims=True)]))

    alpha = resize_image(model[..., 3:], height, width)[..., 0].copy()
    for channel in range(3):
        alpha += (
            resize_image(model[..., channel, None] / 255, height, width)[..., 0] * rgb[..., channel]
        )
    return float_to_uint8(3 * alpha - 1)
