"""Test whether imaging conditions are correlated or collinear with a variable."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from catalog.images.capture_conditions import BACKGROUND_COLOUR_COLUMNS
from catalog.images.colours import srgb_to_linear
from catalog.labels.items import Items
from catalog.runtime.errors import UserError
from studies.statistics.association import apply_holm_correction
from studies.statistics.comparison.comparison import Comparison
from studies.statistics.permutation_units import shuffle_by_group
from studies.statistics.variables import (
    MAX_REPORTED_LABELS,
    MAX_REPORTED_TAGS,
    Variable,
    VariableSet,
)

ALPHA, CONFOUND_PERMUTATIONS, MAX_IMAGES = 0.05, 999, 5000
MIN_EXPLAINED_VARIANCE = 0.02
"""A condition is correlated only if the variable explains a larger fraction of its variance."""
MIN_REMAINING_VARIANCE = 0.1
"""A condition is collinear if adjusting for it leaves less of the variable's variance."""
MAX_CLASSES = 200
BACKGROUND_CONDITION_NAMES = "light (the background colour)", "exposure"
OVERALL_COLOUR_NAME = "the specimens' overall colour"


@dataclass(frozen=True)
class ImagingCondition:
    """One aspect of how the photographs were taken, such as exposure or camera."""

    name: str
    variables: Sequence[Variable]
    """The variables that encode the condition. They have no missing values."""
    min_effect_size: float = 0
    """The smallest relevant deviation between groups. A specimen's appearance causes less."""
    is_batch: bool = False

    def select_rows(self, rows: np.ndarray) -> "ImagingCondition":
        return replace(self, variables=[variable.select_rows(rows) for variable in self.variables])


@dataclass(frozen=True)
class ConditionTestResult:
    """The association of one imaging condition with the tested variable."""

    condition: ImagingCondition
    explained_variance: float
    p_value: float
    """Corrected for the number of conditions."""
    is_correlated: bool


@dataclass(frozen=True)
class ConfoundAnalysis:
    """The tests of all imaging conditions against one variable."""

    variable_name: str
    condition_tests: Sequence[ConditionTestResult]
    collinear_conditions: Sequence[ImagingCondition]
    """The conditions that leave less than MIN_REMAINING_VARIANCE of the variable."""
    overall_colour: ImagingCondition | None = None
    """A second measure of illumination, set only if the background is an insufficient one."""

    @property
    def correlated_conditions(self) -> list[ImagingCondition]:
        return [test.condition for test in self.condition_tests if test.is_correlated]

    @property
    def adjusted_conditions(self) -> list[ImagingCondition]:
        """The correlated conditions, any batch and any `overall_colour`, for a second test."""
        tests = self.condition_tests
        conditions = [t.condition for t in tests if t.is_correlated or t.condition.is_batch]
        return [*conditions, self.overall_colour] if self.overall_colour else conditions

    @property
    def adjustment_covariates(self) -> list[Variable]:
        """The variables of `adjusted_conditions`, or none if any condition is collinear."""
        conditions = [] if self.collinear_conditions else self.adjusted_conditions
        return [variable for condition in conditions for variable in condition.variables]

    @property
    def warning_message(self) -> str:
        """A warning about collinear or correlated conditions, or "" if there are none."""
        colour_note = (
            " The background is an unreliable measure of the light, so a difference in overall "
            "colour or lightness may be due to either light or pigment."
        ) * bool(self.overall_colour)
        if self.collinear_conditions:
            return (
                f"“{self.variable_name}” and {format_condition_names(self.collinear_conditions)} "
                "cannot be told apart in these photographs, so no test can attribute a difference "
                "to either. Photograph some specimens of each class under the same conditions."
                f"{colour_note}"
            )
        if not self.correlated_conditions:
            return ""
        verb = "is" if len(self.correlated_conditions) == 1 else "are"
        return (
            f"In these photographs {format_condition_names(self.correlated_conditions)} {verb} "
            f"correlated with “{self.variable_name}”, so a difference may be due to imaging."
            f"{colour_note}"
        )


def format_condition_names(conditions: Sequence[ImagingCondition]) -> str:
    """Return the names of `conditions` in the form "a, b and c"."""
    *leading, last = (condition.name for condition in conditions)
    return f"{', '.join(leading)} and {last}" if leading else last


def extract_imaging_conditions(
    table: pa.Table, batch_variable: Variable | None = None
) -> list[ImagingCondition]:
    """Return the batch and the conditions in `table` that vary. `table` may have no columns."""
    conditions = [*_iter_recorded_conditions(table)] if table.num_columns else []
    if batch_variable:
        batches = [None if value is None else str(value) for value in batch_variable.list_values()]
        batch = _build_class_condition(f"the batch (“{batch_variable.name}”)", batches)
        conditions.insert(0, replace(batch, is_batch=True))
    return [c for c in conditions if any(variable.has_variation for variable in c.variables)]


def read_background_colours(table: pa.Table) -> np.ndarray:
    """Return (n, 3) sRGB in 0..255 from a table of capture conditions, with NaN where unknown."""
    return np.column_stack(
        [table[name].cast(pa.float64()).to_numpy() for name in BACKGROUND_COLOUR_COLUMNS]
    )


def build_overall_colour_condition(overall_colours: np.ndarray) -> ImagingCondition:
    """Return the condition of (n, 3) results of `measure_overall_colour`."""
    return _build_numeric_condition(OVERALL_COLOUR_NAME, [*overall_colours.T], 0)


