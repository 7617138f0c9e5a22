"""Build series in which one trait of a specimen changes and the others are constant."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from catalog.codes import CODES_PER_LEVEL, LEVEL_COUNT
from catalog.labels.text import normalise_text
from catalog.runtime.errors import UserError, make_unknown_name_error
from catalog.runtime.progress import NullProgress, Progress
from studies.stimuli import pixel_edits
from studies.stimuli.originals import OriginalPhoto
from studies.stimuli.series import StimulusSeries
from studies.traits.colours import compute_mean_lab
from studies.traits.marks import Mark
from studies.traits.measurement import SpecimenMeasurement

MAX_VALUES, MAX_SCALE_FACTOR, SIZE_TOLERANCE = 100, 10, 0.15
COLOUR_TOLERANCE = 3
STRETCH_EXPONENTS = {
    "area": (0.5, 0.5),
    "share": (0.5, 0.5),
    "length": (1, 0),
    "width": (0, 1),
    "elongation": (0.5, -0.5),
}
"""For each metric, the powers of its scale factor that multiply a mark's length and width."""
_VALUE_PATTERN = re.compile(r"([x×*]?)\s*([-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:e-?\d+)?)\s*([x×%]?)")


class _EditableTrait(NamedTuple):
    measure_value: Callable[[SpecimenMeasurement], float]
    edit_pixels: Callable[[float, float], np.ndarray]
    """Maps the current value and the target value to the specimen's edited pixels."""
    is_size: bool = True


def build_trait_series(
    original: OriginalPhoto,
    trait_spec: str,
    region: str | None = None,
    on_photograph: bool = False,
    name: str = "trait",
    progress: Progress | None = None,
) -> StimulusSeries:
    """Return a series of the original, then one edit per value in `trait_spec`.

    `trait_spec` has the form "eyespot_area=0.5x,1.5x". Each edit is measured when it is rendered,
    with a warning if it misses its target. Raise UserError if `trait_spec` is malformed, the
    specimen lacks the trait, or a value is out of range.
    """
    trait_name, separator, value_text = (part.strip() for part in trait_spec.rpartition("="))
    matches = [_VALUE_PATTERN.fullmatch(text.strip().lower()) for text in value_text.split(",")]
    if not (trait_name and separator and all(matches)) or len(matches) > MAX_VALUES:
        raise UserError(
            f"--trait takes NAME=VALUE, with up to {MAX_VALUES} comma-separated values, not "
            f"{trait_spec!r}. A value is a number, as in orange_share=0.1, or a factor, as in "
            "eyespot_area=1.5x."
        )
    measurement, progress = original.measurement, progress or NullProgress()
    traits = dict(_iter_editable_traits(measurement, original.get_region_mask(region)))
    if (trait_name := normalise_text(trait_name)) not in traits:
        raise make_unknown_name_error("trait to change", trait_name, traits)
    trait = traits[trait_name]
    current = trait.measure_value(measurement)
    if not math.isfinite(current) or (trait.is_size and current <= 0):
        raise UserError(
            f"{original.name} has no {trait_name} to change{f' in {region}' * bool(region)}."
        )
    targets = [current]
    targets += [_parse_target(m, current, trait_name, trait.is_size) for m in matches if m]
    actual = [current] + [math.nan] * len(matches)

    def render_step(step: int) -> np.ndarray:
        target = targets[step]
        rgb = trait.edit_pixels(current, target) if target != current else measurement.specimen.rgb
        if math.isnan(actual[step]):
            specimen = replace(measurement.specimen, rgb=rgb)
            actual[step] = trait.measure_value(SpecimenMeasurement(specimen, measurement.config))
            tolerance = SIZE_TOLERANCE * targets[step] if trait.is_size else COLOUR_TOLERANCE
            if not abs(actual[step] - targets[step]) <= tolerance:
                progress.log_message(
                    f"Warning: in {original.name}, {trait_name} measures {actual[step]:.4g}, but "
                    f"{targets[step]:.4g} was requested. Check the image before you use it."
                )
        return original.compose_image(rgb, on_photograph)

    step_count = len(targets)
    columns: dict = {"specimen": [original.name] * step_count, "trait": [trait_name] * step_count}
    return StimulusSeries(
        name,
        np.full((step_count, LEVEL_COUNT, CODES_PER_LEVEL), np.nan, np.float32),
        [f"{trait_name} {current:.5g}", *(f"{target:.5g} requested" for target in targets[1:])],
        columns | {"asked": targets, "measured": actual},
        render_step=render_step,
        px_per_mm=original.compute_px_per_mm(on_photograph),
        on_photograph=on_photograph,
    )


