"""Build the figures of each group's mean image, their difference map and colour frequencies."""

from collections.abc import Iterator

import numpy as np

from catalog.images.codec import resample_planes
from catalog.images.pixels import float_to_uint8
from studies.report.blocks import FigureBlock, ReportBlock, TableData
from studies.report.comparison.column_tests import ColumnTestResult
from studies.report.comparison.localisation import PIXELWISE_PERMUTATIONS, DifferenceMap
from studies.report.context import ReportContext
from studies.report.figures.image_grid import ColourScale, render_image_grid
from studies.report.figures.style import truncate_text
from studies.statistics.comparison.confounds import ALPHA
from studies.traits.palette import DEFAULT_PALETTE_CLASSES, fit_palette

FREQUENCY_SCALE = ColourScale("proportion of the group", "viridis", 0, 1)
OVERLAY_OPACITY, MAP_INCHES = 0.85, 4.2


def build_group_image_blocks(
    context: ReportContext, test_result: ColumnTestResult, title_prefix: str, is_detailed: bool
) -> Iterator[ReportBlock]:
    """Yield the figures of `test_result`, which must have a difference map.

    Colour frequencies are included only if `is_detailed` is true and the model has an atlas.
    """
    difference_map, variable = test_result.difference_map, test_result.tested_variable
    assert difference_map
    images, masks = context.load_comparison_images(difference_map.rows), difference_map.group_masks
    title = f"{title_prefix} {variable.name}"
    means = np.stack([images[mask].mean(0) for mask in masks.values()]).round().astype(np.uint8)
    labels = [f"{truncate_text(name, 20)}\nn = {mask.sum():,}" for name, mask in masks.items()]
    scope = ""
    if len(images) < len(test_result.rows):
        scope += f" The figure uses {len(images):,} of the {len(test_result.rows):,} images."
    if variable.classes and len(masks) < np.count_nonzero(variable.class_counts):
        scope += f" Only the {len(masks)} largest classes are included."
    if not context.inputs.preprocessor.registrar:
        scope += " The images were not registered, so differences in pose and outline also appear."
    yield FigureBlock(
        f"{title}, mean images",
        f"Each image is the mean of one group's photographs, with no adjustment.{scope}",
        render_image_grid(means[None], [], labels, max_inches=3),
        TableData(["group", "images"], [[name, int(mask.sum())] for name, mask in masks.items()]),
    )
    if difference_map.pixel_test:
        scope += " It is adjusted for imaging conditions." * bool(test_result.adjusted_association)
        yield _build_location_figure(difference_map, images.mean(0) / 255, title, scope)
    if is_detailed and difference_map.body_mask.any() and context.inputs.preprocessor.registrar:
        yield _build_frequency_figure(context, images, difference_map, labels, title)


def _build_location_figure(
    difference_map: DifferenceMap, mean_image: np.ndarray, title: str, caption_suffix: str
) -> FigureBlock:
    """Return the explained variance at each significant position, over a grey `mean_image`."""
    test, mask = difference_map.pixel_test, difference_map.tested_mask
    assert test
    max_effect = max(float(test.explained_variance.max()), 0.01)
    scale = ColourScale("proportion of variation", "plasma", 0, max_effect)
    planes = np.zeros((*mask.shape, 2), np.float32)
    planes[mask] = np.column_stack([test.explained_variance, test.p_values <= ALPHA])
    effects, significance = np.moveaxis(resample_planes(planes, *mean_image.shape[:2]), -1, 0)
    grey = 0.3 + 0.7 * mean_image.mean(-1, keepdims=True)
    opacity = OVERLAY_OPACITY * (significance[..., None] > 0.5)
    image = float_to_uint8(grey + opacity * (scale(effects) - grey))
    (y, x), (height, width) = np.nonzero(mask), mask.shape
    table = np.column_stack([(x + 0.5) / width, (y + 0.5) / height, *test])
    return FigureBlock(
        f"{title}, where",
        "The map shows the proportion of the variation in colour at each position that the column "
        f"explains. It is coloured only where p ≤ {ALPHA}, corrected for all positions by the "
        f"maximum of each of {PIXELWISE_PERMUTATIONS} permutations. Where it is grey, no "
        f"difference was found.{caption_suffix}",
        render_image_grid(image[None, None], [], [], max_inches=MAP_INCHES, colour_scales=[scale]),
        TableData(
            ["atlas_x", "atlas_y", "share", "p_corrected"],
            table[np.argsort(-test.explained_variance)].tolist(),
        ),
    )


def _build_frequency_figure(
    context: ReportContext,
    images: np.ndarray,
    difference_map: DifferenceMap,
    group_labels: list[str],
    title: str,
) -> FigureBlock:
    """Return a map of each palette colour's frequency in each group of `images`."""
    body_mask, group_masks = difference_map.body_mask, difference_map.group_masks
    palette = context.inputs.palette
    source = "the model's palette" if palette else "a palette learned from these images"
    palette = palette or fit_palette(
        images[:: len(images) // 50 + 1, body_mask].reshape(-1, 3), DEFAULT_PALETTE_CLASSES, ""
    )
    classes, names = palette.classify_pixels(images), palette.class_names
    maps = np.array(
        [[(classes[mask] == i).mean(0) for mask in group_masks.values()] for i in range(len(names))]
    )
    grid = np.where(body_mask[..., None], float_to_uint8(FREQUENCY_SCALE(maps)), np.uint8(255))
    rows = zip(names, maps[..., body_mask].mean(-1).tolist(), strict=True)
    colour_labels = [truncate_text(name, 16) for name in names]
    return FigureBlock(
        f"{title}, colour frequencies",
        f"Each map shows the proportion of a group with one colour of {source} at each position.",
        render_image_grid(grid, colour_labels, group_labels, colour_scales=[FREQUENCY_SCALE]),
        TableData(["colour", *group_masks], [[name, *row] for name, row in rows]),
    )
