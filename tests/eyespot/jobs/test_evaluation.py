"""`evaluate` does not score other photographs of the specimens that a model was trained on."""

import shutil

import pytest

import eyespot
from catalog.runtime.errors import UserError
from catalog.runtime.progress import NullProgress
from eyespot.jobs import evaluation


@pytest.fixture
def evaluate_rows(tmp_path, pytestconfig):
    """Return a function that evaluates table rows for one training image and two new images."""
    fixture_directory = pytestconfig.rootpath / "tests" / "format" / "2"
    (images := tmp_path / "images").mkdir()
    shutil.copy(fixture_directory / "run-inputs/images/moth0000.png", images / "trained.png")
    shutil.copy(fixture_directory / "moth0025.png", images / "a.png")
    shutil.copy(fixture_directory / "moth0024.png", images / "b.png")
    model = eyespot.load(shutil.copytree(fixture_directory / "model", tmp_path / "model"))

    def evaluate_table(*specimen_ids):
        rows = map(
            "{}.png,green,{},{}".format,
            ["trained", "a", "b"],
            ["train", "test", "test"],
            specimen_ids,
            strict=True,
        )
        (table := tmp_path / "labels.csv").write_text(
            "\n".join(["file,colour,split,specimen", *rows])
        )
        return evaluation.evaluate_model(model, images, table, "", NullProgress())

    return evaluate_table


def test_specimen_with_training_image_in_table_is_not_scored(evaluate_rows):
    assert evaluate_rows("x1", "x1", "x2")["images"] == 1
    with pytest.raises(UserError, match="Every image to score shows a specimen that the model"):
        evaluate_rows("x1", "x1", "x1")


def test_training_id_from_model_table_must_be_long_enough_to_match(evaluate_rows, monkeypatch):
    assert evaluate_rows("x1", "s1", "x2")["images"] == 2
    monkeypatch.setattr(evaluation, "MIN_GLOBAL_ID_LENGTH", 2)
    assert evaluate_rows("x1", "s1", "x2")["images"] == 1


def test_training_images_are_counted_but_not_scored(tmp_path, pytestconfig):
    fixture_directory = pytestconfig.rootpath / "tests" / "format" / "2"
    model = eyespot.load(shutil.copytree(fixture_directory / "model", tmp_path / "model"))
    (images := tmp_path / "images").mkdir()
    (table := tmp_path / "labels.csv").write_text("file,colour\ntrained.png,green\nnew.png,red\n")
    shutil.copy(fixture_directory / "run-inputs/images/moth0000.png", images / "trained.png")
    with pytest.raises(UserError, match="trained on 1 of these images"):
        evaluation.evaluate_model(model, images, table, "", NullProgress())
    shutil.copy(fixture_directory / "moth0025.png", images / "new.png")
    metrics = evaluation.evaluate_model(model, images, table, "", NullProgress())
    assert (metrics["images"], metrics["trained_on"]) == (1, 1)
    assert metrics["columns"]["colour"]["images"] == 1
