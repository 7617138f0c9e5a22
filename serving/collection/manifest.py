"""Write a directory's manifest, and verify the directory against its checksums."""

import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel

from catalog.labels.label_matrix import LabelColumn
from catalog.runtime.errors import UserError
from serving.collection.checksums import compute_checksum

MANIFEST_FILE = "manifest.json"
_DIGEST_PATTERN = re.compile(rb'\{"digest": "([^"]*)",')
"""Matches a manifest's first field, the SHA-256 of the bytes after it. Older manifests lack it."""
_RECOVERY_HINT = (
    "Copy the model directory again, "
    "or delete it from its run directory and repeat the fit, which reuses the training."
)


class ChecksumManifest(BaseModel, frozen=True):
    """A directory's metadata, with a checksum for each of its files."""

    format: int
    """The format version. Each subclass sets the default to the newest version that it reads."""
    checksums: dict[str, str]


def compute_checksums(directory: Path) -> dict[str, str]:
    """Return the checksum of every file under `directory`, by relative POSIX path."""
    files = sorted(path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): compute_checksum(path) for path in files}


def encode_manifest(manifest: ChecksumManifest, indent: int | None = None) -> bytes:
    """Return `manifest` as JSON that starts with a digest of the remainder."""
    body = manifest.model_dump_json(indent=indent).encode().removeprefix(b"{")
    return f'{{"digest": "{hashlib.sha256(body).hexdigest()}",'.encode() + body


def write_manifest(directory: Path, manifest: ChecksumManifest) -> None:
    (directory / MANIFEST_FILE).write_bytes(encode_manifest(manifest, indent=1))


def verify_manifest[Manifest: ChecksumManifest](
    directory: Path, manifest_type: type[Manifest], recovery_hint: str = _RECOVERY_HINT
) -> Manifest:
    """Return `read_manifest`'s result. Raise UserError if a listed file is missing or damaged."""
    manifest = read_manifest(directory, manifest_type, recovery_hint)
    for name, checksum in manifest.checksums.items():
        if not (directory / name).is_file() or compute_checksum(directory / name) != checksum:
            raise make_corruption_error(directory / name, recovery_hint)
    return manifest


def read_manifest[Manifest: ChecksumManifest](
    directory: Path, manifest_type: type[Manifest], recovery_hint: str = _RECOVERY_HINT
) -> Manifest:
    """Return the manifest of `directory` without verifying its checksums.

    Raise UserError if its format is too new, or with `recovery_hint` if it is missing or invalid.
    """
    path, max_format = directory / MANIFEST_FILE, manifest_type.model_fields["format"].default
    try:
        fields = json.loads(data := path.read_bytes())
        if fields["format"] > max_format:
            raise UserError(
                f"{directory} has format {fields['format']}, but this version of Eyespot reads "
                f"formats up to {max_format}. Upgrade Eyespot."
            )
        match = _DIGEST_PATTERN.match(data)
        if match and hashlib.sha256(data[match.end() :]).hexdigest() != match[1].decode():
            raise make_corruption_error(path, recovery_hint)
        return manifest_type.model_validate(fields)
    except (OSError, ValueError, KeyError, TypeError):
        raise make_corruption_error(path, recovery_hint) from None


def make_corruption_error(path: Path, recovery_hint: str = _RECOVERY_HINT) -> UserError:
    return UserError(f"{path} is missing or damaged. {recovery_hint}")


def check_label_count(directory: Path, columns: Sequence[LabelColumn], class_count: int) -> None:
    """Raise UserError unless `columns`, from the manifest of `directory`, has that many labels."""
    if sum(len(column.labels) for column in columns) != class_count:
        raise make_corruption_error(directory / MANIFEST_FILE)


def get_manifest_mtime(directory: Path) -> int | None:
    """Return the manifest's mtime in ns, which changes if `directory` is replaced, or None."""
    try:
        return (directory / MANIFEST_FILE).stat().st_mtime_ns
    except (OSError, ValueError):
        return None
