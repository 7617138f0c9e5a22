"""Build the overview, and the sections on reconstruction and classification quality."""

import textwrap
from collections import Counter
from collections.abc import Iterator

import numpy as np
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform

from catalog.images.codec import resample_planes
from catalog.images.pixels import float_to_uint8
from catalog.labels.items import TEST, TRAIN, VALIDATION
from studies.report.blocks import (
    FigureBlock,
    ReportBlock,
    TableBlock,
    TableData,
    TextBlock,
    format_count,
)
from studies.report.context import ReportContext
from studies.report.figures.image_grid import render_captioned_grid, render_image_grid
from studies.report.figures.style import (
    GREY,
    create_figure,
    plot_heatmap,
    render_svg,
    truncate_text,
)
from studies.report.inputs import ClassDistances
from studies.report.training_history import EXAMPLE_COUNT, shuffle_split_rows

MAX_CLASS_DISTANCE = 2
PAIR_COUNT, GRID_COLUMNS, TILE_SIZE = 4, 4, 240


def build_overview_section(context: ReportContext) -> Iterator[ReportBlock]:
    """Yield the image counts, what this report omits, any warnings and the skipped files."""
    inputs, image_count = context.inputs, len(context.inputs.items)
    history = inputs.training_history
    splits = Counter(history.splits if history else inputs.items.split.tolist())
    yield TextBlock(
        f"The collection has {format_count(image_count, 'image')}. The fit used {splits[TRAIN]:,} "
        f"for training and {splits[VALIDATION]:,} for validation, and held out {splits[TEST]:,} "
        "for testing. Each figure has an explanatory caption, and links to its file and its data."
    )
    if context.options.brief:
        yield TextBlock(
            "This is the brief report. Run “eyespot report” on this run for the full one, with "
            "maps, neighbours and, if the model has codes, attribution and more statistics."
        )
    elif len(context.sample_rows) < image_count:
        yield TextBlock(
            f"Maps and neighbours use a random sample of {len(context.sample_rows):,} of the "
            f"{image_count:,} images; --sample sets its size. Other sections state any sampling."
        )
    if not inputs.ladder:
        yield TextBlock(
            "The ladder autoencoder was disabled, so this model has no codes, and the report has "
            "no reconstructions, rarity, traversals, attribution or statistics of codes."
        )
    if not context.reported_labels:
        yield TextBlock(
            "These images have no labels, so no groups are compared. "
            "“eyespot report --labels FILE” adds a label table without a new fit."
        )
    elif history and history.labels_from_gan:
        yield TextBlock(
            "The fit had no labels, so the “category” of an image is the one that the GAN assigned "
            "to it. Categories and codes are both derived from the images, so a difference in "
            "codes between categories is not evidence of real groups. "
            "“eyespot report --labels FILE” adds a label table."
        )
    yield from map(TextBlock, context.warnings)
    if history and history.skipped:
        yield TextBlock(f"The fit skipped {format_count(len(history.skipped), 'file')}.")
        data = TableData(["file", "reason"], history.skipped)
        yield TableBlock("Skipped files", "", data, is_collapsed=True)


def build_reconstruction_examples(context: ReportContext) -> Iterator[ReportBlock]:
    """Yield a figure of a few images beside their reconstructions, from validation if possible."""
    inputs, ladder = context.inputs, context.ladder
    rows = shuffle_split_rows(inputs.items, VALIDATION)[:PAIR_COUNT]
    source = "that were held out from training"
    if not len(rows):
        rows = context.create_rng().permutation(context.sample_rows)[:PAIR_COUNT]
        source = "from the collection"
    originals, files = inputs.load_tiles(rows, TILE_SIZE), [inputs.items.files[row] for row in rows]
    reconstructions = float_to_uint8(ladder.networks.decode(ladder.codes[rows]))
    pairs = [
        (original, resample_planes(reconstruction, *original.shape[:2]))
        for original, reconstruction in zip(originals, reconstructions, strict=True)
    ]
    captions = [caption for file in files for caption in (file, "reconstructed")]
    column_count = GRID_COLUMNS if originals.shape[2] < 2 * originals.shape[1] else 2
    noun = "recoloured images" if inputs.preprocessor.recolouring_notice else "originals"
    yield FigureBlock(
        f"{noun.capitalize()} and reconstructions",
        f"These are random images {source}, each beside its reconstruction from the codes alone."
        + f" The {noun} are segmented and registered to the atlas."
        * bool(inputs.preprocessor.registrar),
        render_captioned_grid(np.concatenate(pairs), captions, column_count, 8 / column_count),
        TableData(["file"], [[file] for file in files]),
    )


