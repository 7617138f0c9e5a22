"""Build the section on imaging conditions, and the columns that they are correlated with."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from catalog.runtime.errors import UserError
from studies.report.blocks import ReportBlock, TableBlock, TableData, TextBlock, mark_p_value_floor
from studies.report.comparison.column_tests import (
    AUTOMATIC_TEST_BUDGET,
    ColumnTestResult,
    build_comparison,
)
from studies.report.comparison.formatting import tabulate_levels
from studies.report.context import ReportContext
from studies.statistics.comparison.confounds import ALPHA, CONFOUND_PERMUTATIONS, ConfoundAnalysis

MAX_TABLE_ROWS = 20_000


class ConfoundCheck(NamedTuple):
    """One column's confound analysis."""

    confounding: ConfoundAnalysis
    test_result: ColumnTestResult | None
    """The column's test against the codes, if it was tested."""

    @property
    def is_confounded(self) -> bool:
        if self.test_result:
            return self.test_result.is_confounded
        return bool(self.confounding.warning_message)

    @property
    def confound_warning(self) -> str:
        if self.test_result:
            return self.test_result.confound_warning
        return self.confounding.warning_message


def check_confounds(
    context: ReportContext, test_results: Sequence[ColumnTestResult]
) -> list[ConfoundCheck]:
    """Return a check for each --test column and each user label, reusing `test_results`."""
    user_columns = {variable.name for variable in (*context.test_variables, *context.user_labels)}
    checks = {
        test.tested_variable.name: ConfoundCheck(test.confounding, test)
        for test in test_results
        if test.tested_variable.name in user_columns
    }
    for label in context.user_labels:
        if label.name not in checks:
            # A label that cannot be tested has no result that a confound could bias.
            with suppress(UserError):
                rows, comparison = build_comparison(context, label, [], AUTOMATIC_TEST_BUDGET[1])
                checks[label.name] = ConfoundCheck(
                    context.analyse_confounding(rows, comparison), None
                )
    return list(checks.values())


def build_confounds_section(
    context: ReportContext, confound_checks: Sequence[ConfoundCheck]
) -> Iterator[ReportBlock]:
    """Yield the confound warnings, the condition tests, the adjusted tests and the conditions."""
    conditions = context.inputs.conditions
    if not conditions.num_columns:
        yield TextBlock("This model has no record of imaging conditions. Fit it again to add one.")
    for check in confound_checks:
        if check.confound_warning:
            yield TextBlock(check.confound_warning, check.is_confounded)
    rows = [
        [
            analysis.variable_name,
            test.condition.name,
            test.explained_variance,
            mark_p_value_floor(test.p_value, CONFOUND_PERMUTATIONS, len(analysis.condition_tests)),
            "yes" if test.is_correlated else "no",
        ]
        for analysis, _ in confound_checks
        for test in analysis.condition_tests
    ]
    if rows:
        yield TableBlock(
            "Conditions correlated with each column",
            "Each imaging condition that varies is tested as the codes are, with Holm's "
            f"correction. It counts as correlated with a column if p ≤ {ALPHA} "
            "and the difference is large enough to matter.",
            TableData(["column", "condition", "share", "p_corrected", "is_correlated"], rows),
            is_collapsed=not any(analysis.correlated_conditions for analysis, _ in confound_checks),
        )
    rows = [
        [test.tested_variable.name, row[0], row[1], row[-1], adjusted_row[1], adjusted_row[-1]]
        for _, test in confound_checks
        if test and test.adjusted_association
        for row, adjusted_row in zip(
            tabulate_levels(test.association).rows,
            tabulate_levels(test.adjusted_association).rows,
            strict=True,
        )
    ]
    if rows:
        header = ["column", "level", "share", "p_corrected", "share_adjusted", "p_adjusted"]
        yield TableBlock(
            "Tests before and after adjustment",
            "“Share” is the proportion of each column's variation that a level's codes explain, "
            "before and after adjusting for the imaging conditions. Report the adjusted test.",
            TableData(header, rows),
        )
    if conditions.num_columns:
        records = conditions[:MAX_TABLE_ROWS].to_pylist()
        rows = [
            [file, *("" if value is None else value for value in record.values())]
            for file, record in zip(context.inputs.items.files, records, strict=False)
        ]
        scope = f" These are the first {MAX_TABLE_ROWS:,}." * (len(conditions) > MAX_TABLE_ROWS)
        yield TableBlock(
            "Conditions of each photograph",
            "The background (“backdrop”) is the median sRGB colour of the image border, or of the "
            "specimen in an already segmented image. Exposure is its distance from mid grey, in "
            f"stops. Sharpness is 1 if edges span one pixel, and 0.2 if they span five.{scope}",
            TableData(["file", *conditions.column_names], rows),
            is_collapsed=True,
        )
