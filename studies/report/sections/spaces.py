"""Build the embedding spaces in which the report compares its sample of images."""

import math
from dataclasses import dataclass

import numpy as np
from sklearn.metrics import pairwise_distances_chunked

from catalog.codes import LEVEL_NAMES
from catalog.preprocessing.views import BACKBONE_VIEW
from studies.report.context import ReportContext
from studies.statistics.embedding import fit_pca
from studies.statistics.variables import Variable

ALL_CODES_SPACE, PIXEL_SPACE, PERCEPTUAL_SPACE = "all codes", "raw pixels", "perceptual"
PIXEL_SIZE, BATCH_SIZE = 32, 32


@dataclass(frozen=True)
class EmbeddingSpace:
    """One representation of the sample. Its methods take the (n,) specimen index as `groups`."""

    name: str
    vectors: np.ndarray
    """(n, d), with one row per image in the sample."""

    def find_neighbours(self, row: int, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows outside the group of `row`, nearest first, and their distances."""
        other_rows = np.flatnonzero(groups != groups[row])
        distances = np.linalg.norm(self.vectors[other_rows] - self.vectors[row], axis=1)
        order = np.argsort(distances, kind="stable")
        return other_rows[order], distances[order]

    def compute_neighbour_accuracy(self, variable: Variable, groups: np.ndarray) -> float:
        """Return the leave-group-out 1-NN accuracy on labelled rows, or NaN with under 2 groups."""
        vectors, values, groups = (
            array[variable.known_mask] for array in (self.vectors, variable.values, groups)
        )
        if len(set(groups)) < 2:
            return np.nan

        def find_nearest(distances: np.ndarray, start: int) -> np.ndarray:
            is_same_group = groups[start : start + len(distances), None] == groups
            return np.where(is_same_group, np.inf, distances).argmin(1)

        chunks = pairwise_distances_chunked(vectors, reduce_func=find_nearest, working_memory=64)
        return float((values[np.concatenate(list(chunks))] == values).mean())


def build_embedding_spaces(context: ReportContext) -> list[EmbeddingSpace]:
    """Return the available spaces: each level, all codes, shape, pixels and backbone features."""
    inputs, rows = context.inputs, context.sample_rows
    spaces = []
    if inputs.ladder:
        codes = inputs.ladder.codes[rows].astype(np.float64)
        spaces += [EmbeddingSpace(name, codes[:, level]) for level, name in enumerate(LEVEL_NAMES)]
        spaces.append(EmbeddingSpace(ALL_CODES_SPACE, codes.reshape(len(rows), -1)))
    if names := inputs.preprocessor.plan.shape_names:
        spaces.append(EmbeddingSpace("shape", np.stack([*map(inputs.get_measure, names)], 1)[rows]))
    pixel_components = _reduce_by_pca(inputs.load_tiles(rows, PIXEL_SIZE) / np.float32(255))
    spaces.append(EmbeddingSpace(PIXEL_SPACE, pixel_components))
    if inputs.backbone:
        render_view = inputs.preprocessor.render_view
        batches = (
            np.stack([render_view(BACKBONE_VIEW, inputs.decode_thumbnail(row)) for row in batch])
            for batch in np.array_split(rows, math.ceil(len(rows) / BATCH_SIZE))
        )
        features = np.concatenate([inputs.backbone.extract_features(batch) for batch in batches])
        spaces.append(EmbeddingSpace(PERCEPTUAL_SPACE, _reduce_by_pca(features)))
    return spaces


def _reduce_by_pca(values: np.ndarray) -> np.ndarray:
    vectors = values.reshape(len(values), -1)
    return fit_pca(vectors).transform(vectors).astype(float)
