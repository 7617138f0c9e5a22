"""Read landmarks for photographs from a TPS file, a table or a directory of text files."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from catalog.images.codec import Photo
from catalog.images.orientation import (
    AMBIGUOUS_FRAME_HINT,
    CoordinateFrame,
    infer_point_frame,
    is_reoriented,
    orient_points,
    sample_point_evidence,
)
from catalog.labels.tables import TextTable, read_table
from catalog.labels.text import normalise_header
from catalog.labels.tps import (
    TpsSpecimen,
    is_tps_file,
    parse_point,
    read_numbered_lines,
    read_tps,
    split_coordinate_line,
)
from catalog.labels.type_inference import normalise_numeric_columns
from catalog.runtime.errors import UserError, format_list
from catalog.sources.conflict_resolution import NO_ROW
from catalog.sources.name_matching import infer_file_column, match_rows_by_name
from catalog.sources.source import ImageSource, LazyPhoto, ensure_source

MAX_LANDMARK_COUNT = 10_000
OUT_OF_BOUNDS_TOLERANCE = 0.02
"""How far a landmark may lie outside a photograph, as a fraction of its width or height."""
MAX_EVIDENCE_PHOTO_COUNT = 32
"""At most this many photographs are decoded to infer the coordinate frame of a landmark file."""
NamedSpecimens = list[tuple[str, TpsSpecimen]]


@dataclass(frozen=True)
class LandmarkAnnotations:
    """The landmarks and scales of the photographs that have any."""

    points: dict[str, np.ndarray]
    """By file, (m, 2) x and y from the top left of the displayed photograph. NaN is missing."""
    scales: dict[str, str]
    """By file, the unparsed SCALE value of a TPS file."""
    warnings: list[str]
    source_frame: CoordinateFrame
    """The frame of the coordinates in the source file, before conversion to `points`."""


def read_landmarks(
    source: Path,
    root: Path | ImageSource,
    files: Sequence[str],
    extra_image: Path | None = None,
    *,
    are_on_edges: bool = True,
) -> LandmarkAnnotations:
    """Read from `source` the landmarks of `files`, which are in `root`, and of `extra_image`.

    `extra_image` is keyed by its full path. `are_on_edges` is False for the centres of colour
    patches. Raise UserError if `source` is missing or empty, if landmark counts differ, if a
    landmark is outside its photograph, or if it is unclear whether they follow EXIF orientation.
    """
    warnings: list[str] = []
    extra_photos: dict[str, Callable[[], Photo]] = (
        {extra_image.as_posix(): partial(Photo.from_path, extra_image)} if extra_image else {}
    )
    files = [*files, *extra_photos] if extra_photos else files
    is_tps = source.is_file() and (source.suffix.lower() == ".tps" or is_tps_file(source))
    if source.is_dir():
        records = _read_landmark_directory(source, warnings)
    elif is_tps:
        records = [
            (_get_image_name(record, source), record) for record in read_tps(source, warnings)
        ]
    elif source.is_file():
        records = _read_landmark_table(source, files, warnings)
    else:
        raise UserError(f"There are no landmarks at {source}. Check the path.")
    if empty_names := [name for name, record in records if np.isnan(record.points).all()]:
        warnings.append(f"Images with no landmarks in {source.name}: {format_list(empty_names)}.")
    records = [(name, record) for name, record in records if not np.isnan(record.points).all()]
    _check_landmark_counts(records, source)
    by_file = _match_files(records, source, root, files, warnings)
    # Read all photographs in one pass, because a shard may allow only sequential access.
    photos = ensure_source(root).iter_photos([file for file in by_file if file not in extra_photos])
    photos = chain(photos, (item for item in extra_photos.items() if item[0] in by_file))
    frame, points = _resolve_points(by_file, photos, source, is_tps, are_on_edges)
    if frame == "stored":
        warnings.append(f"The coordinates in {source.name} are read without EXIF orientation.")
    scales = {
        file: record.keywords["SCALE"]
        for file, record in by_file.items()
        if "SCALE" in record.keywords
    }
    return LandmarkAnnotations({file: points[file] for file in by_file}, scales, warnings, frame)


def read_tps_scales(
    source: Path, root: Path | ImageSource, files: Sequence[str], warnings: list[str]
) -> dict[str, str]:
    """Return each file's SCALE value in the TPS file `source`. Raise UserError if it has none."""
    if not source.is_file():
        raise UserError(f"There is no TPS file at {source}. Check the path.")
    specimens = [specimen for specimen in read_tps(source, []) if "SCALE" in specimen.keywords]
    if not specimens:
        raise UserError(f"No specimen of {source.name} has a SCALE=. Set the scale in tpsDig.")
    records = [(_get_image_name(specimen, source), specimen) for specimen in specimens]
    by_file = _match_files(records, source, root, files, warnings)
    return {file: specimen.keywords["SCALE"] for file, specimen in by_file.items()}


def _match_files(
    records: NamedSpecimens,
    source: Path,
    root: Path | ImageSource,
    files: Sequence[str],
    warnings: list[str],
) -> dict[str, TpsSpecimen]:
    """Return the record of each file that has one, matching names as in a label table."""
    # The second column makes two records for one image an error unless their points are equal.
    positions = [str(record.points) for _, record in records]
    columns = {"name": [name for name, _ in records], "position": positions}
    table = TextTable(source.name, columns, list(range(1, len(records) + 1)))
    directory = ensure_source(root).directory
    rows = match_rows_by_name(table, "name", files, directory, warnings, allow_partial=True)
    return {file: records[row][1] for file, row in zip(files, rows, strict=True) if row != NO_ROW}


