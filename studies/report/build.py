"""Run a report's tests, build its sections in order and write its files."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from catalog.runtime.output_lock import (
    check_files_unmodified,
    check_output_directory,
    find_modified_files,
    list_entry_names,
    lock_output_directory,
    record_output_digests,
)
from catalog.runtime.progress import Progress
from studies.report.blocks import ReportBlock
from studies.report.checks import CheckResult, run_model_checks
from studies.report.comparison.column_tests import (
    REQUESTED_TEST_BUDGET,
    ColumnTestResult,
    add_difference_map,
    check_lurking_variables,
    run_column_test,
    run_label_tests,
)
from studies.report.comparison.confounds import (
    ConfoundCheck,
    build_confounds_section,
    check_confounds,
)
from studies.report.comparison.differences import (
    build_label_differences_section,
    build_requested_tests_section,
)
from studies.report.comparison.measure_tables import build_repeatability_section
from studies.report.comparison.phylogeny import build_phylogeny_section
from studies.report.context import ReportContext, ReportOptions
from studies.report.figures.style import use_report_style
from studies.report.inputs import ReportInputs
from studies.report.methods.section import build_methods_section
from studies.report.page import (
    FIGURES_DIRECTORY,
    PAGE_FILE,
    TABLES_DIRECTORY,
    add_caption_notice,
    write_page,
)
from studies.report.sections import quality
from studies.report.sections.atlas import build_atlas_section
from studies.report.sections.attribution import build_attribution_section
from studies.report.sections.code_descriptions import build_code_descriptions_section
from studies.report.sections.curves import build_training_curves_section
from studies.report.sections.disentanglement import build_disentanglement_section
from studies.report.sections.maps import build_maps_section
from studies.report.sections.rarity import build_rarity_section
from studies.report.sections.traversals import (
    build_generated_samples_section,
    build_traversals_section,
)
from studies.report.verdict import VERDICT_FILE, build_verdict_section, write_verdict

CODES_FILE = "codes.csv"
MARKER_FILE, _STAGE_FILE = ".eyespot-report", ".stage.json"
_INCOMPLETE_MARKER = b"incomplete"
_OUTPUT_NAMES = (PAGE_FILE, FIGURES_DIRECTORY, TABLES_DIRECTORY, CODES_FILE, VERDICT_FILE)
_COLOUR_INDEPENDENT_SECTIONS = ("Overview", "Training", "Methods")
ReportSection = tuple[str, Callable[[ReportContext], Iterable[ReportBlock]]]


def write_report(
    inputs: ReportInputs, options: ReportOptions, directory: Path, progress: Progress
) -> list[ColumnTestResult]:
    """Write the page, figures, tables, codes and verdict to `directory`.

    Return the results of `options.tests`. Raise UserError if an option is invalid, or if
    `directory` holds something other than an unmodified report.
    """
    context = ReportContext(inputs, options)
    for warning in context.warnings:
        progress.log_message(warning)
    # The report directory of a fit is identified by its stage file.
    is_stage = directory.name == "report" and (directory / _STAGE_FILE).exists()
    marker = _STAGE_FILE if is_stage else MARKER_FILE
    check_output_directory(directory, marker, "report")
    tests = [
        run_column_test(context, variable, context.covariates, REQUESTED_TEST_BUDGET)
        for variable in context.test_variables
    ]
    tests = [add_difference_map(context, check_lurking_variables(context, test)) for test in tests]
    label_tests, errors = run_label_tests(context)
    confound_checks = check_confounds(context, tests + label_tests)
    check_results = run_model_checks(context, tests + label_tests, confound_checks)
    builders = _list_sections(context, tests, label_tests, errors, confound_checks, check_results)
    sections, notice = [], inputs.preprocessor.recolouring_notice
    with lock_output_directory(directory, marker, "report"), use_report_style():
        _check_report_unmodified(directory)
        for index, (title, build_section) in enumerate(builders):
            progress.update("report", index, len(builders) + 1)
            blocks = list(build_section(context))
            if notice and title not in _COLOUR_INDEPENDENT_SECTIONS:
                blocks = [add_caption_notice(block, notice) for block in blocks]
            if blocks:
                sections.append((title, blocks))
        _check_report_unmodified(directory)
        # Clear the old digests, or an interrupted write would be mistaken for a user's edits.
        (directory / MARKER_FILE).write_bytes(_INCOMPLETE_MARKER)
        if inputs.ladder:
            inputs.ladder.write_codes(directory / CODES_FILE)
        write_page(inputs.name, sections, CODES_FILE if inputs.ladder else "", directory)
        write_verdict(directory, check_results)
        record_output_digests(directory, MARKER_FILE, _OUTPUT_NAMES)
    progress.update("report", len(builders) + 1, len(builders) + 1)
    return tests


def list_user_modified_files(directory: Path) -> list[str]:
    """Return the files that were edited or added in `directory` since its report was written."""
    names = set(list_entry_names(directory)) - {_STAGE_FILE}
    if _is_incomplete(directory):
        names = {name for name in names - set(_OUTPUT_NAMES) if not name.startswith(".")}
    return find_modified_files(directory, MARKER_FILE, names)


def _check_report_unmodified(directory: Path) -> None:
    if not _is_incomplete(directory):
        check_files_unmodified(directory, MARKER_FILE, "report", _OUTPUT_NAMES)


def _is_incomplete(directory: Path) -> bool:
    """Return whether a report was interrupted while it wrote its files to `directory`."""
    path = directory / MARKER_FILE
    return path.exists() and path.read_bytes() == _INCOMPLETE_MARKER


def _list_sections(
    context: ReportContext,
    requested_tests: Sequence[ColumnTestResult],
    label_tests: Sequence[ColumnTestResult],
    label_errors: Sequence[str],
    confound_checks: Sequence[ConfoundCheck],
    check_results: Mapping[str, CheckResult],
) -> list[ReportSection]:
    """Return the title and builder of each section that applies, in page order."""
    has_ladder, is_full = context.inputs.ladder is not None, not context.options.brief
    sections: list[tuple[bool, ReportSection]] = [
        (True, ("Verdict", lambda _: build_verdict_section(context, check_results))),
        (True, ("Overview", quality.build_overview_section)),
        (True, ("Your tests", lambda _: build_requested_tests_section(context, requested_tests))),
        (
            has_ladder,
            (
                "Group differences",
                lambda _: build_label_differences_section(context, label_tests, label_errors),
            ),
        ),
        (
            context.species is not None,
            ("Phylogenetic tests", lambda _: build_phylogeny_section(context, requested_tests)),
        ),
        (True, ("Imaging conditions", lambda _: build_confounds_section(context, confound_checks))),
        (context.inputs.preprocessor.registrar is not None, ("The atlas", build_atlas_section)),
        (has_ladder, ("Quality", quality.build_reconstruction_section)),
        (is_full, ("Maps and neighbours", build_maps_section)),
        (has_ladder, ("Typical and rare", build_rarity_section)),
        (has_ladder, ("Code descriptions", build_code_descriptions_section)),
        (has_ladder, ("Code traversals", build_traversals_section)),
        (has_ladder and is_full, ("Code attribution", build_attribution_section)),
        (has_ladder and is_full, ("Disentanglement", build_disentanglement_section)),
        (has_ladder and is_full, ("Repeatability", build_repeatability_section)),
        (True, ("Generated samples", build_generated_samples_section)),
        (True, ("Classification", quality.build_classification_section)),
        (True, ("Training", build_training_curves_section)),
        (
            True,
            ("Methods", lambda _: build_methods_section(context, [*requested_tests, *label_tests])),
        ),
    ]
    return [section for is_included, section in sections if is_included]
