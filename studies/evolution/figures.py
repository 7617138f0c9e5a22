"""Plot fitness, density and allele frequencies under one landscape (DHRL Fig. 5a, S4)."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy.ndimage import gaussian_filter

from catalog.codes import CODE_NAMES
from catalog.runtime.atomic import write_atomically, write_bytes
from studies.evolution.history import FIXATION_FREQUENCY, PopulationHistory
from studies.report.figures.style import (
    ACCENT_COLOUR,
    GREY,
    create_figure,
    render_svg,
    truncate_text,
    use_report_style,
)

DENSITY_BIN_COUNT = 96


@use_report_style()
def plot_fitness(
    landscape_name: str,
    selection_histories: Sequence[PopulationHistory],
    drift_histories: Sequence[PopulationHistory],
    landscape_index: int,
) -> Figure:
    """Plot mean fitness by generation. `landscape_index` selects the drift histories' landscape."""
    caption = "Mean fitness of each replicate. Bands are ±1 SD."
    figure = _create_figure(landscape_name, 6.5, 4.2, caption)
    axes = figure.subplots()
    for history in drift_histories:
        label = "drift" if history is drift_histories[0] else None
        mean = history.fitness_statistics[:, 0, landscape_index]
        axes.plot(history.scored_generations, mean, color=GREY, lw=1, label=label)
    for history in selection_histories:
        mean, sd, _ = history.fitness_statistics[..., 0].T
        generations, opacity = history.scored_generations, 0.15 / len(selection_histories)
        axes.fill_between(generations, mean - sd, mean + sd, fc=ACCENT_COLOUR, alpha=opacity)
        label = "selection" if history is selection_histories[0] else None
        axes.plot(generations, mean, color=ACCENT_COLOUR, label=label)
    axes.set(xlabel="generation", ylabel="fitness")
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5], integer=True))
    axes.legend()
    return figure


def project_genomes(genomes: np.ndarray) -> np.ndarray:
    """Project (..., loci) genomes to (..., 2) on their first two principal axes."""
    rows = genomes.reshape(-1, genomes.shape[-1])
    axes = np.linalg.eigh(np.cov(rows.T)).eigenvectors[:, :-3:-1]
    return (genomes - rows.mean(0)) @ axes


@use_report_style()
def plot_density(
    landscape_name: str, generations: Sequence[int], coordinates: np.ndarray
) -> Figure:
    """Plot one density panel per generation, from (generations, individuals, 2) `coordinates`."""
    caption = "Darker is denser, within each panel. Grey dots are the founders."
    figure = _create_figure(landscape_name, 9.5, 3.8, caption)
    low, high = coordinates.min((0, 1)), coordinates.max((0, 1))
    margin = 0.08 * (high - low) + 0.1
    extent = np.stack([low - margin, high + margin], 1)
    panels = figure.subplots(1, len(generations), sharex=True, sharey=True)
    for axes, generation, points in zip(panels, generations, coordinates, strict=True):
        counts, x_edges, y_edges = np.histogram2d(*points.T, bins=DENSITY_BIN_COUNT, range=extent)
        # Scott's bandwidth, applied on a grid because a clonal population has singular covariance.
        sigmas = points.std(0) * len(points) ** (-1 / 6) / np.diff(extent)[:, 0] * DENSITY_BIN_COUNT
        density = gaussian_filter(counts, np.maximum(sigmas, 1)).T
        centres = [(edges[1:] + edges[:-1]) / 2 for edges in (x_edges, y_edges)]
        axes.scatter(*coordinates[0, :2000].T, s=2, color=GREY, alpha=0.4, lw=0, rasterized=True)
        levels = density.max() * np.linspace(0.05, 1, 9)
        axes.contourf(*centres, density, levels, cmap="Oranges", alpha=0.85)
        axes.set(title=f"generation {generation}", xlabel="first principal axis")
    panels[0].set_ylabel("second principal axis")
    return figure


@use_report_style()
def plot_alleles(landscape_name: str, histories: Sequence[PopulationHistory]) -> Figure:
    """Plot allele statistics in one column per history: selection, then optionally drift."""
    caption = (
        "Each row is a code. Under selection its mean moves from zero and one allele becomes fixed."
    )
    figure = _create_figure(landscape_name, 2 + 4 * len(histories), 9, caption)
    panels = figure.subplots(2, len(histories), sharex=True, sharey=True, squeeze=False)
    limit = max(np.abs(history.get_allele_statistic("mean")).max() for history in histories)
    row_specs = [
        ("mean", "mean of the code", "RdBu_r", -limit, limit),
        ("share", "frequency of the commonest non-zero allele", "Oranges", 0, 1),
    ]
    for row, (statistic, label, cmap, low, high) in zip(panels, row_specs, strict=True):
        for axes, history in zip(row, histories, strict=True):
            values = history.get_allele_statistic(statistic).T
            generations, loci = history.snapshot_generations, range(len(values))
            mesh = axes.pcolormesh(generations, loci, values, cmap=cmap, vmin=low, vmax=high)
            mesh.set_rasterized(True)
        figure.colorbar(mesh, ax=row, label=label)
    for top, bottom, history, title in zip(
        *panels, histories, ("selection", "drift"), strict=False
    ):
        top.set_title(title)
        bottom.set_xlabel(f"generation. A dot marks fixation (frequency {FIXATION_FREQUENCY:.0%})")
        _mark_fixation(bottom, history)
    panels[0, 0].set_yticks(range(len(CODE_NAMES)), CODE_NAMES)
    for axes in panels[:, 0]:
        axes.tick_params("y", labelsize=6)
    panels[0, 0].xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5], integer=True))
    panels[0, 0].invert_yaxis()
    return figure


def _mark_fixation(axes: Axes, history: PopulationHistory) -> None:
    for locus, generation in enumerate(history.find_fixation_generations()):
        if generation is not None:
            axes.plot(generation, locus, "o", color="white", mec="black", ms=4)


def _create_figure(title: str, width: float, height: float, caption: str) -> Figure:
    figure = create_figure(height, width)
    figure.suptitle(truncate_text(title, 70), fontsize=12)
    figure.supxlabel(caption, fontsize=9, color=GREY)
    return figure


@use_report_style()
def save_figure(figure: Figure, path_stem: Path) -> None:
    """Save `figure` at `path_stem` as PNG, and as SVG with editable text."""
    write_bytes(path_stem.with_suffix(".svg"), render_svg(figure))
    with write_atomically(path_stem.with_suffix(".png")) as temporary_path:
        figure.savefig(temporary_path, dpi=150)
