"""Build the section of t-SNE maps and nearest neighbours (DHRL Fig. 2, 3a, S3)."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from catalog.images.pixels import float_to_uint8, tile_images
from studies.report.blocks import FigureBlock, ReportBlock, TableData, TabsBlock, TextBlock
from studies.report.context import ReportContext
from studies.report.figures.image_grid import GAP_PIXELS, render_image_grid
from studies.report.figures.legend import VariableStyle
from studies.report.figures.style import LIGHT_GREY, PAGE_WIDTH_INCHES, create_figure, render_svg
from studies.report.sections.spaces import (
    ALL_CODES_SPACE,
    PERCEPTUAL_SPACE,
    PIXEL_SPACE,
    EmbeddingSpace,
    build_embedding_spaces,
)
from studies.statistics.embedding import PCA_COMPONENT_COUNT, compute_tsne
from studies.statistics.variables import Variable

MIN_IMAGES = 8
GRID_COLUMNS, NEIGHBOUR_COUNT = 4, 7
TILE_SIZE, MOSAIC_WIDTH, MOSAIC_HEIGHT, LABEL_BAR_HEIGHT = 52, 1050, 700, 4


def build_maps_section(context: ReportContext) -> Iterator[ReportBlock]:
    """Yield scatter plots per variable, a mosaic per space, and the examples' neighbours."""
    inputs, rows = context.inputs, context.sample_rows
    if len(rows) < MIN_IMAGES:
        yield TextBlock(f"A map needs at least {MIN_IMAGES} images.")
        return
    spaces = build_embedding_spaces(context)
    layouts = {space.name: compute_tsne(space.vectors, context.options.seed) for space in spaces}
    yield TextBlock(
        "t-SNE places similar images close together. Neighbourhoods are meaningful, but the sizes "
        f"of clusters and the distances between them are not. {_describe_baselines(context)}"
    )
    variables = [*context.colour_variables, *context.test_variables, *context.reported_labels]
    variables = list({variable.name: variable for variable in variables}.values())
    if inputs.ladder:
        scores = context.typicality_scores.T.astype(float)
        variables += map(Variable, ("likelihood", "rarity"), scores)
    styles = [VariableStyle(variable.select_rows(rows)) for variable in variables]
    files, groups = [inputs.items.files[row] for row in rows], context.specimens[rows]
    if styles:
        panels = [
            (style.variable.name, [_build_scatter_figure(style, spaces, layouts, files, groups)])
            for style in styles
        ]
        yield TabsBlock(panels)
    style = styles[0] if styles else None
    names = sorted(layouts, key=lambda name: name != ALL_CODES_SPACE)
    yield TabsBlock(
        [(name, [_build_mosaic(context, name, layouts[name], style)]) for name in names]
    )
    panels = [
        (inputs.items.files[row], [_build_neighbour_figure(context, row, spaces)])
        for row in context.example_rows
    ]
    yield TabsBlock(panels)


def _describe_baselines(context: ReportContext) -> str:
    """Return sentences on how the pixel and perceptual spaces were computed."""
    backbone = context.inputs.backbone
    reduction = f"reduced to at most {PCA_COMPONENT_COUNT} principal components"
    if not backbone:
        return f"This model has no backbone for a perceptual map; {PIXEL_SPACE} are {reduction}."
    source = "the autoencoder's own feature maps" if backbone.name == "ladder" else backbone.name
    return (
        f"The {PERCEPTUAL_SPACE} features come from {source}. They and the {PIXEL_SPACE} are "
        f"computed from thumbnails and {reduction}."
    )


def _build_scatter_figure(
    style: VariableStyle,
    spaces: Sequence[EmbeddingSpace],
    layouts: dict[str, np.ndarray],
    files: list[str],
    groups: np.ndarray,
) -> FigureBlock:
    """Return a panel per space, coloured by `style`. `layouts` holds (n, 2) t-SNE coordinates."""
    variable, column_count = style.variable, min(GRID_COLUMNS, max(2, len(spaces)))
    row_count = math.ceil(len(spaces) / column_count)
    figure = create_figure(row_count * PAGE_WIDTH_INCHES / column_count + style.legend_height)
    order = np.argsort(variable.known_mask, kind="stable")
    marker_size = float(np.clip(50_000 / column_count / len(files), 2, 30))
    for index, space in enumerate(spaces, 1):
        axes = figure.add_subplot(row_count, column_count, index, xticks=[], yticks=[])
        style.plot_points(axes, order, layouts[space.name][order], marker_size)
        accuracy = (
            space.compute_neighbour_accuracy(variable, groups) if variable.classes else np.nan
        )
        axes.set_title(f"{space.name} · {accuracy:.0%}" if accuracy >= 0 else space.name, y=1)
        axes.spines[:].set(visible=True, color=LIGHT_GREY)
    style.add_legend(figure)
    caption = "Each point is an image. A space that separates the colours reflects this column."
    if variable.classes and variable.known_mask.any():
        caption += (
            " The percentage is how often the nearest labelled image of another specimen, in the "
            "original space, has the same class. Always predicting the commonest class gives "
            f"{variable.class_counts.max() / variable.class_counts.sum():.0%}."
        )
    header = [f"{name} {axis}".replace(" ", "_") for name in layouts for axis in "xy"]
    points = np.hstack(list(layouts.values())).astype(np.float32)
    records = zip(files, variable.list_values(), points, strict=True)
    table = [[file, value, *point] for file, value, point in records]
    data = TableData(["file", variable.name, *header], table)
    return FigureBlock(f"Maps by {variable.name}", caption, render_svg(figure), data)


