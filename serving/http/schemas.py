"""Define the HTTP request and response bodies, and their limits."""

from typing import Annotated, Any, ClassVar

from pydantic import Base64Bytes, BaseModel, ConfigDict, Field

from catalog.labels.label_matrix import LabelColumn
from index.options import DEFAULT_METHOD, DISTANCES, METHODS
from serving.model.ood_detection import Verdict

MAX_BODY_BYTES = 64 * 2**20
MAX_IMAGES = 64
MAX_REQUEST_PIXELS = 500_000_000
MAX_K = 1000
MAX_SEARCH_DEPTH = 10_000
"""Maximum number of hits that one request ranks, including those skipped by offsets."""
MAX_BATCH_VALUES = 100_000
"""Maximum number of JSON values in a request with multiple items or queries."""
MAX_LABELS = 64
MAX_TEXT_LENGTH = 1000
MAX_STRENGTH = 4

EXAMPLE_PNG = (
    "iVBORw0KGgoAAAANSUhEUgAAAAgAAAAIAQMAAAD+wSzIAAAABlBMVEX///+0PCjR"
    "01S3AAAAGElEQVR42mNgYGBgsGFiYGJgYmBgYGAAAALUAEMQ6XlWAAAAAElFTkSuQmCC"
)
_EXAMPLE_CODES = [[0.0] * 10] * 4
AlphaField = Annotated[bool, Field(description="Return RGBA instead of RGB on white.")]
SwapField = Annotated[tuple[str, str], Field(description="The old label, then the new one.")]


def make_example_config(body: dict) -> ConfigDict:
    """Return a pydantic config that shows `body` as the schema's OpenAPI example."""
    return ConfigDict(json_schema_extra={"examples": [body]})


class RequestBody(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, str_max_length=MAX_TEXT_LENGTH)


class ImagesRequest(RequestBody):
    model_config = make_example_config({"images": [EXAMPLE_PNG]})
    images: list[Base64Bytes] = Field(
        min_length=1, max_length=MAX_IMAGES, description="Image files in base64."
    )


class DecodeRequest(RequestBody):
    model_config = make_example_config({"codes": [_EXAMPLE_CODES]})
    codes: list[list[list[float]]] = Field(
        min_length=1, max_length=MAX_IMAGES, description="Codes of shape (n, 4, 10)."
    )
    alpha: AlphaField = False
    shape: list[list[float]] | None = Field(
        None, max_length=MAX_IMAGES, description="Shape to warp to: one for all, or one per image."
    )


class GenerateRequest(RequestBody):
    model_config = make_example_config({"count": 4, "seed": 0})
    count: int = Field(1, ge=1, le=MAX_IMAGES)
    seed: int = Field(0, ge=0, lt=2**63)
    alpha: AlphaField = False


class SpecimenRequest(RequestBody):
    """Exactly one of `image`, `item` and `codes`."""

    needs_specimen: ClassVar[bool] = True
    image: Base64Bytes | None = Field(None, description="An image file in base64.")
    item: str | None = Field(None, description="The id of an item of the collection.")
    codes: list[list[float]] | None = Field(None, description="Shape (4, 10); JSON only.")


class SearchRequest(SpecimenRequest):
    """At most one of `image`, `item` and `codes`. With none, `text` or labels are required."""

    needs_specimen: ClassVar[bool] = False
    model_config = make_example_config({"image": EXAMPLE_PNG, "k": 5})
    k: int = Field(10, ge=1, le=MAX_K)
    text: str | None = Field(None, description="Free-text query. Needs a text encoder.")
    space: str | None = Field(None, description="One of the spaces that /v1/model lists.")
    with_labels: list[str] = Field([], alias="with", max_length=MAX_LABELS)
    without_labels: list[str] = Field([], alias="without", max_length=MAX_LABELS)
    swap: SwapField | None = None
    where: Annotated[list[str], Field(max_length=MAX_LABELS)] | str | dict[str, Any] = Field(
        [], description='Filters such as "year>=2019", or in JSON also {"year": {">=": 2019}}.'
    )
    offset: int = Field(0, ge=0, lt=MAX_SEARCH_DEPTH, description="Number of hits to skip.")
    method: str = Field(DEFAULT_METHOD, description=f"One of {', '.join(METHODS)}.")
    edit_weight: float | None = Field(
        None, description="Higher favours the labels, lower favours image similarity."
    )
    distance: str | None = Field(None, description=f"For the ladder: {', '.join(DISTANCES)}.")
    power: float | None = Field(None, description="The order of the minkowski distance.")


