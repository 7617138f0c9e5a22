"""Locate where in the images a column's groups differ, and estimate the spatial scale."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from catalog.images.codec import resample_planes, resize_image
from catalog.images.colours import srgb_to_lab
from catalog.runtime.errors import UserError
from studies.report.context import ReportContext
from studies.statistics.comparison.comparison import Comparison
from studies.statistics.comparison.confounds import ALPHA
from studies.statistics.comparison.pixelwise_test import (
    PixelwiseTestResult,
    estimate_spot_diameter,
    run_pixelwise_test,
)

MAX_IMAGES, MAX_GROUPS, MAX_PIXELS, PIXELWISE_PERMUTATIONS = 600, 6, 6000, 999
BLUR_SIGMA, BODY_ALPHA_THRESHOLD = 0.7, 0.9


@dataclass(frozen=True)
class DifferenceMap:
    """The pixelwise test of one column."""

    rows: np.ndarray
    """The item rows whose images were compared."""
    group_masks: dict[str, np.ndarray]
    """A boolean mask over `rows` for each of the largest classes, or for each tertile."""
    body_mask: np.ndarray
    """(h, w) bool, at the resolution of the images."""
    tested_mask: np.ndarray
    """`body_mask` at the resolution of the test."""
    pixel_test: PixelwiseTestResult | None = None
    failure_reason: str = ""
    """A clause that explains why `pixel_test` is None."""
    relative_scale: float = np.nan
    """The spatial scale of the difference, as a fraction of the body's longer side."""

    @property
    def significant_fraction(self) -> float:
        """The fraction of the body on which the difference is significant."""
        return float((self.pixel_test.p_values <= ALPHA).mean()) if self.pixel_test else 0

    @property
    def summary_text(self) -> str:
        """A sentence on the extent and spatial scale of the difference."""
        if not self.pixel_test:
            return f"The difference could not be mapped: {self.failure_reason}."
        if not self.significant_fraction:
            return "In the images, no difference was found at any single position."
        text = f"The images differ over {_format_percentage(self.significant_fraction)} of the body"
        if np.isnan(self.relative_scale):
            return f"{text}."
        if self.relative_scale > 0.5:
            return f"{text}, mostly in overall colour or lightness."
        size = _format_percentage(self.relative_scale)
        return f"{text}, at the scale of spots {size} of its size, or of bands half as wide."


def localise_difference(
    context: ReportContext, compared_rows: np.ndarray, comparison: Comparison
) -> DifferenceMap:
    """Test the CIELAB colour at up to about MAX_PIXELS positions, on up to MAX_IMAGES images.

    `compared_rows` are the sorted item rows in `comparison`. If the test is impossible, the result
    has a `failure_reason`.
    """
    variable, ladder = comparison.variable, context.ladder
    classes = variable.get_largest_classes(MAX_GROUPS) if variable.classes else None
    strata = [compared_rows]
    if classes is not None:
        strata = [compared_rows[variable.values == index] for index in classes]
    # Small classes keep all their images, and large classes divide the remainder equally.
    quotas = np.arange(1, MAX_IMAGES + 1)
    quota = quotas[np.minimum.outer(quotas, [*map(len, strata)]).sum(1) <= MAX_IMAGES][-1]
    rows = np.sort(np.concatenate([context.subsample_rows(stratum, quota) for stratum in strata]))
    comparison = comparison.select_rows(np.searchsorted(compared_rows, rows))
    images = context.load_comparison_images(rows)
    mean_rgba = ladder.networks.decode(ladder.codes[rows].mean(0), alpha=True)
    body_mask = resample_planes(mean_rgba[0, ..., 3], *images.shape[1:3]) > BODY_ALPHA_THRESHOLD
    scale = min(1, (MAX_PIXELS / max(body_mask.sum(), 1)) ** 0.5)
    shape = [max(2, round(side * scale)) for side in body_mask.shape]
    tested_mask = resize_image(body_mask[..., None].astype(np.float32), *shape)[..., 0] >= 0.5
    result = DifferenceMap(rows, _build_group_masks(comparison, classes), body_mask, tested_mask)
    if not tested_mask.any():
        return replace(result, failure_reason="the specimens have no image position in common")

    def extract_lab(batch: np.ndarray) -> np.ndarray:
        return srgb_to_lab(batch[:, tested_mask].reshape(-1, 3)).reshape(len(batch), -1, 3)

    images = np.stack([resize_image(image, *shape) for image in images])
    try:
        colours = extract_lab(ndimage.gaussian_filter(images, BLUR_SIGMA, axes=(1, 2)))
        pixel_test = run_pixelwise_test(comparison, colours, PIXELWISE_PERMUTATIONS)
    except UserError as error:
        return replace(result, failure_reason=str(error))
    result = replace(result, pixel_test=pixel_test)
    if not result.significant_fraction:
        return result
    body_length = np.ptp(np.nonzero(tested_mask), axis=1).max() + 1
    diameter = estimate_spot_diameter(comparison, extract_lab(images), tested_mask)
    return replace(result, relative_scale=diameter / body_length)


def _build_group_masks(comparison: Comparison, classes: np.ndarray | None) -> dict[str, np.ndarray]:
    """Return a named row mask for each class index in `classes`, or for each tertile if None."""
    names, values = comparison.variable.classes, comparison.variable.values
    if classes is not None:
        return {names[index]: values == index for index in classes}
    tertiles = np.digitize(values, np.quantile(values, [1 / 3, 2 / 3]), right=True)
    masks = [tertiles == tertile for tertile in np.unique(tertiles)]
    return {f"{values[mask].min():.4g} to {values[mask].max():.4g}": mask for mask in masks}


def _format_percentage(fraction: float) -> str:
    return f"{fraction:.0%}" if fraction >= 0.01 else "under 1%"