def _build_mosaic(
    context: ReportContext, space_name: str, points: np.ndarray, style: VariableStyle | None
) -> FigureBlock:
    """Return the (n, 2) t-SNE `points` as a grid of thumbnails.

    Each cell shows the image nearest to its centre, preferring those with a value in `style`.
    """
    inputs, rows = context.inputs, context.sample_rows
    height, width = inputs.load_tiles(rows[:1], TILE_SIZE).shape[1:3]
    grid_size = np.array([MOSAIC_WIDTH // width, MOSAIC_HEIGHT // (height + LABEL_BAR_HEIGHT)])
    column_count, row_count = grid_size
    grid_points = (points - points.min(0)) / (np.ptp(points, axis=0) + 1e-6) * (grid_size - 1)
    centres = grid_points.round().astype(int)
    cells = (row_count - 1 - centres[:, 1]) * column_count + centres[:, 0]
    penalty = ~style.variable.known_mask if style else 0
    order = np.argsort(np.square(grid_points - centres).sum(1) + penalty)
    indices = order[np.unique(cells[order], return_index=True)[1]]
    tiles = np.full((grid_size.prod(), height + LABEL_BAR_HEIGHT, width, 3), 255, np.uint8)
    tiles[cells[indices], :height] = inputs.load_tiles(rows[indices], TILE_SIZE)
    caption = "This is the same map with thumbnails. Each cell shows one of the images within it."
    inches = PAGE_WIDTH_INCHES * row_count * (height + LABEL_BAR_HEIGHT) / (column_count * width)
    figure = create_figure(inches + (style.legend_height if style else 0))
    axes = figure.subplots()
    if style:
        tiles[cells[indices], height:] = float_to_uint8(style.colours[indices])[:, None, None]
        style.add_legend(figure)
        caption += f" The bar under each image gives its {style.variable.name}."
        if style.variable.classes:
            y, x = np.divmod(cells[indices], column_count)
            corners = np.column_stack(
                [x * (width + GAP_PIXELS), y * (height + LABEL_BAR_HEIGHT + GAP_PIXELS) + height]
            )
            style.plot_points(axes, indices, corners + np.array([LABEL_BAR_HEIGHT + 1, 0]), 36)
    axes.imshow(tile_images(tiles, column_count, GAP_PIXELS), interpolation="none")
    axes.set_axis_off()
    table = [
        [inputs.items.files[rows[i]], *np.add(divmod(cells[i], column_count), 1), *points[i]]
        for i in indices
    ]
    data = TableData(["file", "row", "column", "x", "y"], table)
    return FigureBlock(f"Map of {space_name} with thumbnails", caption, render_svg(figure), data)


def _build_neighbour_figure(
    context: ReportContext, row: int, spaces: Sequence[EmbeddingSpace]
) -> FigureBlock:
    """Return the nearest neighbours of `row`, which must be in the sample, in each space."""
    inputs, rows = context.inputs, context.sample_rows
    files, sample_index = inputs.items.files, int(np.searchsorted(rows, row))
    images, table = [], []
    for space in spaces:
        indices, distances = space.find_neighbours(sample_index, context.specimens[rows])
        neighbours = rows[indices[:NEIGHBOUR_COUNT]]
        images.append(inputs.load_tiles([row, *neighbours], 80))
        table += [
            [files[row], space.name, rank + 1, files[neighbour], distances[rank]]
            for rank, neighbour in enumerate(neighbours)
        ]
    ranks = ["this image", *map(str, range(1, len(images[0])))]
    return FigureBlock(
        f"Neighbours of {files[row]}",
        "Each row shows the nearest images of other specimens in one space, nearest first. The "
        "features that a row has in common are those that its space represents.",
        render_image_grid(np.stack(images), [space.name for space in spaces], ranks, use_jpeg=True),
        TableData(["file", "space", "rank", "neighbour", "distance"], table),
    )
