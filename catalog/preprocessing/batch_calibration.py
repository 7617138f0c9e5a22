"""Calibrate the colour and scale of a set of photographs, and report the result for each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from catalog.calibration.calibrator import Calibrator
from catalog.calibration.scales import ScaleRule, read_scale
from catalog.calibration.settings import CalibrationSettings
from catalog.calibration.standards import ColourCorrection, ColourStandard, read_standard
from catalog.images.codec import Photo
from catalog.preprocessing.dataset import map_photos
from catalog.runtime.errors import UserError, format_list
from catalog.runtime.paths import expand_user
from catalog.runtime.progress import MAX_LISTED_FILES, Progress
from catalog.sources.landmarks import read_landmarks
from catalog.sources.source import ImageSource, ensure_source

CALIBRATION_COLUMNS = ("file", "patches", "colour_residual", "px_per_mm")
RESIDUAL_WARNING_THRESHOLD = 6.0
_PhotoResult = tuple[str, ColourCorrection | None, float | None]
"""A photograph's digest, colour correction and pixels per millimetre."""


@dataclass(frozen=True)
class CalibrationInputs:
    """The parsed calibration settings and files. Field names are part of a stage's cache key."""

    standard: ColourStandard | None
    places: dict[str, np.ndarray]
    """By file, the (patches, 2) x and y of the standard's patches."""
    scale: ScaleRule | None
    scales: dict[str, float]
    """By file, pixels per millimetre from a table or a TPS file."""
    each_object: bool

    @classmethod
    def from_settings(
        cls,
        settings: CalibrationSettings,
        root: Path | ImageSource,
        files: Sequence[str],
        columns: Mapping[str, list],
        warnings: list[str],
    ) -> Self:
        """Read the files that `settings` names. The table `columns` is parallel to `files`.

        Raise UserError if the standard's colours and patch positions do not correspond.
        """
        standard = read_standard(settings.standard, warnings) if settings.standard else None
        positions: dict[str, np.ndarray] = {}
        if settings.patches:
            if not (standard and standard.colours):
                raise UserError("--patches requires a table of patch colours as --standard.")
            landmarks = read_landmarks(
                expand_user(settings.patches), root, files, are_on_edges=False
            )
            positions, count = landmarks.points, len(next(iter(landmarks.points.values())))
            warnings += landmarks.warnings
            if count != len(standard.colours):
                raise UserError(
                    f"The standard has {len(standard.colours)} colours, but {settings.patches} has "
                    f"{count} landmarks per photograph. Mark one landmark per patch, in order."
                )
        elif standard and standard.colours and not standard.places:
            raise UserError(
                f"{settings.standard} has no patch positions. Pass landmarks on the patches with "
                "--patches, or add the columns x and y."
            )
        scale, scales = (
            read_scale(settings.scale, root, files, columns, warnings)
            if settings.scale
            else (None, {})
        )
        return cls(standard, positions, scale, scales, settings.objects == "each")


def calibrate_photos(
    inputs: CalibrationInputs, root: Path | ImageSource, files: Sequence[str], progress: Progress
) -> tuple[Calibrator, list[list[object]]]:
    """Return a calibrator with the results for `files` cached, and rows of CALIBRATION_COLUMNS.

    Raise UserError if a requested standard or scale is found in no photograph.
    """
    file_by_name = ensure_source(root).index_by_photo_name(files)
    standard, rule = inputs.standard, inputs.scale

    def calibrate_photo(photo: Photo) -> _PhotoResult:
        file = file_by_name[photo.name]
        correction = (
            standard.estimate_correction(photo, inputs.places.get(file)) if standard else None
        )
        scale = inputs.scales.get(file) or (rule.measure_px_per_mm(photo) if rule else None)
        return photo.digest, correction, scale

    # Unreadable files are ignored here, and reported later by the step that uses them.
    files = files if standard or rule else []
    results = dict(map_photos(calibrate_photo, root, files, [], progress, "calibrate"))
    corrections = {digest: value for digest, value, _ in results.values()} if standard else {}
    scales = {digest: scale for digest, _, scale in results.values()} if rule else {}
    if corrections and not any(corrections.values()):
        raise UserError(
            "The colour standard is missing or clipped in every photograph. Check --standard and "
            "the exposure, or omit --standard."
        )
    if scales and not any(scales.values()):
        raise UserError(
            "No photograph has a scale. A ruler needs 20 clear ticks, with longer ones at every "
            "fifth, or for inches every fourth. Check --scale, or omit it."
        )
    rows: list[list[object]] = [
        [file, correction and len(correction.places), correction and correction.residual, scale]
        for file, (_, correction, scale) in results.items()
    ]
    calibrator = Calibrator(
        standard=standard,
        corrections=corrections,
        scale=rule,
        scales=scales,
        each_object=inputs.each_object,
    )
    for message in _summarise_results(inputs, results):
        progress.log_message(message)
    return calibrator, rows


def _summarise_results(inputs: CalibrationInputs, results: dict[str, _PhotoResult]) -> list[str]:
    """Return messages with the median colour error and the files that were poorly calibrated."""
    residuals = {
        file: correction.residual
        for file, (_, correction, _) in results.items()
        if correction and correction.residual
    }
    files_by_problem = {
        "The colour standard is missing or clipped in these, so they are not corrected": [
            file
            for file, (_, correction, _) in results.items()
            if inputs.standard and not correction
        ],
        f"The leave-one-out colour error exceeds {RESIDUAL_WARNING_THRESHOLD:g} ΔE00 in these": [
            file for file, residual in residuals.items() if residual > RESIDUAL_WARNING_THRESHOLD
        ],
        "These photographs have no scale": [
            file for file, (*_, scale) in results.items() if inputs.scale and not scale
        ],
    }
    messages = [
        f"{problem} ({len(files):,}): {format_list(files, MAX_LISTED_FILES)}."
        for problem, files in files_by_problem.items()
        if files
    ]
    if residuals:
        median = np.median([*residuals.values()])
        messages.insert(0, f"The median leave-one-out colour error is {median:.1f} ΔE00.")
    return messages
