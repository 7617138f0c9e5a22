"""Build the sections of generated images: traversals, an interpolation and generator samples."""

import math
import textwrap
from collections.abc import Iterator

import numpy as np

from catalog.codes import CODE_NAMES, CODES_PER_LEVEL, LEVEL_COUNT, LEVEL_NAMES
from catalog.images.pixels import float_to_uint8
from catalog.runtime.errors import format_list
from studies.report.blocks import (
    FigureBlock,
    ReportBlock,
    TableData,
    TabsBlock,
    TextBlock,
    format_count,
)
from studies.report.context import ReportContext
from studies.report.figures.image_grid import render_image_grid
from studies.report.inputs import ReportGenerator
from studies.stimuli.paths import interpolate_codes, mix_codes, traverse_code

TRAVERSAL_Z_SCORES = (-3.0, -1.5, 0.0, 1.5, 3.0)
STEP_COUNT, NOISE_SAMPLE_COUNT, CATEGORIES_PER_FIGURE, MAX_CONTINUOUS_CODES = 9, 4, 10, 6
BLEND_GRID_SHAPE = (3, 6)
MIN_COVERAGE, TITLE_WRAP_WIDTH = 0.3, 12


def format_code_titles(context: ReportContext) -> np.ndarray:
    """Return the (4, 10) code names, with "(dead)" under those of dead codes."""
    suffixes = np.where(context.dead_code_mask, "\n(dead)", "")
    return np.char.add(CODE_NAMES, suffixes).reshape(LEVEL_COUNT, CODES_PER_LEVEL)


def _format_traversal_titles(context: ReportContext, level: int) -> list[str]:
    """Return the title of each code in `level`, followed by a description of its effect."""
    codes = context.code_descriptions[level * CODES_PER_LEVEL : (level + 1) * CODES_PER_LEVEL]
    pairs = zip(format_code_titles(context)[level], codes, strict=True)
    return [f"{title}\n{textwrap.fill(code.change, TITLE_WRAP_WIDTH)}" for title, code in pairs]


def build_traversals_section(context: ReportContext) -> Iterator[ReportBlock]:
    """Yield each code's traversal from the first example, and an interpolation to the second."""
    ladder, row = context.ladder, context.example_rows[0]
    start, stds = ladder.codes[row], ladder.codes.std(0).ravel()
    yield TextBlock(
        f"These traversals start from {context.inputs.items.files[row]}; --specimen selects "
        "another image. z1 represents the finest spatial scale, and z4 the coarsest."
    )
    if (is_dead := context.dead_code_mask).any():
        names = format_list(np.array(CODE_NAMES)[is_dead], len(is_dead))
        yield TextBlock(f"These codes barely change the image, and are marked as dead: {names}.")
    for level, name in enumerate(LEVEL_NAMES):
        indices = range(level * CODES_PER_LEVEL, (level + 1) * CODES_PER_LEVEL)
        values = {i: start.flat[i] + np.multiply(TRAVERSAL_Z_SCORES, stds[i]) for i in indices}
        paths = [traverse_code(start, *item) for item in values.items()]
        images = _decode_grid(context, np.stack(paths, 1))
        labels = [f"{z_score:+g} sd" if z_score else "own" for z_score in TRAVERSAL_Z_SCORES]
        yield FigureBlock(
            f"Traversals of {name}",
            "Each column varies one code from three standard deviations below the specimen's own "
            "value to three above. The change down a column is its effect on this specimen.",
            render_image_grid(images, labels, _format_traversal_titles(context, level)),
            TableData(
                ["code", "dead", *(f"at {label}" for label in labels)],
                [[CODE_NAMES[i], is_dead[i], *values[i]] for i in indices],
            ),
        )
    if len(context.example_rows) > 1:
        yield _build_interpolation_figure(context, *context.example_rows[:2])


