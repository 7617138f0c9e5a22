"""Build the heat map of the angles between trait axes in code space."""

from collections.abc import Iterator

import numpy as np

from studies.report.blocks import FigureBlock, ReportBlock, TableData
from studies.report.context import ReportContext
from studies.report.figures.style import create_figure, plot_heatmap, render_svg
from studies.statistics.association import compute_trait_angles
from studies.statistics.variables import Variable

MAX_AXES, MIN_IMAGES_PER_AXIS = 30, 5


def _iter_axis_candidates(context: ReportContext) -> Iterator[tuple[float, Variable, int]]:
    """Yield (size, variable, class index) for each numeric variable and large enough class.

    A class's size is the smaller of its count and its complement's. A numeric variable's is inf.
    """
    variables = [*context.test_variables, *context.covariates, *context.reported_labels]
    by_name = {variable.name: variable for variable in variables if variable.has_variation}
    for variable in by_name.values():
        if not variable.classes:
            yield np.inf, variable, 0
            continue
        counts = variable.class_counts
        sizes, indices = np.minimum(counts, counts.sum() - counts), np.flatnonzero(counts)
        # Two classes share a single axis.
        for index in indices[1:] if len(indices) == 2 else indices:
            if sizes[index] >= MIN_IMAGES_PER_AXIS:
                yield sizes[index], variable, index


def build_trait_angle_blocks(context: ReportContext) -> Iterator[ReportBlock]:
    """Yield the heat map for up to MAX_AXES axes, or nothing if there are fewer than two."""
    candidates = list(_iter_axis_candidates(context))
    indices = sorted(np.argsort([-size for size, *_ in candidates], kind="stable")[:MAX_AXES])
    if len(indices) < 2:
        return
    traits = [
        variable.build_indicator(class_index) if variable.classes else variable
        for _, variable, class_index in map(candidates.__getitem__, indices)
    ]
    names, codes = [trait.name for trait in traits], context.ladder.codes
    values = np.stack([trait.values for trait in traits], 1)
    degrees = compute_trait_angles(codes.reshape(len(codes), -1), values)
    side = min(10, 5 + len(indices) / 6)
    figure = create_figure(side - 0.8, side)
    axes = figure.subplots()
    plot_heatmap(axes, degrees, names, "degrees", cmap="RdBu", vmin=0, vmax=180)
    for (y, x), angle in np.ndenumerate(degrees if len(indices) <= 12 else np.zeros((0, 0))):
        text_colour = "white" if abs(angle - 90) > 50 else "black"
        axes.text(x, y, f"{angle:.0f}", ha="center", va="center", color=text_colour)
    scope = ""
    if len(indices) < len(candidates):
        scope = f" These are the {len(indices)} largest of {len(candidates)}."
    table = [[name, *row] for name, row in zip(names, degrees, strict=True)]
    yield FigureBlock(
        "Angles between trait axes",
        "A trait's axis is the direction in which the 40 codes change as the trait increases. For "
        f"a class with at least {MIN_IMAGES_PER_AXIS} images, it points from the column's other "
        "classes to that class. At 90°, two traits affect different features; near 0° they affect "
        "the same features, and near 180° they do so in opposite directions. The classes of one "
        f"column tend to lie over 90° apart.{scope}",
        render_svg(figure),
        TableData(["trait", *names], table),
    )
