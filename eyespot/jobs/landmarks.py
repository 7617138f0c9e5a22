"""The `landmarks` job: transfer landmarks from a few photographs to all, through the atlas."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from catalog.images.codec import Photo
from catalog.images.orientation import unorient_points
from catalog.labels.tps import TpsSpecimen, write_tps
from catalog.preprocessing.dataset import make_no_usable_images_error, map_photos
from catalog.registration.atlas import ATLAS_IMAGE_FILE
from catalog.registration.registrar import RegisteredPhoto
from catalog.runtime.errors import UserError, format_list
from catalog.runtime.progress import Progress, log_skipped_files
from catalog.sources.landmarks import LandmarkAnnotations, read_landmarks
from catalog.sources.source import ImageSource
from eyespot.jobs.landmark_csv import write_landmark_csv
from serving.model.manifest import ATLAS_DIRECTORY
from serving.model.model import Model

MAX_REFERENCE_PHOTO_COUNT = 200


class TransferredLandmarks(NamedTuple):
    file: str
    points: np.ndarray
    """(m, 2) x and y from the top left, in the displayed photograph's pixels."""
    output_points: np.ndarray
    """`points` in the frame of the input file, which may ignore EXIF orientation."""
    image_height: int
    """In the frame of `output_points`."""
    scale: str | None
    """The SCALE value of the input TPS file, if any."""


def transfer_landmarks(
    model: Model, image_source: ImageSource, landmarks_path: Path, progress: Progress
) -> Iterator[TransferredLandmarks]:
    """Yield each photograph's landmarks. Annotated points are unchanged; missing ones are filled.

    If the atlas image itself is annotated, its landmarks are the only reference. Raise UserError if
    the model has no atlas or uses several objects per photograph.
    """
    registrar = model.inference.require_atlas().registrar
    if (calibrator := model.preprocessor.calibrator).each_object:
        raise UserError("Landmarks need one specimen per photograph, not --objects each.")

    def register_photo(photo: Photo) -> RegisteredPhoto:
        return registrar.register_photo(calibrator(photo))

    files, skipped = image_source.files, [*image_source.skipped]
    atlas_path = model.directory.absolute() / ATLAS_DIRECTORY / ATLAS_IMAGE_FILE
    annotations = read_landmarks(landmarks_path, image_source, files, atlas_path)
    for warning in (*image_source.warnings, *annotations.warnings):
        progress.log_message(warning)
    if (atlas_pixels := annotations.points.get(atlas_path.as_posix())) is None:
        atlas_points = _estimate_atlas_points(register_photo, image_source, annotations, progress)
    elif np.isnan(atlas_pixels).any():
        raise UserError(
            f"{ATLAS_IMAGE_FILE} has missing landmarks in {landmarks_path.name}. Annotate them all."
        )
    else:
        atlas = Photo.from_path(atlas_path)
        atlas_points = atlas_pixels / (atlas.width, atlas.height)

    def locate_points(photo: Photo) -> tuple[np.ndarray, Photo, bool]:
        registration = register_photo(photo).registration
        return registration.map_from_atlas(atlas_points), photo, registration.failed

    poor_fits, count = [], 0
    results = map_photos(locate_points, image_source, files, skipped, progress, "landmarks")
    for file, (points, photo, failed) in results:
        count += 1
        if file in annotations.points:
            points = np.where(np.isnan(annotations.points[file]), points, annotations.points[file])
        elif failed:
            poor_fits.append(file)
        output_points, height = points, photo.height
        if annotations.source_frame == "stored":
            output_points, height = unorient_points(points, photo), photo.decoder.height
        yield TransferredLandmarks(
            file, points, output_points, height, annotations.scales.get(file)
        )
    if not count:
        raise make_no_usable_images_error(image_source, skipped)
    log_skipped_files(progress, skipped)
    if poor_fits:
        progress.log_message(f"Check these poor fits to the atlas: {format_list(poor_fits, 50)}.")


def _estimate_atlas_points(
    register_photo: Callable[[Photo], RegisteredPhoto],
    images: ImageSource,
    annotations: LandmarkAnnotations,
    progress: Progress,
) -> np.ndarray:
    """Return the (m, 2) mean atlas position of each landmark over the annotated photographs."""
    shuffled_files = np.random.default_rng(0).permutation([*annotations.points])
    files = shuffled_files[:MAX_REFERENCE_PHOTO_COUNT].tolist()
    estimates, poor_fits = [], []
    for file, registered in map_photos(register_photo, images, files, [], progress, "annotated"):
        points = annotations.points[file]
        if registered.registration.failed:
            poor_fits.append(file)
        else:
            mapped_points = registered.registration.map_to_atlas(np.nan_to_num(points))
            estimates.append(np.where(np.isnan(points), np.nan, mapped_points))
    if poor_fits:
        progress.log_message(f"Ignoring poor atlas fits as references: {format_list(poor_fits)}.")
    if not estimates:
        raise UserError("No annotated photograph fits the atlas. Annotate more typical ones.")
    if len(missing := np.flatnonzero(np.isnan(estimates).all((0, 2)))):
        raise UserError(f"No usable photograph has landmark {format_list(map(str, missing + 1))}.")
    return np.nanmean(estimates, 0)


def check_output_path(output_path: Path, landmarks_path: Path) -> None:
    """Raise UserError unless `output_path` is a .csv or .tps file other than `landmarks_path`."""
    if output_path.suffix.lower() not in (".csv", ".tps") or output_path.is_dir():
        raise UserError(f"--out must be a .csv or .tps file, not {output_path}.")
    if output_path.resolve() == landmarks_path.resolve():
        raise UserError(f"--out would overwrite the input landmarks in {output_path}. Change it.")


def write_landmarks(output_path: Path, landmark_sets: Sequence[TransferredLandmarks]) -> None:
    """Write the landmarks as TPS or CSV, according to the suffix of `output_path`."""
    if output_path.suffix.lower() == ".tps":
        write_tps(output_path, map(_to_tps_specimen, landmark_sets))
    else:
        points_by_file = {entry.file: entry.output_points.round(2) for entry in landmark_sets}
        write_landmark_csv(output_path, points_by_file)


def _to_tps_specimen(landmarks: TransferredLandmarks) -> TpsSpecimen:
    """Convert to a TPS record, whose y axis points up from the bottom of the image."""
    keywords = {"IMAGE": landmarks.file, "ID": Path(landmarks.file).stem}
    points = [(x, landmarks.image_height - y) for x, y in landmarks.output_points]
    return TpsSpecimen(points, keywords | ({"SCALE": landmarks.scale} if landmarks.scale else {}))