def _build_interpolation_figure(
    context: ReportContext, start_row: int, end_row: int
) -> FigureBlock:
    """Return the interpolation between two items, of all codes and then of each level alone."""
    codes, files = context.ladder.codes, context.inputs.items.files
    path = interpolate_codes(codes[start_row], codes[end_row], STEP_COUNT)
    levels = np.arange(LEVEL_COUNT * CODES_PER_LEVEL).reshape(LEVEL_COUNT, CODES_PER_LEVEL)
    paths = np.stack([path, *(mix_codes(codes[start_row], path, level) for level in levels)])
    names = ["all codes", *(f"{name} only" for name in LEVEL_NAMES)]
    weights = np.linspace(0, 1, STEP_COUNT)
    table = [
        [name, weight, *step.ravel()]
        for name, steps in zip(names, paths, strict=True)
        for weight, step in zip(weights, steps, strict=True)
    ]
    return FigureBlock(
        "Interpolation",
        f"The codes are interpolated linearly from {files[start_row]} on the left to "
        f"{files[end_row]} on the right. The lower rows vary one level, and keep the first "
        "specimen's other levels.",
        render_image_grid(_decode_grid(context, paths), names, [f"{w:.0%}" for w in weights]),
        TableData(["moved", "share", *CODE_NAMES], table),
    )


def _decode_grid(context: ReportContext, codes: np.ndarray) -> np.ndarray:
    """Decode (rows, columns, 4, 10) `codes` to (rows, columns, h, w, 3) uint8 images."""
    images = context.ladder.networks.decode(codes.reshape(-1, LEVEL_COUNT, CODES_PER_LEVEL))
    return float_to_uint8(images).reshape(*codes.shape[:2], *images.shape[1:])


def build_generated_samples_section(context: ReportContext) -> Iterator[ReportBlock]:
    """Yield samples from the generator, if any, with the precision and coverage of a GAN."""
    generator, history = context.inputs.generator, context.inputs.training_history
    if not generator:
        return
    if not generator.is_gan:
        yield _build_blend_figure(generator, context.create_rng())
        return
    yield TextBlock(
        "The InfoGAN generated these images from noise; none is a real specimen. "
        f"{generator.pretraining_summary}"
    )
    entries = history.curves.get("gan", []) if history else []
    if evaluations := [entry for entry in entries if "coverage" in entry]:
        precision, coverage = evaluations[-1]["precision"], evaluations[-1]["coverage"]
        is_poor = coverage < MIN_COVERAGE
        is_used = generator.is_pretraining_kept or bool(history and history.labels_from_gan)
        verdict = " It misses most of the real variation." * is_poor
        verdict += " No code, test or label depends on it." * (not is_used)
        yield TextBlock(
            f"Its precision is {precision:.2f}: the proportion of generated images that lie among "
            f"the real ones. Its coverage is {coverage:.2f}: the proportion of real images with a "
            f"generated one nearby.{verdict}",
            is_warning=is_poor and is_used,
        )
    noise_shape = NOISE_SAMPLE_COUNT, generator.noise_size
    noise = context.create_rng().standard_normal(noise_shape, np.float32)
    categories = np.arange(generator.category_count)
    chunks = np.array_split(categories, math.ceil(len(categories) / CATEGORIES_PER_FIGURE))
    panels = [
        (f"categories {chunk[0] + 1}–{chunk[-1] + 1}", [_plot_categories(generator, noise, chunk)])
        for chunk in chunks
    ]
    if generator.continuous_count:
        panels.append(("continuous codes", [_plot_continuous_codes(generator, noise)]))
    yield TabsBlock(panels)


