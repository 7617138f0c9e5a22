"""List and read the files at a URL or pattern through fsspec, with credential-free errors."""

import glob
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from braceexpand import braceexpand

from catalog.runtime.errors import UserError, get_first_line
from catalog.runtime.parallel import Lazy
from catalog.runtime.resources import map_threaded
from catalog.runtime.urls import is_url, parse_url_credentials, redact_credentials, redact_urls

MAX_CONCURRENT_REQUESTS = 16
"""Requests run concurrently because an object store has high latency, even for small files."""
READ_BLOCK_BYTES = 2**22
MAX_BRACE_EXPANSIONS = 1_000_000
_BRACE_RANGE_PATTERN = re.compile(r"\{(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?\}")
GLOB_CHARACTERS = re.compile(r"[*?\[{]")
_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "LastModified", "Last-Modified", "created")
_CREDENTIALS_HINT = (
    "Check the credentials, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, which every node "
    "of a cluster needs. For a public bucket, set FSSPEC_S3_ANON=true."
)


class FileSignature(NamedTuple):
    """A file's size and its ETag or modification time, for detecting changes."""

    size: int | None
    version: str

    @classmethod
    def from_file_info(cls, file_info: dict[str, Any]) -> "FileSignature":
        """Build a signature from the result of fsspec's `info`."""
        version = next(filter(None, map(file_info.get, _VERSION_KEYS)), "")
        return cls(file_info["size"], str(version))


