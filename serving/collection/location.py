"""Choose where a collection is read and written: the model directory or an external one."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

from catalog.runtime.errors import UserError
from catalog.runtime.output_lock import check_output_directory
from serving.collection.versions import CURRENT_VERSION_FILE, read_current_version

COLLECTION_MARKER_FILE = ".eyespot-collection"


@dataclass(frozen=True)
class CollectionLocation:
    """The directories of a model's collection. An external directory is copy-on-write."""

    internal_directory: Path
    """The collection inside the model directory."""
    external_directory: Path | None = None
    """This model's subdirectory of --collection. Vectors are not comparable between models."""
    read_only: bool = False

    def validate_external_directory(self) -> None:
        """Raise UserError if --collection holds unrelated files, and log `mismatch_warning`."""
        if not self.external_directory:
            return
        parent = self.external_directory.parent
        check_output_directory(parent, COLLECTION_MARKER_FILE, "`eyespot index`", "--collection")
        if self.mismatch_warning:
            logging.getLogger(__name__).warning("%s", self.mismatch_warning)

    @property
    def mismatch_warning(self) -> str:
        """A warning if --collection holds collections only for other models; otherwise ""."""
        if not self.external_directory or self.active_directory != self.internal_directory:
            return ""
        if not any(self.external_directory.parent.glob(f"*/{CURRENT_VERSION_FILE}")):
            return ""
        return (
            "The --collection directory holds collections only for other models, so this model "
            "uses the items stored with it. Repeat your edits for this model with `eyespot index`."
        )

    @property
    def active_directory(self) -> Path:
        """The directory to read: the internal one until an edit is written to the external one."""
        if self.external_directory and (self.external_directory / CURRENT_VERSION_FILE).exists():
            return self.external_directory
        return self.internal_directory

    def find_latest_version_directory(self) -> Path:
        directory = self.active_directory
        return directory / str(read_current_version(directory))

    @property
    def is_writable(self) -> bool:
        return bool(self.external_directory) or (
            not self.read_only and os.access(self.internal_directory, os.W_OK)
        )

    def require_writable(self) -> None:
        """Raise UserError if edits cannot be written."""
        if not self.is_writable:
            directory = self.internal_directory.parent
            subject = "A registered model" if self.read_only else f"The model in {directory}"
            raise UserError(
                f"{subject} is read-only. To store edits in another directory, pass "
                "--collection DIR, both now and when you search or serve the model."
            )

    def ensure_write_directory(self) -> Path:
        """Return the directory for edits, creating it if needed. Raise UserError if read-only."""
        self.require_writable()
        if not self.external_directory:
            return self.internal_directory
        self.external_directory.parent.mkdir(parents=True, exist_ok=True)
        (self.external_directory.parent / COLLECTION_MARKER_FILE).touch()
        self.external_directory.mkdir(exist_ok=True)
        return self.external_directory
