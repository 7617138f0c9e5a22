"""Build the section on attribution by integrated gradients (DHRL Fig. 4)."""

import math
from collections.abc import Iterator

import numpy as np

from catalog.codes import CODE_NAMES, CODES_PER_LEVEL, LEVEL_COUNT, LEVEL_NAMES
from catalog.images.pixels import float_to_uint8
from studies.report.blocks import (
    FigureBlock,
    ReportBlock,
    TableBlock,
    TableData,
    TabsBlock,
    TextBlock,
)
from studies.report.context import ReportContext
from studies.report.figures.image_grid import render_image_grid
from studies.report.overlays import ATTRIBUTION_SCALES, SATURATION_Z_SCORE, overlay_attribution
from studies.report.sections.traversals import format_code_titles
from studies.statistics.attribution import (
    compute_change_maps,
    decode_code_extremes,
    integrate_gradients_per_code,
    standardise_maps,
)

MAX_COMPLETENESS_ERROR = 0.05
MAX_TABLE_PIXELS = 6000
"""The maximum number of pixels in a map's table. Larger images are listed with a stride."""


def build_attribution_section(context: ReportContext) -> Iterator[ReportBlock]:
    """Yield each code's decoder ("acts") and encoder ("evidence") map for the first example."""
    inputs, ladder, row = context.inputs, context.ladder, context.example_rows[0]
    extremes = decode_code_extremes(
        ladder.networks.decode, ladder.codes[row], np.abs(ladder.codes).max(0)
    )
    maps = {"acts": compute_change_maps(extremes)}
    image = inputs.load_ladder_images([row])[0]
    yield TextBlock(
        f"These maps are for {inputs.items.files[row]}. The first two rows reconstruct it with one "
        "code at −max|z| and at +max|z|. The decoder's gradients, integrated between the two, show "
        "where the code acts: deeper orange means a larger change in that pixel's colour."
    )
    check_blocks: list[ReportBlock] = []
    if ladder.encoder_gradient:
        baseline = inputs.compute_mean_image(context.create_rng().permutation(context.sample_rows))
        step_count = context.options.gradient_steps
        maps["evidence"] = integrate_gradients_per_code(
            ladder.encoder_gradient, image, baseline, step_count
        )
        baseline_codes, codes = ladder.networks.encode(np.stack([baseline, image])).reshape(2, -1)
        sums = maps["evidence"].sum((1, 2))
        check_blocks += _build_completeness_blocks(sums, codes - baseline_codes, step_count)
        yield TextBlock(
            "The encoder's gradients, integrated from the collection's mean image to this one, "
            "show which pixels are evidence for the code: red pixels raise it, and blue lower it."
        )
    else:
        yield TextBlock(
            "This model has no gradient graph, so the report cannot show which pixels are evidence "
            "for a code. Fit the model again to add the graph."
        )
    z_scores = {kind: standardise_maps(values) for kind, values in maps.items()}
    grid = np.stack([*extremes, *(overlay_attribution(image, *item) for item in z_scores.items())])
    grid = float_to_uint8(grid).reshape(len(grid), LEVEL_COUNT, CODES_PER_LEVEL, *image.shape)
    stride = math.ceil((image.shape[0] * image.shape[1] / MAX_TABLE_PIXELS) ** 0.5)
    y_range, x_range = (range(0, side, stride) for side in image.shape[:2])
    panels = []
    for level, name in enumerate(LEVEL_NAMES):
        code_slice = slice(level * CODES_PER_LEVEL, (level + 1) * CODES_PER_LEVEL)
        header = [f"{code}_{kind}" for kind in z_scores for code in CODE_NAMES[code_slice]]
        values = np.concatenate([z[code_slice] for z in z_scores.values()]).astype(np.float32)
        table = [[y, x, *values[:, y, x]] for y in y_range for x in x_range]
        figure = FigureBlock(
            f"Attribution of {name}",
            "Each map is converted to standard scores separately, and its colour saturates at "
            f"{SATURATION_Z_SCORE}. It therefore shows the location of an effect, not its size.",
            render_image_grid(
                grid[:, level],
                ["−max", "+max", *z_scores],
                format_code_titles(context)[level].tolist(),
                colour_scales=[ATTRIBUTION_SCALES[kind] for kind in z_scores],
            ),
            TableData(["y", "x", *header], table),
        )
        panels.append((name, [figure]))
    yield TabsBlock(panels)
    yield from check_blocks


def _build_completeness_blocks(
    attribution_sums: np.ndarray, code_changes: np.ndarray, step_count: int
) -> Iterator[ReportBlock]:
    """Yield the completeness check: the (40,) `attribution_sums` should equal `code_changes`."""
    error = np.abs(attribution_sums - code_changes).sum() / max(np.abs(code_changes).sum(), 1e-9)
    is_inaccurate = bool(error > MAX_COMPLETENESS_ERROR)
    advice = " Raise --steps." if is_inaccurate else ""
    yield TextBlock(
        "As a check, each code's evidence should sum to the change in that code. With "
        f"{step_count} steps, the error in the sums is {error:.1%} of the changes.{advice}",
        is_warning=is_inaccurate,
    )
    rows = list(zip(CODE_NAMES, attribution_sums, code_changes, strict=True))
    data = TableData(["code", "sum of evidence", "change in the code"], rows)
    yield TableBlock("Completeness of the evidence", "The two columns should agree.", data, True)
