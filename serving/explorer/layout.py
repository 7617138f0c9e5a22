"""Compute the 2-D positions of items on the map of one search space."""

import numpy as np

from catalog.runtime.errors import make_unknown_name_error
from index.vectors import get_space_vectors
from serving.explorer.sample import sample_map_rows
from serving.explorer.schemas import LayoutResponse, encode_base64_array
from serving.model.model import Model

MAX_COORDINATE = np.iinfo(np.uint16).max


def check_space(model: Model, space: str) -> None:
    """Raise UserError if `space` is not one of `model.spaces`."""
    if space not in model.spaces:
        raise make_unknown_name_error("space", space, model.spaces)


def compute_layout(model: Model, space: str) -> LayoutResponse:
    """Return the t-SNE layout of `space`, with each axis scaled to 0..MAX_COORDINATE."""
    # Imported lazily because t-SNE's libraries would add 1–2 s to replica startup.
    from studies.statistics.embedding import compute_landmark_tsne

    points = compute_landmark_tsne(
        get_space_vectors(space, model.collection.arrays), sample_map_rows(model.collection)
    )
    low, high = points.min(0), points.max(0)
    scaled = 0.5 + (points - (low + high) / 2) / np.maximum(high - low, 1e-9)
    return LayoutResponse(
        model=model.version, places=encode_base64_array(np.rint(scaled * MAX_COORDINATE), "<u2")
    )
