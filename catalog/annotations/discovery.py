"""Find annotation files and match them to photographs."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from catalog.annotations.raster import RasterAnnotation
from catalog.annotations.shapes import ImageAnnotation
from catalog.annotations.tool_exports import (
    EXPORT_SUFFIXES,
    SUPPORTED_TOOLS,
    read_annotation_export,
)
from catalog.images.suffixes import IMAGE_SUFFIXES
from catalog.runtime.errors import UserError, format_list
from catalog.sources.directory import find_files, get_base_directory
from catalog.sources.name_variants import get_normalised_stem, normalise_path, strip_image_suffix

_AFFIXES = "masks?|seg|segmentation|alpha|matte|cut-?out|gt|roi(set)?"
_AFFIX_PATTERN = re.compile(rf"[-_. ]+({_AFFIXES})$|(?<![^/])({_AFFIXES})[-_. ]+(?=[^/]+$)")


def find_annotations(source: Path, warnings: list[str]) -> list[ImageAnnotation]:
    """Return the annotations in the file or directory `source`, appending to `warnings`.

    Raise UserError if `source` does not exist or contains none.
    """
    if not source.exists():
        raise UserError(f"There are no masks or annotations at {source}. Check the path.")
    root = get_base_directory(source)
    export_suffixes = (suffix[1:] for suffix in EXPORT_SUFFIXES)
    names, skipped = find_files(source, {*IMAGE_SUFFIXES, *export_suffixes})
    warnings += [f"The mask {file} is not used: {reason}." for file, reason in skipped]
    exports = [name for name in names if name.lower().endswith(EXPORT_SUFFIXES)]
    annotations: list[ImageAnnotation] = []
    for name in exports:
        annotations += read_annotation_export(root / name, name, warnings)
    if image_names := sorted(set(names) - set(exports)):
        # Annotation tools save their exports in the same directory as the photographs.
        annotated_stems = {get_normalised_stem(annotation.image_name) for annotation in annotations}
        if annotated_stems & set(map(get_normalised_stem, image_names)):
            warnings.append(f"The images in {source} are treated as photographs, not as masks.")
        else:
            annotations += [RasterAnnotation(root / name, name) for name in image_names]
    if not annotations:
        raise UserError(f"{source} has no masks or {SUPPORTED_TOOLS} export. Check the path.")
    return annotations


def match_annotations_to_photos(
    annotations: Sequence[ImageAnnotation], files: Sequence[str], warnings: list[str]
) -> dict[str, list[ImageAnnotation]]:
    """Return the annotations of each photograph in `files` that has any, sorted by file.

    Match by relative path, then by base name, ignoring suffixes and affixes such as "_mask". Skip
    export entries without shapes. Raise UserError if a match is ambiguous or nothing matches.
    """
    by_path, by_name = defaultdict(list), defaultdict(list)
    for file in files:
        for key in (normalise_path(file), strip_image_suffix(normalise_path(file))):
            by_path[key].append(file)
            by_name[key.rpartition("/")[2]].append(file)
    matches, unmatched_names = defaultdict(list), []
    for annotation in annotations:
        if not (annotation.shapes or isinstance(annotation, RasterAnnotation)):
            continue
        name = annotation.image_name
        stem = strip_image_suffix(normalise_path(name))
        keys = [stem, _AFFIX_PATTERN.sub("", stem)]
        keys = keys if isinstance(annotation, RasterAnnotation) else [normalise_path(name), *keys]
        keys += [key.partition("/")[2] for key in keys]
        candidates = [by_path[key] for key in keys]
        candidates += [by_name[key.rpartition("/")[2]] for key in keys]
        photographs = next(filter(None, candidates), [])
        if len(photographs) > 1:
            raise UserError(
                f"The mask {name} matches several photographs: {format_list(photographs)}. Name it "
                f"with the full relative path of one, as in {photographs[0]}.png."
            )
        if photographs:
            matches[photographs[0]].append(annotation)
        else:
            unmatched_names.append(name)
    if not matches:
        raise UserError(
            "No mask name matches a photograph: the masks are "
            f"{format_list(unmatched_names, 3) or 'empty'}, and the photographs are "
            f"{format_list(files, 3)}. Give each mask the name of its photograph."
        )
    if unmatched_names:
        warnings.append(f"Ignored masks that match no photograph: {format_list(unmatched_names)}.")
    return dict(sorted(matches.items()))


def find_masks(source: Path, files: Sequence[str]) -> tuple[dict[str, ImageAnnotation], list[str]]:
    """Return the mask in `source` of each photograph in `files` that has one, and warnings.

    Raise UserError if a photograph has more than one mask.
    """
    warnings: list[str] = []
    matches = match_annotations_to_photos(find_annotations(source, warnings), files, warnings)
    for file, (first, *others) in matches.items():
        if others:
            raise UserError(f"{file} has two masks, {first.path} and {others[0].path}. Remove one.")
    return {file: first for file, (first,) in matches.items()}, warnings
