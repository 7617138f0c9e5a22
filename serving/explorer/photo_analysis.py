"""Analyse an uploaded photograph in one request, so that it is sent and segmented only once."""

from base64 import b64encode

from catalog.images.codec import Photo, encode_image
from catalog.images.pixels import composite_uint8_on_white
from serving.explorer.schemas import PhotoAnalysisResponse
from serving.model.model import Model
from serving.model.ood_detection import detect_ood

PREVIEW_SIDE = 640


def analyse_photo(model: Model, photo: Photo) -> PhotoAnalysisResponse:
    """Return predictions and JPEG previews, as browsers cannot display every supported format."""
    ood_result = detect_ood(model, [photo])
    probabilities: dict[str, float] = {}
    if model.labels and not ood_result.is_withheld[0]:
        scores = model.classify_batch(ood_result)[0].tolist()
        probabilities = dict(zip(model.labels, scores, strict=True))
    preview = encode_image(composite_uint8_on_white(photo.decode_rgba(PREVIEW_SIDE)), ".jpg")
    response = PhotoAnalysisResponse(
        model=model.version,
        verdicts=ood_result.verdicts,
        warnings=[*ood_result.warnings],
        preview=b64encode(preview).decode(),
        thumbnail=b64encode(model.preprocessor.make_thumbnail(ood_result.images[0].rgba)).decode(),
        probabilities=probabilities,
    )
    if model.has_ladder:
        response.codes = ood_result.codes[0].tolist()
        response.likelihood, response.rarity = ood_result.typicality[0].tolist()
    return response
