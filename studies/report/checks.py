"""Check a model, and state its capabilities, its limitations and the recommended next steps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from catalog.preprocessing.batch_calibration import RESIDUAL_WARNING_THRESHOLD
from catalog.preprocessing.dataset import MASK_CONTACT_SHEET_FILE
from catalog.preprocessing.preprocessor import SEGMENTATION_FAILURE_HINT
from catalog.runtime.errors import format_list
from studies.report.blocks import format_count
from studies.report.comparison.column_tests import ColumnTestResult
from studies.report.comparison.confounds import ConfoundCheck
from studies.report.comparison.formatting import format_conclusion, is_significant
from studies.report.context import ReportContext

CONFOUND_CHECK = "confound"
MIN_PSNR, MIN_IMAGE_SIDE, MIN_DETAIL_SCORE, MIN_VALIDATION_IMAGES = 16, 128, 0.2, 10
MAX_BAD_MASK_FRACTION = 0.2
"""The segmentation check fails if a larger fraction of the photographs has a bad mask."""
MIN_MAP_GAIN = 0.2
"""The minimum useful mean average precision, as a fraction of the range from chance to 1."""
CheckStatus = Literal["ok", "warning", "failed"]
_MEASURE_HINT = "To measure a marking directly, annotate a few and run “eyespot measure --marks”."


@dataclass(frozen=True)
class CheckResult:
    """A check's status, and three lists of complete sentences, any of which may be empty."""

    status: CheckStatus = "ok"
    capabilities: Sequence[str] = ()
    limitations: Sequence[str] = ()
    recommendations: Sequence[str] = ()


def run_model_checks(
    context: ReportContext,
    test_results: Sequence[ColumnTestResult],
    confound_checks: Sequence[ConfoundCheck],
) -> dict[str, CheckResult]:
    """Return the result of each applicable check, keyed by its name in verdict.json."""
    results = {
        "detail": _check_detail(context),
        "cut-outs": _check_segmentation(context),
        CONFOUND_CHECK: _summarise_confounds(context, confound_checks),
        "groups": _summarise_tests(context, test_results),
        "colour": _check_colour(context),
        "calibration": _check_calibration(context),
        "classification": _check_classification(context),
        "files": _check_skipped_files(context),
    }
    return {name: result for name, result in results.items() if result}


def _check_detail(context: ReportContext) -> CheckResult:
    """Check that the ladder reconstructs validation images well enough to compare markings."""
    frame = context.inputs.preprocessor.plan.ladder_frame
    if not (frame and context.inputs.ladder):
        return CheckResult(
            "warning",
            limitations=["This model has no codes, so it does not describe markings."],
            recommendations=["To describe patterns, fit again with ladder.enabled=true."],
        )
    quality, size = context.reconstruction_quality, f"{frame.width} × {frame.height} pixels"
    advice = "For better reconstructions, add images, raise ladder.steps or segment with --masks."
    if quality and quality.validation_psnr < MIN_PSNR:
        text = (
            f"Validation images are reconstructed poorly, at {quality.validation_psnr:.1f} dB, so "
            "the codes miss much of the pattern."
        )
        return CheckResult("failed", limitations=[text], recommendations=[advice])
    if quality and quality.details:
        score = max(0, quality.details[0])
        text = f"at {size}, the codes reconstruct {score:.0%} of held-out specimens' fine markings"
        has_detail = score >= MIN_DETAIL_SCORE
    else:
        text, has_detail = f"the codes are computed from {size}", max(frame) >= MIN_IMAGE_SIDE
    if has_detail:
        result = CheckResult(
            capabilities=[f"The model can compare patterns: {text}."],
            limitations=["The codes do not represent markings that the reconstructions lack."],
            recommendations=[
                f"Check that the markings you study are reconstructed. {_MEASURE_HINT}"
            ],
        )
    else:
        result = CheckResult(
            "warning",
            ["The model can compare broad patches of colour."],
            [f"The model cannot compare small markings: {text}."],
            [_MEASURE_HINT if quality and quality.details else "Refit with a larger ladder.size."],
        )
    if quality and quality.is_worse_than_pca:
        text = "Principal components reconstruct these images better than the model does."
        result = replace(
            result,
            limitations=[f"{result.limitations[0]} {text}"],
            recommendations=[*result.recommendations, advice],
        )
    if quality and quality.images < MIN_VALIDATION_IMAGES:
        text = f"Quality was measured on only {format_count(quality.images, 'validation image')}."
        result = replace(result, status="warning", limitations=[f"{text} {result.limitations[0]}"])
    return result


