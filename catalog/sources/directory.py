"""Find the image files in a directory, opening only those whose extension is inconclusive."""

import os
import re
from collections.abc import Callable, Collection, Container, Iterable
from functools import partial
from pathlib import Path

from catalog.images.codec import SUPPORTED_FORMATS
from catalog.images.formats.signatures import SIGNATURE_LENGTH, detect_format
from catalog.images.suffixes import (
    DEVELOPED_SUFFIXES,
    IMAGE_SUFFIXES,
    RAW_SUFFIXES,
    UNSUPPORTED_SUFFIX_REASONS,
)
from catalog.labels.items import SkippedFile
from catalog.runtime.errors import UserError, format_skipped_files
from catalog.runtime.urls import redact_urls
from catalog.sources.name_variants import normalise_path, strip_image_suffix

OUTPUT_MARKER = ".eyespot"
"""A file with this name marks a run or model directory, whose images are not inputs."""
SEGMENTS_MARKER = ".eyespot-segments"
"""A file with this name marks the output directory of `eyespot segment`."""
NON_UTF8_NAME_REASON = "its name is not valid UTF-8; rename it"
ContentSniffer = Callable[[str, str], tuple[bool, str]]
"""Maps (file name, suffix) to (whether its content is a usable image, a reason to skip or "")."""

_SYSTEM_DIRECTORIES = {"__macosx", "$recycle.bin", "system volume information", "@eadir"}
_FORMAT_DIRECTORIES = RAW_SUFFIXES | DEVELOPED_SUFFIXES
"""Camera import tools sort files into directories named after their format, such as RAW/."""
_SIDECAR_SUFFIXES = {"txt", "json", "xml", "xmp", "csv", "tsv", "cls", "npy", "parquet"}
"""Never opened, because there may be one such file per image."""
_MASK_SUFFIX = re.compile(r"[._-](mask|seg|segmentation)\.png$", re.IGNORECASE)
_MASK_REASON = "it is named as the mask of another image; rename it to include it"
_SUFFIX = re.compile(r"\.([a-z][a-z0-9]{0,3}|3fr|\w+_original|\w*download|\w+~)$", re.IGNORECASE)


def get_base_directory(root: Path) -> Path:
    """Return the directory that the names from `find_images(root)` are relative to."""
    return root.parent if root.is_file() else root


def find_images(root: Path) -> tuple[list[str], list[SkippedFile]]:
    """Return the sorted image names under `root`, a directory or file, and the skipped files.

    Raise UserError if there is no usable image.
    """
    skipped: list[SkippedFile] = []
    names = list_visible_files(root, skipped)
    files = select_files_by_type(names, IMAGE_SUFFIXES, make_content_sniffer(root), skipped)
    return finalise_image_list(str(root), files, skipped)


def find_files(root: Path, suffixes: Container[str]) -> tuple[list[str], list[SkippedFile]]:
    """Return the files with one of `suffixes` or images with no suffix, and the skipped files."""
    skipped: list[SkippedFile] = []
    names = _walk_directory(root, skipped)
    files = select_files_by_type(names, suffixes, make_content_sniffer(root), skipped)
    return files, sorted(skipped)


def list_visible_files(root: Path, skipped: list[SkippedFile]) -> list[str]:
    """Return the relative names of all visible files under the input directory `root`.

    Raise UserError if `root` does not exist or is the output of `eyespot segment`.
    """
    if not os.path.exists(root):  # noqa: PTH110, because Path.exists raises on an overlong name
        location = escape_file_name(redact_urls(str(root)))
        raise UserError(f"There is no directory or image at {location}. Check the path.")
    if (root / SEGMENTS_MARKER).exists():
        raise UserError(f"{root} contains masks and segmented images. Pass {root / 'images'}.")
    return _walk_directory(root, skipped)


def filter_visible_files(names: Collection[str]) -> list[str]:
    """Remove hidden files and Eyespot's output directories from a recursive listing."""
    markers = (f"/{OUTPUT_MARKER}", f"/{SEGMENTS_MARKER}")
    prefixes = tuple(name.rpartition("/")[0] + "/" for name in names if name.endswith(markers))
    return [name for name in names if not (is_hidden(name) or name.startswith(prefixes))]


