"""Test a column against the codes, with and without adjusting for imaging conditions."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from catalog.codes import CODES_PER_LEVEL
from catalog.runtime.errors import UserError, format_list
from studies.report.blocks import format_count
from studies.report.comparison.formatting import describe_association, format_conclusion
from studies.report.comparison.localisation import DifferenceMap, localise_difference
from studies.report.context import ReportContext
from studies.statistics.association import Association
from studies.statistics.comparison.comparison import Comparison
from studies.statistics.comparison.confounds import (
    MAX_CLASSES,
    ConfoundAnalysis,
    format_condition_names,
)
from studies.statistics.variables import NO_GROUP, Variable

REQUESTED_TEST_BUDGET, AUTOMATIC_TEST_BUDGET = (9999, 20_000), (999, 5000)
"""(permutation count, maximum image count) for a --test column and for a label."""
MIN_LURKING_EFFECT, LURKING_ALPHA = 0.1, 0.005


@dataclass(frozen=True)
class ColumnTestResult:
    """The test of one column against the codes, with its confound analysis."""

    rows: np.ndarray
    """The item rows in `comparison`."""
    comparison: Comparison
    association: Association
    dead_code_mask: np.ndarray
    """(40,) bool, true for the codes that are not reported individually."""
    method_text: str
    """Sentences on what was compared and what was excluded."""
    confounding: ConfoundAnalysis
    adjusted_association: Association | None
    """The test adjusted for imaging conditions. None if that was unnecessary or impossible."""
    exclusions: Sequence[str] = ()
    """Sentences that count the images excluded as unreliable or for a missing value."""
    baseline: tuple[np.ndarray, Comparison] | None = None
    """The rows and comparison without the covariates that have missing values, if any has."""
    lurking_variable_warning: str = ""
    """Sentences on the result within the classes of a label correlated with the column."""
    difference_map: DifferenceMap | None = None

    @property
    def tested_variable(self) -> Variable:
        return self.comparison.variable

    @property
    def adjusted_comparison(self) -> Comparison:
        """The comparison behind `reported_association`."""
        return self.comparison.add_covariates(
            self.confounding.adjustment_covariates if self.adjusted_association else []
        )

    @property
    def reported_association(self) -> Association:
        """The adjusted test if there is one, and otherwise the unadjusted test."""
        return self.adjusted_association or self.association

    @property
    def sentence_prefix(self) -> str:
        """The opening of a sentence about `reported_association`: "For “sex”"."""
        adjustment = ", adjusted for imaging conditions" * bool(self.adjusted_association)
        return f"For “{self.tested_variable.name}”{adjustment}"

    @property
    def result_text(self) -> str:
        """Sentences on the reported test and on the location of the difference."""
        description = describe_association(self.reported_association, self.dead_code_mask)
        text = f"{self.sentence_prefix}, {description}"
        return f"{text} {self.difference_map.summary_text}" if self.difference_map else text

    @property
    def is_grouped(self) -> bool:
        """Whether the test used specimens or groups, instead of independent images."""
        return self.association.is_within_groups or self.association.unit_name != "image"

    @property
    def grouping_hint(self) -> str:
        """Advice to append to `method_text`, except in the methods section."""
        return "" if self.is_grouped else " If images share a specimen, give --group-column."

    @property
    def is_confounded(self) -> bool:
        return bool(self.confounding.warning_message or self.lurking_variable_warning)

    @property
    def confound_warning(self) -> str:
        """Sentences on how imaging conditions and labels affect the result, or ""."""
        return f"{self._imaging_warning} {self.lurking_variable_warning}".strip()

    @property
    def _imaging_warning(self) -> str:
        confounding, warning = self.confounding, self.confounding.warning_message
        if self.adjusted_association:
            names = (
                "this"
                if confounding.adjusted_conditions == confounding.correlated_conditions
                else format_condition_names(confounding.adjusted_conditions)
            )
            conclusion = format_conclusion(self.adjusted_association)
            return f"{warning} After adjusting for {names}, {conclusion}.".strip()
        if confounding.adjustment_covariates:
            return f"{warning} There are too few specimens for an adjusted test.".strip()
        return warning


def build_comparison(
    context: ReportContext, variable: Variable, covariates: Sequence[Variable], max_rows: int
) -> tuple[np.ndarray, Comparison]:
    """Return up to `max_rows` reliable, complete rows with a group, and their comparison.

    Raise UserError, with a clause as its message, if `variable` or a covariate is constant or has
    too many classes.
    """
    items, groups = context.inputs.items, context.groups
    is_complete = _find_complete_rows(context, [variable, *covariates])
    if not context.reliable_mask.any():
        raise UserError(f"every image has {' or '.join(context.exclusions)}")
    rows = context.subsample_rows(np.flatnonzero(is_complete & (groups != NO_GROUP)), max_rows)
    comparison = Comparison(
        variable, covariates, groups, context.specimens, items.files, context.options.seed
    ).select_rows(rows)
    if not comparison.variable.has_variation:
        raise UserError("it has fewer than two values among the images with no missing values")
    if names := [repr(column.name) for column in comparison.covariates if not column.has_variation]:
        raise UserError(
            f"a covariate does not vary among these images. Remove {format_list(names)}"
        )
    for column in (comparison.variable, *comparison.covariates):
        if column.classes and np.count_nonzero(column.class_counts) > min(
            MAX_CLASSES, len(rows) / 2
        ):
            raise UserError(
                f"{column.name!r} is text with {np.count_nonzero(column.class_counts):,} values "
                f"({format_list(column.classes, 3)}), which is too many classes"
            )
    return rows, comparison


def run_column_test(
    context: ReportContext,
    variable: Variable,
    covariates: Sequence[Variable],
    budget: tuple[int, int],
) -> ColumnTestResult:
    """Test `variable` against the codes, and repeat the test adjusted for any confounds.

    `budget` is (permutation count, maximum image count). Raise UserError if `variable` cannot be
    tested.
    """
    permutation_count, max_rows = budget
    exclusions = context.describe_exclusions([variable, *covariates])
    try:
        rows, comparison = build_comparison(context, variable, covariates, max_rows)
        codes = context.ladder.codes[rows]
        association = comparison.compute_association(codes, permutation_count)
    except UserError as error:
        message = " ".join([f"Cannot test {variable.name!r}: {error}.", *exclusions])
        raise UserError(message) from None
    baseline = _build_baseline_comparison(context, variable, covariates)
    baseline_confounding = context.analyse_confounding(*baseline) if baseline else None
    confounding = context.analyse_confounding(rows, comparison, baseline_confounding)
    adjusted_association = None
    if confounding.adjustment_covariates:
        with suppress(UserError):
            adjusted_comparison = comparison.add_covariates(confounding.adjustment_covariates)
            adjusted_association = adjusted_comparison.compute_association(codes, permutation_count)
    is_complete = _find_complete_rows(context, [variable, *covariates])
    eligible_count = int((is_complete & (context.groups != NO_GROUP)).sum())
    names = ", ".join(map(_describe_variable, comparison.covariates))
    adjustment = f", adjusting for {names}" if names else ""
    images = format_count(association.image_count, "image")
    sentences = [f"{_describe_variable(comparison.variable)} was tested on {images}{adjustment}."]
    if len(rows) < eligible_count:
        sentences.append(f"They come from a random sample of {len(rows):,} of {eligible_count:,}.")
    sentences += exclusions
    if count := int(is_complete.sum()) - eligible_count:
        sentences.append(f"The test excluded {format_count(count, 'image')} with no group.")
    sentences += _describe_design(association, len(rows))
    if association.dimension_count < CODES_PER_LEVEL:
        components = format_count(association.dimension_count, "principal component")
        sentences.append(f"Because the sample is small, each level was reduced to {components}.")
    text = " ".join([*sentences, f"There were {permutation_count:,} permutations."])
    return ColumnTestResult(
        rows,
        comparison,
        association,
        context.dead_code_mask,
        text,
        confounding,
        adjusted_association,
        exclusions,
        baseline,
    )


def add_difference_map(context: ReportContext, test_result: ColumnTestResult) -> ColumnTestResult:
    """Return a copy of `test_result` with the pixelwise map of its adjusted comparison."""
    difference_map = localise_difference(context, test_result.rows, test_result.adjusted_comparison)
    return replace(test_result, difference_map=difference_map)


def run_label_tests(context: ReportContext) -> tuple[list[ColumnTestResult], list[str]]:
    """Test the labels that --test does not name. Return the results and any error messages."""
    results, errors = [], []
    requested_names = {variable.name for variable in context.test_variables}
    labels = context.user_labels if context.options.brief else context.reported_labels
    for label in labels if context.inputs.ladder else []:
        if label.name not in requested_names:
            try:
                result = run_column_test(context, label, [], AUTOMATIC_TEST_BUDGET)
                results.append(add_difference_map(context, result))
            except UserError as error:
                errors.append(str(error))
    return results, errors


def check_lurking_variables(
    context: ReportContext, test_result: ColumnTestResult
) -> ColumnTestResult:
    """Return `test_result` with a warning if a label is correlated with the tested column.

    The test is repeated within the classes of the most strongly correlated label. For example,
    species may differ in both latitude and pattern although there is no cline within any of them.
    """
    comparison, variable = test_result.adjusted_comparison, test_result.tested_variable
    used_names = {column.name for column in (comparison.variable, *comparison.covariates)}
    labels = (label for label in context.user_labels if label.name not in used_names)
    samples = [(test_result.rows, test_result.comparison), *filter(None, [test_result.baseline])]
    candidates = []
    for full_label, (sample_rows, sample) in product(labels, samples):
        label = full_label.select_rows(sample_rows)
        rows = np.flatnonzero(label.known_mask)
        with suppress(UserError):
            if np.count_nonzero(label.class_counts) <= min(MAX_CLASSES, len(rows) / 2):
                design = label.select_rows(rows).build_design_matrix()[:, None]
                association = sample.select_rows(rows).compute_association(
                    design, AUTOMATIC_TEST_BUDGET[0], False
                )
                effect, _, _, p_value, _ = association.level_statistics[0]
                if p_value <= LURKING_ALPHA:
                    candidates.append((effect, full_label.select_rows(test_result.rows)))
    effect, label = max(candidates, key=lambda candidate: candidate[0], default=(0, variable))
    if effect < MIN_LURKING_EFFECT:
        return test_result
    rows, codes = np.flatnonzero(label.known_mask), context.ladder.codes[test_result.rows]
    try:
        retest = (
            comparison.add_covariates([label])
            .select_rows(rows)
            .compute_association(codes[rows], test_result.association.permutations, False)
        )
        max_effects = [
            np.max(association.level_statistics[:, 0])
            for association in (test_result.reported_association, retest)
        ]
        outcome = f"Within its classes, {format_conclusion(retest)}, and the largest share of "
        outcome += "variation changes from {:.2f} to {:.2f}.".format(*max_effects)
    except UserError:
        outcome = "Their effects cannot be separated."
    warning = (
        f"“{variable.name}” is also correlated with the label “{label.name}”, which --covariate "
        f"can adjust for. {outcome}"
    )
    return replace(test_result, lurking_variable_warning=warning)


def _find_complete_rows(context: ReportContext, variables: Sequence[Variable]) -> np.ndarray:
    """Return an (n,) mask of the reliable items that have a value for all `variables`."""
    return np.all([context.reliable_mask, *(variable.known_mask for variable in variables)], 0)


def _build_baseline_comparison(
    context: ReportContext, variable: Variable, covariates: Sequence[Variable]
) -> tuple[np.ndarray, Comparison] | None:
    """Return the comparison without the `covariates` that drop rows, or None if none does."""
    is_eligible = _find_complete_rows(context, [variable])
    complete = [covariate for covariate in covariates if covariate.known_mask[is_eligible].all()]
    if len(complete) < len(covariates):
        with suppress(UserError):
            return build_comparison(context, variable, complete, AUTOMATIC_TEST_BUDGET[1])
    return None


def _describe_design(association: Association, row_count: int) -> Iterator[str]:
    """Yield sentences on the permutation units, and on how many of `row_count` were unused."""
    unit_name, is_averaged = association.unit_name, association.unit_name != "image"
    units = format_count(association.unit_count, unit_name)
    unit_size = format_count(association.image_count // association.unit_count, "image")
    if association.is_within_groups:
        yield f"It varies within groups, so {units} were compared and permuted only within groups."
    elif is_averaged:
        yield f"Each {unit_name.removesuffix(' mean')} counts once: the test is on {units}."
    else:
        yield "The images were treated as independent."
    if unused_count := row_count - association.image_count:
        reasons = []
        if association.is_within_groups:
            reasons.append("for lack of a comparison within the same group")
        if is_averaged:
            reasons.append(f"so that every mean is of {unit_size}, sampled at random")
        yield f"The test excluded {format_count(unused_count, 'image')} {', or '.join(reasons)}."


def _describe_variable(variable: Variable) -> str:
    kind = f"{np.count_nonzero(variable.class_counts)} classes" if variable.classes else "numeric"
    return f"“{variable.name}” ({kind})"
