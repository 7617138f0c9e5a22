"""A default fit of photographs with a background, and the features that need its atlas."""

import csv
import shutil
import subprocess
import tomllib
from base64 import b64encode

import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image, ImageDraw
from scipy import ndimage

import eyespot
from catalog.preprocessing.dataset import PreprocessedDataset
from catalog.sources.directory import OUTPUT_MARKER
from catalog.synthetic.moths import render_specimen, sample_factors
from cluster.presets.loader import load_run_config
from s3_server import build_tar
from serving.application import create_app

IMAGE_COUNT, HEIGHT, WIDTH = 32, 110, 160
SETTINGS = {"backbone.name": "ladder", "gan.steps": 10, "gan.width": 8, "gan.size": 24}
SETTINGS |= {"ladder.widths": "16,16,16,16"}
TRAINING_SETTINGS = SETTINGS | {"ladder.steps": 10}


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for index, factors in enumerate(sample_factors(IMAGE_COUNT, 0)):
        moth = Image.fromarray(render_specimen(factors, 88, 132, rng.random(4)))
        moth = moth.rotate(rng.uniform(-10, 10), Image.Resampling.BICUBIC)
        photo = Image.new("RGB", (WIDTH, HEIGHT), (190, 205, 215))
        photo.paste(moth, tuple(rng.integers(6, 18, 2).tolist()), moth)
        photo.save(directory / f"m{index:02}.png")
    stick = Image.new("RGB", (WIDTH, HEIGHT), (190, 205, 215))
    ImageDraw.Draw(stick).line([(30, 15), (30, 90), (140, 90)], "black", 9)
    stick.save(directory / "stick.png")
    return directory


