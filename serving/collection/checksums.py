"""Compute file checksums, with an on-disk cache for large files."""

from contextlib import suppress
from pathlib import Path

from catalog.runtime.atomic import write_text
from catalog.runtime.cache import get_cache_directory
from catalog.runtime.output_lock import compute_file_digest

MIN_CACHED_FILE_BYTES = 2**26


def compute_checksum(path: Path) -> str:
    """Return the digest of the file at `path`, cached if it has at least MIN_CACHED_FILE_BYTES.

    The cache is keyed by inode and ctime. Users cannot set either, and any write, copy or restored
    mtime changes one of them.
    """
    file_stat = path.stat()
    if file_stat.st_size < MIN_CACHED_FILE_BYTES:
        return compute_file_digest(path)
    cache_path = get_cache_directory() / "checksums" / f"{file_stat.st_dev}-{file_stat.st_ino}"
    signature = f"{file_stat.st_size} {file_stat.st_mtime_ns} {file_stat.st_ctime_ns}"
    with suppress(OSError, ValueError):
        cached_signature, digest = cache_path.read_text().split("\n")
        if cached_signature == signature:
            return digest
    digest = compute_file_digest(path)
    with suppress(OSError):
        write_text(cache_path, f"{signature}\n{digest}")
    return digest