def _get_image_name(specimen: TpsSpecimen, source: Path) -> str:
    if not (name := specimen.keywords.get("IMAGE") or specimen.keywords.get("ID")):
        raise UserError(f"A specimen of {source.name} has no IMAGE= to name its photograph.")
    return name


def _read_landmark_directory(directory: Path, warnings: list[str]) -> NamedSpecimens:
    """Read one STEM.txt per image, with a point per line and an optional x, y header."""
    records = []
    for path in sorted(directory.rglob("*")):
        if path.is_dir() or path.name.startswith("."):
            continue
        if path.suffix.lower() != ".txt":
            warnings.append(f"{path.name} is ignored: landmark files must be named STEM.txt.")
            continue
        rows = [(number, split_coordinate_line(line)) for number, line in read_numbered_lines(path)]
        if rows and [normalise_header(value).strip('"') for value in rows[0][1]] == ["x", "y"]:
            del rows[0]
        points = [parse_point(values, f"Line {number} of {path.name}") for number, values in rows]
        records.append(
            (path.relative_to(directory).with_suffix("").as_posix(), TpsSpecimen(points))
        )
    return records


def _read_landmark_table(path: Path, files: Sequence[str], warnings: list[str]) -> NamedSpecimens:
    """Read a table with a file name column and the columns x1, y1, x2, y2 and so on."""
    table = read_table(path, ["x1", "y1"], warnings)
    matches = (re.fullmatch(r"[xy](\d{1,9})", normalise_header(header)) for header in table.columns)
    numbers = sorted({int(match[1]) for match in matches if match})
    headers = [(table.find_column_name(f"x{n}"), table.find_column_name(f"y{n}")) for n in numbers]
    if not headers or not all(x and y for x, y in headers):
        raise UserError(f"{path.name} must have the columns file, x1, y1, x2, y2 and so on.")
    table = normalise_numeric_columns(table, [name for pair in headers for name in pair if name])
    xy_columns = [(table.columns[x], table.columns[y]) for x, y in headers if x and y]
    if not (file_column := infer_file_column(table, files, warnings)):
        raise UserError(f"No column of {path.name} matches any image name, such as {files[0]!r}.")
    records = []
    for row, name in enumerate(table.columns[file_column]):
        location = f"Row {table.row_numbers[row]} of {path.name}"
        points = [parse_point((x[row], y[row]), location) for x, y in xy_columns]
        records.append((name, TpsSpecimen(points)))
    return records


def _check_landmark_counts(records: NamedSpecimens, source: Path) -> None:
    name_by_count = {len(record.points): name for name, record in records}
    if not name_by_count:
        raise UserError(f"{source} has no landmarks. Pass TPS, CSV or a directory of STEM.txt.")
    if len(name_by_count) > 1:
        examples = format_list(f"{name} has {count}" for count, name in name_by_count.items())
        raise UserError(
            f"Every photograph needs the same number of landmarks, but {examples}. Write NA for a "
            "missing landmark."
        )
    if max(name_by_count) > MAX_LANDMARK_COUNT:
        raise UserError(
            f"{source.name} exceeds the limit of {MAX_LANDMARK_COUNT:,} landmarks per image."
        )


def _resolve_points(
    by_file: dict[str, TpsSpecimen],
    photos: Iterable[LazyPhoto],
    source: Path,
    y_from_bottom: bool,
    are_on_edges: bool,
) -> tuple[CoordinateFrame, dict[str, np.ndarray]]:
    """Return the one frame of all records, and each file's points in its displayed frame."""
    candidates: dict[CoordinateFrame, dict[str, np.ndarray]] = {"displayed": {}, "stored": {}}
    evidence: dict[str, np.ndarray] = {}
    for file, load_photo in photos:
        photo = load_photo()
        for frame in [*candidates]:
            if (points := _to_pixel_points(by_file[file], photo, y_from_bottom, frame)) is None:
                del candidates[frame]
            else:
                candidates[frame][file] = points
        if not candidates:
            raise UserError(
                f"Some landmarks of {Path(photo.name).name} lie outside its {photo.width} × "
                f"{photo.height} pixels. Use unscaled pixel coordinates of this photograph."
            )
        if (
            len(candidates) > 1
            and is_reoriented(photo)
            and len(evidence) < MAX_EVIDENCE_PHOTO_COUNT
        ):
            point_sets = np.stack([points[file] for points in candidates.values()])
            evidence[file] = sample_point_evidence(photo, point_sets)
    if len(candidates) == 1 or not evidence:
        return next(iter(candidates.items()))
    if inferred_frame := infer_point_frame([*evidence.values()], are_on_edges):
        return inferred_frame, candidates[inferred_frame]
    raise UserError(
        f"Cannot tell whether the coordinates in {source.name} follow the EXIF orientation of "
        f"{format_list(evidence, 3)}: neither frame clearly fits better. {AMBIGUOUS_FRAME_HINT}"
    )


def _to_pixel_points(
    specimen: TpsSpecimen, photo: Photo, y_from_bottom: bool, frame: CoordinateFrame
) -> np.ndarray | None:
    """Return (m, 2) displayed x and y from the top left, or None if any is outside `frame`."""
    is_stored = frame == "stored" and is_reoriented(photo)
    image, points = photo.decoder if is_stored else photo, np.array(specimen.points, float)
    if (np.abs(points / (image.width, image.height) - 0.5) > 0.5 + OUT_OF_BOUNDS_TOLERANCE).any():
        return None
    if y_from_bottom:
        points[:, 1] = image.height - points[:, 1]
    return orient_points(points, photo) if is_stored else points
