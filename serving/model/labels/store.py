"""Store the labels added to a model after its fit, in one atomically replaced file."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from filelock import FileLock
from pydantic import BaseModel, model_validator

from catalog.runtime.atomic import fsync_directory, write_bytes
from index.concepts import Concept
from serving.collection.location import CollectionLocation
from serving.collection.manifest import (
    MANIFEST_FILE,
    ChecksumManifest,
    encode_manifest,
    read_manifest,
)

LABELS_DIRECTORY = "labels"
"""A subdirectory of the model directory that the model's checksums do not cover."""


class AddedLabel(BaseModel, frozen=True):
    """The serialised form of a `Concept`, with the inputs that it was fitted from."""

    text: str | None
    examples: int
    """The number of distinct example images."""
    centre: list[float]
    weights: list[float]
    offset: float

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if len(self.centre) != len(self.weights):
            raise ValueError("`centre` and `weights` differ in length.")
        return self

    @classmethod
    def from_concept(cls, concept: Concept, text: str | None, example_count: int) -> "AddedLabel":
        arrays = {"centre": concept.centre.tolist(), "weights": concept.weights.tolist()}
        return cls(text=text, examples=example_count, offset=concept.offset, **arrays)

    @property
    def concept(self) -> Concept:
        centre, weights = np.array([self.centre, self.weights], np.float32)
        return Concept(centre, weights, self.offset)


class LabelManifest(ChecksumManifest, frozen=True):
    """The contents of the labels directory's manifest.json."""

    format: int = 1
    labels: dict[str, AddedLabel]


def read_added_labels(directory: Path) -> dict[str, AddedLabel]:
    """Return the labels in `directory` by name. Raise UserError if its manifest is damaged."""
    if not (directory / MANIFEST_FILE).exists():
        return {}
    recovery_hint = f"Delete {directory}, and add its labels again."
    return read_manifest(directory, LabelManifest, recovery_hint).labels


@dataclass(frozen=True)
class LabelStore:
    """Reads and writes added labels, in the model directory or beside an external collection."""

    collection_location: CollectionLocation
    features_version: str
    """In an external directory, models with the same `features_version` share their labels."""

    def warn_if_incompatible(self) -> None:
        """Log a warning if the external directory has labels only for other backbone features."""
        manifests = self._write_directory.parent.glob(f"{LABELS_DIRECTORY}-*/{MANIFEST_FILE}")
        is_external = self.collection_location.external_directory is not None
        if is_external and self.directory != self._write_directory and any(manifests):
            logging.getLogger(__name__).warning(
                "The labels in the --collection directory were fitted with another backbone or "
                "segmentation, so this model ignores them. Repeat `eyespot label add`."
            )

    @property
    def directory(self) -> Path:
        """The directory to read: the model's own until an edit is written to the external one."""
        if (self._write_directory / MANIFEST_FILE).exists():
            return self._write_directory
        return self.collection_location.internal_directory.with_name(LABELS_DIRECTORY)

    @property
    def file_signature(self) -> tuple[int, ...]:
        """The file's mtime, inode and size, which detect even two edits within one clock tick."""
        try:
            file_stat = (self.directory / MANIFEST_FILE).stat()
        except OSError:
            return ()
        return file_stat.st_mtime_ns, file_stat.st_ino, file_stat.st_size

    @contextmanager
    def edit_labels(self) -> Iterator[dict[str, AddedLabel]]:
        """Yield the labels as a mutable dict under a file lock, and write it durably on exit."""
        self.collection_location.ensure_write_directory()
        self._write_directory.mkdir(exist_ok=True)
        with FileLock(self._write_directory / ".lock"):
            yield (labels := read_added_labels(self.directory))
            manifest = LabelManifest(checksums={}, labels=labels)
            write_bytes(self._write_directory / MANIFEST_FILE, encode_manifest(manifest))
            fsync_directory(self._write_directory)

    @property
    def _write_directory(self) -> Path:
        if external_directory := self.collection_location.external_directory:
            return external_directory.with_name(f"{LABELS_DIRECTORY}-{self.features_version}")
        return self.collection_location.internal_directory.with_name(LABELS_DIRECTORY)