def build_original_series(
    original: OriginalPhoto, on_photograph: bool, name: str
) -> StimulusSeries:
    """Return a series of one step: the unedited specimen, preprocessed unless `on_photograph`."""
    return StimulusSeries(
        name,
        np.full((1, LEVEL_COUNT, CODES_PER_LEVEL), np.nan, np.float32),
        [original.name],
        {"specimen": [original.name]},
        render_step=lambda _: original.compose_image(
            original.measurement.specimen.rgb, on_photograph
        ),
        px_per_mm=original.compute_px_per_mm(on_photograph),
        on_photograph=on_photograph,
    )


def _parse_target(match: re.Match[str], current: float, name: str, is_size: bool) -> float:
    """Return the absolute target for a `match` of _VALUE_PATTERN, which may be a factor."""
    target = float(match[2]) / (100 if match[3] == "%" else 1)
    if match[3] == "%" and name.endswith("_share"):
        raise UserError(
            f"{match[0]} of a share is ambiguous. Write a share as 0.1, a factor as 1.5x."
        )
    if is_factor := bool(match[1] or match[3]):
        target *= current
    elif name.endswith(("_area", "_length", "_width")):
        raise UserError(
            f"{name} has no unit. Give a factor, as in {name}={match[2]}x, or {name}_px."
        )
    if not (
        1 / MAX_SCALE_FACTOR <= target / current <= MAX_SCALE_FACTOR
        if is_size
        else abs(target) <= 150
    ):
        omit_hint = is_factor or not is_size or target < 1 / MAX_SCALE_FACTOR
        hint = "" if omit_hint else f" For a factor, write {match[2]}x."
        raise UserError(
            f"{name} is {current:.4g}, and cannot be changed as far as {target:.4g}.{hint}"
        )
    return target


def _iter_editable_traits(
    measurement: SpecimenMeasurement, region_mask: np.ndarray
) -> Iterator[tuple[str, _EditableTrait]]:
    """Yield the name and accessors of each trait that can be edited in (h, w) `region_mask`."""
    for kind in measurement.config.mark_kinds:
        for site in range(len(kind.sites) + 1):
            select_marks = partial(_select_marks, kind.name, site, region_mask)
            prefix = f"{kind.name}_{site}" if site else kind.name
            for metric, exponents in STRETCH_EXPONENTS.items():
                edit = partial(_edit_mark_size, measurement, select_marks, exponents)
                for suffix, divisor in _get_unit_divisors(measurement, metric, region_mask).items():
                    measure = partial(
                        _measure_mark_size, select_marks, metric, divisor, sum_areas=not site
                    )
                    yield f"{prefix}_{metric}{suffix}", _EditableTrait(measure, edit)
    palette = measurement.config.palette
    for class_index, colour in enumerate(palette.class_names if palette else []):
        yield (
            f"{colour}_share",
            _EditableTrait(
                lambda result, index=class_index: result.colour_pattern.compute_class_statistics(
                    region_mask
                )[0][index],  # type: ignore[misc]
                partial(_edit_colour_area, measurement, class_index, region_mask),
            ),
        )
        for axis, letter in enumerate("lab"):
            arguments = measurement, class_index, region_mask, axis
            yield (
                f"{colour}_{letter}",
                _EditableTrait(
                    partial(_measure_lab_channel, *arguments),
                    partial(_edit_lab_channel, *arguments),
                    False,
                ),
            )


