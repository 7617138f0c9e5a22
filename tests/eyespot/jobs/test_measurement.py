"""An end-to-end study: two moths per photograph, with a chart and ruler, under two illuminants."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageDraw
from scipy import ndimage

import eyespot
from catalog.synthetic.moths import IRIS_COLOUR, render_specimen, sample_factors
from cluster.pipeline.runner import StageRunner
from eyespot.command import app
from s3_server import build_tar, start_s3_server
from serving.model.model import Model
from synthetic_scenes import apply_colour_cast, compose_scene, render_chart, render_ruler
from trainers.marks import train

PHOTO_COUNT, CORNERS, MOTH_SHAPE = 12, ((10, 8), (250, 20)), (140, 210)
FACTORS, EYESPOT_FACTORS = (
    sample_factors(2 * PHOTO_COUNT, 0),
    np.random.default_rng(1).random((2 * PHOTO_COUNT, 4)),
)
SCALES = 5 + np.arange(PHOTO_COUNT) / 10
SETTINGS = {"backbone.name": "ladder", "gan.enabled": False, "ladder.widths": "16,16,16,16"}
SETTINGS |= {"ladder.solver": "closed"}
TREE = "((s0:1,s1:1):2,((s2:1,s3:1):1,((s4:1,s5:1):0.5,s9:1):0.5):1);"


def render_moth(index):
    return render_specimen(FACTORS[index], *MOTH_SHAPE, EYESPOT_FACTORS[index])


def compute_eyespot_mask(index):
    """Return the mask of the moth's irises, including their pupils."""
    return ndimage.binary_fill_holes(
        np.abs(render_moth(index)[..., :3] / 255 - IRIS_COLOUR).max(-1) < 0.2
    ) & (np.indices(MOTH_SHAPE)[0] > MOTH_SHAPE[0] * 0.55)