@pytest.fixture(scope="module")
def run(image_directory, ray_session, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("runs") / "atlas"
    eyespot.fit(image_directory, run_directory, settings=TRAINING_SETTINGS)
    return run_directory


@pytest.fixture(scope="module")
def model(run):
    return eyespot.load(run)


@pytest.fixture(scope="module")
def paths(image_directory):
    return sorted(image_directory.glob("m*.png"))


def test_query_preprocessing_matches_training_without_upscaling(model, run, paths):
    prepared = model.prepare(paths[:4])
    np.testing.assert_array_equal(
        prepared, PreprocessedDataset(run / "pack").read_network_inputs("ladder", slice(4))
    )
    assert 85 < prepared.shape[2] < 125 and (prepared[:, 0, 0] == 1).all()
    np.testing.assert_allclose(
        model.encode(prepared), model.collection.arrays["codes"][:4], atol=1e-3
    )


def test_failed_segmentation_is_skipped_in_fit_and_warns_in_query(
    model, run, image_directory, command
):
    assert len(model.collection.items) == IMAGE_COUNT
    assert "stick.png" in (run / "report" / "tables" / "skipped-files.csv").read_text()
    with pytest.warns(eyespot.DoubtfulImage, match="stick.png.*atlas registration score"):
        assert np.isfinite(model.encode(image_directory / "stick.png")).all()
    arguments = [command, "search", run, image_directory / "stick.png"]
    stderr = subprocess.run(arguments, capture_output=True, text=True, check=True).stderr
    assert stderr.startswith("Warning: The result for") and stderr.count("\n") == 1


def test_shape_appears_in_table_report_and_search(model, run, paths):
    shapes = model.shape(paths)
    with (run / "report" / "codes.csv").open() as file:
        table_shapes = [
            [row[f"shape_{mode}"] for mode in range(1, 13)] for row in csv.DictReader(file)
        ]
    np.testing.assert_allclose(np.array(table_shapes, float), shapes, atol=1e-6)
    nearest_rows = np.linalg.norm(shapes - shapes[0], axis=1).argsort()[1:4]
    hits = model.search(paths[0], 3, space="shape")
    assert [hit.file for hit in hits] == [paths[row].name for row in nearest_rows]
    with pytest.raises(eyespot.UserError, match="registered to the atlas has no shape"):
        model.shape(model.prepare(paths[0]))
    assert "The atlas and its shapes" in (run / "report" / "index.html").read_text()


def test_decode_with_shape_matches_specimen_outline(model, paths):
    def measure_elongation(alpha):
        variances = np.linalg.eigvalsh(np.cov(np.nonzero(alpha > 0.5)))
        return np.log(variances[1] / variances[0])

    sample_paths = paths[:10]
    expected = [
        measure_elongation(cutout[..., 3] / 255) for cutout, _ in model.segment(sample_paths)
    ]
    decoded = model.decode(model.encode(sample_paths), alpha=True, shape=model.shape(sample_paths))
    assert np.corrcoef(expected, [*map(measure_elongation, decoded[..., 3])])[0, 1] > 0.95
    with pytest.raises(eyespot.UserError, match="12 finite numbers"):
        model.decode(model.encode(sample_paths), shape=np.zeros((3, 12)))


def test_points_round_trip_through_atlas(model, paths):
    photo, registered = np.array(Image.open(paths[1])) / 255, model.prepare(paths[1])[0]
    interior_mask = ndimage.binary_erosion(np.ptp(photo, axis=2) > 0.3, None, 2)
    points = np.argwhere(interior_mask)[::9, ::-1] + 0.5
    atlas_points = model.to_atlas(paths[1], points)
    np.testing.assert_allclose(model.from_atlas(paths[1], atlas_points), points, atol=0.01)
    colours = [
        image[tuple(xy.astype(int).T[::-1])]
        for image, xy in ((photo, points), (registered, atlas_points))
    ]
    assert np.median(np.abs(colours[0] - colours[1])) < 0.02


def test_landmarks_transfer_through_tps_and_csv(
    model, run, image_directory, paths, command, tmp_path
):
    atlas_points = np.array([[0.3, 0.3], [0.6, 0.7]]) * model.require_ladder()[::-1]
    (tmp_path / "annotations").mkdir()
    for path in paths[:2]:
        np.savetxt(
            tmp_path / "annotations" / f"{path.stem}.txt", model.from_atlas(path, atlas_points)
        )
    arguments = [
        command,
        "landmarks",
        run,
        image_directory,
        "--from",
        tmp_path / "annotations",
        "--out",
    ]
    result = subprocess.run(
        [*arguments, tmp_path / "all.tps"], capture_output=True, text=True, check=True
    )
    assert "Check these poor fits to the atlas: stick.png" in result.stderr
    landmarks = eyespot.landmarks(model, paths[5], tmp_path / "all.tps", tmp_path / "one.csv")
    np.testing.assert_allclose(
        landmarks["m05.png"], model.from_atlas(paths[5], atlas_points), atol=0.02
    )
    assert (tmp_path / "one.csv").read_text().startswith("file,x1,y1,x2,y2\nm05.png,")
    with pytest.raises(eyespot.UserError, match="would overwrite the input landmarks"):
        eyespot.landmarks(model, image_directory, tmp_path / "all.tps", tmp_path / "all.tps")


def test_atlas_landmarks_transfer_to_tar_shard(model, paths, tmp_path):
    (tmp_path / "0.tar").write_bytes(
        build_tar([(path.name, path.read_bytes()) for path in paths[:2]])
    )
    (tmp_path / "on.csv").write_text("file,x1,y1\natlas.png,30,20\n")
    landmarks = eyespot.landmarks(model, tmp_path / "0.tar", tmp_path / "on.csv")
    assert [*landmarks] == [path.name for path in paths[:2]]
    file_landmarks = eyespot.landmarks(model, paths[1], tmp_path / "on.csv")
    np.testing.assert_allclose(landmarks[paths[1].name], file_landmarks[paths[1].name])


def test_small_gan_generates_at_ladder_size(model):
    assert model.generate(2).shape == (2, *model.require_ladder(), 3)
    assert np.abs(model.generate(8).mean(0) - model.decode(np.zeros((4, 10)))[0]).mean() < 0.05


def test_http_returns_shapes_and_warnings(model, image_directory, paths):
    def post_json(route, **body):
        return client.post(f"/v1/{route}", json=body).json()

    valid_image, invalid_image = (
        b64encode(path.read_bytes()).decode() for path in (paths[0], image_directory / "stick.png")
    )
    with TestClient(create_app(model), "http://localhost", client=("127.0.0.1", 1)) as client:
        encoded, search_result = (
            post_json("encode", images=[valid_image, invalid_image]),
            post_json("search", image=valid_image, k=IMAGE_COUNT),
        )
        decoded = post_json("decode", codes=encoded["codes"], shape=encoded["shape"])
    np.testing.assert_allclose(encoded["shape"][0], model.shape(paths[0])[0], atol=1e-6)
    assert (len(encoded["warnings"]), search_result["warnings"], len(decoded["images"])) == (
        1,
        [],
        2,
    )
    assert len(search_result["hits"]) == IMAGE_COUNT - 1


def test_repeated_fit_reuses_all_stages(image_directory, run, capsys):
    eyespot.fit(image_directory, run, settings=TRAINING_SETTINGS)
    stderr = capsys.readouterr().err
    assert "rerun" not in stderr and all(
        f"{name}: unchanged" in stderr for name in ("atlas", "report")
    )


@pytest.mark.long
def test_region_crops_model_input_and_is_inherited_through_ladder_init(
    model, image_directory, run, paths, tmp_path, capsys
):
    mask = Image.new("L", Image.open(run / "model" / "atlas" / "atlas.png").size)
    mask.paste(255, (mask.width // 2, mask.height // 2, *mask.size))
    mask.save(tmp_path / "hindwing.png")
    rows = (f"{path.name},{'ab'[index % 2]}" for index, path in enumerate(paths))
    (table := tmp_path / "labels.csv").write_text("\n".join(["file,kind", *rows]))
    for name in ("atlas", OUTPUT_MARKER):
        copy_path = shutil.copytree if (run / name).is_dir() else shutil.copy
        copy_path(run / name, tmp_path / "a" / name)
    region_model = eyespot.fit(
        image_directory,
        tmp_path / "a",
        labels=table,
        settings=SETTINGS | {"ladder.solver": "closed"},
        region=tmp_path / "hindwing.png",
    )
    stderr = capsys.readouterr().err
    assert "atlas: unchanged" in stderr and not (tmp_path / "a" / "gan").exists()
    assert "ladder.solver=closed" in stderr and "worker" not in stderr
    generated, reconstructed = (
        region_model.generate(64),
        region_model.decode(region_model.encode(paths)),
    )
    assert 0.5 < generated.var(0).mean() / reconstructed.var(0).mean() < 1.2
    assert "New specimens" in (tmp_path / "a" / "report" / "index.html").read_text()
    corner = region_model.from_atlas(paths[0], [[0, 0]])
    centre = np.divide(model.require_ladder()[::-1], 2)
    np.testing.assert_allclose(model.to_atlas(paths[0], corner)[0], centre, atol=1)
    assert region_model.require_ladder()[1] < 0.55 * model.require_ladder()[1]
    overrides = {"ladder.init": str(tmp_path / "a")}
    config = load_run_config("paper", None, overrides)
    assert config.is_atlas_enabled and config.initial_model.region_path.exists()
    with pytest.raises(eyespot.UserError, match="requires images registered to its atlas"):
        load_run_config("quick", None, overrides | {"atlas.enabled": False})


@pytest.mark.long
def test_sweep_applies_atlas_overrides(image_directory, ray_session, tmp_path):
    (tmp_path / "study.toml").write_text("ladder.learning_rate = [1e-4, 1e-2]")
    settings = SETTINGS | {"gan.enabled": False, "on_atlas.ladder.steps": 8, "ladder.batch": 4}
    settings |= {"atlas.sample": 8, "atlas.freedom": "affine"}
    result = eyespot.sweep(
        tmp_path / "study.toml", image_directory, tmp_path / "s", settings=settings
    )
    best_settings = tomllib.loads(result.best.read_text())["ladder"]
    assert (best_settings["steps"], best_settings["linear_heads"], len(result.rows)) == (8, True, 2)


@pytest.mark.long
def test_gpu_preset_runs_on_a_cpu(image_directory, paths, without_ray, tmp_path):
    settings = {"gan.steps": 4, "ladder.steps": 4, "atlas.sample": 8, "atlas.freedom": "affine"}
    model = eyespot.fit(image_directory, tmp_path / "run", preset="gpu", settings=settings)
    images = model.prepare(paths)
    assert model.generate(2).shape == (2, *images.shape[1:])
    assert np.square(model.decode(model.encode(images)) - images).mean() < images.var(0).mean() / 2


def test_empty_region_is_rejected_before_fit(image_directory, tmp_path):
    Image.new("L", (40, 30)).save(tmp_path / "region.png")
    with pytest.raises(eyespot.UserError, match="empty or full"):
        eyespot.fit(
            image_directory, tmp_path / "run", region=tmp_path / "region.png", settings=SETTINGS
        )
    assert not (tmp_path / "run").exists()
