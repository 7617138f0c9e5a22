"""Convert ImageJ ROIs to the shapes that ImageJ fills."""

import numpy as np
from roifile import ROI_OPTIONS, ROI_SUBTYPE, ROI_TYPE, ImagejRoi
from scipy.interpolate import CubicSpline

from catalog.annotations.shapes import (
    MAX_VERTEX_COUNT,
    AnnotationShape,
    make_ellipse_shape,
    make_polygon_shape,
)
from catalog.images.frames import FrameSize

_POLYGON_TYPES = (ROI_TYPE.POLYGON, ROI_TYPE.FREEHAND, ROI_TYPE.TRACED)
_MIN_SPLINE_SAMPLE_COUNT, _MIN_KNOT_INTERVAL, _CORNER_SAMPLE_COUNT = 100, 1e-3, 24
_MAX_WRAPPED_KNOT_COUNT = 7


def parse_roi(roi: ImagejRoi) -> AnnotationShape | str:
    """Return the shape of `roi`, or its type name if it has no area."""
    # ImageJ's default ROI name is its position, such as 0123-0456.
    name = "" if roi.name.replace("-", "").isdigit() else roi.name
    if roi.subtype in (ROI_SUBTYPE.TEXT, ROI_SUBTYPE.IMAGE):
        return roi.subtype.name.lower()
    if roi.roitype not in (*_POLYGON_TYPES, ROI_TYPE.RECT, ROI_TYPE.OVAL):
        return roi.roitype.name.lower()
    if roi.roitype == ROI_TYPE.OVAL:
        centre, radii = _get_centre_and_radii(roi)
        return make_ellipse_shape(name, *centre, *radii)
    if roi.roitype in _POLYGON_TYPES and roi.options & ROI_OPTIONS.SPLINE_FIT:
        vertices = _sample_closed_spline(np.asarray(roi.coordinates()))
    elif roi.roitype == ROI_TYPE.RECT and not roi.composite and roi.rounded_rect_arc_size > 0:
        vertices = _sample_rounded_rectangle(roi)
    else:
        return make_polygon_shape(name, *roi.coordinates(multi=True), holes=True)
    return make_polygon_shape(name, vertices, fill_ring=_fill_pixel_centres)


def _fill_pixel_centres(ring: np.ndarray, frame: FrameSize) -> np.ndarray:
    """Return the bool mask of pixels whose centres are in the (n, 2) `ring`, by the even-odd rule.

    pycocotools rounds vertices to a fifth of a pixel, which displaces a densely sampled curve.
    """
    crossings = np.zeros((frame.height, frame.width + 1), bool)
    for (x0, y0), (x1, y1) in zip(ring, np.roll(ring, -1, axis=0), strict=True):
        rows = np.arange(*np.floor(np.sort([y0, y1]) + 0.5).clip(0, frame.height).astype(int))
        x = x0 + (rows + 0.5 - y0) * (x1 - x0) / (y1 - y0)
        crossings[rows, np.floor(x + 0.5).clip(0, frame.width).astype(int)] ^= True
    return np.logical_xor.accumulate(crossings, axis=1)[:, :-1]


def _get_centre_and_radii(roi: ImagejRoi) -> tuple[np.ndarray, np.ndarray]:
    """Return the (x, y) centre and the half extents of the bounding box of `roi`."""
    if roi.subpixelrect:
        origin, extents = (roi.xd, roi.yd), (roi.widthd, roi.heightd)
    else:
        origin, extents = (roi.left, roi.top), (roi.right - roi.left, roi.bottom - roi.top)
    radii = np.divide(extents, 2)
    return radii + origin, radii


def _sample_closed_spline(knots: np.ndarray) -> np.ndarray:
    """Return (m, 2) vertices of ImageJ's Fit Spline through the (n, 2) `knots`.

    It is a natural cubic spline with centripetal parametrisation, sampled every two pixels.
    Knots are wrapped around both ends, so that it approximates a periodic spline.
    """
    if len(knots) < 3:
        return knots
    wrap_count = min(len(knots), _MAX_WRAPPED_KNOT_COUNT)
    padded_knots = np.pad(knots.astype(float), ((wrap_count, wrap_count + 1), (0, 0)), "wrap")
    chord_lengths = np.linalg.norm(np.diff(padded_knots, axis=0), axis=1)
    parameters = np.append(0, np.sqrt(chord_lengths).clip(_MIN_KNOT_INTERVAL).cumsum())
    spline = CubicSpline(parameters, padded_knots, bc_type="natural")
    start, end = wrap_count, wrap_count + len(knots)
    perimeter = chord_lengths[start:end].sum()
    sample_count = int(np.clip(perimeter / 2, _MIN_SPLINE_SAMPLE_COUNT, MAX_VERTEX_COUNT))
    return spline(np.linspace(parameters[start], parameters[end], sample_count))


def _sample_rounded_rectangle(roi: ImagejRoi) -> np.ndarray:
    """Return (m, 2) vertices of `roi`, whose `rounded_rect_arc_size` is the corner diameter."""
    centre, radii = _get_centre_and_radii(roi)
    corner_radii = np.minimum(radii, roi.rounded_rect_arc_size / 2)
    angles = np.linspace(0, np.pi / 2, _CORNER_SAMPLE_COUNT)
    arc = radii - corner_radii + corner_radii * np.column_stack([np.cos(angles), np.sin(angles)])
    half_outline = np.vstack([arc, arc[::-1] * (-1, 1)])
    return centre + np.vstack([half_outline, -half_outline])
