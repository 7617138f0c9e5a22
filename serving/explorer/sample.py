"""Choose the items that the map shows."""

import numpy as np

from serving.collection.collection import Collection
from serving.explorer.schemas import MAX_MAP_POINTS


def sample_map_rows(collection: Collection) -> np.ndarray:
    """Return all row indices, or a sorted, seeded sample of `MAX_MAP_POINTS` if there are more."""
    count = len(collection)
    if count <= MAX_MAP_POINTS:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).choice(count, MAX_MAP_POINTS, replace=False))
