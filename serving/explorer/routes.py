"""Define the explorer's routes. Only the page uses them, so they are omitted from OpenAPI."""

from base64 import b64encode
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Response

from catalog.runtime.errors import UserError
from serving.explorer import (
    attribution,
    colour_by,
    export,
    layout,
    overview,
    photo_analysis,
    schemas,
)
from serving.explorer.background_tasks import BackgroundTaskCache
from serving.explorer.schemas import (
    MAX_MAP_POINTS,
    AttributionRequest,
    CodesRequest,
    ImageExportRequest,
    ItemExportRequest,
    ThumbnailsRequest,
)
from serving.http.dependencies import RefreshedModel
from serving.http.inference_routes import UploadedPhotos, encode_base64_pngs
from serving.http.schemas import ImagesResponse
from serving.http.static_files import create_page_router
from serving.http.uploads import make_json_dependency
from serving.model.model import Model

API_PREFIX = "/v1/explorer"
MODEL_CHANGED_MESSAGE = "The model or its collection has changed. Reload the page."


def _require_unchanged_model(model: RefreshedModel, edition: str) -> Model:
    if overview.compute_collection_digest(model) != edition:
        raise HTTPException(409, MODEL_CHANGED_MESSAGE)
    return model


UnchangedModel = Annotated[Model, Depends(_require_unchanged_model)]
"""For responses whose rows must align with the page's overview. Status 409 if that is stale."""


def _encode_thumbnail(model: Model, id: str) -> str:
    """Return a base64 JPEG, or "" for a removed item so that the batch still succeeds."""
    with suppress(UserError):
        return b64encode(model.collection.get_location(id).thumbnail).decode()
    return ""


def _build_meanings(model: Model, _: str) -> schemas.MeaningsResponse:
    meanings = model.meanings()
    changes = [meaning.change for meaning in meanings]
    return schemas.MeaningsResponse(
        model=model.version, changes=changes, sentences=[*map(str, meanings)]
    )


def _build_separation(model: Model, name: str) -> schemas.SeparationResponse:
    # Imported lazily because scipy.stats would slow replica startup.
    from serving.explorer.separation import build_separation_response

    return build_separation_response(model, name)


def create_router() -> APIRouter:
    """Return a router for the explorer's static files and API, with its own task cache."""
    router, task_cache = APIRouter(include_in_schema=False), BackgroundTaskCache()
    router.include_router(create_page_router(Path(__file__).with_name("static")))

    @router.get(f"{API_PREFIX}/census")
    def get_overview(model: RefreshedModel) -> schemas.OverviewResponse:
        return overview.build_overview(model)

    @router.get(f"{API_PREFIX}/places")
    def get_layout(model: UnchangedModel, space: str) -> Response:
        layout.check_space(model, space)
        return task_cache.get_response(layout.compute_layout, model, space)

    @router.get(f"{API_PREFIX}/colouring", response_model=None)
    def get_variable(model: UnchangedModel, name: str) -> Response | schemas.ColourByResponse:
        if name == colour_by.RARITY_VARIABLE:
            return task_cache.get_response(colour_by.build_colour_by_response, model, name)
        return colour_by.build_colour_by_response(model, name)

    @router.get(f"{API_PREFIX}/separation")
    def get_separation(model: UnchangedModel, name: str) -> Response:
        return task_cache.get_response(_build_separation, model, name)

    @router.post(f"{API_PREFIX}/photograph")
    def analyse_photo(
        photos: UploadedPhotos, model: RefreshedModel
    ) -> schemas.PhotoAnalysisResponse:
        if len(photos) > 1:
            raise UserError(f"Send one photograph per request, got {len(photos)}.")
        return photo_analysis.analyse_photo(model, photos[0])

    @router.get(f"{API_PREFIX}/meanings")
    def get_meanings(model: RefreshedModel) -> Response:
        model.require_ladder()
        return task_cache.get_response(_build_meanings, model, "")

    @router.post(f"{API_PREFIX}/thumbnails")
    def get_thumbnails(
        body: Annotated[ThumbnailsRequest, make_json_dependency(ThumbnailsRequest)],
        model: RefreshedModel,
    ) -> ImagesResponse:
        return ImagesResponse(
            model=model.version, images=[_encode_thumbnail(model, id) for id in body.ids]
        )

    @router.post(f"{API_PREFIX}/attribution")
    def render_attribution(
        body: Annotated[AttributionRequest, make_json_dependency(AttributionRequest)],
        model: RefreshedModel,
    ) -> ImagesResponse:
        if model.is_replaced:
            raise HTTPException(409, MODEL_CHANGED_MESSAGE)
        images = encode_base64_pngs(attribution.render_attribution_maps(model, body))
        return ImagesResponse(model=model.version, images=images)

    @router.post(f"{API_PREFIX}/group")
    def export_items(
        body: Annotated[ItemExportRequest, make_json_dependency(ItemExportRequest, MAX_MAP_POINTS)],
        model: RefreshedModel,
    ) -> Response:
        try:
            csv = export.export_items_csv(model.collection, body.ids)
            return Response(csv, media_type="text/csv")
        except UserError as error:
            raise HTTPException(409, f"{MODEL_CHANGED_MESSAGE} {error}") from None

    @router.post(f"{API_PREFIX}/picture")
    def export_image(
        body: Annotated[ImageExportRequest, make_json_dependency(ImageExportRequest)],
        model: RefreshedModel,
    ) -> Response:
        return Response(export.export_image_png(model, body), media_type="image/png")

    @router.post(f"{API_PREFIX}/codes")
    def export_codes(
        body: Annotated[CodesRequest, make_json_dependency(CodesRequest)], model: RefreshedModel
    ) -> Response:
        model.require_ladder()
        return Response(export.export_codes_csv(body), media_type="text/csv")

    return router
