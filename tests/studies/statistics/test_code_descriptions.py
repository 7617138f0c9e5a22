"""Tests of code descriptions and stability, on a decoder with known code effects."""

import numpy as np
import pytest

from studies.statistics.change_description import build_change_bases, describe_change
from studies.statistics.code_descriptions import describe_codes
from studies.statistics.stability import compute_code_stability
from studies.statistics.variables import Variable

Y, X = np.mgrid[:96, :144] + 0.5
MIDLINE_DISTANCE = np.abs(X - 72)


def decode_rgba(codes):
    z = codes.reshape(-1, 40, 1, 1).swapaxes(0, 1)
    radius = np.hypot(
        (MIDLINE_DISTANCE - 52 - z[1] / 2) / (1 + z[2] / 20), (Y - 74) / (1 - z[2] / 20)
    )
    spot = np.clip((6 + z[0] / 3 - radius) / 3, 0, 1)
    patch, side = np.hypot(MIDLINE_DISTANCE - 32, Y - 22) < 8, np.hypot(X - 20, Y - 48) < 7
    grey = 0.6 - 0.4 * spot - 0.05 * z[4] * side + 0.03 * z[5] * patch * np.sign(X - 72)
    alpha = (np.abs(Y - 48) < 42 + z[6]) & (MIDLINE_DISTANCE < 68)
    return np.stack([grey + 0.06 * z[3] * patch, grey - 0.03 * z[3] * patch, grey, alpha], -1)


class FakeVariableSet:
    def __init__(self, codes):
        noise = np.random.default_rng(1).standard_normal((2, len(codes)))
        self.sex = Variable("sex", 1.0 * (codes[:, 0, 3] < 0), ("female", "male"))
        self.torn = Variable("torn", 1.0 * (codes[:, 1, 0] > 10), ("no", "yes"))
        rare = np.where(np.arange(len(codes)) < 10, codes[:, 0, 4], np.nan)
        self.numbers = {"area": codes[:, 0, 0] + noise[0] / 2, "noise": noise[1], "rare": rare}

    def list_label_variables(self, max_tags):
        return [self.sex, self.torn]

    def list_numeric_variables(self):
        return [Variable(*item) for item in self.numbers.items()]


@pytest.fixture(scope="module")
def codes():
    codes = np.random.default_rng(0).standard_normal((200, 4, 10))
    codes[7, 1, 0] = 15
    return codes


@pytest.fixture(scope="module")
def descriptions(codes):
    return describe_codes(decode_rgba, codes, FakeVariableSet(codes))


def test_change_descriptions_match_decoder(descriptions):
    assert descriptions[0].change in ("markings larger", "dark markings larger")
    assert [description.change for description in descriptions[1:8]] == [
        "markings move outward",
        "markings stretch sideways",
        "redder",
        "darker",
        "lighter",
        "the outline moves",
        "no change",
    ]


def test_location_descriptions_match_decoder(descriptions):
    assert [descriptions[index].place for index in (0, 3, 4, 5)] == [
        "bottom far out, both sides",
        "top halfway out, both sides",
        "middle left",
        "top halfway out on the right, and the opposite on the left",
    ]
    assert descriptions[4].extent == pytest.approx(np.pi * 7**2 / (84 * 136), rel=0.55)


def test_asymmetric_body_has_no_sides(codes):
    def decode_wedge(codes):
        rgba = decode_rgba(codes)
        rgba[..., 3] *= np.abs(Y - 48) < X / 2
        return rgba

    assert not any(
        "side" in description.place
        for description in describe_codes(decode_wedge, codes, FakeVariableSet(codes))
    )


def test_deformation_is_distinguished_from_noise():
    def render_flower(amplitude):
        radius, angle = np.hypot(X - 72, Y - 48), np.arctan2(Y - 48, X - 72)
        return (20 * np.tanh((radius - 30 - amplitude * np.sin(5 * angle)) / 2))[..., None] * [
            1,
            0,
            0,
        ]

    bases, edge_mask = (
        build_change_bases(render_flower(0)),
        np.abs(np.hypot(X - 72, Y - 48) - 30) < 2,
    )
    noise = np.random.default_rng(0).standard_normal((96, 144, 1)) * [1, 0, 0]
    assert (
        describe_change(render_flower(0.5) - render_flower(0), edge_mask, bases)[0]
        == "markings change shape"
    )
    assert describe_change(noise, edge_mask, bases)[0] == "a mixed change"


def test_dead_code_has_fixed_description(codes):
    effects = (np.arange(40) != 3).reshape(4, 10)
    assert (
        describe_codes(decode_rgba, codes, FakeVariableSet(codes), effects)[3].change
        == "barely any change"
    )


def test_correlated_column_requires_enough_images(descriptions):
    correlated_columns = {
        description.code: (description.column, round(description.correlation, 1))
        for description in descriptions
        if description.column
    }
    assert correlated_columns == {"z1_0": ("area", 0.9), "z1_3": ("sex: male", -0.8)}


def test_stability_distinguishes_permuted_rotated_and_independent_levels(codes):
    rng, replicate_codes = np.random.default_rng(2), codes.copy()
    replicate_codes[:, 0] = -2 * codes[:, 0, ::-1] + 1
    replicate_codes[:, 1] = codes[:, 1] @ np.linalg.qr(rng.standard_normal((10, 10))).Q
    replicate_codes[:, 2] = rng.standard_normal((200, 10))
    shared, matches, correlations = compute_code_stability(codes, replicate_codes)
    np.testing.assert_allclose(shared, [1, 1, 0, 1], atol=0.03)
    assert matches[0].tolist() == [*range(9, -1, -1)]
    np.testing.assert_allclose(correlations[0], -1)
    assert np.median(np.abs(correlations[1])) < 0.7
