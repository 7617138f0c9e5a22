"""Build the tables of class sizes, shape and trait effects, contrasts and repeatability."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import combinations

import numpy as np

from catalog.codes import CODE_NAMES, LEVEL_NAMES
from catalog.labels.items import OBJECT_COLUMN
from catalog.runtime.errors import UserError, format_list
from studies.report.blocks import ReportBlock, TableBlock, TableData, TextBlock
from studies.report.comparison.column_tests import AUTOMATIC_TEST_BUDGET, ColumnTestResult
from studies.report.comparison.formatting import mark_p_value_columns
from studies.report.context import ReportContext
from studies.statistics.association import apply_holm_correction
from studies.statistics.comparison.comparison import Comparison
from studies.statistics.comparison.confounds import ALPHA
from studies.statistics.comparison.effects import (
    compute_contrasts,
    compute_repeatability,
    compute_trait_associations,
    group_by_missing_pattern,
)
from studies.statistics.variables import NO_GROUP, Variable

MAX_CONTRASTED_CLASSES = 8


def stack_variables(variables: Sequence[Variable], row_count: int) -> np.ndarray:
    """Return the values of `variables`, which may be empty, as (row_count, len(variables))."""
    return np.column_stack([np.zeros((row_count, 0)), *(variable.values for variable in variables)])


def collect_measures(context: ReportContext) -> tuple[list[str], np.ndarray]:
    """Return the names and (n, d) values of the traits, shape components and codes, in order."""
    variables, codes = [*context.traits, *context.shape_variables], context.ladder.codes
    values = np.hstack([stack_variables(variables, len(codes)), codes.reshape(len(codes), -1)])
    return [*(variable.name for variable in variables), *CODE_NAMES], values


def get_active_measure_mask(context: ReportContext) -> np.ndarray:
    """Return a (d,) mask over `collect_measures` that is false only for dead codes."""
    variable_count = len(context.traits) + len(context.shape_variables)
    return np.r_[np.full(variable_count, True), ~context.dead_code_mask]


def build_class_size_table(
    context: ReportContext, test_result: ColumnTestResult, title_prefix: str
) -> Iterator[ReportBlock]:
    """Yield the number of images and groups in each class, or nothing for a numeric column."""
    variable, groups = test_result.tested_variable, test_result.comparison.groups
    if variable.classes:
        counts = variable.class_counts
        rows = [
            [variable.classes[i], int(counts[i]), len(set(groups[variable.values == i]))]
            for i in np.flatnonzero(counts)
        ]
        header = ["class", "images", "specimens or groups"][: 3 if test_result.is_grouped else 2]
        data = TableData(header, [row[: len(header)] for row in rows])
        title = f"{title_prefix} {variable.name}, its classes"
        yield TableBlock(title, "", data, is_collapsed=len(rows) > 12)


def build_shape_and_trait_tables(
    context: ReportContext, test_result: ColumnTestResult, title_prefix: str
) -> Iterator[ReportBlock]:
    """Yield the tested column's effects on shape and on each trait, unadjusted and adjusted."""
    comparison, title = test_result.comparison, f"{title_prefix} {test_result.tested_variable.name}"
    permutations = test_result.association.permutations
    is_adjusted = bool(test_result.adjusted_association)
    comparisons = [comparison, *[test_result.adjusted_comparison] * is_adjusted]
    header = ["effect", "low", "high", "p", "p_corrected"]
    header += ["effect_adjusted", "p_adjusted"] * is_adjusted
    effect_name = "correlation" if test_result.association.is_signed else "proportion of variation"
    caption = (
        f"The effect is a {effect_name}, with its 95% confidence interval. p is corrected for all "
        "rows." + " The last columns are also adjusted for imaging conditions." * is_adjusted
    )
    if shapes := context.shape_variables:
        values = stack_variables(shapes, len(context.groups))[test_result.rows, None]
        results = (design.compute_association(values, permutations) for design in comparisons)
        shape_table, *adjusted_tables = (
            mark_p_value_columns(
                np.vstack([result.level_statistics, result.code_statistics]), permutations
            )
            for result in results
        )
        names = ["all of shape (a share)", *(shape.name for shape in shapes)]
        rows = [
            [name, *shape_table[i], *(table[i][j] for table in adjusted_tables for j in (0, -1))]
            for i, name in enumerate(names)
        ]
        yield TableBlock(f"{title} by shape", caption, TableData(["measure", *header], rows))
    used_names = {variable.name for variable in (comparison.variable, *comparison.covariates)}
    if traits := [trait for trait in context.traits if trait.name not in used_names]:
        values = stack_variables(traits, len(context.groups))[test_result.rows]
        # Each row is (image count, effect, low, high, p, corrected p).
        tables = [
            compute_trait_associations(design, values, permutations, design is comparison)
            for design in comparisons
        ]
        order = np.lexsort((-np.abs(tables[-1][:, 1]), ~(tables[-1][:, -1] <= ALPHA)))
        bonferroni_factors = {
            column: len(traits) / len(columns)
            for _, columns in group_by_missing_pattern(values)
            for column in columns
        }
        rows = []
        for i in order:
            (image_count, *statistics), *adjusted_rows = (
                mark_p_value_columns(table[[i]], permutations, bonferroni_factors.get(i, 1))[0]
                for table in tables
            )
            statistics += [row[j] for row in adjusted_rows for j in (1, -1)]
            rows.append([traits[i].name, int(np.nan_to_num(image_count)), *statistics])
        conclusion = "no difference was found"
        if names := [traits[i].name for i in order if tables[-1][i, -1] <= ALPHA]:
            conclusion = f"a difference was found in {format_list(names)}"
        yield TextBlock(f"{test_result.sentence_prefix}, among the traits {conclusion}.")
        data = TableData(["trait", "images", *header], rows)
        yield TableBlock(f"{title} by trait", caption, data, len(rows) > 20)


