"""Detect the uniform bars that letterboxing or a frame adds around a photograph."""

import numpy as np

from catalog.images.codec import shrink_image
from catalog.images.pixels import get_border_pixels, uint8_to_float
from catalog.segmentation.mask_geometry import Window, scale_window

DETECTION_SIDE = 384
BAR_TOLERANCE = 0.04
"""The maximum difference in any channel between a bar's pixels and its colour."""
MIN_EDGE_COVERAGE = 0.85
"""The fraction of a bar's inner edge along which the photograph must differ from the bar."""
EDGE_SEARCH_DEPTH = 10
"""In pixels. JPEG ringing starts up to one 8-pixel block before an edge."""
MIN_CONTENT_SIDE = 16
MIN_INSET_AREA_FRACTION = 0.4
"""A smaller rectangle that spans neither axis of the image is an object, not a photograph."""
TEXTURE_GRID_SIDE = 3
MAX_TEXTURE_DRIFT = 0.09
"""The ratio of variance between blocks to that within them. Cluttered scenes exceed it."""
MIN_SENSOR_NOISE = 0.002
"""The mean difference between adjacent pixels above which a bar was photographed, not added."""


def locate_photograph(rgb: np.ndarray) -> Window:
    """Return the row and column slices of (h, w, 3) uint8 `rgb` that exclude any padding.

    Bars are detected in a thumbnail, and their edges are then refined at full resolution.
    """
    thumbnail = uint8_to_float(shrink_image(rgb, DETECTION_SIDE))
    rows, columns = scale_window(find_content_window(thumbnail), thumbnail.shape, rgb.shape)
    radius = int(np.ceil(2 * len(rgb) / len(thumbnail)))
    spans = []
    for lines, span in ((rgb[:, columns], rows), (rgb[rows].swapaxes(0, 1), columns)):
        start = _refine_edge(lines, span.start, radius)
        stop = len(lines) - _refine_edge(lines[::-1], len(lines) - span.stop, radius)
        spans.append(slice(start, stop))
    return spans[0], spans[1]


def _refine_edge(lines: np.ndarray, estimate: int, radius: int) -> int:
    """Return the width of the bar that ends within `radius` of `estimate` in (n, m, 3) `lines`."""
    if not estimate:
        return 0
    start = max(0, estimate - radius - 1)
    strip = lines[start : estimate + radius + 1].astype(np.int16)
    steps = np.append(np.median(np.abs(np.diff(strip, axis=0)).max(-1), axis=1), 0)
    index = int(steps.argmax())
    # Resampling blends the line at the edge with the bar.
    is_blended = steps[index + 1] > 0.1 * steps[index]
    return start + index + 1 + int(is_blended)


def find_content_window(rgb: np.ndarray) -> Window:
    """Return the row and column slices of (h, w, 3) `rgb` in 0..1 that exclude any padding.

    A bar is uniform and ends in a straight, sharp edge along a whole side of the photograph,
    whereas a plain background ends in the specimen's outline. Nested padding is excluded too.
    """
    top, left = 0, 0
    while any(bar_widths := _measure_bars(rgb)):
        rgb = _crop_sides(rgb, bar_widths)
        top, left = top + bar_widths[0], left + bar_widths[2]
    return slice(top, top + rgb.shape[0]), slice(left, left + rgb.shape[1])


def _measure_bars(rgb: np.ndarray) -> list[int]:
    """Return the widths in pixels of the outermost top, bottom, left and right bars."""
    columns = rgb.swapaxes(0, 1)
    sides = rgb, rgb[::-1], columns, columns[::-1]
    margins = [_count_uniform_lines(lines) for lines in sides]
    # An edge spans the gap between the perpendicular bars, so rejecting one bar retests the others.
    while True:
        widths = []
        for index, (lines, margin) in enumerate(zip(sides, margins, strict=True)):
            start, end = margins[2:] if index < 2 else margins[:2]
            widths.append(margin and _locate_edge(lines[:, start : lines.shape[1] - end], margin))
        if np.count_nonzero(widths) == np.count_nonzero(margins):
            break
        margins = [width and margin for width, margin in zip(widths, margins, strict=True)]
    content = _crop_sides(rgb, widths)
    if not any(widths) or min(content.shape[:2]) < MIN_CONTENT_SIDE:
        return [0] * 4
    is_inset = any(widths[:2]) and any(widths[2:])
    if is_inset and content.size < MIN_INSET_AREA_FRACTION * rgb.size:
        return [0] * 4
    bars = [lines[:width] for lines, width in zip(sides, widths, strict=True) if width]
    return [0] * 4 if _is_specimen(content[2:-2, 2:-2], bars) else widths


