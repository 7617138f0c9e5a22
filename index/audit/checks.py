"""Run all audit checks that a collection's data supports."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from catalog.labels.items import TEST, Items
from catalog.labels.label_matrix import NO, YES, LabelMatrix
from catalog.labels.splits import merge_groups
from catalog.runtime.errors import UserError, format_list
from catalog.runtime.progress import Progress
from index.audit import label_errors, leaks
from index.audit.findings import DUPLICATE, LABEL, OUTLIER, AuditFinding, AuditResult
from index.audit.neighbours import reduce_dimensions
from index.audit.outliers import MIN_IMAGE_COUNT, compute_outlier_scores

MIN_ERROR_PROBABILITY = 0.1
"""Minimum probability of error at which a label is reported."""
OUTLIER_Z_THRESHOLD = 3.5
"""Minimum z-score at which an outlier is reported. It maps to a finding score of 0.5."""
MAX_REFERENCE_EXAMPLES = 256


@dataclass(frozen=True)
class AuditInputs:
    """The items to audit, with callbacks that load their data on demand."""

    items: Items
    get_thumbnail: Callable[[int], bytes]
    is_segmented: bool
    """Whether the thumbnails show segmented specimens on white."""
    load_features: Callable[[], np.ndarray]
    """Returns (n, d) features that were not trained on the labels."""
    compute_rarity: Callable[[], np.ndarray] | None = None
    """Returns (n,) rarity z-scores from the ladder."""
    photo_thumbnails: Mapping[int, bytes] = field(default_factory=dict)
    """Thumbnails of the unprocessed photographs by row, where available."""


def run_audit_checks(
    inputs: AuditInputs, group_column: str | None, progress: Progress
) -> AuditResult:
    """Find duplicates, leaks, outliers and label errors. `group_column` identifies specimens.

    Raise UserError if a label column is empty for every item.
    """
    items, result = inputs.items, AuditResult()
    for label_column, is_known in zip(items.labels.columns, items.labels.known.any(0), strict=True):
        if not is_known:
            raise UserError(
                f"Label column {label_column.name!r} is empty for every item, so it cannot be "
                "audited. Set its values with `eyespot index rebuild RUN --labels TABLE`."
            )
    specimens, column = leaks.assign_specimen_groups(items, group_column)
    splits = leaks.read_declared_splits(items)
    duplicates = _find_duplicate_pairs(inputs, splits, progress)
    result.findings += [_note_label_conflicts(finding, items.labels) for finding in duplicates]
    pairs = {(finding.row, finding.other_row) for finding in result.findings}
    pair_rows = np.array([*pairs], int).reshape(-1, 2)
    result.warnings += _generate_leak_warnings(items, result, pair_rows, specimens, column, splits)
    specimen_leaks = leaks.find_specimen_leaks(specimens, splits)
    result.findings += [
        finding for finding in specimen_leaks if (finding.row, finding.other_row) not in pairs
    ]
    if len(items) < MIN_IMAGE_COUNT:
        result.warnings.append(
            f"Labels and outliers were not checked: they need at least {MIN_IMAGE_COUNT} images."
        )
        return result
    groups, features = merge_groups(specimens, pair_rows), inputs.load_features()
    result.findings += _find_outliers(features, groups, inputs.compute_rarity)
    vectors = reduce_dimensions(features)
    for index in range(len(items.labels.columns)):
        result.findings += find_label_errors(vectors, items.labels, index, groups, result.warnings)
        progress.update("labels", index + 1, len(items.labels.columns))
    return result


def _find_duplicate_pairs(
    inputs: AuditInputs, splits: np.ndarray, progress: Progress
) -> Iterable[AuditFinding]:
    """Return each pair once, preferring the more reliable finding from the photographs."""
    find_pairs = leaks.find_duplicate_findings
    findings = [*find_pairs(inputs.get_thumbnail, splits, inputs.is_segmented, progress)]
    if len(rows := sorted(inputs.photo_thumbnails)) > 1:
        photo_findings = find_pairs(
            lambda index: inputs.photo_thumbnails[rows[index]], splits[rows], False, progress
        )
        findings += [
            finding._replace(row=rows[finding.row], other_row=rows[finding.other_row])
            for finding in photo_findings
        ]
    return {frozenset((finding.row, finding.other_row)): finding for finding in findings}.values()


def _note_label_conflicts(pair: AuditFinding, labels: LabelMatrix) -> AuditFinding:
    """Append to the reason of `pair` the label columns in which its two images conflict."""
    first, second = labels.take(np.array([pair.row, pair.other_row])).to_dense()
    indices = np.unique(labels.column_indices[first + second == YES + NO])
    if not (names := [repr(labels.columns[index].name) for index in indices]):
        return pair
    return pair._replace(reason=f"{pair.reason} They differ in {format_list(names)}.")


def _generate_leak_warnings(
    items: Items,
    result: AuditResult,
    pair_rows: np.ndarray,
    specimens: np.ndarray,
    column: str,
    splits: np.ndarray,
) -> Iterator[str]:
    if splits.min() == splits.max():
        yield "Leaks were not checked: neither the table nor the directories define two splits."
    elif not column and specimens.max() >= merge_groups(np.arange(len(items)), pair_rows).max():
        yield (
            "Only duplicates were checked for leaks, because no column identifies specimens. "
            "If a column does, give it as --group-column."
        )
    fit_splits, first = items.split.codes, leaks.find_group_representatives(specimens, splits)
    # Items added after the fit are stored as test images, and were not in its random split.
    in_fit = items.split != TEST
    is_apart = (
        (fit_splits != fit_splits[first]) & (splits == splits[first]) & in_fit & in_fit[first]
    )
    if column and (count := int(is_apart.sum())):
        yield (
            f"The fit's random validation split separates {count:,} images from others of the "
            f"same specimen, which inflates its scores. Fit again with --group-column {column!r}."
        )
    pairs = (
        pair
        for pair in result.list_findings(DUPLICATE)
        if in_fit[pair.row] and in_fit[pair.other_row]
    )
    if count := sum(fit_splits[pair.row] != fit_splits[pair.other_row] for pair in pairs):
        yield (
            f"The fit's random validation split separates {count:,} of the pairs of "
            "duplicates, which inflates its scores. Remove the duplicates and fit again."
        )


def _find_outliers(
    features: np.ndarray, groups: np.ndarray, compute_rarity: Callable[[], np.ndarray] | None
) -> Iterator[AuditFinding]:
    distance_scores, nearest = compute_outlier_scores(features, groups)
    rarity_scores = compute_rarity() if compute_rarity else distance_scores
    z_scores = np.maximum(distance_scores, rarity_scores)
    for row in np.flatnonzero(z_scores >= OUTLIER_Z_THRESHOLD).tolist():
        z_score, is_rare = float(z_scores[row]), rarity_scores[row] > distance_scores[row]
        cause = "Its pattern is rare" if is_rare else "It is far from all other images"
        reason = f"{cause}, by {z_score:.1f} standard deviations."
        yield AuditFinding(
            row, OUTLIER, z_score / (z_score + OUTLIER_Z_THRESHOLD), reason, int(nearest[row])
        )


def find_label_errors(
    vectors: np.ndarray,
    labels: LabelMatrix,
    column_index: int,
    groups: np.ndarray,
    warnings: list[str],
) -> Iterator[AuditFinding]:
    """Yield likely label errors in column `column_index`; append skipped checks to `warnings`.

    `vectors` are (n, d) unit vectors, and `groups` are (n,) indices of specimens.
    """
    column, rows = labels.columns[column_index], np.flatnonzero(labels.known[:, column_index])
    present = labels.present[rows][:, np.flatnonzero(labels.column_indices == column_index)]
    is_checkable = label_errors.select_checkable_labels(present, groups[rows])
    names = np.array(column.labels, object)
    minimum = f"{label_errors.MIN_GROUP_COUNT} specimens"
    if is_checkable.sum() <= column.exclusive:
        warnings.append(f"{column.name!r} was not checked: too few of its labels have {minimum}.")
        return
    if rare_labels := names[~is_checkable & (present.sum(0) > 0)].tolist():
        warnings.append(
            f"Labels of {column.name!r} with under {minimum} were not checked, and may be "
            f"misspelt: {format_list(rare_labels)}."
        )
    present, names = present[:, np.flatnonzero(is_checkable)], names[is_checkable]
    if column.exclusive:
        labelled_rows = np.flatnonzero(present.sum(1))
        rows, present = rows[labelled_rows], present[labelled_rows]
    vectors = vectors[rows]
    estimates = label_errors.estimate_label_errors(vectors, present, groups[rows], column.exclusive)
    if not estimates:
        warnings.append(f"{column.name!r} was not checked: its labels are not predictable.")
        return
    members = present.T.tocsr()
    for index in np.flatnonzero(estimates.error_probability >= MIN_ERROR_PROBABILITY).tolist():
        item_labels, label = present[[index]].indices, int(estimates.label_index[index])
        if column.exclusive:
            claim = f"is {names[item_labels[0]]}, but it may be {names[label]}"
        elif label in item_labels:
            claim = f"has {names[label]}, which may be absent"
        else:
            claim = f"lacks {names[label]}, which may be present"
        examples = members[[label]].indices
        examples = examples[groups[rows[examples]] != groups[rows[index]]][:MAX_REFERENCE_EXAMPLES]
        reference = int(rows[examples[(vectors[examples] @ vectors[index]).argmax()]])
        suggested = "" if label in item_labels else names[label]
        score = float(estimates.error_probability[index])
        yield AuditFinding(
            int(rows[index]), LABEL, score, f"Its {column.name!r} {claim}.", reference, suggested
        )
