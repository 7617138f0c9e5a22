"""Expose a model directory through MLflow's pyfunc flavour."""

from typing import Any

import numpy as np

from catalog.codes import CODE_NAMES
from catalog.runtime.csv_writer import disambiguate_column_names
from serving.model.model import Model
from serving.model.ood_detection import OodResult, iter_ood_results

IMAGE_COLUMN = "image"
"""The only input column. It holds the bytes of image files."""


class PyfuncPredictor:
    """Predicts codes, likelihood, rarity and label probabilities, as far as the model has them."""

    def __init__(self, model: Model) -> None:
        self._model = model
        ladder_columns = [*CODE_NAMES, "likelihood", "rarity"] if model.has_ladder else []
        self.columns = ladder_columns + disambiguate_column_names(model.labels, ladder_columns)

    def predict(self, table: Any, params: dict | None = None) -> Any:
        """Map a DataFrame of images to one with `self.columns`. MLflow installs pandas."""
        import pandas

        images, empty = list(table[IMAGE_COLUMN]), np.zeros((0, len(self.columns)), np.float32)
        blocks = map(self._predict_batch, iter_ood_results(self._model, map(bytes, images)))
        return pandas.DataFrame(np.concatenate([empty, *blocks]), table.index, self.columns)

    def _predict_batch(self, batch: OodResult) -> np.ndarray:
        model, blocks, image_count = self._model, [], len(batch.images)
        if model.has_ladder:
            blocks += [batch.codes.reshape(image_count, -1), batch.typicality]
        if model.labels:
            blocks.append(model.classify_batch(batch))
        return np.hstack([np.zeros((image_count, 0)), *blocks], dtype=np.float32)


def _load_pyfunc(folder: str) -> PyfuncPredictor:
    """Load the model directory `folder`. MLflow looks this function up by name."""
    return PyfuncPredictor(Model(folder))
