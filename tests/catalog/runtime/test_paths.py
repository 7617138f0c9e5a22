"""Tests of home directory expansion in path arguments."""

from pathlib import Path

import pytest

import eyespot
from catalog.runtime.errors import UserError
from catalog.runtime.paths import expand_user


def test_home_directory_is_expanded(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert expand_user("~/x.png") == tmp_path / "x.png"


@pytest.mark.parametrize("path", ["~nouser/x.png", "~moth.png"])
def test_unknown_user_stays_literal(path):
    assert expand_user(path) == Path(path)


def test_model_path_with_unknown_user_raises_user_error():
    with pytest.raises(UserError, match="~nouser"):
        eyespot.load("~nouser/run")
