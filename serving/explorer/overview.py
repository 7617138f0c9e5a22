"""Describe the items on the explorer's map and the features available for them."""

import hashlib

import numpy as np

from serving.explorer import colour_by
from serving.explorer.sample import sample_map_rows
from serving.explorer.schemas import OverviewResponse
from serving.model.model import Model
from studies.statistics.scales import find_dead_codes


def compute_collection_digest(model: Model) -> str:
    """Return a digest of the model version and the collection, equal across replicas."""
    checksums = [segment.manifest.checksums for segment in model.collection.segments]
    return hashlib.sha256(f"{model.version} {checksums}".encode()).hexdigest()[:12]


def build_overview(model: Model) -> OverviewResponse:
    # Imported lazily to keep replica startup fast.
    from serving.model.manifest import GRADIENT_GRAPH

    collection, effects = model.collection, model.manifest.effects
    rows = sample_map_rows(collection)
    return OverviewResponse(
        model=model.version,
        edition=compute_collection_digest(model),
        ids=collection.entries["id"].take(rows).to_pylist(),
        files=[collection.items.files[row] for row in rows],
        colourings=colour_by.list_variable_names(model),
        reach=compute_max_abs_codes(model).ravel().tolist() if model.has_ladder else [],
        dead=find_dead_codes(np.array(effects)).ravel().tolist() if effects else [],
        has_evidence=GRADIENT_GRAPH in model.manifest.checksums,
    )


def compute_max_abs_codes(model: Model) -> np.ndarray:
    """Return the (4, 10) maximum absolute value of each code over the map's items."""
    return np.abs(model.collection.arrays["codes"][sample_map_rows(model.collection)]).max(0)
