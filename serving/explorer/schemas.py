"""Define the request and response bodies of the explorer's routes, and their limits."""

from base64 import b64encode
from typing import Literal

import numpy as np
from pydantic import Field

from catalog.codes import CODES_PER_LEVEL, LEVEL_COUNT
from serving.http.schemas import ImageQueryResponse, RequestBody, ResponseBody

MAX_MAP_POINTS = 100_000
MAX_THUMBNAIL_COUNT = 256
MAX_IMAGE_WIDTH = 2048


def encode_base64_array(values: np.ndarray, dtype: str) -> str:
    """Encode `values` as base64 bytes of `dtype`, which the page reads into a typed array."""
    return b64encode(values.astype(dtype).tobytes()).decode()


class OverviewResponse(ResponseBody):
    """The items on the map. Layout and colour-by responses use the same order."""

    edition: str
    """The collection digest, which the page sends back so that stale requests are rejected."""
    ids: list[str]
    files: list[str]
    colourings: list[str]
    """The names of the variables that the map can be coloured by."""
    reach: list[float]
    """The maximum absolute value of each of the 40 codes; empty without a ladder."""
    dead: list[bool]
    """Whether each code has a negligible effect on the decoded image."""
    has_evidence: bool
    """Whether the model has the gradient graph that "evidence" attribution maps need."""


class LayoutResponse(ResponseBody):
    places: str
    """(n, 2) uint16 map coordinates, in base64."""


class ColourByResponse(ResponseBody):
    classes: tuple[str, ...]
    """Class names; empty for a numeric variable."""
    values: str
    """(n,) float32 numeric values or class indices, in base64. NaN if unknown."""


class SeparationResponse(ResponseBody):
    scores: dict[str, float]
    """Per level: 0 at chance, 1 if neighbours always agree. Empty if there are too few items."""
    best: list[str]


class PhotoAnalysisResponse(ImageQueryResponse):
    preview: str
    thumbnail: str
    """The preprocessed image. This and `preview` are JPEG files in base64."""
    probabilities: dict[str, float]
    codes: list[list[float]] | None = None
    likelihood: float | None = None
    rarity: float | None = None


class MeaningsResponse(ResponseBody):
    """Descriptions of the 40 codes."""

    changes: list[str]
    sentences: list[str]


class ThumbnailsRequest(RequestBody):
    ids: list[str] = Field(max_length=MAX_THUMBNAIL_COUNT)


class ItemExportRequest(RequestBody):
    ids: list[str] = Field(min_length=1, max_length=MAX_MAP_POINTS)


class CodesRequest(RequestBody):
    codes: list[float] = Field(
        min_length=LEVEL_COUNT * CODES_PER_LEVEL, max_length=LEVEL_COUNT * CODES_PER_LEVEL
    )


class ImageExportRequest(CodesRequest):
    width: int | None = Field(None, le=MAX_IMAGE_WIDTH)
    background: str | None = None


class AttributionRequest(CodesRequest):
    level: int = Field(ge=0, lt=LEVEL_COUNT)
    kind: Literal["acts", "evidence"]
