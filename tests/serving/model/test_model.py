"""`Model` and the model directory."""

import csv
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.distance import cdist

import eyespot
from catalog.images.codec import Photo
from catalog.images.formats.icc_profiles import SRGB_PRIMARIES, build_icc_profile
from catalog.images.pixels import composite_on_white
from catalog.preprocessing.dataset import PreprocessedDataset
from catalog.runtime.errors import DoubtfulImage
from catalog.runtime.progress import NullProgress
from catalog.synthetic.moths import derive_labels, render_specimen, sample_factors
from cluster.presets.loader import load_run_config
from eyespot import UserError
from eyespot.jobs.tables import write_scores
from image_encoders import SAMPLE_RGB, encode_tiff
from serving.model.manifest import LADDER_WEIGHTS_FILE
from trainers.images import Canvas, ImageDataset
from trainers.ladder.postprocess.export import load_ladder


def test_onnx_outputs_match_torch(run, model, paths):
    dataset = PreprocessedDataset(run / "pack")
    settings = load_run_config("quick", run / "config.toml", {}).ladder
    canvas = Canvas(*dataset.manifest.preparation.ladder_frame, dataset.manifest.opaque)
    ladder = load_ladder(run / "model" / LADDER_WEIGHTS_FILE, settings, canvas)
    images = ImageDataset(dataset.open_pixels("ladder"), np.arange(40)).load_images(
        slice(None), torch.device("cpu")
    )[:, :3]
    codes, reconstructions = ladder(images, torch.zeros(40, 4, 10))
    np.testing.assert_allclose(model.prepare(paths[:40]), images.permute(0, 2, 3, 1), atol=1e-6)
    np.testing.assert_allclose(model.encode(paths[:40]), codes, atol=1e-4)
    expected = reconstructions[:, :3].clamp(0, 1).permute(0, 2, 3, 1)
    np.testing.assert_allclose(model.decode(codes.numpy()), expected, atol=1e-4)


def test_all_input_types_give_same_codes(model, paths):
    path, array = paths[3], np.array(Image.open(paths[3]))
    image_inputs = [str(path), path.read_bytes(), array, array / 255, model.prepare(path)[0]]
    np.testing.assert_allclose(
        model.encode(image_inputs), np.repeat(model.encode(path), 5, 0), atol=1e-5
    )


def test_output_shapes_dtypes_and_seeding(model, paths):
    codes = model.encode(paths[:2])
    rgba = model.decode(codes, alpha=True)
    assert (codes.shape, rgba.shape, rgba.dtype) == ((2, 4, 10), (2, 20, 28, 4), np.float32)
    np.testing.assert_allclose(
        composite_on_white(rgba), model.decode(codes.reshape(2, 40)), atol=1e-6
    )
    assert rgba[:, 0, 14, 3].max() < 0.5 < rgba[:, 10, 14, 3].min()
    assert model.decode(model.encode([])).shape == (0, 20, 28, 3)
    assert np.array_equal(model.generate(3, seed=1), model.generate(3, seed=1))
    assert not np.array_equal(model.generate(3, seed=1), model.generate(3, seed=2))


def test_unseen_specimens_are_classified_and_reconstructed(model):
    factors = sample_factors(60, seed=9)
    moths = [render_specimen(moth_factors) for moth_factors in factors]
    predictions = np.array(model.labels[:4])[model.classify(moths)[:, :4].argmax(1)]
    expected = [derive_labels(moth_factors)["colour"] for moth_factors in factors]
    assert (predictions == expected).mean() > 0.9
    images = model.prepare(moths)
    error = np.square(model.decode(model.encode(images)) - images).mean()
    assert error < 0.8 * images.var(0).mean()


@pytest.mark.parametrize("space", ["z1", "z2", "z3", "z4", "ladder"])
def test_search_ranks_by_distance_and_excludes_query(model, paths, space):
    codes = model.encode(paths)
    vectors = codes.reshape(160, -1) if space == "ladder" else codes[:, int(space[1]) - 1]
    expected = np.linalg.norm(vectors - vectors[7], axis=1).argsort()[1:6]
    hits = model.search(paths[7], 5, space=space)
    assert [hit.file for hit in hits] == [paths[row].name for row in expected]


@pytest.mark.parametrize("space", ["ladder", "templates"])
def test_search_applies_label_constraints(model, paths, space):
    hits = model.search(paths[0], 5, space=space, swap=("green", "blue"), without_labels="banded")
    hit_labels = [(hit.columns["colour"], hit.columns["band"]) for hit in hits]
    assert hit_labels == [("blue", "unbanded")] * 5
    assert hits[0].probabilities == {"banded": 0, "green": 0, "blue": 1}
    # Items with an unknown label rank after the positives, by descending probability.
    all_hits = model.search(paths[0], 1000, space=space, with_labels=["blue"])
    unlabelled_hits = [hit for hit in all_hits if not hit.columns["colour"]]
    assert all_hits[-16:] == unlabelled_hits
    assert (
        unlabelled_hits[0].probabilities["blue"] > 0.5 > unlabelled_hits[-1].probabilities["blue"]
    )