def _check_segmentation(context: ReportContext) -> CheckResult:
    """Count the images whose segmentation failed or whose atlas fit is below the threshold."""
    inputs = context.inputs
    preprocessor, image_count = inputs.preprocessor, len(inputs.items)
    if not (preprocessor.registrar or preprocessor.plan.cut or preprocessor.calibrator.each_object):
        return CheckResult(
            "warning",
            limitations=[
                "No image was segmented, so the model cannot tell a specimen from its background."
            ],
            recommendations=["If the photographs have a background, fit again with --masks."],
        )
    skipped = inputs.training_history.skipped if inputs.training_history else []
    failures = [file for file, reason in skipped if reason.endswith(SEGMENTATION_FAILURE_HINT)]
    image_count += len(failures)
    if preprocessor.registrar:
        min_score = preprocessor.registrar.value.atlas.metadata.least_score
        rows = np.flatnonzero(inputs.get_measure("atlas_fit") < min_score)
        failures += [inputs.items.files[row] for row in rows]
    advice = f"Inspect the least certain segmentations in the run's pack/{MASK_CONTACT_SHEET_FILE}"
    if not failures:
        text = "The model excludes the background: no segmentation is known to have failed."
        return CheckResult(capabilities=[text], recommendations=[f"{advice}."])
    return CheckResult(
        "failed" if len(failures) > MAX_BAD_MASK_FRACTION * image_count else "warning",
        limitations=[
            f"{len(failures):,} of {format_count(image_count, 'image')} could not be segmented or "
            f"registered well: {format_list(failures)}."
        ],
        recommendations=[f"{advice}, draw masks for the worst, and fit again with --masks."],
    )


def _summarise_confounds(context: ReportContext, checks: Sequence[ConfoundCheck]) -> CheckResult:
    """Warn if a column is confounded, and fail if it is collinear with an imaging condition."""
    if confounded := [check for check in checks if check.is_confounded]:
        separable = [check for check in confounded if not check.confounding.collinear_conditions]
        names = _format_variable_names(separable)
        advice = f"For {names}, report a test adjusted for the confound, not the unadjusted test."
        return CheckResult(
            "warning" if len(separable) == len(confounded) else "failed",
            limitations=[check.confound_warning for check in confounded],
            recommendations=[advice] * bool(separable),
        )
    if not context.inputs.conditions.num_columns:
        return CheckResult(
            "warning",
            limitations=["Imaging conditions were not recorded, and could explain a difference."],
            recommendations=["Fit the model again to record and check the imaging conditions."],
        )
    if not checks:
        return CheckResult(
            limitations=["No groups were compared, because no label or column to test was given."],
            recommendations=[
                "To compare groups, run “eyespot report --labels FILE --test COLUMN”."
            ],
        )
    names = _format_variable_names(checks)
    return CheckResult(
        capabilities=[f"No recorded imaging condition was found to be correlated with {names}."]
    )


