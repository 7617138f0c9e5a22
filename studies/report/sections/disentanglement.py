"""Build the section on the levels' spatial scales and the disentanglement of the codes."""

from collections.abc import Iterator

import numpy as np

from catalog.codes import LEVEL_NAMES
from catalog.runtime.errors import format_list
from studies.report.blocks import ReportBlock, TableBlock, TableData, TextBlock
from studies.report.context import ReportContext
from studies.statistics.disentanglement import (
    compute_class_disentanglement,
    compute_dci,
    compute_r2_by_level,
)
from studies.statistics.permutation_units import shuffle_by_group
from studies.statistics.scales import measure_level_effects

LEVEL_SWAP_SAMPLE_SIZE, MAX_IMAGES, MAX_DCI_IMAGES = 64, 5000, 1000
MAX_CLASSES, MAX_FACTORS, MIN_DCI_IMAGES = 200, 12, 50


def build_disentanglement_section(context: ReportContext) -> Iterator[ReportBlock]:
    """Yield each level's spatial scale, then disentanglement by class and by known factor."""
    ladder = context.ladder
    rows = context.create_rng().permutation(context.sample_rows)[:LEVEL_SWAP_SAMPLE_SIZE]
    effects = measure_level_effects(ladder.networks.decode, ladder.codes[rows])
    table = [*zip(LEVEL_NAMES, *effects, strict=True)]
    yield TableBlock(
        "Scale of each level",
        f"One level at a time was swapped among {len(rows)} specimens. Frequency is the mean "
        "spatial frequency of the resulting change, in cycles per pixel, and is higher for finer "
        "detail. If the levels separate by scale, it decreases from z1 to z4.",
        TableData(["level", "frequency", "share of change"], table),
    )
    yield from _build_class_table(context)
    yield from _build_factor_tables(context)


def _build_class_table(context: ReportContext) -> Iterator[ReportBlock]:
    """Yield DHRL's Table 2 for each label, with shuffled labels as the baseline."""
    table, is_sampled = [], False
    for label in context.reported_labels:
        is_eligible = np.isin(label.values, np.argsort(-label.class_counts)[:MAX_CLASSES])
        rows = context.subsample_rows(np.flatnonzero(is_eligible), MAX_IMAGES)
        is_sampled |= len(rows) < label.known_mask.sum()
        if not label.select_rows(rows).has_variation:
            continue
        for level, name in enumerate(LEVEL_NAMES):
            codes = context.ladder.codes[rows, level]
            scores = compute_class_disentanglement(codes, label.values[rows], context.options.seed)
            kinds = ("disentanglement", "completeness")
            values = [scores[f"{prefix}{kind}"] for kind in kinds for prefix in ("", "shuffled_")]
            # Two classes form a single factor, for which disentanglement is undefined.
            if len(set(label.values[rows])) <= 2:
                values[:2] = np.nan, np.nan
            table.append([label.name, name, *values])
    if table:
        scope = ""
        if is_sampled:
            scope = f" At most {MAX_IMAGES:,} images of {MAX_CLASSES} classes were sampled."
        yield TableBlock(
            "Disentanglement and completeness by level",
            "The scores range from 0 to 1, as in DHRL's Table 2. D is high if each code predicts "
            "one class, and requires more than two classes. C is high if each class depends on one "
            "code. Noise also scores well, so only the excess over shuffled labels is "
            f"meaningful.{scope}",
            TableData(["column", "level", "D", "D shuffled", "C", "C shuffled"], table),
        )


def _build_factor_tables(context: ReportContext) -> Iterator[ReportBlock]:
    """Yield the DCI scores and each level's R² per factor, or the reason that they are missing."""
    candidates = context.factors or context.variables.list_numeric_variables()
    factors = context.factors or candidates[:MAX_FACTORS]
    if len(factors) < 2:
        yield TextBlock("Standard DCI needs two or more known factors. Name them with --factor.")
        return
    names = [factor.name for factor in factors]
    complete_rows = np.flatnonzero(np.all([factor.known_mask for factor in factors], 0))
    if len(complete_rows) < MIN_DCI_IMAGES:
        yield TextBlock(
            f"Standard DCI needs {MIN_DCI_IMAGES} images with values for all of "
            f"{format_list(names)}, but there are {len(complete_rows)}. Choose other columns with "
            "--factor."
        )
        return
    rows = context.subsample_rows(complete_rows, MAX_DCI_IMAGES)
    if constants := [
        factor.name for factor in factors if not factor.select_rows(rows).has_variation
    ]:
        yield TextBlock(
            "Standard DCI needs factors that vary, but the images with no missing factor have no "
            f"variation in {format_list(constants)}. Choose other columns with --factor."
        )
        return
    # The last fifth is held out, so each specimen's images must stay adjacent.
    rows = rows[shuffle_by_group(context.specimens[rows], context.options.seed)]
    codes = context.ladder.codes[rows]
    values = np.stack([factor.values[rows] for factor in factors], 1)
    flat_codes = codes.reshape(len(rows), -1)
    scores = compute_dci(flat_codes, values)
    baseline_scores = compute_dci(flat_codes, context.create_rng().permutation(values))
    if context.factors:
        selection = "named columns"
    elif len(candidates) > len(factors):
        selection = f"first {MAX_FACTORS} columns"
    else:
        selection = "columns"
    table = [[name, scores[name], baseline_scores[name]] for name in scores]
    yield TableBlock(
        "Standard DCI",
        f"The factors are the {selection} of measurements below; --factor selects them. The "
        f"scores are from random forests on {len(rows):,} of {len(complete_rows):,} images, and 1 "
        "is best. Informativeness is R² on a held-out fifth of the images.",
        TableData(["score", "value", "shuffled"], table),
    )
    table = [
        [name, *r2] for name, r2 in zip(names, compute_r2_by_level(codes, values), strict=True)
    ]
    yield TableBlock(
        "Factors by level",
        "Each value is the held-out R² of one level alone as a predictor of the factor. At 0 or "
        "below, the level does not predict it.",
        TableData(["factor", *LEVEL_NAMES], table),
    )