def _get_unit_divisors(
    measurement: SpecimenMeasurement, metric: str, region_mask: np.ndarray
) -> dict[str, float]:
    """Return the unit suffixes of `metric`, each with its divisor for a value in pixels."""
    if metric in ("share", "elongation"):
        return {"": max(1, region_mask.sum()) if metric == "share" else 1}
    scale, is_area = measurement.specimen.px_per_mm, metric == "area"
    return {"": 1, "_px": 1} | ({"_mm" + "2" * is_area: scale ** (1 + is_area)} if scale else {})


def _select_marks(
    kind: str, site: int, region_mask: np.ndarray, measurement: SpecimenMeasurement
) -> list[Mark]:
    """Return the marks of `kind` at `site` (0 for any) that lie mostly in `region_mask`."""
    return [
        mark
        for mark in measurement.detected_marks
        if mark.kind == kind
        and site in (0, mark.site)
        and region_mask[mark.window][mark.mask].mean() > 0.5
    ]


def _measure_mark_size(
    select_marks: Callable[[SpecimenMeasurement], list[Mark]],
    metric: str,
    divisor: float,
    measurement: SpecimenMeasurement,
    sum_areas: bool,
) -> float:
    """Return the selected marks' mean `metric`, or with `sum_areas` their total area or share.

    This matches the traits of `eyespot measure`.
    """
    sizes = []
    for mark in select_marks(measurement):
        shape = {"length": mark.length, "width": mark.width, "elongation": mark.length / mark.width}
        sizes.append(shape.get(metric, mark.pixel_area))
    count = 1 if sum_areas and metric in ("area", "share") else len(sizes)
    return sum(sizes) / max(count, 1) / divisor


def _edit_mark_size(
    measurement: SpecimenMeasurement,
    select_marks: Callable[[SpecimenMeasurement], list[Mark]],
    exponents: tuple[float, float],
    current: float,
    target: float,
) -> np.ndarray:
    marks = select_marks(measurement)
    fixed = [m for m in measurement.detected_marks if not any(m is mark for mark in marks)]
    length_scale, width_scale = ((target / current) ** exponent for exponent in exponents)
    return pixel_edits.stretch_marks(measurement.specimen, marks, fixed, length_scale, width_scale)


def _edit_colour_area(
    measurement: SpecimenMeasurement,
    class_index: int,
    region_mask: np.ndarray,
    current: float,
    target: float,
) -> np.ndarray:
    """Resize a colour class, keeping fixed the marks that are mostly of other colours."""
    mask = measurement.colour_pattern.class_map == class_index
    fixed_mask = np.zeros_like(mask)
    for mark in measurement.detected_marks:
        fixed_mask[mark.window] |= mark.mask & (mask[mark.window][mark.mask].mean() < 0.5)
    return pixel_edits.resize_colour_area(
        measurement.specimen, mask, region_mask, fixed_mask, target / current
    )


def _measure_lab_channel(
    before: SpecimenMeasurement,
    class_index: int,
    region_mask: np.ndarray,
    axis: int,
    after: SpecimenMeasurement,
) -> float:
    """Return a CIELAB channel's mean in `after`, over the pixels of the class in `before`.

    The pixels are selected before the edit, which may move them into another class.
    """
    pixels = after.specimen.rgb[region_mask & (before.colour_pattern.class_map == class_index)]
    return float(compute_mean_lab(pixels)[axis])


def _edit_lab_channel(
    measurement: SpecimenMeasurement,
    class_index: int,
    region_mask: np.ndarray,
    axis: int,
    current: float,
    target: float,
) -> np.ndarray:
    mask = region_mask & (measurement.colour_pattern.class_map == class_index)
    lab_offset = (target - current) * np.eye(3)[axis]
    return pixel_edits.shift_region_colour(measurement.specimen, mask, lab_offset)
