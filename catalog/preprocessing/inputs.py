"""Load and preprocess images that are passed as paths, URLs, bytes, arrays or a directory."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np

from catalog.images.codec import Photo, encode_image
from catalog.images.pixels import float_to_uint8
from catalog.labels.items import SkippedFile, format_item_name
from catalog.preprocessing.dataset import make_no_usable_images_error, map_photos
from catalog.preprocessing.preprocessor import PreprocessedImage, Preprocessor
from catalog.runtime.errors import UserError
from catalog.runtime.progress import Progress, log_skipped_files
from catalog.runtime.urls import is_url, normalise_location
from catalog.sources.factory import open_source
from catalog.sources.source import ImageSource

type ImageInput = str | os.PathLike | bytes | np.ndarray | Photo | PreprocessedImage
type ImageInputs = ImageInput | Iterable[ImageInput]
BATCH_SIZE = 32


class PreprocessedFile(NamedTuple):
    """One preprocessed item, and the name of the file that it came from."""

    file: str
    preprocessed: PreprocessedImage


def format_quality_warning(name: str, preprocessed: PreprocessedImage) -> str:
    """Return the image's quality warning as a sentence about `name`, or "" if it has none."""
    warning = preprocessed.quality_warning
    return f"The result for {name} may be wrong: {warning}." if warning else ""


def collect_quality_warnings(batch: Iterable[PreprocessedFile]) -> list[str]:
    """Return a sentence for each item in `batch` that has a quality warning."""
    return [
        format_quality_warning(format_item_name(file, image.object_number), image)
        for file, image in batch
        if image.quality_warning
    ]


def to_image_list(images: ImageInputs) -> list[ImageInput]:
    """Wrap a single image in a list. An array is a batch if it is 4-D or holds paths or objects."""
    if isinstance(images, np.ndarray):
        return list(images) if images.ndim == 4 or images.dtype.kind in "UO" else [images]
    if isinstance(images, ImageInput.__value__) or not isinstance(images, Iterable):
        return [images]
    return list(images)


def load_photo(image: ImageInput) -> Photo:
    """Convert a path, URL, bytes or array to a `Photo`. Raise UserError for any other type."""
    if isinstance(image, Photo):
        return image
    if isinstance(image, np.ndarray):
        return Photo.from_bytes(encode_image(float_to_uint8(to_float_rgba(image))), "the array")
    if isinstance(image, bytes):
        return Photo.from_bytes(image, "the image")
    if isinstance(image, str | os.PathLike):
        location = normalise_location(image)
        return _download_photo(location) if is_url(location) else Photo.from_path(Path(location))
    raise UserError(f"An image must be a path, bytes or a NumPy array, not {type(image).__name__}.")


def _download_photo(url: str) -> Photo:
    if len(source := open_source(url)) > 1:
        raise UserError(f"{source.name} contains {len(source):,} images. Pass a single image.")
    return source.load_photo(source.files[0])


@contextmanager
def stage_as_directory(images: ImageInputs) -> Iterator[str | Path]:
    """Yield a single path or URL unchanged, or else a temporary directory of copies of `images`.

    A copy keeps its base name, or is named by its digest if it has no path. Raise UserError if
    two different images have the same name.
    """
    if isinstance(images, str | os.PathLike):
        yield normalise_location(images)
        return
    with tempfile.TemporaryDirectory() as directory:
        for image in to_image_list(images):
            photo = load_photo(image)
            name = Path(image).name if isinstance(image, str | os.PathLike) else photo.digest
            if (path := Path(directory, name)).exists() and path.read_bytes() != photo.data:
                raise UserError(f"Two images are named {name}. Pass their directory instead.")
            path.write_bytes(photo.data)
        yield Path(directory)


def to_float_rgba(array: np.ndarray) -> np.ndarray:
    """Convert a grey, RGB or RGBA array to (h, w, 4) float32 in 0..1.

    Raise UserError if its shape, dtype or range is unsupported.
    """
    pixels = array[..., None] if array.ndim == 2 else array
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or not pixels.size:
        raise UserError(
            f"An image array must be (h, w), (h, w, 3) or (h, w, 4), not {array.shape}."
        )
    if array.dtype in (np.uint8, np.uint16):
        pixels = pixels / np.float32(np.iinfo(array.dtype).max)
    elif array.dtype.kind != "f" or not (-1e-3 <= array.min() <= array.max() <= 1 + 1e-3):
        raise UserError("An image array must be uint8, uint16, or floats in 0..1. Rescale it.")
    rgba = np.ones((*pixels.shape[:2], 4), np.float32)
    rgba[..., : max(3, pixels.shape[2])] = pixels
    return rgba


def preprocess_batches(
    preprocessor: Preprocessor,
    images: Path | ImageSource,
    files: Sequence[str],
    skipped: list[SkippedFile],
    progress: Progress,
    record_conditions: bool = False,
) -> Iterator[list[PreprocessedFile]]:
    """Yield the preprocessed items of `files` in batches, and log their quality warnings.

    Unreadable files are appended to `skipped` and logged at the end. Raise UserError if no file
    is usable.
    """
    preprocess = partial(preprocessor.preprocess_objects, record_conditions=record_conditions)
    results = map_photos(preprocess, images, files, skipped, progress, "images")
    items = (PreprocessedFile(file, image) for file, objects in results for image in objects)
    item_count = 0
    for batch in map(list, batched(items, BATCH_SIZE)):
        item_count += len(batch)
        for warning in collect_quality_warnings(batch):
            progress.log_message(warning)
        yield batch
    if not item_count:
        raise make_no_usable_images_error(images, skipped)
    log_skipped_files(progress, skipped)
