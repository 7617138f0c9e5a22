"""Build named sequences of codes to render. A specimen is given as an image or as its codes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from os import PathLike
from pathlib import Path

import numpy as np

from catalog.codes import CODE_NAMES, CODES_PER_LEVEL, LEVEL_COUNT
from catalog.labels.label_matrix import UNKNOWN
from catalog.runtime.errors import UserError
from catalog.runtime.progress import NullProgress, Progress
from studies.stimuli import paths
from studies.stimuli.code_table import read_codes
from studies.stimuli.edits import TransportEdit
from studies.stimuli.model_protocol import ModelProtocol, check_image_count, get_collection_codes

DEFAULT_STEPS = 25
type SpecimenInput = str | PathLike | np.ndarray


@dataclass(frozen=True)
class StimulusSeries:
    """A named sequence of stimuli, with one row of `codes` per image."""

    name: str
    codes: np.ndarray
    """(n, levels, codes)"""
    captions: Sequence[str] = ()
    columns: Mapping[str, Sequence[object]] = field(default_factory=dict)
    """Extra columns of stimuli.csv, with one value per image."""
    is_path: bool = False
    """Whether the images form a continuous sequence, suitable for a video."""
    render_step: Callable[[int], np.ndarray] | None = None
    """Returns a step's (h, w, 4) uint8 image. If None, the step's codes are decoded."""
    px_per_mm: float | None = None
    on_photograph: bool = False
    """Whether `render_step` returns whole photographs, which a model never recolours."""


def read_code_series(path: str | Path, progress: Progress | None = None) -> list[StimulusSeries]:
    """Return one series with a step for each row of the table of codes at `path`."""
    codes, columns = read_codes(Path(path), progress or NullProgress())
    return [StimulusSeries("codes", codes, columns.get("file", ()), columns)]


def build_reconstruction_series(
    model: ModelProtocol, specimens: Sequence[SpecimenInput]
) -> list[StimulusSeries]:
    """Return one series of unedited reconstructions, the control for any edit of the codes."""
    codes, names = _encode_specimens(model, specimens)
    return [StimulusSeries("redrawn", codes, names, {"specimen": names})]


def build_traversal_series(
    model: ModelProtocol,
    code_names: Sequence[str],
    start: SpecimenInput | None = None,
    steps: int = DEFAULT_STEPS,
    deviations: float = 3.0,
) -> list[StimulusSeries]:
    """Return a series per named code, over ±`deviations` SDs around the collection's mean.

    A level's name selects all of its codes. The other codes are those of `start`, or of the
    collection's most central specimen. Raise UserError if a name, `steps` or `deviations` is
    invalid.
    """
    indices, collection_codes = paths.parse_code_indices(code_names), get_collection_codes(model)
    _check_steps(steps, len(indices))
    if not 0 < deviations <= 100:
        raise UserError(
            f"A traversal must span above 0 and up to 100 standard deviations, not {deviations:g}."
        )
    if start is None:
        row = paths.find_central_row(collection_codes)
        codes, name = collection_codes[row], model.collection.items.files[row]
    else:
        (codes,), (name,) = _encode_specimens(model, [start])
    flat_codes = collection_codes.reshape(len(collection_codes), -1)
    z_scores = np.linspace(-deviations, deviations, steps)
    return [
        StimulusSeries(
            CODE_NAMES[index],
            paths.traverse_code(
                codes, index, flat_codes[:, index].mean() + z_scores * flat_codes[:, index].std()
            ),
            [f"{CODE_NAMES[index]} {z_score:+.2f}" for z_score in z_scores],
            {"specimen": [name] * steps, "deviations": list(z_scores.astype(np.float32))},
            is_path=True,
        )
        for index in indices
    ]


def interpolation(
    model: ModelProtocol, specimens: Sequence[SpecimenInput], steps: int = DEFAULT_STEPS
) -> list[StimulusSeries]:
    """Interpolate linearly between the codes of consecutive specimens.

    Args:
        model: A model with a ladder.
        specimens: Two or more images, or arrays of (4, 10) codes.
        steps: The number of images from each specimen to the next, including both.

    Returns:
        A list of one series, to pass to `render`.

    Raises:
        UserError: There are fewer than 2 specimens or 2 steps, or over 100,000 images.
    """
    if len(specimens) < 2:
        raise UserError(f"An interpolation needs two images or more, not {len(specimens)}.")
    _check_steps(steps, len(specimens) - 1)
    codes, names = _encode_specimens(model, specimens)
    segments = [paths.interpolate_codes(start, end, steps)[1:] for start, end in pairwise(codes)]
    fractions = np.linspace(0, 1, steps, dtype=np.float32)
    rows = [(names[0], names[1], fractions[0])]
    rows += [(start, end, fraction) for start, end in pairwise(names) for fraction in fractions[1:]]
    columns = dict(zip(("specimen", "towards", "share"), zip(*rows, strict=True), strict=True))
    captions = [f"{fraction:.0%} towards\n{end}" for _, end, fraction in rows]
    path = np.concatenate([codes[:1], *segments])
    return [StimulusSeries("interpolation", path, captions, columns, True)]


def build_mixture_series(
    model: ModelProtocol, base: SpecimenInput, donor: SpecimenInput, code_names: Sequence[str]
) -> list[StimulusSeries]:
    """Return one series: `base`, `base` with the named codes or levels of `donor`, and `donor`."""
    indices = paths.parse_code_indices(code_names)
    (base_codes, donor_codes), (base_name, donor_name) = _encode_specimens(model, [base, donor])
    codes = np.stack([base_codes, paths.mix_codes(base_codes, donor_codes, indices), donor_codes])
    columns = {
        "specimen": [base_name, base_name, donor_name],
        "donor": ["", donor_name, ""],
        "donated": ["", " ".join(code_names), ""],
    }
    captions = [base_name, f"with {', '.join(code_names)} of", donor_name]
    return [StimulusSeries("mixture", codes, captions, columns)]


def build_swap_series(
    model: ModelProtocol,
    specimens: Sequence[SpecimenInput],
    old_label: str,
    new_label: str,
    steps: int = 2,
    strength: float = 1.0,
    progress: Progress | None = None,
) -> list[StimulusSeries]:
    """Return a series per specimen that edits it from `old_label` to `new_label` in `steps`.

    Warn if the model does not classify an image as `old_label`. Raise UserError if a label, `steps`
    or `strength` is invalid.
    """
    if not 0 < strength <= 10:
        raise UserError(f"An edit's strength must be above 0 and up to 10, not {strength:g}.")
    _check_steps(steps, len(specimens))
    edit = edit_between(model, old_label, new_label)
    codes, names = _encode_specimens(model, specimens)
    label_indices = [model.get_label_index(old_label), model.get_label_index(new_label)]
    strengths = np.linspace(0, strength, steps, dtype=np.float32)
    series: list[StimulusSeries] = []
    edited_codes = edit(codes, strength)
    for specimen, start, end, name in zip(specimens, codes, edited_codes, names, strict=True):
        if progress and not _is_codes(specimen):
            probability = model.classify([specimen])[0, label_indices[0]]
            if probability < 0.5:
                progress.log_message(
                    f"{name} may not be {old_label!r}: its probability is {probability:.0%}."
                )
        columns: dict[str, Sequence[object]] = {
            "specimen": [name] * steps,
            "old": [old_label] * steps,
            "new": [new_label] * steps,
            "strength": list(strengths),
        }
        captions = [name, *(f"{fraction:.0%} {new_label}" for fraction in strengths[1:])]
        path = paths.interpolate_codes(start, end, steps)
        series.append(StimulusSeries(f"swap{len(series) + 1}", path, captions, columns, steps > 2))
    return series


def edit_between(model: ModelProtocol, old: str, new: str) -> TransportEdit:
    """Fit an edit that moves codes from specimens with one label to those with another.

    The edit is fitted to the model's collection. Labels come from its table, or from the model's
    predictions where they are missing.

    Args:
        model: A model with a ladder and labels.
        old: The label to remove.
        new: The label to add.

    Returns:
        A function `edit(codes, strength=1.0)` that returns edited codes of the same shape.

    Raises:
        UserError: A label is unknown, the two are equal, or no specimen has one without the other.
    """
    codes = get_collection_codes(model)
    label_indices = [model.get_label_index(old), model.get_label_index(new)]
    if label_indices[0] == label_indices[1]:
        raise UserError(f"A swap needs two different labels, not {old!r} twice.")
    truth = model.collection.items.labels.to_dense(label_indices)
    predicted = model.collection.arrays["probabilities"][:, label_indices]
    has_old, has_new = (np.where(truth == UNKNOWN, predicted, truth) > 0.5).T
    groups = {(old, new): has_old & ~has_new, (new, old): has_new & ~has_old}
    for (label, other_label), rows in groups.items():
        if not rows.any():
            raise UserError(
                f"No specimen of the collection has {label!r} without {other_label!r}, so the edit "
                "cannot be fitted. Add such specimens, or swap other labels."
            )
    return TransportEdit.fit_transport(*(codes[rows] for rows in groups.values()))


def _check_steps(steps: int, path_count: int) -> None:
    if steps < 2:
        raise UserError(f"A path needs 2 steps or more, for its start and end, not {steps}.")
    check_image_count(steps * path_count)


def _is_codes(specimen: SpecimenInput) -> bool:
    return isinstance(specimen, np.ndarray) and specimen.shape == (LEVEL_COUNT, CODES_PER_LEVEL)


def _encode_specimens(
    model: ModelProtocol, specimens: Sequence[SpecimenInput]
) -> tuple[np.ndarray, list[str]]:
    """Return the (n, levels, codes) codes of `specimens`, and a name for each."""
    if not len(specimens):
        raise UserError("There is no specimen to render. Pass at least one image.")
    image_codes = iter(model.encode([item for item in specimens if not _is_codes(item)]))
    codes = np.array(
        [item if _is_codes(item) else next(image_codes) for item in specimens], np.float32
    )
    names = [
        Path(item).name if isinstance(item, str | PathLike) else f"specimen {number}"
        for number, item in enumerate(specimens, 1)
    ]
    return codes, names
