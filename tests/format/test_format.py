"""Backward compatibility with the models, collections and configs that each release stored.

Users have directories like these, so a fixture is never regenerated: a new format gets its own.
"""

import json
import re
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import tomli_w
import torch

import eyespot
from cluster.presets.loader import load_run_config
from cluster.sweeps.search_space import load_search_space
from eyespot.fit_options import parse_overrides
from studies.report.training_history import TrainingHistory
from trainers.checkpoints import load_network
from trainers.images import Canvas
from trainers.ladder.networks import LadderAutoencoder

FORMAT_1, FORMAT_2 = (Path(__file__).parent / version for version in "12")
TOLERANCE = 1e-3
"""Relative and absolute, for every recorded float."""
RENAMED_SETTINGS = {"plenty": "augment_below", "likeness_weight": "guide_weight"}
"""Maps format 1's names of `ladder` settings to their current names."""

parametrize_formats = pytest.mark.parametrize(
    "fixture_directory", [FORMAT_1, FORMAT_2], ids=["1", "2"]
)
parametrize_collections = pytest.mark.parametrize("collection_name", [None, "collection"])


def list_query_images(fixture_directory):
    return sorted(fixture_directory.glob("*.png"))


def list_stored_files(fixture_directory, pattern="*"):
    """Return (fixture_directory, relative_path) for the model's non-empty, non-hidden files."""
    model_directory = fixture_directory / "model"
    paths = [
        path.relative_to(model_directory).as_posix()
        for path in sorted(model_directory.rglob(pattern))
        if path.is_file() and path.stat().st_size and not path.name.startswith(".")
    ]
    return [
        pytest.param(fixture_directory, path, id=f"{fixture_directory.name}/{path}")
        for path in paths
    ]


def copy_fixture(fixture_directory, destination):
    """Copy the model and any separate collection, without their modification times."""
    for name in ("model", "collection"):
        if (source := fixture_directory / name).exists():
            shutil.copytree(source, destination / name, copy_function=shutil.copyfile)
    return destination


def load_model(directory, collection_name=None):
    collection = directory / collection_name if collection_name else None
    return eyespot.load(directory / "model", collection=collection, device="cpu")


def load_traits(directory):
    """Read every file of the model, as `load` alone defers reading `traits/`."""
    return load_model(directory).traits


def read_answers(fixture_directory, name):
    return json.loads((fixture_directory / f"{name}.json").read_text("utf-8"))


def get_attributes(instance, names):
    return {name: getattr(instance, name) for name in names.split()}


def get_files_by_id(model, image):
    return {hit.id: hit.file for hit in model.search(image, 100)}


