"""Format the result of an association test as a table and as text.

The columns of `Association.level_statistics` and `code_statistics` are the effect, the lower and
upper limits of its 95% confidence interval, p, and corrected p.
"""

import numpy as np

from catalog.codes import CODE_NAMES, LEVEL_NAMES
from catalog.runtime.errors import format_list
from studies.report.blocks import TableData, format_count, format_p_statement, mark_p_value_floor
from studies.statistics.association import Association
from studies.statistics.comparison.confounds import ALPHA


def mark_p_value_columns(
    table: np.ndarray, permutation_count: int, test_count: float = 1
) -> list[list]:
    """Return the rows of `table`, which end in p and corrected p, with floor p-values marked.

    `test_count` is the factor by which the correction multiplied the smallest p.
    """
    return [
        [
            *row,
            mark_p_value_floor(p_value, permutation_count),
            mark_p_value_floor(corrected_p_value, permutation_count, test_count),
        ]
        for *row, p_value, corrected_p_value in table.tolist()
    ]


def tabulate_levels(association: Association) -> TableData:
    """Return a table of the effect, confidence interval and p-values of each level."""
    statistics = association.level_statistics
    rows = mark_p_value_columns(statistics, association.permutations, len(LEVEL_NAMES))
    table = [[name, *row] for name, row in zip(LEVEL_NAMES, rows, strict=True)]
    return TableData(["level", "share", "low", "high", "p", "p_corrected"], table)


def is_significant(association: Association) -> bool:
    """Return whether any level's corrected p is at most ALPHA."""
    return bool((association.level_statistics[:, 4] <= ALPHA).any())


def format_conclusion(association: Association) -> str:
    """Return a clause on whether a difference was found, with the smallest corrected p."""
    p_value = mark_p_value_floor(
        association.level_statistics[:, 4].min(), association.permutations, len(LEVEL_NAMES)
    )
    conclusion = (
        "a difference was found"
        if is_significant(association)
        else "no difference was found in any level"
    )
    return f"{conclusion} (corrected {format_p_statement(p_value)})"


def describe_association(association: Association, dead_code_mask: np.ndarray) -> str:
    """Return the conclusion, followed by sentences on the significant levels and codes."""
    sentences = [f"{format_conclusion(association)}."]
    if is_significant(association):
        sentences.append(_describe_level_ranking(association))
    else:
        upper_limit = association.level_statistics[:, 2].max()
        bound = f": a level's share could be up to {upper_limit:.2f}" * bool(upper_limit < 1)
        sentences.append(f"This does not show that there is none{bound}.")
    is_reported = (association.code_statistics[:, 4] <= ALPHA) & ~dead_code_mask
    order = np.argsort(-np.abs(association.code_statistics[:, 0]))
    if names := [CODE_NAMES[index] for index in order if is_reported[index]]:
        subject = "These" if is_significant(association) else "However, these"
        sentences.append(
            f"{subject} individual codes are associated with it: {format_list(names)}."
        )
    if dead_code_mask.any():
        dead_codes = format_count(int(dead_code_mask.sum()), "dead code")
        sentences.append(f"The individual results omit {dead_codes}.")
    return " ".join(sentences)


def _describe_level_ranking(association: Association) -> str:
    """Name the significant levels, and rank those whose confidence intervals do not overlap."""
    levels = np.flatnonzero(association.level_statistics[:, 4] <= ALPHA)
    low, high = association.level_statistics[:, 1:3].T
    stronger_than: dict[str, list[str]] = {}
    for level in levels[np.argsort(-low[levels], kind="stable")]:
        if weaker_names := ", ".join(LEVEL_NAMES[i] for i in levels if high[i] < low[level]):
            stronger_than.setdefault(weaker_names, []).append(LEVEL_NAMES[level])
    text = f"It is significant in {', '.join(LEVEL_NAMES[level] for level in levels)}"
    if not stronger_than:
        return text + ", whose intervals overlap, so they are not ranked" * (len(levels) > 1) + "."
    ranking = "; ".join(
        f"in {', '.join(names)} than in {weaker}" for weaker, names in stronger_than.items()
    )
    return f"{text}, and stronger {ranking}. This does not indicate the size of the markings."