@pytest.mark.parametrize(
    ("options", "metric"),
    [
        ({"distance": "cosine"}, {"metric": "cosine"}),
        ({"distance": "minkowski"}, {"metric": "cityblock"}),
        ({"distance": "minkowski", "power": 3}, {"metric": "minkowski", "p": 3}),
    ],
)
def test_search_supports_other_distance_metrics(model, paths, options, metric):
    codes = model.collection.arrays["codes"][:, 1]
    expected = cdist(codes[7:8], codes, **metric)[0].argsort()[1:9]
    hits = model.search(paths[7], 8, space="z2", **options)
    assert [hit.file for hit in hits] == [paths[row].name for row in expected]


def test_score_table_includes_top_label_explanations(model, paths, tmp_path):
    write_scores(model, paths[2], tmp_path / "scores.csv", NullProgress(), explain=True)
    header, row = csv.reader((tmp_path / "scores.csv").read_text().splitlines())
    scores, (explanations,) = model.classify(paths[2])[0], model.explain(paths[2])
    np.testing.assert_allclose(np.array(row[1:-1], float), scores, atol=1e-6)
    assert explanations[0].label == model.labels[scores.argmax()]
    assert header[-1] == "explanation" and row[-1].endswith(" | ".join(map(str, explanations)))


def test_hit_id_does_not_collide_with_table_id(model, paths):
    hit = model.search(paths[0], 1)[0].to_dict()
    assert hit["table_id"] == f"m{int(hit['file'][4:8])}"
    assert len(set(model.collection.ids)) == 160
    row = model.collection.ids.index(hit["id"])
    jpeg = model.collection.get_thumbnail(row)
    thumbnail = Photo.from_bytes(jpeg, "t").decode_rgba()[..., :3] / 255
    expected = composite_on_white(Photo.from_path(paths[row]).decode_rgba() / 255)
    assert np.abs(thumbnail - expected).mean() < 0.02


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda model, path: model.search(path, with_labels=["bleu"]), "Did you mean 'blue'"),
        (lambda model, path: model.search(path, swap=("red", "red")), "both with and without"),
        (lambda model, path: model.search(path, space="z5"), "Choose from z1"),
        (lambda model, path: model.search(path, method="best"), "Choose from default"),
        (lambda model, path: model.search(path, 0), "at least 1"),
        (lambda model, path: model.encode([path, "absent.png"]), "absent.png"),
        (lambda model, path: model.encode(np.full((9, 9, 3), 255.0)), "0..1"),
        (lambda model, path: model.decode(np.zeros((2, 10, 4))), "shape"),
        (lambda model, path: model.decode(np.full((1, 4, 10), np.nan)), "finite"),
    ],
)
def test_invalid_arguments_raise_user_error(model, paths, invalid_call, message):
    with pytest.raises(UserError, match=message):
        invalid_call(model, paths[0])


def test_model_directory_is_portable_without_torch_or_ray(run, model, paths, tmp_path):
    model_copy = shutil.copytree(run / "model", tmp_path / "relocated")
    program = (
        "import sys; sys.modules.update(torch=None, ray=None, mlflow=None); import eyespot; "
        "print(eyespot.load(sys.argv[1]).search(sys.argv[2], swap=('red', 'blue'))[0].id)"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", program, model_copy, paths[0]], text=True
    )
    assert output.strip() == model.search(paths[0], swap=("red", "blue"))[0].id
    local_paths = [
        str(local_path).encode() for local_path in (run.parent.parent, sys.prefix, "trainers/")
    ]
    for file in model_copy.rglob("*.*"):
        assert not any(local_path in file.read_bytes() for local_path in local_paths), file


@pytest.mark.parametrize(
    "name", ["decoder.onnx", "manifest.json", "collection/segments/1-0/codes.npy"]
)
def test_corrupt_file_error_names_file(run, tmp_path, name):
    model_copy = shutil.copytree(run / "model", tmp_path / "model")
    (model_copy / name).write_bytes((model_copy / name).read_bytes()[:-5])
    with pytest.raises(UserError, match=f"{name} is missing or damaged"):
        eyespot.load(model_copy)


def test_newer_format_is_rejected(tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(UserError, match="Upgrade"):
        eyespot.load(tmp_path)


def test_shape_without_atlas_reports_reason(model, paths):
    with pytest.raises(eyespot.UserError, match=r"no atlas.*atlas\.enabled=false"):
        model.shape(paths[0])


def test_encode_propagates_image_warning(model):
    profile = build_icc_profile(SRGB_PRIMARIES, 1.0)
    with pytest.warns(DoubtfulImage, match="very dark"):
        model.encode(encode_tiff(SAMPLE_RGB.astype(np.uint16) * 16, iccprofile=profile))
