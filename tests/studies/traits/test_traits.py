"""Tests of trait measurement on shapes with known geometry."""

from dataclasses import replace

import numpy as np
import pytest

from catalog.runtime.errors import UserError
from studies.stimuli import pixel_edits
from studies.traits.marks import extract_marks
from studies.traits.measurement import MeasurementConfig, SpecimenMeasurement
from studies.traits.palette import Palette, fit_palette, read_palette
from studies.traits.sites import find_sites, match_sites
from studies.traits.specimen import AtlasGeometry, AtlasMapping, Specimen

Y, X = np.indices((200, 300)) + 0.5
BODY_MASK = np.hypot((X - 150) / 140, (Y - 100) / 80) < 1
COLOURS = {"black": (20, 20, 20), "orange": (240, 140, 20), "blue": (40, 70, 200)}
PALETTE = Palette(colours=tuple(COLOURS.items()))
SIZE = np.array([300, 200])
ATLAS = AtlasMapping(
    AtlasGeometry(np.zeros((20, 30, 4), np.uint8), 0.5), lambda p: p / SIZE, lambda p: p * SIZE
)


def make_ellipse_mask(x, y, radius_x, radius_y=None):
    return np.hypot((X - x) / radius_x, (Y - y) / (radius_y or radius_x)) < 1


def make_specimen(orange, blue=False):
    rgb = np.array([*COLOURS.values()], np.uint8)[np.where(blue, 2, orange)]
    return Specimen(rgb, BODY_MASK * np.uint8(255), atlas=ATLAS, px_per_mm=10)


def test_sizes_fractions_colours_and_adjacency_match_geometry():
    left = np.indices((20, 30))[1] < 15
    traits = SpecimenMeasurement(
        make_specimen(make_ellipse_mask(90, 100, 40), make_ellipse_mask(210, 100, 20)),
        MeasurementConfig(PALETTE, {"left": left}),
    ).trait_values
    expected = {
        "area_px": np.pi * 140 * 80,
        "area_mm2": np.pi * 14 * 8,
        "length_mm": 28,
        "orange_share": 40**2 / 140 / 80,
        "left_orange_share": 2 * 40**2 / 140 / 80,
        "left_area_mm2": np.pi * 14 * 4,
        "black_orange_adjacency": 2 / 3,
        "asymmetry": 2 * 40**2 / 140 / 80,
        "orange_l": 67.7,
    }
    assert {name: traits[name] for name in expected} == pytest.approx(expected, rel=0.04)
    assert traits["left_blue_share"] == traits["orange_blue_adjacency"] == 0
    assert np.isnan(traits["left_blue_l"]) and abs(traits["area_asymmetry"]) < 0.005


def test_symmetric_pattern_asymmetry_and_boundary_contrast():
    traits = SpecimenMeasurement(
        make_specimen(make_ellipse_mask(90, 100, 30) | make_ellipse_mask(210, 100, 30)),
        MeasurementConfig(PALETTE),
    ).trait_values
    lab_difference = [traits[f"orange_{axis}"] - traits[f"black_{axis}"] for axis in "lab"]
    assert traits["asymmetry"] < 0.01
    assert traits["boundary_contrast"] == pytest.approx(np.linalg.norm(lab_difference))


def test_fitted_palette_names_colours_and_round_trips(tmp_path):
    noise = np.random.default_rng(0).normal(0, 3, (3000, 3))
    pixels = np.repeat([*COLOURS.values()], [2000, 900, 100], 0) + noise
    palette = fit_palette(pixels.clip(0, 255).astype(np.uint8), 3, "")
    assert palette.class_names == ["black", "blue", "orange"]
    palette.write_csv_file(tmp_path / "palette.csv")
    assert read_palette(tmp_path / "palette.csv", []).colours == palette.colours


def test_palette_rows_with_same_name_form_one_class(tmp_path):
    (path := tmp_path / "palette.csv").write_text(
        "Name;Color\nbright;orange\ndark;#000\nbright;blue\n"
    )
    assert read_palette(path, []).classify_pixels(
        np.array([*COLOURS.values()], np.uint8)
    ).tolist() == [1, 0, 0]
    path.write_text("name,colour\norange,#ff8800\n")
    with pytest.raises(UserError, match="ground colour"):
        read_palette(path, [])


def test_marks_are_numbered_along_row_despite_missing_marks():
    row = np.array([[0.3, 0.7], [0.1, 0.3], [0.2, 0.5]])
    sites = find_sites([row + 0.01, row[:2] - 0.01, row[1:]], 0.15)
    np.testing.assert_allclose(sites, row[[1, 2, 0]], atol=0.01)
    assert match_sites(np.array([[0.31, 0.68], [0.9, 0.9], [0.12, 0.3]]), sites, 0.15).tolist() == [
        3,
        0,
        1,
    ]


def test_stretching_a_mark_preserves_its_neighbour():
    before = make_specimen(make_ellipse_mask(100, 100, 30, 12), make_ellipse_mask(100, 130, 10))
    mark, neighbour = (
        next(extract_marks(before, "", mask * 1))
        for mask in (make_ellipse_mask(100, 100, 30, 12), make_ellipse_mask(100, 130, 10))
    )
    assert (mark.length, mark.width) == pytest.approx((60, 24), rel=0.01)
    rgb = pixel_edits.stretch_marks(before, [mark], [neighbour], 1.5, 1)
    after = [
        next(extract_marks(before, "", (PALETTE.classify_pixels(rgb) == class_index) * 1))
        for class_index in (1, 2)
    ]
    assert (after[0].length, after[0].width, after[1].pixel_area) == pytest.approx(
        (90, 24, neighbour.pixel_area), rel=0.03
    )
    np.testing.assert_array_equal(rgb[:, 200:], before.rgb[:, 200:])


@pytest.mark.parametrize("factor", [0.5, 1.6])
def test_colour_area_is_resized_only_within_region(factor):
    orange = make_ellipse_mask(90, 100, 25) | make_ellipse_mask(210, 100, 25)
    before, left = make_specimen(orange), BODY_MASK & (X < 150)
    rgb = pixel_edits.resize_colour_area(before, orange, left, ~BODY_MASK, factor)
    after = (
        SpecimenMeasurement(
            replace(before, rgb=rgb), MeasurementConfig(PALETTE)
        ).colour_pattern.class_map
        == 1
    )
    assert after[left].sum() / orange[left].sum() == pytest.approx(factor, rel=0.06)
    np.testing.assert_array_equal(rgb[~left], before.rgb[~left])
