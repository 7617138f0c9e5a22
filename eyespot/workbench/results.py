"""List and archive the output files of a workbench project."""

import csv
import io
import json
import zipfile
from pathlib import Path

from catalog.runtime.errors import UserError
from eyespot.jobs.measurement.output_paths import MARKS_SUFFIX, get_sibling_path
from eyespot.workbench.job_runner import HISTORY_FILE, JobRunner
from eyespot.workbench.project import (
    LANDMARKS_FILE,
    REPORT_DIRECTORY,
    RUN_DIRECTORY,
    STIMULI_DIRECTORY,
    TRAITS_FILE,
    Project,
)

_MARK_TABLE_FILE = get_sibling_path(Path(TRAITS_FILE), MARKS_SUFFIX).name
_TABLE_FILES = TRAITS_FILE, _MARK_TABLE_FILE, LANDMARKS_FILE, HISTORY_FILE
_JOB_BY_OUTPUT = {
    TRAITS_FILE: "measure",
    _MARK_TABLE_FILE: "measure",
    LANDMARKS_FILE: "landmarks",
    REPORT_DIRECTORY: "report",
    STIMULI_DIRECTORY: "render",
}
_REPORT_DIRECTORIES = REPORT_DIRECTORY, f"{RUN_DIRECTORY}/{REPORT_DIRECTORY}"
_EDITABLE_SUFFIXES = "_share", "_area_px", "_length_px", "_width_px", "_elongation"
"""The column suffixes of the traits that a stimulus can change."""


def list_output_files(project: Project, job_runner: JobRunner) -> dict[str, object]:
    """Return the newest report, the tables and the editable traits, as the page's JSON.

    Paths are relative to the project's work directory. Outdated outputs are omitted.
    """

    def is_available(path: str) -> bool:
        return project.resolve_work_path(path).exists() and not _find_outdated_job(job_runner, path)

    reports = [name for name in _REPORT_DIRECTORIES if is_available(f"{name}/verdict.json")]
    report = max(
        reports, key=lambda name: _get_verdict_path(project, name).stat().st_mtime_ns, default=""
    )
    return {
        "report": report,
        "verdict": json.loads(_get_verdict_path(project, report).read_bytes()) if report else [],
        "tables": [name for name in _TABLE_FILES if is_available(name)],
        "figures": _list_relative_paths(project, f"{report}/figures") if report else [],
        "numbers": _list_relative_paths(project, f"{report}/tables") if report else [],
        "has_stimuli": is_available(f"{STIMULI_DIRECTORY}/sheet.png"),
        "traits": _list_editable_traits(project.resolve_work_path(TRAITS_FILE)),
    }


def require_current_output(job_runner: JobRunner, path: str) -> None:
    """Raise UserError if `path`, relative to the work directory, is an outdated output."""
    if job_name := _find_outdated_job(job_runner, path):
        raise UserError(f"{path} is out of date. Run the {job_name} job again.")


def _find_outdated_job(job_runner: JobRunner, path: str) -> str | None:
    job_name = _JOB_BY_OUTPUT.get(path.partition("/")[0])
    return job_name if job_name and not job_runner.has_current_output(job_name) else None


def _get_verdict_path(project: Project, report: str) -> Path:
    return project.resolve_work_path(f"{report}/verdict.json")


def _list_files(project: Project, directory: str) -> list[Path]:
    paths = sorted(project.resolve_work_path(directory).rglob("*"))
    return [
        path for path in paths if path.is_file() and not (path.name[0] == "." or path.is_symlink())
    ]


def _list_relative_paths(project: Project, directory: str) -> list[str]:
    paths = _list_files(project, directory)
    return [path.relative_to(project.work_directory).as_posix() for path in paths]


def _list_editable_traits(table_path: Path) -> list[str]:
    if not table_path.exists():
        return []
    with table_path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        header = next(csv.reader(file), [])
    # Exclude each region's copy of these columns, because the region is a separate option.
    density_columns = (name for name in header if name.endswith("_boundary_density"))
    region_prefixes = tuple(name.removesuffix("boundary_density") for name in density_columns)
    traits = (name for name in header if name.endswith(_EDITABLE_SUFFIXES))
    return [name.removesuffix("_px") for name in traits if not name.startswith(region_prefixes)]


def create_zip_archive(project: Project, directory: str) -> bytes:
    """Return a ZIP of a report or the stimuli. Raise UserError for any other `directory`."""
    if directory not in (*_REPORT_DIRECTORIES, STIMULI_DIRECTORY):
        raise UserError("Only the report and the stimuli can be downloaded as an archive.")
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for path in _list_files(project, directory):
            archive.write(path, path.relative_to(project.resolve_work_path(directory).parent))
    return buffer.getvalue()
