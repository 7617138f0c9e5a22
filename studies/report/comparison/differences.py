"""Build the sections on where groups differ, and in which levels, codes, shapes and traits."""

from collections.abc import Iterator, Sequence

import numpy as np

from catalog.codes import CODE_NAMES, CODES_PER_LEVEL
from catalog.runtime.errors import format_list
from studies.report.blocks import (
    FigureBlock,
    HeadingBlock,
    ReportBlock,
    TableBlock,
    TableData,
    TabsBlock,
    TextBlock,
)
from studies.report.comparison.angles import build_trait_angle_blocks
from studies.report.comparison.column_tests import ColumnTestResult
from studies.report.comparison.formatting import tabulate_levels
from studies.report.comparison.group_images import build_group_image_blocks
from studies.report.comparison.measure_tables import (
    build_class_size_table,
    build_contrast_tables,
    build_shape_and_trait_tables,
)
from studies.report.context import ReportContext
from studies.report.figures.style import ACCENT_COLOUR, GREY, LIGHT_GREY, create_figure, render_svg
from studies.statistics.association import Association
from studies.statistics.comparison.confounds import ALPHA


def build_requested_tests_section(
    context: ReportContext, test_results: Sequence[ColumnTestResult]
) -> Iterator[ReportBlock]:
    """Yield the detailed results of each --test column."""
    for test in test_results:
        yield HeadingBlock(test.tested_variable.name)
        yield from _build_test_blocks(context, test, "Test of", is_detailed=True)
    if len(test_results) > 1:
        yield TextBlock("The p-values are not corrected for the number of columns that you tested.")


def build_label_differences_section(
    context: ReportContext, test_results: Sequence[ColumnTestResult], error_messages: Sequence[str]
) -> Iterator[ReportBlock]:
    """Yield a tab for each automatically tested label, and the errors of untestable ones."""
    is_detailed = not context.options.brief
    if test_results:
        yield TextBlock(
            "Each label's classes are compared, with no correction for the number of labels. "
            "“eyespot report --test COLUMN --covariate COLUMN” runs the same test on any column or "
            "single label" + ("." if is_detailed else ", and adds each code, trait and pair.")
        )
        panels = [
            (
                test.tested_variable.name,
                [*_build_test_blocks(context, test, "Differences in", is_detailed)],
            )
            for test in test_results
        ]
        yield TabsBlock(panels)
    yield from map(TextBlock, error_messages)
    if names := [label.name for label in context.all_labels[len(context.reported_labels) :]]:
        yield TextBlock(f"These labels are shown only on request: {format_list(names)}.")
    if is_detailed:
        yield from build_trait_angle_blocks(context)


def _build_test_blocks(
    context: ReportContext, test: ColumnTestResult, title_prefix: str, is_detailed: bool
) -> Iterator[ReportBlock]:
    """Yield one test's results. `is_detailed` adds single codes, shape, traits and contrasts."""
    yield TextBlock(test.result_text)
    if test.confound_warning:
        yield TextBlock(test.confound_warning, test.is_confounded)
    yield from build_group_image_blocks(context, test, title_prefix, is_detailed)
    yield TextBlock(test.method_text + test.grouping_hint)
    yield from build_class_size_table(context, test, title_prefix)
    yield from _build_level_tables(test, title_prefix)
    if is_detailed:
        title = f"{title_prefix} {test.tested_variable.name} by code"
        yield _build_code_figure(test, test.association, title)
        if test.adjusted_association:
            yield _build_code_figure(test, test.adjusted_association, f"{title}, adjusted")
        yield from build_shape_and_trait_tables(context, test, title_prefix)
        yield from build_contrast_tables(context, test, title_prefix)


def _build_level_tables(test: ColumnTestResult, title_prefix: str) -> Iterator[ReportBlock]:
    """Yield the table of levels for the unadjusted test, and for any adjusted test."""
    definition = (
        "the column's variation that a level's ten codes explain"
        if test.association.is_signed
        else "a level's variation that the classes explain, along the axes that separate them"
    )
    yield TableBlock(
        f"{title_prefix} {test.tested_variable.name} by level",
        f"“Share” is the proportion of {definition}. It ranges from 0 at chance to 1, with a 95% "
        "confidence interval from “low” to “high”. p is from permutations of Pillai's trace, and "
        "is corrected for the four levels by Holm's method.",
        tabulate_levels(test.association),
    )
    if test.adjusted_association:
        yield TableBlock(
            f"{title_prefix} {test.tested_variable.name} by level, adjusted",
            "This is the same test, adjusted for imaging conditions. All variation that is "
            "correlated with them is removed, so the test is conservative.",
            tabulate_levels(test.adjusted_association),
        )


def _build_code_figure(test: ColumnTestResult, association: Association, title: str) -> FigureBlock:
    """Return a plot of each code's effect and confidence interval. Dead codes get no p-value."""
    variable, is_dead = test.tested_variable, test.dead_code_mask
    effect_name = "correlation" if association.is_signed else "share"
    table = association.code_statistics.copy()
    table[is_dead, 3:] = np.nan
    figure = create_figure(3.2)
    axes = figure.subplots()
    x = np.arange(len(CODE_NAMES)) + np.arange(len(CODE_NAMES)) // CODES_PER_LEVEL
    effects, low, high, _, corrected_p = table.T
    axes.axhline(0, color=LIGHT_GREY, zorder=0)
    for label, mask, marker, edge, face in (
        (f"corrected p ≤ {ALPHA}", corrected_p <= ALPHA, "o", ACCENT_COLOUR, ACCENT_COLOUR),
        ("not significant", corrected_p > ALPHA, "o", GREY, "white"),
        ("dead code", is_dead, "x", GREY, GREY),
    ):
        if mask.any():
            axes.vlines(x[mask], low[mask], high[mask], edge)
            axes.plot(x[mask], effects[mask], marker, ms=5, mec=edge, mfc=face, label=label)
    axes.set_xticks(x, CODE_NAMES, rotation=90)
    axes.set(ylabel=effect_name, xlim=(-1, x[-1] + 1))
    figure.legend(loc="outside upper left", ncols=3)
    direction = ""
    if association.is_signed:
        name = (
            variable.classes[np.flatnonzero(variable.class_counts)[-1]] if variable.classes else ""
        )
        direction = f" Above 0, the code is higher with {f'“{name}”' if name else 'higher values'}."
    adjustment = " The test is adjusted for imaging conditions."
    rows = zip(CODE_NAMES, table.tolist(), is_dead.tolist(), strict=True)
    return FigureBlock(
        title,
        f"Each code's {effect_name} is shown with its uncorrected 95% confidence interval."
        f"{direction} p is corrected for all 40 codes, by the maximum statistic of each "
        f"permutation.{adjustment * (association is test.adjusted_association)}",
        render_svg(figure),
        TableData(
            ["code", effect_name, "low", "high", "p", "p_corrected", "dead"],
            [[code, *row, is_dead_code] for code, row, is_dead_code in rows],
        ),
    )
