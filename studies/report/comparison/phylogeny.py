"""Build the phylogenetic section: signal, PGLS, dimorphism, ancestors and convergence.

Throughout, `names` lists the d measures from `collect_measures`, which end with the 40 codes.
`values` holds them for each image, as (n, d), and `means` for each species, as (tips, d).
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import filterfalse

import numpy as np

from catalog.codes import CODE_NAMES, CODES_PER_LEVEL, LEVEL_NAMES
from catalog.runtime.errors import UserError
from studies.report.blocks import (
    ReportBlock,
    TableBlock,
    TableData,
    TextBlock,
    format_count,
    mark_p_value_floor,
)
from studies.report.comparison.column_tests import ColumnTestResult
from studies.report.comparison.formatting import mark_p_value_columns
from studies.report.comparison.measure_tables import collect_measures, get_active_measure_mask
from studies.report.comparison.morphospace import (
    build_convergence_blocks,
    build_phylomorphospace_blocks,
)
from studies.report.context import ReportContext
from studies.statistics.comparison.confounds import (
    ConfoundAnalysis,
    build_overall_colour_condition,
    format_condition_names,
)
from studies.statistics.comparison.effects import (
    apply_weighted_bonferroni,
    group_by_missing_pattern,
)
from studies.statistics.comparison.species_adjustment import (
    has_within_species_variation,
    merge_linked_batches,
    regress_out_between_species,
)
from studies.statistics.phylogeny.brownian import (
    PermutationTestResult,
    compute_phylogenetic_signal,
    fit_pgls,
)
from studies.statistics.phylogeny.species import MIN_TIPS, SpeciesMapping
from studies.statistics.variables import Variable

PHYLOGENY_PERMUTATIONS, MAX_PERMUTATIONS = 999, 19_999
TipTestFunction = Callable[
    [np.ndarray, np.ndarray, int], tuple[PermutationTestResult, list[np.ndarray]]
]
"""Maps (tip indices, their values, permutation count) to (test result, extra table columns)."""


def build_phylogeny_section(
    context: ReportContext, test_results: Sequence[ColumnTestResult]
) -> Iterator[ReportBlock]:
    """Yield the phylogenetic section, given the results of --test. The report must have a tree."""
    species = context.species
    assert species
    names, raw_values = collect_measures(context)
    batches = [
        variable
        for condition in context.conditions
        if condition.is_batch
        for variable in condition.variables
    ]
    covariates, values = _adjust_within_species(context, species, raw_values, batches)
    means = species.compute_species_means(values)
    covariate_names = ", ".join(covariate.name for covariate in covariates)
    adjustment = f" Within species, values were adjusted for {covariate_names}." * bool(covariates)
    yield TextBlock(
        f"Each of the {len(means):,} tips is the mean of its specimens, by “{species.column}”."
        f"{adjustment} Evolution is modelled as Brownian motion, and p is from at least "
        f"{PHYLOGENY_PERMUTATIONS} permutations. Error in the means lowers the phylogenetic "
        "signal, and can resemble convergence."
    )
    if exclusions := context.describe_exclusions(context.covariates):
        yield TextBlock(" ".join(exclusions))
    rows = [[name, "a tip with no image"] for name in species.tips_without_images]
    rows += [[name, "images with no tip"] for name in species.species_without_tips]
    if rows:
        caption = f"{format_count(len(rows), 'name')} had no match."
        yield TableBlock("Unmatched tips", caption, TableData(["name", "is"], rows), True)
    codes = None
    try:
        adjusted_means = means
        for batch in (merge_linked_batches(species, batch) for batch in batches):
            if batch.has_variation:
                adjusted_means = regress_out_between_species(species, adjusted_means, batch)
                yield TextBlock(f"Signal, ancestors and convergence are adjusted for {batch.name}.")
        yield from _test_signal(context, species, names, adjusted_means, "Phylogenetic signal")
        codes = adjusted_means[:, -len(CODE_NAMES) :]
    except UserError as error:
        message = f"Cannot estimate signal, ancestors or convergence: {error}."
        yield TextBlock(message, is_warning=True)
    for variable, result in zip(context.test_variables, test_results, strict=True):
        try:
            yield from _test_variable(context, species, variable, result.confounding)
        except UserError as error:
            message = f"Cannot test “{variable.name}” across the tree: {error}."
            yield TextBlock(message, is_warning=True)
    if codes is not None and np.isfinite(codes).all():
        yield from build_phylomorphospace_blocks(context, species, codes)
        # `codes` are adjusted for the batch, but not for other imaging conditions.
        unconfounded = [
            variable
            for variable, result in zip(context.test_variables, test_results, strict=True)
            if not result.confounding.collinear_conditions
            and all(condition.is_batch for condition in result.confounding.correlated_conditions)
        ]
        yield from build_convergence_blocks(context, species, codes, unconfounded)
    elif codes is not None:
        yield TextBlock(
            "Some species have no reliable image with every covariate, so ancestors are not "
            "reconstructed."
        )
    rows = [[name, *row] for name, row in zip(species.tip_names, means.tolist(), strict=True)]
    data = TableData(["tip", *names], rows)
    yield TableBlock("Means of each species", "", data, is_collapsed=True, max_rows=10)


def _adjust_within_species(
    context: ReportContext,
    species: SpeciesMapping,
    values: np.ndarray,
    confounds: Sequence[Variable],
) -> tuple[list[Variable], np.ndarray]:
    """Return the covariates and `confounds` that vary within species, and `values` without them."""
    covariates = [*filter(species.varies_within, context.covariates)]
    covariates += [column for column in confounds if has_within_species_variation(species, column)]
    test_variables = [*filter(species.varies_within, context.test_variables)]
    return covariates, species.regress_out_covariates(values, covariates, test_variables)


def _test_variable(
    context: ReportContext, species: SpeciesMapping, variable: Variable, analysis: ConfoundAnalysis
) -> Iterator[ReportBlock]:
    """Yield the tests of `variable`, adjusted for the imaging conditions that `analysis` selects.

    Raise UserError if `variable` is collinear with them.
    """
    if analysis.collinear_conditions:
        collinear_names = format_condition_names(analysis.collinear_conditions)
        raise UserError(f"it and {collinear_names} cannot be told apart")
    # The conditions of `analysis` hold only the sampled rows.
    condition_names = {condition.name for condition in analysis.adjusted_conditions}
    conditions = [c for c in context.conditions if c.name in condition_names]
    if analysis.overall_colour:
        colours = context.load_overall_colours(np.arange(len(context.inputs.items)))
        conditions.append(build_overall_colour_condition(colours))
    confounds = [column for condition in conditions for column in condition.variables]
    if conditions:
        yield TextBlock(
            f"Across the tree, “{variable.name}” is adjusted for "
            f"{format_condition_names(conditions)}."
        )
    names, values = collect_measures(context)
    _, values = _adjust_within_species(context, species, values, confounds)
    if species.varies_within(variable):
        yield from _test_dimorphism(context, species, variable, names, values)
    else:
        yield from _test_between_species(context, species, variable, names, values, confounds)


def _test_signal(
    context: ReportContext, species: SpeciesMapping, names: list[str], means: np.ndarray, title: str
) -> Iterator[ReportBlock]:
    """Yield the tables of Blomberg's K and K_mult for `means`."""

    def test_tips(
        tips: np.ndarray, values: np.ndarray, permutations: int
    ) -> tuple[PermutationTestResult, list[np.ndarray]]:
        covariance, seed = species.tree.tip_covariance[np.ix_(tips, tips)], context.options.seed
        return compute_phylogenetic_signal(values, covariance, permutations, seed), []

    caption = "K is 1 under Brownian motion, and near 0 if relatives are no more alike than others."
    yield from _build_test_tables(context, names, means, test_tips, title, caption, ["K"])