def is_hidden(name: str) -> bool:
    """Return whether any component of the path starts with a dot or is a system directory."""
    return any(part[:1] == "." or part.lower() in _SYSTEM_DIRECTORIES for part in name.split("/"))


def select_files_by_type(
    names: Iterable[str],
    suffixes: Container[str],
    sniff_content: ContentSniffer,
    skipped: list[SkippedFile],
) -> list[str]:
    """Return the sorted `names` that have one of `suffixes` or that `sniff_content` accepts.

    Unusable images are appended to `skipped`.
    """
    files = []
    for name in names:
        suffix = _get_suffix(name)
        is_selected, reason = suffix in suffixes, UNSUPPORTED_SUFFIX_REASONS.get(suffix, "")
        if not (is_selected or reason or suffix in _SIDECAR_SUFFIXES):
            is_selected, reason = sniff_content(name, suffix)
        if is_selected and escape_file_name(name) != name:
            reason = NON_UTF8_NAME_REASON
        if reason:
            skipped.append(SkippedFile(escape_file_name(name), reason))
        elif is_selected:
            files.append(name)
    return sorted(files)


def finalise_image_list(
    location: str, files: list[str], skipped: list[SkippedFile]
) -> tuple[list[str], list[SkippedFile]]:
    """Return `files` without masks and duplicate raws, and sorted `skipped`.

    Raise UserError if `files` is empty.
    """
    if not files:
        raise UserError(
            f"Found no images in {escape_file_name(location)}. Pass a directory of "
            f"{SUPPORTED_FORMATS} files."
            + (f" Skipped: {format_skipped_files(sorted(skipped))}." if skipped else "")
        )
    if masks := find_mask_names(files):
        skipped += [SkippedFile(mask, _MASK_REASON) for mask in masks]
        files = [file for file in files if file not in masks]
    return _drop_duplicate_raws(files, skipped), sorted(skipped)


def find_mask_names(files: Collection[str]) -> set[str]:
    """Return the `files` that are named as another's mask, such as a_mask.png beside a.jpg."""
    candidates = [file for file in files if file[-4:].lower() == ".png"]
    if not (matches := [*filter(None, map(_MASK_SUFFIX.search, candidates))]):
        return set()
    stems = {file.rpartition(".")[0] for file in files}
    return {match.string for match in matches if match.string[: match.start()] in stems}


def make_content_sniffer(root: Path) -> ContentSniffer:
    """Return a function that detects images under `root` by their first bytes."""
    return partial(_sniff_local_file, get_base_directory(root))


def _get_suffix(name: str) -> str:
    """Return the lower-case extension, or "" if it is implausible, as in H.erato_12."""
    match = _SUFFIX.search(name)
    return match[1].lower() if match else ""


def _sniff_local_file(directory: Path, name: str, suffix: str) -> tuple[bool, str]:
    """Return (is usable image, reason to skip). An image with an unrelated suffix is skipped."""
    path = directory / name
    try:
        with path.open("rb") as file:
            image_format = detect_format(file.read(SIGNATURE_LENGTH))
    except OSError as error:
        if path.is_symlink() and not os.path.exists(path):  # noqa: PTH110, as above
            return False, f"it is a broken link to {escape_file_name(str(path.readlink()))}"
        return False, str(error.strerror).lower()
    if image_format and suffix:
        # Typically a backup, a partial download or a video's thumbnail.
        return False, f"it is {image_format.name} but ends in .{suffix}; rename it to include it"
    return bool(image_format), ""


