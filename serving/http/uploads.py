"""Parse a request's images and options from multipart or JSON, and describe both in OpenAPI."""

from itertools import count
from typing import Any, get_origin

from fastapi import Depends, HTTPException, Request
from pydantic import BaseModel
from starlette.datastructures import UploadFile

from catalog.images.codec import Photo
from catalog.runtime.errors import UserError
from serving.http.schemas import MAX_IMAGES, MAX_REQUEST_PIXELS, ImagesRequest, SpecimenRequest

MAX_JSON_VALUES = 10_000
_FILE_SCHEMA = {"type": "string", "format": "binary"}
_FILE_FIELDS = {"image": _FILE_SCHEMA, "images": {"type": "array", "items": _FILE_SCHEMA}}


def build_openapi_extra(body_type: type[BaseModel]) -> dict:
    """Return a route's `openapi_extra` for `body_type`, with a multipart form if it has images."""
    schema = body_type.model_json_schema()
    schema = _inline_references(schema, schema.pop("$defs", {}))
    content = {"application/json": {"schema": schema, "example": schema["examples"][0]}}
    if _FILE_FIELDS.keys() & schema["properties"].keys():
        fields = {key: _FILE_FIELDS.get(key, value) for key, value in schema["properties"].items()}
        fields.pop("codes", None)
        content["multipart/form-data"] = {"schema": {"type": "object", "properties": fields}}
    return {"requestBody": {"required": True, "content": content}}


def _inline_references(node: Any, definitions: dict) -> Any:
    """Inline each `$ref`, which would otherwise resolve against the OpenAPI document's root."""
    if isinstance(node, list):
        return [_inline_references(value, definitions) for value in node]
    if not isinstance(node, dict):
        return node
    if "$ref" in node:
        return _inline_references(definitions[node["$ref"].rpartition("/")[2]], definitions)
    return {name: _inline_references(value, definitions) for name, value in node.items()}


async def read_json_body[Body: BaseModel](
    request: Request, body_type: type[Body], max_values: int = MAX_JSON_VALUES
) -> Body:
    """Parse the body as `body_type`. Raise UserError if it has over `max_values` values."""
    if is_multipart_form(request):
        raise HTTPException(415, "Send this request as application/json.")
    body = await request.body()
    # Parsed, a body of nothing but "0," would take thirty times its own size.
    if body.count(b",") > max_values:
        raise UserError(f"The body has over {max_values:,} values. Send {MAX_IMAGES} at a time.")
    return body_type.model_validate_json(body)


def make_json_dependency(body_type: type[BaseModel], max_values: int = MAX_JSON_VALUES) -> Any:
    """Return a FastAPI dependency that calls `read_json_body`."""

    async def read_body(request: Request) -> BaseModel:
        return await read_json_body(request, body_type, max_values)

    return Depends(read_body)


async def read_uploaded_photos(request: Request) -> list[Photo]:
    return (await read_images_request(request, ImagesRequest))[1]


async def read_images_request[Body: ImagesRequest](
    request: Request, body_type: type[Body]
) -> tuple[Body, list[Photo]]:
    """Return the options and the photographs of a JSON or multipart request."""
    if not is_multipart_form(request):
        body = await read_json_body(request, body_type)
        names = (f"image {number}" for number in count(1))
        return body, check_pixel_limit([*map(Photo.from_bytes, body.images, names, strict=False)])
    photos, fields = await read_multipart_form(request)
    for name in fields:
        if name == "images" or name not in body_type.model_fields:
            raise UserError(f"The field {name!r} is not a file. Send only images.")
    if not photos:
        raise UserError(f"Attach 1 to {MAX_IMAGES} image files.")
    body = body_type.model_validate(_parse_form_fields(fields, body_type) | {"images": [b""]})
    return body, check_pixel_limit(photos)


def check_pixel_limit(photos: list[Photo]) -> list[Photo]:
    """Return `photos`. Raise UserError if together they exceed `MAX_REQUEST_PIXELS`."""
    if sum(photo.height * photo.width for photo in photos) > MAX_REQUEST_PIXELS:
        raise UserError(f"Together the images have over {MAX_REQUEST_PIXELS:,} pixels. Send fewer.")
    return photos


async def read_specimen_request[Body: SpecimenRequest](
    request: Request, body_type: type[Body]
) -> tuple[Body, Photo | None]:
    """Return the options and the photograph, if any, of a JSON or multipart request.

    Without a photograph, a body that needs a specimen has `item` or `codes`.
    """
    if not is_multipart_form(request):
        return extract_query_photo(await read_json_body(request, body_type), "the image")
    photos, fields = await read_multipart_form(request)
    if "image" in fields:
        raise UserError("The field 'image' is not a file. Attach the image itself.")
    return _check_specimen_count(
        body_type.model_validate(_parse_form_fields(fields, body_type)), photos
    )


def extract_query_photo[Body: SpecimenRequest](
    body: Body, photo_name: str
) -> tuple[Body, Photo | None]:
    """Return `body` and its image as a photograph named `photo_name`, or None if it has none."""
    return _check_specimen_count(
        body, [] if body.image is None else [Photo.from_bytes(body.image, photo_name)]
    )


def _check_specimen_count[Body: SpecimenRequest](
    body: Body, photos: list[Photo]
) -> tuple[Body, Photo | None]:
    specimen_count = len(photos) + (body.item is not None) + (body.codes is not None)
    if specimen_count > 1 or (body.needs_specimen and not specimen_count):
        raise UserError("Give one image, or else one `item` or one set of `codes`.")
    return body, photos[0] if photos else None


def is_multipart_form(request: Request) -> bool:
    """Return True for multipart and False for JSON. Reject other types and query parameters."""
    if request.query_params:
        raise UserError("Options go in the request's body, not in the URL's query string.")
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type not in ("multipart/form-data", "application/json"):
        raise HTTPException(415, "Send multipart/form-data or application/json.")
    return media_type == "multipart/form-data"


async def read_multipart_form(request: Request) -> tuple[list[Photo], dict[str, list[str]]]:
    """Return the form's files as photographs, and the values of its text fields by name."""
    photos: list[Photo] = []
    fields: dict[str, list[str]] = {}
    async with request.form() as form:
        for name, value in form.multi_items():
            if not isinstance(value, UploadFile):
                fields.setdefault(name, []).append(value)
            elif len(photos) == MAX_IMAGES:
                raise UserError(f"Attach 1 to {MAX_IMAGES} image files.")
            else:
                photos.append(Photo.from_bytes(await value.read(), value.filename or name))
    return photos, fields


def _parse_form_fields(form: dict[str, list[str]], body_type: type[BaseModel]) -> dict[str, object]:
    """Unwrap single values unless the field is a list: forms encode lists as repeated fields."""
    fields = {field.alias or name: field for name, field in body_type.model_fields.items()}
    multi = {name for name, field in fields.items() if get_origin(field.annotation) is list}
    return {key: texts if key in multi or texts[1:] else texts[0] for key, texts in form.items()}
