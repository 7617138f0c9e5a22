"""Read the exports of annotation tools: LabelMe, VIA, COCO, CVAT and ImageJ."""

import json
import lzma
import math
import struct
import zipfile
import zlib
from base64 import b64decode
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from roifile import ImagejRoi

from catalog.annotations.imagej import parse_roi
from catalog.annotations.run_length import decode_rle, parse_integer
from catalog.annotations.shapes import (
    AnnotationShape,
    ImageAnnotation,
    make_bitmap_shape,
    make_box_shape,
    make_ellipse_shape,
    make_polygon_shape,
    make_rle_shape,
)
from catalog.images.codec import Photo
from catalog.images.frames import FrameSize
from catalog.labels.text import normalise_text, read_text_file
from catalog.runtime.errors import UserError, format_list

EXPORT_SUFFIXES = (".json", ".xml", ".roi", ".zip")
MAX_EXPORT_BYTES = 2**28
SUPPORTED_TOOLS = "LabelMe, VIA, COCO, CVAT or ImageJ"
_DIRECTORY_ENTRY_SIGNATURE = b"PK\x01\x02"
_IGNORE_LABEL = "__ignore__"
"""LabelMe's label for pixels that belong to no class."""
ParsedImageShapes = tuple[str, FrameSize | None, list[AnnotationShape | str]]
"""An image's name, size and shapes. A shape with no area is represented by its type name."""


def read_annotation_export(
    path: Path, relative_path: str, warnings: list[str]
) -> list[ImageAnnotation]:
    """Return one annotation per image in the export at `path`, appending to `warnings`.

    `relative_path` is its path within the user's directory; for LabelMe and ImageJ it identifies
    the image. Raise UserError if the file is malformed or exceeds MAX_EXPORT_BYTES.
    """
    if path.stat().st_size > MAX_EXPORT_BYTES:
        raise UserError(
            f"{path} exceeds the limit of {MAX_EXPORT_BYTES >> 20} MiB. Export fewer images."
        )
    try:
        with np.errstate(all="ignore"):  # Non-finite vertices are rejected on rasterisation.
            parsed_images = list(_parse_export(path, relative_path.removesuffix(path.suffix)))
    except zipfile.BadZipFile as error:
        raise UserError(f"{path} is a corrupt ZIP archive: {error}. Export it again.") from None
    except (
        *(ValueError, LookupError, TypeError, AttributeError, RuntimeError, OverflowError),
        *(ElementTree.ParseError, struct.error, OSError),
    ) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else error
        raise UserError(f"Cannot read {path} as a {SUPPORTED_TOOLS} export: {reason}.") from None
    all_shapes = (shape for *_, shapes in parsed_images for shape in shapes)
    if ignored_types := sorted({shape for shape in all_shapes if isinstance(shape, str)}):
        warnings.append(f"{path.name}: ignored shapes with no area: {format_list(ignored_types)}.")
    annotations = []
    for image_name, frame, shapes in parsed_images:
        regions = [shape for shape in shapes if isinstance(shape, AnnotationShape)]
        regions = [region._replace(name=normalise_text(region.name)) for region in regions]
        regions = [region for region in regions if region.name != _IGNORE_LABEL]
        annotations.append(ImageAnnotation(path, image_name, regions, frame))
    return annotations


def _parse_export(path: Path, stem: str) -> Iterator[ParsedImageShapes]:
    """Dispatch on the format of `path`. `stem` is its relative path without the suffix."""
    match path.suffix.lower():
        case ".xml":
            return _parse_cvat(ElementTree.parse(path).getroot())
        case ".json":
            document = json.loads(read_text_file(path))
            if "shapes" in document:
                return _parse_labelme(document, stem)
            return _parse_coco(document) if "annotations" in document else _parse_via(document)
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            _check_archive(archive)
            if "annotations.xml" in archive.namelist():
                return _parse_cvat(ElementTree.fromstring(archive.read("annotations.xml")))
    rois = ImagejRoi.fromfile(path)
    return iter([(stem, None, [*map(parse_roi, rois if isinstance(rois, list) else [rois])])])


def _check_archive(archive: zipfile.ZipFile) -> None:
    """Raise BadZipFile if `archive` is corrupt, or ValueError if it exceeds MAX_EXPORT_BYTES."""
    members = archive.infolist()
    if sum(member.file_size for member in members) > MAX_EXPORT_BYTES:
        raise ValueError(f"it decompresses to more than {MAX_EXPORT_BYTES >> 20} MiB")
    # With a corrupt field length, zipfile silently reads later entries as part of that field.
    if any(_DIRECTORY_ENTRY_SIGNATURE in member.comment + member.extra for member in members):
        raise zipfile.BadZipFile("its central directory has overlapping entries")
    try:
        member_name = archive.testzip()
    except (zlib.error, lzma.LZMAError, EOFError, OSError, MemoryError) as error:
        raise zipfile.BadZipFile(f"a member cannot be decompressed ({error!r})") from None
    if member_name is not None:
        raise zipfile.BadZipFile(f"bad header or checksum of {member_name!r}")


def _parse_frame_size(height: Any, width: Any) -> FrameSize | None:
    return FrameSize(int(float(height)), int(float(width))) if height and width else None


