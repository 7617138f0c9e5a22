"""Build the section on likelihood and rarity (DHRL Fig. 3)."""

import math
from collections.abc import Iterator

import numpy as np

from studies.report.blocks import FigureBlock, ReportBlock, TableData, TabsBlock, TextBlock
from studies.report.context import ReportContext
from studies.report.figures.image_grid import render_captioned_grid
from studies.report.figures.style import ACCENT_COLOUR, create_figure, render_svg

EXAMPLE_COUNT, GRID_COLUMNS, TILE_SIZE, MAX_HISTOGRAM_BINS = 12, 6, 160, 40


def build_rarity_section(context: ReportContext) -> Iterator[ReportBlock]:
    """Yield the images at both extremes of each score and, in a full report, the histograms."""
    yield TextBlock(
        "Likelihood is the log density of an image's codes under one Gaussian fitted to the "
        "training images. Rarity is the larger of its distance from the most similar images and "
        "the reconstruction error in its worst patch. Both are standard scores: 0 is the mean of "
        "the training images, and 1 is one standard deviation above it."
    )
    likelihood, rarity = context.typicality_scores.T
    rankings = [
        ("Rarest", -rarity, "Check these for unusual forms, damage and faulty photographs."),
        ("Most typical", rarity, "These have the most similar neighbours."),
        ("Least likely", likelihood, "These are the furthest from the collection's mean."),
        ("Most likely", -likelihood, "These are the nearest to the collection's mean."),
    ]
    yield TabsBlock([(entry[0], [_build_ranking_figure(context, *entry)]) for entry in rankings])
    if not context.options.brief:
        yield _build_histograms(context.typicality_scores)


def _build_ranking_figure(
    context: ReportContext, name: str, sort_keys: np.ndarray, caption: str
) -> FigureBlock:
    """Return the images with the lowest `sort_keys`, up to half of the collection."""
    inputs = context.inputs
    rows = np.argsort(sort_keys, kind="stable")[: min(EXAMPLE_COUNT, math.ceil(len(sort_keys) / 2))]
    table = [[inputs.items.files[row], *context.typicality_scores[row]] for row in rows]
    image_captions = ["{}\nlikelihood {:+.1f}\nrarity {:+.1f}".format(*row) for row in table]
    svg = render_captioned_grid(inputs.load_tiles(rows, TILE_SIZE), image_captions, GRID_COLUMNS)
    data = TableData(["file", "likelihood", "rarity"], table)
    return FigureBlock(f"{name} images", f"{caption} The most extreme is first.", svg, data)


def _build_histograms(scores: np.ndarray) -> FigureBlock:
    """Return histograms of the (n, 2) likelihood and rarity `scores`."""
    figure, table = create_figure(2.4), []
    names = ("likelihood", "rarity")
    for name, values, axes in zip(names, scores.T, figure.subplots(1, 2), strict=True):
        counts, edges = np.histogram(values, min(MAX_HISTOGRAM_BINS, len(values) // 3 + 1))
        axes.stairs(counts, edges, fill=True, color=ACCENT_COLOUR)
        axes.set(xlabel=f"{name} (standard score)", ylabel="images")
        table += [[name, *row] for row in zip(edges, edges[1:], counts, strict=False)]
    return FigureBlock(
        "Likelihood and rarity",
        "Images far into the left tail of likelihood or the right tail of rarity are outliers. "
        "The scores of every image are in codes.csv.",
        render_svg(figure),
        TableData(["score", "from", "to", "images"], table),
    )
