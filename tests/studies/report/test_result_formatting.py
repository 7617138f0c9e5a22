"""Tests of the text and figure formatting of results, on synthetic data."""

import io
import re
from base64 import b64decode
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.colors import rgb_to_hsv
from PIL import Image

from studies.report.blocks import TabsBlock, TextBlock, format_p_value
from studies.report.comparison.formatting import describe_association, tabulate_levels
from studies.report.figures.image_grid import ColourScale, render_image_grid
from studies.report.figures.legend import VariableStyle, assign_class_styles
from studies.report.figures.sizes import upsample_for_print
from studies.report.figures.style import create_figure, render_svg, use_report_style
from studies.report.glossary import find_first_uses
from studies.statistics.association import compute_association
from studies.statistics.variables import Variable

IMAGE_COUNT, NO_DEAD_CODES = 400, np.zeros(40, bool)


def simulate_association(*shifts):
    """Test two classes that differ by `shifts[level]` in the first code of each level."""
    classes, codes = (
        np.arange(IMAGE_COUNT) % 2,
        np.random.default_rng(0).normal(size=(IMAGE_COUNT, 4, 10)),
    )
    codes[:, :, 0] += np.outer(classes, shifts)
    return compute_association(
        codes, classes[:, None] * 1.0, np.zeros((IMAGE_COUNT, 0)), np.arange(IMAGE_COUNT)
    )


def test_levels_are_ranked_only_if_intervals_are_disjoint():
    assert "so they are not ranked" in describe_association(
        simulate_association(1.5, 1.6, 1.5, 1.6), NO_DEAD_CODES
    )
    description = describe_association(simulate_association(1.5, 5, 1.6, 0), NO_DEAD_CODES)
    assert "It is significant in z1, z2, z3, and stronger in z2 than in z1, z3. " in description


def test_null_result_is_stated_and_dead_codes_are_omitted():
    assert describe_association(simulate_association(0, 0, 0, 0), NO_DEAD_CODES).startswith(
        "no difference was found"
    )
    description = describe_association(simulate_association(2, 3, 0, 0), np.arange(40) == 10)
    assert "are associated with it: z1_0." in description and "1 dead code" in description


def test_only_minimum_p_value_is_formatted_as_bound():
    effect_row, null_row = tabulate_levels(simulate_association(2, 0, 0, 0)).rows[:2]
    assert [*map(format_p_value, effect_row[4:])] == ["≤ 0.001", "≤ 0.004"]
    assert float(format_p_value(null_row[4])) == pytest.approx(null_row[4], abs=0.005)
    assert [*map(format_p_value, (0.004, 0.0504, 1e-9))] == ["0.0040", "0.0504", "< 0.0001"]


def test_colour_named_classes_get_their_colour_and_symbols_are_unique():
    names = ["blue", "evergreen", "Green morph", "dark_green", "red and black", "orange"]
    colours, symbols = zip(*assign_class_styles(names), strict=True)
    hues, _, values = rgb_to_hsv(np.array(colours)).T * [[360], [1], [1]]
    np.testing.assert_allclose(hues[[0, 2, 3, 5]], [220, 120, 120, 30], atol=15)
    assert values[3] < values[2] and (np.abs(hues[[1, 4], None] - [220, 120, 30]) > 15).all()
    assert len({symbol.get_marker() for symbol in symbols}) == len(names)


def test_images_and_rasterised_points_are_saved_at_300_dpi():
    with use_report_style():
        figure = create_figure(2, 2)
        positions = np.array([[0, 0], [1, 1]])
        VariableStyle(Variable("kind", np.arange(2.0), ("a", "b"))).plot_points(
            figure.subplots(), np.arange(2), positions, 20
        )
        points = render_svg(figure)
    tiles = render_image_grid(
        np.zeros((1, 2, 8, 8, 3), np.uint8),
        ["<a>"],
        [],
        colour_scales=[ColourScale("k", "gray", 0, 1)],
    )
    for svg in (points, tiles):
        [image] = ElementTree.fromstring(upsample_for_print(svg)).findall(".//{*}image")
        data = image.get("{http://www.w3.org/1999/xlink}href").split(",")[1]
        scale = float(re.search(r"\((\S+)", image.get("transform"))[1])
        inches = scale * float(image.get("width")) / 72
        assert 299.9 < Image.open(io.BytesIO(b64decode(data))).width / inches < 302


def test_term_is_defined_once_unless_first_use_is_hidden():
    label, first, hidden, later = map(
        TextBlock, ("“atlas”", "an atlas", "atlas, PSNR", "atlas, PSNR")
    )
    first_uses = find_first_uses(
        [label, TabsBlock([("a", [first]), ("b", [hidden])]), later], set()
    )
    terms = [[term for term, _ in first_uses[id(block)]] for block in (label, first, hidden, later)]
    assert terms == [[], ["Atlas"], ["Atlas", "PSNR"], ["PSNR"]]
