"""Build the phylomorphospace, the reconstructed ancestors and the convergence results."""

from collections.abc import Iterator

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.offsetbox import AnnotationBbox, OffsetImage

from catalog.codes import CODES_PER_LEVEL, LEVEL_COUNT
from catalog.images.pixels import float_to_uint8
from studies.report.blocks import (
    FigureBlock,
    ReportBlock,
    TableBlock,
    TableData,
    format_p_statement,
    mark_p_value_floor,
)
from studies.report.context import ReportContext
from studies.report.figures.image_grid import render_image_grid
from studies.report.figures.style import (
    ACCENT_COLOUR,
    GREY,
    LIGHT_GREY,
    create_figure,
    render_svg,
    truncate_text,
)
from studies.statistics.phylogeny.brownian import estimate_ancestral_states
from studies.statistics.phylogeny.convergence import compute_convergence
from studies.statistics.phylogeny.species import SpeciesMapping
from studies.statistics.variables import Variable

MAX_TIP_IMAGES, ANCESTOR_COUNT, PAIR_COUNT, MAX_TIP_SETS = 22, 6, 5, 12
IMAGE_SIZE_POINTS = 52


def build_phylomorphospace_blocks(
    context: ReportContext, species: SpeciesMapping, codes: np.ndarray
) -> Iterator[ReportBlock]:
    """Yield the tree projected onto two principal components, and images of the main ancestors.

    `codes` holds the (tips, 40) mean codes of the species.
    """
    tree, states = species.tree, estimate_ancestral_states(codes, species.tree)
    _, singular_values, components = np.linalg.svd(codes - codes.mean(0), full_matrices=False)
    points = (states - codes.mean(0)) @ components[:2].T
    fractions = singular_values**2 / (singular_values @ singular_values + 1e-300)
    clade_sizes = tree.descendant_matrix[:, tree.tip_nodes].sum(1)
    names = [name or _format_clade_name(species, node) for node, name in enumerate(tree.names)]
    nodes = np.flatnonzero(clade_sizes > 1)
    # The nodes with the most tips outside their largest child clade represent the main clades.
    max_child_sizes = np.zeros(len(clade_sizes), int)
    np.maximum.at(max_child_sizes, tree.parents[1:], clade_sizes[1:])
    nodes = nodes[np.argsort((max_child_sizes - clade_sizes)[nodes], kind="stable")]
    ancestors = sorted({0, *nodes[: ANCESTOR_COUNT - 1].tolist()})
    figure = create_figure(7)
    axes, (x, y) = figure.subplots(), points.T
    branches = np.stack([points[tree.parents[1:]], points[1:]], 1)
    axes.add_collection(LineCollection(branches.tolist(), colors=LIGHT_GREY, linewidths=0.8))
    axes.scatter(x[tree.tip_nodes], y[tree.tip_nodes], 9, GREY, zorder=2, label="species")
    axes.scatter(
        x[ancestors], y[ancestors], 150, ACCENT_COLOUR, zorder=4, label="ancestors (below)"
    )
    for number, node in enumerate(ancestors, 1):
        axes.text(x[node], y[node], str(number), color="white", ha="center", va="center", zorder=5)
    tips = _select_spaced_tips(points, tree.tip_nodes, ancestors)
    for node, image in zip(tips, _decode_images(context, states[tips], alpha=True), strict=True):
        thumbnail = OffsetImage(image, zoom=IMAGE_SIZE_POINTS / max(image.shape[:2]))
        axes.add_artist(AnnotationBbox(thumbnail, points[node], frameon=False))
    axes.margins(0.08)
    axes.set(xlabel=f"component 1 ({fractions[0]:.0%})", ylabel=f"component 2 ({fractions[1]:.0%})")
    figure.legend(loc="outside lower center", ncols=2)
    rows = [
        [node, int(tree.parents[node]), names[node], *points[node].tolist()]
        for node in range(len(names))
    ]
    yield FigureBlock(
        "Phylomorphospace",
        "The tree is projected onto the first two principal components of the species' codes. "
        "Some species are shown as reconstructions from their mean codes.",
        render_svg(figure),
        TableData(["node", "parent", "name", "component_1", "component_2"], rows),
    )
    titles = [
        f"{number}: {'the root' if node == 0 else f'{clade_sizes[node]} species'}"
        for number, node in enumerate(ancestors, 1)
    ]
    rows = [[number, node, names[node]] for number, node in enumerate(ancestors, 1)]
    yield FigureBlock(
        "Ancestors",
        "Each ancestor is reconstructed from its maximum-likelihood codes. These are a weighted "
        "mean of extant species, so the reconstruction is duller than any real ancestor was.",
        render_image_grid(_decode_images(context, states[ancestors])[None], [], titles),
        TableData(["number", "node", "name"], rows),
    )