def _drop_duplicate_raws(files: list[str], skipped: list[SkippedFile]) -> list[str]:
    """Move a raw file to `skipped` if the same shot exists in another file.

    Developed formats such as JPEG take precedence, because they decode much faster.
    """
    if not (raw_files := [file for file in files if _get_suffix(file) in RAW_SUFFIXES]):
        return files

    def get_shot_key(file: str) -> tuple[str, ...]:
        *directories, name = normalise_path(file).split("/")
        parts = (part for part in directories if part.rstrip("s") not in _FORMAT_DIRECTORIES)
        return *parts, strip_image_suffix(name)

    by_shot = {
        get_shot_key(file): file for file in files if _get_suffix(file) in DEVELOPED_SUFFIXES
    }
    duplicates = {
        raw: file
        for raw in raw_files
        if (file := by_shot.setdefault(get_shot_key(raw), raw)) != raw
    }
    reason = "it is the same shot as {}, which is read instead; move that file to use this one"
    skipped += [SkippedFile(raw, reason.format(file)) for raw, file in duplicates.items()]
    return [file for file in files if file not in duplicates]


def find_photos(
    images: Path, masks: Path | None, output_path: Path | None = None
) -> tuple[list[str], list[SkippedFile]]:
    """Return `find_images(images)`, excluding `masks` and `output_path` if they are inside it."""
    return exclude_masks_and_output(images, find_images(images), masks, output_path)


def exclude_masks_and_output(
    images: Path,
    scan_result: tuple[list[str], list[SkippedFile]],
    masks: Path | None,
    output_path: Path | None = None,
) -> tuple[list[str], list[SkippedFile]]:
    """Filter `scan_result`, the (files, skipped) of `images`, to those outside the two paths.

    Raise UserError if no file remains, or if `masks` is `images` and has no JSON annotations.
    """
    files, skipped = scan_result
    root = get_base_directory(images).resolve()
    if masks and masks.resolve() == images.resolve() and not find_files(masks, {"json"})[0]:
        raise UserError(f"{masks} is passed as both photographs and masks. Move the masks out.")
    excluded_paths = [
        path.resolve().relative_to(root)
        for path in (masks, output_path)
        if path and root in path.resolve().parents
    ]

    def is_included(file: str) -> bool:
        return not any(Path(file).is_relative_to(path) for path in excluded_paths)

    if not (files := list(filter(is_included, files))):
        raise UserError(f"{images} contains masks or output but no photographs. Check the path.")
    return files, [entry for entry in skipped if is_included(entry.file)]


def _walk_directory(root: Path, skipped: list[SkippedFile]) -> list[str]:
    """Return the relative names of all visible files, adding unreadable directories to `skipped`.

    Symbolic links are followed last, so a directory is listed once, under its real name.
    """
    if root.is_file():
        return [root.name]
    names = []
    prefix_by_target: dict[Path, str] = {}
    pending_directories = [""]
    pending_links: list[str] = []
    while pending_directories or pending_links:
        prefix = pending_directories.pop() if pending_directories else pending_links.pop()
        directory = root / prefix
        try:
            first_prefix = prefix_by_target.setdefault(directory.resolve(), prefix)
            if first_prefix != prefix:
                target = escape_file_name(first_prefix) or "the root directory"
                reason = f"it links to {target}, which is read only once"
                skipped.append(SkippedFile(escape_file_name(prefix), reason))
                continue
            with os.scandir(directory) as scan:
                entries = sorted(scan, key=lambda entry: entry.name, reverse=True)
        except OSError as error:
            reason = str(error.strerror).lower()
            skipped.append(SkippedFile(escape_file_name(prefix) or "./", reason))
            continue
        if prefix and any(entry.name in (OUTPUT_MARKER, SEGMENTS_MARKER) for entry in entries):
            continue
        for entry in entries:
            if is_hidden(entry.name):
                continue
            if entry.is_symlink() and os.path.isdir(entry):  # noqa: PTH112, as above
                pending_links.append(f"{prefix}{entry.name}/")
            elif entry.is_dir(follow_symlinks=False):
                pending_directories.append(f"{prefix}{entry.name}/")
            elif entry.is_symlink() or entry.is_file():
                # A broken link is listed, so that opening it reports the reason.
                names.append(prefix + entry.name)
    return names


def escape_file_name(name: str) -> str:
    """Return `name` with non-UTF-8 bytes backslash-escaped, so that it can be printed."""
    return os.fsencode(name).decode("utf-8", "backslashreplace")
