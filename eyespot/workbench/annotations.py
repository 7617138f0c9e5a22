"""Store the workbench's annotations in the file formats that the commands read."""

import json
from collections.abc import Callable
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field, FiniteFloat

from catalog.calibration.standards import parse_table_colours
from catalog.images.codec import Photo
from catalog.images.pixels import float_to_uint8
from catalog.labels.tables import read_table
from catalog.labels.text import normalise_text
from catalog.registration.atlas import ATLAS_IMAGE_FILE
from catalog.runtime.atomic import write_text
from catalog.runtime.errors import UserError
from catalog.runtime.output_lock import compute_file_digest
from eyespot.jobs.landmark_csv import read_landmark_csv, write_landmark_csv
from eyespot.workbench.project import MARKS_FILE, Project
from studies.traits.palette import Palette

POLYGON_FILES = {"regions": "regions.json", "marks": MARKS_FILE}
ATLAS_LANDMARKS_FILE, PALETTE_FILE = "atlas-landmarks.csv", "palette.csv"
ATLAS_DIGEST_FILE = ".drawn-on"
MAX_LIST_LENGTH = 5000
Point = tuple[FiniteFloat, FiniteFloat]


def _validate_name(name: str) -> str:
    if not (name := normalise_text(name))[:1].isalnum() or not name.isprintable():
        raise ValueError("a name must start with a letter or a digit, as in eyespot")
    return name


AnnotationName = Annotated[str, Field(max_length=60), AfterValidator(_validate_name)]


class PolygonAnnotation(BaseModel):
    name: AnnotationName
    file: str
    points: list[Point] = Field(min_length=3, max_length=MAX_LIST_LENGTH)


class PaletteEntry(BaseModel):
    name: AnnotationName
    colour: str = Field(pattern="^#[0-9a-f]{6}$")


class ProjectAnnotations(BaseModel, extra="forbid"):
    """Annotations in image pixel coordinates. In an update, only the changed fields are set."""

    regions: list[PolygonAnnotation] = Field([], max_length=MAX_LIST_LENGTH)
    marks: list[PolygonAnnotation] = Field([], max_length=MAX_LIST_LENGTH)
    landmarks: list[Point] = Field([], max_length=MAX_LIST_LENGTH)
    palette: list[PaletteEntry] = Field([], max_length=MAX_LIST_LENGTH)


def read_annotations(project: Project) -> ProjectAnnotations:
    """Return the project's stored annotations. A missing file gives an empty list."""
    annotations = ProjectAnnotations(
        regions=_read_polygons(project, "regions"), marks=_read_polygons(project, "marks")
    )
    if (path := project.resolve_work_path(ATLAS_LANDMARKS_FILE)).exists():
        annotations.landmarks = read_landmark_csv(path)
    if (path := project.resolve_work_path(PALETTE_FILE)).exists():
        table = read_table(path, ["name", "colour"], [])
        pairs = zip(
            table.columns[table.require_column_name("name")],
            float_to_uint8(parse_table_colours(table)),
            strict=True,
        )
        annotations.palette = [
            PaletteEntry.model_construct(name=name, colour=f"#{bytes(rgb).hex()}")
            for name, rgb in pairs
        ]
    return annotations


def has_atlas_changed(project: Project) -> bool:
    """Return whether a later fit has changed the atlas image since it was annotated."""
    digest_path = project.resolve_work_path(ATLAS_DIGEST_FILE)
    names = ATLAS_LANDMARKS_FILE, POLYGON_FILES["regions"]
    has_annotations = any(project.resolve_work_path(name).exists() for name in names)
    return bool(
        has_annotations
        and project.atlas_image_path
        and digest_path.exists()
        and digest_path.read_text() != compute_file_digest(project.atlas_image_path)
    )


def write_annotations(
    project: Project,
    annotations: ProjectAnnotations,
    get_photo_size: Callable[[str], tuple[int, int]],
) -> None:
    """Write the fields that are set in `annotations`, and delete the file of an empty one.

    `get_photo_size` returns a photograph's width and height. Raise UserError if regions or
    landmarks are set and the project has no atlas.
    """
    kinds = annotations.model_fields_set
    if kinds & {"regions", "landmarks"}:
        if not project.atlas_image_path:
            raise UserError("Regions and landmarks require a model with an atlas.")
        digest = compute_file_digest(project.atlas_image_path)
        write_text(project.resolve_work_path(ATLAS_DIGEST_FILE), digest)
        atlas = Photo.from_path(project.atlas_image_path)
    if "regions" in kinds and project.options.region not in (
        region.name for region in annotations.regions
    ):
        project.update_options({"region": ""})
    for kind in kinds:
        path = project.resolve_work_path(
            {"landmarks": ATLAS_LANDMARKS_FILE, "palette": PALETTE_FILE, **POLYGON_FILES}[kind]
        )
        if not getattr(annotations, kind):
            path.unlink(missing_ok=True)
        elif kind == "landmarks":
            write_landmark_csv(path, {ATLAS_IMAGE_FILE: annotations.landmarks})
        elif kind == "palette":
            colours = [
                (entry.name, [*bytes.fromhex(entry.colour[1:])]) for entry in annotations.palette
            ]
            Palette.model_validate({"colours": colours}).write_csv_file(path)
        elif kind == "regions":
            write_text(
                path, _to_coco_json(annotations.regions, lambda _: (atlas.width, atlas.height))
            )
        else:
            write_text(path, _to_coco_json(annotations.marks, get_photo_size))


def _to_coco_json(
    polygons: list[PolygonAnnotation], get_size: Callable[[str], tuple[int, int]]
) -> str:
    files = dict.fromkeys(polygon.file for polygon in polygons)
    names = dict.fromkeys(polygon.name for polygon in polygons)
    file_ids = {file: id for id, file in enumerate(files, 1)}
    category_ids = {name: id for id, name in enumerate(names, 1)}
    sizes = {file: dict(zip(("width", "height"), get_size(file), strict=True)) for file in file_ids}
    coco = {
        "images": [{"id": id, "file_name": file, **sizes[file]} for file, id in file_ids.items()],
        "categories": [{"id": id, "name": name} for name, id in category_ids.items()],
        "annotations": [
            {
                "id": id,
                "image_id": file_ids[polygon.file],
                "category_id": category_ids[polygon.name],
                "segmentation": [[coordinate for point in polygon.points for coordinate in point]],
            }
            for id, polygon in enumerate(polygons, 1)
        ],
    }
    return json.dumps(coco)


def _read_polygons(project: Project, kind: str) -> list[PolygonAnnotation]:
    if not (path := project.resolve_work_path(POLYGON_FILES[kind])).exists():
        return []
    try:
        coco = json.loads(path.read_bytes())
        files = {image["id"]: image["file_name"] for image in coco["images"]}
        names = {category["id"]: category["name"] for category in coco["categories"]}
        return [
            PolygonAnnotation(
                name=names[annotation["category_id"]],
                file=files[annotation["image_id"]],
                points=list(zip(ring[::2], ring[1::2], strict=True)),
            )
            for annotation in coco["annotations"]
            for ring in annotation["segmentation"]
        ]
    except ValueError, LookupError, TypeError:
        raise UserError(f"{path} is not a valid COCO polygon file. Fix or remove it.") from None
