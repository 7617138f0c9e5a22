"""Define the arrays stored per item, and the vectors that each search space compares."""

from collections.abc import Mapping, Sequence

import numpy as np

from catalog.codes import LEVEL_NAMES
from catalog.labels.label_matrix import LabelColumn
from index.templates import Templates, calibrate_probabilities, l2_normalise

ItemArrays = Mapping[str, np.ndarray]
"""Any of codes, misfits, shape, templates, probabilities, cosines, features; one row per image."""
LADDER_SPACES = (*LEVEL_NAMES, "ladder")
SHAPE_SPACE, FEATURE_SPACE = "shape", "features"
CODE_SPACES = (*LADDER_SPACES, SHAPE_SPACE)
"""Spaces compared by distance. The others derive from a backbone and are compared by cosine."""


def compute_feature_arrays(
    features: np.ndarray,
    templates: Templates | None,
    columns: Sequence[LabelColumn],
    embedding_size: int | None = None,
) -> dict[str, np.ndarray]:
    """Return the item arrays that derive from a backbone's (n, d) `features`.

    With a text encoder, only the first `embedding_size` features are stored: the joint image–text
    embedding.
    """
    arrays = {FEATURE_SPACE: l2_normalise(features[:, :embedding_size])}
    if templates is None:
        return arrays
    evidence = templates.critics.compute_evidence(features)
    return arrays | {
        "templates": templates.compute_vectors(features),
        "probabilities": calibrate_probabilities(evidence, templates.calibration, columns),
        "cosines": evidence[..., 0],
    }


def list_spaces(arrays: ItemArrays) -> list[str]:
    """Return the names of the search spaces that `arrays` supports."""
    ladder_spaces = LADDER_SPACES if "codes" in arrays else ()
    other_spaces = (name for name in (SHAPE_SPACE, FEATURE_SPACE, "templates") if name in arrays)
    return [*ladder_spaces, *other_spaces]


def get_space_vectors(space: str, arrays: ItemArrays) -> np.ndarray:
    """Return the (n, d) vectors that `space` compares."""
    if space in LEVEL_NAMES:
        return arrays["codes"][:, LEVEL_NAMES.index(space)]
    return arrays["codes"].reshape(len(arrays["codes"]), -1) if space == "ladder" else arrays[space]
