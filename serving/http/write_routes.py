"""Define the routes that modify the collection. All are idempotent."""

from collections.abc import Sequence
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Request
from pydantic import TypeAdapter

from catalog.images.codec import Photo
from catalog.runtime.errors import UserError
from serving.collection.editor import CollectionEditor
from serving.collection.results import EditResult
from serving.collection.write.batch_reader import BatchReader
from serving.http.dependencies import LoadedModel
from serving.http.schemas import MAX_BATCH_VALUES, MAX_IMAGES
from serving.http.uploads import (
    build_openapi_extra,
    check_pixel_limit,
    is_multipart_form,
    make_json_dependency,
    read_json_body,
    read_multipart_form,
)
from serving.http.write_queue import WriteQueue
from serving.http.write_schemas import (
    AddItemsRequest,
    ColumnsField,
    ColumnUpdate,
    ItemUpload,
    ItemUploadWithId,
    RelabelItemsRequest,
    RemoveItemsRequest,
    WriteResponse,
)

ITEMS_PATH, ITEM_PATH = "/v1/items", "/v1/items/{id:path}"
_COLUMNS_ADAPTER: TypeAdapter[ColumnsField] = TypeAdapter(ColumnsField)


async def _require_write_access(request: Request) -> None:
    if denial := request.app.state.access.get_write_denial(request.headers):
        raise HTTPException(*denial)


async def _get_write_queue(request: Request, model: LoadedModel) -> WriteQueue:
    return request.app.state.write_queue


router = APIRouter(dependencies=[Depends(_require_write_access)])
WriteQueueDependency = Annotated[WriteQueue, Depends(_get_write_queue)]


@router.post(ITEMS_PATH, openapi_extra=build_openapi_extra(AddItemsRequest))
async def add_items(request: Request, write_queue: WriteQueueDependency) -> WriteResponse:
    """Add images. An id that already has a different image is rejected with status 409."""
    return await _write_items(write_queue, *await _read_items(request), replace=False)


@router.put(ITEMS_PATH, openapi_extra=build_openapi_extra(AddItemsRequest))
async def upsert_items(request: Request, write_queue: WriteQueueDependency) -> WriteResponse:
    """Add images, fully replacing any items that have the same ids."""
    return await _write_items(write_queue, *await _read_items(request), replace=True)


@router.patch(ITEMS_PATH, openapi_extra=build_openapi_extra(RelabelItemsRequest))
async def relabel_items(
    body: Annotated[
        RelabelItemsRequest, make_json_dependency(RelabelItemsRequest, MAX_BATCH_VALUES)
    ],
    write_queue: WriteQueueDependency,
) -> WriteResponse:
    """Set column values of several items. Null clears a value."""
    columns = {str(item.id): item.columns for item in body.items}
    if len(columns) < len(body.items):
        raise UserError("`items` has a duplicate id. Give each item's columns once.")
    return await write_queue.apply_change(lambda editor: editor.relabel(columns))


@router.delete(ITEMS_PATH, openapi_extra=build_openapi_extra(RemoveItemsRequest))
async def remove_items(
    body: Annotated[RemoveItemsRequest, make_json_dependency(RemoveItemsRequest)],
    write_queue: WriteQueueDependency,
) -> WriteResponse:
    """Remove items. `removed` lists the ids that existed."""
    return await write_queue.apply_change(
        lambda editor: editor.remove(map(str, body.ids), missing_ok=True)
    )


@router.put(ITEM_PATH, openapi_extra=build_openapi_extra(ItemUpload))
async def upsert_item(
    id: str, request: Request, write_queue: WriteQueueDependency
) -> WriteResponse:
    """Add an image with this id, or fully replace the existing item."""
    if is_multipart_form(request):
        items, _ = await _read_items(request)
    else:
        body = await read_json_body(request, ItemUpload, MAX_BATCH_VALUES)
        photo = Photo.from_bytes(body.image, "the image")
        items = [(ItemUploadWithId.model_construct(**dict(body)), photo)]
    if len(items) > 1 or items[0][0].id is not None:
        raise UserError("The URL contains the item's id, so send one image and no id.")
    items[0][0].id = id
    return await _write_items(write_queue, items, False, replace=True)


@router.patch(ITEM_PATH, openapi_extra=build_openapi_extra(ColumnUpdate))
async def relabel_item(
    id: str,
    body: Annotated[ColumnUpdate, make_json_dependency(ColumnUpdate)],
    write_queue: WriteQueueDependency,
) -> WriteResponse:
    """Set column values of an item. Null clears a value."""
    return await write_queue.apply_change(lambda editor: editor.relabel({id: body.columns}))


@router.delete(ITEM_PATH)
async def remove_item(id: str, write_queue: WriteQueueDependency) -> WriteResponse:
    """Remove an item. `removed` is empty if it did not exist."""
    return await write_queue.apply_change(lambda editor: editor.remove(id, missing_ok=True))


async def _write_items(
    write_queue: WriteQueue,
    items: Sequence[tuple[ItemUploadWithId, Photo]],
    by_name: bool,
    replace: bool,
) -> WriteResponse:
    def ingest_items(editor: CollectionEditor) -> EditResult:
        model, uploads = editor.model, [item for item, _ in items]
        reader = BatchReader(model.collection, model.preprocessor, editor.progress)
        batch = reader.read_with_values(
            check_pixel_limit([photo for _, photo in items]),
            [item.id for item in uploads],
            [item.columns for item in uploads],
            [item.file for item in uploads],
            by_name,
        )
        return editor.ingest_batch(batch, replace)

    return await write_queue.apply_change(ingest_items)


async def _read_items(request: Request) -> tuple[list[tuple[ItemUploadWithId, Photo]], bool]:
    """Return the uploads with their photographs, and the request's `by_name` flag.

    In a multipart form, `id` and `columns` are omitted or repeated in the order of the files.
    """
    if not is_multipart_form(request):
        body = await read_json_body(request, AddItemsRequest, MAX_BATCH_VALUES)
        items = body.items
        names = (item.file or f"image {number}" for number, item in enumerate(items, 1))
        uploaded_photos = map(Photo.from_bytes, (item.image for item in items), names, strict=True)
        return [*zip(items, uploaded_photos, strict=True)], body.by_name
    photos, fields = await read_multipart_form(request)
    if not photos:
        raise UserError(f"Attach 1 to {MAX_IMAGES} image files.")
    for name, values in fields.items():
        if name not in ("id", "columns") or len(values) != len(photos):
            raise UserError(f"Invalid field {name!r}. Send only `id` and `columns`, once per file.")
    ids: Sequence[str | None] = fields.get("id", ()) or (None,) * len(photos)
    columns = map(_COLUMNS_ADAPTER.validate_json, fields.get("columns") or ["{}"] * len(photos))
    return [
        (ItemUploadWithId(image=b"", file=photo.name, id=item_id, columns=item_columns), photo)
        for photo, item_id, item_columns in zip(photos, ids, columns, strict=True)
    ], False
