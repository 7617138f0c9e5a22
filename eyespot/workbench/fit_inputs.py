"""Detect changes to the preprocessing inputs that the project's model was fitted with.

Later jobs segment and calibrate as the model does, so only a new fit applies such a change.
"""

import re

from pydantic import TypeAdapter, ValidationError

from catalog.runtime.atomic import write_bytes
from catalog.runtime.fingerprints import compute_fingerprint, get_file_signature
from eyespot.workbench.project import Project

FitInputs = dict[str, str]
"""Fingerprints by the input's display name. An input that is not in use has no entry."""

FIT_INPUTS_FILE = "logs/fit-inputs.json"
_SEGMENTATION_INPUTS = "masks", "multiple-objects option"
_ALL_INPUTS = *_SEGMENTATION_INPUTS, "scale", "ColorChecker option"
_INPUTS_BY_JOB = {
    "landmarks": _SEGMENTATION_INPUTS,
    **dict.fromkeys(("measure", "report", "render"), _ALL_INPUTS),
}
_NON_COLUMN_SCALE = re.compile(r"[\d.,\s]*|ruler:.*")
_ADAPTER = TypeAdapter(FitInputs)


def compute_fit_inputs(project: Project) -> FitInputs:
    """Return the fingerprints of the inputs that a fit would use now."""
    options = project.options
    scale: object = options.scale
    if options.table and not _NON_COLUMN_SCALE.fullmatch(options.scale):
        scale = options.scale, get_file_signature(project.directory / options.table)
    masks = [
        (path.relative_to(project.work_directory).as_posix(), get_file_signature(path))
        for path in (project.mask_paths if options.use_masks else [])
    ]
    values = zip(_ALL_INPUTS, (masks, options.has_objects, scale, options.has_chart), strict=True)
    return {name: compute_fingerprint(value) for name, value in values if value}


def write_fit_inputs(project: Project, inputs: FitInputs) -> None:
    """Record `inputs` as those of the project's current model."""
    write_bytes(project.resolve_work_path(FIT_INPUTS_FILE), _ADAPTER.dump_json(inputs))


def list_changed_fit_inputs(project: Project, job_name: str) -> list[str]:
    """Return the inputs that job `job_name` takes from the model and that changed after the fit."""
    if job_name not in _INPUTS_BY_JOB or not project.model_directory:
        return []
    try:
        recorded = _ADAPTER.validate_json(project.resolve_work_path(FIT_INPUTS_FILE).read_bytes())
    except OSError, ValidationError:
        recorded = {}
    current = compute_fit_inputs(project)
    return [name for name in _INPUTS_BY_JOB[job_name] if current.get(name) != recorded.get(name)]
