"""Define the request and response bodies of the routes that modify the collection."""

from typing import Annotated, Any

from pydantic import Base64Bytes, Field, StrictInt

from serving.http.schemas import (
    EXAMPLE_PNG,
    MAX_IMAGES,
    MAX_K,
    RequestBody,
    ResponseBody,
    make_example_config,
)

ItemIdField = Annotated[str | StrictInt, Field(description="A custom or server-assigned id.")]
ColumnsField = Annotated[
    dict[str, Any], Field(description="Text, numbers, true or false, lists of tags, or null.")
]
_EXAMPLE_ITEM = {"image": EXAMPLE_PNG, "columns": {"site": "north"}}


class ItemUpload(RequestBody):
    model_config = make_example_config(_EXAMPLE_ITEM)
    image: Base64Bytes = Field(description="An image file in base64.")
    file: str | None = Field(None, description="File name. Defaults to the content's digest.")
    columns: ColumnsField = Field({})


class ItemUploadWithId(ItemUpload):
    id: ItemIdField | None = None


class AddItemsRequest(RequestBody):
    model_config = make_example_config({"items": [{"id": "a-1"} | _EXAMPLE_ITEM]})
    items: list[ItemUploadWithId] = Field(min_length=1, max_length=MAX_IMAGES)
    by_name: bool = Field(
        False,
        description="Overwrite an item with the same file name and content, as table rows do.",
    )


class ColumnUpdate(RequestBody):
    model_config = make_example_config({"columns": {"site": "south"}})
    columns: ColumnsField


class ColumnUpdateWithId(ColumnUpdate):
    id: ItemIdField


class RelabelItemsRequest(RequestBody):
    model_config = make_example_config({"items": [{"id": "a-1", "columns": {"site": "south"}}]})
    items: list[ColumnUpdateWithId] = Field(min_length=1, max_length=MAX_K)


class RemoveItemsRequest(RequestBody):
    model_config = make_example_config({"ids": ["a-1"]})
    ids: list[ItemIdField] = Field(min_length=1, max_length=MAX_K)


class WriteResponse(ResponseBody):
    items: int = Field(description="Number of items in the collection after the write.")
    ids: list[str] = Field(description="The id of each image, whether new or existing.")
    added: list[str]
    replaced: list[str] = Field(description="Ids of the items whose image was replaced.")
    removed: list[str]
    relabelled: int
    warnings: list[str]