def _test_between_species(
    context: ReportContext,
    species: SpeciesMapping,
    variable: Variable,
    names: list[str],
    values: np.ndarray,
    confounds: Sequence[Variable],
) -> Iterator[ReportBlock]:
    """Yield the PGLS tables for a `variable` that differs between species."""
    covariates = [*filterfalse(species.varies_within, (*context.covariates, *confounds))]
    is_complete = np.all([column.known_mask for column in (variable, *covariates)], 0)
    design, *covariate_means = (
        species.compute_species_means(column.build_design_matrix(), is_complete)
        for column in (variable, *covariates)
    )
    null_design = np.hstack([np.ones((len(design), 1)), *covariate_means])
    caption = "This tests whether species vary with the column more than their ancestry explains."
    if variable.classes:
        last_class = variable.classes[np.flatnonzero(variable.class_counts)[-1]]
        caption += f" A positive slope means a higher value in “{last_class}”."
    means, title = species.compute_species_means(values, is_complete), f"PGLS of {variable.name}"
    yield from _test_pgls(context, species, names, means, design, null_design, title, caption)


def _test_dimorphism(
    context: ReportContext,
    species: SpeciesMapping,
    variable: Variable,
    names: list[str],
    values: np.ndarray,
) -> Iterator[ReportBlock]:
    """Yield tests of the within-species difference between the two largest classes."""
    if not variable.classes:
        raise UserError("it is a numeric column that varies mostly within species")
    classes = variable.get_largest_classes(2)
    if np.count_nonzero(variable.class_counts) > 2:
        yield TextBlock(
            f"Within species, only the two largest classes of “{variable.name}” are compared."
        )
    first_means, second_means = (
        species.compute_species_means(values, variable.values == index) for index in classes
    )
    deltas, class_names = second_means - first_means, [variable.classes[index] for index in classes]
    distances = np.linalg.norm(deltas[:, -len(CODE_NAMES) :], axis=1)
    title, ones = f"Dimorphism in {variable.name}", np.ones((len(deltas), 1))
    caption = (
        f"The difference is “{class_names[1]}” minus “{class_names[0]}”, in the "
        f"{np.isfinite(distances).sum():,} species with both. The slope is that difference at the "
        "root, and p tests whether it is 0."
    )
    if covariates := [
        column.name for column in context.covariates if not species.varies_within(column)
    ]:
        caption += f" Each species is its own control, so {', '.join(covariates)} has no effect."
    yield from _test_pgls(context, species, names, deltas, ones, ones[:, :0], title, caption)
    yield from _test_signal(context, species, names, deltas, f"{title}, its signal")
    order = [tip for tip in np.argsort(-distances) if np.isfinite(distances[tip])]
    rows = [[species.tip_names[tip], distances[tip], *deltas[tip].tolist()] for tip in order]
    caption = (
        "The most dimorphic species are first, by the distance between the two classes' codes. "
        "Small samples inflate this distance."
    )
    data = TableData(["tip", "distance", *names], rows)
    yield TableBlock(f"{title} by species", caption, data, True, max_rows=10)


