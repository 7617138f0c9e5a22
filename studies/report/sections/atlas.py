"""Build the atlas section: the mean specimen, its shape components and the worst registrations."""

from collections.abc import Iterator

import numpy as np

from catalog.images.pixels import composite_uint8_on_white, float_to_uint8
from catalog.registration.atlas import Atlas
from catalog.registration.rectify import deform_to_shape
from studies.report.blocks import FigureBlock, ReportBlock, TableData, TextBlock, format_count
from studies.report.context import ReportContext
from studies.report.figures.image_grid import render_captioned_grid, render_image_grid
from studies.report.inputs import ReportInputs

WORST_FIT_COUNT, SHAPE_MODE_COUNT, GRID_COLUMNS = 12, 4, 6
MODE_Z_SCORES = (-2, 0, 2)
_WARP_DESCRIPTIONS = {
    "affine": "The warps only translate, rotate and stretch the specimen",
    "coarse": "The warps align the outline, the anatomy and thin lines such as veins",
    "fine": "The warps align the outline, the anatomy and each marking that the collection shares",
}


def build_atlas_section(context: ReportContext) -> Iterator[ReportBlock]:
    """Yield the atlas section. The model must have an atlas."""
    inputs = context.inputs
    assert inputs.preprocessor.registrar
    atlas = inputs.preprocessor.registrar.value.atlas
    yield TextBlock(
        "Every specimen is registered to one atlas, so a code always refers to the same position. "
        f"{_WARP_DESCRIPTIONS[atlas.metadata.freedom]} (atlas.freedom). Warping slightly changes "
        "a marking's size and shape, so measure those on the photographs, not on these images."
    )
    yield TextBlock(
        "Each specimen's overall colour and brightness were removed from its pattern, including "
        "any real differences in them. They are the light columns of codes.csv "
        "(atlas.remove_light)."
        if atlas.metadata.remove_light
        else "Overall colour and brightness are part of the pattern, so the codes also contain any "
        "differences in illumination (atlas.remove_light)."
    )
    yield _build_shape_figure(inputs, atlas)
    yield from _build_worst_fit_blocks(inputs, atlas.metadata.least_score)


def _build_shape_figure(inputs: ReportInputs, atlas: Atlas) -> FigureBlock:
    """Return the mean specimen, deformed along each of the leading shape components."""
    names = inputs.preprocessor.plan.shape_names
    stds = np.array([inputs.get_measure(name).std() for name in names])
    fractions = stds**2 / (np.square(stds).sum() + 1e-12)
    images = [
        [
            composite_uint8_on_white(deform_to_shape(atlas, atlas.mean_image, z_score * axis))
            for axis in np.diag(stds)[:SHAPE_MODE_COUNT]
        ]
        for z_score in MODE_Z_SCORES
    ]
    titles = [f"{name}\n{fraction:.0%}" for name, fraction in zip(names, fractions, strict=True)]
    return FigureBlock(
        "The atlas and its shapes",
        "The middle row is the mean specimen. The other rows deform it by two standard deviations "
        "of one shape component, whose percentage of the shape variance is given. Shape also "
        "includes how a specimen was pinned or posed.",
        render_image_grid(np.array(images), ["−2", "mean", "+2"], titles[:SHAPE_MODE_COUNT]),
        TableData(["shape", "deviation", "share"], list(zip(names, stds, fractions, strict=True))),
    )


def _build_worst_fit_blocks(inputs: ReportInputs, min_score: float) -> Iterator[ReportBlock]:
    """Yield the images with the lowest atlas fit, and a warning if any is below `min_score`."""
    scores, files = inputs.get_measure("atlas_fit"), inputs.items.files
    if failure_count := int((scores < min_score).sum()):
        yield TextBlock(
            f"The atlas fits {format_count(failure_count, 'image')} poorly, with a score below "
            f"{min_score:.2f}. Their codes and shapes may be wrong.",
            is_warning=True,
        )
    rows = np.argsort(scores, kind="stable")[:WORST_FIT_COUNT]
    captions = [f"{files[row]}\nfit {scores[row]:.2f}" for row in rows]
    images = float_to_uint8(inputs.load_ladder_images(rows))
    yield FigureBlock(
        "The worst fits",
        f"The fit to the atlas is scored from 0 to 1, and the median is {np.median(scores):.2f}. "
        "These images score lowest, and are shown as the autoencoder receives them. Check for "
        "mounts, missing wings and specimens that are upside down.",
        render_captioned_grid(images, captions, GRID_COLUMNS),
        TableData(["file", "atlas_fit"], [[files[row], scores[row]] for row in rows]),
    )
