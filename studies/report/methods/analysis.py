"""Describe a report's statistical analyses for the methods section."""

from collections.abc import Iterator, Sequence

import numpy as np

from studies.report.comparison.column_tests import ColumnTestResult
from studies.report.comparison.localisation import PIXELWISE_PERMUTATIONS
from studies.report.comparison.phylogeny import PHYLOGENY_PERMUTATIONS
from studies.report.context import ReportContext
from studies.statistics.comparison.confounds import format_condition_names
from studies.statistics.comparison.effects import MIN_REPEATED_SPECIMENS


def describe_analysis(
    context: ReportContext, test_results: Sequence[ColumnTestResult]
) -> Iterator[str]:
    """Yield sentences on which analyses were run, on which columns and on how many images."""
    options, ladder = context.options, context.inputs.ladder
    if test_results:
        yield from _describe_tests(context, test_results)
    if species := context.species:
        yield (
            f"For the means of {len(species.tip_names):,} species (“{species.column}”), "
            "phylogenetic signal was measured by K_mult (Adams 2014), with "
            f"{PHYLOGENY_PERMUTATIONS} permutations, and convergence by C1 (Stayton 2015)."
        )
        if context.test_variables:
            yield "PGLS assumed Brownian motion and permuted residuals (Adams and Collyer 2018)."
    if options.brief:
        return
    yield (
        f"Maps of {len(context.sample_rows):,} images were made by t-SNE (van der Maaten and "
        f"Hinton 2008) with a perplexity of up to 30 and seed {options.seed}."
    )
    if not ladder:
        return
    steps = (
        f", in {options.gradient_steps} steps for the encoder" if ladder.encoder_gradient else ""
    )
    yield f"Codes were attributed by integrated gradients (Sundararajan et al. 2017){steps}."
    if context.reported_labels:
        yield "Disentanglement and completeness follow Eastwood and Williams 2018."
    if (np.bincount(context.specimens) > 1).sum() >= MIN_REPEATED_SPECIMENS:
        yield "Repeatability follows Lessells and Boag 1987."


def _describe_tests(context: ReportContext, tests: Sequence[ColumnTestResult]) -> Iterator[str]:
    options, is_grouped = context.options, any(test.is_grouped for test in tests)
    yield (
        "Each level was tested against a column by Pillai's trace (Pillai 1955), with permutations "
        "of residuals (Freedman and Lane 1983) and a correction over the four levels (Holm 1979). "
        "Single codes were corrected by the maximum statistic (Westfall and Young 1993). "
        "Confidence intervals are from a jackknife over blocks of "
        f"{'whole groups' if is_grouped else 'images'}, and the seed was {options.seed}."
    )
    if is_grouped:
        columns = dict.fromkeys(
            filter(None, (context.specimen_column, options.label_settings.group_column))
        )
        names = " and ".join(f"“{column}”" for column in columns)
        yield f"Images were grouped by {names or 'specimen'}."
    for test in tests:
        yield test.method_text
        if test.confounding.collinear_conditions:
            names = format_condition_names(test.confounding.collinear_conditions)
            yield f"Its effect could not be separated from that of {names}."
        elif test.adjusted_association:
            names = format_condition_names(test.confounding.adjusted_conditions)
            yield f"The test was repeated with {names} as covariates."
    if context.conditions:
        yield "Each column was also tested against the recorded imaging conditions."
    if image_counts := [
        len(test.difference_map.rows)
        for test in tests
        if test.difference_map and test.difference_map.pixel_test
    ]:
        yield (
            "Differences were located by a test of CIELAB colour at each position, on up to "
            f"{max(image_counts):,} images, corrected by the maximum statistic of "
            f"{PIXELWISE_PERMUTATIONS} permutations (Nichols and Holmes 2002). Their spatial scale "
            "was estimated from the blur that halved the squared difference between the images."
        )
    if context.test_variables or not options.brief:
        measures = ("Shape", context.shape_variables), ("Traits", context.traits)
        if kinds := [kind for kind, variables in measures if variables]:
            yield f"{' and '.join(kinds).capitalize()} underwent the same tests as the codes."
        if any(variable.classes for variable in context.test_variables) or (
            context.reported_labels and not options.brief
        ):
            yield (
                "Pairs of classes were contrasted by t-tests with heteroscedasticity-consistent "
                "(HC3) errors and Holm's correction, with g as the effect size (Hedges 1981)."
            )