def _test_pgls(
    context: ReportContext,
    species: SpeciesMapping,
    names: list[str],
    means: np.ndarray,
    design: np.ndarray,
    covariates: np.ndarray,
    title: str,
    caption: str,
) -> Iterator[ReportBlock]:
    """Yield the PGLS tables of `means` on (tips, q) `design`, adjusted for `covariates`."""

    def test_tips(
        tips: np.ndarray, values: np.ndarray, permutations: int
    ) -> tuple[PermutationTestResult, list[np.ndarray]]:
        covariance, seed = species.tree.tip_covariance[np.ix_(tips, tips)], context.options.seed
        result = fit_pgls(values, design[tips], covariates[tips], covariance, permutations, seed)
        has_slope = design.shape[1] <= 2
        slopes = np.r_[np.nan, result.slopes] * (1 if has_slope else np.nan)
        return result.f_test, [result.explained_variance, slopes]

    header = ["F", "share", "slope"]
    yield from _build_test_tables(context, names, means, test_tips, title, caption, header)


def _build_test_tables(
    context: ReportContext,
    names: list[str],
    means: np.ndarray,
    test_tips: TipTestFunction,
    title: str,
    caption: str,
    statistic_names: list[str],
) -> Iterator[ReportBlock]:
    """Yield a table of multivariate tests (all codes, levels, shape) and one of single measures."""

    def compute_statistics(tips: np.ndarray, columns: np.ndarray, permutations: int) -> np.ndarray:
        """Return a row for `columns` jointly and then one for each, ending in p and corrected p."""
        if len(tips) < MIN_TIPS:
            raise UserError(f"fewer than {MIN_TIPS} species have a value for it")
        result, extra_columns = test_tips(tips, means[np.ix_(tips, columns)], permutations)
        return np.column_stack(
            [result.statistics, *extra_columns, result.p_values, result.corrected_p_values]
        )

    code_columns = np.arange(len(names) - len(CODE_NAMES), len(names))
    column_sets = {"all codes": code_columns}
    column_sets |= zip(LEVEL_NAMES, code_columns.reshape(-1, CODES_PER_LEVEL), strict=True)
    if context.shape_variables:
        column_sets["shape"] = np.arange(len(context.traits), code_columns[0])
    tips = np.flatnonzero(np.isfinite(means[:, code_columns]).all(1))
    rows = []
    for name, columns in column_sets.items():
        *row, p_value, _ = compute_statistics(tips, columns, PHYLOGENY_PERMUTATIONS)[0].tolist()
        rows.append([name, len(tips), *row, mark_p_value_floor(p_value, PHYLOGENY_PERMUTATIONS)])
    header = ["measures", "species", *statistic_names, "p"]
    indices = [index for index, name in enumerate(header) if name != "slope"]
    data = TableData([header[i] for i in indices], [[row[i] for i in indices] for row in rows])
    yield TableBlock(title, caption, data)
    measure_rows: dict[int, list] = {}
    for tips, columns in group_by_missing_pattern(means):
        with suppress(UserError):
            # A small set of columns gets a small part of the 5% error rate, and so needs more
            # permutations to reach significance.
            permutations = 100 * len(names) // len(columns)
            permutations = int(np.clip(permutations, PHYLOGENY_PERMUTATIONS, MAX_PERMUTATIONS))
            table = compute_statistics(tips, columns, permutations)[1:]
            table[:, -1] = apply_weighted_bonferroni(table[:, -1], len(names))
            rows = mark_p_value_columns(table, permutations, len(names) / len(columns))
            for column, row in zip(columns, rows, strict=True):
                measure_rows[column] = [names[column], len(tips), *row]
    active_mask = get_active_measure_mask(context)
    data = TableData(
        ["measure", "species", *statistic_names, "p", "p_corrected"],
        [measure_rows[column] for column in sorted(measure_rows) if active_mask[column]],
    )
    caption = "Each trait, shape component and code is tested separately."
    caption += " Dead codes are omitted." * (not active_mask.all())
    yield TableBlock(f"{title} by measure", caption, data, True)
