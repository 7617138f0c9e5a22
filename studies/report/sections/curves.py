"""Build the section with each stage's training curves."""

import math
from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure

from studies.report.blocks import FigureBlock, ReportBlock, TableData, TabsBlock, TextBlock
from studies.report.context import ReportContext
from studies.report.figures.style import ACCENT_COLOUR, PAGE_WIDTH_INCHES, render_svg

GRID_COLUMNS = 4
METRIC_TITLES = {
    "discriminator": "Discriminator loss",
    "generator": "Generator loss",
    "information": "Information loss",
    "variety": "Diversity (real is 1)",
    "precision": "Precision",
    "coverage": "Coverage",
    "pixel": "Squared pixel error",
    "mmd": "MMD from the prior",
    "guide": "Guide",
    "likeness": "Guide",
    "detail": "Error in fine markings",
    "scale": "Spatial scale loss",
    "prior_psnr": "PSNR, standardised (dB)",
    "prior_gap": "Shift to standardise codes",
    "psnr_without_blocks": "PSNR without convolutions (dB)",
    "validation_psnr": "Validation PSNR (dB)",
}
"""Model format 1 stores "guide" as "likeness"."""
UNPLOTTED_METRICS = ("step", "loss", "retries", "setbacks")
"""Model format 1 stores "retries" as "setbacks"."""
_GAN_CAPTION = (
    "The first two losses should fluctuate, with neither reaching zero. "
    "Precision and coverage should rise."
)
_LADDER_CAPTION = "The losses should fall, and the validation PSNR should reach a plateau."
_TRIAL_CAPTION = " Two short trials, with and without pretraining, decide whether it is kept."


def build_training_curves_section(context: ReportContext) -> Iterator[ReportBlock]:
    """Yield a tab of curves for each stage that logged metrics."""
    history = context.inputs.training_history
    if not history:
        yield TextBlock("This model has no training history. Fit it again to record one.")
    elif stages := {name: entries for name, entries in history.curves.items() if entries}:
        yield TabsBlock([(name, [_plot_curves(name, entries)]) for name, entries in stages.items()])


def _plot_curves(stage: str, entries: list[dict[str, float]]) -> FigureBlock:
    """Return one panel per metric in `entries`, which hold the metrics of each logged step."""
    header = list(dict.fromkeys(name for entry in entries for name in entry))
    names = [name for name in header if name not in UNPLOTTED_METRICS] or ["loss"]
    column_count = min(GRID_COLUMNS, len(names))
    row_count = math.ceil(len(names) / column_count)
    # Position the axes manually: automatic layout took half the time of a brief report.
    figure = Figure((PAGE_WIDTH_INCHES * column_count / GRID_COLUMNS, 2 * row_count))
    for (row, column), name in zip(np.ndindex(row_count, column_count), names, strict=False):
        left, bottom = (column + 0.26) / column_count, 1 - (row + 0.76) / row_count
        axes = figure.add_axes((left, bottom, 0.66 / column_count, 0.58 / row_count))
        points = [(entry["step"], entry[name]) for entry in entries if name in entry]
        marker = "." if len(points) < 30 else ""
        axes.plot(*zip(*points, strict=True), color=ACCENT_COLOUR, marker=marker)
        axes.set_title(METRIC_TITLES.get(name, name.replace("_", " ").capitalize()), y=1)
        axes.set_xlabel("step")
        axes.locator_params(nbins=3)
    data = TableData(header, [[entry.get(name) for name in header] for entry in entries])
    caption = _GAN_CAPTION if stage == "gan" else _LADDER_CAPTION
    if stage.startswith("trial"):
        caption += _TRIAL_CAPTION
    return FigureBlock(f"Training curves of {stage}", caption, render_svg(figure), data)
