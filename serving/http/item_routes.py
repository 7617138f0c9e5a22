"""Define the routes that read the collection: search, edit, items and thumbnails."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Depends, Query, Request, Response

from catalog.images.codec import Photo
from catalog.images.pixels import float_to_uint8
from catalog.runtime.errors import UserError
from serving.collection.collection import Collection
from serving.collection.search import EmbeddedQuery, list_item_page
from serving.collection.segments import ItemLocation
from serving.http import schemas
from serving.http.batch_query import build_response_fields
from serving.http.dependencies import RefreshedModel
from serving.http.inference_routes import encode_base64_pngs
from serving.http.pixel_limiter import PixelLimiterDependency
from serving.http.schemas import (
    MAX_BATCH_VALUES,
    MAX_K,
    MAX_LABELS,
    MAX_SEARCH_DEPTH,
    BatchSearchRequest,
    EditRequest,
    SearchRequest,
    SpecimenRequest,
)
from serving.http.uploads import (
    build_openapi_extra,
    check_pixel_limit,
    extract_query_photo,
    make_json_dependency,
    read_specimen_request,
)
from serving.model.model import Model
from serving.model.ood_detection import detect_ood
from serving.model.search import SearchOptions
from studies.stimuli.series import edit_between

router = APIRouter()


async def _read_search_request(request: Request) -> tuple[SearchRequest, Photo | None]:
    return await read_specimen_request(request, SearchRequest)


async def _read_edit_request(request: Request) -> tuple[EditRequest, Photo | None]:
    return await read_specimen_request(request, EditRequest)


@router.post("/v1/search", openapi_extra=build_openapi_extra(SearchRequest))
def search_items(
    query: Annotated[tuple, Depends(_read_search_request)], model: RefreshedModel
) -> schemas.SearchResponse:
    """Search the collection by specimen, text, labels, or a combination of these."""
    return _run_searches(model, [query])[0]


@router.post("/v1/search/batch", openapi_extra=build_openapi_extra(BatchSearchRequest))
def search_items_batch(
    body: Annotated[BatchSearchRequest, make_json_dependency(BatchSearchRequest, MAX_BATCH_VALUES)],
    model: RefreshedModel,
) -> schemas.BatchSearchResponse:
    """Run several searches against one version of the collection."""
    queries = [
        extract_query_photo(query, f"image {number}")
        for number, query in enumerate(body.queries, 1)
    ]
    return schemas.BatchSearchResponse(model=model.version, results=_run_searches(model, queries))


def _run_searches(
    model: Model, queries: Sequence[tuple[SearchRequest, Photo | None]]
) -> list[schemas.SearchResponse]:
    if sum(body.offset + body.k for body, _ in queries) > MAX_SEARCH_DEPTH:
        raise UserError(
            f"offset + k, summed over queries, exceeds {MAX_SEARCH_DEPTH:,}. Request fewer hits."
        )
    check_pixel_limit([photo for _, photo in queries if photo])
    results, columns = [], [*model.collection.column_types]
    for body, photo in queries:
        options = SearchOptions(**body.model_dump(exclude=set(SpecimenRequest.model_fields)))
        ood_result = detect_ood(model, [photo] if photo else [])
        embedded = None if body.item is None and body.codes is None else _build_query(model, body)
        fields = build_response_fields(model, ood_result)
        matches = model.searcher.find_hits(
            ood_result.images[0] if photo else embedded, options, fields["warnings"]
        )
        hits = [hit.to_dict() for hit in matches]
        results.append(schemas.SearchResponse(**fields, hits=hits, columns=columns))
    return results


@router.post("/v1/edit", openapi_extra=build_openapi_extra(EditRequest))
def edit_specimen(
    query: Annotated[tuple, Depends(_read_edit_request)],
    model: RefreshedModel,
    pixel_limiter: PixelLimiterDependency,
) -> schemas.EditResponse:
    """Generate images of a specimen with one label replaced by another."""
    body, photo = query
    apply_edit = edit_between(model, *body.swap)
    ood_result = detect_ood(model, [photo] if photo else [])
    source_codes = ood_result.codes if photo else _build_query(model, body).arrays["codes"]
    codes = np.concatenate([apply_edit(source_codes, strength) for strength in body.strengths])
    with pixel_limiter.reserve_pixels(model, len(codes)):
        images = float_to_uint8(model.decode(codes, body.alpha))
    return schemas.EditResponse(
        **build_response_fields(model, ood_result),
        images=encode_base64_pngs(images),
        codes=codes.tolist(),
    )


@router.get("/v1/items")
def list_items(
    model: RefreshedModel,
    offset: Annotated[int, Query(ge=0)] = 0,
    limit: Annotated[int, Query(ge=1, le=MAX_K)] = 100,
    where: Annotated[
        list[str] | None, Query(max_length=MAX_LABELS, description="Filters, as COLUMN=VALUE.")
    ] = None,
    after: Annotated[
        int,
        Query(
            ge=-1, lt=2**63, description="The previous page's `next`. It is stable under writes."
        ),
    ] = -1,
) -> schemas.ItemListResponse:
    """List one page of the collection's items."""
    collection = model.collection
    locations, total = list_item_page(
        collection, model.searcher.build_filter(where or ()), after, offset, limit
    )
    page = [_build_item_summary(collection, location) for location in locations]
    cursor = locations[-1].serial if len(locations) == limit else None
    return schemas.ItemListResponse(model=model.version, total=total, items=page, next=cursor)


@router.get(
    "/v1/items/{id:path}/thumbnail",
    response_class=Response,
    responses={200: {"content": {"image/jpeg": {}}}},
)
def get_thumbnail(id: str, model: RefreshedModel) -> Response:
    """Return the preprocessed item as JPEG: up to 160 pixels a side, or full size on an atlas."""
    return Response(model.collection.get_location(id).thumbnail, media_type="image/jpeg")


@router.get("/v1/items/{id:path}")
def get_item(id: str, model: RefreshedModel) -> schemas.ItemResponse:
    """Return an item's columns, labels, predictions and codes."""
    collection = model.collection
    location = collection.get_location(id)
    arrays = location.arrays
    labels = collection.load_items(collection.select_items([location])).labels
    predicted = []
    if model.labels:
        predicted = model.label_registry.vocabulary.compute_probabilities(arrays)[0].tolist()
    response = schemas.ItemResponse(
        model=model.version,
        **dict(_build_item_summary(collection, location)),
        labels=np.take(labels.names, labels.present.nonzero()[1]).tolist(),
        probabilities=dict(zip(model.labels, predicted, strict=True)),
    )
    if model.has_ladder:
        scores = model.typicality(arrays["codes"], arrays.get("misfits"))
        response.codes = arrays["codes"][0].tolist()
        response.likelihood, response.rarity = scores[0].tolist()
    return response


def _build_query(model: Model, body: SpecimenRequest) -> EmbeddedQuery:
    if body.item is not None:
        return EmbeddedQuery.from_item(model.collection, body.item)
    model.require_ladder()
    return EmbeddedQuery.from_codes(body.codes or [])


def _build_item_summary(collection: Collection, location: ItemLocation) -> schemas.ItemSummary:
    return schemas.ItemSummary(
        id=location.id, file=location.file, columns=collection.get_column_values(location)
    )