class BatchSearchRequest(RequestBody):
    model_config = make_example_config({"queries": [{"image": EXAMPLE_PNG, "k": 5}]})
    queries: list[SearchRequest] = Field(min_length=1, max_length=MAX_IMAGES)


class EmbedRequest(ImagesRequest):
    space: str | None = Field(None, description="One of the spaces that /v1/model lists.")


class EditRequest(SpecimenRequest):
    model_config = make_example_config(
        {"image": EXAMPLE_PNG, "swap": ["red", "blue"], "strengths": [0, 0.5, 1]}
    )
    swap: SwapField
    strengths: list[Annotated[float, Field(ge=-MAX_STRENGTH, le=MAX_STRENGTH)]] = Field(
        [1.0],
        min_length=1,
        max_length=MAX_IMAGES,
        description="One image per value: 0 is the unedited specimen, and 1 the full edit.",
    )
    alpha: AlphaField = False


class ResponseBody(BaseModel):
    model: str = Field(description="Model version. Changes with the networks or templates.")


class HealthResponse(ResponseBody):
    status: str


class ModelInfoResponse(ResponseBody):
    labels: list[str]
    label_columns: list[LabelColumn]
    columns: list[str] = Field(description="Label table columns that `where` can filter by.")
    spaces: list[str]
    items: int
    collection: int = Field(description="The collection's version.")
    picture: tuple[int, int] | None = Field(description="The ladder's height and width.")
    can_generate: bool
    can_segment: bool
    recolouring_notice: str = Field(
        "", description="Not empty if the model's images are recoloured."
    )
    can_write: bool = False
    reads_words: bool = False
    device: str
    limits: dict[str, int]
    warnings: list[str] = Field(description="For example, why a newer model failed to load.")


class ImageQueryResponse(ResponseBody):
    verdicts: list[Verdict] = Field(
        [], description="Per image: like the collection, unlike it (out of distribution), or blank."
    )
    warnings: list[str] = Field(
        [], description="One per suspect image, and per name interpreted as free text."
    )


class EncodeResponse(ImageQueryResponse):
    codes: list[list[list[float]]]
    likelihood: list[float]
    rarity: list[float]
    shape: list[list[float]] | None = Field(None, description="(n, k), if the model has an atlas.")


class ImagesResponse(ResponseBody):
    images: list[str] = Field(description="PNG files in base64.")


class EditResponse(ImagesResponse, ImageQueryResponse):
    codes: list[list[list[float]]]


class SegmentResponse(ImagesResponse):
    masks: list[str] = Field(description="Grey PNG files in base64, of the same sizes.")
    certainty: list[float]


class ClassifyResponse(ImageQueryResponse):
    labels: list[str]
    probabilities: list[list[float | None]] = Field(
        description="An image's values are null unless its verdict is like."
    )


class SearchResponse(ImageQueryResponse):
    hits: list[dict[str, object]] = Field(
        description="Best first: id, file, score, similarity, probabilities and the item's columns."
    )
    columns: list[str] = Field([], description="The label table's names of the hits' columns.")


class BatchSearchResponse(ResponseBody):
    results: list[SearchResponse] = Field(description="One for each query.")


class EmbedResponse(ImageQueryResponse):
    space: str
    vectors: list[list[float]]


class ItemSummary(BaseModel):
    id: str
    file: str
    columns: dict[str, object]


class ItemListResponse(ResponseBody):
    total: int = Field(description="Number of matching items, over all pages.")
    items: list[ItemSummary]
    next: int | None = Field(None, description="The next page's `after`, if there may be one.")


class ItemResponse(ResponseBody, ItemSummary):
    labels: list[str] = Field(description="The item's labels in the label table.")
    probabilities: dict[str, float] = Field(description="Predicted probability of each label.")
    codes: list[list[float]] | None = None
    likelihood: float | None = None
    rarity: float | None = None


class ErrorResponse(BaseModel):
    error: str
