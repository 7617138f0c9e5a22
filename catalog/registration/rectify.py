"""Resample a photograph into atlas coordinates, and deform an atlas image to a shape."""

import numpy as np

from catalog.registration.atlas import Atlas
from catalog.registration.planes import (
    UNIT_BOX,
    Box,
    is_inside_extent,
    make_box_transform,
    make_pixel_grid,
    sample_bilinear,
    transform_points,
)
from catalog.registration.register import Registration
from catalog.registration.resampling import resample_lanczos
from catalog.registration.warp import Warp, remove_folds


def rectify_image(
    atlas: Atlas,
    registration: Registration,
    rgba: np.ndarray,
    height: int,
    width: int,
    box: Box = UNIT_BOX,
) -> np.ndarray:
    """Return the registered photograph in atlas coordinates, as (height, width, 4) uint8.

    `rgba` is the photograph, (h, w, 3 or 4) uint8 at any resolution. `box` is the part to return,
    in fractions of the atlas image. The alpha channel comes from `registration`.
    """
    to_unit_square = np.diag([1 / registration.photo_size[0], 1 / registration.photo_size[1], 1])
    warp = registration.warp.compose_affine(to_unit_square)
    to_canvas = registration.image_to_canvas @ make_box_transform(box)
    gains = np.exp(-registration.log_gains) if atlas.metadata.remove_light else np.ones(3)
    points = warp(transform_points(to_canvas, make_pixel_grid((height, width), (1, 1))))
    return resample_lanczos(rgba, registration.alpha, points, gains)


def deform_to_shape(
    atlas: Atlas, image: np.ndarray, shape: np.ndarray, box: Box = UNIT_BOX
) -> np.ndarray:
    """Deform (h, w, 4) `image`, which shows `box` of the atlas, to the (k,) scores `shape`.

    A shape has no position or size, so the result is translated and shrunk if it would leave the
    frame. It has the dimensions and dtype of `image`.
    """
    extent, modes = atlas.matcher.extent, atlas.shape_modes
    to_canvas = make_box_transform(atlas.metadata.box) @ make_box_transform(box)
    displacement = modes[0] + np.tensordot(np.asarray(shape, np.float32), modes[1:], 1)
    warp = Warp(np.linalg.inv(to_canvas), remove_folds(displacement, extent), extent)
    planes = np.moveaxis(image, -1, 0).astype(np.float32)
    grid = make_pixel_grid(image.shape[:2], (1, 1))
    body_points = warp(transform_points(to_canvas, grid[:, planes[3] >= planes[3].max() / 2]))
    low, high = body_points.min(1), body_points.max(1)
    side = max(1, *(high - low))
    corner = np.clip(0, high - side, low)
    source_points = warp.apply_inverse(corner[:, None, None] + side * grid)
    source_points = transform_points(np.linalg.inv(to_canvas), source_points)
    output = sample_bilinear(planes, source_points, (1, 1))
    output[3] *= is_inside_extent(source_points, (1, 1))
    output = np.moveaxis(output, 0, -1)
    return (np.rint(output) if image.dtype == np.uint8 else output).astype(image.dtype)
