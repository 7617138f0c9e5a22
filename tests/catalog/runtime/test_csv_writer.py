"""Spreadsheet-safe CSV output."""

import numpy as np
import pytest

from catalog.runtime.csv_writer import write_csv


def test_formulas_are_escaped_and_numbers_are_not(tmp_path):
    rows = [["=1+1", "@x", "-é, b"], [-3, np.float32(-1 / 3), -1e-9], [None, float("nan"), "007"]]
    write_csv(tmp_path / "o.csv", ["=a", "b", "+c"], iter(rows))
    assert (tmp_path / "o.csv").read_text("utf-8").splitlines() == [
        "'=a,b,'+c",
        "'=1+1,'@x,\"'-é, b\"",
        "-3,-0.3333333,-1e-09",
        ",,007",
    ]


def test_failed_write_preserves_existing_file(tmp_path):
    (tmp_path / "o.csv").write_text("old")
    with pytest.raises(ZeroDivisionError):
        write_csv(tmp_path / "o.csv", ["a"], ([1 / divisor] for divisor in (1, 0)))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