def _iter_recorded_conditions(table: pa.Table) -> Iterator[ImagingCondition]:
    """Yield the imaging conditions in a table of capture conditions."""

    def read_floats(name: str) -> np.ndarray:
        return table[name].cast(pa.float64()).to_numpy()

    log_rgb = np.log(srgb_to_linear(read_background_colours(table).T / 255) + 0.01)
    if read_floats("has_backdrop").mean() > 0.5:
        light_name, exposure_name = BACKGROUND_CONDITION_NAMES
    else:
        light_name = "light or body colour (indistinguishable without a background)"
        exposure_name = "exposure or body lightness"
    yield _build_numeric_condition(light_name, log_rgb[::2] - log_rgb[1], 0.02)
    yield _build_numeric_condition(exposure_name, [read_floats("exposure")], 0.05)
    yield _build_numeric_condition("sharpness", [np.log(read_floats("sharpness") + 1e-3)], 0.05)
    longer_side = np.maximum(read_floats("width"), read_floats("height"))
    yield _build_numeric_condition("image size", [np.log(longer_side)], 0.02)
    yield _build_class_condition("camera", table["camera"].to_pylist())
    corrections = [*map(str, table["colours_corrected"].to_pylist())]
    yield _build_class_condition("colour correction", corrections)
    dates = table["date"].to_pylist()
    if len(set(dates)) <= min(MAX_CLASSES, len(dates) / 2):
        yield _build_class_condition("date", dates)
    else:
        ordinals = [date and np.dot([*map(int, date.split("-"))], (372, 31, 1)) for date in dates]
        yield _build_numeric_condition("date", [ordinals], 0)


def _build_numeric_condition(name: str, columns: Sequence, min_effect: float) -> ImagingCondition:
    """Return a condition of numeric `columns`, with missing values imputed by the mean."""
    values = np.ma.masked_invalid(np.array(columns, float))
    imputed = [column.filled(column.mean() if column.count() else 0) for column in values]
    return ImagingCondition(name, [Variable(name, column) for column in imputed], min_effect)


def _build_class_condition(name: str, values: Sequence[str | None]) -> ImagingCondition:
    classes, indices = np.unique([value or "(unknown)" for value in values], return_inverse=True)
    return ImagingCondition(name, [Variable(name, indices.astype(float), tuple(classes.tolist()))])


def list_confound_warnings(
    items: Items, conditions_table: pa.Table, batch_column: str
) -> list[str]:
    """Return a warning for each label that is correlated with the imaging conditions.

    This needs no model, so it can run before training.
    """
    variables, warnings = VariableSet([items]), []
    batch_variable = (
        variables.find_variable(batch_column, is_identifier=True) if batch_column else None
    )
    conditions = extract_imaging_conditions(conditions_table, batch_variable)
    order = shuffle_by_group(items.groups, seed=0)
    for label in variables.list_label_variables(MAX_REPORTED_TAGS)[:MAX_REPORTED_LABELS]:
        rows = order[label.known_mask[order]][:MAX_IMAGES]
        if np.count_nonzero(label.select_rows(rows).class_counts) <= MAX_CLASSES:
            comparison = Comparison(label, [], items.groups, items.groups, items.files)
            selected = [condition.select_rows(rows) for condition in conditions]
            analysis = analyse_confounding(comparison.select_rows(rows), selected)
            warnings.append(analysis.warning_message)
    return [*filter(None, warnings)]


def analyse_confounding(
    comparison: Comparison,
    conditions: Sequence[ImagingCondition],
    baseline: ConfoundAnalysis | None = None,
) -> ConfoundAnalysis:
    """Test each condition against the comparison's variable, in the same way as the codes.

    `conditions` must have the same rows as `comparison`. `baseline` is the analysis before rows
    with missing covariates were dropped. Its correlated conditions stay correlated, because a
    smaller sample can fail to detect them.
    """
    raw_tests = []
    for condition in conditions:
        values = np.hstack([variable.build_design_matrix() for variable in condition.variables])
        # If there are too few rows here, the variable's main test fails too.
        with suppress(UserError):
            association = comparison.compute_association(
                values[:, None], CONFOUND_PERMUTATIONS, with_intervals=False
            )
            explained, p = association.level_statistics[0, [0, 3]]
            effect = np.sqrt(explained * values.var(0).sum())
            is_large = explained > MIN_EXPLAINED_VARIANCE and effect > condition.min_effect_size
            raw_tests.append((condition, explained, p, is_large))
    corrected_p = apply_holm_correction(np.array([p for _, _, p, _ in raw_tests]))
    results = [
        ConditionTestResult(condition, float(explained), float(p), bool(is_large and p <= ALPHA))
        for (condition, explained, _, is_large), p in zip(raw_tests, corrected_p, strict=True)
    ]
    results_by_name = {test.condition.name: test for test in results}
    conditions_by_name = {condition.name: condition for condition in conditions}
    for test in baseline.condition_tests if baseline else ():
        if test.is_correlated and (name := test.condition.name) in conditions_by_name:
            results_by_name[name] = replace(test, condition=conditions_by_name[name])
    analysis = ConfoundAnalysis(comparison.variable.name, [*results_by_name.values()], [])
    return check_collinearity(comparison, analysis)


def check_collinearity(comparison: Comparison, analysis: ConfoundAnalysis) -> ConfoundAnalysis:
    """Return `analysis` with `collinear_conditions` selected from its adjusted conditions."""

    def is_collinear(subset: Sequence[ImagingCondition]) -> bool:
        covariates = [variable for condition in subset for variable in condition.variables]
        no_values = np.zeros((len(comparison.groups), 0))
        residuals = comparison.add_covariates(covariates).compute_residuals(no_values)
        return residuals.remaining_variance_fraction < MIN_REMAINING_VARIANCE

    candidates = analysis.adjusted_conditions
    collinear = [condition for condition in candidates if is_collinear([condition])]
    if not collinear and candidates and is_collinear(candidates):
        collinear = candidates
    return replace(analysis, collinear_conditions=collinear)
