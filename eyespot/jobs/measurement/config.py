"""Build the palette, regions and mark detector of a `MeasurementConfig` from a user's files."""

from collections import defaultdict
from pathlib import Path, PurePosixPath

import numpy as np
from scipy import ndimage

from catalog.annotations.discovery import find_annotations, match_annotations_to_photos
from catalog.annotations.raster import RasterAnnotation
from catalog.annotations.shapes import ImageAnnotation
from catalog.images.codec import Photo
from catalog.labels.text import normalise_text
from catalog.preprocessing.dataset import make_no_usable_images_error, map_photos
from catalog.runtime.errors import UserError, format_list
from catalog.runtime.fingerprints import compute_fingerprint
from catalog.runtime.progress import Progress, log_skipped_files
from catalog.sources.source import ImageSource
from eyespot.jobs.mark_training import train_mark_network
from serving.model.specimens import SpecimenExtractor
from serving.model.traits import MARK_NETWORK_FILE, load_mark_network
from studies.traits.marks import MarkDetector
from studies.traits.palette import FITTED_ORIGIN_PREFIX, Palette, fit_palette
from studies.traits.training_set import (
    AnnotatedSpecimen,
    MarkTrainingSet,
    annotate_specimen,
    build_mark_training_set,
)

MAX_REGION_COUNT, MAX_MARK_KIND_COUNT, MAX_ANNOTATED_PHOTO_COUNT = 32, 16, 64
MAX_MARK_AREA_FRACTION = 0.9
PALETTE_PHOTO_COUNT, PALETTE_PIXELS_PER_SPECIMEN = 100, 5000


def read_regions(
    annotation_path: Path, atlas_image: Photo, warnings: list[str]
) -> dict[str, np.ndarray]:
    """Return an (h, w) bool mask over `atlas_image` for each named region.

    An unnamed shape, such as a raster mask, takes its file's name. Raise UserError if there are no
    regions or too many, or if one is empty.
    """
    regions: dict[str, np.ndarray] = {}
    for annotation in find_annotations(annotation_path, warnings):
        for name, mask in annotation.rasterise_shapes(atlas_image):
            name = name or normalise_text(annotation.path.stem)
            regions[name] = regions.get(name, False) | mask
            if len(regions) > MAX_REGION_COUNT:
                raise UserError(
                    f"{annotation_path} exceeds the limit of {MAX_REGION_COUNT} regions."
                )
        warnings += annotation.get_warnings()
    if empty_names := [name for name, mask in regions.items() if not mask.any()]:
        raise UserError(
            f"In {annotation_path}, {format_list(empty_names)} is empty. "
            f"Draw it over {atlas_image.name}."
        )
    if not regions:
        raise UserError(f"{annotation_path} has no regions. Draw them over {atlas_image.name}.")
    return regions


def fit_palette_to_photos(
    extractor: SpecimenExtractor,
    image_source: ImageSource,
    files: list[str],
    colour_count: int,
    progress: Progress,
) -> Palette:
    """Fit `colour_count` colours to equally many pixels of each specimen in a sample of `files`."""

    def sample_pixels(photo: Photo) -> list[np.ndarray]:
        samples = []
        for crop in extractor.calibrator.extract_objects(photo):
            location = extractor.locate_specimen(crop, cache_result=True)
            specimen = extractor.extract_specimen(crop, location, measure_scale=False)
            pixels = np.random.default_rng(0).choice(
                specimen.rgb[specimen.body_mask], PALETTE_PIXELS_PER_SPECIMEN
            )
            samples.append((pixels * specimen.gains).clip(0, 255).round().astype(np.uint8))
        return samples

    sample = sorted(np.random.default_rng(0).permutation(files)[:PALETTE_PHOTO_COUNT].tolist())
    skipped: list = []
    results = map_photos(sample_pixels, image_source, sample, skipped, progress, "palette")
    samples = [photo_samples for _, photo_samples in results]
    if not samples:
        raise make_no_usable_images_error(image_source, skipped)
    origin = f"{FITTED_ORIGIN_PREFIX} {len(samples):,} photograph{'s' * (len(samples) > 1)}"
    return fit_palette(np.concatenate([*map(np.concatenate, samples)]), colour_count, origin)


def read_mark_annotations(
    annotation_path: Path, files: list[str], warnings: list[str]
) -> dict[str, list[ImageAnnotation]]:
    """Return the annotations by file, for at most MAX_ANNOTATED_PHOTO_COUNT evenly spaced files."""
    annotations = match_annotations_to_photos(
        find_annotations(annotation_path, warnings), files, warnings
    )
    if len(annotations) > MAX_ANNOTATED_PHOTO_COUNT:
        warnings.append(
            f"Training marks on {MAX_ANNOTATED_PHOTO_COUNT} of {len(annotations):,} photographs."
        )
    indices = np.unique(np.linspace(0, len(annotations) - 1, MAX_ANNOTATED_PHOTO_COUNT).astype(int))
    return {file: annotations[file] for index, file in enumerate(annotations) if index in indices}


