"""Read the images of an edit, with a label table or with ids and values, into an `IngestBatch`."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import batched
from pathlib import Path

import pyarrow as pa

from catalog.images.codec import Photo
from catalog.labels.text import normalise_text
from catalog.preprocessing.inputs import (
    BATCH_SIZE,
    ImageInputs,
    format_quality_warning,
    load_photo,
    preprocess_batches,
    stage_as_directory,
    to_image_list,
)
from catalog.preprocessing.preprocessor import PreprocessedImage, Preprocessor
from catalog.runtime.errors import UserError
from catalog.runtime.progress import Progress
from catalog.runtime.resources import map_threaded
from catalog.runtime.urls import normalise_location, redact_urls
from catalog.sources.dataset import LoadedItems
from catalog.sources.factory import open_source
from catalog.sources.source import ImageSource
from serving.collection.collection import Collection
from serving.collection.write.arguments import (
    ColumnValues,
    ItemIds,
    PathOrUrl,
    broadcast_arguments,
    extract_ids,
    read_new_items,
)
from serving.collection.write.column_values import (
    build_items,
    check_numeric_columns,
    check_table_limits,
    normalise_rows,
)
from serving.collection.write.ingest import IngestBatch


@dataclass(frozen=True)
class BatchReader:
    """Parses metadata against the columns of `collection`, and preprocesses images lazily."""

    collection: Collection
    preprocessor: Preprocessor
    progress: Progress

    @contextmanager
    def read_with_table(
        self,
        images: ImageInputs,
        table: PathOrUrl | None,
        id_column: str | None,
        ids_from: str | None,
        require_labels: bool = False,
    ) -> Iterator[IngestBatch]:
        """Yield a batch of `images` joined to `table`. Unreadable files are logged and skipped."""
        with stage_as_directory(images) as location:
            source = open_source(location, self.progress)
            dataset = self.read_items(source, table, id_column, None, require_labels, ids_from)
            items = dataset.items
            row_by_file = {file: row for row, file in enumerate(items.files)}
            batches = preprocess_batches(
                self.preprocessor,
                source,
                items.files,
                dataset.skipped,
                self.progress,
                record_conditions=True,
            )
            ids = extract_ids(items, ids_from) if ids_from else [None] * len(items)
            row_batches = ([(row_by_file[f], image) for f, image in batch] for batch in batches)
            yield IngestBatch(items, ids, row_batches)

    def read_with_values(
        self,
        images: ImageInputs,
        ids: ItemIds | None,
        columns: ColumnValues | Sequence[ColumnValues] | None,
        files: Sequence[str | None] | None = None,
        has_user_file_names: bool = False,
    ) -> IngestBatch:
        """Return a batch of `images` with `ids` and `columns`. One unreadable image fails it all.

        `files` names the images. The default is a path's base name, or else the content digest.
        """
        images = to_image_list(images)
        if any(isinstance(image, str | os.PathLike) and Path(image).is_dir() for image in images):
            raise UserError(
                "`ids` and `columns` need a list of images. For a directory, pass a table as "
                "`labels`, and the name of its column of ids as `ids_from`."
            )
        item_ids, rows = broadcast_arguments(len(images), ids, columns)
        warnings: list[str] = []
        names = [
            normalise_text(name or "")
            or (
                Path(redact_urls(normalise_location(image))).name
                if isinstance(image, str | os.PathLike)
                else load_photo(image).digest
            )
            for image, name in zip(images, files or [None] * len(images), strict=True)
        ]
        values = normalise_rows(rows, self.collection, warnings)
        items = build_items(names, values, self.collection, warnings)
        self._log_warnings(warnings)
        batches = self._preprocess_photos(map(load_photo, images), names)
        return IngestBatch(items, item_ids, batches, has_user_file_names)

    def read_items(
        self,
        images: Path | ImageSource,
        table: PathOrUrl | None,
        id_column: str | None,
        files: list[str] | None = None,
        require_labels: bool = True,
        ids_from: str | None = None,
    ) -> LoadedItems:
        """Read items' metadata. The collection's text columns and `ids_from` are read as text.

        Raise UserError if `table` has text in a numeric column, or exceeds a size limit.
        """
        label_columns = self.collection.segments[0].label_columns
        text_columns = [n for n, t in self.collection.column_types.items() if t == pa.string()]
        text_columns += filter(None, [ids_from])
        dataset = read_new_items(
            images, table, id_column, label_columns, require_labels, files, text_columns
        )
        categorical_columns = {id_column, ids_from, *(column.name for column in label_columns)}
        check_numeric_columns(dataset.items.columns, self.collection, categorical_columns)
        check_table_limits(dataset.items.columns, self.collection)
        self._log_warnings(dataset.warnings)
        return dataset

    def _preprocess_photos(
        self, photos: Iterator[Photo], names: list[str]
    ) -> Iterator[list[tuple[int, PreprocessedImage]]]:
        """Yield batches of (photograph index, preprocessed object), and log quality warnings."""
        preprocess = partial(self.preprocessor.preprocess_objects, record_conditions=True)
        object_lists = map_threaded(preprocess, photos)
        images = ((row, image) for row, objects in enumerate(object_lists) for image in objects)
        for batch in map(list, batched(images, BATCH_SIZE)):
            for row, image in batch:
                if image.quality_warning:
                    self.progress.log_message(format_quality_warning(names[row], image))
            yield batch

    def _log_warnings(self, warnings: list[str]) -> None:
        for warning in warnings:
            self.progress.log_message(warning)