class FileStorage:
    """The files at a location, named relative to `root`: the directory above its first wildcard."""

    def __init__(self, location: str, directory: Path | None = None) -> None:
        """Connect to `location`. For a local path without a pattern, `directory` sets `root`."""
        self._location, self.name = location, redact_urls(location)
        self.is_local = not is_url(location)
        absolute_location = str(Path(location).absolute()) if self.is_local else location
        self._connection = Lazy(_open_filesystem, absolute_location)
        with self.translate_errors():
            path = self._connection.value[1]
        self._is_http = path.startswith(("http://", "https://"))
        self._path, separator, query = path.partition("?") if self._is_http else (path, "", "")
        self._query = separator + query
        # Glob characters in the working directory's path are literal.
        working_directory = f"{Path.cwd().as_posix()}/" if self.is_local else ""
        self._literal_prefix = working_directory if self._path.startswith(working_directory) else ""
        parent = (self._literal_prefix + GLOB_CHARACTERS.split(self._pattern)[0]).rpartition("/")[0]
        self.root = str(directory.absolute()) if directory else parent

    @property
    def _filesystem(self) -> Any:
        return self._connection.value[0]

    @property
    def _pattern(self) -> str:
        return self._path.removeprefix(self._literal_prefix)

    @property
    def relative_path(self) -> str:
        """The location itself, relative to `root`."""
        return self._strip_root(self._path)

    def list_files(self, is_file: bool) -> dict[str, FileSignature]:
        """Return the signature of every file at the location. Raise UserError if there is none.

        With `is_file`, the location names files, so no directory listing is requested. Otherwise a
        location without a pattern is a directory, and becomes `root`.
        """
        signatures = self._list_matches(is_file)
        if not signatures and "[" in self._pattern:
            # Brackets that match nothing as a glob are literal characters of the path.
            self._literal_prefix, self.root = self._path, self._path.rpartition("/")[0]
            signatures = self._list_matches(is_file)
        if not signatures:
            hint = " To include subdirectories, end it with /**." if "*" in self._pattern else ""
            raise UserError(f"There is nothing at {self.name}. Check the path.{hint}")
        return signatures

    def _list_matches(self, is_file: bool) -> dict[str, FileSignature]:
        if not (is_file or GLOB_CHARACTERS.search(self._pattern)):
            self.root = self._path.rstrip("/")
        patterns = self._expand_braces()
        listings = map_threaded(
            lambda pattern: self._list_pattern(pattern, is_file), patterns, MAX_CONCURRENT_REQUESTS
        )
        return {file: signature for listing in listings for file, signature in listing.items()}

    def _expand_braces(self) -> list[str]:
        too_many_files = UserError(
            f"{self.name} expands to over {MAX_BRACE_EXPANSIONS:,} files. Pass their directory."
        )
        try:
            # braceexpand stores each range in memory before it yields the first path.
            for first, last, step in _BRACE_RANGE_PATTERN.findall(self._pattern):
                if abs(int(last) - int(first)) > MAX_BRACE_EXPANSIONS * (int(step or 1) or 1):
                    raise too_many_files
            paths = [*islice(braceexpand(self._pattern, escape=False), MAX_BRACE_EXPANSIONS + 1)]
        except (ValueError, RecursionError):
            raise UserError(f"{self.name} has an unpaired brace. Write {{000..099}}.") from None
        if len(paths) > MAX_BRACE_EXPANSIONS:
            raise too_many_files
        return paths

    def _list_pattern(self, pattern: str, is_file: bool) -> dict[str, FileSignature]:
        """List one brace expansion: a glob, a file or a directory."""
        path, is_glob = self._literal_prefix + pattern, bool(GLOB_CHARACTERS.search(pattern))
        if self._is_http and (is_glob or not is_file):
            raise UserError(
                f"HTTP cannot list {self.name}. Name the files, as in shard-{{000..099}}.tar."
            )
        with self.translate_errors(self._strip_root(path)):
            if is_glob:
                infos = self._filesystem.glob(
                    glob.escape(self._literal_prefix) + pattern, detail=True
                )
            elif is_file:
                infos = {path: self._filesystem.info(path + self._query)}
            else:
                infos = self._filesystem.find(path, detail=True)
        if not (infos or is_glob or path == self._path):
            location = self.format_location(self._strip_root(path))
            raise UserError(f"There is nothing at {location}. Check the path.")
        if self.root in infos:
            self.root = self.root.rpartition("/")[0]
        return {
            self._strip_root(file_path): FileSignature.from_file_info(file_info)
            for file_path, file_info in infos.items()
            if file_info["type"] != "directory" and not file_path.endswith("/")
        }

    def _strip_root(self, path: str) -> str:
        return path.removeprefix(self.root).removeprefix("/")

    def _get_full_path(self, file: str) -> str:
        return (f"{self.root}/{file}" if self.root or self._path[:1] == "/" else file) + self._query

    def format_location(self, file: str) -> str:
        """Return the path or URL of `file` without credentials, for messages."""
        url = self._filesystem.unstrip_protocol(self._get_full_path(file))
        return redact_urls(url).removeprefix("file://")

    def get_signature(self, file: str) -> FileSignature:
        with self.translate_errors(file):
            return FileSignature.from_file_info(self._filesystem.info(self._get_full_path(file)))

    def read_bytes(self, file: str, length: int | None = None) -> bytes | None:
        """Return the first `length` bytes of `file`, or all. Return None if it does not exist."""
        with self.translate_errors(file):
            try:
                return self._filesystem.cat_file(self._get_full_path(file), end=length)
            except FileNotFoundError:
                return None

    @contextmanager
    def open_file(
        self, file: str, expected_signature: FileSignature | None = None
    ) -> Iterator[BinaryIO]:
        """Open `file` for binary reading.

        Raise UserError if it differs from `expected_signature`, since saved offsets would be stale.
        """
        with self.translate_errors(file):
            if expected_signature and self.get_signature(file) != expected_signature:
                raise UserError(
                    f"{self.format_location(file)} changed after it was listed. Repeat the command."
                )
            path = self._get_full_path(file)
            with self._filesystem.open(path, "rb", block_size=READ_BLOCK_BYTES) as stream:
                yield stream

    @contextmanager
    def translate_errors(self, file: str = "") -> Iterator[None]:
        """Convert storage errors to a UserError about `file`, or else about the location."""
        try:
            yield
        except (UserError, MemoryError):
            raise
        except Exception as error:
            # Each storage client raises its own exception types.
            location = self.format_location(file) if file else self.name
            raise self._to_user_error(error, location) from None

    def _to_user_error(self, error: BaseException, location: str) -> UserError:
        # fsspec reports every HTTP failure as FileNotFoundError, with the real error as its cause.
        if isinstance(error, FileNotFoundError) and location.startswith("http"):
            error = error.__cause__ or error
        detail = redact_credentials(get_first_line(error), self._location).rstrip(".")
        detail = detail or type(error).__name__
        status = getattr(error, "status", 0)
        is_refused = status in (401, 403) or "credentials" in detail.lower()
        if isinstance(error, FileNotFoundError) or status == 404:
            return UserError(f"There is nothing at {location}. Check the path.")
        if isinstance(error, ImportError) or "Protocol not known" in detail:
            return UserError(f"Cannot open {location}: {detail}. Check the scheme and its package.")
        if self.is_local:
            return UserError(f"Cannot read {location}: {detail}. Check the file.")
        if is_refused or isinstance(error, PermissionError):
            return UserError(f"Access to {location} was refused: {detail}. {_CREDENTIALS_HINT}")
        if "range requests" in detail:
            return UserError(
                f"{location} does not support range requests. Prefix the URL with simplecache::."
            )
        return UserError(
            f"Cannot read {location}: {detail}. Check the URL and the connection, and repeat the "
            "command."
        )


def _open_filesystem(location: str) -> tuple[Any, str]:
    """Return (filesystem, path), uncached so that credentials and listings are never stale."""
    import fsspec

    options: dict[str, Any] = {"skip_instance_cache": True, "use_listings_cache": False}
    key, secret = parse_url_credentials(location)
    if secret and (s3_match := re.match(r"(\w+::)*(s3a?)://", location)):
        location, credentials = redact_urls(location), {"key": key, "secret": secret}
        options |= {s3_match[2]: credentials} if s3_match[1] else credentials
    return fsspec.url_to_fs(location, **options)