def _is_specimen(content: np.ndarray, bars: list[np.ndarray]) -> bool:
    """Return whether (h, w, 3) `content` is a rectangular specimen, and `bars` its background.

    Each bar is (width, length, 3), with the outermost line first.
    """
    if _is_homogeneous(content):
        return True
    border = get_border_pixels(content)
    has_plain_border = np.median(np.abs(border - np.median(border, 0)).max(1)) < BAR_TOLERANCE
    # JPEG ringing, which resembles noise, reaches the outermost line of a thin bar.
    is_photographed = all(
        len(bar) > EDGE_SEARCH_DEPTH and np.abs(np.diff(bar[0], axis=0)).mean() > MIN_SENSOR_NOISE
        for bar in bars
    )
    return is_photographed and not has_plain_border


def _is_homogeneous(rgb: np.ndarray) -> bool:
    """Return whether (h, w, 3) `rgb` has one colour or one texture, and so contains no specimen."""
    if np.ptp(rgb, axis=(0, 1)).max() < BAR_TOLERANCE:
        return True
    blocks = [
        block.reshape(-1, 3)
        for band in np.array_split(rgb, TEXTURE_GRID_SIDE)
        for block in np.array_split(band, TEXTURE_GRID_SIDE, axis=1)
    ]
    variances = np.array([block.var(0).sum() for block in blocks])
    between_variance = np.var([block.mean(0) for block in blocks], axis=0).sum()
    # A regular array of specimens has equal blocks too, but it has a plain margin.
    border_variance = get_border_pixels(rgb).var(0).sum()
    return bool(
        min(variances.min(), border_variance) > 0.2 * variances.max()
        and between_variance < MAX_TEXTURE_DRIFT * variances.mean()
    )


def _crop_sides(rgb: np.ndarray, widths: list[int]) -> np.ndarray:
    top, bottom, left, right = widths
    return rgb[top : rgb.shape[0] - bottom, left : rgb.shape[1] - right]


def _count_uniform_lines(lines: np.ndarray) -> int:
    """Return how many leading (n, m, 3) `lines` have one colour, or 0 if all of them do."""
    # The ends of a line may have ringing from a perpendicular bar that is already cropped.
    end_length = min(EDGE_SEARCH_DEPTH, lines.shape[1] // MIN_CONTENT_SIDE)
    lines = lines[:, end_length : lines.shape[1] - end_length]
    colour = np.median(lines[0], 0)
    differing_indices = (
        index for index, line in enumerate(lines) if np.abs(line - colour).max() > BAR_TOLERANCE
    )
    return next(differing_indices, 0)


def _locate_edge(lines: np.ndarray, margin: int) -> int:
    """Return the index of the first of (n, m, 3) `lines` past a bar's edge, or 0 if there is none.

    The first `margin` lines are uniform.
    """
    if lines.shape[1] < MIN_CONTENT_SIDE:
        return 0
    colour, offset = np.median(lines[0], 0), max(0, margin - 2)
    # If the colour continues along both adjacent sides, the edge is a specimen's straight outline.
    if np.abs(lines[:, [0, -1]] - colour).max() <= BAR_TOLERANCE:
        return 0
    distances = np.abs(lines[offset : margin + EDGE_SEARCH_DEPTH] - colour).max(-1)
    lower, upper = np.quantile(distances, (1 - MIN_EDGE_COVERAGE, MIN_EDGE_COVERAGE), axis=1)
    half_step = lower.max() / 2
    edge = int((upper > half_step).argmax())
    if half_step < BAR_TOLERANCE / 4 or edge + 1 == len(lower):
        return 0
    is_sharp = lower[edge + 1] - upper[max(0, edge - 2)] > half_step
    # Resampling blends the line at the edge with the bar.
    is_blended = lower[edge] < 0.9 * lower[edge + 1]
    return offset + edge + int(is_blended) if is_sharp else 0
