"""Edit one trait in a specimen's pixels, and leave all other pixels unchanged."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from catalog.images.codec import resample_planes
from catalog.images.colours import lab_to_srgb, srgb_to_lab
from studies.traits.marks import Mark
from studies.traits.specimen import Specimen

FALLOFF_FACTOR = 3
"""A displacement decays to zero over this multiple of its length."""
WORKING_SIDE, BISECTION_STEPS = 640, 14


def stretch_marks(
    specimen: Specimen,
    marks: Sequence[Mark],
    fixed_marks: Sequence[Mark],
    length_factor: float,
    width_factor: float,
) -> np.ndarray:
    """Return the (h, w, 3) pixels with each of `marks` scaled about its centroid.

    The surrounding pixels are displaced smoothly, and `fixed_marks` keep their size and position.
    """
    shifts = np.zeros(specimen.body_mask.shape, np.complex64)
    weights = np.zeros(specimen.body_mask.shape, "f4")
    for mark, factors in [
        *((mark, (length_factor, width_factor)) for mark in marks),
        *((mark, (1, 1)) for mark in fixed_marks),
    ]:
        radius = max(mark.length, mark.width) / 2
        growth = max(abs(factors[0] - 1) * mark.length, abs(factors[1] - 1) * mark.width) / 2
        falloff = max(FALLOFF_FACTOR * growth, 0.3 * mark.width, 2)
        padding = round((FALLOFF_FACTOR + 2) * growth + radius + 3)
        rows, columns = mark.window
        window = (
            slice(max(0, rows.start - padding), min(len(shifts), rows.stop + padding)),
            slice(max(0, columns.start - padding), min(len(shifts.T), columns.stop + padding)),
        )
        y, x = np.mgrid[window]
        offsets = x + 0.5 + 1j * (y + 0.5) - complex(*mark.centroid)
        rotated = offsets / mark.major_axis
        scaled = rotated.real / factors[0] + 1j * rotated.imag / factors[1]
        displacement = scaled * mark.major_axis - offsets
        sources = [y + displacement.imag - rows.start, x + displacement.real - columns.start]
        padded_mask = np.pad(mark.mask, 1).astype("f4")
        outside = ndimage.map_coordinates(padded_mask, np.add(sources, 1), order=1) < 0.5
        if outside.all():
            continue
        distance, nearest = ndimage.distance_transform_edt(outside, return_indices=True)
        decay = _apply_smoothstep(1 - distance / falloff)
        weight = (decay > 0) / (distance + 0.3) ** 2
        shifts[window] += weight * decay * displacement[tuple(nearest)]
        weights[window] += weight
    limits = _compute_shift_limits(specimen.body_mask)
    return _warp_pixels(specimen, _clip_shifts(shifts / np.maximum(weights, 1e-12), limits))


def resize_colour_area(
    specimen: Specimen,
    colour_mask: np.ndarray,
    region_mask: np.ndarray,
    fixed_mask: np.ndarray,
    area_factor: float,
) -> np.ndarray:
    """Return the (h, w, 3) pixels with a colour's area in `region_mask` scaled by `area_factor`.

    The edges of `colour_mask` are moved by a distance found by bisection. All three masks are (h,
    w) bool, and pixels in `fixed_mask` do not move.
    """
    scale = min(1, WORKING_SIDE / max(region_mask.shape))
    shape = [max(2, round(side * scale)) for side in region_mask.shape]
    coverage, region, movable = (
        resample_planes(mask.astype("f4"), *shape)
        for mask in (colour_mask, region_mask, region_mask & ~fixed_mask)
    )
    grid = np.indices(shape)
    target_area = area_factor * (coverage * region).sum()
    shift_limits = _compute_shift_limits(movable > 0.5)

    def compute_shifts(step: float) -> np.ndarray:
        sigma = max(1, 1.2 * abs(step))
        dy, dx = np.gradient(ndimage.gaussian_filter(coverage * region, sigma))
        return _clip_shifts(step * sigma * (2 * np.pi) ** 0.5 * (dx + 1j * dy), shift_limits)

    low, high = 0.0, float(np.sign(area_factor - 1) * 0.1 * (specimen.body_area * scale**2) ** 0.5)
    step = high / 64
    for _ in range(BISECTION_STEPS):
        shifts = compute_shifts(step)
        points = grid + np.stack([shifts.imag, shifts.real])
        warped = ndimage.map_coordinates(coverage, points, order=1)
        undershoots = ((warped * region).sum() < target_area) == (area_factor > 1)
        low, high = (step, high) if undershoots else (low, step)
        step = min(2 * step, (low + high) / 2, key=abs)
    planes = np.dstack([shifts.real, shifts.imag]).astype("f4")
    full_shifts = resample_planes(planes, *region_mask.shape) @ (1, 1j)
    return _warp_pixels(specimen, full_shifts / scale * (region_mask & ~fixed_mask))


def shift_region_colour(
    specimen: Specimen, region_mask: np.ndarray, lab_offset: np.ndarray
) -> np.ndarray:
    """Return the (h, w, 3) pixels with a (3,) CIELAB offset added within (h, w) `region_mask`."""
    rgb = specimen.rgb.copy()
    rgb[region_mask] = lab_to_srgb(srgb_to_lab(rgb[region_mask]) + lab_offset)
    return rgb


def _compute_shift_limits(mask: np.ndarray) -> np.ndarray:
    """Return each pixel's maximum shift, such that nothing outside `mask` is sampled."""
    return (ndimage.distance_transform_edt(mask) - 2).clip(0) / 2


def _clip_shifts(shifts: np.ndarray, limits: np.ndarray) -> np.ndarray:
    return shifts * np.minimum(limits / (np.abs(shifts) + 1e-6), 1)


def _warp_pixels(specimen: Specimen, shifts: np.ndarray) -> np.ndarray:
    """Return the specimen's pixels resampled at the offsets `shifts`, given as dx + i dy."""
    is_moved, rgb = np.abs(shifts) > 0.05, specimen.rgb.copy()
    points = np.argwhere(is_moved).T + np.stack([shifts[is_moved].imag, shifts[is_moved].real])
    for channel in range(3):
        values = ndimage.map_coordinates(specimen.rgb[..., channel], points, "f4", mode="nearest")
        rgb[is_moved, channel] = np.rint(values).clip(0, 255)
    return rgb


def _apply_smoothstep(fraction: np.ndarray) -> np.ndarray:
    fraction = fraction.clip(0, 1)
    return fraction**2 * (3 - 2 * fraction)