def load_mark_training_set(
    extractor: SpecimenExtractor,
    image_source: ImageSource,
    annotations: dict[str, list[ImageAnnotation]],
    annotation_path: Path,
    progress: Progress,
) -> MarkTrainingSet:
    """Rasterise `annotations` on their specimens, and return the mark detector's training set.

    Raise UserError if a mark covers a whole specimen, if there are too many kinds of mark, or if a
    kind never lies on a specimen.
    """
    file_by_name = image_source.index_by_photo_name(annotations)
    exported_names = {
        name or normalise_text(annotation_path.stem)
        for photo_annotations in annotations.values()
        for annotation in photo_annotations
        for name in annotation.list_foreground_names()
    }

    def annotate_photo(photo: Photo) -> list[AnnotatedSpecimen]:
        file, blank = file_by_name[photo.name], np.zeros((photo.height, photo.width), np.int32)
        # In an annotation tool's export, a kind that a photograph omits is known to be absent.
        is_complete = not all(isinstance(entry, RasterAnnotation) for entry in annotations[file])
        id_maps = defaultdict(
            blank.copy, {name: blank.copy() for name in exported_names if is_complete}
        )
        for annotation in annotations[file]:
            for name, mask in annotation.rasterise_shapes(photo):
                ids = id_maps[name or _infer_mark_kind(annotation, file, annotation_path)]
                ids[mask] = ids.max() + ndimage.label(mask)[0][mask]
        specimens = (
            extractor.extract_specimen(
                crop, extractor.locate_specimen(crop, cache_result=True), measure_scale=False
            )
            for crop in extractor.calibrator.extract_objects(photo)
        )
        return [
            annotate_specimen(
                specimen,
                {
                    name: ids[specimen.photo_window] * specimen.body_mask
                    for name, ids in id_maps.items()
                },
            )
            for specimen in specimens
        ]

    skipped: list = []
    results = map_photos(
        annotate_photo, image_source, [*annotations], skipped, progress, "annotations"
    )
    specimens = [specimen for _, objects in results for specimen in objects]
    log_skipped_files(progress, skipped)
    if any(
        mark.pixel_area > MAX_MARK_AREA_FRACTION * specimen.body_area
        for specimen, marks in specimens
        for instances in marks.values()
        for mark in instances
    ):
        raise UserError(
            f"A mark in {annotation_path} covers a whole specimen. Save only the layer that you "
            "painted, because a segmented image's alpha channel is itself read as a mask."
        )
    names = {name for specimen in specimens for name in specimen.marks}
    if len(names) > MAX_MARK_KIND_COUNT:
        raise UserError(
            f"{annotation_path} exceeds the limit of {MAX_MARK_KIND_COUNT} kinds of mark: "
            f"{format_list(names)}."
        )
    used_names = {name for specimen in specimens for name, marks in specimen.marks.items() if marks}
    if not used_names or names - used_names:
        missing = format_list(sorted(names - used_names)) or "any mark"
        raise UserError(f"No annotation of {missing} in {annotation_path} lies on a specimen.")
    return build_mark_training_set(specimens)


def _infer_mark_kind(annotation: ImageAnnotation, file: str, source: Path) -> str:
    """Return the first directory of a mask's path that `file` lacks, or else `source`'s stem."""
    is_raster = isinstance(annotation, RasterAnnotation)
    directories = PurePosixPath(annotation.image_name).parts[:-1] if is_raster else ()
    candidates = [name for name in directories if name not in PurePosixPath(file).parts]
    return normalise_text(candidates[0] if candidates else source.resolve().stem)


def get_or_train_mark_detector(
    training_set: MarkTrainingSet,
    stored_detector: MarkDetector | None,
    temporary_directory: Path,
    progress: Progress,
) -> MarkDetector:
    """Return `stored_detector` if it was trained on `training_set`, or else train a new one.

    A new detector's network is written to `temporary_directory`.
    """
    fingerprint = compute_fingerprint(
        [targets for _, targets, _ in training_set.examples], training_set.metadata
    )
    if stored_detector and stored_detector.metadata.lessons == fingerprint:
        progress.log_message("Reusing the mark detector that was trained on these annotations.")
        return stored_detector
    train_mark_network(training_set, temporary_directory / MARK_NETWORK_FILE, progress)
    metadata = training_set.metadata.model_copy(update={"lessons": fingerprint})
    return MarkDetector(metadata, training_set.prior_maps, load_mark_network(temporary_directory))