def _summarise_tests(
    context: ReportContext, test_results: Sequence[ColumnTestResult]
) -> CheckResult | None:
    """State each test's conclusion, except for GAN labels and columns collinear with imaging."""
    user_columns = {variable.name for variable in (*context.test_variables, *context.user_labels)}
    capabilities, limitations = [], []
    for test in test_results:
        if test.confounding.collinear_conditions or test.tested_variable.name not in user_columns:
            continue
        text = f"{test.sentence_prefix}, {format_conclusion(test.reported_association)}"
        if test.exclusions:
            subject = f"Not every image was tested for “{test.tested_variable.name}”."
            limitations.append(" ".join([subject, *test.exclusions]))
        pixel_map = test.difference_map
        location = pixel_map.summary_text if pixel_map and pixel_map.significant_fraction else ""
        if is_significant(test.reported_association):
            capabilities.append(f"{text}. {location}".strip())
        elif location:
            capabilities.append(f"{text}, but one was found in the images. {location}")
        else:
            limitations.append(f"{text}, but this does not show that there is none.")
    return CheckResult("ok", capabilities, limitations) if capabilities or limitations else None


def _check_colour(context: ReportContext) -> CheckResult:
    """State the limits of the model's colour information. The status is always "ok"."""
    preprocessor = context.inputs.preprocessor
    text = "The model uses a camera's three colour channels, which are not what an animal sees."
    if not preprocessor.calibrator.standard:
        text += " Without a colour standard, the colours depend on the illumination."
    if preprocessor.recolouring_notice:
        text += " Each specimen's overall colour was removed, so the codes cannot compare it."
    return CheckResult(limitations=[text])


def _check_calibration(context: ReportContext) -> CheckResult | None:
    """List the photographs whose colour standard was missed or left a large residual."""
    if not context.inputs.preprocessor.calibrator.standard:
        return None
    conditions, files = context.inputs.conditions, np.array(context.inputs.items.files)
    has_large_residual = conditions["colour_residual"].to_numpy() > RESIDUAL_WARNING_THRESHOLD
    problem_masks = {
        "The colour standard is missing or clipped in": ~conditions["colours_corrected"].to_numpy(),
        f"The residual is over {RESIDUAL_WARNING_THRESHOLD:g} ΔE00 in": has_large_residual,
    }
    limitations = [
        f"{problem} {format_count(len(names), 'photograph')}: {format_list(names)}."
        for problem, mask in problem_masks.items()
        if (names := dict.fromkeys(files[mask].tolist()))
    ]
    if not limitations:
        return CheckResult(
            capabilities=["The model can compare colours: every photograph was colour-corrected."]
        )
    advice = "Photograph those specimens again with the standard evenly lit."
    return CheckResult("warning", limitations=limitations, recommendations=[advice])


def _check_classification(context: ReportContext) -> CheckResult | None:
    """Compare the held-out mean average precision of the user's labels with chance."""
    history = context.inputs.training_history
    if not (history and (scores := history.classification)) or history.labels_from_gan:
        return None
    chance = scores["mAP_by_chance"]
    text = f"its average precision is {scores['mAP']:.2f}, against {chance:.2f} by chance"
    if scores["mAP"] - chance < MIN_MAP_GAIN * (1 - chance):
        return CheckResult(
            "warning",
            limitations=[f"The model cannot label new photographs: {text}."],
            recommendations=["To improve classification, check the labels and add images of each."],
        )
    return CheckResult(
        capabilities=[f"The model can suggest labels for similar new photographs: {text}."]
    )


def _check_skipped_files(context: ReportContext) -> CheckResult | None:
    """List the files that the fit skipped for any reason other than failed segmentation."""
    skipped = context.inputs.training_history.skipped if context.inputs.training_history else []
    files = [file for file, reason in skipped if not reason.endswith(SEGMENTATION_FAILURE_HINT)]
    if not files:
        return None
    return CheckResult(
        "warning",
        limitations=[f"The fit skipped {format_count(len(files), 'file')}: {format_list(files)}."],
        recommendations=["The table of skipped files says what to correct in each."],
    )


def _format_variable_names(checks: Sequence[ConfoundCheck]) -> str:
    return format_list((f"“{check.confounding.variable_name}”" for check in checks), 10)