def build_convergence_blocks(
    context: ReportContext, species: SpeciesMapping, codes: np.ndarray, variables: list[Variable]
) -> Iterator[ReportBlock]:
    """Yield the most convergent pairs of species, and the convergence in each class of `variables`.

    `codes` holds the (tips, 40) mean codes of the species.
    """
    class_tips = {}
    for variable in variables:
        if variable.classes and not species.varies_within(variable):
            for indicator in map(
                variable.build_indicator, variable.get_largest_classes(MAX_TIP_SETS)
            ):
                frequencies = species.compute_species_means(indicator.values[:, None])[:, 0]
                if len(tips := np.flatnonzero(frequencies > 0.5)) > 1:
                    class_tips[indicator.name] = tips
    result = compute_convergence(codes, species.tree, [*class_tips.values()], context.options.seed)
    names, simulation_count = species.tip_names, result.simulation_count
    first_tips, second_tips = np.triu_indices(len(codes), 1)
    order = np.argsort(-result.c2_distances[first_tips, second_tips], kind="stable")[:200]
    pairs = [*zip(first_tips[order], second_tips[order], strict=True)]
    p_values = {pair: mark_p_value_floor(result.p_values[pair], simulation_count) for pair in pairs}
    rows = [
        [names[i], names[j], result.c1_fractions[i, j], result.c2_distances[i, j], p_values[i, j]]
        for i, j in pairs
    ]
    disjoint_pairs: list[tuple] = []
    for pair in pairs:
        if len(disjoint_pairs) < PAIR_COUNT and not set(pair) & set(np.ravel(disjoint_pairs)):
            disjoint_pairs.append(pair)
    tips = np.transpose(disjoint_pairs)
    images = _decode_images(context, codes[tips.ravel()])
    titles = [
        f"{truncate_text(names[i], 20)}\n{truncate_text(names[j], 20)}\n"
        f"C1 {result.c1_fractions[i, j]:.2f}, {format_p_statement(p_values[i, j])}"
        for i, j in disjoint_pairs
    ]
    yield FigureBlock(
        "Convergence",
        "These are the pairs of species whose distance in codes has decreased most since their "
        "lineages were furthest apart. C1 is the proportional decrease (Stayton 2015). p is "
        "corrected for all pairs, using the largest decrease of any pair in each of "
        f"{simulation_count} simulations.",
        render_image_grid(images.reshape(*tips.shape, *images.shape[1:]), [], titles, max_inches=2),
        TableData(["first", "second", "C1", "C2", "p_corrected"], rows),
    )
    if class_tips:
        rows = [
            [name, len(class_tips[name]), c1, mark_p_value_floor(p_value, simulation_count)]
            for name, (c1, p_value) in zip(class_tips, result.set_statistics.tolist(), strict=True)
        ]
        caption = (
            "The mean C1 of each class's species pairs is tested against the same simulations."
        )
        data = TableData(["class", "species", "C1", "p"], rows)
        yield TableBlock("Convergence by class", caption, data)


def _format_clade_name(species: SpeciesMapping, node: int) -> str:
    tips = np.flatnonzero(species.tree.descendant_matrix[node, species.tree.tip_nodes])
    return f"ancestor of {species.tip_names[tips[0]]} and {species.tip_names[tips[-1]]}"


def _select_spaced_tips(points: np.ndarray, tips: np.ndarray, ancestors: list[int]) -> list[int]:
    """Return `tips` whose thumbnails at `points` cover neither each other nor the `ancestors`."""
    points, nodes = points / (np.ptp(points, axis=0) + 1e-300), list(ancestors)
    while len(nodes) < len(ancestors) + MAX_TIP_IMAGES:
        distances = np.abs(points[tips, None] - points[nodes]).max(-1).min(1)
        if distances.max() < 0.1:
            break
        nodes.append(int(tips[distances.argmax()]))
    return nodes[len(ancestors) :]


def _decode_images(context: ReportContext, codes: np.ndarray, alpha: bool = False) -> np.ndarray:
    """Decode (n, 40) `codes` to uint8 images."""
    codes = codes.reshape(-1, LEVEL_COUNT, CODES_PER_LEVEL)
    return float_to_uint8(context.ladder.networks.decode(codes, alpha=alpha))
