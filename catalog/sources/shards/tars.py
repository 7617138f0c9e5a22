"""Read WebDataset shards: tars of images whose labels are in sidecar files with the same stem."""

import gzip
import json
import lzma
import re
import tarfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from typing import IO

import pyarrow as pa

from catalog.images.codec import MAX_IMAGE_BYTES, TOO_LARGE_REASON
from catalog.images.suffixes import IMAGE_SUFFIXES, UNSUPPORTED_SUFFIX_REASONS
from catalog.labels.items import SkippedFile
from catalog.labels.json_records import collect_column_names
from catalog.runtime.errors import format_list
from catalog.sources.directory import (
    NON_UTF8_NAME_REASON,
    escape_file_name,
    find_mask_names,
    is_hidden,
)
from catalog.sources.shards.scan import ENTRY_SCHEMA, ShardScan, sanitise_member_path
from catalog.sources.shards.sidecars import (
    MAX_SIDECAR_BYTES,
    OPENERS,
    SIDECAR_PATTERN,
    SidecarIndex,
)
from catalog.sources.source import ImageEntry

SUFFIXES = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
MAX_SAMPLE_SUFFIXES = 5
"""With more distinct suffixes than this, dots belong to the names and do not delimit samples."""
_CORRUPTION_ERRORS = (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError)


def scan_shard(stream: IO[bytes], shard_name: str) -> ShardScan:
    """Read the tar's headers and sidecars, but not its images.

    If the tar is damaged, the images before the damage are returned. Raise UserError if repeated
    names make the labels ambiguous.
    """
    byte_ranges: dict[str, tuple[int, int]] = {}
    sidecars, ignored_suffixes = SidecarIndex(shard_name), set()
    member_counts: Counter[str] = Counter()
    skipped: list[SkippedFile] = []
    single_channel_pngs: list[str] = []
    tar_stream = _open_decompressed(stream, shard_name)
    try:
        for member in _iter_members(tar_stream):
            name = sanitise_member_path(member.name)
            suffix = name.rpartition(".")[2].lower()
            if member.isdir() or is_hidden(name):
                continue
            if (match := SIDECAR_PATTERN.fullmatch(name)) and member.isfile():
                reason = sidecars.add_member(match, _read_sidecar(tar_stream, member))
            elif suffix not in IMAGE_SUFFIXES:
                if not (reason := UNSUPPORTED_SUFFIX_REASONS.get(suffix, "")) and suffix.isalnum():
                    ignored_suffixes.add(f".{suffix}" if "." in name else suffix)
            else:
                member_counts[name] += 1
                if not (reason := _get_skip_reason(member, name in byte_ranges)):
                    byte_ranges[name] = member.offset_data, member.size
                    if suffix == "png" and _is_single_channel_png(tar_stream, member):
                        single_channel_pngs.append(name)
            if reason:
                skipped.append(SkippedFile(f"{shard_name}/{escape_file_name(name)}", reason))
    except _CORRUPTION_ERRORS:
        reason = f"it is damaged or truncated after {len(byte_ranges):,} images; copy it again"
        skipped.append(SkippedFile(shard_name, reason))
    warnings: list[str] = []
    # Pascal VOC's convention: the mask of 0001.jpg is the greyscale or palette image 0001.png.
    masks = find_mask_names(byte_ranges) | {
        name
        for name in single_channel_pngs
        if any(name[:-3] + suffix in byte_ranges for suffix in ("jpg", "jpeg", "JPG"))
    }
    if masks:
        warnings.append("Ignored the images that are masks of other images in their samples.")
    for name in masks:
        del byte_ranges[name], member_counts[name]
    suffixes = {name.rpartition("/")[2].partition(".")[2] for name in byte_ranges}
    sample_keys = {re.sub(r"\.[^/]*$", "", name) for name in byte_ranges}
    if len(sample_keys) < len(byte_ranges) and len(suffixes) <= MAX_SAMPLE_SUFFIXES:
        warnings.append(
            f"Samples contain several images ({format_list(sorted(suffixes))}), and each is read "
            "as a photograph."
        )
    if ignored_suffixes:
        warnings.append(
            "Ignored tar members that are neither images nor .cls, .json or .txt sidecars: "
            f"{format_list(sorted(ignored_suffixes))}."
        )
    rows = sidecars.build_records(byte_ranges, member_counts, warnings)
    labels = {
        header: pa.array([_format_value(row.get(header)) for row in rows], pa.string())
        for header in collect_column_names(rows, warnings)
    }
    offsets, sizes = ([byte_range[i] for byte_range in byte_ranges.values()] for i in range(2))
    entries = pa.table([[*byte_ranges], offsets, sizes], ENTRY_SCHEMA)
    return ShardScan(entries, labels, skipped, warnings, 1 if tar_stream is stream else len(rows))


def read_images(
    stream: IO[bytes], shard_name: str, entries: Iterable[ImageEntry]
) -> Iterator[bytes | str]:
    """Yield each entry's image bytes, or the reason it is unreadable."""
    tar_stream = _open_decompressed(stream, shard_name)
    for entry in entries:
        try:
            tar_stream.seek(entry.offset)
            data = tar_stream.read(entry.size)
        except _CORRUPTION_ERRORS:
            data = None
        yield data if data is not None and len(data) == entry.size else f"{shard_name} is truncated"


def _open_decompressed(stream: IO[bytes], shard_name: str) -> IO[bytes]:
    opener = OPENERS.get(shard_name.lower().rpartition(".")[2])
    return opener(stream) if opener else stream


def _iter_members(stream: IO[bytes]) -> Iterator[tarfile.TarInfo]:
    """Yield the members, then raise ReadError unless zeros, and only zeros, follow them.

    `tarfile` mistakes a damaged header for the end marker, which is two blocks of zeros.
    """
    with tarfile.open(fileobj=stream, mode="r:") as archive:
        yield from archive
    blocks = iter(partial(stream.read, 2**16), b"")
    if not (first_block := next(blocks, b"")) or any(first_block) or any(map(any, blocks)):
        raise tarfile.ReadError


def _get_skip_reason(member: tarfile.TarInfo, is_duplicate: bool) -> str:
    """Return why an image member is unusable, or ""."""
    if not member.isfile() or member.issparse():
        return "it is a link or a sparse file; store the image as a regular file"
    if escape_file_name(member.name) != member.name:
        return NON_UTF8_NAME_REASON
    if is_duplicate:
        return "an earlier image in the tar has the same name"
    return TOO_LARGE_REASON if member.size > MAX_IMAGE_BYTES else ""


def _is_single_channel_png(stream: IO[bytes], member: tarfile.TarInfo) -> bool:
    """Return whether the colour type in the IHDR chunk of `member` is greyscale or palette."""
    return stream.read(min(member.size, 26))[25:] in (b"\0", b"\3")


def _read_sidecar(stream: IO[bytes], member: tarfile.TarInfo) -> bytes:
    """Return up to MAX_SIDECAR_BYTES + 1 bytes of `member`. Raise ReadError if it is truncated."""
    size = min(member.size, MAX_SIDECAR_BYTES + 1)
    if len(data := stream.read(size)) < size:
        raise tarfile.ReadError
    return data


def _format_value(value: object) -> str | None:
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False)
    return None if value is None else str(value)
