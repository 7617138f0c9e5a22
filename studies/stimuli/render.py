"""Write stimulus series to a directory as images, videos, a table and a contact sheet."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

import numpy as np
from matplotlib.colors import is_color_like, to_rgb

from catalog.codes import CODE_NAMES
from catalog.images.codec import Photo, encode_image, resize_image
from catalog.images.contact_sheet import TILE_SIZE, render_contact_sheet
from catalog.images.pixels import ensure_alpha, float_to_uint8, uint8_to_float
from catalog.runtime.atomic import write_directory_atomically
from catalog.runtime.csv_writer import disambiguate_column_names, write_csv
from catalog.runtime.errors import UserError, format_list, make_unknown_name_error
from catalog.runtime.output_lock import (
    check_files_unmodified,
    check_output_directory,
    list_entry_names,
    lock_output_directory,
    record_output_digests,
)
from catalog.runtime.paths import expand_user
from catalog.runtime.progress import NullProgress, Progress
from studies.stimuli.model_protocol import ModelProtocol, check_image_count, get_decode_batch_size
from studies.stimuli.series import StimulusSeries
from studies.stimuli.video import VIDEO_FORMATS, write_video

MARKER_FILE = ".eyespot-stimuli"
TABLE_FILE, CONTACT_SHEET_FILE = "stimuli.csv", "sheet.png"
VIDEO_WIDTH, MAX_IMAGE_SIDE = 512, 4096
MAX_SHEET_IMAGES, SHEET_IMAGES_PER_PATH = 360, 9
EDITED_CELL_WIDTH, MAX_PRINT_SIDE, MM_PER_INCH = 480, 16_384, 25.4


@dataclass(frozen=True)
class Look:
    """The size, background and video format of rendered stimuli.

    Args:
        width: The width in pixels, 8 to 4,096. By default images have the model's width, and videos
            are at least 512 wide.
        background: A colour name or #rrggbb. By default it is transparent, or white in an MP4.
        film: The video format: mp4, webm, mov or none. By default paths are written as mp4, and
            other series get no video.
        fps: The video's frames per second, 0.1 to 240.
        dpi: Size and tag the images to print at life size at this resolution, 10 to 10,000. It
            cannot be combined with `width`.

    Raises:
        UserError: A value is invalid or out of range.
    """

    width: int | None = None
    background: str | None = None
    film: str | None = None
    fps: float = 12.0
    dpi: float | None = None

    def __post_init__(self) -> None:
        if self.width is not None and not 8 <= self.width <= MAX_IMAGE_SIDE:
            raise UserError(
                f"The width must be 8 to {MAX_IMAGE_SIDE:,} pixels, not {self.width:,}."
            )
        if self.background is not None and not is_color_like(self.background):
            raise UserError(f"{self.background!r} is not a colour. Write a name, or #rrggbb.")
        if self.film not in (None, "none", *VIDEO_FORMATS):
            raise make_unknown_name_error("video format", str(self.film), [*VIDEO_FORMATS, "none"])
        if self.dpi is not None and (self.width or not 10 <= self.dpi <= 10_000):
            raise UserError("--dpi must be 10 to 10,000, and cannot be combined with --width.")
        if not 0.1 <= self.fps <= 240:
            raise UserError(f"The frame rate must be 0.1 to 240 frames a second, not {self.fps:g}.")


def render(
    model: ModelProtocol,
    series: Sequence[StimulusSeries],
    out: str | Path,
    look: Look | None = None,
    progress: Progress | None = None,
) -> list[Path]:
    """Write each series as PNG images and videos, with stimuli.csv and a contact sheet.

    Args:
        model: The model that decodes the series.
        series: The series to render. Each needs a unique name that is a valid identifier.
        out: The output directory, which is replaced. It may contain an unmodified earlier render.
        look: The size, background and video format. The default is `Look()`.
        progress: Receives progress updates. By default they are discarded.

    Returns:
        The paths of the images, in the order of the series and their steps.

    Raises:
        UserError: A series is empty or badly named, the images are too many or too large,
            `look.dpi` is set for a series with no scale, or `out` cannot be replaced.
    """
    look, progress, out = look or Look(), progress or NullProgress(), expand_user(out)
    files = _build_file_names(series)
    if look.dpi and not all(entry.px_per_mm for entry in series):
        raise UserError(
            "Life size needs each specimen to be segmented and to have a scale. If no ruler or "
            "table provides the scale, pass --scale in pixels per millimetre."
        )
    check_output_directory(out, MARKER_FILE, "render")
    if out.resolve() == Path.cwd():
        raise UserError(
            "render replaces its whole output directory, so --out cannot be the current directory."
        )
    with ExitStack() as lock_stack:
        lock_stack.enter_context(lock_output_directory(out, MARKER_FILE, "render"))
        check_files_unmodified(out, MARKER_FILE, "render", list_entry_names(out))
        with write_directory_atomically(out.resolve()) as directory:
            written_count, total_count = 0, sum(map(len, files))
            for entry, names in zip(series, files, strict=True):
                width = _compute_image_width(model, entry, look)
                images = _render_images(model, entry, width, look.background)
                for name, image in zip(names, images, strict=True):
                    (directory / name).write_bytes(encode_image(image, dpi=look.dpi))
                    progress.update("images", written_count := written_count + 1, total_count)
            _write_videos(model, series, directory, look, progress)
            _write_table(series, files, directory / TABLE_FILE)
            on_photographs = all(entry.on_photograph for entry in series)
            notice = "" if on_photographs else model.recolouring_notice
            sheet = _render_sheet(series, files, directory, notice)
            (directory / CONTACT_SHEET_FILE).write_bytes(encode_image(sheet))
            record_output_digests(directory, MARKER_FILE, list_entry_names(directory))
            check_files_unmodified(out, MARKER_FILE, "render", list_entry_names(out))
            # The lock file is inside `out`, and Windows cannot rename a directory with an open
            # file.
            lock_stack.close()
    return [out / name for names in files for name in names]


def _build_file_names(series: Sequence[StimulusSeries]) -> list[list[str]]:
    """Validate `series`, and return the image file names of each."""
    names = [entry.name for entry in series]
    if not names or not all(len(entry.codes) for entry in series):
        raise UserError("There is nothing to render. Each series needs at least one image.")
    if len(set(names)) < len(names) or not all(map(str.isidentifier, names)):
        raise UserError(
            "Series names are used as file names, so they must be unique and contain only "
            f"letters, digits and _. Got {format_list(map(repr, names))}."
        )
    check_image_count(sum(len(entry.codes) for entry in series))
    counts = {entry.name: len(entry.codes) for entry in series}
    return [[f"{name}_{i:0{len(str(n))}}.png" for i in range(n)] for name, n in counts.items()]


def _compute_image_width(model: ModelProtocol, series: StimulusSeries, look: Look) -> int | None:
    """Return the output width that `look` implies for `series`, or None for no resizing."""
    if not (look.width or look.dpi):
        return None
    height, width = (
        series.render_step(0).shape[:2] if series.render_step else model.require_ladder()
    )
    if look.width:
        if look.width * height > MAX_IMAGE_SIDE * width:
            raise UserError(
                f"At width {look.width:,} the height exceeds {MAX_IMAGE_SIDE:,} pixels. Lower the "
                "width."
            )
        return look.width
    assert look.dpi and series.px_per_mm
    scale = look.dpi / MM_PER_INCH / series.px_per_mm
    if scale * max(height, width) > MAX_PRINT_SIDE:
        raise UserError(
            f"The image size exceeds {MAX_PRINT_SIDE:,} pixels. Check --scale, or lower --dpi."
        )
    return max(1, round(scale * width))


def _render_images(
    model: ModelProtocol,
    series: StimulusSeries,
    width: int | None = None,
    background: str | None = None,
) -> Iterator[np.ndarray]:
    """Yield the (h, w, 4) uint8 images of `series`, decoded in batches."""
    steps = range(len(series.codes))

    def decode_steps() -> Iterator[np.ndarray]:
        for batch in batched(steps, get_decode_batch_size(model)):
            codes = np.asarray(series.codes)[list(batch)]
            yield from float_to_uint8(model.decode(codes, alpha=True))

    for image in map(series.render_step, steps) if series.render_step else decode_steps():
        if width:
            image = resize_image(image, max(1, round(len(image) * width / image.shape[1])), width)
        if background:
            rgba, colour = uint8_to_float(image), np.array(to_rgb(background), np.float32)
            image = ensure_alpha(float_to_uint8(colour + rgba[..., 3:] * (rgba[..., :3] - colour)))
        yield image


def _write_videos(
    model: ModelProtocol,
    series: Sequence[StimulusSeries],
    directory: Path,
    look: Look,
    progress: Progress,
) -> None:
    suffix = look.film or "mp4"
    video_series = [entry for entry in series if suffix != "none" and (entry.is_path or look.film)]
    background = look.background or ("white" if suffix == "mp4" else None)
    for written_count, entry in enumerate(video_series, 1):
        width = look.width or max(VIDEO_WIDTH, model.require_ladder()[1])
        frames = _render_images(model, entry, width, background)
        write_video(directory / f"{entry.name}.{suffix}", frames, look.fps)
        progress.update("videos", written_count, len(video_series))


def _write_table(series: Sequence[StimulusSeries], files: list[list[str]], path: Path) -> None:
    extra_columns = list(dict.fromkeys(name for entry in series for name in entry.columns))
    key_columns = ["picture", "series", "step"]
    rows = (
        [
            *(file, entry.name, step),
            *(
                entry.columns[name][step] if name in entry.columns else None
                for name in extra_columns
            ),
            *np.asarray(entry.codes[step], np.float32).ravel(),
        ]
        for entry, names in zip(series, files, strict=True)
        for step, file in enumerate(names)
    )
    extra_headers = disambiguate_column_names(extra_columns, [*key_columns, *CODE_NAMES])
    write_csv(path, [*key_columns, *extra_headers, *CODE_NAMES], rows)


def _render_sheet(
    series: Sequence[StimulusSeries], files: list[list[str]], directory: Path, subtitle: str
) -> np.ndarray:
    """Return a contact sheet of the images in `directory`, subsampling long paths."""
    paths, captions = [], []
    for entry, names in zip(series, files, strict=True):
        count = min(len(names), SHEET_IMAGES_PER_PATH) if entry.is_path else len(names)
        for step in np.linspace(0, len(names) - 1, count).round().astype(int):
            paths.append(directory / names[step])
            captions.append("\n".join([names[step], *entry.captions[step : step + 1]]))
    shown_count, total_count = min(len(paths), MAX_SHEET_IMAGES), sum(map(len, files))
    title = f"{shown_count:,} of the {total_count:,} images" if shown_count < total_count else ""
    # Fit a whole number of series in each row, unless one series is longer than a row.
    column_count = SHEET_IMAGES_PER_PATH // count * count
    width = TILE_SIZE
    if any(entry.render_step for entry in series):
        width, column_count = EDITED_CELL_WIDTH, count if 1 < count < 6 else 3
    images = [Photo.from_path(path).decode_rgba(width) for path in paths[:shown_count]]
    return render_contact_sheet(
        images, captions[:shown_count], f"{title}\n{subtitle}", column_count, width
    )
