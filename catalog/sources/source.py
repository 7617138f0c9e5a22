"""`ImageSource`: one interface for reading images from a directory, an object store or shards."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from catalog.images.codec import Photo
from catalog.labels.items import SkippedFile
from catalog.labels.strings import StringArray
from catalog.runtime.errors import UnreadableImageError
from catalog.runtime.fingerprints import compute_fingerprint, get_file_signature
from catalog.sources.directory import exclude_masks_and_output, get_base_directory


class ImageEntry(NamedTuple):
    """The location of an image. Only `file` is needed unless it is inside a shard."""

    file: str
    shard: int = 0
    offset: int = 0
    size: int = 0


LazyPhoto = tuple[str, Callable[[], Photo]]
"""A file name and a loader, which any thread may call and which may raise UnreadableImageError."""
PhotoReader = Callable[[Iterable[ImageEntry]], Iterator[LazyPhoto]]
"""Must be picklable and preserve order. Raises UserError if the storage itself fails."""


@dataclass(frozen=True)
class ImageSource:
    """A listing of images, and the means to read any subset of them."""

    name: str
    """The location without credentials, for messages and manifests."""
    directory: Path
    """The directory that file names are relative to. If not `is_local`, use only its last part."""
    reader: PhotoReader
    entry_table: pa.Table
    """One row per image, with either the `file` field of `ImageEntry` or all its fields."""
    skipped: list[SkippedFile] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    table: pa.Table | None = None
    """The labels stored in shards, parallel to `entry_table`."""
    version: str = ""
    """A fingerprint of file sizes and versions. Empty for a directory: see `signature`."""
    is_local: bool = True
    min_partition_size: int = 1
    """Partitions with fewer images would decompress the same bytes too many times."""

    def __len__(self) -> int:
        return len(self.entry_table)

    @property
    def files(self) -> StringArray:
        return StringArray(self.entry_table["file"])

    @property
    def is_directory(self) -> bool:
        """Whether every image is a separate local file."""
        return not self.version

    @property
    def absolute_name(self) -> str:
        return str(Path(self.name).absolute()) if self.is_local else self.name

    @property
    def shared_paths(self) -> list[Path]:
        """The paths that every cluster node must be able to read."""
        return [self.directory] if self.is_local else []

    @cached_property
    def signature(self) -> str:
        """A fingerprint of the files' names, sizes and modification times."""
        return self.version or compute_fingerprint(
            (file, get_file_signature(self.directory / file)) for file in self.files
        )

    def iter_photos(self, files: Sequence[str] | None = None) -> Iterator[LazyPhoto]:
        """Yield `files`, or all images. Shards yield in storage order, others in request order."""
        if files is not None and self.entry_table.num_columns == 1:
            return self.reader(map(ImageEntry, files))
        entries = self.entry_table
        if files is not None:
            entries = entries if self.files == files else entries.filter(self.files.isin(files))
        return self.reader(EntryPartition(entries))

    def load_photo(self, file: str) -> Photo:
        """Return one photograph. Raise UnreadableImageError if it cannot be read."""
        [(_, loader)] = self.iter_photos([file])
        return loader()

    def index_by_photo_name(self, files: Iterable[str]) -> dict[str, str]:
        """Return a mapping from `Photo.name` to file name, for `files`."""
        return {str(self.directory / file) if self.is_directory else file: file for file in files}

    def exclude_paths(self, masks: Path | None, output_path: Path | None = None) -> "ImageSource":
        """Return this source without the files under `masks` and `output_path`."""
        if not ((masks or output_path) and self.is_directory):
            return self
        root = Path(self.name) if self.files == [Path(self.name).name] else self.directory
        files, skipped = exclude_masks_and_output(
            root, ([*self.files], self.skipped), masks, output_path
        )
        return replace(self, entry_table=build_entry_table(files), skipped=skipped)

    def get_partition(self, rows: slice) -> "EntryPartition":
        """Return the entries at `rows`, to send to a worker that has the `reader`."""
        return EntryPartition(self.entry_table[rows])


@dataclass(frozen=True)
class EntryPartition:
    """An iterable of `ImageEntry` that is stored and pickled as an Arrow table."""

    table: pa.Table

    def __iter__(self) -> Iterator[ImageEntry]:
        for batch in self.table.to_batches(4096):
            yield from map(ImageEntry, *(column.to_pylist() for column in batch.columns))

    def __reduce__(self) -> tuple:
        # Copy the columns, because pickling a slice would serialise its parent's buffers.
        columns = [pa.concat_arrays(column.chunks) for column in self.table.columns]
        return EntryPartition, (pa.table(columns, self.table.column_names),)


def build_entry_table(files: Sequence[str]) -> pa.Table:
    """Return the `entry_table` for images that are separate files."""
    return pa.table({"file": StringArray(files).arrow})


def create_directory_source(
    images: Path, files: Sequence[str] = (), skipped: Sequence[SkippedFile] = ()
) -> ImageSource:
    """Return a source for `files`, already listed under the local path `images`."""
    directory = get_base_directory(images).absolute()
    reader = partial(_read_local_photos, directory)
    return ImageSource(str(images), directory, reader, build_entry_table(files), [*skipped])


def ensure_source(root: Path | ImageSource) -> ImageSource:
    """Return `root` as a source that can read files by name. A directory is not listed."""
    return root if isinstance(root, ImageSource) else create_directory_source(root)


def _read_local_photos(directory: Path, entries: Iterable[ImageEntry]) -> Iterator[LazyPhoto]:
    return ((entry.file, partial(Photo.from_path, directory / entry.file)) for entry in entries)


def make_lazy_photo(file: str, data_or_reason: bytes | str) -> LazyPhoto:
    """Wrap an image's bytes. Given a reason instead, the loader raises UnreadableImageError."""

    def load_photo() -> Photo:
        if isinstance(data_or_reason, str):
            raise UnreadableImageError(file, data_or_reason)
        return Photo.from_bytes(data_or_reason, file)

    return file, load_photo
