"""`eyespot render`: generate stimuli with a model's decoder."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from catalog.runtime.errors import UserError
from eyespot import options
from eyespot.api import load, retouch
from eyespot.terminal import ProgressBars, print_escaped


def render_stimuli(
    run: options.RunArgument,
    images: Annotated[
        list[Path] | None,
        Argument(metavar="[IMAGE]...", help="Specimens. By default they are reconstructed."),
    ] = None,
    out: options.OutputDirectoryOption = Path("stimuli"),
    codes: Annotated[
        Path | None, Option(metavar="FILE", help="Decode each row of a table of codes.")
    ] = None,
    traverse: Annotated[
        list[str] | None,
        Option(
            metavar="CODE", help="Vary a code such as z3_7, or each code of a level such as z3."
        ),
    ] = None,
    interpolate: Annotated[
        bool, Option("--interpolate", help="Interpolate from each IMAGE to the next.")
    ] = False,
    mix: Annotated[
        list[str] | None,
        Option(metavar="LEVEL", help="Copy this level or code from the second IMAGE to the first."),
    ] = None,
    swap: Annotated[
        tuple[str, str] | None,
        Option(metavar="OLD NEW", help="Generate each IMAGE with label NEW instead of OLD."),
    ] = None,
    steps: Annotated[
        int | None, Option(metavar="N", help="Images per series. Default: 25, or 2 for --swap.")
    ] = None,
    deviations: Annotated[
        float | None,
        Option(metavar="X", help="Traversal range in standard deviations. Default: 3."),
    ] = None,
    strength: Annotated[
        float | None, Option(metavar="X", help="Strength of --swap; 1 is the full edit.")
    ] = None,
    width: Annotated[int | None, Option(metavar="PIXELS", help="Resize to this width.")] = None,
    background: Annotated[
        str | None, Option(metavar="COLOUR", help="A name or #rrggbb, instead of transparency.")
    ] = None,
    film: Annotated[
        str | None,
        Option(metavar="mp4|webm|mov|none", help="Video format. webm and mov keep transparency."),
    ] = None,
    fps: Annotated[float, Option(metavar="N", help="Frames per second.")] = 12.0,
    device: options.DeviceOption = "auto",
    trait: Annotated[
        str | None,
        Option(metavar="NAME=VALUE", help="Change only this trait, as in eyespot_area=1.5x."),
    ] = None,
    region: Annotated[
        str | None,
        Option(metavar="NAME", help="Restrict the change to one of the model's regions."),
    ] = None,
    on_photograph: Annotated[
        bool, Option("--on-photograph", help="Apply the change to the IMAGE's original pixels.")
    ] = False,
    dpi: Annotated[
        float | None, Option(metavar="N", help="Resize to print at life size at this resolution.")
    ] = None,
    scale: options.ScaleOption = None,
) -> None:
    """Generate RGBA images and videos: codes, traversals, interpolations, mixtures and edits."""
    from studies.stimuli import render, series

    images, look = images or [], render.Look(width, background, film, fps, dpi)
    uses_photo = bool(region or on_photograph or dpi or scale)
    mode_options: dict = {"--codes": codes, "--traverse": traverse, "--interpolate": interpolate}
    mode_options |= {"--mix": mix, "--swap": swap, "--trait": trait}
    step_flags: dict = {"--steps": steps, "--deviations": deviations, "--strength": strength}
    # With `uses_photo`, --codes accepts one extra IMAGE as the specimen to start from.
    _validate_mode(mode_options, step_flags, len(images) - bool(codes and uses_photo and images))
    has_code_series = bool(codes or traverse or interpolate or mix or swap)
    if region and not (trait or has_code_series):
        raise UserError("--region needs a change to restrict, such as --trait or --mix.")
    if uses_photo and swap and len(images) > 1:
        raise UserError("With --region, --on-photograph or --dpi, --swap takes one IMAGE.")
    model = load(run, device=device)
    step_options: dict = {"steps": steps, "deviations": deviations, "strength": strength}
    step_options = {name: value for name, value in step_options.items() if value is not None}
    with ProgressBars() as progress:
        if codes:
            stimuli = series.read_code_series(codes, progress)
        elif traverse:
            stimuli = series.build_traversal_series(
                model, _split_names(traverse), next(iter(images), None), **step_options
            )
        elif interpolate:
            stimuli = series.interpolation(model, images, **step_options)
        elif mix:
            stimuli = series.build_mixture_series(model, images[0], images[1], _split_names(mix))
        elif swap:
            stimuli = series.build_swap_series(
                model, images, *swap, progress=progress, **step_options
            )
        elif not (trait or uses_photo):
            stimuli = series.build_reconstruction_series(model, images)
        if trait or uses_photo:
            change = stimuli if has_code_series else trait
            stimuli = retouch(
                model, images, change, region=region, on_photograph=on_photograph, scale=scale
            )
        paths = render.render(model, stimuli, out, look, progress)
    count_text = "1 image" if len(paths) == 1 else f"{len(paths):,} images"
    print_escaped(f"Rendered {count_text} in {out}. See {out / render.CONTACT_SHEET_FILE}.")


_MODES = {
    "--codes": (range(1), "no IMAGE", ()),
    "--traverse": (range(2), "one IMAGE or none", ("--steps", "--deviations")),
    "--interpolate": (range(2, 2**31), "two IMAGEs or more", ("--steps",)),
    "--mix": (range(2, 3), "two IMAGEs", ()),
    "--swap": (range(1, 2**31), "an IMAGE or more", ("--steps", "--strength")),
    "--trait": (range(1, 2**31), "an IMAGE or more", ()),
}
"""Per render mode: the allowed image counts, their description, and the flags that it accepts."""


def _validate_mode(mode_options: dict, step_options: dict, image_count: int) -> None:
    """Raise UserError unless at most one mode is set, and it accepts these images and options."""
    modes = [flag for flag, value in mode_options.items() if value]
    if len(modes) > 1:
        raise UserError(f"{' and '.join(modes)} cannot be combined. Pass only one of them.")
    if not modes and not image_count:
        raise UserError(f"Nothing to render. Pass an IMAGE or one of {', '.join(mode_options)}.")
    counts, expected, allowed_flags = _MODES[modes[0]] if modes else (range(1, 2**31), "", ())
    if image_count not in counts:
        raise UserError(f"{modes[0]} takes {expected}, but got {image_count}.")
    for flag, value in step_options.items():
        if value is not None and flag not in allowed_flags:
            valid_modes = [mode for mode, (*_, flags) in _MODES.items() if flag in flags]
            raise UserError(f"{flag} has no effect here. It applies to {', '.join(valid_modes)}.")


def _split_names(values: list[str]) -> list[str]:
    return [name.strip() for value in values for name in value.split(",")]
