"""Define the inference routes: encode, embed, classify, segment, decode and generate."""

from base64 import b64encode
from collections.abc import Iterable
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Depends, Request

from catalog.images.codec import Photo, encode_image
from catalog.images.pixels import float_to_uint8
from serving.http import schemas
from serving.http.batch_query import BatchQuery
from serving.http.dependencies import LoadedModel
from serving.http.pixel_limiter import PixelLimiterDependency
from serving.http.schemas import DecodeRequest, EmbedRequest, GenerateRequest
from serving.http.uploads import (
    build_openapi_extra,
    make_json_dependency,
    read_images_request,
    read_uploaded_photos,
)
from serving.model.model import Model
from serving.model.ood_detection import OodResult

router = APIRouter()
UploadedPhotos = Annotated[list[Photo], Depends(read_uploaded_photos)]
_IMAGES_OPENAPI = build_openapi_extra(schemas.ImagesRequest)


def encode_base64_pngs(images: Iterable[np.ndarray]) -> list[str]:
    return [b64encode(encode_image(image)).decode() for image in images]


def _compute_codes(model: Model, ood_result: OodResult) -> dict[str, np.ndarray]:
    likelihood, rarity = ood_result.typicality.T
    shape = {"shape": model.shape(ood_result.images)} if model.preprocessor.registrar else {}
    return {"codes": ood_result.codes, "likelihood": likelihood, "rarity": rarity, **shape}


@router.post("/v1/encode", openapi_extra=_IMAGES_OPENAPI)
async def encode_images(photos: UploadedPhotos, model: LoadedModel) -> schemas.EncodeResponse:
    """Encode each image to ten codes at each of four levels, finest first."""
    model.require_ladder()
    return schemas.EncodeResponse(**await BatchQuery(model, _compute_codes).run_batched(photos))


async def _read_embed_request(request: Request) -> tuple[EmbedRequest, list[Photo]]:
    return await read_images_request(request, EmbedRequest)


def _compute_vectors(model: Model, ood_result: OodResult, space: str) -> dict[str, np.ndarray]:
    return {"vectors": model.embed(ood_result.images, space)}


@router.post("/v1/embed", openapi_extra=build_openapi_extra(EmbedRequest))
async def embed_images(
    query: Annotated[tuple, Depends(_read_embed_request)], model: LoadedModel
) -> schemas.EmbedResponse:
    """Return each image's vector in a search space."""
    body, photos = query
    space = model.searcher.resolve_space(body.space)
    return schemas.EmbedResponse(
        **await BatchQuery(model, _compute_vectors, (space,)).run_batched(photos), space=space
    )


def _compute_probabilities(model: Model, ood_result: OodResult) -> dict[str, np.ndarray]:
    scores = model.classify_batch(ood_result)
    # JSON has no NaN, so a withheld score is null.
    return {"probabilities": np.where(np.isnan(scores), np.array(None), scores)}


@router.post("/v1/classify", openapi_extra=_IMAGES_OPENAPI)
async def classify_images(photos: UploadedPhotos, model: LoadedModel) -> schemas.ClassifyResponse:
    """Return each image's probability for every label."""
    if not model.labels:
        model.inference.require_templates()
    return schemas.ClassifyResponse(
        **await BatchQuery(model, _compute_probabilities).run_batched(photos), labels=model.labels
    )


@router.post("/v1/segment", openapi_extra=_IMAGES_OPENAPI)
def segment_images(photos: UploadedPhotos, model: LoadedModel) -> schemas.SegmentResponse:
    """Segment each image's specimen, as RGBA at the resolution that the model reads it."""
    results = model.segment(photos)
    return schemas.SegmentResponse(
        model=model.version,
        images=encode_base64_pngs(rgba for rgba, _ in results),
        masks=encode_base64_pngs(rgba[..., 3] for rgba, _ in results),
        certainty=[certainty for _, certainty in results],
    )


@router.post("/v1/decode", openapi_extra=build_openapi_extra(DecodeRequest))
def decode_codes(
    body: Annotated[DecodeRequest, make_json_dependency(DecodeRequest)],
    model: LoadedModel,
    pixel_limiter: PixelLimiterDependency,
) -> schemas.ImagesResponse:
    """Decode each set of codes to an image."""
    with pixel_limiter.reserve_pixels(model, len(body.codes)):
        images = float_to_uint8(model.decode(body.codes, body.alpha, body.shape))
        return schemas.ImagesResponse(model=model.version, images=encode_base64_pngs(images))


@router.post("/v1/generate", openapi_extra=build_openapi_extra(GenerateRequest))
def generate_images(
    body: Annotated[GenerateRequest, make_json_dependency(GenerateRequest)],
    model: LoadedModel,
    pixel_limiter: PixelLimiterDependency,
) -> schemas.ImagesResponse:
    """Generate new images. The same `count` and `seed` give the same images."""
    with pixel_limiter.reserve_pixels(model, body.count):
        images = float_to_uint8(model.generate(body.count, body.seed, body.alpha))
        return schemas.ImagesResponse(model=model.version, images=encode_base64_pngs(images))