def _parse_labelme(document: dict, stem: str) -> Iterator[ParsedImageShapes]:
    def parse_shape(record: dict) -> AnnotationShape | str:
        name, points = str(record.get("label") or ""), record["points"]
        match shape_type := record.get("shape_type") or "polygon":
            case "polygon" | "oriented_rectangle":
                return make_polygon_shape(name, points)
            case "rectangle":
                return make_box_shape(name, *np.min(points, 0), *np.max(points, 0))
            case "circle":
                return make_ellipse_shape(name, *points[0], *[math.dist(*points)] * 2)
            case "mask":
                bitmap = Photo.from_bytes(b64decode(record["mask"]), f"the mask of {name}")
                size, corner = FrameSize(bitmap.height, bitmap.width), map(int, points[0])
                return make_bitmap_shape(
                    name, lambda: bitmap.decode_rgba()[..., 0] > 0, size, *corner
                )
        return shape_type

    # imagePath is relative to where the file was saved, and is stale after a rename.
    frame = _parse_frame_size(document.get("imageHeight"), document.get("imageWidth"))
    image_name = str(document.get("imagePath") or stem).replace("\\", "/").rpartition("/")[2]
    has_same_stem = image_name.rpartition(".")[0] == stem.rpartition("/")[2]
    image_name = stem + Path(image_name).suffix if has_same_stem else image_name
    yield image_name, frame, [*map(parse_shape, document["shapes"])]


def _parse_coco(document: dict) -> Iterator[ParsedImageShapes]:
    names = {str(record["id"]): str(record["name"]) for record in document.get("categories", [])}
    shapes: dict[str, list[AnnotationShape | str]] = {
        str(record["id"]): [] for record in document["images"]
    }
    for record in document["annotations"]:
        name = names.get(str(record.get("category_id")), "")
        segmentation = record.get("segmentation")
        shape: AnnotationShape | str = "boxes with no segmentation"
        if isinstance(segmentation, dict):
            counts, size = (
                segmentation["counts"],
                FrameSize(*map(parse_integer, segmentation["size"])),
            )
            shape = make_rle_shape(name, counts if isinstance(counts, str) else list(counts), size)
        elif segmentation:
            rings = segmentation if isinstance(segmentation[0], list) else [segmentation]
            shape = make_polygon_shape(name, *rings)
        shapes[str(record["image_id"])].append(shape)
    for record in document["images"]:
        frame = _parse_frame_size(record.get("height"), record.get("width"))
        yield str(record["file_name"]), frame, shapes[str(record["id"])]


def _parse_via(document: dict) -> Iterator[ParsedImageShapes]:
    def parse_region(region: dict) -> AnnotationShape | str:
        label = next(filter(None, region.get("region_attributes", {}).values()), "")
        name = str(next(iter(label)) if isinstance(label, dict) else label)
        geometry = region["shape_attributes"]
        match geometry["name"]:
            case "polygon":
                points = np.column_stack([geometry["all_points_x"], geometry["all_points_y"]])
                return make_polygon_shape(name, points)
            case "rect":
                x, y = geometry["x"], geometry["y"]
                return make_box_shape(name, x, y, x + geometry["width"], y + geometry["height"])
            case "circle":
                return make_ellipse_shape(name, *(geometry[key] for key in ("cx", "cy", "r", "r")))
            case "ellipse":
                parameters = (geometry[key] for key in ("cx", "cy", "rx", "ry"))
                return make_ellipse_shape(name, *parameters, rotation=geometry.get("theta", 0))
        return str(geometry["name"])

    for image in document.get("_via_img_metadata", document).values():
        regions = image["regions"]
        regions = regions.values() if isinstance(regions, dict) else regions
        yield str(image["filename"]), None, [*map(parse_region, regions)]


def _parse_cvat(root: ElementTree.Element) -> Iterator[ParsedImageShapes]:
    def parse_element(element: ElementTree.Element) -> AnnotationShape | str:
        def get_floats(*names: str) -> list[float]:
            return [float(element.attrib[name]) for name in names]

        name, angle = element.get("label", ""), math.radians(float(element.get("rotation", 0)))
        match element.tag:
            case "polygon":
                points = [point.split(",") for point in element.attrib["points"].split(";")]
                return make_polygon_shape(name, points)
            case "box":
                return make_box_shape(name, *get_floats("xtl", "ytl", "xbr", "ybr"), rotation=angle)
            case "ellipse":
                return make_ellipse_shape(name, *get_floats("cx", "cy", "rx", "ry"), rotation=angle)
            case "mask":
                left, top, height, width = map(int, get_floats("left", "top", "height", "width"))
                counts = [int(text) for text in element.attrib["rle"].split(",")]
                # CVAT's runs are row-major, which is column-major in the transposed image.
                return make_bitmap_shape(
                    name,
                    lambda: decode_rle(counts, FrameSize(width, height)).T,
                    FrameSize(height, width),
                    left,
                    top,
                )
        return element.tag

    if root.tag != "annotations":
        raise ValueError("export it as “CVAT for images”")
    for image in root.iter("image"):
        frame = _parse_frame_size(image.get("height"), image.get("width"))
        elements = [element for element in image if element.tag != "tag"]
        elements.sort(key=lambda element: int(element.get("z_order", 0)))
        yield image.attrib["name"], frame, [*map(parse_element, elements)]