def _build_blend_figure(generator: ReportGenerator, rng: np.random.Generator) -> FigureBlock:
    """Return random samples from a generator that blends specimens instead of using a GAN."""
    noise_rows = np.arange(BLEND_GRID_SHAPE[0] * BLEND_GRID_SHAPE[1]).reshape(BLEND_GRID_SHAPE)
    noise = rng.standard_normal((noise_rows.size, generator.noise_size), np.float32)
    categories = rng.integers(generator.category_count, size=BLEND_GRID_SHAPE)
    continuous_codes = np.zeros((*BLEND_GRID_SHAPE, 0))
    images, data = _generate_grid(generator, noise, noise_rows, categories, continuous_codes)
    return FigureBlock(
        "New specimens",
        f"None of these is real. Each is a random blend of the codes of {generator.noise_size} "
        "similar specimens. This fit needed no GAN.",
        render_image_grid(images, [], []),
        data,
    )


def _plot_categories(
    generator: ReportGenerator, noise: np.ndarray, categories: np.ndarray
) -> FigureBlock:
    """Return a grid with one row per `noise` vector and one column per category."""
    noise_rows, category_grid = np.meshgrid(range(NOISE_SAMPLE_COUNT), categories, indexing="ij")
    continuous_codes = np.zeros((*noise_rows.shape, generator.continuous_count))
    images, data = _generate_grid(generator, noise, noise_rows, category_grid, continuous_codes)
    row_labels = [f"noise {index + 1}" for index in range(NOISE_SAMPLE_COUNT)]
    return FigureBlock(
        f"InfoGAN categories {categories[0] + 1} to {categories[-1] + 1}",
        "Each column is a category that the GAN found without labels, and each row is one noise "
        "sample. A column of similar images is a form that the GAN has learned.",
        render_image_grid(images, row_labels, [*map(str, categories + 1)]),
        data,
    )


def _plot_continuous_codes(generator: ReportGenerator, noise: np.ndarray) -> FigureBlock:
    """Return two rows per continuous code, each varying it from -1 to 1 for one `noise` vector."""
    code_count = min(generator.continuous_count, MAX_CONTINUOUS_CODES)
    values = np.linspace(-1, 1, STEP_COUNT)
    code_indices, noise_rows = np.divmod(np.arange(2 * code_count), 2)
    continuous_codes = np.eye(generator.continuous_count)[code_indices, None] * values[:, None]
    noise_rows = np.repeat(noise_rows[:, None], STEP_COUNT, 1)
    categories = noise_rows % generator.category_count
    images, data = _generate_grid(generator, noise, noise_rows, categories, continuous_codes)
    scope = ""
    if code_count < generator.continuous_count:
        scope = f" These are the first {format_count(code_count, 'code')}."
    row_labels = [f"code {index + 1}" for index in code_indices]
    return FigureBlock(
        "InfoGAN continuous codes",
        f"Each row varies one continuous code over its range, with all other inputs fixed.{scope}",
        render_image_grid(images, row_labels, [f"{value:g}" for value in values]),
        data,
    )


def _generate_grid(
    generator: ReportGenerator,
    noise: np.ndarray,
    noise_rows: np.ndarray,
    categories: np.ndarray,
    continuous_codes: np.ndarray,
) -> tuple[np.ndarray, TableData]:
    """Return (rows, columns, h, w, 3) uint8 generated images, and a table of their inputs.

    `noise_rows`, which index `noise`, and `categories` are (rows, columns). `continuous_codes` is
    (rows, columns, continuous_count).
    """
    codes = continuous_codes.reshape(noise_rows.size, generator.continuous_count).astype(np.float32)
    images = generator.generate_images(
        noise[noise_rows.ravel()], categories.ravel().astype(np.int64), codes
    )
    code_names = [f"code_{index + 1}" for index in range(codes.shape[1])]
    table = [
        [*np.add([*cell, noise_rows[cell], categories[cell]], 1), *continuous_codes[cell]]
        for cell in np.ndindex(noise_rows.shape)
    ]
    data = TableData(["row", "column", "noise", "category", *code_names], table)
    return float_to_uint8(images).reshape(*noise_rows.shape, *images.shape[1:]), data