def assert_matches(actual, expected, path="answers"):
    """Compare JSON values recursively: floats to within TOLERANCE, and all others exactly."""
    if isinstance(actual, np.ndarray):
        actual = actual.tolist()
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for key, value in expected.items():
            assert_matches(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, value in enumerate(expected):
            assert_matches(actual[index], value, f"{path}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, TOLERANCE, TOLERANCE, nan_ok=True), path
    else:
        assert actual == expected, path


def compute_common_answers(model, images):
    """Make the calls that every format supports."""
    codes = model.encode(images)
    searches = {
        "ladder": model.search(images[0], 3),
        "z2": model.search(images[0], 3, space="z2"),
        "templates": model.search(images[0], 3, space="templates"),
        "swap": model.search(images[0], 3, swap=("green", "red")),
    }
    numbers = {
        "prepared": model.prepare(images)[:, 5::5, 5::6],
        "codes": codes,
        "decoded": model.decode(codes)[:, 5::5, 5::6],
        "generated": model.generate(1)[:, 5::5, 5::6],
        "typicality": model.typicality(*model.describe(images)),
        "probabilities": model.classify(images),
        "scores": [hit.score for hits in searches.values() for hit in hits],
    }
    return {
        "labels": model.labels,
        "hits": {name: [f"{hit.id} {hit.file}" for hit in hits] for name, hits in searches.items()},
        "numbers": {name: np.ravel(values).tolist() for name, values in numbers.items()},
    }


def compute_model_answers(model, images):
    """Make the calls that read format 2's atlas, templates and code effects."""
    points, shapes = np.array([[40.0, 35.0], [80.0, 50.0]]), model.shape(images)
    atlas_points = model.to_atlas(images[0], points)
    return {
        "spaces": list(model.spaces),
        "effects": np.ravel(model.manifest.effects),
        "shape": shapes,
        "to_atlas": atlas_points,
        "from_atlas": model.from_atlas(images[0], atlas_points),
        "decoded_with_shape": model.decode(model.encode(images), True, shapes).mean((1, 2)),
        "embeddings": {space: model.embed(images[0], space)[0, :8] for space in model.spaces},
        "explanations": [
            [
                get_attributes(departure, "label probability cosine threshold towards away")
                for departure in departures
            ]
            for departures in model.explain(images)
        ],
    }


def compute_collection_answers(model, images, output_directory):
    """Make the calls that read format 2's segments, tombstones, added labels and traits."""
    queries = {space: {"space": space} for space in model.spaces} | {
        "swap": {"swap": ("green", "red")},
        "with_added_label": {"with_labels": [model.labels[-1]]},
        "without_label": {"without_labels": ["green"]},
        "where_text": {"where": {"site": "north"}},
        "where_number": {"where": "year>2020"},
    }
    if model.traits.num_columns:
        queries["where_trait"] = {"where": "eyespot_count>0"}
    model.export(export_path := output_directory / "items.parquet", "shape")
    return {
        "labels": model.labels,
        "probabilities": model.classify(images),
        "items": pq.read_table(export_path).to_pydict(),
        "traits": model.traits.to_pydict(),
        "searches": {
            name: [
                get_attributes(hit, "id file score similarity probabilities columns")
                for hit in model.search(images[0], 3, **options)
            ]
            for name, options in queries.items()
        },
    }


def measure_query_images(model, output_directory):
    """Measure with the palette, regions, marks and scale that the model stores."""
    (image_directory := output_directory / "images").mkdir()
    for image in list_query_images(FORMAT_2):
        shutil.copy(image, image_directory)
    return eyespot.measure(model, image_directory, quiet=True).to_dict("list")


@parametrize_formats
def test_common_calls_match_recorded_answers(fixture_directory, tmp_path):
    model = load_model(copy_fixture(fixture_directory, tmp_path))
    actual = compute_common_answers(model, list_query_images(fixture_directory))
    assert_matches(actual, read_answers(fixture_directory, "answers"))


def test_atlas_and_template_calls_match_recorded_answers(tmp_path):
    model = load_model(copy_fixture(FORMAT_2, tmp_path))
    actual = compute_model_answers(model, list_query_images(FORMAT_2))
    assert_matches(actual, read_answers(FORMAT_2, "model-answers"))


@parametrize_collections
def test_collection_matches_recorded_answers(collection_name, tmp_path):
    model = load_model(copy_fixture(FORMAT_2, tmp_path), collection_name)
    actual = compute_collection_answers(model, list_query_images(FORMAT_2), tmp_path)
    expected = read_answers(FORMAT_2, "collection-answers")[collection_name or "model"]
    assert_matches(actual, expected)


def test_measure_matches_recorded_answers_and_preserves_stored_traits(tmp_path):
    actual = measure_query_images(load_model(copy_fixture(FORMAT_2, tmp_path)), tmp_path)
    assert_matches(actual, read_answers(FORMAT_2, "measure-answers"))
    expected_traits = read_answers(FORMAT_2, "collection-answers")["model"]["traits"]
    assert_matches(load_model(tmp_path).traits.to_pydict(), expected_traits)


@pytest.mark.parametrize(
    ("fixture_directory", "collection_name"),
    [(FORMAT_1, None), (FORMAT_2, None), (FORMAT_2, "collection")],
    ids=["1", "2", "2-collection"],
)
def test_collection_persists_add_remove_and_compact(fixture_directory, collection_name, tmp_path):
    query_image, new_image = list_query_images(fixture_directory)
    model = load_model(copy_fixture(fixture_directory, tmp_path), collection_name)
    expected = get_files_by_id(model, query_image)
    [added_id] = model.index.add(new_image).added
    expected[added_id] = new_image.name
    assert get_files_by_id(load_model(tmp_path, collection_name), query_image) == expected
    model.index.remove([removed_id := next(iter(expected))])
    model.index.compact()
    del expected[removed_id]
    assert get_files_by_id(load_model(tmp_path, collection_name), query_image) == expected


@parametrize_collections
def test_stored_item_can_be_relabelled(collection_name, tmp_path):
    model = load_model(copy_fixture(FORMAT_2, tmp_path), collection_name)
    query_image = list_query_images(FORMAT_2)[0]
    item_id = model.search(query_image, 1)[0].id
    model.index.relabel({item_id: {"site": "summit"}})
    hits = load_model(tmp_path, collection_name).search(query_image, where={"site": "summit"})
    assert [hit.id for hit in hits] == [item_id]


@parametrize_collections
def test_added_labels_can_be_added_and_removed(collection_name, tmp_path):
    model = load_model(copy_fixture(FORMAT_2, tmp_path), collection_name)
    *other_labels, stored_label = model.labels
    model.add_label("new", list_query_images(FORMAT_2))
    assert set(load_model(tmp_path, collection_name).labels) == {*other_labels, stored_label, "new"}
    model.remove_label(stored_label)
    assert set(load_model(tmp_path, collection_name).labels) == {*other_labels, "new"}


@parametrize_formats
def test_ladder_init_loads_weights_that_match_onnx_graphs(fixture_directory):
    config = load_run_config("quick", None, {"ladder.init": str(fixture_directory / "model")})
    initial_model, model = config.initial_model, load_model(fixture_directory)
    ladder = LadderAutoencoder(config.ladder, Canvas(*initial_model.frame, is_opaque=False))
    load_network(initial_model.weights_path, "ladder", ladder)
    images = list_query_images(fixture_directory)
    codes = ladder.eval().encoder(torch.from_numpy(model.prepare(images)).permute(0, 3, 1, 2))
    np.testing.assert_allclose(codes.detach(), model.encode(images), atol=1e-2)


@pytest.mark.parametrize(
    "config_path",
    [FORMAT_1 / "config.toml", FORMAT_2 / "config.toml", FORMAT_2 / "run" / "config.toml"],
    ids=["1", "2", "2-run"],
)
def test_stored_config_round_trips(config_path):
    expected = tomllib.loads(config_path.read_text())
    expected["ladder"] = {
        RENAMED_SETTINGS.get(name, name): value for name, value in expected["ladder"].items()
    }
    actual = tomllib.loads(load_run_config("standard", config_path, {}).to_toml())
    assert_contains(actual, expected)


def assert_contains(actual, expected):
    for name, value in expected.items():
        if isinstance(value, dict):
            assert_contains(actual[name], value)
        else:
            assert actual[name] == value, name


@pytest.mark.parametrize(("old_name", "new_name"), RENAMED_SETTINGS.items())
def test_old_setting_name_is_migrated_in_stored_config(old_name, new_name, tmp_path):
    stored_text = (FORMAT_1 / "config.toml").read_text()
    config_path = tmp_path / "config.toml"
    config_path.write_text(re.sub(rf"{old_name} = .*", f"{old_name} = 3", stored_text))
    assert getattr(load_run_config("paper", config_path, {}).ladder, new_name) == 3
    overridden = load_run_config("paper", config_path, {f"ladder.{new_name}": 4})
    assert getattr(overridden.ladder, new_name) == 4


@pytest.mark.parametrize(("old_name", "new_name"), RENAMED_SETTINGS.items())
def test_old_setting_name_is_rejected_in_flag_partial_config_and_study(
    old_name, new_name, tmp_path
):
    config_path, study_path = tmp_path / "settings.toml", tmp_path / "study.toml"
    config_path.write_text(f"[ladder]\n{old_name} = 3")
    study_path.write_text(f"ladder.{old_name} = [5, 6]")
    expected_message = f"ladder.{old_name} was renamed. Use ladder.{new_name}"
    with pytest.raises(eyespot.UserError, match=expected_message):
        load_run_config("quick", None, parse_overrides([f"ladder.{old_name}=2"]))
    with pytest.raises(eyespot.UserError, match=expected_message):
        load_run_config("quick", config_path, {})
    with pytest.raises(eyespot.UserError, match=expected_message):
        load_search_space(
            str(study_path), lambda overrides: load_run_config("quick", None, overrides)
        )


@pytest.mark.parametrize("has_heads_without_atlas", [False, True])
def test_stored_single_step_config_migrates_to_closed_form(has_heads_without_atlas, tmp_path):
    stored = tomllib.loads((FORMAT_2 / "config.toml").read_text())
    stored["ladder"] |= {"steps": 1, "linear_heads": has_heads_without_atlas}
    (config_path := tmp_path / "config.toml").write_text(tomli_w.dumps(stored))
    config = load_run_config("quick", config_path, {})
    assert config.ladder.is_closed_form == has_heads_without_atlas
    assert config.apply_atlas_overrides().ladder.is_closed_form
    overridden = load_run_config("quick", config_path, {"ladder.steps": 400})
    assert overridden.apply_atlas_overrides(has_shared_markings=True).ladder.finetune_steps == 400


@pytest.mark.parametrize(("steps", "expected_solver"), [(1, "closed"), (12, None)])
def test_stored_training_settings_migrate_to_closed_form(steps, expected_solver, tmp_path):
    model_directory = copy_fixture(FORMAT_2, tmp_path) / "model"
    stored = read_answers(model_directory, "training")
    stored["settings"]["ladder.steps"] = steps
    (model_directory / "training.json").write_text(json.dumps(stored))
    history = TrainingHistory.load_history(model_directory)
    assert history.settings.get("ladder.solver") == expected_solver


@pytest.mark.parametrize(
    ("fixture_directory", "relative_path"),
    [*list_stored_files(FORMAT_1), *list_stored_files(FORMAT_2)],
)
def test_corrupt_file_raises_error_with_its_path(fixture_directory, relative_path, tmp_path):
    path = copy_fixture(fixture_directory, tmp_path) / "model" / relative_path
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2])
    with pytest.raises(eyespot.UserError, match=re.escape(relative_path)):
        load_traits(tmp_path)
    # A model without labels/manifest.json is valid: it has no added labels.
    if relative_path != "labels/manifest.json":
        path.unlink()
        with pytest.raises(eyespot.UserError, match=re.escape(relative_path)):
            load_traits(tmp_path)


@pytest.mark.parametrize(
    ("fixture_directory", "relative_path"),
    [*list_stored_files(FORMAT_1, "manifest.json"), *list_stored_files(FORMAT_2, "manifest.json")],
)
def test_newer_format_raises_upgrade_error(fixture_directory, relative_path, tmp_path):
    path = copy_fixture(fixture_directory, tmp_path) / "model" / relative_path
    path.write_text(json.dumps({"format": 99, "unknown_field": []}))
    with pytest.raises(eyespot.UserError, match=r"model.* has format 99.*Upgrade"):
        load_traits(tmp_path)
