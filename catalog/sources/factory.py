"""Open a path, URL or glob pattern as an image source, and download remote label tables."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from catalog.images.codec import MAX_IMAGE_BYTES, TOO_LARGE_REASON
from catalog.images.formats.signatures import SIGNATURE_LENGTH, detect_format
from catalog.images.suffixes import IMAGE_SUFFIXES
from catalog.labels.items import SkippedFile
from catalog.runtime.errors import format_list
from catalog.runtime.fingerprints import compute_fingerprint
from catalog.runtime.parallel import Mapper
from catalog.runtime.progress import NullProgress, Progress
from catalog.runtime.resources import map_threaded
from catalog.runtime.urls import PathOrUrl, is_url, normalise_location, redact_urls
from catalog.sources import directory
from catalog.sources.shards.merge import SHARD_SUFFIXES, merge_shards, select_shard_files
from catalog.sources.source import (
    ImageEntry,
    ImageSource,
    LazyPhoto,
    build_entry_table,
    create_directory_source,
    make_lazy_photo,
)
from catalog.sources.storage import GLOB_CHARACTERS, MAX_CONCURRENT_REQUESTS, FileStorage

_FILE_SUFFIXES = (*SHARD_SUFFIXES, *(f".{suffix}" for suffix in IMAGE_SUFFIXES))
_LABEL_TABLE_NAME = re.compile(r"(?i)(label|meta|annot|table)[^/]*\.(parquet|pq)$")


def open_source(
    images: PathOrUrl | ImageSource, progress: Progress | None = None, mapper: Mapper = map_threaded
) -> ImageSource:
    """List `images`: a local or remote directory or file, or a brace or glob pattern.

    If it has no loose images, its tar or Parquet shards are scanned through `mapper`. An
    `ImageSource` is returned unchanged. Raise UserError if there are no images.
    """
    if isinstance(images, ImageSource):
        return images
    location = normalise_location(images).removeprefix("file://")
    is_local_path = not is_url(location) and (
        os.path.lexists(location) or not GLOB_CHARACTERS.search(location)
    )
    skipped: list[SkippedFile] = []
    if is_local_path:
        names = directory.list_visible_files(Path(location), skipped)
        sniff_content = directory.make_content_sniffer(Path(location))
    else:
        storage = FileStorage(location)
        signatures = storage.list_files(redact_urls(location).lower().endswith(_FILE_SUFFIXES))
        names = directory.filter_visible_files(signatures)
        sniff_content = partial(_sniff_remote_file, storage)
    files = directory.select_files_by_type(names, IMAGE_SUFFIXES, sniff_content, skipped)
    shards = select_shard_files(names)
    if shards and not files:
        if is_local_path:
            storage = FileStorage(location, directory.get_base_directory(Path(location)))
            signatures = dict(zip(shards, map(storage.get_signature, shards), strict=True))
        shard_signatures = {shard: signatures[shard] for shard in shards}
        source = merge_shards(storage, shard_signatures, mapper, progress or NullProgress())
        return replace(source, skipped=sorted(skipped + source.skipped))
    files, skipped = directory.finalise_image_list(redact_urls(location), files, skipped)
    if is_local_path:
        source = create_directory_source(Path(location), files, skipped)
    elif storage.is_local:
        source = replace(create_directory_source(Path(storage.root), files, skipped), name=location)
    else:
        oversized = {file for file in files if (signatures[file].size or 0) > MAX_IMAGE_BYTES}
        reader = partial(_read_remote_photos, storage, oversized)
        version = compute_fingerprint((file, signatures[file]) for file in files)
        root, entry_table = Path(redact_urls(storage.root)), build_entry_table(files)
        source = ImageSource(
            storage.name, root, reader, entry_table, skipped, version=version, is_local=False
        )
    if len(shards) > 1 or (shards and not _LABEL_TABLE_NAME.search(shards[0])):
        source.warnings.append(
            f"Shards are ignored because there are loose images: {format_list(shards, 3)}. To read "
            "the shards instead, pass a pattern such as 'DIRECTORY/*.tar'."
        )
    return source


def _sniff_remote_file(storage: FileStorage, name: str, suffix: str) -> tuple[bool, str]:
    """Return (is image, ""). Only a file with no suffix is checked, since that costs a request."""
    return not suffix and bool(detect_format(storage.read_bytes(name, SIGNATURE_LENGTH) or b"")), ""


def _read_remote_photos(
    storage: FileStorage, oversized_files: set[str], entries: Iterable[ImageEntry]
) -> Iterator[LazyPhoto]:
    """Download `entries` concurrently, in order. `oversized_files` fail without a request."""

    def fetch_photo(entry: ImageEntry) -> LazyPhoto:
        data = TOO_LARGE_REASON if entry.file in oversized_files else storage.read_bytes(entry.file)
        return make_lazy_photo(entry.file, "it no longer exists" if data is None else data)

    return map_threaded(fetch_photo, entries, MAX_CONCURRENT_REQUESTS)


@contextmanager
def fetch_table_file(table: PathOrUrl) -> Iterator[Path]:
    """Yield a local path to `table`. A URL is downloaded to a temporary file."""
    if not is_url(location := normalise_location(table).removeprefix("file://")):
        yield Path(location)
        return
    with tempfile.TemporaryDirectory() as temporary_directory:
        storage = FileStorage(location)
        path = Path(temporary_directory, Path(redact_urls(location)).name)
        with storage.open_file(storage.relative_path) as stream, path.open("wb") as local_file:
            shutil.copyfileobj(stream, local_file)
        yield path
