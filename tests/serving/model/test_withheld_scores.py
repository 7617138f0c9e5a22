"""Every interface withholds the label scores of blank and out-of-distribution images."""

import csv
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fastapi.testclient import TestClient

from catalog.images.codec import Photo, encode_image
from catalog.runtime.errors import DoubtfulImage
from catalog.runtime.progress import NullProgress
from eyespot.jobs.tables import write_scores
from serving.application import create_app
from serving.explorer.photo_analysis import analyse_photo
from serving.model import ood_detection
from serving.model.model import Model
from serving.pyfunc import PyfuncPredictor

FORMAT_DIRECTORY = Path(__file__).parents[2] / "format" / "2"
SPECIMEN_PATH = FORMAT_DIRECTORY / "moth0024.png"


@pytest.fixture(scope="module")
def stored_model():
    return Model(FORMAT_DIRECTORY / "model", read_only=True)


@pytest.fixture
def image_paths(tmp_path):
    """A blank image, an out-of-distribution image and a specimen."""
    squares = np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype=np.uint8)
    files = {
        "0-grey.png": encode_image(np.full((120, 160, 3), 128, np.uint8)),
        "1-squares.png": encode_image(squares.repeat(20, 0).repeat(20, 1)),
        "2-moth.png": SPECIMEN_PATH.read_bytes(),
    }
    (directory := tmp_path / "images").mkdir()
    for name, content in files.items():
        (directory / name).write_bytes(content)
    return sorted(directory.iterdir())


def test_classify_returns_nan_rows_and_warns(stored_model, image_paths):
    with pytest.warns(DoubtfulImage, match="withheld") as records:
        scores = stored_model.classify(image_paths)
    assert scores.shape == (3, len(stored_model.labels)) and scores.dtype == np.float32
    assert np.isnan(scores[:2]).all()
    expected = stored_model.compute_label_scores(SPECIMEN_PATH)[0]
    np.testing.assert_allclose(scores[2], expected, atol=1e-5)
    blank_warning, ood_warning = (str(record.message) for record in records)
    assert "0-grey.png: the image has no visible edges" in blank_warning
    assert "1-squares.png is unlike the collection" in ood_warning
    assert stored_model.classify([]).shape == (0, len(stored_model.labels))


def test_ladder_inputs_are_checked(stored_model):
    (prepared,) = stored_model.prepare(SPECIMEN_PATH)
    with pytest.warns(DoubtfulImage, match=r"No specimen was found in images\[1\]"):
        scores = stored_model.classify([prepared, np.full_like(prepared, 0.5)])
    np.testing.assert_allclose(scores[0], stored_model.compute_label_scores(prepared)[0], atol=1e-5)
    assert np.isnan(scores[1]).all()


def test_explain_pyfunc_and_explorer_withhold_scores(stored_model, image_paths):
    table = pd.DataFrame({"image": [path.read_bytes() for path in image_paths]})
    with pytest.warns(DoubtfulImage):
        assert [*map(bool, stored_model.explain(image_paths))] == [False, False, True]
    with pytest.warns(DoubtfulImage):
        predictions = PyfuncPredictor(stored_model).predict(table)
    assert predictions[stored_model.labels].isna().all(axis=1).tolist() == [True, True, False]
    analyses = [analyse_photo(stored_model, Photo.from_path(path)) for path in image_paths]
    assert [bool(analysis.probabilities) for analysis in analyses] == [False, False, True]


@pytest.mark.parametrize("explain", [False, True])
def test_score_table_has_empty_cells_and_logs_reasons(stored_model, image_paths, tmp_path, explain):
    messages = []

    class RecordingProgress(NullProgress):
        def log_message(self, message):
            messages.append(message)

    output_path = tmp_path / "scores.csv"
    write_scores(stored_model, image_paths[0].parent, output_path, RecordingProgress(), explain)
    _, blank_row, ood_row, specimen_row = csv.reader(output_path.read_text().splitlines())
    assert not any(blank_row[1:] + ood_row[1:]) and all(specimen_row)
    assert sum("withheld" in message for message in messages) == 2


def test_rare_image_is_classified_only_if_in_collection(stored_model, monkeypatch):
    monkeypatch.setattr(ood_detection, "MAX_RARITY", -100.0)
    with pytest.warns(DoubtfulImage, match="rarity"):
        assert np.isnan(stored_model.classify(SPECIMEN_PATH)).all()
    row_lookup = {Photo.from_path(SPECIMEN_PATH).digest: [0]}.get
    monkeypatch.setattr(
        type(stored_model.collection), "find_rows_by_digest", staticmethod(row_lookup)
    )
    with warnings.catch_warnings(action="error"):
        assert np.isfinite(stored_model.classify(SPECIMEN_PATH)).all()


def test_http_returns_null_scores(stored_model, image_paths):
    client = TestClient(create_app(stored_model), "http://localhost", client=("127.0.0.1", 1))
    files = [("images", (path.name, path.read_bytes())) for path in image_paths]
    response = client.post("/v1/classify", files=files).json()
    assert response["verdicts"] == ["blank", "unlike", "like"]
    assert response["probabilities"][:2] == [[None] * len(stored_model.labels)] * 2
    expected = stored_model.classify(SPECIMEN_PATH)[0]
    np.testing.assert_allclose(response["probabilities"][2], expected, atol=1e-5)
