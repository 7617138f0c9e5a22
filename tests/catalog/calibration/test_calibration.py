"""Colour correction, scale measurement and object extraction on synthetic scenes."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

from catalog.calibration.calibrator import Calibrator
from catalog.calibration.chart import CHART_COLOURS
from catalog.calibration.correction import apply_correction, compute_delta_e, fit_correction
from catalog.calibration.scales import read_scale
from catalog.calibration.settings import CalibrationSettings
from catalog.calibration.standards import ColourStandard, read_standard
from catalog.images.codec import Photo, encode_image
from catalog.images.colours import srgb_to_linear
from catalog.preprocessing.batch_calibration import CalibrationInputs, calibrate_photos
from catalog.runtime.errors import UserError
from catalog.runtime.progress import NullProgress
from synthetic_scenes import (
    BACKGROUND_COLOUR,
    apply_colour_cast,
    compose_scene,
    render_chart,
    render_ruler,
)

CAST_GAINS = (0.9, 0.65, 0.4)


def make_photo(rgb, name="a.png"):
    return Photo.from_bytes(encode_image(rgb), name)


def render_ellipse(width, height, colour=(150, 60, 30)):
    image = Image.new("RGBA", (width, height))
    ImageDraw.Draw(image).ellipse([0, 0, width - 1, height - 1], colour)
    return image


@pytest.mark.parametrize("angle", [0, 37, 90, 200])
def test_rotated_chart_corrects_colour_cast(angle):
    scene = compose_scene(
        (480, 300), (render_chart(), (20, 30), angle), (render_ellipse(150, 90), (280, 100), 0)
    )
    calibrated = Calibrator(standard=ColourStandard())(
        make_photo(apply_colour_cast(scene, CAST_GAINS))
    )
    assert len(calibrated.correction.places) == 24 and calibrated.correction.residual < 1.5
    for point in ((145, 355), (5, 470)):
        np.testing.assert_allclose(calibrated.decode_rgba()[point][:3], scene[point], atol=4)


def test_permuted_patches_are_not_detected_as_chart():
    squares = np.array(render_chart())
    squares[8:-4] = np.roll(squares[8:-4], 48, 0)
    calibrated = Calibrator(standard=ColourStandard())(
        make_photo(compose_scene((400, 300), (Image.fromarray(squares), (20, 30), 0)))
    )
    assert calibrated.correction is None and "not corrected" in calibrated.quality_warning


@pytest.mark.parametrize(
    "table",
    [
        "colour,x,y\n#808080,30,30\n",
        "reflectance;x;y\n21,6%;30;30\n",
        "R,G,B\n.502,.502,.502\n.784,.235,.157\n.118,.353,.706\n",
        "name,colour\ngrey,128 128 128\nred,c83c28\nblue,#1e5ab4\n",
    ],
)
def test_custom_standard_corrects_colour_cast(tmp_path, table):
    colours = (128, 128, 128), (200, 60, 40), (30, 90, 180)
    scene = compose_scene(
        (300, 200),
        *(
            (render_ellipse(40, 40, colour), (10 + 60 * index, 10), 0)
            for index, colour in enumerate(colours)
        ),
    )
    Image.fromarray(apply_colour_cast(scene, CAST_GAINS)).save(tmp_path / "a.png")
    (tmp_path / "known.csv").write_text(table)
    (tmp_path / "at.tps").write_text("LM=3\n30 170\n90 170\n150 170\nIMAGE=C:\\lab\\a.TIF\n")
    patches = "" if "x" in table else str(tmp_path / "at.tps")
    settings = CalibrationSettings(standard=str(tmp_path / "known.csv"), patches=patches)
    calibrator, _ = calibrate_photos(
        CalibrationInputs.from_settings(settings, tmp_path, ["a.png"], {}, []),
        tmp_path,
        ["a.png"],
        NullProgress(),
    )
    np.testing.assert_allclose(
        calibrator(Photo.from_path(tmp_path / "a.png")).decode_rgba()[100, 100, :3],
        BACKGROUND_COLOUR,
        atol=3,
    )


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("colour\nteal-ish\n", "Row 2"),
        ("r,g,b\n300,0,0\n", "0 to 255"),
        ("r,g,b\n.7,.2,.2\n.5,.5,.5\n1.2,.7,.7\n", "row 4 has 1.2"),
        ("a,b\n1,2\n", "needs a column"),
    ],
)
def test_invalid_standard_is_rejected(tmp_path, table, message):
    (tmp_path / "known.csv").write_text(table)
    with pytest.raises(UserError, match=message):
        read_standard(str(tmp_path / "known.csv"), [])


def parse_scale(text, directory=None, **columns):
    return read_scale(text, directory, ["a.png"], columns, [])


@pytest.mark.parametrize(("px_per_mm", "angle"), [(5.3, 0), (7.9, 21), (12.2, 95)])
def test_metric_and_inch_ticks_give_same_scale(px_per_mm, angle):
    photo = make_photo(compose_scene((520, 520), (render_ruler(px_per_mm, 460), (20, 30), angle)))
    for tick in ("1mm", "1/16in"):
        assert parse_scale(f"ruler:{tick}")[0].measure_px_per_mm(photo) == pytest.approx(
            px_per_mm, rel=0.005
        )


def test_inch_ticks_and_texture_are_not_read_as_millimetres():
    cloth = np.repeat(128 + 60 * np.sin(np.indices((200, 400)).sum(0) * 0.6)[..., None], 3, 2)
    inches = compose_scene((440, 200), (render_ruler(7, millimetres=False), (20, 30), 0))
    for rgb in (cloth.astype(np.uint8), inches):
        assert parse_scale("ruler:mm")[0].measure_px_per_mm(make_photo(rgb)) is None


def test_number_column_and_tps_give_same_scale(tmp_path):
    (tmp_path / "a.tps").write_text("LM=0\nIMAGE=a.tif\nSCALE=0,008\n")
    assert parse_scale("12,5")[0].px_per_mm == 12.5
    assert parse_scale("Px per mm", px_per_mm=[12.5])[1] == {"a.png": 12.5}
    assert parse_scale(f"{tmp_path}/a.tps:cm", tmp_path)[1] == {"a.png": pytest.approx(12.5)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ruler", "never inferred"),
        ("ruler:cm", "finest ticks"),
        ("a.tps", "has no unit"),
        ("0", "above 0"),
        ("1,200", "thousands"),
        ("size", "not a number of pixels"),
    ],
)
def test_ambiguous_scale_is_rejected(text, message):
    with pytest.raises(UserError, match=message):
        parse_scale(text)


def test_objects_are_in_reading_order_and_exclude_chart_and_ruler():
    sizes, corners = [(90, 60), (120, 70), (70, 60)], [(250, 30), (380, 20), (300, 150)]
    ellipses = [
        (render_ellipse(*size), corner, 0) for size, corner in zip(sizes, corners, strict=True)
    ]
    photo = make_photo(
        compose_scene(
            (540, 340), *ellipses, (render_chart(), (20, 40), 8), (render_ruler(6), (60, 260), 0)
        )
    )
    calibrator = Calibrator(each_object=True)
    objects = calibrator.extract_objects(photo)
    areas = [(object_photo.decode_rgba()[..., 3] > 127).sum() for object_photo in objects]
    np.testing.assert_allclose(areas, np.pi / 4 * np.prod(sizes, 1), rtol=0.03)
    assert len({object_photo.digest for object_photo in objects}) == 3
    assert calibrator(photo).object_number == 2
    assert "largest of" in calibrator(photo).quality_warning


def test_noisy_patches_with_little_blue_keep_grey_neutral():
    reference = np.array(
        [[173, 43, 50], [243, 121, 33], [254, 244, 17], [43, 163, 73], [26, 13, 21]]
    )
    measured = np.array([[185, 20, 35], [245, 90, 30], [248, 215, 5], [30, 160, 45], [40, 40, 42]])
    correction = fit_correction(srgb_to_linear(measured / 255), srgb_to_linear(reference / 255))
    grey = apply_correction(np.full((1, 3), 150, np.uint8), correction)[0].astype(int)
    assert abs(grey[2] - grey[:2].mean()) < 12


def test_chart_colours_and_delta_e_match_colour_science():
    import colour

    chart = colour.CCS_COLOURCHECKERS["ColorChecker24 - After November 2014"]
    xyz = colour.xyY_to_XYZ([*chart.data.values()])
    linear_rgb = colour.XYZ_to_RGB(xyz, "sRGB", chart.illuminant, "Bradford")
    np.testing.assert_allclose(CHART_COLOURS, linear_rgb, atol=1e-5)
    lab = colour.XYZ_to_Lab(colour.sRGB_to_XYZ(linear_rgb, apply_cctf_decoding=False))
    expected = colour.delta_E(lab, lab[::-1], "CIE 2000")
    np.testing.assert_allclose(compute_delta_e(linear_rgb, linear_rgb[::-1]), expected, atol=0.05)
