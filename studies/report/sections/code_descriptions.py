"""Build the section that describes each code, and whether it recurs in fits with other seeds."""

from collections.abc import Iterator

import numpy as np

from catalog.codes import CODE_NAMES, CODES_PER_LEVEL, LEVEL_COUNT, LEVEL_NAMES
from catalog.images.pixels import float_to_uint8
from studies.report.blocks import (
    FigureBlock,
    ReportBlock,
    TableBlock,
    TableData,
    TabsBlock,
    TextBlock,
    format_count,
)
from studies.report.context import ReportContext
from studies.report.figures.image_grid import render_image_grid
from studies.report.overlays import ATTRIBUTION_SCALES, SATURATION_Z_SCORE, overlay_attribution
from studies.report.sections.traversals import format_code_titles
from studies.statistics.code_descriptions import MIN_CORRELATION
from studies.statistics.stability import compute_code_stability

MIN_REPLICATION_CORRELATION = 0.8
TABLE_HEADER = ("code", "a higher value", "explained", "where", "share of body", "follows", "r")


def build_code_descriptions_section(context: ReportContext) -> Iterator[ReportBlock]:
    """Yield a tab of code descriptions per level, then the comparison with replicate fits."""
    yield TextBlock(
        "Each code is described automatically, by reconstructing specimens with lower and higher "
        "values of it. Locations refer to the image. Check a description against the code's "
        "traversal below before you quote it."
    )
    yield TabsBlock(
        [(name, [*_build_level_blocks(context, level)]) for level, name in enumerate(LEVEL_NAMES)]
    )
    yield from _build_stability_blocks(context)


def _build_level_blocks(context: ReportContext, level: int) -> Iterator[ReportBlock]:
    """Yield the effect maps and the table of descriptions for the codes of `level`."""
    entries = context.code_descriptions[level * CODES_PER_LEVEL : (level + 1) * CODES_PER_LEVEL]
    image = context.ladder.networks.decode(context.ladder.codes[context.example_rows[0]])[0]
    effects = np.stack([entry.effect / max(entry.effect.max(), 1e-9) for entry in entries])
    maps = float_to_uint8(overlay_attribution(image, "acts", SATURATION_Z_SCORE * effects))
    scale = ATTRIBUTION_SCALES["acts"]._replace(
        label="fraction of the code's largest change", high=1
    )
    titles = format_code_titles(context)[level].tolist()
    table = [[entry.code, entry.effect.max()] for entry in entries]
    yield FigureBlock(
        f"Effect regions of {LEVEL_NAMES[level]}",
        "Orange marks where each code changes the image, relative to that code's largest change.",
        render_image_grid(
            maps.reshape(2, -1, *image.shape), [], [], captions=titles, colour_scales=[scale]
        ),
        TableData(["code", "greatest change"], table),
    )
    table = [
        [
            entry.code,
            entry.change,
            entry.explained or np.nan,
            entry.place,
            entry.extent,
            entry.column or "",
            entry.correlation or np.nan,
        ]
        for entry in entries
    ]
    yield TableBlock(
        f"Meanings of {LEVEL_NAMES[level]}",
        "“Explained” is the proportion of the change, where it is strongest, that the description "
        "accounts for; a mixed change resembles none of the simple ones. “Share of body” is the "
        "proportion of the body that holds half of the code's effect. “Follows” names a column "
        f"whose correlation with the code is {MIN_CORRELATION} or more. This is exploratory and "
        "not a test, because it is adjusted for neither groups nor other columns.",
        TableData(TABLE_HEADER, table),
    )


def _build_stability_blocks(context: ReportContext) -> Iterator[ReportBlock]:
    """Yield the agreement of each level and code with each --replicate fit."""
    if not context.replicates:
        yield TextBlock(
            "To find which codes recur with another seed, fit again with --set seed=1 and another "
            "--out, and give that run to “eyespot report --replicate”."
        )
        return
    level_rows, code_rows = [], []
    for name, codes, replicate_codes in context.replicates:
        shared_variance, matches, correlations = compute_code_stability(codes, replicate_codes)
        if np.allclose(codes, replicate_codes, atol=1e-3):
            yield TextBlock(f"{name} has identical codes, so it shows nothing about seeds.", True)
        strengths = np.abs(correlations)
        counts = (strengths >= MIN_REPLICATION_CORRELATION).sum(1).tolist()
        records = zip(LEVEL_NAMES, shared_variance, np.median(strengths, 1), counts, strict=True)
        level_rows += [[name, len(codes), *record] for record in records]
        partners = (matches + CODES_PER_LEVEL * np.arange(LEVEL_COUNT)[:, None]).ravel()
        pairs = zip(CODE_NAMES, partners, correlations.ravel(), strict=True)
        code_rows += [[name, code, CODE_NAMES[partner], r] for code, partner, r in pairs]
    yield TableBlock(
        "Stability of the levels",
        f"This model is compared with {format_count(len(context.replicates), 'other fit')}. "
        "“Shared” is the proportion of a level's variance that the same level of the other fit "
        "predicts. The codes are then matched one to one, and a code is “found again” if its "
        f"correlation with its match is {MIN_REPLICATION_CORRELATION} or more. If a level is "
        "shared but its codes are not found again, report the level.",
        TableData(["fit", "images", "level", "shared", "median |r|", "found again"], level_rows),
    )
    caption = "Each code is listed with its matching code in the other fit."
    data = TableData(["fit", "code", "partner", "r"], code_rows)
    yield TableBlock("Stability of the codes", caption, data, True)