def run_command(*arguments):
    app([*map(str, arguments)], standalone_mode=False)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    (directory / "photos").mkdir()
    (directory / "marks" / "iris").mkdir(parents=True)
    rows = []
    for photo in range(PHOTO_COUNT):
        indices, name = (2 * photo, 2 * photo + 1), f"p{photo:02}.png"
        moths = [
            (Image.fromarray(render_moth(n)), corner, 0)
            for n, corner in zip(indices, CORNERS, strict=True)
        ]
        references = (
            (render_chart(18), (10, 185), 0),
            (render_ruler(SCALES[photo], 300), (160, 195), 0),
        )
        rgb = apply_colour_cast(
            compose_scene((480, 290), *moths, *references), (0.9, 0.7, 0.45) if photo % 2 else 1
        )
        Image.fromarray(rgb).save(directory / "photos" / name)
        if photo < 3:
            mask = Image.new("1", (480, 290))
            for index, corner in zip(indices, CORNERS, strict=True):
                mask.paste(Image.fromarray(compute_eyespot_mask(index)), corner)
            mask.save(directory / "marks" / "iris" / name)
        rows += [
            [name, n % 2 + 1, "FM"[n % 2], f"s{photo // 2}", "ab"[photo // 6], photo // 3]
            for n in indices
        ]
    table = pd.DataFrame(rows, columns=["file", "object", "sex", "species", "host", "box"])
    table.to_csv(directory / "labels.csv", index=False)
    (directory / "tree.tre").write_text(TREE)
    return directory


def fit_model(directory, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StageRunner, "_runs_on_workers", lambda *_: False)
        return eyespot.fit(
            directory / "photos",
            directory / "run",
            labels=directory / "labels.csv",
            label_columns=["sex"],
            settings=SETTINGS,
            standard="colorchecker",
            scale="ruler:1mm",
            objects="each",
            **options,
        )


@pytest.fixture(scope="module")
def model(directory):
    return fit_model(directory)


@pytest.fixture(scope="module")
def traits(model, directory):
    atlas = Image.new("L", Image.open(model.directory / "atlas" / "atlas.png").size)
    ImageDraw.Draw(atlas).rectangle([0, 0, atlas.width / 2, atlas.height], 255)
    atlas.save(directory / "left.png")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(train, "TRAINING_STEPS", 120)
        options = {"marks": directory / "marks", "regions": directory / "left.png"}
        return eyespot.measure(model, directory / "photos", directory / "traits.csv", **options)


def test_each_object_has_one_row_in_code_tables(model, directory):
    run_command("encode", directory / "run", directory / "photos", "--out", directory / "codes.csv")
    table, stored = (
        pd.read_csv(path) for path in (directory / "codes.csv", directory / "run/report/codes.csv")
    )
    assert [*table.columns[:3]] == ["file", "object", "z1_0"] and [*table.sex] == [
        "F",
        "M",
    ] * PHOTO_COUNT
    pd.testing.assert_frame_equal(table, stored, atol=1e-2, rtol=1e-2)
    assert (np.abs(table.specimen_x - np.tile([115, 355], PHOTO_COUNT)) < 6).all()
    second = model.objects(directory / "photos" / "p00.png")[1]
    np.testing.assert_allclose(
        model.encode(second).ravel(), table.iloc[1, 2:42].astype(float), atol=1e-3
    )


def test_chart_corrects_illuminant_and_ruler_sets_scale(traits, directory):
    calibration = pd.read_csv(directory / "run" / "calibrate" / "calibration.csv")
    np.testing.assert_allclose(calibration.px_per_mm, SCALES, rtol=0.01)
    assert calibration.colour_residual.max() < 1.5
    areas = [(render_moth(index)[..., 3] > 127).sum() for index in range(2 * PHOTO_COUNT)]
    np.testing.assert_allclose(traits.area_mm2, areas / np.repeat(SCALES, 2) ** 2, rtol=0.04)
    assert traits.brown_b.std() < 1.5
    np.testing.assert_allclose(traits.left_area_px / traits.area_px, 0.5, atol=0.03)


def test_marks_generalise_and_are_numbered_consistently(traits, directory):
    true_areas = [compute_eyespot_mask(index).sum() for index in range(6, 2 * PHOTO_COUNT)]
    assert np.corrcoef(traits.iris_area_px[6:], true_areas)[0, 1] > 0.9
    marks = pd.read_csv(directory / "traits-marks.csv")
    assert marks.groupby("site").atlas_y.std().max() < 0.03
    assert np.corrcoef(traits.iris_2_elongation, EYESPOT_FACTORS[:, 3])[0, 1] > 0.8
    assert (directory / "traits-overlays.png").stat().st_size > 10_000


def test_measurement_config_survives_refit_and_needs_no_torch(traits, directory):
    fit_model(directory, batch_column="box")
    script = (
        "import sys, eyespot; table = eyespot.measure(eyespot.load('run'), 'photos/p05.png');"
        "assert 'torch' not in sys.modules; print(table.to_json())"
    )
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=directory, capture_output=True, check=True
    )
    remeasured = pd.DataFrame(json.loads(result.stdout))
    np.testing.assert_allclose(remeasured.left_iris_share, traits.left_iris_share[10:12], atol=1e-6)
    assert eyespot.load(directory / "run").traits["iris_share"].null_count == 0


def test_remote_shards_match_directory_and_provide_scale(traits, directory):
    names, model = ["p04.png", "p05.png"], Model(directory / "run", read_only=True)
    members = [(name, (directory / "photos" / name).read_bytes()) for name in names]
    members += [("p04.json", '{"zoom": 2}'), ("p05.json", '{"zoom": 4}')]
    with start_s3_server() as bucket:
        bucket.put_object("0.tar", build_tar(members))
        table = eyespot.measure(model, f"{bucket.url}/0.tar", scale="zoom")
    assert [*table.file] == [*traits.file[8:12]]
    np.testing.assert_allclose(table.iris_share, traits.iris_share[8:12], atol=1e-6)
    np.testing.assert_allclose(table.area_px / table.area_mm2, [4, 4, 16, 16], rtol=1e-3)


def test_traits_filter_a_search(traits, directory):
    model, median = eyespot.load(directory / "run"), float(traits.iris_share.median())
    query = model.objects(directory / "photos" / "p00.png")[0]
    hits = model.search(query, 30, where=[f"iris_share>{median}", "sex=M"])
    expected = traits[(traits.iris_share > median) & (traits.object == 2)]
    assert sorted(hit.file for hit in hits) == [*expected.file]


def test_report_runs_phylogenetic_tests_and_detects_batch_confound(traits, directory, capsys):
    flags = ["--test", "sex", "--test", "host", "--batch-column", "box"]
    flags += ["--tree", directory / "tree.tre", "--traits", directory / "traits.csv"]
    run_command("report", directory / "run", *flags, "--brief", "--out", directory / "r")
    assert "“host” and the batch (“box”) cannot be told apart" in capsys.readouterr().out
    verdict = {
        check["check"]: check["status"]
        for check in json.loads((directory / "r/verdict.json").read_text())
    }
    assert (verdict["confound"], verdict["cut-outs"], verdict["calibration"]) == (
        "failed",
        "ok",
        "ok",
    )
    tables = {path.stem: pd.read_csv(path) for path in (directory / "r" / "tables").iterdir()}
    sex_difference = traits.iris_share[1::2].mean() - traits.iris_share[::2].mean()
    assert tables["test-of-sex-contrasts"].set_index("measure").difference[
        "iris_share"
    ] == pytest.approx(sex_difference, 1e-3)
    assert tables["dimorphism-in-sex-by-species"].iris_share.mean() == pytest.approx(
        sex_difference, 1e-3
    )
    assert [*tables["unmatched-tips"].name] == ["s9"] and "pgls-of-host" not in tables
    assert {
        "test-of-sex-where",
        "test-of-sex-colour-frequencies",
        "ancestors",
        "convergence",
    } < tables.keys()


def test_trait_edit_is_restricted_to_region_and_prints_at_life_size(traits, directory):
    photo, output_directory = directory / "photos" / "p04.png", directory / "stimuli"
    change = [
        "--trait",
        "iris_area=1.5x",
        "--region",
        "left",
        "--on-photograph",
        "--out",
        output_directory,
    ]
    run_command("render", directory / "run", photo, *change)
    before, after = (
        np.array(Image.open(path)) for path in sorted(output_directory.glob("specimen*.png"))
    )
    midline = before.shape[1] // 2
    iris_masks = [
        np.abs(rgba[..., :3] / 255 - IRIS_COLOUR).max(-1) < 0.2 for rgba in (before, after)
    ]
    np.testing.assert_array_equal(before[:, midline + 3 :], after[:, midline + 3 :])
    iris_areas = [
        ndimage.binary_fill_holes(mask)[len(mask) * 11 // 20 :, : midline - 10].sum()
        for mask in iris_masks
    ]
    assert iris_areas[1] / iris_areas[0] == pytest.approx(1.5, rel=0.15)
    for flags in (
        [],
        ["--on-photograph"],
        ["--traverse", "z1_0", "--steps", "3", "--deviations", "0.1"],
    ):
        run_command(
            "render",
            directory / "run",
            photo,
            "--dpi",
            "254",
            "--film",
            "none",
            "--out",
            output_directory,
            *flags,
        )
        image = Image.open(next(output_directory.glob("*_0.png")))
        assert image.info["dpi"][0] == pytest.approx(254, 0.01)
        assert (np.array(image)[..., 3] > 127).sum() / 100 == pytest.approx(
            traits.area_mm2[8:10].max(), 0.06
        )


def test_life_size_error_names_photograph_without_ruler(traits, directory, tmp_path, capsys):
    photo = tmp_path / "bare.png"
    Image.open(directory / "photos" / "p04.png").crop((0, 0, 480, 180)).save(photo)
    arguments = [
        "render",
        directory / "run",
        photo,
        "--dpi",
        "254",
        "--out",
        tmp_path / "out",
        "--scale",
    ]
    with pytest.raises(SystemExit):
        run_command(*arguments, "ruler:1mm")
    stderr = " ".join(capsys.readouterr().err.split())
    assert "bare.png has no sizes in millimetres, as no ruler was detected." in stderr
    assert "pass --scale in pixels per millimetre" in stderr
    run_command(*arguments, "5")
    assert "no sizes in millimetres" not in capsys.readouterr().err


def test_code_edit_on_photograph_is_restricted_to_region(traits, directory):
    model = eyespot.load(directory / "run")
    first, second = model.objects(directory / "photos" / "p04.png")
    mixtures = eyespot.series.build_mixture_series(model, first, second, ["z1", "z2", "z3", "z4"])
    (series,) = eyespot.retouch(model, first, mixtures, region="left", on_photograph=True)
    changed_masks = [
        (series.render_step(step) != first.decode_rgba()).any(-1)
        for step in range(len(series.codes))
    ]
    assert not changed_masks[0].any() and max(mask.mean() for mask in changed_masks) > 0.1
    assert not np.any(changed_masks, 0)[:, first.width // 2 + 6 :].any()


def test_fitness_uses_palette_and_traits_and_warns_of_absent_colour(traits, directory, capsys):
    terms = ["colour:brown", "colour:#ff00f0/#ff00ff", "trait:iris_share"]
    arguments = [argument for term in terms for argument in ("--fitness", term)]
    arguments += ["--population", 10, "--generations", 1, "--drift", 0]
    run_command("evolve", directory / "run", *arguments, "--out", directory / "e")
    stdout, stderr = capsys.readouterr()
    assert stderr.count("matches nothing") == 1
    assert "trait:iris_share is predicted from the codes" in stderr
    row = next(line for line in stdout.splitlines() if line.startswith("colour:brown"))
    initial_fitness = float(row.split()[1])
    assert initial_fitness == pytest.approx(traits.brown_share.mean(), abs=0.15)


def test_inspect_warns_of_illuminant_confound(directory, capsys):
    pd.DataFrame(
        {"file": [f"p{n:02}.png" for n in range(PHOTO_COUNT)], "site": ["x", "y"] * 6}
    ).to_csv(directory / "sites.csv", index=False)
    run_command(
        "inspect",
        directory / "photos",
        "--labels",
        directory / "sites.csv",
        "--label-column",
        "site",
    )
    assert "“site” and light" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("trait", "message"),
    [
        ("iris_area=2", "no unit"),
        ("iris_share=1.5", "write 1.5x"),
        ("irs_area=2x", "Did you mean"),
        ("iris", "NAME=VALUE"),
    ],
)
def test_invalid_trait_edit_is_rejected(traits, directory, trait, message):
    with pytest.raises(eyespot.UserError, match=message):
        eyespot.retouch(eyespot.load(directory / "run"), directory / "photos" / "p04.png", trait)


def test_partial_measurement_keeps_stored_traits_or_warns(traits, directory, tmp_path, capsys):
    model = eyespot.load(shutil.copytree(directory / "run/model", tmp_path / "m"))
    photo = directory / "photos/p00.png"
    assert eyespot.measure(model, photo, scale=50).area_mm2.max() < traits.area_mm2.min() / 50
    np.testing.assert_allclose(model.traits["area_mm2"], traits.area_mm2, rtol=1e-5)
    eyespot.measure(model, photo, palette=3)
    assert "no longer has traits for 22" in capsys.readouterr().err
    with pytest.raises(eyespot.UserError, match="an input"):
        eyespot.measure(model, photo, tmp_path / "grey.csv", standard=tmp_path / "grey.csv")
