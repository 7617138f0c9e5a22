"""Percentages in the table of a colour standard."""

import numpy as np
import pytest

from catalog.calibration.standards import read_standard
from catalog.runtime.errors import UserError


def read_red_channel(directory, table):
    (directory / "standard.csv").write_text(table)
    return np.array(read_standard(str(directory / "standard.csv"), []).colours)[:, 0]


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("reflectance\n1%\n", [0.01]),
        ("reflectance;x;y\n0,5 %;1;1\n1 %;9;9\n", [0.005, 0.01]),
        ("reflectance\n0.5%\n1%\n99%\n", [0.005, 0.01, 0.99]),
        ("reflectance\n1%\n50\n", [0.01, 0.5]),
        ("reflectance\n1\n0.5\n", [1, 0.5]),
        ("reflectance\n1\n50\n", [0.01, 0.5]),
        ("r,g,b\n100%,0,0\n50%,50%,50%\n", [1, 0.214]),
    ],
)
def test_percent_sign_sets_scale(tmp_path, table, expected):
    np.testing.assert_allclose(read_red_channel(tmp_path, table), expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("table", "message"),
    [("reflectance\n99%\n0.5\n", "row 3 has 0.5 without"), ("r,g,b\n120%,0,0\n", "0% to 100%")],
)
def test_ambiguous_or_out_of_range_percentage_is_rejected(tmp_path, table, message):
    with pytest.raises(UserError, match=message):
        read_red_channel(tmp_path, table)