def build_contrast_tables(
    context: ReportContext, test_result: ColumnTestResult, title_prefix: str
) -> Iterator[ReportBlock]:
    """Yield the tests of each pair of the largest classes, by level and by single measure."""
    variable, (names, values) = test_result.tested_variable, collect_measures(context)
    if not variable.classes:
        return
    active_mask = get_active_measure_mask(context)
    classes, contrast_rows, level_rows = (
        variable.get_largest_classes(MAX_CONTRASTED_CLASSES),
        [],
        [],
    )
    for pair in combinations(classes, 2):
        indices = np.flatnonzero(np.isin(variable.values, pair))
        comparison = test_result.adjusted_comparison.select_rows(indices)
        rows, class_names = test_result.rows[indices], [variable.classes[index] for index in pair]
        contrasts = compute_contrasts(comparison, values[rows]).tolist()
        contrast_rows += [
            [*class_names, name, *contrast]
            for name, contrast, is_active in zip(names, contrasts, active_mask, strict=True)
            if is_active
        ]
        if len(classes) > 2:
            level_rows += [[*class_names, *row] for row in _test_pair(context, comparison, rows)]
    scope = ""
    if np.count_nonzero(variable.class_counts) > len(classes):
        scope = f" These are the {len(classes)} largest classes."
    scope += " Tests are adjusted for imaging conditions." * bool(test_result.adjusted_association)
    if level_rows:
        table = _append_holm_p(level_rows, [row[2] for row in level_rows], AUTOMATIC_TEST_BUDGET[0])
        yield TableBlock(
            f"{title_prefix} {variable.name} by pair",
            "Each pair of classes is tested in the same way as the whole column, and p is "
            "corrected for the number of pairs. An empty row has too few specimens, or its effect "
            f"cannot be separated from the covariates.{scope}",
            TableData(["first", "second", "measures", "share", "p", "p_corrected"], table),
            is_collapsed=len(level_rows) > 30,
        )
    table = _append_holm_p(contrast_rows, [""] * len(contrast_rows))
    scope += " Dead codes are omitted." * (not active_mask.all())
    yield TableBlock(
        f"{title_prefix} {variable.name}, contrasts",
        "The difference is the second class minus the first, in each measure's own unit, with its "
        "95% confidence interval. g is Hedges' effect size, in standard deviations. p is from a "
        f"t-test for unequal variances, and is corrected for all rows by Holm's method.{scope}",
        TableData(
            ["first", "second", "measure", "difference", "low", "high", "g", "p", "p_corrected"],
            sorted(table, key=lambda row: np.nan_to_num(row[-2], nan=2)),
        ),
        is_collapsed=True,
    )


def _test_pair(context: ReportContext, comparison: Comparison, rows: np.ndarray) -> Iterator[list]:
    """Yield [name, effect, p] for each level and for shape, with NaN if the test is impossible."""
    measures = {LEVEL_NAMES: context.ladder.codes[rows]}
    if shapes := context.shape_variables:
        measures[("shape",)] = stack_variables(shapes, len(context.groups))[rows, None]
    for names, values in measures.items():
        statistics = np.full((len(names), 2), np.nan)
        with suppress(UserError):
            statistics = comparison.compute_association(
                values, AUTOMATIC_TEST_BUDGET[0], with_intervals=False
            ).level_statistics[:, [0, 3]]
        yield from ([name, *row] for name, row in zip(names, statistics.tolist(), strict=True))


def _append_holm_p(
    rows: list[list], families: Sequence[object], permutations: int = 0
) -> list[list]:
    """Return `rows`, which end in p, with Holm's correction within each of `families` appended.

    `families` has one entry per row. If `permutations` is not 0, floor p-values are marked.
    """
    p_values, rows = np.array([row[-1] for row in rows], float), [[*row, np.nan] for row in rows]
    for family in set(families):
        indices = np.flatnonzero((np.array(families) == family) & np.isfinite(p_values))
        table = np.column_stack([p_values[indices], apply_holm_correction(p_values[indices])])
        pairs = table.tolist()
        if permutations:
            pairs = mark_p_value_columns(table, permutations, len(indices))
        for index, pair in zip(indices, pairs, strict=True):
            rows[index][-2:] = pair
    return rows


def build_repeatability_section(context: ReportContext) -> Iterator[ReportBlock]:
    """Yield each measure's repeatability, or nothing if too few specimens have several images."""
    items, column = context.inputs.items, context.options.label_settings.group_column
    has_objects = context.inputs.preprocessor.calibrator.each_object
    specimens, definition = context.specimens, ""
    if has_objects or not context.specimen_column or len(np.unique(specimens)) == len(specimens):
        specimens, definition = context.groups, f" A specimen is one “{column}”." * bool(column)
    rows = np.flatnonzero((specimens != NO_GROUP) & context.reliable_mask)
    if has_objects:
        # The objects in one photograph are not repeated measurements of each other.
        object_numbers = items.columns[OBJECT_COLUMN].to_numpy()
        specimens = specimens * (object_numbers.max() + 1) + object_numbers
    names, values = collect_measures(context)
    statistics = compute_repeatability(values[rows], specimens[rows])
    if np.isfinite(statistics).any():
        table = [[name, *row] for name, row in zip(names, statistics.tolist(), strict=True)]
        yield TableBlock(
            "Repeatability",
            "Repeatability is the proportion of a measure's variance that lies between specimens "
            "rather than between photographs of one specimen. It is given with its 95% confidence "
            f"interval. Photographs of different sides lower it, and copies of one raise it."
            f"{definition}",
            TableData(["measure", "repeatability", "low", "high"], table),
            is_collapsed=True,
        )
