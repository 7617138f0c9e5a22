"""Detect a 24-patch ColorChecker as uniform squares on a lattice with the expected colours."""

from collections.abc import Callable, Iterator
from itertools import product

import numpy as np
import skimage
from scipy import ndimage

from catalog.images.colours import linear_to_srgb
from catalog.images.pixels import uint8_to_float

CHART_ROWS, CHART_COLUMNS = 4, 6
FLATNESS_THRESHOLDS = (0.04, 0.09)
"""The maximum colour change over three pixels in a patch: for clean images, then noisy ones."""
MIN_SQUARE_COUNT, MAX_SEED_COUNT, MIN_COLOUR_CORRELATION = 10, 60, 0.8


CHART_COLOURS = np.array(
    [
        [[0.17368, 0.07879, 0.05286], [0.55978, 0.27745, 0.21089], [0.10420, 0.18892, 0.32893]],
        [[0.10574, 0.15075, 0.05084], [0.22744, 0.21241, 0.42645], [0.11529, 0.50744, 0.41113]],
        [[0.74590, 0.20214, 0.02987], [0.05874, 0.10118, 0.38775], [0.56013, 0.08015, 0.11459]],
        [[0.10917, 0.04200, 0.13814], [0.33275, 0.49739, 0.04260], [0.77104, 0.35792, 0.02045]],
        [[0.02096, 0.04753, 0.28413], [0.04606, 0.29205, 0.06148], [0.44617, 0.03641, 0.04055]],
        [[0.84168, 0.57441, 0.00466], [0.52234, 0.07782, 0.28931], [-0.04392, 0.23366, 0.37719]],
        [[0.87953, 0.88503, 0.83425], [0.58449, 0.59217, 0.58448], [0.35769, 0.36708, 0.36527]],
        [[0.19009, 0.19087, 0.18981], [0.08593, 0.08874, 0.08980], [0.03135, 0.03150, 0.03232]],
    ]
).reshape(-1, 3)
"""Linear sRGB, row by row: X-Rite's values for charts made since November 2014, adapted to D65.

A test compares them with colour-science, which as a dependency would add 90 MB to every install.
"""


def find_chart(rgb: np.ndarray) -> np.ndarray | None:
    """Return the (24, 2) x and y of the patch centres in (h, w, 3) uint8 `rgb`, or None.

    The chart may have any orientation. The centres are in the order of CHART_COLOURS.
    """
    image = ndimage.gaussian_filter(uint8_to_float(rgb), 0.7, axes=(0, 1))
    gradient = ndimage.morphological_gradient(np.sqrt(image), (3, 3, 1)).max(-1)
    for threshold in FLATNESS_THRESHOLDS:
        lattices = _iter_lattices(*_find_squares(gradient < threshold))
        charts = (chart for lattice in lattices for chart in _iter_chart_candidates(*lattice))
        scores = [(_score_chart(image, chart), chart) for chart in charts]
        if scores and (best := max(scores, key=lambda pair: pair[0]))[0] > MIN_COLOUR_CORRELATION:
            return best[1]
    return None


def _find_squares(is_flat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (m, 2) centres and (m,) side lengths of the roughly square regions of a mask."""
    components = ndimage.label(is_flat)[0]
    areas = np.bincount(components.ravel())
    components[((areas < 12) | (areas > is_flat.size / 24))[components]] = 0
    squares = []
    for region in skimage.measure.regionprops(components):
        major, minor = np.sqrt(np.add(region.inertia_tensor_eigvals, 1 / 12))
        # A parallelogram's area is 12 times the product of its principal standard deviations.
        if major < 1.7 * minor and abs(region.area / (12 * major * minor) - 0.98) < 0.08:
            squares.append([region.centroid[1] + 0.5, region.centroid[0] + 0.5, region.area**0.5])
    table = np.reshape(squares, (-1, 3))
    return table[:, :2], table[:, 2]


def _iter_lattices(centres: np.ndarray, sides: np.ndarray) -> Iterator[tuple[np.ndarray, Callable]]:
    """Yield each lattice of squares as (m, 2) integer nodes and a homography to image pixels.

    A lattice grows outwards from a seed square and its nearest neighbour of similar size.
    """
    projective = skimage.transform.ProjectiveTransform
    is_used = np.zeros(len(centres), bool)
    for seed in np.argsort(-sides)[:MAX_SEED_COUNT]:
        similar = np.flatnonzero(np.abs(np.log(sides / sides[seed])) < 0.4)
        offsets = (centres[similar] - centres[seed]) @ (1, 1j)
        step = min(offsets[offsets != 0], key=abs, default=0)
        if is_used[seed] or not 0 < abs(step) < 3 * sides[seed]:
            continue
        x, y = centres[seed]
        matrix = np.array([[step.real, -step.imag, x], [step.imag, step.real, y], [0, 0, 1]])
        transform = projective(matrix)
        for radius in (1, 2, 3, CHART_COLUMNS):
            positions = transform.inverse(centres[similar])
            nodes = positions.round()
            inliers = (np.abs(positions - nodes).max(1) < 0.25) & (np.abs(nodes).max(1) <= radius)
            if inliers.sum() > 5 and np.ptp(nodes[inliers], axis=0).min() > 1:
                estimate = projective.from_estimate(nodes[inliers], centres[similar][inliers])
                transform = estimate or transform
        if inliers.sum() >= MIN_SQUARE_COUNT:
            is_used[similar[inliers]] = True
            yield nodes[inliers], transform


def _iter_chart_candidates(nodes: np.ndarray, transform: Callable) -> Iterator[np.ndarray]:
    """Yield (24, 2) patch centres for every offset and orientation that covers enough `nodes`."""
    grid = np.indices((CHART_ROWS, CHART_COLUMNS)).reshape(2, -1).T
    corners = product(range(-CHART_COLUMNS, 1), repeat=2)
    for cells, corner in product((grid, grid[:, ::-1]), corners):
        extent = cells.max(0)
        if ((nodes >= corner) & (nodes <= corner + extent)).all(1).sum() >= MIN_SQUARE_COUNT:
            for flips in product((False, True), repeat=2):
                yield transform(np.where(flips, extent - cells, cells) + corner)


def _score_chart(image: np.ndarray, centres: np.ndarray) -> float:
    """Return the lowest per-channel correlation with CHART_COLOURS, which ignores a colour cast."""
    if not ((centres >= 0) & (centres < image.shape[1::-1])).all():
        return 0
    colours = image[tuple(centres.astype(int).T[::-1])], linear_to_srgb(CHART_COLOURS.clip(0))
    measured, reference = ((rgb - rgb.mean(0)) / (rgb.std(0) + 1e-6) for rgb in colours)
    return float((measured * reference).mean(0).min())
