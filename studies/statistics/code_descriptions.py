"""Describe each code: what it changes, where, and which column it is correlated with."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage, stats

from catalog.codes import CODE_NAMES, CODES_PER_LEVEL, LEVEL_COUNT
from catalog.images.colours import srgb_to_lab
from catalog.images.pixels import composite_on_white, float_to_uint8
from studies.statistics.change_description import blur_image, build_change_bases, describe_change
from studies.statistics.detail import compute_interior_mask
from studies.statistics.scales import find_dead_codes
from studies.statistics.variables import Variable, VariableSet

RgbaDecoder = Callable[[np.ndarray], np.ndarray]
"""Maps (n, levels, codes) to (n, h, w, 4) RGBA in 0..1."""
SPECIMEN_COUNT_RANGE, PIXEL_BUDGET = (4, 16), 200_000
"""The number of specimens decoded per code: as many as fit the budget, within the range."""
MEAN_IMAGE_SAMPLE_SIZE, STEP_Z_SCORE, LOCATION_BLUR_FRACTION = 32, 1.5, 0.012
MAX_ROWS, MAX_CLASSES, MIN_ROWS, MIN_CLASS_SIZE = 5000, 50, 20, 5
MIN_CORRELATION, ALPHA = 0.5, 0.01
MIN_EFFECT_SYMMETRY, MIN_BODY_SYMMETRY, MIN_OUTLINE_FRACTION = 0.7, 0.85, 0.75
DEAD_CODE_DESCRIPTION = "barely any change"
VERTICAL_ZONES, HORIZONTAL_ZONES = ("top", "middle", "bottom"), ("left", "centre", "right")
LATERAL_ZONES = ("near the midline", "halfway out", "far out")


@dataclass(frozen=True)
class CodeDescription:
    """The visible effect of one code, and the column that it is correlated with, if any."""

    code: str
    change: str
    """What a higher value of the code changes."""
    explained: float
    """The fraction of the effect, where it is strongest, that `change` explains."""
    place: str
    """Where on the body the code acts."""
    extent: float
    """The fraction of the body that contains half of the effect, excluding the outline."""
    column: str | None
    correlation: float | None
    effect: np.ndarray = field(repr=False, compare=False)
    """(h, w): the root mean square change around each pixel, in CIELAB."""

    def __str__(self) -> str:
        text = f"Higher {self.code}: {self.change}; {self.place}."
        if self.column:
            text += f" It is correlated with “{self.column}” (r = {self.correlation:.2f})."
        return text


def describe_codes(
    decode_rgba: RgbaDecoder,
    codes: np.ndarray,
    variables: VariableSet,
    code_effects: ArrayLike | None = None,
) -> list[CodeDescription]:
    """Describe each of the 40 codes, from a collection's (n, levels, codes) and its `variables`.

    Codes that the (levels, codes) `code_effects` show to be dead get DEAD_CODE_DESCRIPTION.
    """
    rows = np.random.default_rng(0).permutation(len(codes))[:MAX_ROWS]
    sample = np.asarray(codes[rows], np.float32)
    count = np.clip(PIXEL_BUDGET // decode_rgba(sample[:1])[..., 0].size, *SPECIMEN_COUNT_RANGE)
    base_codes = sample[:count]
    describer = _CodeDescriber(decode_rgba(sample[:MEAN_IMAGE_SAMPLE_SIZE]))
    steps = np.diag(STEP_Z_SCORE * sample.std(0).ravel()).reshape(-1, LEVEL_COUNT, CODES_PER_LEVEL)
    candidates = [*variables.list_label_variables(MAX_CLASSES), *variables.list_numeric_variables()]
    columns = (variable.select_rows(rows) for variable in candidates)
    correlates = _find_correlated_columns(sample.reshape(len(rows), -1), columns)
    descriptions = [
        describer.describe_code(
            name, decode_rgba(base_codes - step), decode_rgba(base_codes + step), *column
        )
        for name, step, column in zip(CODE_NAMES, steps, correlates, strict=True)
    ]
    dead_mask = [] if code_effects is None else find_dead_codes(np.asarray(code_effects))
    for i in np.flatnonzero(dead_mask):
        descriptions[i] = replace(descriptions[i], change=DEAD_CODE_DESCRIPTION, explained=0)
    return descriptions


def _rgb_to_lab(rgb: np.ndarray) -> np.ndarray:
    return srgb_to_lab(float_to_uint8(rgb).reshape(-1, 3)).reshape(rgb.shape)


def _compute_half_energy_mask(energy: np.ndarray) -> np.ndarray:
    """Return the mask of the fewest elements that sum to half of `energy`."""
    descending = np.sort(energy, None)[::-1]
    cutoff = np.searchsorted(descending.cumsum(dtype=float), descending.sum(dtype=float) / 2)
    return (energy >= descending[cutoff]) & (energy > 0)


def _compute_cosine(first: np.ndarray, second: np.ndarray) -> float:
    norm_product = np.linalg.norm(first) * np.linalg.norm(second)
    return float((first * second).sum() / max(norm_product, 1e-12))


class _CodeDescriber:
    """Describes changes relative to the mean of some decoded specimens."""

    def __init__(self, rgba: np.ndarray) -> None:
        mean_rgba = rgba.mean(0)
        self.body_mask = mean_rgba[..., 3] >= mean_rgba[..., 3].max() / 2
        # Extend the interior colours outwards, so that the outline is not taken for a marking.
        exterior = ~compute_interior_mask(self.body_mask[None])[0]
        nearest = ndimage.distance_transform_edt(exterior, None, False, True)
        mean_lab = _rgb_to_lab(composite_on_white(rgba).mean(0))
        self.bases = build_change_bases(mean_lab[tuple(nearest)])
        blurred = blur_image(mean_lab - mean_lab.mean((0, 1)), LOCATION_BLUR_FRACTION)
        self.is_symmetric = _compute_cosine(blurred, blurred[:, ::-1]) > MIN_BODY_SYMMETRY

    def describe_code(
        self, code: str, low: np.ndarray, high: np.ndarray, column: str | None, r: float | None
    ) -> CodeDescription:
        """Describe `code` from (n, h, w, 4) images decoded at a `low` and a `high` value of it."""
        changes = _rgb_to_lab(composite_on_white(high)) - _rgb_to_lab(composite_on_white(low))
        total_energy = np.square(changes).sum(-1).mean(0)
        if not total_energy.any():
            return CodeDescription(code, "no change", 0, "nowhere", 0, column, r, total_energy)
        changes *= compute_interior_mask(np.minimum(low[..., 3], high[..., 3]))[..., None]
        inner_energy, mean_change = np.square(changes).sum(-1).mean(0), changes.mean(0)
        outline_fraction = float(1 - inner_energy.sum() / total_energy.sum())
        energy = total_energy if outline_fraction > MIN_OUTLINE_FRACTION else inner_energy
        smoothed = blur_image(energy, LOCATION_BLUR_FRACTION)
        symmetry = _compute_cosine(smoothed, smoothed[:, ::-1])
        is_mirrored = self.is_symmetric and symmetry > MIN_EFFECT_SYMMETRY
        change, explained = (
            ("the outline moves", outline_fraction)
            if outline_fraction > MIN_OUTLINE_FRACTION
            else self._describe_change(
                mean_change, _compute_half_energy_mask(smoothed), is_mirrored
            )
        )
        is_opposite = _compute_cosine(mean_change, mean_change[:, ::-1]) < -0.5
        sides = " on the right, and the opposite on the left" if is_opposite else ", both sides"
        location = self._describe_location(smoothed, is_mirrored) + (sides if is_mirrored else "")
        extent = float(_compute_half_energy_mask(energy).sum() / self.body_mask.sum())
        effect = np.sqrt(smoothed)
        return CodeDescription(code, change, explained, location, extent, column, r, effect)

    def _describe_change(
        self, change: np.ndarray, mask: np.ndarray, is_mirrored: bool
    ) -> tuple[str, float]:
        """Call `describe_change`, on the right half only if the change `is_mirrored`."""
        if not is_mirrored:
            return describe_change(change, mask, self.bases)
        right_half = np.arange(mask.shape[1]) >= mask.shape[1] // 2
        text, explained = describe_change(change, mask & right_half, self.bases)
        return text.replace(" right", " outward").replace(" left", " inward"), explained

    def _describe_location(self, energy: np.ndarray, is_mirrored: bool) -> str:
        """Name the cells of a 3×3 grid that contain half of `energy`.

        The grid covers the body's bounding box, or one side of it if the effect `is_mirrored`.
        """
        fractions = []
        for axis in (1, 0):
            first, last = np.flatnonzero(self.body_mask.any(axis))[[0, -1]]
            offsets = np.arange(self.body_mask.shape[1 - axis]) - first + 0.5
            fractions.append(offsets / (last - first + 1))
        rows = fractions[0][:, None]
        columns = np.abs(2 * fractions[1] - 1) if is_mirrored else fractions[1]
        rows, columns = (np.clip(3 * fraction, 0, 2).astype(int) for fraction in (rows, columns))
        zone_energy = np.bincount((3 * rows + columns).ravel(), energy.ravel(), 9)
        zones = np.argsort(-zone_energy)[: _compute_half_energy_mask(zone_energy).sum()]
        names = LATERAL_ZONES if is_mirrored else HORIZONTAL_ZONES
        if len(zones) > 2:
            return "widely spread"
        return " and ".join(f"{VERTICAL_ZONES[zone // 3]} {names[zone % 3]}" for zone in zones)


def _select_classes(column: Variable) -> list[int]:
    """Return the largest classes with at least MIN_CLASS_SIZE members and as many non-members.

    Of two classes only the second is returned, because the first is its complement.
    """
    counts = column.class_counts
    largest = np.argsort(-counts, kind="stable")[:MAX_CLASSES]
    indices = largest[np.minimum(counts, counts.sum() - counts)[largest] >= MIN_CLASS_SIZE].tolist()
    return [1] if len(counts) == len(indices) == 2 else indices


def _find_correlated_columns(
    codes: np.ndarray, columns: Iterable[Variable]
) -> list[tuple[str | None, float | None]]:
    """Return the most correlated column's name and r for each of (n, k) codes.

    Both are None unless |r| exceeds MIN_CORRELATION and is significant after Bonferroni correction.
    """
    names, correlations, counts = [], [], []
    for column in columns:
        if (known_mask := column.known_mask).sum() < MIN_ROWS:
            continue
        unit_codes = codes[known_mask] - codes[known_mask].mean(0)
        unit_codes /= np.linalg.norm(unit_codes, axis=0) + 1e-30
        for variable in (
            map(column.build_indicator, _select_classes(column)) if column.classes else [column]
        ):
            values = variable.values[known_mask] - variable.values[known_mask].mean()
            names.append(variable.name)
            counts.append(len(values))
            correlations.append(values @ unit_codes / (np.linalg.norm(values) + 1e-30))
    if not names:
        return [(None, None)] * codes.shape[1]
    matrix, dof = np.array(correlations), np.array(counts) - 2
    t = stats.t.isf(ALPHA / (2 * matrix.size), dof)
    matrix *= np.abs(matrix) > np.maximum(MIN_CORRELATION, t / (t**2 + dof) ** 0.5)[:, None]
    return [
        (names[best], float(matrix[best, code])) if matrix[best, code] else (None, None)
        for code, best in enumerate(np.abs(matrix).argmax(0))
    ]