def build_reconstruction_section(context: ReportContext) -> Iterator[ReportBlock]:
    """Yield the comparison of the ladder's reconstructions with those of the PCA baseline."""
    inputs, quality = context.inputs, context.reconstruction_quality
    history = inputs.training_history
    if not quality:
        yield TextBlock("This model stores no validation images. Fit it again to add them.")
        return
    if not (history and history.quality):
        yield TextBlock("This model stores no validation images, so its thumbnails are used.")
    ladder_psnr, pca_psnr = quality.validation_psnr, quality.pca_psnr
    yield TextBlock(
        f"On {format_count(quality.images, 'validation image')}, the autoencoder's PSNR is "
        f"{ladder_psnr:.1f} dB. Up to 40 principal components of "
        f"{format_count(quality.pca_images, 'training image')} give {pca_psnr:.1f} dB. A higher "
        "value means a closer reconstruction."
    )
    splits = history.splits if history else Counter(inputs.items.split.tolist())
    if quality.pca_images < (train_count := splits.get(TRAIN, 0)):
        yield TextBlock(
            f"To limit memory use, PCA was fitted to only {quality.pca_images:,} of the "
            f"{train_count:,} training images, so the comparison favours the autoencoder."
        )
    if quality.details:
        yield TextBlock(
            "PSNR mostly reflects the outline and broad colour. Of the fine markings inside the "
            "body, the autoencoder reconstructs {:.0%} and PCA {:.0%}. The remainder includes "
            "grain and wear, which 40 numbers cannot represent.".format(*quality.details)
        )
    rows = shuffle_split_rows(inputs.items, VALIDATION)
    # The history has no file names. The same shuffle recovers them if the collection is unchanged.
    rows = rows[: EXAMPLE_COUNT * (len(rows) == splits.get(VALIDATION))]
    names = [textwrap.fill(truncate_text(inputs.items.files[row], 36), 13) for row in rows]
    input_label = "recoloured" if inputs.preprocessor.recolouring_notice else "original"
    yield FigureBlock(
        "Reconstructions",
        "Images that were held out from training are reconstructed from their 40 codes and from "
        "principal components. Whatever the middle row lacks is not represented in the codes.",
        render_image_grid(quality.examples, [input_label, "ladder", "PCA"], names),
        TableData(
            ["method", "psnr_db", "validation_images"],
            [["ladder", ladder_psnr, quality.images], ["PCA", pca_psnr, quality.images]],
        ),
    )


def build_classification_section(context: ReportContext) -> Iterator[ReportBlock]:
    """Yield the held-out classification scores and, in a full report, the class distances."""
    history = context.inputs.training_history
    if scores := history.classification if history else None:
        yield from _build_score_blocks(scores)
    classes = context.inputs.class_distances
    if not classes or context.options.brief:
        return
    if np.isfinite(classes.distances.diagonal()).sum() > 1:
        yield _build_distance_figure(classes)
    elif len(classes.labels) > 1:
        yield TextBlock("This model has no distances between classes. Fit it again to add them.")


def _build_score_blocks(scores: dict) -> Iterator[ReportBlock]:
    """Yield the overall, per-column and per-label `scores` of TrainingHistory.classification."""
    chance = scores["mAP_by_chance"]
    yield TextBlock(
        "Each image was scored by critics fitted without its group. Mean average precision is "
        f"{scores['mAP']:.2f}, against {chance:.2f} by chance, and F1 is {scores['F1']:.2f}. The "
        "same scores were used for calibration, so “eyespot evaluate” on test images is stricter."
    )
    if scores["columns"]:
        rows = [
            [name, row["images"], row["accuracy"], row["commonest_class"]]
            for name, row in scores["columns"].items()
        ]
        caption = "Accuracy should be well above that of always predicting the commonest class."
        header = ["column", "images", "accuracy", "always the commonest"]
        yield TableBlock("Accuracy by column", caption, TableData(header, rows))
    rows = [
        [name, row["images"], row["average_precision"], row["frequency"]]
        for name, row in sorted(scores["labels"].items(), key=lambda item: -item[1]["images"])
    ]
    data = TableData(["label", "images", "average precision", "chance"], rows)
    yield TableBlock(
        "Precision by label", "The commonest labels are first.", data, is_collapsed=True
    )


def _build_distance_figure(classes: ClassDistances) -> FigureBlock:
    """Return a clustered heat map of the labels whose distances were measured."""
    indices = np.flatnonzero(np.isfinite(classes.distances.diagonal()))
    distances = classes.distances[np.ix_(indices, indices)]
    condensed = squareform(np.nan_to_num(distances, nan=MAX_CLASS_DISTANCE), checks=False).clip(0)
    tree = hierarchy.linkage(condensed, "average", optimal_ordering=True)
    side = min(10, 5 + len(indices) / 7)
    figure = create_figure(side, side)
    tree_axes, axes = figure.subplots(2, height_ratios=[1, 7])
    order = hierarchy.dendrogram(tree, ax=tree_axes, link_color_func=lambda _: GREY)["leaves"]
    tree_axes.set_axis_off()
    distances, names = distances[np.ix_(order, order)], [classes.labels[i] for i in indices[order]]
    off_diagonal = np.where(np.eye(len(indices)), np.nan, distances)
    plot_heatmap(axes, off_diagonal, names, "distance", cmap="viridis", aspect="auto")
    scope = ""
    if len(indices) < len(classes.labels):
        scope = f" These are the {len(indices)} commonest labels."
    table = [[name, *row] for name, row in zip(names, distances, strict=True)]
    return FigureBlock(
        "Distances between classes",
        "Each cell is the distance between the images of two labels, from 0 to 2 (WDVec Table A5). "
        "Dark cells mark labels that look alike or occur together, and the dendrogram clusters "
        f"them by average linkage. White cells are the diagonal and any unmeasured pairs.{scope}",
        render_svg(figure),
        TableData(["label", *names], table),
    )
